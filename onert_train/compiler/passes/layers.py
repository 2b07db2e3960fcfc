"""What layers take over from their neighbours, and faster ways to their products."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import takewhile

import numpy as np

from ...graph.ops.activations import Bounds, Clamp
from ...graph.ops.convolution import Conv2D, DepthwiseConv2D, GroupedConv2D
from ...graph.ops.joining import Pad
from ...graph.ops.linear import CodeSteps, Dense, Layer, TimesMatrix
from ...graph.ops.pooling import AveragePool2D, MaxPool2D
from ...graph.ops.slicing import Selection
from ...graph.ops.views import View
from ...graph.value import Value, constant
from ...kernels import winograd
from ...kernels.window import taps
from ..program import Node, is_sum
from .rewriting import Context, standing_for

_LARGEST_CODE = 255
_FEWEST = 64  # Filters, and weights in each. Below that, making the codes takes what they save.


def fold_pad(node: Node, context: Context) -> Sequence[Node] | None:
    """Lets a window reach outside the image instead of reading a padded copy of it."""
    pad = context.producer(node.inputs[0])
    if not isinstance(
        node.op, Conv2D | GroupedConv2D | DepthwiseConv2D | AveragePool2D | MaxPool2D
    ):
        return None
    if not pad or not isinstance(pad.op, Pad) or pad.op.amounts[0] + pad.op.amounts[3] != (0,) * 4:
        return None
    fill = pad.input(2) or constant(np.zeros(()))
    neutral = -math.inf if isinstance(node.op, MaxPool2D) else 0
    if not fill.is_constant or np.any(fill.data != neutral):
        return None
    op, (top, _), (left, _) = copy(node.op), *pad.op.amounts[1:3]
    op.window = op.window._replace(top=op.window.top + top, left=op.window.left + left)
    if not taps(op.window, pad.operand().shape[1:3], op.outputs[0].shape[1:3]):
        return None
    return [replace(node, op=op, inputs=[pad.operand(), *node.inputs[1:]])]


def fuse_into_layer(node: Node, context: Context) -> Sequence[Node] | None:
    """Applies a following sum or clamp while the layer's result is still in registers."""
    adds = is_sum(node)
    for slot, value in enumerate(node.inputs if adds or isinstance(node.op, Clamp) else ()):
        layer = context.behind_views(value)
        if not layer or not isinstance(layer.op, Layer) or layer.op.bounds != Bounds():
            continue
        if isinstance(node.op, Clamp):
            op = copy(layer.op)
            op.bounds = node.op.bounds
            return standing_for(node, replace(layer, op=op).rebuilt(layer.inputs))
        term = node.operand(1 - slot)
        place = _slot_for(term, layer.op, layer.outputs[0], node.outputs[0])
        if place is not None and layer.input(place) is None:
            return standing_for(node, layer.with_input(place, term))
    return None


def _slot_for(term: Value, layer: Layer, product: Value, total: Value) -> int | None:
    if (total.size, total.varies) != (product.size, product.varies):
        return None
    ends = zip(reversed(term.shape), reversed(total.shape), strict=False)
    trailing = math.prod(size for size, _ in takewhile(lambda pair: pair[0] == pair[1], ends))
    if not term.varies and term.size == trailing == product.shape[-1]:
        return layer.bias_slot
    return layer.addend_slot if (term.size, term.varies) == (total.size, total.varies) else None


def allow_tiles(node: Node, context: Context) -> Sequence[Node] | None:
    """Whether they pay is settled later, by the width of the micro-batch."""
    if not isinstance(node.op, Conv2D) or not winograd.fits(node.op.window):
        return None
    op, shape = copy(node.op), node.op.outputs[0].shape
    op.may_tile = True
    op.thread_elements = winograd.scratch_elements(shape, node.operand().shape[3])
    return [replace(node, op=op)]


def multiply_codes(node: Node, context: Context) -> Sequence[Node] | None:
    """Lets a layer multiply integers if its data and its frozen filters hold 8-bit codes."""
    if not isinstance(node.op, Dense) or isinstance(node.op, TimesMatrix) or not node.input(1):
        return None
    filters, step = node.operand(1), _step_of(node.operand(), context)
    if not step or filters.steps is None or len(filters.steps) != node.outputs[0].shape[-1]:
        return None
    if min(len(filters.steps), node.op.depth) < _FEWEST:
        return None
    op = copy(node.op)
    op.steps = CodeSteps(step, filters.steps)
    return [replace(node, op=op)]


def _step_of(value: Value, context: Context) -> float:
    """Of the rounding that made it, or 0. What the file says may not hold while a range is open."""
    while (node := context.producer(value)) and isinstance(node.op, View | Selection):
        value = node.operand(getattr(node.op, "source", 0))
    low, high, step = node.op.bounds if node and isinstance(node.op, Layer | Clamp) else Bounds()
    return step if max(-low, high) < (_LARGEST_CODE + 0.5) * step else 0
