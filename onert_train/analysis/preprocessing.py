"""What a model's graph and its exporter's conventions say about preparing images for it."""

from typing import NamedTuple

import numpy as np

from ..circle import ultralytics
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import ValueEffect
from ..graph.storage import real_values
from ..settings import InputRange, ResizeMode
from .detectors import find_yolo_task
from .layers import iter_layers
from .model_info import ModelInfo
from .parameters import find_stored_tensor

# A graph that divides by this or more, or subtracts this or more, is made for pixels of 0..255.
_PIXEL_MAGNITUDE = 32
_UNIT_GREY = (0.3, 0.7)  # A graph that maps such a value to 0 is made for pixels of 0..1.

# For `suggest_input_range`. A first layer with smaller filters than this shrinks pixels of 0..255
# to activations of a usual size.
_MAX_FILTER_NORM_FOR_PIXELS = 0.15


class PixelConvention(NamedTuple):
    """The range of pixels that a model takes, and how that is known."""

    input_range: InputRange
    reason: str  # It follows "scaled as" in a message.


def find_pixel_convention(model: ModelInfo, index: int) -> PixelConvention | None:
    """Return the range of an image input, if a rescaling in the graph or the exporter shows it."""
    if input_range := _read_graph_rescaling(model.state.graph, index):
        return PixelConvention(input_range, "the rescaling in the model's graph expects")
    if _is_ultralytics(model):
        return PixelConvention("0..1", "a YOLO expects")
    return None


def find_resize_convention(model: ModelInfo) -> ResizeMode:
    """Return how the model's usual runtime fits an image of another aspect ratio to the input."""
    if model.state.description.ultralytics_task == ultralytics.CLASSES_TASK:
        return "crop"
    return "letterbox" if _is_ultralytics(model) else "stretch"


def _is_ultralytics(model: ModelInfo) -> bool:
    is_yolo_detector = model.detector is not None and model.detector.box_encoding is None
    return is_yolo_detector or find_yolo_task(model.state) is not None


def _read_graph_rescaling(graph: Graph, index: int) -> InputRange | None:
    """Return the range that the arithmetic with constants at the start of a graph is made for."""
    scale, offset = 1.0, 0.0
    while len(graph.consumers[index]) == 1:
        ((operation, slot),) = graph.consumers[index]
        if get_op_def(operation).effect in (ValueEffect.COMPUTE, ValueEffect.TO_PROBABILITIES):
            step = _read_affine_step(graph, operation, slot)
            if step is None:
                break
            scale = scale * step[0]
            offset = offset * step[0] + step[1]
        index = operation.outputs[0]
    if scale <= 0:
        return None
    zero_crossing = -offset / scale
    if scale <= 1 / _PIXEL_MAGNITUDE or zero_crossing >= _PIXEL_MAGNITUDE:
        return "0..255"
    if scale > 1 and _UNIT_GREY[0] < zero_crossing < _UNIT_GREY[1]:
        return "0..1"
    return None


def _read_affine_step(graph: Graph, operation: Operation, slot: int) -> tuple[float, float] | None:
    """Return (a, b) if the operator computes `a * x + b`, averaged over channels, or else None."""
    if operation.kind not in ("ADD", "MUL", "SUB", "DIV"):
        return None
    constant = graph.tensors[find_stored_tensor(graph, operation.inputs[1 - slot])]
    if constant.data is None or not constant.size:
        return None
    value = float(np.mean(real_values(constant)))
    if operation.kind == "ADD":
        return 1, value
    if operation.kind == "MUL":
        return value, 0
    if slot == 1 or value == 0:
        return None
    return (1, -value) if operation.kind == "SUB" else (1 / value, 0)


def suggest_input_range(graph: Graph, is_channels_first: bool) -> InputRange:
    """Return the likeliest range of a model that states none. It is only shown, and never applied.

    A converter folds BatchNorm into the first convolution. Its filters then have the size that
    normalizes the inputs, and each bias cancels its filter's response to the mean input.
    """
    layer = next(iter_layers(graph), None)
    if layer is None:
        return "0..1"
    filters = real_values(graph.tensors[layer.weights])
    if np.median(np.sqrt(layer.sum_per_filter(filters**2))) < _MAX_FILTER_NORM_FOR_PIXELS:
        return "0..255"
    if layer.bias is None or graph.tensors[layer.bias].data is None:
        return "0..1"
    bias = real_values(graph.tensors[layer.bias]).ravel()
    responses = layer.sum_per_filter(filters)
    # The bias falls as the response rises if the inputs' mean is positive.
    if np.dot(bias - bias.mean(), responses) <= 0:
        return "0..1"
    return "imagenet" if is_channels_first else "-1..1"  # As in PyTorch and in TensorFlow.
