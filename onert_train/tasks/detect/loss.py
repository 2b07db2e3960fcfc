"""The detection loss: focal loss on the class scores, plus GIoU loss on the decoded boxes.

Lin et al. 2017, "Focal Loss for Dense Object Detection".
Rezatofighi et al. 2019, "Generalized Intersection over Union: A Metric and A Loss for Bounding Box
Regression".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.image.boxes import CLASS, CORNERS, CROWD, box_areas
from ...kernels.arrays import Array
from ...kernels.special import logistic
from ..losses.base import Loss
from ..outputs.activations import OutputActivation
from .assignment import TOP_K_ANCHORS, assign_anchors
from .decoding import BoxDecoder
from .geometry import pairwise_intersection, to_corners

_FOCAL_ALPHA = 0.25  # The weight of positives. Negatives have 1 minus this.
_BOX_LOSS_WEIGHT = 2.0
_OVERLAP_EXPONENT = 12  # Ultralytics ranks anchors by the score to the 0.5 times the IoU to the 6.
_MAX_OVERLAP_GAP = 0.2
_FALSE_ALARM_LOGIT = -2  # A score of 12%.
_MIN_CROWD_COVERAGE = 0.5  # An anchor is in a crowd region if more than this share of it is.


def giou_loss(boxes: Array, true_boxes: Array) -> tuple[Array, Array]:
    """Return 1 - GIoU for each pair of rows, and its gradient with respect to `boxes`."""
    box_min, box_max = np.hsplit(boxes, 2)
    true_min, true_max = np.hsplit(true_boxes, 2)
    # Each size is (height, width). The hull is the smallest box that encloses both.
    box_size = (box_max - box_min).clip(0)
    overlap_size = (np.minimum(box_max, true_max) - np.maximum(box_min, true_min)).clip(0)
    hull_size = np.maximum(box_max, true_max) - np.minimum(box_min, true_min)
    intersection = overlap_size.prod(axis=1, keepdims=True)
    hull = hull_size.prod(axis=1, keepdims=True)
    union = box_size.prod(axis=1, keepdims=True) + box_areas(true_boxes)[:, None] - intersection
    losses = 2 - intersection / union - union / hull

    # An area's derivative with respect to one side is the other side, hence `[:, ::-1]`.
    grad_union = intersection / union**2 - 1 / hull
    grad_box_size = grad_union * box_size[:, ::-1] * (box_size > 0)
    grad_overlap_size = (-1 / union - grad_union) * overlap_size[:, ::-1] * (overlap_size > 0)
    grad_hull_size = union / hull**2 * hull_size[:, ::-1]
    grad_min = -grad_box_size - np.where(box_min > true_min, grad_overlap_size, grad_hull_size)
    grad_max = grad_box_size + np.where(box_max < true_max, grad_overlap_size, grad_hull_size)
    return losses.ravel(), np.hstack([grad_min, grad_max])


def sigmoid_focal_loss(logits: Array, is_positive: Array) -> tuple[Array, Array]:
    """Return the focal loss of each logit, with gamma = 2, and its gradient."""
    to_float = logits.dtype.type
    signs = np.where(is_positive, to_float(-1), to_float(1))
    alpha = np.where(is_positive, to_float(_FOCAL_ALPHA), to_float(1 - _FOCAL_ALPHA))
    wrong_logits = signs * logits  # The log-odds of the wrong answer.
    p_wrong = logistic(wrong_logits)
    cross_entropy = np.maximum(wrong_logits, 0) + np.log1p(np.exp(-abs(logits)))
    focal_weights = alpha * p_wrong * p_wrong
    losses = focal_weights * cross_entropy
    return losses, signs * focal_weights * (2 * (1 - p_wrong) * cross_entropy + p_wrong)


class Positives(NamedTuple):
    """The anchors that are trained to detect an object, with its annotation and their weights."""

    anchors: Array
    targets: Array
    weights: Array


class DetectionLoss(Loss):
    """The loss of a detector's `tensors`: its raw boxes, and the logits of its class scores.

    An image's target has one row per annotation. Rows with a negative class are padding.
    """

    option = None
    name = "focal+giou"
    title = "DetectionLoss"

    def __init__(
        self, decoder: BoxDecoder, absent_classes: Sequence[int] = (), keeps_absent: bool = False
    ) -> None:
        """`absent_classes` have no box in the data. Their objects may just be unlabelled there.

        They learn only that the data's objects are not theirs. If all classes are absent, the
        images have no objects, and teach false alarms. `keeps_absent` is for `--add-classes`.
        """
        self._absent_classes = np.array(absent_classes, np.intp)
        self._keeps_absent = keeps_absent
        self._decoder = decoder

    def get_activation(self, position: int) -> OutputActivation | None:
        is_class_output = position == 1 and not self._decoder.detector.objectness
        return self._decoder.activation if is_class_output else None

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        for gradient in gradients:
            gradient.fill(0)
        images = zip(
            zip(*outputs, strict=True), targets[0], zip(*gradients, strict=True), strict=True
        )
        return np.array([self._compute_image_loss(*arrays) for arrays in images])

    def _compute_image_loss(
        self, outputs: Sequence[Array], annotations: Array, gradients: Sequence[Array]
    ) -> float:
        """Return one image's loss, averaged over its objects, and write the gradients."""
        decoder = self._decoder
        # `compare` may give a model objects of classes that it lacks.
        classes = annotations[:, CLASS]
        annotations = annotations[(classes >= 0) & (classes < decoder.detector.num_classes)]
        objects = annotations[annotations[:, CROWD] == 0]
        assignment = assign_anchors(
            decoder.detector.anchors, objects[:, CORNERS], decoder.find_reachable
        )
        anchors = np.flatnonzero(assignment >= 0)
        owners = assignment[anchors]
        # Every object has the same total weight, however few anchors it has.
        weights = 1 / np.bincount(owners)[owners] / max(len(objects), 1)
        positives = Positives(anchors, objects[owners], weights)
        object_loss = self._compute_object_loss(outputs[0], positives, gradients[0])

        logits = decoder.read_logits(outputs)
        if decoder.detector.is_end_to_end:
            positives = self._choose_one_anchor(outputs[0], logits, positives, owners)
        elif decoder.detector.objectness:
            positives = self._drop_poor_boxes(outputs[0], positives, owners)
        is_positive, cell_weights = self._weigh_scores(logits, positives, annotations)
        losses, grad_logits = sigmoid_focal_loss(logits, is_positive)
        decoder.write_logit_gradient(gradients, grad_logits * cell_weights)
        return object_loss + float((losses * cell_weights).sum())

    def _compute_object_loss(self, output: Array, positives: Positives, gradient: Array) -> float:
        """Return the loss of the positive anchors' boxes, and write its gradient."""
        anchors, targets, weights = positives
        boxes, derivatives = self._decoder.decode_boxes(output, anchors)
        losses, grad_corners = giou_loss(boxes, targets[:, CORNERS])
        grad_corners = grad_corners * (_BOX_LOSS_WEIGHT * weights[:, None])
        self._decoder.write_box_gradient(gradient, anchors, grad_corners, derivatives)
        return float(_BOX_LOSS_WEIGHT * losses @ weights)

    def _choose_one_anchor(
        self, raw_boxes: Array, logits: Array, positives: Positives, owners: Array
    ) -> Positives:
        """Keep each object's best anchor, so that the others learn not to repeat its detection.

        Wang et al. 2024, "YOLOv10: Real-Time End-to-End Object Detection".
        """
        anchors, targets, weights = positives
        boxes, _ = self._decoder.decode_boxes(raw_boxes, anchors)
        overlaps = 1 - giou_loss(boxes, targets[:, CORNERS])[0] / 2
        scores = logistic(logits[anchors, targets[:, CLASS].astype(np.intp)])
        order = np.argsort(-scores * overlaps**_OVERLAP_EXPONENT, kind="stable")
        kept, first = np.unique(owners[order], return_index=True)
        best = order[first]
        return Positives(anchors[best], targets[best], np.bincount(owners, weights)[kept])

    def _drop_poor_boxes(self, raw_boxes: Array, positives: Positives, owners: Array) -> Positives:
        """Keep the anchors whose box fits nearly as well as their object's best.

        A YOLOv5 anchor can reach only some boxes, and a poor one would survive NMS as a duplicate.
        """
        anchors, targets, weights = positives
        boxes, _ = self._decoder.decode_boxes(raw_boxes, anchors)
        losses, _ = giou_loss(boxes, targets[:, CORNERS])
        lowest = np.full(owners.max(initial=0) + 1, np.inf)
        np.minimum.at(lowest, owners, losses)
        is_kept = losses <= lowest[owners] + _MAX_OVERLAP_GAP
        kept = owners[is_kept]
        shares = np.bincount(owners, weights)[kept] / np.bincount(kept)[kept]
        return Positives(anchors[is_kept], targets[is_kept], shares)

    def _weigh_scores(
        self, logits: Array, positives: Positives, annotations: Array
    ) -> tuple[Array, Array]:
        """Return which of the logits should be high, and the weight of each."""
        anchors, targets, weights = positives
        first_class = 1 if self._decoder.detector.objectness else 0
        absent = first_class + self._absent_classes
        crowds = annotations[annotations[:, CROWD] == 1]
        negative_weight = 1 / (TOP_K_ANCHORS * max(len(annotations) - len(crowds), 1))
        cell_weights = np.full(logits.shape, negative_weight, logits.dtype)
        if first_class and not self._keeps_absent:
            cell_weights[:, 1:] = 0  # The objectness alone tells objects from the background.
        if len(absent) < self._decoder.detector.num_classes:
            cell_weights[:, absent] = 0
        else:  # Only false alarms count, since lowering all scores would cost recall.
            cell_weights[:, absent] *= logits[:, absent] > _FALSE_ALARM_LOGIT
        for crowd in crowds:  # Its objects have no boxes, so detecting its class is no mistake.
            cell_weights[self._find_anchors_in(crowd), 0 if first_class else int(crowd[CLASS])] = 0
        cell_weights[anchors] = negative_weight
        is_positive = np.zeros(logits.shape, bool)
        columns = first_class + targets[:, CLASS].astype(np.intp)
        for column in (0, columns) if first_class else (columns,):
            is_positive[anchors, column] = True
            cell_weights[anchors, column] = weights
        if self._keeps_absent and first_class:  # The objectness is the unlabelled objects' too.
            cell_weights[~is_positive[:, 0] & (logits[:, 0] > _FALSE_ALARM_LOGIT), 0] = 0
        return is_positive, cell_weights

    def _find_anchors_in(self, crowd: Array) -> Array:
        """Return a mask of the anchors that lie mostly within a crowd annotation."""
        anchors = self._decoder.detector.anchors
        anchor_boxes = to_corners(anchors[:, :2], anchors[:, 2:])
        covered_areas = pairwise_intersection(crowd[None, CORNERS], anchor_boxes)[0]
        return np.asarray(covered_areas > _MIN_CROWD_COVERAGE * box_areas(anchor_boxes))
