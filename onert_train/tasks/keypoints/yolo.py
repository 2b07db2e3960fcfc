"""YOLO for poses: a detector whose output has keypoints after each anchor's box and classes.

Maji et al. 2022, "YOLO-Pose".
"""

from collections.abc import Sequence

import numpy as np

from ...analysis.detectors import Detector, find_last_layers, find_layers_before
from ...analysis.heads import list_operations_between
from ...analysis.yolo import VALUES_PER_KEYPOINT
from ...kernels.arrays import Array
from ...state import ModelState
from ...transforms.head.channels import ChannelMap, remap_heads
from ..detect.decoding import BoxDecoder
from ..detect.loss import DetectionLoss, Positives
from ..detect.objective import make_decoder
from ..losses.base import Loss
from .base import KeypointModel, Poses, average_keypoints, compute_distance_loss
from .feed import get_keypoints, measure_diagonals

_POSITION_WEIGHT = 4  # On a distance in diagonals of the box.
_SMOOTHING = 0.02
_SCORE_WEIGHT = 0.5
_MIN_PROBABILITY = 0.01  # An 8-bit score may be 0, whose logarithm is infinite.


class YoloPoseModel(KeypointModel):
    """A model that finds any number of objects in a whole image."""

    def __init__(self, state: ModelState, detector: Detector) -> None:
        super().__init__(state)
        self.detector = detector
        self.kind = detector.kind
        self.num_keypoints = detector.num_keypoints
        self.output = detector.class_output
        self.tensors = detector.tensors
        self.heads = find_last_layers(state.graph, detector)
        self.decoding = detector.decode_operations
        image_shape = state.report.shapes[state.graph.inputs[0]][1:]
        self._decoder = make_decoder(state, detector, image_shape, "logistic")

    def decode(self, outputs: Sequence[Array], are_logits: bool) -> Poses:
        detections = self._decoder.detect(outputs, are_logits)
        keypoints = _view_keypoints(self._decoder, outputs[0])[detections.anchors]
        extent = self._decoder.find_extent(outputs[0])
        return Poses(detections, keypoints[..., [1, 0, 2]] / np.r_[extent, 1])

    def make_loss(self, absent_classes: Sequence[int]) -> Loss:
        return PoseLoss(self._decoder, absent_classes)

    def resize(self, count: int) -> tuple[ModelState, Sequence[int]]:
        graph = self.state.graph
        assert self.detector.keypoints is not None
        heads = find_layers_before(graph, [self.detector.keypoints])
        weights = average_keypoints(count, self.num_keypoints, np.ones(VALUES_PER_KEYPOINT))
        maps = dict.fromkeys(heads, ChannelMap(weights))
        tail = list_operations_between(graph, self.heads, graph.outputs)
        edited = remap_heads(graph, self.state.report.shapes, maps, tail, VALUES_PER_KEYPOINT)
        return self.state.with_graph(edited), [head.outputs[0] for head in heads]


def _view_keypoints(decoder: BoxDecoder, output: Array) -> Array:
    """Return a view of one image's output as [anchors, keypoints, x and y and score]."""
    rows = decoder.view_by_anchor(output)
    count = decoder.detector.num_keypoints
    return rows[:, -count * VALUES_PER_KEYPOINT :].reshape(len(rows), count, VALUES_PER_KEYPOINT)


class PoseLoss(DetectionLoss):
    """The detection loss, plus the keypoints' distances and the cross-entropy of their scores."""

    name = "focal+giou+keypoints"
    title = "PoseLoss"

    def _compute_object_loss(self, output: Array, positives: Positives, gradient: Array) -> float:
        box_loss = super()._compute_object_loss(output, positives, gradient)
        decoder = self._decoder
        anchors, targets, weights = positives
        predicted = _view_keypoints(decoder, output)[anchors]
        keypoints = get_keypoints(targets)
        is_labelled = keypoints[..., 2] > 0
        counts = is_labelled.sum(axis=1, keepdims=True)
        size = np.array(decoder.input_size)
        # From the input's fractions to diagonals of the box, in the order of x and y.
        units = (size / measure_diagonals(targets, size)[:, None])[:, None, ::-1]
        extent = decoder.find_extent(output)[::-1]
        errors = (predicted[..., :2] / extent - keypoints[..., 1::-1]) * units
        position_weights = _POSITION_WEIGHT * weights[:, None] * is_labelled / counts.clip(1)
        position_loss, grad_errors = compute_distance_loss(errors, position_weights, _SMOOTHING)

        # An object without any keypoint was not labelled, so it teaches no scores.
        score_weights = _SCORE_WEIGHT * weights[:, None] * (counts > 0) / is_labelled.shape[1]
        right = np.where(is_labelled, predicted[..., 2], 1 - predicted[..., 2]) + _MIN_PROBABILITY
        score_loss = -(score_weights * np.log(right / (1 + _MIN_PROBABILITY))).sum()
        grad_scores = np.where(is_labelled, -score_weights, score_weights) / right
        grad_keypoints = np.dstack([grad_errors * units / extent, grad_scores])
        _view_keypoints(decoder, gradient)[anchors] = grad_keypoints
        return box_loss + position_loss + float(score_loss)
