"""`KeypointModel`, the interface that each kind of keypoint model implements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.image.boxes import CLASS
from ...data.image.column import find_image_layout
from ...graph.ir import Operation
from ...kernels.arrays import Array
from ...state import ModelState
from ..detect.decoding import Detections
from ..losses.base import Loss
from .feed import get_keypoints


class Poses(NamedTuple):
    """The objects found in one image, by descending score."""

    detections: Detections
    keypoints: Array  # [objects, keypoints, y and x and score], where the input spans 0 to 1.


class KeypointModel:
    """Where a model's keypoints are, and how they are trained, decoded and changed in number."""

    kind: str  # In words, for messages.
    num_keypoints: int
    output: int  # The output that the names belong to.
    tensors: Sequence[int]  # What the loss and `decode` read.
    heads: Sequence[Operation]
    decoding: Sequence[Operation] = ()  # Their constants are geometry, and never train.

    def __init__(self, state: ModelState) -> None:
        self.state = state
        layout = find_image_layout(state.report.shapes[state.graph.inputs[0]][1:])
        self.input_size = np.array(layout[0][:2] if layout else (1, 1))

    def decode(self, outputs: Sequence[Array], are_logits: bool) -> Poses:
        """Return the objects in one image. `are_logits` says that the tensors are the loss's."""
        raise NotImplementedError

    def make_loss(self, absent_classes: Sequence[int]) -> Loss:
        raise NotImplementedError

    def resize(self, count: int) -> tuple[ModelState, Sequence[int]]:
        """Return the model with this many keypoints, and the outputs of the heads that changed."""
        raise NotImplementedError


class SingleObjectModel(KeypointModel):
    """A model that takes a crop around one object."""

    loss_name: str

    def decode_keypoints(self, outputs: Sequence[Array]) -> Array:
        """Return a row of y, x and score for each keypoint."""
        raise NotImplementedError

    def compute_loss(
        self, outputs: Sequence[Array], target: Array, keypoints: Array, gradients: Sequence[Array]
    ) -> float:
        """Return one crop's loss, and write its gradients, which start as zeros."""
        raise NotImplementedError

    def decode(self, outputs: Sequence[Array], are_logits: bool) -> Poses:
        keypoints = self.decode_keypoints(outputs)
        box = np.r_[keypoints[:, :2].min(axis=0), keypoints[:, :2].max(axis=0)]
        found = Detections(box[None], np.zeros(1, np.intp), keypoints[None, :, 2].mean(axis=1))
        return Poses(found, keypoints[None])

    def make_loss(self, absent_classes: Sequence[int]) -> Loss:
        return _SingleObjectLoss(self)


class _SingleObjectLoss(Loss):
    title = "KeypointLoss"

    def __init__(self, model: SingleObjectModel) -> None:
        self._model = model
        self.name = model.loss_name

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        for gradient in gradients:
            gradient.fill(0)
        losses = np.zeros(len(targets[0]))
        for index, padded in enumerate(targets[0]):
            if padded[0, CLASS] >= 0:
                losses[index] = self._model.compute_loss(
                    [output[index] for output in outputs],
                    padded[0],
                    get_keypoints(padded)[0],
                    [gradient[index] for gradient in gradients],
                )
        return losses


def average_keypoints(new_count: int, old_count: int, values: Array) -> Array:
    """Return the weights that start each new keypoint as the mean of the old ones.

    `values` scales each of a keypoint's values. That start is the middle of the object, and has
    the magnitude that the model's quantization and its decoding expect.
    """
    return np.kron(np.full((new_count, old_count), 1 / old_count), np.diag(values))


def compute_distance_loss(errors: Array, weights: Array, smoothing: float) -> tuple[float, Array]:
    """Return the weighted sum of smoothed lengths of the last axis, and its gradient."""
    lengths = np.sqrt(np.square(errors).sum(axis=-1) + smoothing**2)
    return float((weights * (lengths - smoothing)).sum()), errors * (weights / lengths)[..., None]
