"""The percentage of correct keypoints (PCK), and COCO's average precision by keypoint similarity.

Yang and Ramanan 2013, "Articulated Human Detection with Flexible Mixtures of Parts".
Ronchi and Perona 2017, "Benchmarking and Error Diagnosis in Multi-Instance Pose Estimation".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...data.image.boxes import CLASS, CORNERS, CROWD
from ...kernels.arrays import Array
from ..detect.geometry import pairwise_iou
from ..detect.metrics import (
    IOU_THRESHOLDS,
    MAP,
    ImageMatches,
    RankedDetections,
    match_greedily,
)
from ..metrics.base import ErrorDescription, Metric, MetricErrorAnalyzer
from ..metrics.definitions import define_metric
from ..outputs.class_names import format_list
from .base import KeypointModel, SingleObjectModel
from .feed import PIXELS, get_keypoints, measure_areas, measure_diagonals

PCK = define_metric("pck", "PCK", is_score=True, needs_all_samples=True)
OKS_MAP = define_metric("oks_map", "OKS mAP", is_score=True, needs_all_samples=True)

_PCK_DISTANCE = 0.1  # In diagonals of the object's box.
_MIN_IOU = 0.5
_MAX_DETECTIONS = 20  # COCO's limit for keypoints.
# How much annotators differ on each of COCO's keypoints, relative to the object's size.
_COCO_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
)


class CorrectKeypoints(Metric):
    """The share of labelled keypoints that are found. All those of a missed object are wrong.

    A row has the number of correct ones for each keypoint, and then the number of labelled ones.
    """

    def __init__(self, model: KeypointModel) -> None:
        self._model = model
        self.values_per_sample = self.sum_count = 2 * model.num_keypoints

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        for *tensors, padded, row in zip(*outputs, targets[0], out, strict=True):
            objects = padded[(padded[:, CLASS] >= 0) & (padded[:, CROWD] == 0)]
            keypoints = get_keypoints(objects)
            is_labelled = keypoints[..., 2] > 0
            errors = (self._find_keypoints(tensors, objects) - keypoints[..., :2]) * padded[
                -1, PIXELS
            ]
            limits = _PCK_DISTANCE * measure_diagonals(objects, padded[-1, PIXELS])
            is_correct = is_labelled & (np.linalg.norm(errors, axis=2) <= limits[:, None])
            row[:] = np.r_[is_correct.sum(axis=0), is_labelled.sum(axis=0)]

    def _find_keypoints(self, tensors: Sequence[Array], objects: Array) -> Array:
        """Return the keypoints of the best detection of each object, or else infinities."""
        detections, keypoints = self._model.decode(tensors, are_logits=True)
        if isinstance(self._model, SingleObjectModel):
            return keypoints[: len(objects), :, :2]
        found = np.full((len(objects), keypoints.shape[1], 2), np.inf)
        iou = pairwise_iou(detections.boxes, objects[:, CORNERS])
        iou *= detections.classes[:, None] == objects[:, CLASS]
        for overlaps, points in zip(iou, keypoints, strict=True):
            if overlaps.max(initial=0) >= _MIN_IOU:
                best = overlaps.argmax()
                found[best] = points[:, :2]
                iou[:, best] = 0
        return found

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        correct, labelled = sums.reshape(2, -1).sum(axis=1).tolist()
        return {"metrics": {PCK: correct / labelled if labelled else 0.0}}


class KeypointErrorAnalyzer(MetricErrorAnalyzer):
    """Names the keypoints that an image has wrong."""

    def __init__(self, metric: CorrectKeypoints, names: Sequence[str]) -> None:
        super().__init__(metric)
        self._names = names

    def describe_error(self, row: Array) -> ErrorDescription | None:
        correct, labelled = row.reshape(2, -1)
        wrong = [self._names[index] for index in np.flatnonzero(correct < labelled).tolist()]
        if not wrong:
            return None
        count = int((labelled - correct).sum())
        return ErrorDescription(
            f"{labelled.sum():.0f} keypoints", f"{count} wrong: {format_list(wrong)}", count
        )


class KeypointAveragePrecision(RankedDetections):
    """The mean average precision, with the object keypoint similarity (OKS) in place of the IoU."""

    def __init__(self, model: KeypointModel, num_classes: int) -> None:
        super().__init__(num_classes, _MAX_DETECTIONS * num_classes)
        self._model = model
        count = model.num_keypoints
        # Other keypoints than COCO's have no measured deviations. These are Ultralytics'.
        self._sigmas = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)

    def match_image(self, outputs: Sequence[Array], padded: Array) -> ImageMatches:
        detections, keypoints = self._model.decode(outputs, are_logits=True)
        is_same_class = detections.classes[:, None] == detections.classes
        is_kept = np.tril(is_same_class).sum(axis=1) <= _MAX_DETECTIONS
        classes = detections.classes[is_kept]
        objects = padded[padded[:, CLASS] >= 0].astype(np.float64)
        similarity = self._compute_similarity(keypoints[is_kept, :, :2], objects)
        similarity *= classes[:, None] == objects[:, CLASS]
        is_crowd = objects[:, CROWD] == 1
        counts = ~is_crowd & get_keypoints(objects)[..., 2].any(axis=1)
        is_matched = match_greedily(similarity * counts)
        # As in COCO, an object without keypoints excuses one detection, and a crowd any number.
        is_ignored = match_greedily(similarity * ~(counts | is_crowd), skipped=is_matched)
        is_ignored |= (similarity * is_crowd).max(axis=1, initial=0)[:, None] >= IOU_THRESHOLDS
        scores = detections.scores[is_kept]
        return ImageMatches(
            classes, scores, is_matched, is_ignored & ~is_matched, objects[counts, CLASS]
        )

    def _compute_similarity(self, predicted: Array, objects: Array) -> Array:
        """Return the OKS of each detection with each object."""
        keypoints = get_keypoints(objects)
        is_labelled = keypoints[..., 2] > 0
        has_none = ~is_labelled.any(axis=1)
        errors = predicted[:, None] - keypoints[..., :2]
        # Without keypoints, the distance is that from the box enlarged to three times its size.
        start, stop = np.split(objects[has_none, None, CORNERS], 2, axis=2)
        errors[:, has_none] = predicted[:, None] - predicted[:, None].clip(
            2 * start - stop, 2 * stop - start
        )
        is_labelled[has_none] = True
        squared = np.square(errors * objects[:, None, PIXELS]).sum(axis=3)
        variances = (2 * self._sigmas) ** 2 * measure_areas(objects)[:, None]
        similarities = np.exp(-squared / (2 * variances)) * is_labelled
        return np.asarray(similarities.sum(axis=2) / is_labelled.sum(axis=1))

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        results = dict(super().compute_results(sums))
        if MAP not in results["metrics"]:  # The images have no objects.
            return results
        results["metrics"] = {OKS_MAP: results["metrics"][MAP]}
        results["class_metrics"] = {OKS_MAP: results["class_metrics"][MAP]}
        if isinstance(self._model, SingleObjectModel):
            return {"metrics": results["metrics"]}
        return results
