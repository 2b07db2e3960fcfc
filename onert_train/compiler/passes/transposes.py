"""Cancels the transposes that converters from NCHW put around every window."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from ...graph.ops.activations import Clamp, Unary
from ...graph.ops.arithmetic import Binary
from ...graph.ops.base import Spec
from ...graph.ops.slicing import Transpose
from ...graph.value import Value, constant
from ..program import Node
from .rewriting import Context, new_node, viewed


def _transposed(source: Value, order: Sequence[int], like: Node) -> Node:
    op = Transpose(source, order)
    moved = [axis for axis in order if source.shape[axis] > 1]
    if moved == sorted(moved):  # Only axes of length 1 move, so the memory stays as it is.
        return viewed(source, op.outputs[0].shape, like)
    return new_node(op, [source], like)


def sink_transposes(node: Node, context: Context) -> Sequence[Node] | None:
    """Moves a Transpose behind elementwise operators until it meets another and they merge."""
    if isinstance(node.op, Transpose):
        source, order = node.operand(), node.op.order
        before = context.producer(source)
        if before and isinstance(before.op, Transpose):
            source, order = before.operand(), tuple(before.op.order[axis] for axis in order)
        return [replace(_transposed(source, order, node), outputs=node.outputs)]
    if not isinstance(node.op, Unary | Binary | Clamp):
        return None
    shape, dtype = node.op.outputs[0]
    befores = [context.producer(value) for value in node.present_inputs if value.varies]
    orders = {b.op.order if b and isinstance(b.op, Transpose) else () for b in befores}
    if len(orders) != 1 or len(order := orders.pop()) != len(shape) or not shape:
        return None
    inverse = np.argsort(order).tolist()
    nodes, inputs = [], []
    for value in node.present_inputs:
        full = (1,) * (len(shape) - len(value.shape)) + value.shape
        if value.varies:
            inputs.append(context.producers[value].operand())
        elif value.is_constant:
            inputs.append(constant(value.array.reshape(full).transpose(inverse)))
        else:
            nodes.append(viewed(value, full, node))
            nodes.append(_transposed(nodes[-1].outputs[0], inverse, node))
            inputs.append(nodes[-1].outputs[0])
    op = copy(node.op)
    op.outputs = [Spec(tuple(shape[axis] for axis in inverse), dtype)]
    moved = replace(node, op=op).rebuilt(inputs)
    back = _transposed(moved.outputs[0], order, node)
    return [*nodes, moved, replace(back, outputs=node.outputs)]
