"""The one shape of a loss, and the built-in ones by name."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..kernels.arrays import Array
from ..settings import LossChoice
from . import formulas as f
from .endings import Squash
from .labels import Labelling, are_indices, mean_per_sample


class Loss:
    """From outputs and targets, each with its samples on axis 0, to a sum and a weight per sample.

    The loss of many samples is the total of their sums over the total of their weights.
    """

    choice: LossChoice | None  # The value of `--loss` that gives it.
    name: str
    title: str  # In listings and profiles.
    squash: Squash | None = None  # What it applies itself, so that it reads the outputs' logits.
    is_selective = False  # Whether some targets may not count.
    is_plain_entropy = False  # Over a softmax along the last axis, unsmoothed and unweighted.

    def squash_at(self, position: int) -> Squash | None:
        """For that one of its outputs."""
        return self.squash

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        """Returns values whose mean is each sample's sum, and writes their total's gradients."""
        raise NotImplementedError

    def weights(self, targets: Sequence[Array]) -> Array:
        """Of each sample, if the loss is selective: the share of it that counts."""
        raise NotImplementedError


Arithmetic = Callable[..., Array]


class Definition(NamedTuple):
    """A loss has arithmetic for plain values, or for logits in one or both of two forms."""

    title: str
    plain: Arithmetic | None = None
    softmax: Arithmetic | None = None
    logistic: Arithmetic | None = None
    smooths: bool = False  # Its arithmetic takes `smoothing`.
    pools: bool = False  # It takes `counted`, and gives values for whole samples.
    needs_classes: bool = False  # Its plain form means nothing for a single number.


LOSSES = {
    "cce": Definition("CategoricalCrossentropyLoss", softmax=f.softmax_cross_entropy, smooths=True),
    "bce": Definition("BinaryCrossentropyLoss", logistic=f.logistic_cross_entropy, smooths=True),
    "mse": Definition("MeanSquaredErrorLoss", f.squared_error),
    "mae": Definition("MeanAbsoluteErrorLoss", f.absolute_error),
    "huber": Definition("HuberLoss", f.huber),
    "focal": Definition("FocalLoss", softmax=f.softmax_focal, logistic=f.logistic_focal),
    "dice": Definition("DiceLoss", softmax=f.softmax_dice, logistic=f.logistic_dice, pools=True),
    "kl": Definition("KLDivergenceLoss", None, f.softmax_divergence, f.logistic_divergence),
    "cosine": Definition("CosineDistanceLoss", f.cosine_distance, needs_classes=True),
}


def squash_of(name: str, preferred: Squash) -> Squash | None:
    """That loss's form: the preferred one if it has both, and None if it reads plain values."""
    forms: list[Squash] = [preferred, "softmax", "logistic"]
    return next((form for form in forms if getattr(LOSSES[name], form)), None)


@dataclass(frozen=True, eq=False)
class BuiltInLoss(Loss):
    name: str
    labelling: Labelling
    squash: Squash | None = None
    smoothing: float = 0.0
    class_weights: Sequence[float] = ()

    def __post_init__(self) -> None:
        title, is_selective = self.definition.title, self.labelling.ignored is not None
        is_entropy = self.definition.softmax is f.softmax_cross_entropy
        is_plain = not (self.smoothing or len(self.class_weights))
        is_plain_entropy = is_entropy and is_plain and self.labelling.classes.inner == 1
        vars(self).update(choice=self.name, title=title, is_selective=is_selective)
        vars(self).update(is_plain_entropy=is_plain_entropy and self.labelling.is_exclusive)

    @property
    def definition(self) -> Definition:
        return LOSSES[self.name]

    @property
    def largest_target(self) -> float:
        return 1 if self.squash == "logistic" else math.inf

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        labelling, definition, view = self.labelling, self.definition, self.labelling.classes.view
        z = view(outputs[0])
        g = view(gradients[0])
        labels, counted = labelling.cleaned(view(targets[0]))
        takes_indices = self.squash == "softmax" and not definition.pools
        t = labels if takes_indices else labelling.dense(labels).astype(z.dtype, copy=False)
        arithmetic: Arithmetic = getattr(definition, self.squash or "plain")
        if definition.pools:
            return arithmetic(z, t, g, counted)
        values = arithmetic(z, t, g, self.smoothing) if self.smoothing else arithmetic(z, t, g)
        for factor in self._by_class(labels, z), counted:
            if factor is not None:
                values = values * factor
                g *= factor
        return values

    def _by_class(self, t: Array, z: Array) -> Array | None:
        if not len(self.class_weights):
            return None
        weights = np.asarray(self.class_weights, z.dtype)
        if are_indices(t):
            return weights[t]
        shares = t if t.shape[2] > 1 else np.concatenate([1 - t, t], axis=2)
        by_class: Array = (shares * weights[:, None]).sum(axis=2, keepdims=True)
        return by_class

    def weights(self, targets: Sequence[Array]) -> Array:
        counted = self.labelling.counted(self.labelling.classes.view(targets[0]))
        assert counted is not None
        shares = mean_per_sample(counted).astype(np.float64)
        return np.ceil(shares) if self.definition.pools else shares
