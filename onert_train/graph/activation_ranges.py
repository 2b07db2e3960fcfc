"""The ranges of quantized activations, and the ReLUs that those ranges imply."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .bit_packing import integer_limits
from .ir import Graph, Operation, Tensor
from .ops import get_op_def
from .ops.activations import Bounds
from .ops.base import ScaleConstraint, ValueEffect
from .traversal import upstream_of


def quantized_bounds(tensor: Tensor) -> Bounds:
    """Return the range and step of the real values that a quantized activation can take."""
    assert tensor.quantization is not None
    step = tensor.quantization.scale[0]
    zero_point = int(tensor.quantization.zero_point[0])
    low, high = (float(np.float32(limit - zero_point) * step) for limit in integer_limits(tensor))
    return Bounds(low, high, float(step))


def same_quantization(a: Tensor, b: Tensor) -> bool:
    """Return whether both activations are quantized, with the same range and step."""
    return bool(a.quantization and b.quantization) and quantized_bounds(a) == quantized_bounds(b)


def implied_activations(graph: Graph) -> dict[int, str]:
    """Return, by tensor, the fused ReLU that survives only in the tensor's quantized range.

    Converters to uint8 drop a ReLU that the range makes redundant. But a range also starts at 0 if
    calibration saw no negative value, so it counts only where a ReLU is to be expected.
    """
    return {index: guess for index, guess, _ in _guess_activations(graph) if guess != "NONE"}


def ambiguous_activations(graph: Graph) -> dict[Operation, str]:
    """Return the final layers whose activation is ambiguous, with the one that is assumed."""
    return {
        graph.producers[i]: guess
        for i, guess, is_ambiguous in _guess_activations(graph)
        if is_ambiguous
    }


def _guess_activations(graph: Graph) -> Iterator[tuple[int, str, bool]]:
    """Yield (tensor, assumed activation, is ambiguous) for layer outputs whose range starts at 0.

    One that feeds a later layer with weights is a ReLU. For a final uint8 layer it is a guess: a
    ReLU if the range ends at 6 or further computation follows, and otherwise "NONE".
    """
    candidates = list(_outputs_starting_at_zero(graph))
    if not candidates:
        return
    weighted = [op for op in graph.operations if get_op_def(op).has_weights]
    hidden = upstream_of(graph, [index for op in weighted for index in op.inputs])
    model_outputs = upstream_of(
        graph, graph.outputs, lambda op: get_op_def(op).effect is not ValueEffect.COMPUTE
    )
    for index in candidates:
        tensor = graph.tensors[index]
        ends_at_six = abs(quantized_bounds(tensor).high - 6) < 0.01
        has_fused_relu = graph.producers[index].options.get("activation") == "RELU"
        relu = "RELU6" if ends_at_six else "RELU"
        if index in hidden:
            yield index, relu, False
        elif tensor.dtype == np.uint8 and not has_fused_relu:
            is_relu = ends_at_six or index not in model_outputs
            yield index, (relu if is_relu else "NONE"), True


def with_activation(operation: Operation, activation: str) -> Operation:
    """Return the operation with this fused activation."""
    if operation.options.get("activation", "NONE") == activation:
        return operation
    return replace(operation, options={**operation.options, "activation": activation})


def _outputs_starting_at_zero(graph: Graph) -> Iterator[int]:
    """Yield the quantized tensors whose range starts at 0 and whose producer can fuse a ReLU."""
    for index, operation in graph.producers.items():
        tensor = graph.tensors[index]
        if (
            tensor.quantization
            and get_op_def(operation).scale is ScaleConstraint.CLAMPING
            and operation.options.get("activation", "NONE") in ("NONE", "RELU")
            and quantized_bounds(tensor).low == 0
        ):
            yield index
