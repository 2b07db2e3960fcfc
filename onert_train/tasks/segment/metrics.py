"""Intersection over union (IoU) by class, and the class that a predicted mask gets most wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array
from ..metrics.base import ErrorDescription, Metric, MetricErrorAnalyzer
from ..metrics.classification import Accuracy
from ..metrics.definitions import define_metric

MEAN_IOU = define_metric("mean_iou", "mean IoU", is_score=True)
IOU = define_metric("iou", "IoU", is_score=True)

_COUNTS_PER_CLASS = 3  # The intersection, the true pixels and the predicted pixels.


class MeanIoU(Metric):
    """Each class's IoU (Jaccard index) over the dataset, and the mean over the classes that occur.

    A sample's row has three blocks of pixel counts by class: intersection, true and predicted.
    """

    reads_discrete_output = True

    def __init__(self, accuracy: Accuracy) -> None:
        self._accuracy = accuracy
        self._class_count = max(accuracy.encoding.classes.size, 2)
        self.values_per_sample = _COUNTS_PER_CLASS * self._class_count
        self.sum_count = self.values_per_sample

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        scores, labels, mask = self._accuracy.get_scores_and_labels(outputs, targets)
        predictions = self._accuracy.predict_classes(scores)
        for sample in range(len(out)):
            if mask is None:
                true = labels[sample].ravel()
                predicted = predictions[sample].ravel()
            else:
                true = labels[sample][mask[sample]]
                predicted = predictions[sample][mask[sample]]
            pixel_sets = (true[true == predicted], true, predicted)
            out[sample] = np.concatenate(
                [np.bincount(pixels, minlength=self._class_count) for pixels in pixel_sets]
            )

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        ious = _compute_ious(sums)
        defined_ious = [iou for iou in ious if iou is not None]
        mean_iou = float(np.mean(defined_ious)) if defined_ious else 0.0
        return {"metrics": {MEAN_IOU: mean_iou}, "class_metrics": {IOU: ious}}


class WorstClassAnalyzer(MetricErrorAnalyzer):
    """Describes the class with the lowest IoU in each image. Images rank by their mean IoU."""

    reads_discrete_output = True

    def __init__(self, mean_iou: MeanIoU, class_names: Sequence[str]) -> None:
        super().__init__(mean_iou)
        self._class_names = class_names

    def describe_error(self, row: Array) -> ErrorDescription | None:
        ious = {index: iou for index, iou in enumerate(_compute_ious(row)) if iou is not None}
        if all(iou == 1 for iou in ious.values()):
            return None
        worst = min(ious, key=lambda index: ious[index])
        name = self._class_names[worst] if self._class_names else worst
        _, true_pixels, predicted_pixels = row.reshape(_COUNTS_PER_CLASS, -1)[:, worst]
        return ErrorDescription(
            f"{true_pixels:,.0f} pixels of {name}",
            f"{predicted_pixels:,.0f}, with an IoU of {ious[worst]:.0%}",
            severity=1 - float(np.mean(list(ious.values()))),
        )


def _compute_ious(counts: Array) -> list[float | None]:
    """Return each class's IoU, or None for a class that is neither present nor predicted."""
    ious: list[float | None] = []
    for intersection, true, predicted in counts.reshape(_COUNTS_PER_CLASS, -1).T.tolist():
        union = true + predicted - intersection
        ious.append(intersection / union if union else None)
    return ious
