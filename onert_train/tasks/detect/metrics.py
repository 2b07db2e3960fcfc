"""COCO average precision (AP), and the missed objects and false positives of each image.

Lin et al. 2014, "Microsoft COCO: Common Objects in Context".
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.image.boxes import CLASS, CORNERS, CROWD, box_areas
from ...kernels.arrays import Array
from ..metrics.base import ErrorDescription, Metric, MetricErrorAnalyzer
from ..metrics.class_scores import average_classes
from ..metrics.definitions import define_metric
from ..metrics.thresholds import count_reaching, make_threshold_fields
from .decoding import BoxDecoder, Detections
from .geometry import AREA_EPSILON, pairwise_intersection, pairwise_iou

AP50 = define_metric("ap50", "AP50", is_score=True, needs_all_samples=True)
MAP = define_metric("map", "mAP", is_score=True, needs_all_samples=True)
FALSE_ALARMS = define_metric("false_alarms", "false alarms per image", needs_all_samples=True)

DEFAULT_MIN_SCORE = 0.3
"""The score from which a detection is shown, and counts in the list of mistakes."""

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_POINTS = np.linspace(0, 1, 101)
_MAX_DETECTIONS_PER_IMAGE = 100
_THRESHOLD_BITS = 1 << np.arange(len(IOU_THRESHOLDS))  # To pack one flag per threshold.
_IOU50_BIT = 1

# The columns of a detection's record. The last two are bit masks over the IoU thresholds.
_RECORD_SIZE = 4
_RECORD_CLASS, _RECORD_SCORE, _RECORD_MATCHED, _RECORD_IGNORED = range(_RECORD_SIZE)


class ImageMatches(NamedTuple):
    """One image's detections, how they fared at each threshold, and its objects' classes."""

    classes: Array
    scores: Array
    is_matched: Array
    is_ignored: Array
    object_classes: Array


def match_greedily(similarity: Array, skipped: Array | None = None) -> Array:
    """Give each detection in turn the most similar free object, at each of the thresholds.

    `similarity` is [detections, objects]. The result and `skipped` are [detections, thresholds].
    """
    is_matched = np.zeros((len(similarity), len(IOU_THRESHOLDS)), bool)
    is_available = np.ones((len(IOU_THRESHOLDS), similarity.shape[1]), bool)
    for index in np.flatnonzero(similarity.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        available = similarity[index] * is_available
        has_match = available.max(axis=1) >= IOU_THRESHOLDS
        if skipped is not None:
            has_match &= ~skipped[index]
        is_matched[index] = has_match
        is_available[has_match, available.argmax(axis=1)[has_match]] = False
    return is_matched


def match_detections(detections: Detections, annotations: Array) -> tuple[Array, Array]:
    """Match an image's detections to its objects, greedily by descending score.

    Return two (detections, IoU thresholds) masks: the true positives, and the other detections
    that are ignored because they lie in a crowd region of their class.
    """
    boxes = detections.boxes.astype(np.float64)
    true_boxes = annotations[:, CORNERS].astype(np.float64)
    is_crowd = annotations[:, CROWD] == 1
    is_same_class = detections.classes[:, None] == annotations[:, CLASS]

    is_matched = match_greedily(pairwise_iou(boxes, true_boxes) * (is_same_class & ~is_crowd))
    crowd_areas = pairwise_intersection(boxes, true_boxes) * (is_same_class & is_crowd)
    crowd_coverage = crowd_areas / (box_areas(boxes)[:, None] + AREA_EPSILON)
    is_in_crowd = crowd_coverage.max(axis=1, initial=0)[:, None] >= IOU_THRESHOLDS
    return is_matched, ~is_matched & is_in_crowd


class RankedDetections(Metric):
    """AP at an IoU of 0.5 (AP50), and averaged over IoUs from 0.5 to 0.95 (mAP).

    AP ranks the detections of all images, so each image's row is kept. A row holds the number of
    objects of each class, and then a record for each detection. Unused records are filled with -1.
    """

    sum_count = 0
    keeps_rows = True

    def __init__(self, num_classes: int, max_records: int) -> None:
        """`num_classes` includes any classes that only the data has."""
        self._num_classes = num_classes
        self.values_per_sample = num_classes + _RECORD_SIZE * min(
            max_records, _MAX_DETECTIONS_PER_IMAGE
        )

    def match_image(self, outputs: Sequence[Array], padded: Array) -> ImageMatches:
        """Match the detections in one image's outputs to its padded annotations."""
        raise NotImplementedError

    def split_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the object counts and the detection records of one row or of several."""
        records = rows[..., self._num_classes :].reshape(-1, _RECORD_SIZE)
        return rows[..., : self._num_classes], records

    def measure(self, outputs: Sequence[Array], targets: Sequence[Array], out: Array) -> None:
        out.fill(-1)
        for *tensors, padded, row in zip(*outputs, targets[0], out, strict=True):
            classes, scores, is_matched, is_ignored, objects = self.match_image(tensors, padded)
            records = np.c_[
                classes, scores, is_matched @ _THRESHOLD_BITS, is_ignored @ _THRESHOLD_BITS
            ]
            out_counts, out_records = self.split_rows(row)
            out_counts[:] = np.bincount(objects.astype(np.intp), minlength=self._num_classes)
            out_records[: len(records)] = records[: len(out_records)]

    def compute_results(self, sums: Array) -> Mapping[str, Any]:
        """Return AP50 and mAP, overall and by class. `sums` has every image's row, not a sum."""
        object_counts, records = self.split_rows(sums)
        records = records[np.argsort(-records[:, _RECORD_SCORE], kind="stable")]
        class_ap50: list[float | None] = [None] * self._num_classes
        class_map: list[float | None] = [None] * self._num_classes
        for index, num_objects in enumerate(object_counts.sum(axis=0).tolist()):
            if num_objects:  # AP is undefined for a class without objects.
                class_records = records[records[:, _RECORD_CLASS] == index]
                ap_by_threshold = _compute_class_ap(class_records, num_objects)
                class_ap50[index] = ap_by_threshold[0]
                class_map[index] = float(np.mean(ap_by_threshold))
        scores = records[:, _RECORD_SCORE]
        if not object_counts.any():
            false_alarms = np.count_nonzero(scores >= DEFAULT_MIN_SCORE)
            return {"metrics": {FALSE_ALARMS: false_alarms / len(object_counts)}}
        flags = records[:, [_RECORD_MATCHED, _RECORD_IGNORED]].astype(np.intp) & _IOU50_BIT
        is_matched, is_ignored = flags.T > 0  # An unused record counts as ignored.
        kept = count_reaching(scores[~is_ignored])
        correct = count_reaching(scores[is_matched & ~is_ignored])
        return {
            "metrics": {AP50: average_classes(class_ap50), MAP: average_classes(class_map)},
            "class_metrics": {AP50: class_ap50, MAP: class_map},
            **make_threshold_fields(kept, correct, object_counts.sum()),
        }


class AveragePrecision(RankedDetections):
    """The average precision of boxes."""

    def __init__(self, decoder: BoxDecoder, num_classes: int) -> None:
        super().__init__(num_classes, decoder.detector.nms.max_detections)
        self._decoder = decoder

    def match_image(self, outputs: Sequence[Array], padded: Array) -> ImageMatches:
        detections = self._decoder.detect(outputs, are_logits=True)
        if (padded[-1, CORNERS] != (0, 0, 1, 1)).any():
            # As in `predict` and in apps, a box does not reach into a letterbox's padding.
            top_left, bottom_right = np.tile(padded[-1, CORNERS].reshape(2, 2), 2)
            detections = detections._replace(boxes=detections.boxes.clip(top_left, bottom_right))
        annotations = padded[padded[:, CLASS] >= 0]
        objects = annotations[annotations[:, CROWD] == 0, CLASS]
        is_matched, is_ignored = match_detections(detections, annotations)
        return ImageMatches(detections.classes, detections.scores, is_matched, is_ignored, objects)


def _compute_class_ap(records: Array, num_objects: float) -> list[float]:
    """Return one class's AP at each IoU threshold. `records` are sorted by descending score."""
    matched_bits = records[:, _RECORD_MATCHED].astype(np.intp)
    ignored_bits = records[:, _RECORD_IGNORED].astype(np.intp)
    ap_by_threshold = []
    for bit in _THRESHOLD_BITS:
        is_matched = (matched_bits & bit) > 0
        is_ignored = (ignored_bits & bit) > 0
        true_positives = np.cumsum(is_matched[~is_ignored])
        recall = true_positives / num_objects
        precision = true_positives / np.arange(1, len(true_positives) + 1)
        # Take the best precision at this or a higher recall, and 0 for a recall never reached.
        interpolated = np.maximum.accumulate(np.r_[precision, 0][::-1])[::-1]
        ap_by_threshold.append(float(interpolated[np.searchsorted(recall, _RECALL_POINTS)].mean()))
    return ap_by_threshold


class DetectionErrorAnalyzer(MetricErrorAnalyzer):
    """Counts an image's missed objects and false positives by class, at an IoU of 0.5."""

    def __init__(
        self, average_precision: AveragePrecision, class_names: Sequence[str], min_score: float
    ) -> None:
        super().__init__(average_precision)
        self._min_score = min_score
        self._average_precision = average_precision
        self._class_names = class_names

    def describe_error(self, row: Array) -> ErrorDescription | None:
        object_counts, records = self._average_precision.split_rows(row)
        records = records[records[:, _RECORD_SCORE] >= self._min_score].astype(np.intp)
        classes = records[:, _RECORD_CLASS]
        is_matched = (records[:, _RECORD_MATCHED] & _IOU50_BIT) > 0
        is_ignored = (records[:, _RECORD_IGNORED] & _IOU50_BIT) > 0
        objects = Counter({i: int(count) for i, count in enumerate(object_counts) if count > 0})
        missed = objects - Counter(classes[is_matched].tolist())
        false_positives = Counter(classes[~is_matched & ~is_ignored].tolist())

        errors = []
        if missed:
            errors.append(f"missed {self._format_counts(missed)}")
        if false_positives:
            errors.append(f"falsely detected {self._format_counts(false_positives)}")
        if not errors:
            return None
        expected = self._format_counts(objects) or "nothing"
        num_errors = missed.total() + false_positives.total()
        return ErrorDescription(expected, "; ".join(errors), num_errors)

    def _format_counts(self, counts: Counter[int]) -> str:
        """Format counts by class index, as in "2 cat, 1 dog"."""
        return ", ".join(f"{count} {self._class_names[index]}" for index, count in counts.items())
