"""Reduces a program's results to their lowest and highest value, for measuring ranges."""

from dataclasses import replace

from ..graph.ops.base import Call, Op, Spec
from ..graph.value import Value
from .program import Node, Program, outputs_of


class _Extent(Op):
    def __init__(self, value: Value, batch: int) -> None:
        self.outputs = [Spec((batch, 2), value.dtype)]

    def forward(self, c: Call) -> None:
        runs = c.x.reshape(len(c.x), -1)
        c.y[..., 0], c.y[..., 1] = runs.min(1, keepdims=True), runs.max(1, keepdims=True)


def with_extents(program: Program, first: int, batch: int) -> Program:
    """From output `first` on, each sample gets the two extremes of its run of the file."""
    behind: dict[Value, Node] = {}
    for value in program.outputs[first:]:
        op = _Extent(value, batch)
        behind[value] = Node(op, [value], outputs_of(op, [value]), "range", has_gradient=False)
    # Each stands right behind its producer, so that no tensor stays in memory for its sake.
    nodes = [behind[value] for value in program.inputs if value in behind]
    for node in program.nodes:
        nodes += [node, *(behind[value] for value in node.outputs if value in behind)]
    extents = [behind[value].outputs[0] for value in program.outputs[first:]]
    return replace(program, nodes=nodes, outputs=[*program.outputs[:first], *extents])
