"""YOLO: a text file for each image, and a line for each box with its class, centre and size.

Coordinates are fractions of the image. A YAML file may name the classes and declare the splits.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....errors import DataError, import_extra
from ...base import DataFormat, DataPath, Splits
from ...folders import filter_by_suffix, normalize_name
from ...labels import read_labels
from ...splits import STANDARD_SPLITS, FilesBySplit
from ...tabular.numbers import is_number, parse_number
from ...text_files import read_lines, read_text
from ..boxes import Box, BoxAnnotations, ImageBoxes
from ..folder import ANNOTATION_FOLDER, ImageFolder, ImageMatcher
from .boxes import PerImageBoxFormat

_YAML_SUFFIXES = (".yaml", ".yml")
_USUAL_CONFIG_FILES = ("data.yaml", "dataset.yaml")
_CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
MAX_CLASSES = 100_000  # For a dataset that does not name its classes.


class YoloConfigFormat(DataFormat):
    """A YAML file such as `data.yaml`, which stands for the detection dataset in its folder."""

    def matches(self, data: DataPath) -> bool:
        return not data.is_folder and data.suffix in _YAML_SUFFIXES

    def read(self, data: DataPath) -> Splits:
        return data.read_folder(data.path.parent, "boxes", config_file=data.path)


class YoloFormat(PerImageBoxFormat):
    """A folder with images and YOLO label files, at any depth."""

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        matcher = ImageMatcher(folder, folder.input_images)
        images = {
            path: matcher.find_for_file(path)
            for path in filter_by_suffix(folder.files, [".txt"])
            if path.name not in _CLASS_LIST_FILES
        }
        lines_by_file = {path: read_lines(path) for path, image in images.items() if image}
        all_lines = (line for lines in lines_by_file.values() for line in lines.values())
        if not any(is_number(line.split()[-1]) for line in all_lines):
            return None  # The text files are something else, such as captions.
        _require_no_orphans(folder, images)
        config = _read_config(folder)
        names = config.get("names") or _read_class_list(folder)
        has_keypoints = "kpt_shape" in config
        by_image: dict[Path, ImageBoxes] = {}
        for path, image in images.items():
            if not image:
                continue
            if image in by_image:
                raise DataError(f"{path} is the second annotation of {image}")
            boxes = [
                _parse_box(line, f"{path}, line {number}", names, has_keypoints)
                for number, line in lines_by_file[path].items()
            ]
            by_image[image] = ImageBoxes(boxes)
        splits = _find_declared_splits(folder, config, matcher)
        return BoxAnnotations("YOLO", by_image, list(lines_by_file), names, splits)


def _require_no_orphans(folder: ImageFolder, images: Mapping[Path, Path | None]) -> None:
    """Refuse a text file without an image, if it is among the label files of a labels folder."""
    label_folders = {path.parent for path, image in images.items() if image}
    for path in sorted(path for path, image in images.items() if not image):
        if path.parent in label_folders and folder.is_in_folder(path, ANNOTATION_FOLDER):
            raise DataError(f"{path} has no image of that name in {folder.root}")


def _read_class_list(folder: ImageFolder) -> list[str]:
    files = folder.find_metadata_files(_CLASS_LIST_FILES)
    return read_labels(files[0]) if files else []


def _read_config(folder: ImageFolder) -> dict[str, Any]:
    """Return the contents of the first YAML file that has `names`, with those as a list, or {}."""
    for path in _list_config_files(folder):
        yaml = import_extra("yaml", "images", "Reading YOLO's YAML file")
        try:
            config = yaml.load(read_text(path), yaml.BaseLoader)  # A class `no` stays a string.
        except yaml.YAMLError as error:
            raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(config, dict) and (names := config.get("names")):
            if isinstance(names, dict):
                names = [names.get(str(index)) for index in range(len(names))]
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise DataError(f"{path}: `names` must have a name for each class from 0")
            return config | {"names": names}
    return {}


def _list_config_files(folder: ImageFolder) -> list[Path]:
    """Return the YAML files to try: those inside the root first, and among them the usual names."""
    if folder.config_file:
        return [folder.config_file]
    other_names = {path.name.casefold() for path in filter_by_suffix(folder.files, _YAML_SUFFIXES)}
    files = folder.find_metadata_files(_USUAL_CONFIG_FILES)
    files += folder.find_metadata_files(other_names)
    return sorted(files, key=lambda path: folder.root not in path.parents)


def _find_declared_splits(
    folder: ImageFolder, config: Mapping[str, Any], matcher: ImageMatcher
) -> FilesBySplit | None:
    """Return the YAML file's splits, or None without separate training and validation sets."""
    splits: FilesBySplit = {}
    for split in STANDARD_SPLITS:
        entries = config.get(split, [])
        splits[split] = []
        for entry in entries if isinstance(entries, list) else [entries]:
            splits[split] += _find_images(folder, str(entry), matcher)
    training, validation = splits["train"], splits["val"]
    return splits if training and validation and set(training).isdisjoint(validation) else None


def _find_images(folder: ImageFolder, declared_path: str, matcher: ImageMatcher) -> list[Path]:
    """Return the images in the folder, or in the list file, that a path in the YAML file names.

    Such a path often begins on another machine, so the longest ending of it that exists is used.
    """
    names = [normalize_name(name) for name in re.split(r"[/\\]", declared_path) if name.strip(".")]
    if not names:
        return []
    for path in folder.files:
        if normalize_name(path.name) == names[-1]:
            return matcher.read_image_list(path)
    for start in range(len(names)):
        ending = names[start:]
        images = [
            path
            for path in folder.input_images
            if folder.get_folder_names(path)[: len(ending)] == ending
        ]
        if images:
            return images
    return []


def _parse_box(line: str, location: str, names: Sequence[str], has_keypoints: bool) -> Box:
    """Parse a class and a box, which a score or keypoints may follow, or a class and a polygon."""
    cells = line.split()
    if len(cells) == 1:
        cells = line.replace(";", ",").split(",")
    cells = [cell.rstrip(",") for cell in cells]
    if has_keypoints:
        cells = cells[:5]
    is_polygon = len(cells) > 6 and len(cells) % 2 == 1
    if not (len(cells) in (5, 6) or is_polygon) or not all(map(is_number, cells)):
        raise DataError(f"{location} has '{line:.60}', but needs a class, x, y, width and height")
    index, *numbers = map(parse_number, cells)
    if not (index.is_integer() and 0 <= index < (len(names) or MAX_CLASSES)):
        valid = f"0 to {len(names) - 1}, as the dataset names them" if names else "whole numbers"
        raise DataError(f"{location} has the class {cells[0]}, but the classes are {valid}")
    # A box may stick out of the image a little, and is clipped later. This only catches pixels.
    if not all(-0.5 <= number <= 1.5 for number in numbers):
        raise DataError(
            f"{location} has '{line:.60}', but positions must be from 0 to 1, not pixels"
        )
    if is_polygon:
        xs, ys = numbers[::2], numbers[1::2]
    else:
        x, y, width, height = numbers[:4]
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    name = names[int(index)] if names else str(int(index))
    return Box(name, [min(ys), min(xs), max(ys), max(xs)], location)
