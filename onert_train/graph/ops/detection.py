"""Non-maximum suppression (NMS) and SSD postprocessing. A box is (top, left, bottom, right).

Axis 0 of each array in a `Call` is the lane: one inference of the model. An input that does not
depend on the data has one lane, hence `x[lane % len(x)]`.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array
from ..ir import Operation, format_shape
from ..storage import real_values
from .base import (
    OUTPUT,
    Call,
    Decision,
    Op,
    ScaleConstraint,
    TensorSpec,
    custom,
    define,
    find_stored_tensor,
)
from .grids import find_levels, resize_anchors
from .resizing_rules import ResizedGraph, refuse
from .site import Site


def _greedy_nms(
    boxes: Array, scores: Array, eligible: Array, max_boxes: int, iou_threshold: float
) -> Array:
    """Run greedy NMS on the `eligible` boxes, and return the selected indices, best first."""
    candidates = np.flatnonzero(eligible)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    selected: list[int] = []
    while len(candidates) and len(selected) < max_boxes:
        best, candidates = candidates[0], candidates[1:]
        selected.append(best)
        top_left = np.maximum(boxes[candidates, :2], boxes[best, :2])
        bottom_right = np.minimum(boxes[candidates, 2:], boxes[best, 2:])
        intersection = (bottom_right - top_left).clip(0).prod(axis=1)
        with np.errstate(invalid="ignore"):
            iou = intersection / (areas[candidates] + areas[best] - intersection)
        candidates = candidates[~(iou > np.float32(iou_threshold))]  # A NaN suppresses nothing.
    return np.array(selected, np.intp)


class NMSConfig(NamedTuple):
    """The settings of non-maximum suppression."""

    max_detections: int
    score_threshold: float
    iou_threshold: float
    classes_per_box: int = 1  # The maximum number of classes for one box.
    # If not 0, NMS runs for each class and keeps at most this many boxes.
    detections_per_class: int = 0

    @classmethod
    def from_site(cls, site: Site) -> NMSConfig:
        """Read the settings from the options of a TFLite_Detection_PostProcess operation."""
        return cls(
            site.positive_option("max_detections"),
            site.float_option("nms_score_threshold"),
            site.float_option("nms_iou_threshold"),
            site.positive_option("max_classes_per_detection"),
            site.positive_option("detections_per_class", 100)
            if site.bool_option("use_regular_nms")
            else 0,
        )

    def select(self, boxes: Array, scores: Array, selection: Array) -> int:
        """Write (anchor, class) rows into `selection`, and return the number of detections.

        `scores` is (anchors, classes), and `selection` has `classes_per_box` rows for each
        detection.
        """

        def best_anchors(box_scores: Array, max_boxes: int) -> Array:
            eligible = box_scores >= np.float32(self.score_threshold)
            return _greedy_nms(boxes, box_scores, eligible, max_boxes, self.iou_threshold)

        if self.detections_per_class:
            detections = [
                (anchor, class_id)
                for class_id, class_scores in enumerate(scores.T)
                for anchor in best_anchors(class_scores, self.detections_per_class)
            ]
            detections = sorted(detections, key=lambda pair: -scores[pair])[: self.max_detections]
            selection[: len(detections)] = np.reshape(detections, (-1, 2))
            return len(detections)
        anchors = best_anchors(scores.max(axis=1), self.max_detections)
        rows = selection.reshape(self.max_detections, self.classes_per_box, 2)[
            : len(anchors), : scores.shape[1]
        ]
        rows[..., 0] = anchors[:, None]
        rows[..., 1] = np.argsort(-scores[anchors], kind="stable")[:, : self.classes_per_box]
        return len(anchors)


class DetectionPostProcess(Op):
    """SSD postprocessing: decodes box offsets against anchors, and then runs NMS.

    The outputs are the boxes, classes, scores and number of the detections. An extra fifth output
    keeps each detection's anchor and class, or -1, for the gradient, which treats them as fixed.
    """

    joint_backward = True  # One call of `backward` writes the gradients of all inputs.
    shared = (2,)  # The anchors are the same in all lanes.

    def __init__(self, site: Site) -> None:
        offsets, scores = (
            site.float_input(0, "boxes", rank=3),
            site.float_input(1, "scores", rank=3),
        )
        anchors = site.float_input(2, "anchors", rank=2)
        self.num_classes = site.positive_option("num_classes")
        count = offsets.shape[1]
        self.first_class = scores.shape[2] - self.num_classes  # 1 if there is a background class.
        fits = offsets.shape[:2] == scores.shape[:2] == (1, count) and offsets.shape[2] >= 4
        site.require(
            fits and anchors.shape == (count, 4) and self.first_class in (0, 1),
            f"boxes of {format_shape(offsets.shape)}, scores of {format_shape(scores.shape)}, "
            "anchors of "
            f"{format_shape(anchors.shape)} and {self.num_classes} classes do not fit each other",
        )
        self.scales = np.array(
            [site.float_option(f"{name}_scale") for name in "yxhw"], offsets.dtype
        )
        site.require(self.scales.all(), "one of its scales is 0")
        self.suppression = NMSConfig.from_site(site)
        num_rows = self.suppression.max_detections * self.suppression.classes_per_box
        shapes = (1, num_rows, 4), (1, num_rows), (1, num_rows), (1,)
        self.outputs = [TensorSpec(shape, offsets.dtype) for shape in shapes]
        self.outputs += [TensorSpec((num_rows, 2), np.dtype(np.int32))]

    def _decode_boxes(self, offsets: Array, anchors: Array) -> Array:
        """Return box corners from (y, x, log h, log w) offsets and (y, x, h, w) anchors."""
        offsets = offsets[:, :4] / self.scales
        centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
        half_sizes = np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2
        return np.hstack([centres - half_sizes, centres + half_sizes])

    def forward(self, call: Call) -> None:
        *results, selections = call.outputs
        for output in results:
            output.fill(0)
        selections.fill(-1)
        for lane, outputs in enumerate(zip(*call.outputs, strict=True)):
            boxes, classes, scores, count, selection = outputs
            offsets, class_scores = (x[lane % len(x), 0] for x in call.inputs[:2])
            class_scores = class_scores[:, self.first_class :]
            decoded = self._decode_boxes(offsets, call.inputs[2][0])
            count[0] = self.suppression.select(decoded, class_scores, selection)
            is_used = selection[:, 0] >= 0
            anchors, labels = selection[is_used].T
            boxes[0, is_used] = decoded[anchors]
            classes[0, is_used] = labels
            scores[0, is_used] = class_scores[anchors, labels]

    def reads(self, slot: int) -> Collection[int]:
        """Keep the anchors (input 2) and the outputs in memory for `backward`."""
        return (2, OUTPUT)

    def backward(self, call: Call) -> None:
        doffsets, dclass_scores, _ = call.dxs
        dboxes, _, dscores, *_ = call.dys
        selections = call.outputs[4]
        lanes, rows = (selections[..., 0] >= 0).nonzero()
        anchors, labels = selections[lanes, rows].T
        for dx in call.dxs:
            if dx is not None:
                dx.fill(0)
        if doffsets is not None and dboxes is not None:
            low, high = np.hsplit(call.y[lanes, 0, rows], 2)
            dlow, dhigh = np.hsplit(dboxes[lanes, 0, rows], 2)
            dcentres = (dlow + dhigh) * call.inputs[2][0, anchors, 2:]
            dlog_sizes = (dhigh - dlow) * (high - low) / 2
            gradient = np.hstack([dcentres, dlog_sizes]) / self.scales
            np.add.at(doffsets[:, 0, :, :4], (lanes, anchors), gradient)
        if dclass_scores is not None and dscores is not None:
            index = lanes, anchors, labels + self.first_class
            np.add.at(dclass_scores[:, 0], index, dscores[lanes, 0, rows])


def _resize_post_process(resized: ResizedGraph, operation: Operation) -> None:
    levels = find_levels(resized, resized.get_extents(operation.inputs[0])[1])
    anchors = resized.graph.tensors[find_stored_tensor(resized.graph, operation.inputs[2])]
    if levels is None or anchors.data is None:
        refuse(operation, "its anchors are not a constant with a grid for each feature map")
    resized.set_constant(operation, 2, resize_anchors(real_values(anchors), levels, resized.size))


custom(
    "TFLite_Detection_PostProcess",
    DetectionPostProcess,
    resize=_resize_post_process,
    scale=ScaleConstraint.FIXED_OUTPUT,  # Only its inputs' quantization may change.
    decision=Decision.DETECTIONS,  # Marks the model as a detector that selects its own boxes.
)


class NonMaxSuppression(Op):
    """TensorFlow's NMS. It outputs the selected indices, their scores in V5, and their number."""

    def __init__(self, site: Site, outputs_scores: bool) -> None:
        boxes, scores = site.float_input(0, "boxes", rank=2), site.float_input(1, "scores", rank=1)
        site.require(boxes.shape == (scores.size, 4), f"its boxes are {format_shape(boxes.shape)}")
        (self.max_boxes,) = site.static_ints(2, "count", 1, minimum=1)
        for slot in 3, 4:
            site.sized_input(slot, "threshold", 1)
        is_soft = outputs_scores and site.static_array(5, "sigma", "f").any()
        site.require_supported(not is_soft, "soft suppression")
        int32 = np.dtype(np.int32)
        score_outputs = [TensorSpec((self.max_boxes,), scores.dtype)] if outputs_scores else []
        self.outputs = [TensorSpec((self.max_boxes,), int32), *score_outputs, TensorSpec((), int32)]

    def forward(self, call: Call) -> None:
        for output in call.outputs:
            output.fill(0)
        indices, *score_outputs, counts = call.outputs
        inputs = [call.inputs[slot] for slot in (0, 1, 3, 4)]
        for lane in range(len(indices)):
            boxes, scores, max_iou, min_score = (x[lane % len(x)] for x in inputs)
            corners = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
            # This operator also suppresses an IoU that equals the threshold.
            threshold = float(np.nextafter(np.float32(max_iou.item()), np.float32(-1)))
            eligible = scores > min_score.item()
            selected = _greedy_nms(corners, scores, eligible, self.max_boxes, threshold)
            indices[lane, : len(selected)] = selected
            counts[lane] = len(selected)
            for output in score_outputs:
                output[lane, : len(selected)] = scores[selected]


define(
    "NON_MAX_SUPPRESSION_V4",
    "NonMaxSuppressionV4",
    partial(NonMaxSuppression, outputs_scores=False),
    static=[2],
    gradient=False,
)
define(
    "NON_MAX_SUPPRESSION_V5",
    "NonMaxSuppressionV5",
    partial(NonMaxSuppression, outputs_scores=True),
    static=[2, 5],
    gradient=False,
)
