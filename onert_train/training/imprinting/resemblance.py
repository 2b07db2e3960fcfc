"""Judges how much an added class resembles the old ones, of which there are no samples.

That cannot be measured, only estimated from the model's view of the new samples. The constants
were set with benchmarks/added_class.py.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array
from ..auto_recipe.constants import LABEL_SMOOTHING

# A new class's bias is set so that it wins on a share of its samples, the recall. More recall costs
# accuracy on old classes that look alike, so it moves linearly between these points.
_RECALL_RANGE = (0.7, 0.92)
_MAX_RECALL_WITH_FEW_CLASSES = 0.75  # Beyond that, the old classes lose more than the new one wins.
_SEPARABILITY_RANGE = (0.9, 0.97)
_UNCERTAINTY_RANGE = (0.05, 0.1)  # One minus the old model's highest probability.

_MAX_SHARE_OF_ONE_CLASS = 0.97
_MIN_SHARE_OF_ONE_CLASS = 0.5
_MANY_CLASSES = 20  # With as many, even the loss of a whole class costs at most 5 points.


class Resemblance(NamedTuple):
    """How the old model sees one new class's samples."""

    probabilities: Array  # Of the old classes, with a row for each sample.
    separability: float  # The share of distorted copies whose features are unlike the samples'.

    @classmethod
    def from_logits(cls, old_logits: Array, separability: float) -> "Resemblance":
        exponentials = np.exp(old_logits - old_logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        # Label smoothing gives every class a floor, which would hide how sure the model is.
        floor = probabilities.min(axis=1, keepdims=True)
        probabilities -= np.minimum(floor, LABEL_SMOOTHING / probabilities.shape[1])
        return cls(probabilities / probabilities.sum(axis=1, keepdims=True), separability)

    @property
    def nearest_class(self) -> int:
        return int(self.probabilities.mean(axis=0).argmax())

    def choose_recall(self) -> float:
        """Return the share of its own samples on which the new class should win."""
        uncertainty = 1 - self.probabilities.max(axis=1).mean()
        recall = min(
            float(np.interp(self.separability, _SEPARABILITY_RANGE, _RECALL_RANGE)),
            float(np.interp(uncertainty, _UNCERTAINTY_RANGE, _RECALL_RANGE)),
        )
        if self.probabilities.shape[1] < _MANY_CLASSES:
            return min(recall, _MAX_RECALL_WITH_FEW_CLASSES)
        return recall

    def endangers_old_classes(self) -> bool:
        """Return whether the new class would probably take over many samples of the old ones.

        It does if the model is sure that it is one old class, or if it lies between several and
        does not stand out from them.
        """
        if self.probabilities.shape[1] >= _MANY_CLASSES:
            return False
        share = self.probabilities.mean(axis=0).max()
        stands_out = self.separability >= _SEPARABILITY_RANGE[1]
        lies_between = share < _MIN_SHARE_OF_ONE_CLASS and not stands_out
        return bool(share > _MAX_SHARE_OF_ONE_CLASS or lies_between)
