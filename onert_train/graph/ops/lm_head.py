"""A language model's output projection (lm_head), fused with its loss.

Logits are computed only at the positions that need them, and a few rows at a time, so the full
(positions, vocabulary) matrix is never in memory.

A *row* is one token position of one sample. `stored` lists the layer's quantized weights, if any,
for the memory estimate.
"""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from ...kernels.arrays import Array, blocks
from ...kernels.epilogue import Epilogue
from ..value import Value
from .base import Call, Op, TensorSpec, flatten
from .linear import Dense

# The size of the chunks of positions whose logits are in memory together.
_MAX_CHUNK_LOGITS = 1 << 22
_MIN_CHUNK_ROWS = 32
_MAX_CHUNK_ROWS = 256
# Added to the probability outside the teacher's top k, an inexact difference in float32.
_TAIL_EPSILON = 1e-4

_TARGETS = 3  # The input slot after the layer's data, weights and bias.


class LogitScaling(NamedTuple):
    """Scaling and soft capping of logits `z`: `cap * tanh(factor * z / cap)`.

    With a `cap` of 0, it is just `factor * z`.
    """

    factor: float = 1.0
    cap: float = 0.0


class TokenLossWeights(NamedTuple):
    """The loss weights of the next-token cross-entropy and of the KL divergence from a teacher."""

    labels: float = 1.0
    teacher: float = 0.0


class LMHead(Op):
    """The lm_head. Its inputs are its layer's data, weights and bias, and a target per position.

    Positions with a negative target are skipped. If `layer` is None, the data are the logits.
    """

    def __init__(self, layer: Dense | None, scaling: LogitScaling, vocabulary: int) -> None:
        self.layer = layer
        self.scaling = scaling
        self.vocab_size = vocabulary

    def with_layer(self, layer: Dense) -> Self:
        """Return a copy that computes the logits with another layer."""
        head = copy(self)
        head.layer = layer
        head.stored = layer.stored
        return head

    def compute_logits(self, call: Call, rows: Array, logits: Array) -> Array:
        """Write the logits of these positions into `logits`, and return their hidden states."""
        hidden: Array = call.x.reshape(call.inputs[_TARGETS].size, -1)[rows]
        if self.layer:
            layer_call = Call(call.backend, [hidden, call.inputs[1]], [logits])
            self.layer.apply(layer_call, Epilogue(flatten(call.inputs[2])))
        else:
            logits[...] = hidden
        factor, cap = self.scaling
        if cap or factor != 1:
            logits *= factor / (cap or 1)
        if cap:
            np.multiply(np.tanh(logits, out=logits), cap, out=logits)
        return hidden


class NextTokenLogits(LMHead):
    """Outputs each sample's logits at its one position that is not skipped, for generation."""

    def __init__(self, head: LMHead, data: Value, batch: int) -> None:
        super().__init__(head.layer, head.scaling, head.vocab_size)
        self.stored = head.stored
        self.outputs = [TensorSpec((batch, self.vocab_size), data.dtype)]

    def forward(self, call: Call) -> None:
        targets = call.inputs[_TARGETS]
        rows = np.flatnonzero(targets >= 0)
        if len(rows):
            logits = np.empty((len(rows), self.vocab_size), call.y.dtype)
            self.compute_logits(call, rows, logits)
            by_sample = call.y.reshape(-1, self.vocab_size)
            # Each sample has equally many positions, so this maps a position to its sample.
            by_sample[rows * len(by_sample) // targets.size] = logits


class LMHeadCrossEntropy(LMHead):
    """The lm_head fused with the next-token cross-entropy and its gradient.

    The targets are the next tokens. For distillation, they are followed by two inputs with the
    teacher's top-k tokens and their probabilities. The last input is each sample's gradient weight.

    The first output has four sums per sample: the loss and the token count, and then the same two
    for the cross-entropy alone. The other outputs are the gradients of the `trainable` inputs.
    """

    def __init__(
        self,
        head: LMHead,
        batch: int,
        data: Value,
        trainable: dict[int, Value],
        mix: TokenLossWeights,
    ) -> None:
        super().__init__(head.layer, head.scaling, head.vocab_size)
        self.stored = head.stored
        self.gradient_slots = list(trainable)
        self.loss_weights = mix
        gradients = [TensorSpec(value.shape, value.dtype) for value in trainable.values()]
        self.outputs = [TensorSpec((batch, 4), data.dtype), *gradients]
        rows = _MAX_CHUNK_LOGITS // self.vocab_size
        self._chunk_rows = int(np.clip(rows, _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS))
        num_buffers = 3 if self.scaling.cap else 1
        self.scratch_elements = self._chunk_rows * self.vocab_size * num_buffers
        self.flops = self.layer.flops if self.layer else 0

    def forward(self, call: Call) -> None:
        targets, *teacher, sample_weights = call.inputs[_TARGETS:]
        targets = targets.reshape(-1)
        sample_weights = sample_weights.reshape(-1)
        needs_gradient = sample_weights.any()
        positions = np.flatnonzero(targets >= 0)
        samples = positions * len(sample_weights) // len(targets)
        gradients = dict(zip(self.gradient_slots, call.outputs[1:], strict=True))
        sums = call.y.reshape(-1, 4)
        sums.fill(0)
        if needs_gradient:
            for gradient in gradients.values():
                gradient.fill(0)

        factor, cap = self.scaling
        num_chunks = max(1, math.ceil(len(positions) / self._chunk_rows))
        chunk_size = math.ceil(len(positions) / num_chunks)
        buffer = np.empty((chunk_size, 1, self.vocab_size), call.y.dtype)
        for chunk in blocks(len(positions), max(1, chunk_size)):
            rows = positions[chunk]
            logits = buffer[: len(rows)]
            hidden = self.compute_logits(call, rows, logits[:, 0])
            cap_derivative = 1 - np.square(logits / cap) if cap and needs_gradient else None
            weights = sample_weights[samples[chunk]] * factor
            top_k = [array.reshape(len(targets), -1)[rows] for array in teacher]
            losses = self._losses(call, logits, targets[rows], weights, top_k)
            np.add.at(sums, samples[chunk], losses)
            dlogits = logits  # Computing the losses overwrote them.
            if cap_derivative is not None:
                dlogits *= cap_derivative
            if needs_gradient:
                self._backpropagate(call, rows, hidden, dlogits[:, 0], gradients)

    def _losses(
        self, call: Call, logits: Array, targets: Array, weights: Array, top_k: Sequence[Array]
    ) -> Array:
        """Return the four loss terms of each row, and overwrite `logits` with their gradient.

        `top_k` is the teacher's tokens and their probabilities, or empty without a teacher.
        """
        losses = np.empty((len(targets), 4), logits.dtype)
        # Save the logits of the target and of the teacher's tokens before they are overwritten.
        saved = np.take_along_axis(logits[:, 0], np.column_stack([targets, *top_k[:1]]), 1)
        # This fills columns 0 and 1 of `losses` with the cross-entropy and the token count.
        call.backend.cross_entropy(logits, targets[:, None], None, weights, logits, losses, None)
        losses[:, 2:] = losses[:, :2]
        if top_k:
            # log q(token) = logit(token) - logit(target) + log q(target).
            log_q = saved[:, 1:] - saved[:, :1] - losses[:, :1]
            divergences = self._distill(logits[:, 0], targets, weights, log_q, *top_k)
            label_weight, teacher_weight = self.loss_weights
            losses[:, 0] = label_weight * losses[:, 0] + teacher_weight * divergences
        return losses

    def _distill(
        self, dlogits: Array, targets: Array, weights: Array, log_q: Array, tokens: Array, p: Array
    ) -> Array:
        """Turn the cross-entropy's gradient into the combined loss's, and return KL(p || q).

        `p` and `q` are the teacher's and the model's probabilities of the teacher's top-k `tokens`.
        All other tokens count as one more class, the tail.
        """
        label_weight, teacher_weight = self.loss_weights
        q = np.exp(log_q, dtype=np.float64)
        rows = np.arange(len(dlogits))
        p_tail = 1 + _TAIL_EPSILON - p.sum(1, np.float64)
        tail_ratio = p_tail / (1 + _TAIL_EPSILON - q.sum(1))
        softmax_weight = label_weight + teacher_weight * (p.sum(1) - tail_ratio * q.sum(1))
        dlogits *= softmax_weight[:, None].astype(dlogits.dtype)
        dlogits[rows, targets] += weights * (softmax_weight - label_weight)
        top_k_gradient = tail_ratio[:, None] * q - p
        dlogits[rows[:, None], tokens] += (teacher_weight * weights)[:, None] * top_k_gradient
        top_k_divergence = (p * (np.log(p.clip(1e-30)) - log_q)).sum(1)
        return np.asarray(top_k_divergence + p_tail * np.log(tail_ratio))

    def _backpropagate(
        self, call: Call, rows: Array, hidden: Array, dlogits: Array, gradients: Mapping[int, Array]
    ) -> None:
        """Add one chunk's share to the gradients of the layer's data, weights and bias, by slot."""
        dx, dw, dbias = (gradients.get(slot) for slot in range(_TARGETS))
        dhidden = dlogits
        if self.layer:
            dhidden = np.empty_like(hidden)
            layer_call = Call(call.backend, [hidden, call.inputs[1]], [None], [dlogits], [dhidden])
            self.layer.compute_gradients(layer_call, dhidden, dw, flatten(dbias))
        if dx is not None:
            dx.reshape(-1, dhidden.shape[1])[rows] = dhidden
