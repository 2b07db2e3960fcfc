"""Formats a model's graph as text lines, as JSON and in Graphviz's dot language.

The text is that of GraphDumper in upstream, ONE's `onert_train`: `%3` is a tensor, `@1` is an
operator, and each line reads `outputs = @index_Name(inputs)`.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..diagnostics.summary import ModelSummary
from ..graph.ir import OMITTED, Graph, Operation, format_shape
from ..graph.ops import op_display_name, op_label
from .screen import escape_controls

_LINE_PREFIX = "[   GraphDumper  ] "
_LINES_AT_EACH_END = 5  # Of a shortened listing.
_MIN_HIDDEN_LINES = 3  # Hiding fewer is not worth the line that says so.
_JSON_FORMAT_VERSION = 1


def _format_tensors(indices: Iterable[int], prefix: str = "") -> str:
    """Return right-aligned tensor numbers, with `%?` for an omitted optional input."""
    names = ["%?" if index == OMITTED else f"%{index}" for index in indices]
    return ",".join((prefix + name).rjust(4 + len(prefix)) for name in names)


def _format_gradients(indices: Iterable[int]) -> str:
    return _format_tensors(indices, prefix="d")


def _format_line(outputs: str, index: int, name: str, inputs: str) -> str:
    return f"{_LINE_PREFIX}  {outputs} = {f'@{index}':>4}_{name}({inputs})"


def _format_operator(op: Operation) -> str:
    return _format_line(
        _format_tensors(op.outputs), op.index, op_display_name(op), _format_tensors(op.inputs)
    )


def _format_entry_operators(graph: Graph) -> list[str]:
    return [_format_operator(op) for op in graph.operations if graph.entry_contains(op)]


def _add_braces(lines: Iterable[str]) -> list[str]:
    return [_LINE_PREFIX + "{", *lines, _LINE_PREFIX + "}"]


def _offset_tensors(indices: Iterable[int], offset: int) -> tuple[int, ...]:
    return tuple(index if index == OMITTED else offset + index for index in indices)


def format_subgraphs(subgraphs: Sequence[Graph]) -> list[str]:
    """Return each subgraph as the file stores it, in braces. Numbering continues across them."""
    lines = []
    operator_offset = 0
    tensor_offset = 0
    for graph in subgraphs:
        renumbered = [
            replace(
                op,
                index=operator_offset + op.index,
                inputs=_offset_tensors(op.inputs, tensor_offset),
                outputs=_offset_tensors(op.outputs, tensor_offset),
            )
            for op in graph.operations
        ]
        lines += _add_braces(map(_format_operator, renumbered))
        operator_offset += len(graph.operations)
        tensor_offset += len(graph.tensors)
    return lines


def format_graph(graph: Graph, shortened: bool = False) -> list[str]:
    """Return the operators that the entry point runs, including those of subgraphs it calls.

    With `shortened`, the middle of a long listing is left out.
    """
    lines = _format_entry_operators(graph)
    hidden_count = len(lines) - 2 * _LINES_AT_EACH_END
    if shortened and hidden_count >= _MIN_HIDDEN_LINES:
        gap = f"{_LINE_PREFIX}   ... {hidden_count} more; `onert-train dump` lists all"
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = [gap]
    return _add_braces(lines)


def format_with_backward(summary: ModelSummary) -> list[str]:
    """Return the forward pass, the losses and the backward pass. `d%3` is the gradient of `%3`."""
    graph = summary.graph
    lines = _format_entry_operators(graph)
    loss_gradient_lines = []
    for position, (name, output, logits) in enumerate(summary.losses):
        # A loss is listed as an extra operator with two extra tensors: its target and its value.
        index = len(graph.operations) + position
        target = len(graph.tensors) + 2 * position
        value = target + 1
        lines.append(
            _format_line(_format_tensors([value]), index, name, _format_tensors([output, target]))
        )
        loss_gradient_lines.append(
            _format_line(
                _format_gradients([logits]), index, f"{name}Grad", _format_tensors([logits, target])
            )
        )
    lines += reversed(loss_gradient_lines)
    for op, inputs in summary.backward:
        name = f"{op_display_name(op)}Grad"
        lines.append(
            _format_line(_format_gradients(inputs), op.index, name, _format_gradients(op.outputs))
        )
    return _add_braces(lines)


def format_json(
    summary: ModelSummary, circle_plus: dict[str, Any] | None, with_backward: bool
) -> str:
    """Return the text of `dump --format json`. `circle_plus` is the file's training settings."""
    graph = summary.graph
    info = summary.info
    document: dict[str, Any] = {
        "format": _JSON_FORMAT_VERSION,
        "model": summary.name,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "tensors": [_tensor_to_dict(summary, index) for index in range(len(graph.tensors))],
        "operators": [_operator_to_dict(summary, op) for op in graph.operations],
        "trained_parameters": info.trained_parameters if info else 0,
        "planned_bytes": info.planned_bytes if info else None,
        "shared_bytes": summary.shared_bytes,
        "circle_plus": circle_plus,
    }
    if with_backward:
        document["backward"] = [
            {"operator": op.index, "gradients": inputs} for op, inputs in summary.backward
        ]
    return json.dumps(_to_json_value(document), indent=1)


def _tensor_to_dict(summary: ModelSummary, index: int) -> dict[str, Any]:
    tensor = summary.graph.tensors[index]
    decision = summary.decisions.get(index)
    return {
        "index": index,
        "name": tensor.name,
        "shape": summary.report.shapes[index],
        "type": tensor.type_name,
        "constant": tensor.data is not None,
        "quantized": tensor.quantization is not None,
        "trains": bool(decision and decision.trains),
        "reason": decision.reason if decision else None,
        "shares_memory_with": summary.view_owners.get(index),
    }


def _operator_to_dict(summary: ModelSummary, op: Operation) -> dict[str, Any]:
    return {
        "index": op.index,
        "name": op_display_name(op),
        "kind": op.kind,
        "inputs": op.inputs,
        "outputs": op.outputs,
        "options": dict(op.options),
        "flops": summary.report.flops.get(op, 0),
        "blocks": summary.report.unsupported.get(op),
    }


def _to_json_value(item: object) -> object:
    """Turn what JSON lacks into strings: bytes, and the NaN or infinity of a damaged option."""
    if isinstance(item, dict):
        return {key: _to_json_value(value) for key, value in item.items()}
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, list | tuple):
        return [_to_json_value(value) for value in item]
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def _quote_dot_label(*lines: str) -> str:
    escaped = (
        escape_controls(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def format_dot(summary: ModelSummary, with_backward: bool) -> list[str]:
    """Return a Graphviz graph. Operators are boxes, filled if they train; gradients are dashed."""
    graph = summary.graph
    shapes = summary.report.shapes
    trained = {use.operation.index for parameter in summary.parameters for use in parameter.uses}
    # The node that produces each tensor. Constants have none.
    source_nodes = {index: f"t{index}" for index in graph.inputs}
    source_nodes |= {index: f"op{op.index}" for index, op in graph.producers.items()}

    def describe(index: int) -> str:
        return f"%{index} {format_shape(shapes[index])}"

    lines = ["digraph model {", "  node [shape=box];"]
    for index in dict.fromkeys((*graph.inputs, *graph.outputs)):
        label = _quote_dot_label(graph.describe(index), format_shape(shapes[index]))
        lines.append(f"  t{index} [shape=ellipse, label={label}];")
    for op in filter(graph.entry_contains, graph.operations):
        style = ", style=filled" if op.index in trained else ""
        constants = [index for index in op.inputs if index != OMITTED and index not in source_nodes]
        label = _quote_dot_label(op_label(op), *map(describe, constants))
        lines.append(f"  op{op.index} [label={label}{style}];")
        for index in op.inputs:
            if index in source_nodes:
                label = _quote_dot_label(describe(index))
                lines.append(f"  {source_nodes[index]} -> op{op.index} [label={label}];")
        lines += [f"  op{op.index} -> t{index};" for index in op.outputs if index in graph.outputs]
    if with_backward:
        for op, inputs in summary.backward:
            lines += [
                f"  op{op.index} -> {source_nodes[index]} [style=dashed, constraint=false];"
                for index in inputs
                if index in source_nodes
            ]
    return [*lines, "}"]
