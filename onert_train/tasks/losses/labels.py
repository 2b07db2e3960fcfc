"""`LabelEncoding`: how an output's targets encode classes, and which targets are ignored."""

from dataclasses import dataclass

import numpy as np

from ...data.targets import ClassAxis
from ...kernels.arrays import Array


def are_indices(targets: Array) -> bool:
    """Return whether targets are class indices. All other targets are dense floats."""
    return targets.dtype.kind == "i"


def mean_per_sample(values: Array) -> Array:
    """Return the mean over all axes but the first."""
    flat = values.reshape(len(values), -1)
    return flat[:, 0] if flat.shape[1] == 1 else flat.mean(axis=1)


@dataclass(frozen=True)
class LabelEncoding:
    """The class axis of an output's targets, and how to read labels along it.

    The methods take class indices or dense floats, as (samples, positions, classes, inner), where
    `inner` is the product of the axes after the class axis. Indices have a class axis of length 1.
    """

    classes: ClassAxis
    # Whether each position has exactly one class. Otherwise each element is a binary label.
    is_exclusive: bool = False
    ignore_label: int | None = None

    def make_mask(self, targets: Array) -> Array | None:
        """Return True where a target is not ignored, or None if there is no ignore label."""
        if self.ignore_label is None:
            return None
        if are_indices(targets) or not self.is_exclusive:
            mask: Array = targets != self.ignore_label
        elif 0 <= self.ignore_label < self.classes.size:  # One-hot vectors of the ignored class.
            mask = self.get_true_classes(targets) != self.ignore_label
        else:  # One-hot vectors that contain a void value, such as 255.
            mask = (targets != self.ignore_label).all(axis=2, keepdims=True)
        return mask

    def mask_targets(self, targets: Array) -> tuple[Array, Array | None]:
        """Return the targets with the ignored ones set to 0, a valid value, and their mask."""
        mask = self.make_mask(targets)
        if mask is None:
            return targets, None
        return targets * mask, mask

    def to_one_hot(self, targets: Array) -> Array:
        """Expand class indices to boolean one-hot vectors. Dense targets stay as they are."""
        if not are_indices(targets):
            return targets
        one_hot: Array = targets == np.arange(self.classes.size)[:, None]
        return one_hot

    def get_true_classes(self, targets: Array) -> Array:
        """Return each position's class index or, for binary labels, each element's boolean."""
        if not self.is_exclusive:
            return self.to_one_hot(targets) > 0.5
        return targets if are_indices(targets) else targets.argmax(axis=2, keepdims=True)
