"""The scores behind an output that has no gradient: an index, a yes or no, a whole number."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..compiler.program import Node, outputs_of, site_of
from ..data.targets import Classes
from ..graph.ops import RULES, rule_of
from ..graph.ops.activations import Formula
from ..graph.ops.base import Decision, Op
from ..graph.ops.joining import Concatenation
from ..graph.ops.logic import Cast
from ..graph.ops.reductions import Ranking
from ..graph.ops.slicing import Slice, StridedSlice
from ..graph.ops.views import View
from ..graph.value import Value
from .endings import applied, find_ending

_SHIFTS = {Decision.NEAREST: 0.0, Decision.DOWN: -0.5, Decision.UP: 0.5}


class Decided(NamedTuple):
    """`nodes` compute the `scores`, on which a loss can learn to give the right `answer`."""

    kind: Literal["class", "truth", "number"]
    scores: Value
    answer: Value
    tensors: Sequence[int]  # The file's, that the scores are made of.
    classes: Classes | None = None
    nodes: Sequence[Node] = ()


def _keeps_all(node: Node) -> bool:
    """Converters write `x[0]` and `x[..., None]` as slices."""
    is_whole = (
        isinstance(node.op, Slice | StridedSlice) and node.operand().size == node.outputs[0].size
    )
    return isinstance(node.op, View) or is_whole


def find_decision(producers: Mapping[Value, Node], output: Value) -> Decided | None:
    node = producers.get(output)
    while node and _keeps_all(node):
        node = producers.get(node.operand())
    if node and isinstance(node.op, Concatenation) and not node.operation:
        return _over_time(producers, node)
    if node and isinstance(node.op, Cast) and (ahead := find_decision(producers, node.operand())):
        return ahead
    if not (node and node.operation and (decision := rule_of(node.operation).decision)):
        return None
    operands = [value for value in node.present_inputs if value.dtype.kind == "f"]
    if not any(value.varies for value in operands):
        return None
    first, answer = operands[0], node.outputs[-1]
    found = Decided("number", first, answer, node.operation.inputs[: len(operands)])
    if isinstance(node.op, Ranking):
        classes = Classes(first.shape[node.op.axis], math.prod(first.shape[node.op.axis + 1 :]))
        found = found._replace(kind="class", classes=classes)
        return found if decision is Decision.LARGEST else _mapped(found, -1, 0)
    if decision in (Decision.ABOVE, Decision.BELOW):
        high, low = operands[:: 1 if decision is Decision.ABOVE else -1]
        return _comparison(producers, found._replace(kind="truth"), high, low)
    if decision not in _SHIFTS or (isinstance(node.op, Cast) and answer.dtype.kind not in "iu"):
        return None
    if decision is Decision.NEAREST and find_ending(producers, first).squash:
        return found._replace(kind="truth")
    return _mapped(found, 1, _SHIFTS[decision]) if _SHIFTS[decision] else found


def _mapped(found: Decided, factor: float, shift: float) -> Decided:
    formula = Formula(lambda x: factor * x + shift, lambda x: np.full_like(x, factor))
    node = applied(formula, found.scores)
    return found._replace(scores=node.outputs[0], nodes=[*found.nodes, node])


def _node(op: Op, inputs: Sequence[Value]) -> Node:
    return Node(op, inputs, outputs_of(op, inputs), "scores")


def _comparison(
    producers: Mapping[Value, Node], found: Decided, high: Value, low: Value
) -> Decided:
    """A probability learns as one, whatever the threshold. Else the margin is the logit."""
    for value, other, sign in (high, low, 1), (low, high, -1):
        ending = find_ending(producers, value)
        if ending.squash and other.is_constant and value.shape == found.answer.shape:
            logits, nodes = ending.logits_for("logistic", value)
            return _mapped(found._replace(scores=logits, nodes=nodes), sign, 0)
    margin = _node(RULES["SUB"].build(site_of(high, low)), [high, low])
    return found._replace(scores=margin.outputs[0], nodes=[margin])


def _over_time(producers: Mapping[Value, Node], stack: Node) -> Decided | None:
    steps = [find_decision(producers, value) for value in stack.present_inputs]
    found = [step for step in steps if step]
    if len(found) < len(steps):
        return None
    nodes, axis, joined = (
        [node for step in found for node in step.nodes],
        stack.op.row_axis,
        list[Value](),
    )
    for values in [step.scores for step in found], [step.answer for step in found]:
        shape = (*values[0].shape[:axis], 1, *values[0].shape[axis:])
        views = [_node(View(site_of(value), shape), [value]) for value in values]
        rows = [view.outputs[0] for view in views]
        nodes += [*views, _node(Concatenation(site_of(*rows, axis=axis)), rows)]
        joined += nodes[-1].outputs
    return found[0]._replace(scores=joined[0], answer=joined[1], nodes=nodes)
