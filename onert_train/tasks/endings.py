"""Finds the logits behind an output, so that cross-entropy never takes the log of a probability."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..compiler.program import Node, outputs_of, site_of
from ..data.targets import Classes
from ..graph.ops.activations import Clamp, Formula, Softmax, Unary
from ..graph.ops.joining import Concatenation
from ..graph.ops.pooling import AveragePool2D
from ..graph.ops.reductions import Mean
from ..graph.ops.resizing import Resize
from ..graph.ops.slicing import Selection, Transpose
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.special import logistic

_TINY = 1e-7
_LOG = Formula(lambda p: np.log(np.maximum(p, 1e-30)), lambda p: 1 / np.maximum(p, 1e-30))
_LOGIT = Formula(
    lambda p: np.log(np.maximum(p, _TINY) / np.maximum(1 - p, _TINY)),
    lambda p: (p > _TINY) / np.maximum(p, _TINY) + (1 - p > _TINY) / np.maximum(1 - p, _TINY),
)
_DEEPEST_JOIN = 4


Squash = Literal["softmax", "logistic"]


class Ending(NamedTuple):
    """How an output ends. `nodes` compute `logits`, in the output's shape; None if they cannot."""

    squash: Squash | None
    classes: Classes | None
    logits: Value | None
    nodes: Sequence[Node] = ()

    def logits_for(self, squash: Squash, output: Value) -> tuple[Value, Sequence[Node]]:
        """What a loss that applies `squash` itself must read, and the nodes that compute it."""
        if self.logits and not (squash == "logistic" and self.squash == "softmax"):
            return self.logits, self.nodes
        node = applied(_LOG if squash == "softmax" else _LOGIT, output)
        return node.outputs[0], [node]


def applied(formula: Formula, value: Value) -> Node:
    op = Unary(site_of(value), formula)
    return Node(op, [value], outputs_of(op, [value]), "logits")


def find_ending(producers: Mapping[Value, Node], output: Value, depth: int = 0) -> Ending:
    tail, value = [], output
    while (node := producers.get(value)) and (_moves(node) or _blends(node)):
        tail.append(node)
        value = node.operand(getattr(node.op, "source", 0))
    ending = _squashing(producers, node, depth) if node else None
    if ending is None:
        return Ending(None, None, output)
    for node in reversed(tail):
        ending = _through(node, ending)
    return ending


def _moves(node: Node) -> bool:
    if isinstance(node.op, Clamp):  # The rounding of quantized probabilities.
        return node.op.bounds.low <= 0 and (node.op.bounds.high > 0.99 or bool(node.op.bounds.step))
    return isinstance(node.op, View | Transpose)


def _blends(node: Node) -> bool:
    """Probabilities stay probabilities, but no longer have logits of their own."""
    return isinstance(node.op, Mean | AveragePool2D | Resize | Selection)


def _squashing(producers: Mapping[Value, Node], node: Node, depth: int) -> Ending | None:
    op = node.op
    if isinstance(op, Softmax):
        classes, beta = Classes(node.operand().shape[-1]), op.beta
        if beta == 1:
            return Ending("softmax", classes, node.operand())
        scaled = applied(
            Formula(lambda x: beta * x, lambda x: np.full_like(x, beta)), node.operand()
        )
        return Ending("softmax", classes, scaled.outputs[0], [scaled])
    if isinstance(op, Unary) and op.formula.function is logistic:
        return Ending("logistic", None, node.operand())
    if isinstance(op, Concatenation) and depth < _DEEPEST_JOIN:
        parts = [find_ending(producers, value, depth + 1) for value in node.present_inputs]
        if parts[0].squash and len({part[:2] for part in parts}) == 1:
            if not all(part.logits for part in parts):
                return parts[0]._replace(logits=None, nodes=())
            joined = node.rebuilt([part.logits for part in parts])
            nodes = [*(earlier for part in parts for earlier in part.nodes), joined]
            return parts[0]._replace(logits=joined.outputs[0], nodes=nodes)
    return None


def _through(node: Node, ending: Ending) -> Ending:
    if isinstance(node.op, Clamp):
        return ending
    classes, after = ending.classes, node.outputs[0].shape
    if classes and isinstance(node.op, Transpose):
        before = node.operand().shape
        axes = [
            a
            for a in range(len(before))
            if Classes(before[a], math.prod(before[a + 1 :])) == classes
        ]
        moved = node.op.order.index(axes[0]) if axes else len(after) - 1
        classes = Classes(after[moved], math.prod(after[moved + 1 :]))
    if not _moves(node):
        if classes and Classes(math.prod(after[-1:])) != classes:  # Some of the classes are gone.
            return Ending("logistic", None, None)
        return ending._replace(logits=None, nodes=())
    if not ending.logits:
        return ending._replace(classes=classes)
    twin = node.rebuilt([ending.logits, *node.inputs[1:]])
    return Ending(ending.squash, classes, twin.outputs[0], [*ending.nodes, twin])


def probabilities(logits: Array, squash: Squash, axis: int = -1) -> Array:
    if squash == "logistic":
        return logistic(logits)
    powers: Array = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis=axis, keepdims=True))
