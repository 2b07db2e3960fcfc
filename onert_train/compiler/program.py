"""The compiler's intermediate representation: a list of nodes in execution order.

Unlike the file's `Graph`, a `Program` computes quantized tensors as floats, has static shapes, and
has its constants folded.

A `Value` is a tensor of the program, and a slot is an input's position. The model file has a fixed
batch size, usually 1, so a larger batch stacks several forward passes of it, called lanes. A value
`varies` if it differs between lanes, as activations do and weights do not.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..graph.ir import Operation
from ..graph.ops.arithmetic import Binary
from ..graph.ops.base import Op
from ..graph.ops.site import Site
from ..graph.ops.views import View
from ..graph.value import Value


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operator with the values that it reads and writes."""

    op: Op
    inputs: Sequence[Value | None]  # None is an omitted optional input.
    outputs: Sequence[Value]
    label: str  # Its name in profiles and error messages.
    operation: Operation | None = None  # The operation in the file that it was lowered from.
    has_gradient: bool = True

    @property
    def present_inputs(self) -> list[Value]:
        """The inputs that are not omitted."""
        return [value for value in self.inputs if value is not None]

    def input(self, slot: int) -> Value | None:
        """Return an optional input, or None if it is omitted."""
        return self.inputs[slot] if slot < len(self.inputs) else None

    def operand(self, slot: int = 0) -> Value:
        """Return a required input."""
        value = self.inputs[slot]
        assert value is not None
        return value

    def with_inputs(self, inputs: Sequence[Value | None]) -> "Node":
        """Return a copy that reads other inputs of the same shapes, and has new output values."""
        return replace(self, inputs=inputs, outputs=make_outputs(self.op, inputs))

    def with_input(self, slot: int, value: Value | None) -> "Node":
        """Return a copy with one input replaced or added, and with new output values."""
        inputs = [self.input(i) for i in range(max(slot + 1, len(self.inputs)))]
        inputs[slot] = value
        return self.with_inputs(inputs)


def make_outputs(op: Op, inputs: Iterable[Value | None]) -> list[Value]:
    """Return new values for the operator's outputs. They vary by lane if any input does."""
    varies = any(value.varies for value in inputs if value is not None)
    return [Value(spec.shape, spec.dtype, varies) for spec in op.outputs]


def make_site(*inputs: Value | None, **options: object) -> Site:
    """Bundle inputs and options into the `Site` from which an `Op` is constructed.

    This is for operators that the compiler inserts, so errors name "a pass" as their location.
    """
    return Site("a pass", inputs, options, [])


def is_addition(node: Node) -> bool:
    """Return whether the node is an elementwise addition."""
    return isinstance(node.op, Binary) and node.op.function is np.add


def find_producer(value: Value, producers: Mapping[Value, Node]) -> Node | None:
    """Return the node that computes `value`, looking through reshapes and other views."""
    while (node := producers.get(value)) and isinstance(node.op, View):
        value = node.operand()
    return node


@dataclass(frozen=True)
class Program:
    """The nodes, in execution order, that compute `outputs` from `inputs`."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def producers(self) -> dict[Value, Node]:
        """Return the node that writes each value."""
        return {value: node for node in self.nodes for value in node.outputs}

    def prune(self) -> "Program":
        """Return a copy without the nodes that no output depends on (dead code elimination)."""
        needed = set(self.outputs)
        live_nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                live_nodes.append(node)
                needed.update(node.present_inputs)
        return replace(self, nodes=live_nodes[::-1])

    def flops(self) -> int:
        """Return the FLOPs of one lane's forward pass."""
        return sum(node.op.flops for node in self.nodes)


def find_values_requiring_grad(program: Program) -> set[Value]:
    """Return the trainable parameters and the values that are differentiable functions of them."""
    values = {value for node in program.nodes for value in node.present_inputs if value.trained}
    for node in program.nodes:
        if node.has_gradient and values.intersection(node.inputs):
            values.update(value for value in node.outputs if value.dtype.kind in "fc")
    return values
