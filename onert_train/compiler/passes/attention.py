"""Finds `softmax(factor * q @ k.T + mask) @ v`, with the transposes around its heads."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from ...graph.algebra import X, number
from ...graph.ops.activations import Softmax
from ...graph.ops.arithmetic import Binary, BroadcastTo, build_product, build_sum
from ...graph.ops.attention import Attention, Layout
from ...graph.ops.base import Op, Spec
from ...graph.ops.linear import BatchMatMul
from ...graph.ops.logic import Select
from ...graph.ops.site import Site
from ...graph.ops.slicing import Transpose
from ...graph.value import Value, constant
from ...kernels.arrays import Shape
from ..program import Node, is_sum, site_of
from .rewriting import Context, named, new_node, scalar, standing_for

_SWALLOWING = -1e30  # No score added to this changes it.


@dataclass
class _Scores:
    """What lies between the first product and the softmax."""

    factor: float
    shape: Shape | None = None  # That the mask broadcasts to.
    mask: Value | None = None
    # A choice of a finite fill equals a sum only while no other mask hides the rest of a row.
    must_stay_alone: bool = False
    nodes: list[Node] = field(default_factory=list)  # They compute the mask.

    def emit(self, build: Callable[[Site], Op], like: Node, *inputs: Value) -> Value:
        self.nodes.append(new_node(build(site_of(*inputs)), inputs, like))
        return self.nodes[-1].outputs[0]

    def add_mask(self, mask: Value, node: Node) -> bool:
        """Says whether it can be added to the others."""
        self.shape = self.shape or node.outputs[0].shape
        if self.shape != node.outputs[0].shape or (self.mask and self.must_stay_alone):
            return False
        if self.factor != 1:
            mask = self.emit(build_product, node, mask, constant(np.array(self.factor, mask.dtype)))
        self.mask = self.emit(build_sum, node, self.mask, mask) if self.mask else mask
        return True


def fuse_attention(node: Node, context: Context, fewest_keys: int) -> Sequence[Node] | None:
    if not isinstance(node.op, BatchMatMul) or node.op.adjoint[0]:
        return None
    if node.operand().shape[-1] < fewest_keys:
        return None
    weights, softmax = node.operand().shape, context.behind_views(node.operand())
    if not softmax or type(softmax.op) is not Softmax:
        return None
    scores = _Scores(softmax.op.beta)
    first = _first_product(softmax.operand(), scores, context)
    if not first or not isinstance(first.op, BatchMatMul):
        return None
    operands = [*first.present_inputs, node.operand(1)]
    count = math.prod(weights[:-2])
    has_own_matrices = all(math.prod(v.shape[:-2]) == count for v in (*operands, *node.outputs))
    if first.outputs[0].shape[-2:] != weights[-2:] or not has_own_matrices:
        return None

    origins = [_origin(value, context, scales=slot < 2) for slot, value in enumerate(operands)]
    heads = (scores.shape or _split_shape(origins[0][1], operands[0].shape))[:-2]
    swaps = first.op.adjoint[0], not first.op.adjoint[1], node.op.adjoint[1]
    inputs, layouts = [], []
    for value, origin, is_swapped in zip(operands, origins, swaps, strict=True):
        source, transpose, factor = origin
        layout = _layout(transpose, (*heads, *value.shape[-2:]))
        inputs.append(source if layout else value)
        scores.factor *= factor if layout else 1
        layout = layout or Layout.plain((*heads, *value.shape[-2:]))
        layouts.append(layout._replace(is_swapped=is_swapped))
    result = Layout.plain((*heads, *node.outputs[0].shape[-2:]))
    op = Attention(layouts, result, scores.factor, node.outputs[0].dtype)
    fused = named("Attention", new_node(op, [*inputs, scores.mask], softmax))
    return standing_for(node, *scores.nodes, fused)


def _first_product(value: Value, scores: _Scores, context: Context) -> Node | None:
    """Walks back to it, and notes factors and masks on the way."""
    shape = value.shape
    while (node := context.behind_views(value)) and not isinstance(node.op, BatchMatMul):
        if scaled := scaled_by(node):
            value, scores.factor = scaled[0], scores.factor * scaled[1]
            continue
        masked = node.outputs[0].shape[-2:] == shape[-2:] and _masked(node, scores, context)
        if not masked or not scores.add_mask(masked[1], node):
            return None
        value = masked[0]
    return node if node and node.outputs[0].shape[-2:] == shape[-2:] else None


def scaled_by(node: Node) -> tuple[Value, float] | None:
    """The operand and the factor, if that is all that the node does."""
    numbers = [scalar(value) for value in node.inputs]
    is_finite = math.isfinite(sum(filter(None, numbers)))
    if not node.op.algebra or numbers.count(None) != 1 or not is_finite:
        return None
    result = node.op.algebra(*(X if n is None else number(n) for n in numbers))
    factor = result.factor_of(X) if result else 0
    if not factor or result != number(factor) * X:
        return None
    return node.operand(numbers.index(None)), factor


def _masked(node: Node, scores: _Scores, context: Context) -> tuple[Value, Value] | None:
    """The scores from before this node, and what it adds to them."""
    size = node.outputs[0].size
    if is_sum(node):
        for value, mask in node.present_inputs, node.present_inputs[::-1]:
            if value.size == size and mask not in context.learning and _has_product(value, context):
                source = context.producer(mask)
                is_spread = source and isinstance(source.op, BroadcastTo)
                return value, source.operand() if source and is_spread else mask
    if isinstance(node.op, Select) and not node.op.picks_rows:
        condition = node.operand()
        for slot in 1, 2:
            value, fill = node.operand(slot), node.operand(3 - slot)
            if value.size == size and _hides(condition, slot == 1, scalar(fill) or 0):
                scores.must_stay_alone |= scalar(fill) != -math.inf
                zero = constant(np.zeros((), fill.dtype))
                choices = (zero, fill) if slot == 1 else (fill, zero)
                return value, scores.emit(Select, node, condition, *choices)
    return None


def _hides(condition: Value, keeps: bool, fill: float) -> bool:
    """Whether adding `fill` does what choosing it does. In a row without scores it would not."""
    if not condition.is_constant:
        return fill == -math.inf
    return fill < _SWALLOWING and bool((condition.array == keeps).any(axis=-1).all())


def _has_product(value: Value, context: Context, depth: int = 4) -> bool:
    node = context.behind_views(value)
    if node and depth and isinstance(node.op, Binary | Select):
        return any(_has_product(source, context, depth - 1) for source in node.present_inputs)
    return bool(node and isinstance(node.op, BatchMatMul))


def _origin(value: Value, context: Context, scales: bool) -> tuple[Value, Node | None, float]:
    """The value from before a Transpose and any factors, with these."""
    transpose, factor = None, 1.0
    while node := context.behind_views(value):
        if scales and (scaled := scaled_by(node)):
            value, factor = scaled[0], factor * scaled[1]
        elif isinstance(node.op, Transpose) and not transpose:
            value, transpose = node.operand(), node
        else:
            break
    return value, transpose, factor


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _split_shape(transpose: Node | None, shape: Shape) -> Shape:
    """The matrices with their batch and heads apart, which only then can be a view."""
    split = transpose.outputs[0].shape if transpose else shape
    return split if split[-2:] == shape[-2:] else shape


def _layout(transpose: Node | None, shape: Shape) -> Layout | None:
    if not transpose or not isinstance(transpose.op, Transpose):
        return Layout.plain(shape)
    is_view = _long_axes(transpose.outputs[0].shape) == _long_axes(shape)
    return Layout(transpose.operand().shape, transpose.op.order, shape) if is_view else None


def absorb_transpose(node: Node, context: Context) -> Sequence[Node] | None:
    """Lets attention write its heads where the following Transpose would put them."""
    before = context.behind_views(node.operand()) if isinstance(node.op, Transpose) else None
    if not before or not isinstance(before.op, Attention) or not isinstance(node.op, Transpose):
        return None
    op, (shape, dtype) = copy(before.op), node.op.outputs[0]
    is_plain = op.result == Layout.plain(op.result.shape)
    if not is_plain or _long_axes(node.operand().shape) != _long_axes(op.result.shape):
        return None
    op.result = Layout(shape, np.argsort(node.op.order).tolist(), op.result.shape)
    op.outputs = [Spec(shape, dtype)]
    return [replace(before, op=op, outputs=node.outputs)]
