"""Decodes a detector's raw tensors into boxes and scores, and backpropagates through the boxes."""

from typing import NamedTuple

import numpy as np

from ...analysis.detectors import Detector
from ...data.image.column import find_image_layout
from ...kernels.arrays import Array, Shape
from ...state import ModelState
from ..outputs.activations import OutputActivation, to_probabilities
from .geometry import to_corners

SWAP_XY = [1, 0, 3, 2]
"""The column order that turns a box with x first into one with y first, and back."""

_MAX_LOG_SCALE = 20  # Limits a box's size relative to its anchor, so that `exp` stays finite.
# Relative box centres average about 0.5. A mean above this shows that they are in pixels.
_MAX_RELATIVE_CENTRE = 4
_MAX_QUANTIZED_SCORE = 255


class Detections(NamedTuple):
    """The objects detected in one image, by descending score."""

    boxes: Array
    classes: Array
    scores: Array


class BoxDecoder:
    """Decodes a detector's box and score tensors. Every method takes the tensors of one image."""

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
            is_in_pixels = rows[:, :2].mean() > _MAX_RELATIVE_CENTRE
            image_extent = np.tile(self.input_size, 2) if is_in_pixels else np.ones(4)
            relative = rows[anchor_indices][:, SWAP_XY] / image_extent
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
        gradient = np.hstack([grad_min + grad_max, (grad_max - grad_min) / 2]) * derivatives
        if not self.detector.box_encoding:
            gradient = gradient[:, SWAP_XY]
        self.view_by_anchor(out)[anchor_indices, :4] = gradient

    def compute_scores(self, logits: Array) -> Array:
        """Return each anchor's class scores, rounded as a quantized model would round them."""
        scores = to_probabilities(self.view_by_anchor(logits), self.activation)
        if scale := np.float32(self._score_scale):
            return np.asarray(np.minimum(np.rint(scores / scale), _MAX_QUANTIZED_SCORE) * scale)
        return scores

    def detect(self, raw_boxes: Array, scores: Array) -> Detections:
        """Return the detections that remain after non-maximum suppression (NMS).

        NMS has the settings of the model's post-processing operator, or else those usual in apps.
        """
        nms = self.detector.nms
        boxes, _ = self.decode_boxes(raw_boxes)
        scores = self.view_by_anchor(scores)[:, self.detector.num_background :]
        selection = np.full((nms.max_detections * nms.classes_per_box, 2), -1)
        count = nms.select(boxes, scores, selection)
        selection = selection[:count]
        anchors, classes = selection[selection[:, 0] >= 0].T
        order = np.argsort(-scores[anchors, classes], kind="stable")
        return Detections(boxes[anchors][order], classes[order], scores[anchors, classes][order])


def make_decoder(
    state: ModelState, detector: Detector, image_shape: Shape, activation: OutputActivation | None
) -> BoxDecoder:
    """Return a detector's decoder. Without an `activation`, the model's scores are logits."""
    layout = find_image_layout(image_shape)
    input_size = layout[0][:2] if layout else (1, 1)
    quantization = state.graph.tensors[detector.scores].quantization
    score_scale = float(quantization.scale[0]) if quantization and activation else 0
    return BoxDecoder(detector, activation or "logistic", input_size, score_scale)
