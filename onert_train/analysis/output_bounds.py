"""The lowest and the highest value that an output can take, whatever the weights are."""

import math

from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import ValueEffect
from ..graph.storage import real_values
from .parameters import find_stored_tensor

Bounds = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
# By operator, or by fused activation.
_ACTIVATION_BOUNDS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "TANH": (-1.0, 1.0),
    "LOGISTIC": (0.0, 1.0),
    "SOFTMAX": (0.0, 1.0),
}
_SATURATING = ("TANH", "LOGISTIC", "SOFTMAX")
# These operators give values between those of their input.
_AVERAGING = (
    "MEAN",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR",
)
_MAX_DEPTH = 16


def find_output_bounds(graph: Graph, index: int, depth: int = 0) -> Bounds:
    """Follow a tensor back through activations, clipping and scaling by single constants."""
    operation = graph.producers.get(index)
    if operation is None or depth > _MAX_DEPTH:
        return _UNBOUNDED
    if operation.kind in _SATURATING:
        return _ACTIVATION_BOUNDS[operation.kind]
    low, high = _find_bounds_before_activation(graph, operation, depth)
    activation = operation.options.get("activation", operation.kind)
    floor, ceiling = _ACTIVATION_BOUNDS.get(activation, _UNBOUNDED)
    return min(max(low, floor), ceiling), max(min(high, ceiling), floor)


def _find_bounds_before_activation(graph: Graph, operation: Operation, depth: int) -> Bounds:
    kind = operation.kind
    keeps_values = get_op_def(operation).effect in (
        ValueEffect.RESHAPE,
        ValueEffect.ENCODE,
        ValueEffect.DECODE,
    )
    if keeps_values or kind in (*_AVERAGING, *_ACTIVATION_BOUNDS, "TRANSPOSE"):
        return find_output_bounds(graph, operation.inputs[0], depth + 1)
    if kind not in ("MINIMUM", "MAXIMUM", "ADD", "MUL"):
        return _UNBOUNDED
    for slot in 0, 1:
        constant = graph.tensors[find_stored_tensor(graph, operation.inputs[slot])]
        if constant.data is None or constant.size != 1:
            continue
        value = float(real_values(constant).item())
        low, high = find_output_bounds(graph, operation.inputs[1 - slot], depth + 1)
        if kind == "MINIMUM":
            return min(low, value), min(high, value)
        if kind == "MAXIMUM":
            return max(low, value), max(high, value)
        if kind == "ADD":
            return low + value, high + value
        if value:
            return min(low * value, high * value), max(low * value, high * value)
    return _UNBOUNDED
