"""Decodes YOLOv5's form, in which a box's score is its objectness times its class probability."""

from collections.abc import Sequence

import numpy as np

from ...analysis.detectors import NUM_BOX_COORDINATES, Objectness
from ...kernels.arrays import Array
from .decoding import BoxDecoder

_MAX_SIZE_FACTOR = 4  # A box is at most this many times as large as its anchor.


class ObjectnessDecoder(BoxDecoder):
    """Reads the boxes and scores from the model's output, and the logits from its heads."""

    @property
    def _objectness(self) -> Objectness:
        assert self.detector.objectness is not None
        return self.detector.objectness

    def read_scores(self, outputs: Sequence[Array], are_logits: bool) -> Array:
        rows = self.view_by_anchor(outputs[0])[:, NUM_BOX_COORDINATES:]
        return np.asarray(rows[:, :1] * rows[:, 1:] / self._objectness.score_scale**2)

    def read_logits(self, outputs: Sequence[Array]) -> Array:
        """Return each anchor's logit of the objectness, and then those of the classes."""
        logits = np.empty(
            (len(self.detector.anchors), 1 + self.detector.num_classes), outputs[0].dtype
        )
        for head, anchors in zip(outputs[1:], self._objectness.anchor_indices, strict=True):
            logits[anchors] = head.reshape(len(anchors), -1)[:, NUM_BOX_COORDINATES:]
        return logits

    def write_logit_gradient(self, out: Sequence[Array], gradient: Array) -> None:
        for head, anchors in zip(out[1:], self._objectness.anchor_indices, strict=True):
            head.reshape(len(anchors), -1)[:, NUM_BOX_COORDINATES:] = gradient[anchors]

    def find_reachable(self, true_boxes: Array) -> Array:
        """A box's centre is within one cell of its anchor's, and its size has a limit."""
        top_left = true_boxes[:, None, :2]
        bottom_right = true_boxes[:, None, 2:]
        centres, sizes = np.hsplit(self.detector.anchors, 2)
        is_near = abs((top_left + bottom_right) / 2 - centres) < self._objectness.cell_sizes
        return np.asarray(
            (is_near & (bottom_right - top_left < _MAX_SIZE_FACTOR * sizes)).all(axis=2)
        )
