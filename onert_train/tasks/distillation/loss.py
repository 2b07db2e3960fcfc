"""The distillation loss, and the metric of how often student and teacher agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ..losses.builtin import BuiltInLoss
from ..metrics.classification import Accuracy
from ..metrics.definitions import define_metric
from ..outputs.activations import to_probabilities

AGREEMENT = define_metric("agreement", "agreement", is_score=True)


@dataclass(frozen=True, eq=False)
class DistillationLoss(BuiltInLoss):
    """A built-in loss whose targets are the teacher's outputs.

    With an `activation`, outputs and targets are both logits, and both are divided by the
    temperature. The loss is multiplied by the squared temperature, so that its gradients keep their
    size (Hinton et al. 2015, "Distilling the Knowledge in a Neural Network").
    """

    # The student's index of each of the teacher's classes. Empty if their classes are the same.
    class_map: Sequence[int] = ()
    temperature: float = 1.0  # Above 1, the teacher's less likely classes count for more.

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        student = outputs[0]
        gradient = gradients[0]
        if self.class_map:
            student = student[..., self.class_map]
            gradient = np.empty(student.shape, student.dtype)
        teacher = self.encoding.classes.view(targets[0])
        temperature = self.temperature if self.activation else 1
        if self.activation:
            teacher = to_probabilities(teacher / temperature, self.activation, axis=2)
        losses = super().compute([student / temperature], [teacher], [gradient])
        gradient *= temperature
        if self.class_map:
            gradients[0].fill(0)
            gradients[0][..., self.class_map] = gradient
        # Rounding errors can make a KL divergence slightly negative.
        return np.asarray(np.maximum(losses, 0) * temperature**2)


class Agreement(Accuracy):
    """Accuracy with the teacher's top class, or its binary decision, in place of the label."""

    reads_discrete_output = False

    def __init__(self, loss: DistillationLoss) -> None:
        # The 0 is the threshold above which a single score counts as true.
        super().__init__(replace(loss.encoding, is_exclusive=loss.encoding.classes.size > 1), 0)
        self._class_map = loss.class_map

    def get_scores_and_labels(
        self, outputs: Sequence[Array], targets: Sequence[Array]
    ) -> tuple[Array, Array, Array | None]:
        scores = outputs[0][..., self._class_map] if self._class_map else outputs[0]
        class_axis = self.encoding.classes
        return class_axis.view(scores), self.predict_classes(class_axis.view(targets[0])), None

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        return {"metrics": {AGREEMENT: super().compute_results(sums)["accuracy"]}}
