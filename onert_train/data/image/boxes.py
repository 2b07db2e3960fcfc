"""Bounding boxes as the targets of object detection.

In arrays, a box is top, left, bottom and right, where the upright image spans 0 to 1.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array
from ...messages import Notifier
from ..augmentation import AugmentParams
from ..base import LeftOut
from ..columns import ClassNameColumn, Column
from ..feed import BatchIndex, Feed
from ..splits import FilesBySplit
from .decoding import ImageGeometry, have_same_aspect
from .framing import Framing

# The layout of the six values that `BoxFeed` gives for each box.
CLASS = 0  # The class index, or -1 for padding.
CROWD = 1  # 1 for a region that the loss and the metrics ignore, like COCO's `iscrowd`.
CORNERS = slice(2, 6)
# A keypoint is y, x and a visibility, which is COCO's: 0 if it is not labelled, or one of these.
HIDDEN = 1
VISIBLE = 2

MAX_BOXES_PER_IMAGE = 5000
MIN_FRACTION_INSIDE = 0.25  # A box with less of its area inside the image is refused as wrong.
MIN_FRACTION_VISIBLE = 0.4  # A crop that leaves less of a box's area makes it an ignored region.
_BYTES_PER_BOX = 200  # An estimate of the memory for a box and its label, here and in a feed.


class Box(NamedTuple):
    """One box, as its annotation file has it."""

    class_name: str
    corners: Sequence[float]  # Top, left, bottom and right.
    location: str  # The file and line, for messages.
    is_crowd: bool = False
    keypoints: Array | None = None  # A row of y, x and visibility for each.
    outline: Array | None = None  # The polygon that the box encloses, as rows of y and x.
    area_share: float = 1  # How much of the box the object fills.


class BoxList(Protocol):
    """A list of boxes, or an object that makes them as they are read."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Box]: ...


class ImageBoxes(NamedTuple):
    """The boxes of one image.

    They are in pixels if there is a `size`, and otherwise in fractions of the image. The size is
    the width and height that the annotation declares, with 0 for any that it leaves out.
    """

    boxes: BoxList = ()
    size: tuple[float, float] | None = None


class BoxAnnotations(NamedTuple):
    """All the boxes that were read from a set of annotation files."""

    format_name: str
    by_image: Mapping[Path, ImageBoxes]
    files: Sequence[Path]
    classes: Sequence[str] = ()  # The class names, if the dataset gives them an order.
    splits: FilesBySplit | None = None  # The images of each split, if the dataset declares them.
    left_out: Sequence[LeftOut] = ()
    other_files: Sequence[Path] = ()  # Files that describe the dataset, such as its class list.
    keypoint_names: Sequence[str] = ()  # Their indices, if the dataset gives them no names.
    flip_indices: Sequence[int] = ()  # Which keypoint each one becomes in a mirror image.
    keypoint_error: str = ""  # A fault in the keypoints, which matters only to a keypoint model.


def box_areas(boxes: Array) -> Array:
    """Return the area of each box in an array of shape (..., 4)."""
    result: Array = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return result


class _BoxLabelColumn(ClassNameColumn):
    """The class name of each box. `locations` says where each class first occurs."""

    def __init__(self, classes: Array, locations: Mapping[str, str], origin: str) -> None:
        super().__init__(np.array(list(locations), str)[classes], origin)
        self._locations = locations

    def locate(self, row: int) -> str:
        return self._locations[str(self.array[row])]

    def select(self, rows: Array) -> "_BoxLabelColumn":
        lookup = {name: index for index, name in enumerate(self._locations)}
        classes = np.array([lookup[name] for name in self.array[rows].tolist()], np.intp)
        return _BoxLabelColumn(classes, self._locations, self.origin)


class BoxColumn(Column):
    """A column with the boxes of each image. Boxes without an area are left out.

    `boxes`, `is_crowd`, `area_shares`, `keypoints` and `labels` have one row per box. Those of
    image `i` are the rows from `starts[i]` to `starts[i + 1]`. `outlines` has polygons by row.
    """

    dtype = np.dtype(np.float32)
    has_values = False  # A sample is a list of boxes, which `read` cannot return as an array.

    def __init__(self, origin: str, images: Sequence[Path], annotations: BoxAnnotations) -> None:
        self.origin = origin
        self.shape = (len(images),)
        self.paths = annotations.files
        self.format_name = annotations.format_name
        self.classes = annotations.classes
        self.keypoint_names = annotations.keypoint_names
        self.flip_indices = annotations.flip_indices
        self.keypoint_error = annotations.keypoint_error
        self.outlines: dict[int, Array] = {}

        per_image = [annotations.by_image[path] for path in images]
        geometries = [
            ImageGeometry.read(image) if annotation.size and annotation.boxes else None
            for annotation, image in zip(per_image, images, strict=True)
        ]
        ignores_exif = _tool_ignored_exif(per_image, geometries)
        self._empty_box_locations: list[str] = []
        first_locations: dict[str, str] = {}
        positions: dict[str, int] = {}  # Of each class name in `first_locations`.
        tables = []  # For each image, a row for each box with its class, crowd flag and corners.
        keypoints: list[Array] = []
        area_shares: list[float] = []
        for annotation, image, geometry in zip(per_image, images, geometries, strict=True):
            boxes = list(annotation.boxes)
            corners = _normalize_boxes(boxes, annotation.size, image, geometry, ignores_exif)
            to_fractions = partial(_convert_pixels, annotation.size, geometry, ignores_exif)
            has_area = box_areas(corners) > 0
            rows = []
            for box, box_corners, is_kept in zip(boxes, corners, has_area.tolist(), strict=True):
                if not is_kept:
                    self._empty_box_locations.append(box.location)
                    continue
                first_locations.setdefault(box.class_name, box.location)
                rows.append((positions.setdefault(box.class_name, len(positions)), box.is_crowd))
                if box.outline is not None:
                    self.outlines[len(area_shares)] = to_fractions(box.outline)
                if self.keypoint_names:
                    points = np.zeros((len(self.keypoint_names), 3))
                    if box.keypoints is not None:
                        points = np.c_[to_fractions(box.keypoints[:, :2]), box.keypoints[:, 2]]
                    keypoints.append(points)
                    self._check_keypoints(points, box_corners, box.location)
                area_shares.append(box.area_share)
            tables.append(np.hstack([np.reshape(rows, (-1, 2)), corners[has_area]]))

        self.keypoints = np.reshape(keypoints, (len(area_shares), len(self.keypoint_names), 3))
        self.area_shares = np.array(area_shares)
        table = np.concatenate(tables)
        self.boxes = table[:, CORNERS]
        self.is_crowd = table[:, CROWD] == 1
        self.labels = _BoxLabelColumn(table[:, CLASS].astype(np.intp), first_locations, origin)
        self.starts = np.cumsum([0, *map(len, tables)])
        self.resident_bytes = _BYTES_PER_BOX * len(table) + 2 * self.keypoints.nbytes

    def _check_keypoints(self, keypoints: Array, corners: Array, location: str) -> None:
        """Note keypoints that are all far from their box, as those in the wrong unit are."""
        start, stop = corners.reshape(2, 2)
        distances = abs(keypoints[keypoints[:, 2] > 0, :2] - (start + stop) / 2).max(axis=1)
        if len(distances) and distances.min() > (stop - start).max() and not self.keypoint_error:
            self.keypoint_error = (
                f"{location} has no keypoint near its box. YOLO's are from 0 to 1, with the values "
                "that `kpt_shape` says, and those of other formats are in pixels"
            )

    @property
    def max_boxes_per_image(self) -> int:
        """The largest number of boxes in one image."""
        return int(np.diff(self.starts).max())

    def inspect(self, notifier: Notifier) -> None:
        if empty := self._empty_box_locations:
            notifier.info(
                f"Boxes without an area are left out: {len(empty):,}, first in {empty[0]}."
            )

    def digest(self) -> str:
        arrays = self.boxes, self.is_crowd, self.starts, self.labels.read_all(), self.keypoints
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _tool_ignored_exif(
    annotations: Sequence[ImageBoxes], geometries: Sequence[ImageGeometry | None]
) -> bool:
    """Return whether the labelling tool showed images as stored, without their EXIF rotation.

    That shows only in images whose size is declared, and whose rotation changes the aspect ratio.
    """
    evidence = []
    for annotation, geometry in zip(annotations, geometries, strict=True):
        if not (geometry and annotation.size and min(annotation.size) > 0):
            continue
        if not have_same_aspect(geometry.stored_size, geometry.upright_size):
            evidence.append(geometry.matches_only_stored(annotation.size))
    return bool(evidence) and all(evidence)


def _normalize_boxes(
    boxes: Sequence[Box],
    size: tuple[float, float] | None,
    image: Path,
    geometry: ImageGeometry | None,
    ignores_exif: bool,
) -> Array:
    """Check one image's boxes, and return them as fractions of the upright image."""
    points = np.array([box.corners for box in boxes], np.float64).reshape(-1, 2, 2)
    is_inverted = (points[:, 0] > points[:, 1]).any(axis=1)
    if is_inverted.any():
        location = boxes[int(is_inverted.argmax())].location
        raise DataError(f"{location} has a box whose width or height is negative")
    if size and geometry:
        if 0 < points.max() <= 1 and box_areas(points.reshape(-1, 4)).min() > 0:
            raise DataError(f"{boxes[0].location} has positions from 0 to 1, but needs pixels")
        points = _convert_pixels(size, geometry, ignores_exif, points)
    corners = np.sort(points, axis=1).reshape(-1, 4)  # A rotation may have swapped them.
    clipped = corners.clip(0, 1)
    is_inside = box_areas(clipped) >= MIN_FRACTION_INSIDE * box_areas(corners)
    if not is_inside.all():
        location = boxes[int(is_inside.argmin())].location
        raise DataError(f"{location} has a box that lies outside {image}")
    if len(boxes) > MAX_BOXES_PER_IMAGE:
        raise DataError(f"{image} has {len(boxes):,} boxes; the limit is {MAX_BOXES_PER_IMAGE:,}")
    return clipped


def _convert_pixels(
    declared_size: tuple[float, float] | None,
    geometry: ImageGeometry | None,
    ignores_exif: bool,
    points: Array,
) -> Array:
    """Convert points (y, x) from the annotation's pixels to fractions of the upright image."""
    if not (declared_size and geometry):  # They are fractions already.
        return points
    has_size = min(declared_size) > 0
    needs_rotation = geometry.transpose is not None and (
        ignores_exif or (has_size and geometry.matches_only_stored(declared_size))
    )
    size: tuple[float, float] = geometry.stored_size if needs_rotation else geometry.upright_size
    # Some tools write the height as the width, and the other way round.
    if has_size and declared_size != size[::-1]:
        size = declared_size  # The image may have been resized since it was labelled.
    width, height = size
    fractions = points / (height, width)
    return geometry.make_points_upright(fractions) if needs_rotation else fractions


class BoxFeed(Feed):
    """A feed of each image's boxes, padded to one length, cropped and flipped with the image.

    `fill` writes a batch as [images, boxes + 1, 6], with -1 in all six values of a padding box.
    The last row is padding too, but its corners say where the image lies within the input.
    """

    dtype = np.dtype(np.float32)
    is_augmented = True

    def __init__(self, column: BoxColumn, class_indices: Array, framing: Framing) -> None:
        self._framing = framing
        self.column = column
        self._starts = column.starts
        self._targets = np.c_[class_indices, column.is_crowd, column.boxes]
        self.shape = (column.max_boxes_per_image + 1, self._targets.shape[1])

    def fill(self, batch: BatchIndex, out: Array) -> None:
        out.fill(-1)
        for row, sample in zip(batch.rows.tolist(), out, strict=True):
            objects = self._targets[self._starts[row] : self._starts[row + 1]]
            targets = np.full((len(objects) + 1, objects.shape[1]), -1.0)
            targets[:-1] = objects
            targets[-1, CORNERS] = 0, 0, 1, 1
            self._transform(targets, row, self._framing.draw_params(batch, row))
            visible = targets[:-1][box_areas(targets[:-1, CORNERS]) > 0]
            sample[: len(visible)] = visible
            sample[-1, CORNERS.start :] = targets[-1, CORNERS.start :]

    def _transform(self, targets: Array, row: int, params: AugmentParams) -> None:
        """Crop and flip one image's targets in place."""
        boxes = targets[:, CORNERS]
        if window := params.crop_window:
            start, stop = np.tile(window[:2], 2), np.tile(window[2:], 2)
            unclipped = (boxes - start) / (stop - start)
            boxes[...] = unclipped.clip(0, 1)
            targets[box_areas(boxes) < MIN_FRACTION_VISIBLE * box_areas(unclipped), CROWD] = 1
        if params.flip:
            boxes[:, [1, 3]] = 1 - boxes[:, [3, 1]]
