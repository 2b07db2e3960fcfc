"""COCO: a JSON file for each split, with boxes as left, top, width and height in pixels."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....errors import DataError
from ...base import DataFormat, DataPath, Splits
from ...columns import Column
from ...folders import filter_by_suffix
from ...splits import FilesBySplit, find_split, get_validation_files
from ...tabular.records import parse_json
from ...text_files import read_text
from ..boxes import Box, BoxAnnotations, ImageBoxes
from ..column import ImageColumn
from ..folder import ImageFolder, ImageMatcher
from .base import get_image_folder, make_splits
from .boxes import may_have_boxes, pair_with_boxes

_REQUIRED_KEYS = ('"annotations"', '"images"', '"categories"')


class CocoFormat(DataFormat):
    """A folder with images and COCO JSON files at any depth, or one such JSON file."""

    def matches(self, data: DataPath) -> bool:
        if not data.is_folder:
            return data.suffix == ".json"
        return may_have_boxes(data) and bool(data.cached(_find_coco_files))

    def read(self, data: DataPath) -> Splits:
        if not data.is_folder:
            pairs = _read_splits(ImageFolder(_find_dataset_root(data.path)), [data.path], [])
            return Splits(pairs[0])
        folder = get_image_folder(data)
        files = data.cached(_find_coco_files)
        if training_files := files.get("train") or files.get(None):
            pairs = _read_splits(folder, training_files, get_validation_files(files))
        else:
            pairs = _read_splits(folder, [path for paths in files.values() for path in paths], [])
        return make_splits(folder, pairs)


def _find_dataset_root(json_file: Path) -> Path:
    """Return the folder with a JSON file's images: its own, or the one above `annotations/`."""
    parent = json_file.resolve().parent
    return parent.parent if parent.name.casefold() == "annotations" else json_file.parent


def _find_coco_files(data: DataPath) -> FilesBySplit:
    """Return a folder's COCO files by split."""
    folder = get_image_folder(data)
    candidates = filter_by_suffix(folder.files, [".json"])
    # The COCO dataset itself also has files of captions and keypoints.
    instance_files = [path for path in candidates if path.name.startswith("instances")]
    files: FilesBySplit = {}
    for path in instance_files or candidates:
        text = read_text(path)
        if all(key in text for key in _REQUIRED_KEYS):
            files.setdefault(_get_split(folder, path), []).append(path)
    return files


def _get_split(folder: ImageFolder, json_file: Path) -> str | None:
    return find_split(*folder.get_folder_names(json_file), json_file.stem)


def _read_splits(
    folder: ImageFolder, training_files: Sequence[Path], validation_files: Sequence[Path]
) -> list[Sequence[Column]]:
    """Return the images and boxes for training and, if it has any boxes, for validation."""
    splits = [_read_files(folder, training_files)]
    if validation_files:
        validation = _read_files(folder, validation_files)
        if _list_used_classes(validation):
            splits.append(validation)
    # Tools add categories without boxes, such as "background". Those are not classes.
    used_classes = set[str]().union(*map(_list_used_classes, splits))
    pairs = []
    for annotations in splits:
        classes = [name for name in annotations.classes if name in used_classes]
        images = ImageColumn(folder.root, list(annotations.by_image))
        pairs.append(pair_with_boxes(images, annotations._replace(classes=classes)))
    return pairs


def _list_used_classes(annotations: BoxAnnotations) -> set[str]:
    return {box.class_name for image in annotations.by_image.values() for box in image.boxes}


def _read_files(folder: ImageFolder, files: Sequence[Path]) -> BoxAnnotations:
    """Read and merge the JSON files of one split."""
    matcher = ImageMatcher(folder, folder.input_images)
    by_image: dict[Path, ImageBoxes] = {}
    classes: list[str] = []
    for path in files:
        file_images, file_classes = _read_file(path, matcher, _get_split(folder, path))
        if duplicates := file_images.keys() & by_image.keys():
            raise DataError(
                f"{path} is the second annotation of {min(duplicates)}; give one as --data"
            )
        by_image |= file_images
        classes += file_classes
    return BoxAnnotations("COCO", by_image, files, list(dict.fromkeys(classes)))


def _read_file(
    path: Path, matcher: ImageMatcher, split: str | None
) -> tuple[dict[Path, ImageBoxes], list[str]]:
    """Return one file's boxes by image, and its category names in the order of their ids."""
    content = parse_json(read_text(path), path)
    try:
        names = {str(entry["id"]): str(entry["name"]).strip() for entry in content["categories"]}
        boxes_by_id = _parse_boxes(path, content, names)
        by_image: dict[Path, ImageBoxes] = {}
        for position, entry in enumerate(content["images"]):
            image = matcher.find_by_name(entry["file_name"], f"{path}, images[{position}]", split)
            size = float(entry.get("width") or 0), float(entry.get("height") or 0)
            earlier_boxes = by_image.get(image, ImageBoxes()).boxes
            by_image[image] = ImageBoxes([*earlier_boxes, *boxes_by_id[str(entry["id"])]], size)
    except KeyError as error:
        raise DataError(f"{path} is not COCO's JSON: it lacks {error}") from None
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise DataError(f"{path} is not COCO's JSON: its entries have another form") from None
    # Ids may be numbers or strings. Sorting by length first puts numbers in numeric order.
    category_ids = sorted(names, key=lambda category_id: (len(category_id), category_id))
    return by_image, [names[category_id] for category_id in category_ids]


def _parse_boxes(
    path: Path, content: Mapping[str, Any], category_names: Mapping[str, str]
) -> dict[str, list[Box]]:
    """Return a file's boxes by image id."""
    boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in content["images"]}
    if len(boxes) < len(content["images"]):
        raise DataError(f"{path} has two images with one id")
    for position, entry in enumerate(content["annotations"]):
        location = f"{path}, annotations[{position}]"
        for key, valid_ids in ("image_id", boxes), ("category_id", category_names):
            if str(entry.get(key)) not in valid_ids:
                raise DataError(f"{location} has the {key} {entry.get(key)}, which the file lacks")
        name = category_names[str(entry["category_id"])]
        corners = _parse_bbox(entry.get("bbox"), location)
        box = Box(name, corners, location, is_crowd=entry.get("iscrowd") == 1)
        boxes[str(entry["image_id"])].append(box)
    return boxes


def _parse_bbox(bbox: Any, location: str) -> list[float]:
    """Convert left, top, width and height to top, left, bottom and right."""
    try:
        left, top, width, height = map(float, bbox)
        if math.isfinite(left + top + width + height):
            return [top, left, top + height, left + width]
    except (TypeError, ValueError):
        pass
    raise DataError(f"{location} has the bbox {bbox!s:.60}, but needs left, top, width and height")
