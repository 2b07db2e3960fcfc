"""Rewrites of a Program that save time and memory. None of them shows in the written file."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ..graph.ops.activations import Bounds, Clamp, Unary
from ..graph.ops.arithmetic import Binary
from ..graph.ops.base import Spec
from ..graph.ops.convolution import Conv2D, DepthwiseConv2D
from ..graph.ops.joining import Pad
from ..graph.ops.linear import Layer
from ..graph.ops.pooling import AveragePool2D, MaxPool2D
from ..graph.ops.site import Site
from ..graph.ops.slicing import Transpose
from ..graph.ops.views import View
from ..graph.value import Value, constant
from ..kernels.window import taps
from .program import Node, Program, outputs_of


@dataclass(frozen=True)
class Passes:
    """Switches for testing; every pass leaves the results as they are, up to rounding."""

    cancel_transposes: bool = True
    fold_pads: bool = True
    fuse_layers: bool = True
    share_views: bool = True
    in_place: bool = True
    reuse_memory: bool = True


class _Context:
    """What a rewrite may ask about the nodes before the one that it replaces."""

    def __init__(self, program: Program) -> None:
        self.producers: dict[Value, Node] = {}
        self.readers = Counter(value for node in program.nodes for value in node.present_inputs)
        self.readers.update(program.outputs)

    def producer(self, value: Value | None) -> Node | None:
        return None if value is None else self.producers.get(value)

    def sole_producer(self, value: Value | None) -> Node | None:
        """The producer of a value that nothing else reads."""
        return self.producer(value) if value is None or self.readers[value] <= 1 else None


Rewrite = Callable[[Node, _Context], Sequence[Node] | None]


def optimize(program: Program, passes: Passes) -> Program:
    rewrites: list[tuple[bool, Rewrite]] = [
        (passes.cancel_transposes, _sink_transposes),
        (passes.fold_pads, _fold_pad),
        (passes.fuse_layers, _fuse_into_layer),
    ]
    for enabled, rewrite in rewrites:
        if enabled:
            context, nodes = _Context(program), []
            for old in program.nodes:
                for node in rewrite(old, context) or [old]:
                    nodes.append(node)
                    context.producers.update(dict.fromkeys(node.outputs, node))
            program = replace(program, nodes=nodes).pruned()
    return program


def _transposed(source: Value, order: Sequence[int], label: str) -> Node:
    op = Transpose(source, order)
    moved = [axis for axis in order if source.shape[axis] > 1]
    if moved == sorted(moved):  # Only axes of length 1 move, so the memory stays as it is.
        return _viewed(source, op.outputs[0].shape, label)
    return Node(op, [source], outputs_of(op, [source]), label)


def _viewed(source: Value, shape: tuple[int, ...], label: str) -> Node:
    op = View(Site(label, [source], {}, []), shape)
    return Node(op, [source], outputs_of(op, [source]), label)


def _sink_transposes(node: Node, context: _Context) -> Sequence[Node] | None:
    """Moves a Transpose behind elementwise operators until it meets another and they merge."""
    if isinstance(node.op, Transpose):
        source, order = node.operand(), node.op.order
        before = context.producer(source)
        if before and isinstance(before.op, Transpose):
            source, order = before.operand(), tuple(before.op.order[axis] for axis in order)
        return [replace(_transposed(source, order, node.label), outputs=node.outputs)]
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
            nodes.append(_viewed(value, full, node.label))
            nodes.append(_transposed(nodes[-1].outputs[0], inverse, node.label))
            inputs.append(nodes[-1].outputs[0])
    op = copy(node.op)
    op.outputs = [Spec(tuple(shape[axis] for axis in inverse), dtype)]
    moved = replace(node, op=op).rebuilt(inputs)
    back = _transposed(moved.outputs[0], order, node.label)
    return [*nodes, moved, replace(back, outputs=node.outputs)]


def _fold_pad(node: Node, context: _Context) -> Sequence[Node] | None:
    """Lets a window reach outside the image instead of reading a padded copy of it."""
    pad = context.producer(node.inputs[0])
    if not isinstance(node.op, Conv2D | DepthwiseConv2D | AveragePool2D | MaxPool2D):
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


def _fuse_into_layer(node: Node, context: _Context) -> Sequence[Node] | None:
    """Applies a following bias or clamp while the layer's result is still in registers."""
    for slot, value in enumerate(node.inputs):
        layer = context.sole_producer(value)
        if not layer or not isinstance(layer.op, Layer) or layer.op.bounds != Bounds():
            continue
        if isinstance(node.op, Clamp):
            op = copy(layer.op)
            op.bounds = node.op.bounds
            return [replace(layer, op=op, outputs=node.outputs)]
        is_add = isinstance(node.op, Binary) and node.op.function is np.add
        if is_add and layer.input(layer.op.bias_slot) is None:
            bias, shape = node.operand(1 - slot), layer.outputs[0].shape
            is_bias = not bias.varies and bias.shape[-1:] == shape[-1:] == (bias.size,)
            if is_bias and node.outputs[0].shape == shape:
                inputs = [*layer.inputs[: layer.op.bias_slot], bias]
                return [replace(layer, inputs=inputs, outputs=node.outputs)]
    return None
