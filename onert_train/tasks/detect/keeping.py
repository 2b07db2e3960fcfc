"""Holds a detector's old classes to what it detected before training.

Shmelkov et al. 2017, "Incremental Learning of Object Detectors without Catastrophic Forgetting".
"""

from collections.abc import Sequence

import numpy as np

from ...analysis.detectors import NUM_BOX_COORDINATES, Detector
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


def find_class_channels(
    state: ModelState, detector: Detector, classes: Sequence[int]
) -> dict[int, Array]:
    """Return which channels score these classes, for the weights and the bias of each head.

    If those trained, distillation would let the new class take over the old ones' features, and
    make up for that on the training images alone.
    """
    graph = state.graph
    if detector.objectness:
        heads = [graph.producers[index] for index in detector.objectness.heads]
        first_class = NUM_BOX_COORDINATES + 1
    else:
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


class KeepingLoss(Loss):
    """The squared error of some classes' logits and boxes, against those of a teacher.

    The outputs are the detector's `tensors`, and the targets are the teacher's.
    """

    name = "logits+boxes"
    title = "KeepingLoss"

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
        if decoder.detector.objectness:  # Its classes mean something only where an object is.
            weights[:, np.r_[0, 1 + self._kept]] = scores[:, None]
        else:
            weights[:, self._kept] = 1
        # Only detections are held. Holding low scores low would suppress the old classes' features.
        old = logistic(old_logits)
        weights *= old * (1 - old) * (old > _MIN_SCORE) / TOP_K_ANCHORS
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
