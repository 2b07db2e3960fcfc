"""Distillation that keeps a detector's old classes while it learns new ones.

Shmelkov et al. 2017, "Incremental Learning of Object Detectors without Catastrophic Forgetting".
"""

from collections.abc import Sequence

import numpy as np

from ...analysis.detectors import Detector
from ...analysis.heads import find_class_heads
from ...graph.ir import OMITTED
from ...graph.ops import get_op_def
from ...graph.ops.base import find_stored_tensor
from ...kernels.arrays import Array
from ...kernels.special import logistic
from ...state import ModelState
from ..losses.base import Loss
from ..outputs.activations import OutputActivation
from .assignment import TOP_K_ANCHORS
from .decoding import BoxDecoder
from .loss import DetectionLoss

_BOX_WEIGHT = 4  # On the squared error of a box's corners, relative to its size.
_MIN_SCORE = 0.05  # Of the detections that are held.
_MIN_SIZE = 0.01
_MAX_SLOPE = 0.25  # Of the sigmoid.


def find_class_channels(
    state: ModelState, detector: Detector, classes: Sequence[int]
) -> dict[int, Array]:
    """Return which channels score these classes, for the weights and the bias of each head.

    They are frozen, since they would otherwise adapt to images that lack their objects. YOLOv5's
    are not: they only choose among the classes, and so must learn to lose to the new ones.
    """
    if detector.objectness:
        return {}
    graph = state.graph
    heads, _ = find_class_heads(graph, detector)
    first_class = detector.num_background
    channels = {}
    for head in heads:
        count = state.report.shapes[head.outputs[0]][-1]
        is_class = np.isin(
            np.arange(count) % (first_class + detector.num_classes) - first_class, classes
        )
        for slot in get_op_def(head).layer_slots[1:]:
            if head.input(slot) != OMITTED:
                channels[find_stored_tensor(graph, head.inputs[slot])] = is_class
    return channels


class DetectionDistillationLoss(Loss):
    """The squared error of some classes' logits and boxes, against those of a teacher.

    The outputs are the detector's `tensors`, and the targets are the teacher's.
    """

    name = "logits+boxes"
    title = "DetectionDistillationLoss"

    def __init__(self, detection: DetectionLoss, decoder: BoxDecoder, kept: Sequence[int]) -> None:
        self._detection = detection
        self._decoder = decoder
        self._kept = np.array(kept, np.intp)

    def get_activation(self, position: int) -> OutputActivation | None:
        return self._detection.get_activation(position)

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        for gradient in gradients:
            gradient.fill(0)
        images = (zip(*arrays, strict=True) for arrays in (outputs, targets, gradients))
        return np.array([self._compute_image_loss(*image) for image in zip(*images, strict=True)])

    def _compute_image_loss(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> float:
        decoder = self._decoder
        targets = [t.reshape(output.shape) for t, output in zip(targets, outputs, strict=True)]
        scores = decoder.read_scores(targets, are_logits=True)[:, self._kept].max(axis=1)
        logits = decoder.read_logits(outputs)
        old_logits = decoder.read_logits(targets)
        weights = np.zeros(logits.shape, logits.dtype)
        old = logistic(old_logits)
        if decoder.detector.objectness:  # Its classes mean something only where an object is.
            weights[...] = scores[:, None] * (scores[:, None] > _MIN_SCORE) * _MAX_SLOPE
        else:
            # Only detections are held. Holding low scores low would suppress their features.
            weights[:, self._kept] = (old * (1 - old) * (old > _MIN_SCORE))[:, self._kept]
        weights /= TOP_K_ANCHORS
        divergences = (logits - old_logits) ** 2 / 2
        decoder.write_logit_gradient(gradients, weights * (logits - old_logits))

        anchors = np.flatnonzero(scores > _MIN_SCORE)
        boxes, derivatives = decoder.decode_boxes(outputs[0], anchors)
        old_boxes, _ = decoder.decode_boxes(targets[0], anchors)
        sizes = np.tile(old_boxes[:, 2:] - old_boxes[:, :2], 2).clip(_MIN_SIZE)
        errors = (boxes - old_boxes) / sizes
        box_weights = _BOX_WEIGHT * scores[anchors, None] / TOP_K_ANCHORS
        decoder.write_box_gradient(
            gradients[0], anchors, 2 * box_weights * errors / sizes, derivatives
        )
        return float((weights * divergences).sum() + (box_weights * errors**2).sum())
