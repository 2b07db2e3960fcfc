"""The framework of the passes: applies a rewrite to every node, and helps to build replacements.

A program is a list of nodes in execution order, and a `Value` is a tensor between them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from ...graph.ops.base import Op
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.arrays import Shape
from ..program import Node, Program, find_values_requiring_grad, make_outputs, make_site

_Result = TypeVar("_Result")


class RewriteContext:
    """Answers a rewrite's questions about the program.

    `producers` has the nodes so far, as already rewritten. `consumers` has the original nodes.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.producers: dict[Value, Node] = {}
        self._analyses: dict[object, Any] = {}

    @cached_property
    def consumers(self) -> defaultdict[Value, list[Node | None]]:
        """The nodes that read each value, once per use. None stands for a program output."""
        consumers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.program.nodes:
            for value in node.present_inputs:
                consumers[value].append(node)
        for value in self.program.outputs:
            consumers[value].append(None)
        return consumers

    @cached_property
    def requires_grad(self) -> set[Value]:
        """The values that depend differentiably on a trainable parameter."""
        return find_values_requiring_grad(self.program)

    def run_analysis(self, analysis: Callable[["RewriteContext"], _Result]) -> _Result:
        """Return the result of a whole-program analysis, which is computed once per pass."""
        if analysis not in self._analyses:
            self._analyses[analysis] = analysis(self)
        result: _Result = self._analyses[analysis]
        return result

    def get_producer(self, value: Value | None) -> Node | None:
        return None if value is None else self.producers.get(value)

    def get_exclusive_producer(self, value: Value | None) -> Node | None:
        """Return the value's producer if the value has at most one use, so that it can be fused."""
        if value is None or len(self.consumers[value]) > 1:
            return None
        return self.producers.get(value)

    def find_exclusive_producer(self, value: Value | None) -> Node | None:
        """Return `get_exclusive_producer(value)`, looking through reshapes and other views."""
        while (node := self.get_exclusive_producer(value)) and isinstance(node.op, View):
            value = node.operand()
        return node


Rewrite = Callable[[Node, RewriteContext], Sequence[Node] | None]
"""Returns the nodes that replace a node and write its output values, or None to keep the node.

A rewrite need not remove the earlier nodes that it makes unnecessary: they are pruned afterwards.
"""


def apply_rewrite(program: Program, rewrite: Rewrite) -> Program:
    """Offer each node to `rewrite` in execution order, and return the resulting program."""
    context = RewriteContext(program)
    nodes = []
    has_changed = False
    for original in program.nodes:
        replacement = rewrite(original, context)
        if replacement:
            has_changed = True
        for node in replacement or [original]:
            nodes.append(node)
            context.producers.update(dict.fromkeys(node.outputs, node))
    return replace(program, nodes=nodes).prune() if has_changed else program


def make_node(op: Op, inputs: Sequence[Value | None], original: Node) -> Node:
    """Return a new node that has the label and the file operation of `original`."""
    return Node(op, inputs, make_outputs(op, inputs), original.label, original.operation)


def make_reshape_node(source: Value, shape: Shape, original: Node) -> Node:
    return make_node(View(make_site(source), shape), [source], original)


def relabel(node: Node, name: str) -> Node:
    """Return the node labelled `@<index of its file operation>_<name>`, for profiles and errors."""
    return replace(node, label=f"@{node.operation.index}_{name}") if node.operation else node


def replace_node(original: Node, *nodes: Node) -> list[Node]:
    """Return `nodes` as the replacement for `original`.

    The last node takes over the original's output value, through a reshape if their shapes differ.
    """
    replacement = list(nodes)
    (result,) = replacement[-1].outputs
    (output,) = original.outputs
    if result.shape != output.shape:
        replacement.append(make_reshape_node(result, output.shape, original))
    replacement[-1] = replace(replacement[-1], outputs=original.outputs)
    return replacement


def get_scalar(value: Value | None) -> float | None:
    """Return the number in a constant with one element, or None for any other value."""
    if value and value.is_constant and value.size == 1:
        return float(value.array.item())
    return None


def is_channel_vector(value: Value, shape: Shape) -> bool:
    """Return whether the value is one vector for all samples, along the last axis of `shape`."""
    return not value.varies and value.shape[-1:] == shape[-1:] == (value.size,)
