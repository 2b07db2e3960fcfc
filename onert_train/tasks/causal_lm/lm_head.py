"""Replaces a language model's LM head with an operator that computes the loss or chosen logits.

The LM head is the last layer, which projects to the vocabulary. Its logits for all positions would
take much memory, so the operators that replace it compute only the positions that have a target.

A program is the compiled model: a list of nodes, which read and write symbolic `Value`s. A tail's
`attach` appends nodes to it, and also returns the gradient seeds: the gradients from which
backpropagation starts, each with the value that it belongs to.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compiler.parallel_decode import is_tanh, match_scale_and_soft_cap
from ...compiler.passes.attention import match_scaling
from ...compiler.passes.rewriting import is_channel_vector
from ...compiler.program import Node, Program, find_values_requiring_grad, is_addition, make_outputs
from ...data.feed import BatchIndex, Feed
from ...data.ports import Ports
from ...data.sampler import Field, Sampler
from ...data.text.sequences import SequenceColumn, find_sequence_column
from ...graph.ops.linear import FullyConnected
from ...graph.ops.lm_head import (
    LMHead,
    LMHeadCrossEntropy,
    LogitScaling,
    NextTokenLogits,
    TokenLossWeights,
)
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.arrays import Array
from ...runtime.tail import GradientSeeds
from ..losses.base import Loss
from ..metrics.base import Metric
from ..metrics.definitions import define_metric
from ..objective import Objective
from ..scoring.scoring import Scoring

PERPLEXITY = define_metric("perplexity", "perplexity", has_column=True)
_MAX_LOG_PERPLEXITY = 700  # `math.exp` overflows a little above this.


def get_sequences(sampler: Sampler) -> SequenceColumn:
    """Return the token sequences in a language model's sampler."""
    sequences = find_sequence_column(sampler)
    assert sequences is not None
    return sequences


class NextTokenLoss(Loss):
    """The next-token cross-entropy, the KL divergence from a teacher, or a weighted sum of both.

    This class only describes the loss. `LMHeadCrossEntropy` computes it.
    """

    option = None
    name = "cce"
    title = "NextTokenLoss"
    ignores_targets = True

    def __init__(self, weights: TokenLossWeights) -> None:
        self.weights = weights
        terms = []
        if weights.labels:
            terms.append(NextTokenLoss.name)
        if weights.teacher:
            terms.append("the teacher's divergence")
        self.name = " + ".join(terms)


class Perplexity(Metric):
    """The exponential of the mean cross-entropy per token.

    `LMHeadCrossEntropy` measures its two sums: the cross-entropy and the number of tokens.
    """

    values_per_sample = 2
    sum_count = 2

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        cross_entropy, num_tokens = sums
        mean = float(cross_entropy / (num_tokens or 1))
        return {"metrics": {PERPLEXITY: math.exp(min(mean, _MAX_LOG_PERPLEXITY))}}


class TokenScoring(Scoring):
    """Ends a program with the LM head fused with the next-token loss and its gradient."""

    def __init__(
        self, ports: Ports, objective: Objective, top_k: int | None = None, **options: bool
    ) -> None:
        super().__init__(ports, [objective], top_k, **options)
        assert isinstance(objective.loss, NextTokenLoss)
        self._token_loss_weights = objective.loss.weights

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        batch_size = self._ports.batch_size
        head, head_inputs = _match_lm_head(program)
        requires_grad = find_values_requiring_grad(program)
        differentiated = {
            slot: value
            for slot, value in enumerate(head_inputs)
            if value and value in requires_grad
        }

        float_dtype = program.outputs[0].dtype
        targets = _make_target_value(program, batch_size)
        teacher_targets = []
        for feed in feeds[1:]:  # The teacher's top-k tokens and their probabilities.
            dtype = float_dtype if feed.dtype.kind == "f" else feed.dtype
            teacher_targets.append(Value((*targets.shape, feed.shape[-1]), dtype))
        sample_weights = Value((batch_size,), float_dtype)
        new_inputs = [targets, *teacher_targets, sample_weights]

        op = LMHeadCrossEntropy(
            head, batch_size, sample_weights, differentiated, self._token_loss_weights
        )
        op_outputs = make_outputs(op, new_inputs)
        sums, *gradients = op_outputs
        seeds = dict(zip(gradients, differentiated.values(), strict=True))
        for gradient, value in seeds.items():
            gradient.varies = value.varies
        node = Node(
            op, [*head_inputs, *new_inputs], op_outputs, NextTokenLoss.title, has_gradient=False
        )
        outputs = [sums]
        if self._keeps_extra_outputs:
            outputs += program.outputs[1:]
        extended = Program([*program.nodes, node], [*program.inputs, *new_inputs], outputs)
        return extended.prune(), seeds

    def compute_sample_weights(self, sampler: Sampler, batch: BatchIndex) -> list[Array]:
        """Weight each sequence by its number of targets, so that the loss is a mean over tokens."""
        target_counts = get_sequences(sampler).target_counts[batch.rows]
        return [sampler.get_weights(batch.rows) * target_counts]


class LogitsTail(NamedTuple):
    """Ends a program with each sample's logits at the one position whose target is not negative."""

    fields: tuple[Field]  # The field of the targets.
    batch_size: int

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        head, head_inputs = _match_lm_head(program)
        targets = _make_target_value(program, self.batch_size)
        op = NextTokenLogits(head, program.outputs[0], self.batch_size)
        node = Node(op, [*head_inputs, targets], make_outputs(op, [targets]), "logits")
        return Program([*program.nodes, node], [*program.inputs, targets], node.outputs).prune(), {}


def _match_lm_head(program: Program) -> tuple[LMHead, list[Value | None]]:
    """Return the LM head that computes a program's logits, and its data, weights and bias.

    The head is a fully connected layer. A separate bias, and then scaling and a tanh soft cap, may
    follow it. If the program ends otherwise, the result has no layer, and its data are the logits.

    A value that `varies` depends on the samples. A fully connected node's input 2 is its bias.
    """
    producers = program.producers()
    logits = program.outputs[0]
    vocab_size = logits.shape[-1]
    value = logits
    bias = None
    nodes_after_layer: list[Node] = []
    while node := producers.get(value):  # Walk back from the logits to the layer.
        if isinstance(node.op, FullyConnected):
            scaling = match_scale_and_soft_cap(nodes_after_layer)
            covers_vocabulary = value.shape[-1] == vocab_size
            has_two_biases = bias and node.input(2)
            if scaling and covers_vocabulary and node.operand().varies and not has_two_biases:
                inputs = [node.operand(), node.operand(1), bias or node.input(2)]
                return LMHead(node.op, scaling, vocab_size), inputs
            break
        vectors = [v for v in node.present_inputs if is_channel_vector(v, value.shape)]
        if is_addition(node) and len(vectors) == 1 and not bias:
            bias = vectors[0]
        elif isinstance(node.op, View) or (not bias and (is_tanh(node) or match_scaling(node))):
            nodes_after_layer.insert(0, node)
        else:
            break
        value = next(operand for operand in node.present_inputs if operand.varies)
    return LMHead(None, LogitScaling(), vocab_size), [logits, None, None]


def _make_target_value(program: Program, batch_size: int) -> Value:
    """Return a new program input for the target token at each position: [batch, positions]."""
    logits = program.outputs[0]
    num_positions = logits.size // logits.shape[-1] // batch_size
    return Value((batch_size, num_positions), np.dtype(np.int64))
