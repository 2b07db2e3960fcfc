"""What all rewrites share: the walk over a program, and short ways to make nodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from ...graph.ops.base import Op
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.arrays import Shape
from ..program import Node, Program, outputs_of, site_of, trained_dependents

_Found = TypeVar("_Found")


class Context:
    """What a rewrite may ask. Producers are the rewritten nodes, and readers the original ones."""

    def __init__(self, program: Program) -> None:
        self.program, self._found = program, dict[object, Any]()
        self.producers: dict[Value, Node] = {}

    @cached_property
    def readers(self) -> defaultdict[Value, list[Node | None]]:
        """Once for each input that it is. None reads the program's outputs."""
        readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.program.nodes:
            for value in node.present_inputs:
                readers[value].append(node)
        for value in self.program.outputs:
            readers[value].append(None)
        return readers

    def found_by(self, search: Callable[["Context"], _Found]) -> _Found:
        """The result of a search of the whole program, which is made only once."""
        if search not in self._found:
            self._found[search] = search(self)
        found: _Found = self._found[search]
        return found

    @cached_property
    def learning(self) -> set[Value]:
        return trained_dependents(self.program)

    def producer(self, value: Value | None) -> Node | None:
        return None if value is None else self.producers.get(value)

    def sole_producer(self, value: Value | None) -> Node | None:
        """The producer of a value that nothing else reads."""
        return self.producer(value) if value is None or len(self.readers[value]) <= 1 else None

    def behind_views(self, value: Value | None) -> Node | None:
        """The same, however the value was reshaped on its way."""
        while (node := self.sole_producer(value)) and isinstance(node.op, View):
            value = node.operand()
        return node


Rewrite = Callable[[Node, Context], Sequence[Node] | None]


def rewritten(program: Program, rewrite: Rewrite) -> Program:
    context, nodes, has_changed = Context(program), [], False
    for old in program.nodes:
        new = rewrite(old, context)
        has_changed |= bool(new)
        for node in new or [old]:
            nodes.append(node)
            context.producers.update(dict.fromkeys(node.outputs, node))
    return replace(program, nodes=nodes).pruned() if has_changed else program


def new_node(op: Op, inputs: Sequence[Value | None], like: Node) -> Node:
    return Node(op, inputs, outputs_of(op, inputs), like.label, like.operation)


def named(name: str, node: Node) -> Node:
    """For profiles and faults: what it is, at the place of the operator that it stands for."""
    return replace(node, label=f"@{node.operation.index}_{name}") if node.operation else node


def viewed(source: Value, shape: Shape, like: Node) -> Node:
    return new_node(View(site_of(source), shape), [source], like)


def standing_for(old: Node, *nodes: Node) -> list[Node]:
    """These nodes, of which the last gives the old one's result in whatever shape."""
    (result,), (wanted,) = nodes[-1].outputs, old.outputs
    chain = nodes if result.shape == wanted.shape else (*nodes, viewed(result, wanted.shape, old))
    return [*chain[:-1], replace(chain[-1], outputs=old.outputs)]


def scalar(value: Value | None) -> float | None:
    return float(value.array.item()) if value and value.is_constant and value.size == 1 else None


def is_row(value: Value, of: Shape) -> bool:
    """Whether it is one vector for all samples, along the last axis of that shape."""
    return not value.varies and value.shape[-1:] == of[-1:] == (value.size,)
