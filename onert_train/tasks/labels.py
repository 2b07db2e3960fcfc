"""How an output's targets say what is right, and which of them count."""

from dataclasses import dataclass

import numpy as np

from ..data.targets import Classes
from ..kernels.arrays import Array


def are_indices(targets: Array) -> bool:
    return targets.dtype.kind == "i"


def mean_per_sample(values: Array) -> Array:
    flat = values.reshape(len(values), -1)
    return flat[:, 0] if flat.shape[1] == 1 else flat.mean(axis=1)


@dataclass(frozen=True)
class Labelling:
    """Its methods take targets as `classes.view` gives them: class indices, or dense floats."""

    classes: Classes
    is_exclusive: bool = False  # A position has one class. If not, each element is yes or no.
    ignored: int | None = None

    def counted(self, t: Array) -> Array | None:
        """Which positions or elements count, if not all do."""
        if self.ignored is None:
            return None
        if are_indices(t):
            mask: Array = t != self.ignored
        elif not self.is_exclusive:
            mask = t != self.ignored
        elif 0 <= self.ignored < self.classes.size:
            mask = self.truth(t) != self.ignored
        else:
            mask = (t != self.ignored).all(axis=2, keepdims=True)
        return mask

    def cleaned(self, t: Array) -> tuple[Array, Array | None]:
        """The targets with a harmless value where they do not count, and where they do."""
        counted = self.counted(t)
        return t if counted is None else t * counted, counted

    def dense(self, t: Array) -> Array:
        """For the losses that look at each element."""
        return t == np.arange(self.classes.size)[:, None] if are_indices(t) else t

    def truth(self, t: Array) -> Array:
        """Each position's class, or each element's yes or no."""
        if not self.is_exclusive:
            return self.dense(t) > 0.5
        return t if are_indices(t) else t.argmax(axis=2, keepdims=True)
