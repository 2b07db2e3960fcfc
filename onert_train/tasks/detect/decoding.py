"""Decodes a detector's raw tensors into boxes and scores, and backpropagates through the boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.detectors import Detector
from ...analysis.yolo import MAX_RELATIVE_CENTRE
from ...kernels.arrays import Array, Shape
from ..outputs.activations import OutputActivation, to_probabilities
from .geometry import to_corners

SWAP_XY = [1, 0, 3, 2]
"""The column order that turns a box with x first into one with y first, and back."""

_MAX_LOG_SCALE = 20  # Limits a box's size relative to its anchor, so that `exp` stays finite.
_MAX_QUANTIZED_SCORE = 255


class Detections(NamedTuple):
    """The objects detected in one image, by descending score."""

    boxes: Array
    classes: Array
    scores: Array
    anchors: Array | None = None  # The index of each one's anchor.


class BoxDecoder:
    """Decodes a detector's `tensors`, the first of which has the boxes, for one image."""

    def __init__(
        self,
        detector: Detector,
        activation: OutputActivation,
        input_size: Shape,
        score_scale: float,
    ) -> None:
        self.detector = detector
        self.activation = activation  # Turns logits into scores.
        self.input_size = input_size  # The model's (height, width).
        self._score_scale = score_scale  # The scores' quantization scale. 0 if they are floats.

    def view_by_anchor(self, tensor: Array) -> Array:
        """Return a view with one row per anchor. YOLO's tensors have one column per anchor."""
        rows = tensor.reshape(tensor.shape[0], -1)
        return rows if len(rows) == len(self.detector.anchors) else rows.T

    def find_extent(self, raw_boxes: Array) -> Array:
        """Return the input's height and width in a YOLO's units, which are pixels or fractions."""
        is_in_pixels = self.view_by_anchor(raw_boxes)[:, :2].mean() > MAX_RELATIVE_CENTRE
        return np.array(self.input_size) if is_in_pixels else np.ones(2)

    def find_reachable(self, true_boxes: Array) -> Array | None:
        """Return which anchors can predict each box, or None if all can."""
        return None

    def decode_boxes(
        self, raw_boxes: Array, anchor_indices: Array | slice = slice(None)
    ) -> tuple[Array, Array]:
        """Return the boxes that these anchors predict, and the derivatives of the decoding.

        The derivatives are those of each box's (y, x, height, width) with respect to its raw
        values. `write_box_gradient` takes them.
        """
        rows = self.view_by_anchor(raw_boxes)[:, :4]
        encoding = self.detector.box_encoding
        # YOLO decodes its boxes itself, to (centre x, centre y, width, height).
        if not encoding:
            image_extent = np.tile(self.find_extent(raw_boxes), 2)
            relative = rows[anchor_indices][:, SWAP_XY] / image_extent
            if self.detector.is_end_to_end:
                return relative, 1 / image_extent
            return to_corners(relative[:, :2], relative[:, 2:]), 1 / image_extent

        anchor_centres, anchor_sizes = np.hsplit(encoding.anchors[anchor_indices], 2)
        offsets, size_factors = np.hsplit(rows[anchor_indices] / encoding.scales, 2)
        size_derivatives = anchor_sizes
        if encoding.is_exponential:
            size_factors = np.exp(np.minimum(size_factors, _MAX_LOG_SCALE))
            size_derivatives = anchor_sizes * size_factors
        boxes = to_corners(offsets * anchor_sizes + anchor_centres, size_factors * anchor_sizes)
        return boxes, np.hstack([anchor_sizes, size_derivatives]) / encoding.scales

    def write_box_gradient(
        self, out: Array, anchor_indices: Array, grad_corners: Array, derivatives: Array
    ) -> None:
        """Backpropagate through `decode_boxes`. `out` has the shape of the raw box tensor."""
        grad_min, grad_max = np.hsplit(grad_corners, 2)
        gradient = np.hstack([grad_min + grad_max, (grad_max - grad_min) / 2])
        gradient = (grad_corners if self.detector.is_end_to_end else gradient) * derivatives
        if not self.detector.box_encoding:
            gradient = gradient[:, SWAP_XY]
        self.view_by_anchor(out)[anchor_indices, :4] = gradient

    @property
    def _has_softmax_background(self) -> bool:
        return self.detector.num_background > 0 and self.activation == "softmax"

    def read_logits(self, outputs: Sequence[Array]) -> Array:
        """Return a binary logit for each anchor and class.

        Under a softmax, each class competes with the background alone.
        """
        rows = self.view_by_anchor(outputs[1])
        class_logits = rows[:, self.detector.num_background :]
        return class_logits - rows[:, :1] if self._has_softmax_background else class_logits

    def write_logit_gradient(self, out: Sequence[Array], gradient: Array) -> None:
        """Backpropagate through `read_logits`."""
        rows = self.view_by_anchor(out[1])
        rows[:, self.detector.num_background :] = gradient
        if self._has_softmax_background:
            rows[:, 0] = -gradient.sum(axis=1)

    def read_scores(self, outputs: Sequence[Array], are_logits: bool) -> Array:
        """Return each anchor's class scores, rounded as a quantized model would round them."""
        scores = self.view_by_anchor(outputs[1])
        if are_logits:
            scores = to_probabilities(scores, self.activation)
            if scale := np.float32(self._score_scale):
                scores = np.minimum(np.rint(scores / scale), _MAX_QUANTIZED_SCORE) * scale
        return scores[:, self.detector.num_background :]

    def detect(self, outputs: Sequence[Array], are_logits: bool) -> Detections:
        """Return the detections that remain after non-maximum suppression (NMS).

        NMS has the settings of the model's post-processing operator, or else those usual in apps.
        """
        nms = self.detector.nms
        boxes, _ = self.decode_boxes(outputs[0])
        scores = self.read_scores(outputs, are_logits)
        if self.detector.is_end_to_end:
            anchors, classes = np.nonzero(scores >= nms.score_threshold)
        else:
            anchors, classes = self._suppress(boxes, scores)
        order = np.argsort(-scores[anchors, classes], kind="stable")
        order = order[: nms.max_detections * nms.classes_per_box]
        anchors = anchors[order]
        return Detections(boxes[anchors], classes[order], scores[anchors, classes[order]], anchors)

    def _suppress(self, boxes: Array, scores: Array) -> Array:
        """Return the anchors and the classes that NMS keeps, as two rows."""
        nms = self.detector.nms
        selection = np.full((nms.max_detections * nms.classes_per_box, 2), -1)
        count = nms.select(boxes, scores, selection)
        selection = selection[:count]
        return selection[selection[:, 0] >= 0].T
