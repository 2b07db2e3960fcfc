"""COCO: a JSON file for each split, with boxes as left, top, width and height in pixels.

Such a file can be large, so it is parsed as a stream, and its boxes are kept in arrays.
"""

import json
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import DataError
from ....kernels.arrays import Array
from ....settings import MAX_KEYPOINTS
from ...base import DataPath, Splits, leave_out
from ...folders import filter_by_suffix, list_files
from ...splits import FilesBySplit, find_split
from ...tabular.json_stream import iterate_json_list
from ...text_files import read_beginning, read_text
from ...unsupported import require_no_unsupported_annotations
from ..boxes import Box, BoxAnnotations, ImageBoxes, box_areas
from ..folder import ImageFolder, ImageMatcher
from ..shapes import make_polygon
from .boxes import BoxFormat, make_box_splits

_COCO_KEYS = ('"annotations"', '"images"', '"categories"')
# Its image's position, its class's position, `iscrowd`, `area` and four corners. Keypoints follow.
_VALUES_PER_BOX = 8


class CocoFormat(BoxFormat):
    """A folder with images and COCO JSON files at any depth, or one such JSON file."""

    def matches(self, data: DataPath) -> bool:
        return super().matches(data) if data.is_folder else data.suffix == ".json"

    def count_annotated_images(self, data: DataPath) -> int | None:
        return super().count_annotated_images(data) if data.is_folder else None

    def read(self, data: DataPath) -> Splits:
        if data.is_folder:
            return super().read(data)
        require_no_unsupported_annotations([data.path])
        root = _find_dataset_root(data.path)
        folder = ImageFolder(root, list_files(root))
        annotations = _read_files(folder, {None: [data.path]})
        listed = list(annotations.by_image)
        excluded = [path for path in listed if data.is_excluded(path, root)]
        images = [path for path in listed if not data.is_excluded(path, root)]
        unlisted = [path for path in folder.images if path not in annotations.by_image]
        left_out = [
            *leave_out(excluded, "excluded by --exclude"),
            *leave_out(unlisted, f"not in {data.path.name}"),
        ]
        annotations = annotations._replace(splits={"train": images}, left_out=left_out)
        if data.hints.expected == "masks":
            annotations = self.add_outlines(annotations)
        return make_box_splits(ImageFolder(root, images), annotations, data.hints.expected)

    def add_outlines(self, annotations: BoxAnnotations) -> BoxAnnotations:
        segmentations = {
            path: [entry.get("segmentation") for entry in iterate_json_list(path, "annotations")]
            for path in annotations.files
        }
        by_image = {}
        for image, (boxes, size) in annotations.by_image.items():
            assert isinstance(boxes, _StoredBoxes)
            by_image[image] = ImageBoxes(boxes.list_polygons(segmentations), size)
        return annotations._replace(by_image=by_image)

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        all_json = filter_by_suffix(folder.files, [".json"])
        splits = {path: find_split(*folder.get_folder_names(path), path.stem) for path in all_json}
        # The COCO dataset itself also has files of captions, keypoints and unlabelled test images.
        covered = {splits[path] for path in all_json if path.name.startswith("instances")}
        files: FilesBySplit = {}
        for path, split in splits.items():
            is_wanted = not covered or (split in ("train", "val") and split not in covered)
            if (is_wanted or path.name.startswith("instances")) and _is_coco(path):
                files.setdefault(split, []).append(path)
        if not files:
            return None
        annotations = _read_files(folder, files)
        others = sorted(set(all_json).difference(annotations.files))
        return annotations._replace(left_out=leave_out(others, "not COCO's boxes"))


def _find_dataset_root(json_file: Path) -> Path:
    """Return the folder with a JSON file's images: its own, or the one above `annotations/`."""
    parent = json_file.resolve().parent
    return parent.parent if parent.name.casefold() == "annotations" else json_file.parent


def _is_coco(path: Path) -> bool:
    """Return whether a file has COCO's categories or boxes. Refuse one that looks so but is cut."""
    try:
        if next(iterate_json_list(path, "categories"), None) is not None:
            return True
        annotation = next(iterate_json_list(path, "annotations"), None)
        return isinstance(annotation, dict) and {"bbox", "image_id"} <= annotation.keys()
    except DataError:
        beginning = read_beginning(path)
        if find_split(path.stem) or any(key in beginning for key in _COCO_KEYS):
            raise
        return False


def _read_files(folder: ImageFolder, files: FilesBySplit) -> BoxAnnotations:
    """Read and merge the JSON files of all splits."""
    matcher = ImageMatcher(folder, folder.input_images)
    by_image: dict[Path, ImageBoxes] = {}
    splits: FilesBySplit = {}
    has_boxes: dict[str, bool] = {}  # By class name, in the order of the categories' ids.
    all_files = [path for paths in files.values() for path in paths]
    keypoint_names = _read_keypoint_names(all_files)
    for split, paths in files.items():
        images = splits.setdefault(split, [])
        for path in paths:
            name = split or find_split(*folder.get_folder_names(path), path.stem)
            file_images, file_classes = _read_file(path, matcher, name, len(keypoint_names))
            if duplicates := file_images.keys() & set(images):
                raise DataError(
                    f"{path} is the second annotation of {min(duplicates)}. Give one file as "
                    "--data, or leave one out with --exclude"
                )
            images += file_images
            if split != "test" or any(image.boxes for image in file_images.values()):
                by_image |= file_images
            for class_name, is_used in file_classes.items():
                has_boxes[class_name] = is_used or has_boxes.get(class_name, False)
    # Tools add categories without boxes, such as "background". Those are not classes.
    classes = [name for name, is_used in has_boxes.items() if is_used]
    declared = None if list(splits) == [None] else splits
    return BoxAnnotations(
        "COCO", by_image, all_files, classes, declared, keypoint_names=keypoint_names
    )


def _read_keypoint_names(files: Sequence[Path]) -> Sequence[str]:
    """Return the keypoints of the categories, or nothing unless those that have any agree."""
    lists = {
        tuple(str(name).strip() for name in category["keypoints"])
        for path in files
        for category in iterate_json_list(path, "categories")
        if isinstance(category, dict) and isinstance(category.get("keypoints"), list)
    } - {()}
    names = lists.pop() if len(lists) == 1 else ()
    if len(names) > MAX_KEYPOINTS:
        raise DataError(f"{files[0]} has {len(names):,} keypoints; the limit is {MAX_KEYPOINTS:,}")
    return names


def _read_file(
    path: Path, matcher: ImageMatcher, split: str | None, num_keypoints: int
) -> tuple[dict[Path, ImageBoxes], dict[str, bool]]:
    """Return one file's boxes by image, and for each class in order whether it has any box."""
    try:
        names = {
            str(entry["id"]): str(entry["name"]).strip()
            for entry in iterate_json_list(path, "categories")
        }
        sizes: dict[Path, tuple[float, float]] = {}
        positions: dict[Path, int] = {}
        position_by_id: dict[str, int] = {}
        for number, entry in enumerate(iterate_json_list(path, "images")):
            image = matcher.find_by_name(entry["file_name"], f"{path}, images[{number}]", split)
            if str(entry["id"]) in position_by_id:
                raise DataError(f"{path} has two images with one id")
            sizes[image] = float(entry.get("width") or 0), float(entry.get("height") or 0)
            position_by_id[str(entry["id"])] = positions.setdefault(image, len(positions))
        if not (names and sizes):
            raise KeyError("images" if names else "categories")
        # Ids may be numbers or strings. Sorting by length first puts numbers in numeric order.
        category_ids = sorted(names, key=lambda category_id: (len(category_id), category_id))
        classes = {category_id: i for i, category_id in enumerate(category_ids)}
        table = _read_boxes(path, position_by_id, classes, num_keypoints)
    except KeyError as error:
        raise DataError(f"{path} is not COCO's JSON: it lacks {error}") from None
    except (TypeError, ValueError, AttributeError):
        raise DataError(f"{path} is not COCO's JSON: its entries have another form") from None

    if not len(table) and split != "test" and '"annotations"' not in read_text(path):
        raise DataError(f"{path} is not COCO's JSON: it lacks 'annotations'")
    class_names = [names[category_id] for category_id in category_ids]
    order = np.argsort(table[:, 0], kind="stable")
    rows_by_image = np.split(order, np.searchsorted(table[order, 0], np.arange(1, len(sizes))))
    by_image = {
        image: ImageBoxes(_StoredBoxes(path, table, rows, class_names), size)
        for (image, size), rows in zip(sizes.items(), rows_by_image, strict=True)
    }
    used_names = {class_names[int(position)] for position in np.unique(table[:, 1])}
    return by_image, {name: name in used_names for name in class_names}


def _read_boxes(
    path: Path, images: Mapping[str, int], classes: Mapping[str, int], num_keypoints: int
) -> Array:
    """Return a row for each annotation. The mappings give the position of each id."""
    values = array("d")
    for number, entry in enumerate(iterate_json_list(path, "annotations")):
        location = f"{path}, annotations[{number}]"
        for key, positions in ("image_id", images), ("category_id", classes):
            if str(entry.get(key)) not in positions:
                raise DataError(f"{location} has the {key} {entry.get(key)}, which the file lacks")
            values.append(positions[str(entry[key])])
        values.append(entry.get("iscrowd") == 1)
        values.append(float(entry.get("area") or 0) if num_keypoints else 0)
        values.extend(_parse_bbox(entry.get("bbox"), location))
        if num_keypoints:
            keypoints = list(map(float, entry.get("keypoints") or [0] * 3 * num_keypoints))
            if len(keypoints) != 3 * num_keypoints or not math.isfinite(sum(keypoints)):
                raise DataError(
                    f"{location} needs x, y and a visibility for {num_keypoints} keypoints"
                )
            values.extend(keypoints)
    return np.frombuffer(values).reshape(-1, _VALUES_PER_BOX + 3 * num_keypoints)


def _parse_bbox(bbox: Any, location: str) -> list[float]:
    """Convert left, top, width and height to top, left, bottom and right."""
    try:
        left, top, width, height = map(float, bbox)
        if math.isfinite(left + top + width + height):
            return [top, left, top + height, left + width]
    except (TypeError, ValueError):
        pass
    text = json.dumps(bbox, default=float)
    raise DataError(f"{location} has the bbox {text:.60}, but needs left, top, width and height")


class _StoredBoxes:
    """One image's rows in the table that `_read_boxes` returns. They become `Box`es when read."""

    def __init__(self, path: Path, table: Array, rows: Array, class_names: Sequence[str]) -> None:
        self._path = path
        self._table = table
        self._rows = rows
        self._class_names = class_names

    def __len__(self) -> int:
        return len(self._rows)

    def list_polygons(self, segmentations: Mapping[Path, Sequence[Any]]) -> list[Box]:
        """Return a box for each polygon. A crowd, or an object without polygons, keeps its box."""
        polygons = []
        for row, box in zip(self._rows.tolist(), self, strict=True):
            segmentation = segmentations[self._path][row]
            if box.is_crowd or not segmentation:
                polygons.append(box)
                continue
            try:
                parts = [np.asarray_chkfinite(part, float).reshape(-1, 2) for part in segmentation]
                polygons += [make_polygon(box.class_name, part, box.location) for part in parts]
            except (TypeError, ValueError):
                raise DataError(
                    f"{box.location} has a segmentation that is no list of polygons. Export the "
                    "masks as PNG files"
                ) from None
        return polygons

    def __iter__(self) -> Iterator[Box]:
        for row in self._rows.tolist():
            numbers, keypoints = np.split(self._table[row], [_VALUES_PER_BOX])
            _, class_position, is_crowd, area, *corners = numbers.tolist()
            box_area = float(box_areas(np.array(corners)))
            yield Box(
                self._class_names[int(class_position)],
                corners,
                f"{self._path}, annotations[{row}]",
                bool(is_crowd),
                keypoints.reshape(-1, 3)[:, [1, 0, 2]],
                area_share=area / box_area if area > 0 and box_area > 0 else 1,
            )
