"""Anchor assignment: which anchors are trained to detect which ground-truth box.

The assignment is static. It depends on the anchors and not on the model's predictions, so the loss
is a plain function of the outputs. Anchors are ranked by IoU minus a penalty for the distance
between centres, much as in Zheng et al. 2020, "Distance-IoU Loss: Faster and Better Learning for
Bounding Box Regression".
"""

from collections.abc import Callable

import numpy as np

from ...kernels.arrays import Array, blocks
from .geometry import pairwise_iou, to_corners

TOP_K_ANCHORS = 9  # The number of best-ranked anchors that are candidates for each box.

_POSITIVE_IOU = 0.5  # An anchor with this IoU is a candidate whatever its rank.
_BEST_ANCHOR_BONUS = 2  # Lets a box keep its best anchor against other boxes' ordinary candidates.
_UNREACHABLE_PENALTY = 2
_BOXES_PER_BLOCK = 16  # Limits the size of the (boxes, anchors) matrices.


def assign_anchors(
    anchors: Array, true_boxes: Array, find_reachable: Callable[[Array], Array | None]
) -> Array:
    """Return the index of each anchor's ground-truth box, or -1 for background.

    `anchors` has rows of (y, x, height, width). An anchor that is a candidate for several boxes
    goes to the one that gives it the highest priority. `find_reachable` is the decoder's.
    """
    assignment = np.full(len(anchors), -1)
    best_priority = np.full(len(anchors), -np.inf)
    anchor_boxes = to_corners(anchors[:, :2], anchors[:, 2:])
    for block in blocks(len(true_boxes), _BOXES_PER_BLOCK):
        is_reachable = find_reachable(true_boxes[block])
        priority = _compute_priorities(anchors, anchor_boxes, true_boxes[block], is_reachable)
        block_best = priority.max(axis=0)
        is_better = block_best > best_priority
        assignment[is_better] = block.start + priority.argmax(axis=0)[is_better]
        best_priority[is_better] = block_best[is_better]
    return assignment


def _compute_priorities(
    anchors: Array, anchor_boxes: Array, true_boxes: Array, is_reachable: Array | None
) -> Array:
    """Return a (boxes, anchors) matrix of priorities, with -inf where an anchor is no candidate.

    A box's best-ranked anchor is always a candidate. Any other needs its centre inside the box,
    and either a high IoU, or a top-k rank and at least half of the box's highest IoU.
    """
    y, x, height, width = anchors.T
    top, left, bottom, right = true_boxes.T[..., None]
    iou = pairwise_iou(true_boxes, anchor_boxes)
    squared_distance = ((top + bottom) / 2 - y) ** 2 + ((left + right) / 2 - x) ** 2
    # The penalty is 1 for a box and an anchor that touch at a corner.
    squared_diagonal = (bottom - top + height) ** 2 + (right - left + width) ** 2
    similarity = iou - 4 * squared_distance / squared_diagonal
    if is_reachable is not None:
        iou *= is_reachable
        similarity -= _UNREACHABLE_PENALTY * ~is_reachable

    k = min(TOP_K_ANCHORS, len(anchors))
    is_top_k = similarity >= np.partition(similarity, -k)[:, -k, None]
    is_top_k &= 2 * iou >= iou.max(axis=1, keepdims=True)
    is_inside = (top < y) & (y < bottom) & (left < x) & (x < right)
    priority = np.where(is_inside & (is_top_k | (iou >= _POSITIVE_IOU)), similarity, -np.inf)
    best_anchors = np.arange(len(true_boxes)), similarity.argmax(axis=1)
    priority[best_anchors] = _BEST_ANCHOR_BONUS + similarity[best_anchors]
    return priority
