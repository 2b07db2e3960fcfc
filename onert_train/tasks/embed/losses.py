"""Losses on the cosine similarities between a batch's embeddings.

Khosla et al. 2020, "Supervised Contrastive Learning".
Huang et al. 2024, "CoSENT: Consistent Sentence Embedding via Similarity Ranking".
"""

from collections.abc import Sequence

import numpy as np

from ...data.tabular.pairs import PAIR, SCORE
from ...kernels.arrays import Array
from ..losses.base import Loss

TEMPERATURE = 0.05
_MIN_NORM = 1e-12


def normalize_embeddings(outputs: Array) -> tuple[Array, Array]:
    """Return each sample's output as a vector of length 1, and its length before."""
    vectors = outputs.reshape(len(outputs), -1)
    norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
    return vectors / norms, norms


def find_pairs(targets: Array) -> tuple[Array, Array]:
    """Return the positions of the first and the second member of each pair that is whole."""
    order = np.argsort(targets[:, PAIR], kind="stable")
    starts = np.flatnonzero(np.diff(targets[order, PAIR]) == 0)
    return order[starts], order[starts + 1]


class SimilarityLoss(Loss):
    """A loss that reads only cosine similarities. A subclass implements `score_similarities`."""

    spans_batch = True
    evaluation_batch_size = 64

    def score_similarities(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """Return each sample's share of the batch's loss, and the gradient of their sum.

        `logits` are all similarities over the temperature.
        """
        raise NotImplementedError

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        units, norms = normalize_embeddings(outputs[0])
        shares, grad_logits = self.score_similarities(units @ units.T / TEMPERATURE, targets[0])
        grad_units = (grad_logits + grad_logits.T) @ units / TEMPERATURE
        grad_units -= units * (grad_units * units).sum(axis=1, keepdims=True)
        # The batch's loss is to be the mean of the samples' losses, not their sum.
        gradients[0][...] = (len(units) * grad_units / norms).reshape(gradients[0].shape)
        return np.asarray(len(units) * shares, units.dtype)


class SupervisedContrastiveLoss(SimilarityLoss):
    """Cross-entropy over a sample's neighbours, whose right answers are those of its identity."""

    name = "contrastive"
    title = "SupervisedContrastiveLoss"

    def score_similarities(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        is_other = ~np.eye(len(logits), dtype=bool)
        is_positive = (targets[:, None] == targets) & is_other
        counts = is_positive.sum(axis=1)
        anchors = np.flatnonzero(counts)  # The others serve only as negatives.
        gradient = np.zeros_like(logits)
        losses = np.zeros(len(logits))
        if not len(anchors):
            return losses, gradient
        exponentials = np.exp(logits[anchors]) * is_other[anchors]
        totals = exponentials.sum(axis=1, keepdims=True)
        shares = is_positive[anchors] / counts[anchors, None]
        gradient[anchors] = (exponentials / totals - shares) / len(anchors)
        losses[anchors] = (shares * (np.log(totals) - logits[anchors])).sum(axis=1) / len(anchors)
        return losses, gradient


class CosentLoss(SimilarityLoss):
    """Makes a pair more similar than each pair with a lower score, whatever the scores' scale."""

    name = "cosent"
    title = "CosentLoss"

    def score_similarities(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        first, second = find_pairs(targets)
        scores = targets[first, SCORE]
        similarities = logits[first, second]
        violations = np.exp(similarities[:, None] - similarities) * (scores[:, None] < scores)
        total = 1 + violations.sum()
        gradient = np.zeros_like(logits)
        gradient[first, second] = (violations.sum(axis=1) - violations.sum(axis=0)) / total
        losses = np.zeros(len(logits))
        if total > 1:  # The four samples of each violation share the blame for it.
            blame = (violations.sum(axis=1) + violations.sum(axis=0)) / (4 * violations.sum())
            losses[first] = np.log(total) * blame
            losses[second] = losses[first]
        return losses, gradient
