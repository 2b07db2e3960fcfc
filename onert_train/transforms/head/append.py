"""Appends a classification head to a model that ends in features, such as a backbone."""

import math
from dataclasses import replace

import numpy as np

from ...analysis.heads import ends_in_features
from ...circle.writer import write_model
from ...errors import SettingsError
from ...graph.ir import Graph, Quantization, Tensor
from ...graph.ops.activations import make_softmax_operation
from ...graph.ops.linear import make_dense_operation
from ...graph.ops.reductions import make_mean_operation
from ...kernels.arrays import Shape
from ...state import ModelState
from ..biases import make_zero_bias
from ..export import reload_as_saved, reload_model
from ..graph_editor import float_constant

_PLACEHOLDER_CLASSES = 2
_MAX_IMAGE_CHANNELS = 4


def ensure_head(state: ModelState, may_pool: bool) -> ModelState:
    """Return the model with a placeholder head if it has none, or else the same model.

    The head is a dense layer and a softmax, which `with_new_head` then resizes. With `may_pool`,
    a model that ends in a feature map gets one too, after a global average pooling.
    """
    graph = state.graph
    if len(graph.outputs) != 1 or len(state.file.subgraphs) > 1 or graph.states:
        return state
    (output,) = graph.outputs
    state.require_runnable([output])
    shape = state.report.shapes[output]
    is_vector = len(shape) > 1 and math.prod(shape[1:]) == shape[-1]
    if not (is_vector or (may_pool and len(shape) == 4)) or not ends_in_features(state, output):
        return state
    if graph.tensors[output].type_name not in ("float32", "int8", "uint8"):
        raise SettingsError(f"{state.name} has no head, and needs --dequantize to get one")

    # Operators can only be added to a file's own graph, so the edits so far are written first.
    state = reload_as_saved(state)
    graph = state.file.subgraphs[0]
    pooled_axes: Shape = ()
    if not is_vector:
        input_shape = graph.tensors[graph.inputs[0]].shape
        is_channels_first = len(input_shape) == 4 and input_shape[3] > _MAX_IMAGE_CHANNELS
        pooled_axes = (2, 3) if is_channels_first else (1, 2)
    edited = _append_classifier(graph, shape, pooled_axes)
    return reload_model(state, write_model(state.file, [edited]))


def _append_classifier(graph: Graph, shape: Shape, pooled_axes: Shape) -> Graph:
    """Return the graph with a head after its output of this shape.

    The output tensor keeps its index and name, since signatures and metadata refer to it.
    """
    (output,) = graph.outputs
    old = graph.tensors[output]
    tensors = list(graph.tensors)

    def add(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def make_vector(name: str, size: int, quantization: Quantization | None) -> Tensor:
        signature = (old.signature[0], size) if old.signature else None
        return Tensor(name, (shape[0], size), old.dtype, None, quantization, signature)

    features = add(replace(old, name="head/features", shape=shape))
    operations = [
        replace(op, outputs=tuple(features if i == output else i for i in op.outputs))
        for op in graph.operations
    ]
    width = math.prod(size for axis, size in enumerate(shape[1:], 1) if axis not in pooled_axes)
    if pooled_axes:
        axes = np.array(pooled_axes, np.int32)
        axes_index = add(Tensor("head/axes", axes.shape, axes.dtype, axes))
        pooled = add(make_vector("head/pooled", width, old.quantization))
        operations.append(make_mean_operation(len(operations), features, axes_index, pooled))
        features = pooled

    weights = float_constant("head/weights", np.zeros((_PLACEHOLDER_CLASSES, width)))
    logit_range = probability_range = None
    if old.quantization:
        lowest = np.iinfo(old.dtype).min
        logit_range = _make_quantization(1 / 128, lowest + 128)
        probability_range = _make_quantization(1 / 256, lowest)  # An 8-bit softmax requires it.
        zeros = np.full(weights.shape, lowest + 128, old.dtype)
        weights = Tensor(weights.name, weights.shape, old.dtype, zeros, logit_range)
    logits = add(make_vector("head/logits", _PLACEHOLDER_CLASSES, logit_range))
    dense = make_dense_operation(len(operations), features, add(weights), logits)
    bias = make_zero_bias("head/bias", replace(graph, tensors=tuple(tensors)), dense, weights)
    operations.append(dense.with_input(2, add(bias)))
    operations.append(make_softmax_operation(len(operations), logits, output))
    tensors[output] = make_vector(old.name, _PLACEHOLDER_CLASSES, probability_range)
    return replace(graph, tensors=tuple(tensors), operations=tuple(operations))


def _make_quantization(scale: float, zero_point: int) -> Quantization:
    return Quantization(np.full(1, scale, np.float32), np.full(1, zero_point, np.int64))
