"""Cancels the transposes that converters from NCHW put around every convolution and pooling.

A pass returns the nodes that replace `node`, or None to keep it. A value `varies` if it depends on
the samples, as activations do and weights do not.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from ...graph.ops.activations import Clamp, Unary
from ...graph.ops.arithmetic import Binary
from ...graph.ops.base import TensorSpec
from ...graph.ops.slicing import Transpose
from ...graph.value import Value, constant
from ..program import Node
from .rewriting import RewriteContext, make_node, make_reshape_node


def sink_transposes(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Move each Transpose past elementwise operators until it meets another, and merge the two."""
    if isinstance(node.op, Transpose):
        return [_merge_transposes(node, node.op.order, context)]
    if isinstance(node.op, Unary | Binary | Clamp):
        return _move_transpose_after(node, context)
    return None


def _make_transpose_node(source: Value, order: Sequence[int], original: Node) -> Node:
    """Return a Transpose, or a reshape if only axes of length 1 move."""
    op = Transpose(source, order)
    long_axes = [axis for axis in order if source.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return make_reshape_node(source, op.outputs[0].shape, original)
    return make_node(op, [source], original)


def _merge_transposes(node: Node, order: Sequence[int], context: RewriteContext) -> Node:
    """Return one node for this Transpose and the one before it, if there is one."""
    source = node.operand()
    previous = context.get_producer(source)
    if previous and isinstance(previous.op, Transpose):
        source = previous.operand()
        order = tuple(previous.op.order[axis] for axis in order)
    return replace(_make_transpose_node(source, order, node), outputs=node.outputs)


def _find_common_order(node: Node, context: RewriteContext) -> Sequence[int] | None:
    """Return the axis order if all of the node's activations come from equal Transposes."""
    orders = set()
    for value in node.present_inputs:
        if value.varies:
            producer = context.get_producer(value)
            if not producer or not isinstance(producer.op, Transpose):
                return None
            orders.add(producer.op.order)
    return orders.pop() if len(orders) == 1 else None


def _move_transpose_after(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Rewrite the elementwise `f(transpose(x), w)` as `transpose(f(x, inverse_transpose(w)))`."""
    shape, dtype = node.op.outputs[0]
    order = _find_common_order(node, context)
    if not order or len(order) != len(shape):
        return None
    inverse = np.argsort(order).tolist()
    nodes = []
    inputs = []
    for value in node.present_inputs:
        full_rank_shape = (1,) * (len(shape) - len(value.shape)) + value.shape
        if value.varies:
            inputs.append(context.producers[value].operand())
        elif value.is_constant:
            inputs.append(constant(value.array.reshape(full_rank_shape).transpose(inverse)))
        else:
            reshape = make_reshape_node(value, full_rank_shape, node)
            transpose = _make_transpose_node(reshape.outputs[0], inverse, node)
            nodes += [reshape, transpose]
            inputs.append(transpose.outputs[0])
    op = copy(node.op)
    op.outputs = [TensorSpec(tuple(shape[axis] for axis in inverse), dtype)]
    elementwise = replace(node, op=op).with_inputs(inputs)
    transpose = _make_transpose_node(elementwise.outputs[0], order, node)
    return [*nodes, elementwise, replace(transpose, outputs=node.outputs)]
