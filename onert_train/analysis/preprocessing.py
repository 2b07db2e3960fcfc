"""What a model's graph and its exporter's conventions say about preparing images for it."""

from typing import NamedTuple

import numpy as np

from ..circle import ultralytics
from ..graph.intervals import UNBOUNDED
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import ValueEffect, find_stored_tensor
from ..graph.storage import real_values
from ..settings import InputRange, Resizing
from .layers import iter_layers
from .model_info import ModelInfo
from .yolo import find_yolo_task

# A graph that divides by this or more, or subtracts this or more, takes pixels as they are.
_PIXEL_MAGNITUDE = 8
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


def find_resize_convention(model: ModelInfo) -> Resizing:
    """Return how the model's usual runtime fits an image to the input."""
    if model.state.description.ultralytics_task == ultralytics.CLASSES_TASK:
        return Resizing("crop", "antialias")
    return Resizing("letterbox" if _is_ultralytics(model) else "stretch", "bilinear")


def _is_ultralytics(model: ModelInfo) -> bool:
    is_yolo_detector = model.detector is not None and model.detector.box_encoding is None
    return is_yolo_detector or find_yolo_task(model.state) is not None


def _read_graph_rescaling(graph: Graph, index: int) -> InputRange | None:
    """Return the range that the arithmetic with constants at the start of a graph is made for."""
    offset, at_one = 0.0, 1.0  # What inputs of 0 and 1 have become.
    while len(graph.consumers[index]) == 1:
        ((operation, slot),) = graph.consumers[index]
        if get_op_def(operation).effect is not ValueEffect.COPY:
            next_offset = _apply_to_value(graph, operation, slot, offset)
            next_at_one = _apply_to_value(graph, operation, slot, at_one)
            if next_offset is None or next_at_one is None:
                break
            offset, at_one = next_offset, next_at_one
        index = operation.outputs[0]
    scale = at_one - offset
    if scale <= 0:
        return None
    zero_crossing = -offset / scale
    if scale <= 1 / _PIXEL_MAGNITUDE or zero_crossing >= _PIXEL_MAGNITUDE:
        return "0..255"
    if scale > 1 and _UNIT_GREY[0] < zero_crossing < _UNIT_GREY[1]:
        return "0..1"
    return None


def _apply_to_value(graph: Graph, operation: Operation, slot: int, value: float) -> float | None:
    """Return the result of arithmetic with constants on one value, averaged over the channels."""
    op_def = get_op_def(operation)
    if op_def.interval_rule is None or op_def.is_activation:
        return None
    intervals = []
    for index in operation.inputs:
        constant = graph.tensors[find_stored_tensor(graph, index)]
        if constant.data is not None and constant.size:
            mean = float(np.mean(real_values(constant)))
            intervals.append((mean, mean))
        else:
            intervals.append(UNBOUNDED)
    intervals[slot] = value, value
    low, high = op_def.interval_rule(*intervals)
    return low if low == high else None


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
