"""What a model file costs on a device: its size, its arithmetic and its tflite-micro arena."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..graph.ir import OMITTED, Graph
from ..graph.ops import get_op_def
from ..graph.ops.linear import FullyConnected
from ..kernels.arrays import Shape
from ..state import ModelState

# tflite-micro's own structures, as measured on a 64-bit host. A 32-bit device needs a little less.
_ALIGNMENT = 16
_INTERPRETER_BYTES = 640
_TENSOR_BYTES = 24
_OPERATOR_BYTES = 116
_LAYER_BYTES = 86
_GATE_BYTES = 240  # Of a fused recurrent layer.
BYTES_PER_FILTER = 8  # A multiplier and a shift.


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The costs of running a model on one input."""

    size: int  # Of the file, in bytes.
    macs: int  # The multiply-accumulates of its convolutions and matrix products.
    arena: int  # The tensor arena that tflite-micro needs, in bytes. It is an estimate.


def compute_costs(state: ModelState) -> Costs:
    """Return the costs of the file that a model was read from."""
    macs = sum(state.report.flops.values()) // 2
    return Costs(size=len(state.file.data), macs=macs, arena=estimate_arena(state))


def estimate_arena(state: ModelState) -> int:
    """Return tflite-micro's arena: the activations, and what it keeps for tensors and operators."""
    graph = state.file.subgraphs[0]
    persistent = _INTERPRETER_BYTES + sum(map(_count_persistent_bytes, state.file.subgraphs))
    variables = (state.graph.tensors[recurrent.before] for recurrent in state.file.graph.states)
    persistent += sum(t.size * t.dtype.itemsize for t in variables if not t.variable)
    return persistent + _plan_activations(graph, state.report.shapes)


def find_lifetimes(graph: Graph) -> dict[int, range]:
    """Return, for each activation, the positions of the operators during which it is in memory."""
    first = dict.fromkeys(graph.inputs, 0)
    last = dict(first)
    for position, operation in enumerate(graph.operations):
        for index in operation.outputs:
            first.setdefault(index, position)
        for index in *operation.inputs, *operation.outputs:
            last[index] = position
    last |= dict.fromkeys(graph.outputs, len(graph.operations) - 1)
    return {index: range(start, last[index] + 1) for index, start in first.items()}


def _plan_activations(graph: Graph, shapes: Mapping[int, Shape]) -> int:
    """Return the bytes that tflite-micro's planner needs: largest first, in the first gap."""
    lifetimes = find_lifetimes(graph)
    sizes = {
        index: -(-math.prod(shapes[index]) * graph.tensors[index].dtype.itemsize // _ALIGNMENT)
        * _ALIGNMENT
        for index in lifetimes
    }
    placed: list[tuple[int, int, range]] = []  # The offset, the end and the lifetime.
    for index in sorted(sizes, key=lambda index: (sizes[index], index), reverse=True):
        lifetime = lifetimes[index]
        overlapping = sorted(
            (start, end)
            for start, end, other in placed
            if other.start < lifetime.stop and lifetime.start < other.stop
        )
        offset = 0
        for start, end in overlapping:
            if start - offset >= sizes[index]:
                break
            offset = max(offset, end)
        placed.append((offset, offset + sizes[index], lifetime))
    return max((end for _, end, _ in placed), default=0)


def _count_persistent_bytes(graph: Graph) -> int:
    total = _TENSOR_BYTES * len(graph.tensors) + _OPERATOR_BYTES * len(graph.operations)
    total += sum(t.size * t.dtype.itemsize for t in graph.tensors if t.variable)
    for operation in graph.operations:
        op_def = get_op_def(operation)
        total += _GATE_BYTES * len(op_def.gates)
        if not op_def.layer_slots or operation.input(op_def.layer_slots[1]) == OMITTED:
            continue
        total += _LAYER_BYTES
        quantization = graph.tensors[operation.inputs[op_def.layer_slots[1]]].quantization
        has_scale_per_filter = quantization is not None and quantization.scale.size > 1
        if has_scale_per_filter or not op_def.is_a(FullyConnected):
            total += BYTES_PER_FILTER * math.prod(graph.tensors[operation.outputs[0]].shape[-1:])
    return total
