"""The detection loss: focal loss on the class scores, plus GIoU loss on the decoded boxes.

Lin et al. 2017, "Focal Loss for Dense Object Detection".
Rezatofighi et al. 2019, "Generalized Intersection over Union: A Metric and A Loss for Bounding Box
Regression".
"""

from collections.abc import Sequence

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


class DetectionLoss(Loss):
    """The loss of a detector's two outputs: its raw boxes, and the logits of its class scores.

    An image's target has one row per annotation. Rows with a negative class are padding.
    """

    option = None
    name = "focal+giou"
    title = "DetectionLoss"

    def __init__(self, decoder: BoxDecoder, absent_classes: Sequence[int] = ()) -> None:
        """`absent_classes` have no box in the data. Their objects may just be unlabelled there."""
        self._absent_classes = np.array(absent_classes, np.intp)
        self._decoder = decoder

    def get_activation(self, position: int) -> OutputActivation | None:
        is_box_output = position == 0
        return None if is_box_output else self._decoder.activation

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        for gradient in gradients:
            gradient.fill(0)
        images = zip(*outputs, targets[0], *gradients, strict=True)
        return np.array([self._compute_image_loss(*arrays) for arrays in images])

    def _compute_image_loss(
        self,
        raw_boxes: Array,
        logits: Array,
        annotations: Array,
        grad_raw_boxes: Array,
        grad_logits: Array,
    ) -> float:
        """Return one image's loss, averaged over its objects, and write the two gradients."""
        decoder = self._decoder
        # `compare` may give a model objects of classes that it lacks.
        classes = annotations[:, CLASS]
        is_annotation = (classes >= 0) & (classes < decoder.detector.num_classes)
        objects = annotations[is_annotation & (annotations[:, CROWD] == 0)]
        crowds = annotations[is_annotation & (annotations[:, CROWD] == 1)]
        assignment = assign_anchors(decoder.detector.anchors, objects[:, CORNERS])
        positives = np.flatnonzero(assignment >= 0)
        object_indices = assignment[positives]
        targets = objects[object_indices]
        # Every object has the same total weight, however few anchors it has.
        weights = TOP_K_ANCHORS / np.bincount(object_indices)[object_indices]
        normalizer = TOP_K_ANCHORS * max(len(objects), 1)

        class_logits = self._compute_class_logits(logits)
        positive_cells = positives, targets[:, CLASS].astype(np.intp)
        is_positive = np.zeros(class_logits.shape, bool)
        is_positive[positive_cells] = True
        class_losses, grad_classes = sigmoid_focal_loss(class_logits, is_positive)
        class_losses[positive_cells] *= weights
        grad_classes[positive_cells] *= weights
        if self._absent_classes.size:
            ignored_cells = np.ix_(np.flatnonzero(assignment < 0), self._absent_classes)
            class_losses[ignored_cells] = 0
            grad_classes[ignored_cells] = 0
        for crowd in crowds:  # Its objects have no boxes, so detecting its class is no mistake.
            crowd_cells = self._find_anchors_in(crowd) & (assignment < 0), int(crowd[CLASS])
            class_losses[crowd_cells] = 0
            grad_classes[crowd_cells] = 0
        self._write_logit_gradient(grad_logits, grad_classes, normalizer)

        boxes, derivatives = decoder.decode_boxes(raw_boxes, positives)
        box_losses, grad_corners = giou_loss(boxes, targets[:, CORNERS])
        grad_corners = grad_corners * weights[:, None] * (_BOX_LOSS_WEIGHT / normalizer)
        decoder.write_box_gradient(grad_raw_boxes, positives, grad_corners, derivatives)
        return float(class_losses.sum() + _BOX_LOSS_WEIGHT * box_losses @ weights) / normalizer

    @property
    def _has_softmax_background(self) -> bool:
        return self._decoder.detector.num_background > 0 and self._decoder.activation == "softmax"

    def _compute_class_logits(self, logits: Array) -> Array:
        """Return a binary logit for each anchor and class.

        Under a softmax, each class competes with the background alone.
        """
        rows = self._decoder.view_by_anchor(logits)
        class_logits = rows[:, self._decoder.detector.num_background :]
        return class_logits - rows[:, :1] if self._has_softmax_background else class_logits

    def _write_logit_gradient(self, out: Array, grad_classes: Array, normalizer: int) -> None:
        """Backpropagate through `_compute_class_logits`, and divide by `normalizer`."""
        rows = self._decoder.view_by_anchor(out)
        rows[:, self._decoder.detector.num_background :] = grad_classes / normalizer
        if self._has_softmax_background:
            rows[:, 0] = -grad_classes.sum(axis=1) / normalizer

    def _find_anchors_in(self, crowd: Array) -> Array:
        """Return a mask of the anchors that lie mostly within a crowd annotation."""
        anchors = self._decoder.detector.anchors
        anchor_boxes = to_corners(anchors[:, :2], anchors[:, 2:])
        covered_areas = pairwise_intersection(crowd[None, CORNERS], anchor_boxes)[0]
        return np.asarray(covered_areas > _MIN_CROWD_COVERAGE * box_areas(anchor_boxes))
