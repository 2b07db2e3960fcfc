"""Fuses `softmax(factor * q @ k.T + mask) @ v` and the transposes of its heads into one node.

The fused operator does not keep the attention weights, so its memory is linear in the sequence
length.

A value's *exclusive producer* is the node that computes it, if nothing else uses the value. Only
such a node can be fused away. `adjoint[i]` says that a product transposes its operand `i`.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...graph.algebra import X, number
from ...graph.ops.activations import Softmax
from ...graph.ops.arithmetic import Binary, BroadcastTo, build_add, build_mul
from ...graph.ops.attention import Attention, MatrixLayout
from ...graph.ops.base import Op, TensorSpec
from ...graph.ops.linear import BatchMatMul
from ...graph.ops.logic import Select
from ...graph.ops.site import Site
from ...graph.ops.slicing import Transpose
from ...graph.value import Value, constant
from ...kernels.arrays import Shape
from ..program import Node, is_addition, make_site
from .rewriting import RewriteContext, get_scalar, make_node, relabel, replace_node

_MAX_ABSORBING_FILL = -1e30  # Adding a score to a number below this does not change the number.


class ScoreScaling(NamedTuple):
    """The product of a value and a constant factor."""

    operand: Value
    factor: float


class _Masking(NamedTuple):
    """The sum of attention scores and an additive mask."""

    scores: Value
    mask: Value


class _Operand(NamedTuple):
    """The queries, keys or values, traced back to `source` through a Transpose and a factor."""

    source: Value
    transpose: Node | None
    factor: float


@dataclass
class _ScoreTransform:
    """The factor and the mask between `q @ k.T` and the softmax, collected back to front."""

    factor: float
    mask: Value | None = None
    masked_shape: Shape | None = None  # The shape that the mask broadcasts to.
    # Set by a Select whose fill is finite, such as -1e38. It equals an added mask only while every
    # row keeps a visible score, which a second mask could break.
    allows_one_mask_only: bool = False
    mask_nodes: list[Node] = field(default_factory=list)  # New nodes that compute the mask.

    def add_node(self, build: Callable[[Site], Op], original: Node, *inputs: Value) -> Value:
        """Append a node to the mask's computation, and return its output."""
        node = make_node(build(make_site(*inputs)), inputs, original)
        self.mask_nodes.append(node)
        return node.outputs[0]

    def try_adding_mask(self, mask: Value, node: Node) -> bool:
        """Add the mask that `node` applies. Return False if it cannot be combined with the rest."""
        self.masked_shape = self.masked_shape or node.outputs[0].shape
        if self.masked_shape != node.outputs[0].shape or (self.mask and self.allows_one_mask_only):
            return False
        if self.factor != 1:
            factor = constant(np.array(self.factor, mask.dtype))
            mask = self.add_node(build_mul, node, mask, factor)
        self.mask = self.add_node(build_add, node, self.mask, mask) if self.mask else mask
        return True


def fuse_attention(node: Node, context: RewriteContext, min_keys: int) -> Sequence[Node] | None:
    """Replace the attention that ends in `node`, its product of weights and values."""
    if not isinstance(node.op, BatchMatMul) or node.op.adjoint[0]:
        return None
    weights_shape = node.operand().shape
    if weights_shape[-1] < min_keys:
        return None
    softmax = context.find_exclusive_producer(node.operand())
    if not softmax or type(softmax.op) is not Softmax:
        return None
    transform = _ScoreTransform(softmax.op.beta)
    key_matmul = _find_key_matmul(softmax.operand(), transform, context)
    if not key_matmul or not isinstance(key_matmul.op, BatchMatMul):
        return None
    queries, keys = key_matmul.present_inputs
    values = node.operand(1)
    num_matrices = math.prod(weights_shape[:-2])
    broadcasts = any(
        math.prod(value.shape[:-2]) != num_matrices
        for value in (queries, keys, values, *node.outputs)
    )
    if key_matmul.outputs[0].shape[-2:] != weights_shape[-2:] or broadcasts:
        return None

    operands = [
        _trace_operand(queries, context, absorbs_factors=True),
        _trace_operand(keys, context, absorbs_factors=True),
        _trace_operand(values, context, absorbs_factors=False),
    ]
    unmerged_shape = transform.masked_shape or _unmerge_heads(operands[0].transpose, queries.shape)
    batch_shape = unmerged_shape[:-2]
    swaps = key_matmul.op.adjoint[0], not key_matmul.op.adjoint[1], node.op.adjoint[1]
    inputs = []
    layouts = []
    for value, operand, is_swapped in zip((queries, keys, values), operands, swaps, strict=True):
        shape = (*batch_shape, *value.shape[-2:])
        if layout := _find_strided_layout(operand.transpose, shape):
            inputs.append(operand.source)
            transform.factor *= operand.factor
        else:
            inputs.append(value)
            layout = MatrixLayout.plain(shape)
        layouts.append(layout._replace(is_swapped=is_swapped))
    output_layout = MatrixLayout.plain((*batch_shape, *node.outputs[0].shape[-2:]))
    op = Attention(layouts, output_layout, transform.factor, node.outputs[0].dtype)
    fused = relabel(make_node(op, [*inputs, transform.mask], softmax), "Attention")
    return replace_node(node, *transform.mask_nodes, fused)


def _find_key_matmul(
    softmax_input: Value, transform: _ScoreTransform, context: RewriteContext
) -> Node | None:
    """Walk back to the product `q @ k.T`, and record the factors and masks in `transform`."""
    matrix_shape = softmax_input.shape[-2:]
    scores = softmax_input
    while node := context.find_exclusive_producer(scores):
        has_matrix_shape = node.outputs[0].shape[-2:] == matrix_shape
        if isinstance(node.op, BatchMatMul):
            return node if has_matrix_shape else None
        if scaling := match_scaling(node):
            transform.factor *= scaling.factor
            scores = scaling.operand
            continue
        masking = _match_masking(node, transform, context) if has_matrix_shape else None
        if not masking or not transform.try_adding_mask(masking.mask, node):
            return None
        scores = masking.scores
    return None


def match_scaling(node: Node) -> ScoreScaling | None:
    """Return the operand and the factor if the node only multiplies by a finite, nonzero scalar."""
    scalars = [get_scalar(value) for value in node.inputs]
    is_finite = math.isfinite(sum(filter(None, scalars)))
    if not node.op.algebra or scalars.count(None) != 1 or not is_finite:
        return None
    # Evaluate the operator symbolically, with the symbol X for its one non-scalar input.
    result = node.op.algebra(*(X if scalar is None else number(scalar) for scalar in scalars))
    factor = result.coefficient_of(X) if result else 0
    if not factor or result != number(factor) * X:
        return None
    return ScoreScaling(node.operand(scalars.index(None)), factor)


def _match_masking(
    node: Node, transform: _ScoreTransform, context: RewriteContext
) -> _Masking | None:
    """Match an addition or a Select that masks attention scores. A Select becomes an addition."""
    size = node.outputs[0].size
    if is_addition(node):
        for scores, mask in node.present_inputs, node.present_inputs[::-1]:
            is_fixed_mask = mask not in context.requires_grad
            if scores.size == size and is_fixed_mask and _comes_from_matmul(scores, context):
                producer = context.get_producer(mask)
                if producer and isinstance(producer.op, BroadcastTo):
                    return _Masking(scores, producer.operand())
                return _Masking(scores, mask)
    if isinstance(node.op, Select) and not node.op.picks_rows:
        condition, if_true, if_false = node.present_inputs
        for scores, fill, visible_when in (if_true, if_false, True), (if_false, if_true, False):
            fill_value = get_scalar(fill) or 0
            if scores.size == size and _select_equals_addition(condition, visible_when, fill_value):
                if fill_value != -math.inf:
                    transform.allows_one_mask_only = True
                zero = constant(np.zeros((), fill.dtype))
                choices = (zero, fill) if visible_when else (fill, zero)
                return _Masking(scores, transform.add_node(Select, node, condition, *choices))
    return None


def _select_equals_addition(condition: Value, visible_when: bool, fill: float) -> bool:
    """Return whether adding `fill` to the hidden scores gives the same softmax as selecting it.

    For a finite fill, that holds only if every row has a visible score.
    """
    if not condition.is_constant:
        return fill == -math.inf
    return fill < _MAX_ABSORBING_FILL and bool((condition.array == visible_when).any(axis=-1).all())


def _comes_from_matmul(value: Value, context: RewriteContext, max_depth: int = 4) -> bool:
    """Return whether the value is a batched product, after a few elementwise operators at most."""
    node = context.find_exclusive_producer(value)
    if not node:
        return False
    if max_depth and isinstance(node.op, Binary | Select):
        return any(_comes_from_matmul(x, context, max_depth - 1) for x in node.present_inputs)
    return isinstance(node.op, BatchMatMul)


def _trace_operand(value: Value, context: RewriteContext, absorbs_factors: bool) -> _Operand:
    """Walk back through one Transpose at most and, if `absorbs_factors`, any constant factors."""
    transpose = None
    factor = 1.0
    while node := context.find_exclusive_producer(value):
        if absorbs_factors and (scaling := match_scaling(node)):
            factor *= scaling.factor
            value = scaling.operand
        elif isinstance(node.op, Transpose) and not transpose:
            transpose = node
            value = node.operand()
        else:
            break
    return _Operand(value, transpose, factor)


def _drop_unit_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _unmerge_heads(transpose: Node | None, shape: Shape) -> Shape:
    """Return `shape` as it was before a reshape merged the Transpose's batch and head axes.

    Only with those axes separate can the Transpose be read as a strided view.
    """
    if transpose and transpose.outputs[0].shape[-2:] == shape[-2:]:
        return transpose.outputs[0].shape
    return shape


def _find_strided_layout(transpose: Node | None, shape: Shape) -> MatrixLayout | None:
    """Return how to view the Transpose's input as `shape`, or None if that would take a copy."""
    if not transpose or not isinstance(transpose.op, Transpose):
        return MatrixLayout.plain(shape)
    if _drop_unit_axes(transpose.outputs[0].shape) != _drop_unit_axes(shape):
        return None
    return MatrixLayout(transpose.operand().shape, transpose.op.order, shape)


def absorb_transpose(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Merge a Transpose into the attention before it, which then writes its heads transposed."""
    if not isinstance(node.op, Transpose):
        return None
    attention = context.find_exclusive_producer(node.operand())
    if not attention or not isinstance(attention.op, Attention):
        return None
    layout = attention.op.result
    is_reshaped = _drop_unit_axes(node.operand().shape) != _drop_unit_axes(layout.shape)
    if layout != MatrixLayout.plain(layout.shape) or is_reshaped:
        return None
    shape, dtype = node.op.outputs[0]
    op = copy(attention.op)
    op.result = MatrixLayout(shape, np.argsort(node.op.order).tolist(), layout.shape)
    op.outputs = [TensorSpec(shape, dtype)]
    return [replace(attention, op=op, outputs=node.outputs)]
