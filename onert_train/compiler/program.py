"""The graph ready to compute: real numbers, known shapes, constants folded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..graph.ir import Operation
from ..graph.ops.arithmetic import Binary
from ..graph.ops.base import Op
from ..graph.ops.site import Site
from ..graph.ops.views import View
from ..graph.value import Value


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    label: str
    operation: Operation | None = None  # What it stands for in the file.
    has_gradient: bool = True

    @property
    def present_inputs(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def input(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def operand(self, slot: int = 0) -> Value:
        value = self.inputs[slot]
        assert value is not None
        return value

    def rebuilt(self, inputs: Sequence[Value | None]) -> "Node":
        """The same operator on other inputs of the same shapes."""
        return replace(self, inputs=inputs, outputs=outputs_of(self.op, inputs))

    def with_input(self, slot: int, value: Value | None) -> "Node":
        inputs = [*map(self.input, range(max(slot + 1, len(self.inputs))))]
        inputs[slot] = value
        return self.rebuilt(inputs)


def outputs_of(op: Op, inputs: Iterable[Value | None]) -> list[Value]:
    varies = any(value.varies for value in inputs if value is not None)
    return [Value(spec.shape, spec.dtype, varies) for spec in op.outputs]


def site_of(*inputs: Value | None, **options: object) -> Site:
    """For an operator that the file does not have."""
    return Site("a pass", inputs, options, [])


def is_sum(node: Node) -> bool:
    return isinstance(node.op, Binary) and node.op.function is np.add


def origin_of(value: Value, producers: Mapping[Value, Node]) -> Node | None:
    """The node that has computed it, behind any views."""
    while (node := producers.get(value)) and isinstance(node.op, View):
        value = node.operand()
    return node


@dataclass(frozen=True)
class Program:
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def pruned(self) -> "Program":
        """Without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.present_inputs)
        return replace(self, nodes=kept[::-1])

    def flops(self) -> int:
        return sum(node.op.flops for node in self.nodes)


def trained_dependents(program: Program) -> set[Value]:
    """The trained parameters and the values that are differentiable functions of them."""
    found = {value for node in program.nodes for value in node.present_inputs if value.trained}
    for node in program.nodes:
        if node.has_gradient and found.intersection(node.inputs):
            found.update(v for v in node.outputs if v.dtype.kind in "fc")
    return found


def _frozen_endings(program: Program) -> set[Node]:
    """The nodes behind the last layers of outputs that do not learn. Losses look through them."""
    moving = {v for node in program.nodes for v in node.present_inputs if v.trained or v.is_live}
    for node in program.nodes:
        if moving.intersection(node.inputs):
            moving.update(node.outputs)
    ends, found = set(program.outputs) - moving, set()
    for node in reversed(program.nodes):
        if ends.intersection(node.outputs) and not node.op.flops:
            found.add(node)
            ends.update(node.present_inputs)
    return found


def split_frozen_front(program: Program, feeds: Sequence[Value]) -> tuple[Program, Program]:
    """Cuts off the part that depends on `feeds` alone and on nothing trained.

    The front's outputs are the first inputs of the rest, whose other inputs follow.
    """
    frozen, common, front, rest = set(feeds), set[Value](), [], []
    endings = _frozen_endings(program)
    for node in program.nodes:
        changing = {v for v in node.present_inputs if not (v.is_constant or v in common)}
        if not changing:  # It is the same for all samples, so each side computes its own.
            common.update(node.outputs)
            front.append(node)
            rest.append(node)
        elif changing <= frozen and node not in endings:
            frozen.update(node.outputs)
            front.append(node)
        else:
            rest.append(node)
    read = [*(value for node in rest for value in node.present_inputs), *program.outputs]
    border = list(dict.fromkeys(value for value in read if value in frozen))
    others = [value for value in program.inputs if value not in frozen]
    behind = Program(rest, [*border, *others], program.outputs)
    return Program(front, feeds, border).pruned(), behind.pruned()
