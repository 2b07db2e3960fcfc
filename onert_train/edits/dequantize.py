"""Turns a reduced-precision graph into a plain float32 one."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..compiler.lowering import quantized_bounds
from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, Tensor
from ..graph.ops import RULES, label, rule_of
from ..graph.ops.activations import implied_activation
from ..graph.ops.base import Effect, Scale
from ..graph.storage import real_values
from ..graph.structure import execution_order
from .editor import float_constant

_FLOAT = np.dtype(np.float32)


def as_float32(graph: Graph) -> Graph:
    """Every index stays. The conversion operators are left in place, with nothing to do."""
    for operation in graph.operations:
        involved = {*operation.inputs, *operation.outputs} - {OMITTED}
        if operation.kind not in RULES and any(graph.tensors[i].quantization for i in involved):
            raise ModelError(f"{label(operation)} is not supported, so it cannot be dequantized")
    return replace(
        graph,
        tensors=tuple(map(_as_float, graph.tensors)),
        operations=tuple(_with_activation(graph, operation) for operation in graph.operations),
    )


def without_conversions(graph: Graph) -> Graph:
    """For writing a float32 graph. Tensors keep their indices; some become unused."""
    source: dict[int, int] = {}
    kept = []
    for operation in execution_order(graph):
        if rule_of(operation).effect in (Effect.ENCODE, Effect.DECODE):
            source[operation.outputs[0]] = source.get(operation.inputs[0], operation.inputs[0])
        else:
            kept.append(replace(operation, inputs=_mapped(operation.inputs, source)))
    # An output keeps its index and name, so the operator ahead of a conversion writes it now.
    renamed = {source[i]: i for i in graph.outputs if source.get(i) in graph.producers}
    operations = tuple(
        replace(op, inputs=_mapped(op.inputs, renamed), outputs=_mapped(op.outputs, renamed))
        for op in kept
    )
    outputs = _mapped(_mapped(graph.outputs, source), renamed)
    return replace(graph, operations=operations, outputs=outputs)


def _mapped(indices: Collection[int], mapping: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(mapping.get(index, index) for index in indices)


def _as_float(tensor: Tensor) -> Tensor:
    is_plain = tensor.dtype == _FLOAT and tensor.positions is None
    if is_plain or not tensor.is_real or tensor.unreadable:
        return tensor
    if tensor.data is None:
        return replace(tensor, dtype=_FLOAT, quantization=None)
    return float_constant(tensor.name, real_values(tensor))


def _with_activation(graph: Graph, operation: Operation) -> Operation:
    """Old quantized files hold their ReLU only in the output's range, which float lacks."""
    output = graph.tensors[operation.outputs[0]]
    if not output.quantization or rule_of(operation).scale is not Scale.CLAMPING:
        return operation
    written = operation.options.get("activation", "NONE")
    activation = implied_activation(written, quantized_bounds(output))
    if activation == written:
        return operation
    return replace(operation, options={**operation.options, "activation": activation})
