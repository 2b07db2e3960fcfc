"""The objective of giving what a teacher gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ..endings import probabilities
from ..losses import BuiltInLoss
from ..metrics import Accuracy


@dataclass(frozen=True, eq=False)
class ImitationLoss(BuiltInLoss):
    """Its targets are what it reads of the teacher: logits, if it has a `squash`."""

    classes: Sequence[int] = ()  # For each of the teacher's, if they are not simply the same.
    temperature: float = 1.0  # Above 1, the teacher's second choices count for more.

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        z, g, softness = outputs[0], gradients[0], self.temperature if self.squash else 1
        if len(self.classes):
            z = z[..., self.classes]
            g = np.empty(z.shape, z.dtype)
        t = self.labelling.classes.view(targets[0])
        t = probabilities(t / softness, self.squash, axis=2) if self.squash else t
        values = super().compute([z / softness], [t], [g])
        g *= softness
        if len(self.classes):
            gradients[0].fill(0)
            gradients[0][..., self.classes] = g
        return np.asarray(np.maximum(values, 0) * softness**2)  # Rounding may go below.


class Agreement(Accuracy):
    """How often the best class, or a single yes or no, is the teacher's."""

    reads_answers = False

    def __init__(self, loss: ImitationLoss) -> None:
        super().__init__(replace(loss.labelling, is_exclusive=loss.labelling.classes.size > 1), 0)
        self._classes = loss.classes

    def compared(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, Array, Array | None]:
        z = outputs[0][..., self._classes] if len(self._classes) else outputs[0]
        view = self.labelling.classes.view
        return view(z), self.guess(view(targets[0])), None

    def figures(self, sums: Array) -> Mapping[str, Any]:
        return {"metrics": {"agreement": super().figures(sums)["accuracy"]}}
