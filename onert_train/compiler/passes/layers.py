"""Passes that fuse neighbours into convolution, pooling and dense layers, or speed them up.

Each pass returns the nodes that replace `node`, or None to keep it. A slot is an input's position.
`Bounds` are the (low, high, rounding step) of a ReLU or fake quantization, and `Bounds()` changes
nothing. A value `varies` if it depends on the samples, as activations do and weights do not.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from ...graph.ops.activations import Bounds, Clamp
from ...graph.ops.convolution import Conv2D, DepthwiseConv2D, GroupedConv2D
from ...graph.ops.joining import Pad
from ...graph.ops.linear import Dense, IntegerScales, MatMulWeights, WeightedLayer
from ...graph.ops.pooling import AveragePool2D, MaxPool2D
from ...graph.ops.slicing import Selection
from ...graph.ops.views import View
from ...graph.value import Value, constant
from ...kernels import winograd
from ...kernels.window import taps
from ..program import Node, is_addition
from .rewriting import RewriteContext, replace_node

_MAX_8_BIT_MAGNITUDE = 255
# The minimum number of filters, and of weights in each, for an integer product. In a smaller layer,
# converting the input to integers takes as long as the product saves.
_MIN_INTEGER_MATMUL_SIZE = 64


def fold_pad(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Merge a spatial Pad into the padding of the convolution or pooling that reads it."""
    if not isinstance(
        node.op, Conv2D | GroupedConv2D | DepthwiseConv2D | AveragePool2D | MaxPool2D
    ):
        return None
    pad = context.get_producer(node.inputs[0])
    if not pad or not isinstance(pad.op, Pad):
        return None
    batch_padding, (top, _), (left, _), channel_padding = pad.op.amounts
    if any(batch_padding) or any(channel_padding):
        return None
    fill = pad.input(2) or constant(np.zeros(()))
    implicit_fill = -math.inf if isinstance(node.op, MaxPool2D) else 0
    if not fill.is_constant or np.any(fill.data != implicit_fill):
        return None
    op = copy(node.op)
    op.window = op.window._replace(top=op.window.top + top, left=op.window.left + left)
    if not taps(op.window, pad.operand().shape[1:3], op.outputs[0].shape[1:3]):
        return None  # Every window would lie wholly in the padding.
    return [replace(node, op=op, inputs=[pad.operand(), *node.inputs[1:]])]


def fuse_into_layer(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Merge an addition or a clamp into the kernel of the layer before it."""
    if not is_addition(node) and not isinstance(node.op, Clamp):
        return None
    for slot, value in enumerate(node.inputs):
        layer = context.find_exclusive_producer(value)
        if not layer or not isinstance(layer.op, WeightedLayer) or layer.op.bounds != Bounds():
            continue
        if isinstance(node.op, Clamp):
            op = copy(layer.op)
            op.bounds = node.op.bounds
            return replace_node(node, replace(layer, op=op).with_inputs(layer.inputs))
        term = node.operand(1 - slot)
        term_slot = _choose_term_slot(term, layer.op, layer.outputs[0], node.outputs[0])
        if term_slot is not None and layer.input(term_slot) is None:
            return replace_node(node, layer.with_input(term_slot, term))
    return None


def _choose_term_slot(
    term: Value, layer: WeightedLayer, layer_output: Value, total: Value
) -> int | None:
    """Return the layer's input for `term` in `total = layer_output + term`, if one fits.

    A per-channel vector becomes the bias, and a tensor of the output's size the residual addend.
    """
    if (total.size, total.varies) != (layer_output.size, layer_output.varies):
        return None
    trailing_size = 1  # The elements in the last axes that `term` and `total` have in common.
    for term_size, total_size in zip(reversed(term.shape), reversed(total.shape), strict=False):
        if term_size != total_size:
            break
        trailing_size *= term_size
    if not term.varies and term.size == trailing_size == layer_output.shape[-1]:
        return layer.bias_slot
    if (term.size, term.varies) == (total.size, total.varies):
        return layer.addend_slot
    return None


def enable_winograd(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Allow a convolution to use Winograd's algorithm, if the micro-batch is large enough for it.

    Lavin and Gray, 2016, "Fast Algorithms for Convolutional Neural Networks".
    """
    if not isinstance(node.op, Conv2D) or not winograd.supports_window(node.op.window):
        return None
    op = copy(node.op)
    op.allows_winograd = True
    op.thread_elements = winograd.scratch_elements(op.outputs[0].shape, node.operand().shape[3])
    return [replace(node, op=op)]


def enable_integer_matmul(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Let a layer multiply integers if its input and its frozen filters are quantized to 8 bits."""
    if not isinstance(node.op, Dense) or isinstance(node.op, MatMulWeights) or not node.input(1):
        return None
    input_scale = _find_8_bit_scale(node.operand(), context)
    filter_scales = node.operand(1).row_scales
    if not input_scale or filter_scales is None or len(filter_scales) != node.outputs[0].shape[-1]:
        return None
    if min(len(filter_scales), node.op.depth) < _MIN_INTEGER_MATMUL_SIZE:
        return None
    op = copy(node.op)
    op.integer_scales = IntegerScales(input_scale, filter_scales)
    return [replace(node, op=op)]


def _find_8_bit_scale(value: Value, context: RewriteContext) -> float | None:
    """Return the scale of the 8-bit fake quantization that produced `value`, if there is one.

    The scale in the file is not used, since a tensor whose range is recalibrated is not rounded.
    """
    while (node := context.get_producer(value)) and isinstance(node.op, View | Selection):
        value = node.operand(node.op.data_slot if isinstance(node.op, Selection) else 0)
    if not node or not isinstance(node.op, WeightedLayer | Clamp):
        return None
    low, high, scale = node.op.bounds
    # The range must be within 255 steps of zero, as with int8 and uint8.
    return scale if max(-low, high) < (_MAX_8_BIT_MAGNITUDE + 0.5) * scale else None
