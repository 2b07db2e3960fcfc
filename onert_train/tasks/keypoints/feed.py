"""The targets of keypoint estimation: each object's box, followed by its keypoints."""

from collections.abc import Sequence

import numpy as np

from ...data.augmentation import AugmentParams
from ...data.image.boxes import CORNERS, BoxColumn, BoxFeed, box_areas
from ...data.image.framing import Framing
from ...kernels.arrays import Array

# The values that follow those of a box.
PIXELS = slice(
    CORNERS.stop, CORNERS.stop + 2
)  # The input's height and width, in the file's pixels.
AREA_SHARE = PIXELS.stop
_KEYPOINTS = slice(AREA_SHARE + 1, None)


def get_keypoints(targets: Array) -> Array:
    """Return a view of the objects' keypoints, as [objects, keypoints, y and x and visibility]."""
    count = (targets.shape[1] - _KEYPOINTS.start) // 3
    return targets[:, _KEYPOINTS].reshape(len(targets), count, 3)


def measure_diagonals(targets: Array, size: Array) -> Array:
    """Return the diagonal of each object's box, if the input has this height and width."""
    top_left, bottom_right = np.hsplit(targets[:, CORNERS], 2)
    return np.asarray(np.linalg.norm((bottom_right - top_left) * size, axis=1))


def measure_areas(targets: Array) -> Array:
    """Return the area of each object in the file's pixels."""
    pixels = targets[:, PIXELS].prod(axis=1)
    return np.asarray(box_areas(targets[:, CORNERS]) * pixels * targets[:, AREA_SHARE])


class KeypointFeed(BoxFeed):
    """A feed of each image's objects, whose keypoints are cropped and flipped with the image."""

    def __init__(
        self,
        column: BoxColumn,
        class_indices: Array,
        framing: Framing,
        order: Sequence[int],
        flip_indices: Sequence[int],
    ) -> None:
        """`order` has the column's index of each of the model's keypoints."""
        super().__init__(column, class_indices, framing)
        keypoints = column.keypoints[:, order].reshape(len(class_indices), 3 * len(order))
        sizes = np.zeros((len(keypoints), 2))
        self._targets = np.c_[self._targets, sizes, column.area_shares, keypoints]
        self.shape = (self.shape[0], self._targets.shape[1])
        self._flip_indices = flip_indices

    def _transform(self, targets: Array, row: int, params: AugmentParams) -> None:
        super()._transform(targets, row, params)
        start, stop = np.reshape(params.crop_window or (0, 0, 1, 1), (2, 2))
        targets[:, PIXELS] = (stop - start) * self._framing.get_image_size(row)[::-1]
        keypoints = get_keypoints(targets[:-1])
        keypoints[..., :2] = (keypoints[..., :2] - start) / (stop - start)
        if params.flip:
            keypoints[...] = keypoints[:, self._flip_indices]
            keypoints[..., 1] = 1 - keypoints[..., 1]
        if params != AugmentParams(crop_window=params.crop_window):  # It is augmented.
            keypoints[(abs(keypoints[..., :2] - 0.5) > 0.5).any(axis=2), 2] = 0
