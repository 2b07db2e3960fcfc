"""The built-in losses by name, with label smoothing, class weights and ignored labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from ...kernels.arrays import Array
from ...settings import LossName
from ..outputs.activations import OutputActivation
from . import functional
from .base import Loss
from .labels import LabelEncoding, are_indices, mean_per_sample

LossKernel = Callable[..., Array]
"""A function of the module `functional`."""


class LossDefinition(NamedTuple):
    """The kernels of a built-in loss: one on raw outputs, or one or two on logits."""

    title: str
    plain: LossKernel | None = None  # On the outputs as they are.
    softmax: LossKernel | None = None  # On the logits of a softmax.
    logistic: LossKernel | None = None  # On the logits of a sigmoid.
    takes_smoothing: bool = False  # Whether the kernels have a `smoothing` argument.
    # Whether the kernels reduce over a sample's positions. They then have a `mask` argument.
    is_per_sample: bool = False
    compares_vectors: bool = False  # Whether the loss is meaningless for a single number.

    def get_kernel(self, activation: OutputActivation | None) -> LossKernel | None:
        """Return the kernel for the logits of an activation, or for raw outputs if it is None."""
        if activation == "softmax":
            return self.softmax
        if activation == "logistic":
            return self.logistic
        return self.plain


LOSSES = {
    "cce": LossDefinition(
        "CategoricalCrossentropyLoss",
        softmax=functional.softmax_cross_entropy,
        takes_smoothing=True,
    ),
    "bce": LossDefinition(
        "BinaryCrossentropyLoss", logistic=functional.logistic_cross_entropy, takes_smoothing=True
    ),
    "mse": LossDefinition("MeanSquaredErrorLoss", plain=functional.squared_error),
    "mae": LossDefinition("MeanAbsoluteErrorLoss", plain=functional.absolute_error),
    "huber": LossDefinition("HuberLoss", plain=functional.huber),
    "focal": LossDefinition(
        "FocalLoss", softmax=functional.softmax_focal, logistic=functional.logistic_focal
    ),
    "dice": LossDefinition(
        "DiceLoss",
        softmax=functional.softmax_dice,
        logistic=functional.logistic_dice,
        is_per_sample=True,
    ),
    "kl": LossDefinition(
        "KLDivergenceLoss",
        softmax=functional.softmax_kl_divergence,
        logistic=functional.logistic_kl_divergence,
    ),
    "cosine": LossDefinition(
        "CosineDistanceLoss", plain=functional.cosine_distance, compares_vectors=True
    ),
}


def choose_activation(name: str, preferred: OutputActivation) -> OutputActivation | None:
    """Return the activation that the named loss applies, or None if it reads raw outputs.

    A loss that works with both a softmax and a sigmoid gets the `preferred` one.
    """
    candidates: list[OutputActivation] = [preferred, "softmax", "logistic"]
    for activation in candidates:
        if LOSSES[name].get_kernel(activation):
            return activation
    return None


@dataclass(frozen=True, eq=False)
class BuiltInLoss(Loss):
    """A loss from `LOSSES`, configured for one output."""

    name: str
    encoding: LabelEncoding
    activation: OutputActivation | None = None
    smoothing: float = 0.0  # The amount of label smoothing.
    class_weights: Sequence[float] = ()

    @property
    def definition(self) -> LossDefinition:
        return LOSSES[self.name]

    @property
    def title(self) -> str:
        return self.definition.title

    @property
    def option(self) -> LossName:
        return cast(LossName, self.name)

    @property
    def ignores_targets(self) -> bool:
        return self.encoding.ignore_label is not None

    @property
    def is_plain_cross_entropy(self) -> bool:
        return (
            self.definition.softmax is functional.softmax_cross_entropy
            and not self.smoothing
            and not len(self.class_weights)
            and self.encoding.classes.inner == 1
            and self.encoding.is_exclusive
        )

    @property
    def max_target(self) -> float:
        """The largest valid target value. Only a sigmoid's targets have an upper limit."""
        return 1 if self.activation == "logistic" else math.inf

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        # `view` reshapes to (samples, positions, classes, inner), so the classes are on axis 2.
        view = self.encoding.classes.view
        scores = view(outputs[0])
        gradient = view(gradients[0])
        labels, mask = self.encoding.mask_targets(view(targets[0]))
        is_per_sample = self.definition.is_per_sample
        if self.activation == "softmax" and not is_per_sample:
            kernel_targets = labels  # These kernels accept class indices.
        else:
            kernel_targets = self.encoding.to_one_hot(labels).astype(scores.dtype, copy=False)

        kernel = self.definition.get_kernel(self.activation)
        assert kernel is not None
        if is_per_sample:
            return kernel(scores, kernel_targets, gradient, mask)
        if self.smoothing:
            losses = kernel(scores, kernel_targets, gradient, self.smoothing)
        else:
            losses = kernel(scores, kernel_targets, gradient)

        if len(self.class_weights):
            weights = self._look_up_class_weights(labels, scores.dtype)
            losses = losses * weights
            gradient *= weights
        if mask is not None:
            losses = losses * mask
            gradient *= mask
        return losses

    def _look_up_class_weights(self, labels: Array, dtype: np.dtype[np.floating]) -> Array:
        """Return the class weight at each position. Soft labels mix their classes' weights."""
        weights = np.asarray(self.class_weights, dtype)
        if are_indices(labels):
            return weights[labels]
        if labels.shape[2] == 1:  # A single probability stands for two classes.
            labels = np.concatenate([1 - labels, labels], axis=2)
        mixed: Array = (labels * weights[:, None]).sum(axis=2, keepdims=True)
        return mixed

    def compute_sample_weights(self, targets: Sequence[Array]) -> Array:
        mask = self.encoding.make_mask(self.encoding.classes.view(targets[0]))
        assert mask is not None
        fractions = mean_per_sample(mask).astype(np.float64)
        # A per-sample loss is already normalized by the sample's valid positions, so a sample
        # that has any counts in full.
        return np.ceil(fractions) if self.definition.is_per_sample else fractions
