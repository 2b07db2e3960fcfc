"""The ends of a language model's program: the loss of the next tokens, or their logits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compiler.passes.attention import scaled_by
from ...compiler.passes.rewriting import is_row
from ...compiler.program import Node, Program, is_sum, outputs_of, trained_dependents
from ...compiler.side_by_side import is_tanh, squeeze_of
from ...data.ports import Ports
from ...data.sequences import Sequences, sequences_in
from ...data.source import Feed, Field, Pick, Source
from ...graph.ops.linear import FullyConnected
from ...graph.ops.next_tokens import Mix, NextLogits, NextTokenEntropy, Projection, Squeeze
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.arrays import Array
from ...runtime.executable import Seeds
from ..classify import USUAL_LOSS
from ..losses import Loss
from ..metrics import Metric
from ..objective import Objective
from ..scoring import Scoring

_LARGEST_EXPONENT = 700


def sequences_of_source(source: Source) -> Sequences:
    sequences = sequences_in(source)
    assert sequences is not None
    return sequences


class NextTokenLoss(Loss):
    choice, name, title, is_selective = None, USUAL_LOSS["softmax"], "NextTokenLoss", True

    def __init__(self, mix: Mix) -> None:
        self.mix, parts = mix, (self.name, "the teacher's divergence")
        self.name = " + ".join(name for name, weight in zip(parts, mix, strict=True) if weight)


class Perplexity(Metric):
    width = size = 2

    def figures(self, sums: Array) -> Mapping[str, Any]:
        loss = float(sums[0] / (sums[1] or 1))
        return {"metrics": {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}}


def _projection(program: Program) -> tuple[Projection, list[Value | None]]:
    """The last layer with what follows it, and its inputs; or else just the logits."""
    producers, logits, behind = program.producers(), program.outputs[0], list[Node]()
    value, vocabulary, bias = logits, logits.shape[-1], None
    while node := producers.get(value):
        rows = [v for v in node.present_inputs if is_row(v, value.shape)]
        if isinstance(node.op, FullyConnected):
            squeeze, is_whole = squeeze_of(behind), value.shape[-1] == vocabulary
            if squeeze and is_whole and node.operand().varies and not (bias and node.input(2)):
                inputs = [node.operand(), node.operand(1), bias or node.input(2)]
                return Projection(node.op, squeeze, vocabulary), inputs
            break
        if is_sum(node) and len(rows) == 1 and not bias:
            bias = rows[0]
        elif isinstance(node.op, View) or (not bias and (is_tanh(node) or scaled_by(node))):
            behind.insert(0, node)
        else:
            break
        value = next(source for source in node.present_inputs if source.varies)
    return Projection(None, Squeeze(), vocabulary), [logits, None, None]


def _places(program: Program, batch: int) -> Value:
    logits = program.outputs[0]
    return Value((batch, logits.size // logits.shape[-1] // batch), np.dtype(np.int64))


class TokenScoring(Scoring):
    """A sample weighs as many as it has tokens that count."""

    def __init__(
        self, ports: Ports, objective: Objective, top_k: int | None = None, **more: bool
    ) -> None:
        super().__init__(ports, [objective], top_k, **more)
        assert isinstance(objective.loss, NextTokenLoss)
        self._mix = objective.loss.mix

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        plain, read = _projection(program)
        batch, moving = self._ports.batch, trained_dependents(program)
        learning = {slot: value for slot, value in enumerate(read) if value and value in moving}
        places, factors = _places(program, batch), Value((batch,), program.outputs[0].dtype)
        taught = (
            Value((*places.shape, f.shape[-1]), factors.dtype if f.dtype.kind == "f" else f.dtype)
            for f in feeds[1:]
        )
        given = [places, *taught, factors]
        op = NextTokenEntropy(plain, batch, factors, learning, self._mix)
        figures, *gradients = results = outputs_of(op, given)
        for gradient, value in zip(gradients, learning.values(), strict=True):
            gradient.varies = value.varies
        node = Node(op, [*read, *given], results, NextTokenLoss.title, has_gradient=False)
        outputs = [figures, *(program.outputs[1:] if self._passes_on else ())]
        whole = Program([*program.nodes, node], [*program.inputs, *given], outputs)
        return whole.pruned(), dict(zip(gradients, learning.values(), strict=True))

    def shares(self, source: Source, pick: Pick) -> list[Array]:
        return [source.weights(pick.rows) * sequences_of_source(source).counts[pick.rows]]


class LogitsAt(NamedTuple):
    """A tail for the logits at the one position of each sample whose target is not negative."""

    fields: tuple[Field]
    batch: int

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        (plain, read), places = _projection(program), _places(program, self.batch)
        op = NextLogits(plain, program.outputs[0], self.batch)
        node = Node(op, [*read, places], outputs_of(op, [places]), "logits")
        return Program([*program.nodes, node], [*program.inputs, places], node.outputs).pruned(), {}
