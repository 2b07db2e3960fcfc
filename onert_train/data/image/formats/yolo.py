"""YOLO: a text file for each image, and a line for each box with its class, centre and size.

Coordinates are fractions of the image. A YAML file may name the classes and declare the splits.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ....errors import DataError
from ...base import DataFormat, DataPath, Splits, leave_out
from ...folders import filter_by_suffix, list_files, sort_paths
from ...labels import read_labels
from ...splits import FilesBySplit
from ...tabular.numbers import is_number, parse_number
from ...text_files import read_lines
from ..boxes import VISIBLE, Box, BoxAnnotations, ImageBoxes
from ..folder import ANNOTATION_FOLDER, ImageFolder, ImageMatcher
from .boxes import BoxFormat, make_box_splits
from .yolo_config import (
    MAX_CLASSES,
    YAML_SUFFIXES,
    KeypointLayout,
    YoloConfig,
    describe_moved_paths,
    find_dataset_root,
    list_declared_files,
    read_yolo_config,
    resolve_entry,
)

_USUAL_CONFIG_FILES = ("data.yaml", "dataset.yaml")
_CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_BOX_CELLS = 5  # A class, x, y, width and height.


class YoloConfigFormat(DataFormat):
    """A YAML file such as `data.yaml`, which says where a dataset's images are."""

    def matches(self, data: DataPath) -> bool:
        return not data.is_folder and data.suffix in YAML_SUFFIXES

    def read(self, data: DataPath) -> Splits:
        config = read_yolo_config(data.path)
        if config is None:
            raise DataError(f"{data.path} has neither `names` nor `train`, as a YOLO dataset's has")
        root = find_dataset_root(config)
        files = list_declared_files(config, root) if config.entries["train"] else list_files(root)
        excluded = [path for path in files if data.is_excluded(path, root)]
        files = sort_paths(set(files).difference(excluded))
        if any(".." in path.parts or not path.is_relative_to(root) for path in files):
            root = root.resolve()
            files = [path.parent.resolve() / path.name for path in files]
        common_root = Path(os.path.commonpath([root, *(path.parent for path in files)]))
        folder = ImageFolder(common_root, files)
        annotations = _read_labels(folder, config, root)
        if annotations is None:
            raise DataError(f"the images that {data.path} names in {root} have no YOLO label files")
        splits = make_box_splits(folder, annotations, data.hints.expected)
        left_out = [*splits.left_out, *leave_out(excluded, "excluded by --exclude")]
        return splits._replace(left_out=left_out)


class YoloFormat(BoxFormat):
    """A folder with images and YOLO label files, at any depth."""

    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        if not filter_by_suffix(folder.files, [".txt"]):
            return None
        config = next(filter(None, map(read_yolo_config, _list_config_files(folder))), None)
        if config is None:
            return _read_labels(folder, None, folder.root)
        if config.file not in folder.files:  # The folder is one split of a larger dataset.
            return _read_labels(folder, config._replace(entries={}), folder.root)
        root = find_dataset_root(config)
        inner, outer = sorted([root.resolve(), folder.root.resolve()], reverse=True)
        if config.entries["train"] and not inner.is_relative_to(outer):
            raise DataError(
                f"{config.file} has `path: {config.root}`, which is outside {folder.root}. Give "
                "the YAML file as --data to read that folder, or remove `path` to read this one"
            )
        return _read_labels(folder, config, root)


def _read_labels(
    folder: ImageFolder, config: YoloConfig | None, root: Path
) -> BoxAnnotations | None:
    """Read the label files, if there are any. `root` is what the YAML file's paths start from."""
    matcher = ImageMatcher(folder, folder.input_images)
    images = {
        path: matcher.find_for_file(path)
        for path in filter_by_suffix(folder.files, [".txt"])
        if path.name not in _CLASS_LIST_FILES
    }
    cells_by_file = {
        path: {number: _split_cells(line) for number, line in read_lines(path).items()}
        for path, image in images.items()
        if image
    }
    all_rows = {
        f"{path}, line {number}": cells
        for path, rows in cells_by_file.items()
        for number, cells in rows.items()
        if len(cells) > _BOX_CELLS or number == min(rows)
    }
    is_all_empty = bool(cells_by_file) and not all_rows  # No image has an object.
    if not (is_all_empty or any(is_number(cells[-1]) for cells in all_rows.values())):
        return None  # The text files are something else, such as captions.
    _require_no_orphans(folder, images)
    if config is None:
        _require_no_keypoints(all_rows)

    class_lists = [] if config and config.names else folder.find_metadata_files(_CLASS_LIST_FILES)
    names = read_labels(class_lists[0]) if class_lists else list(config.names if config else ())
    if not names and config and config.class_count:
        names = [str(index) for index in range(config.class_count)]
    layout = config.keypoints if config else None
    keypoint_errors = [layout.error] if layout and layout.error else []
    by_image: dict[Path, ImageBoxes] = {}
    for path, image in images.items():
        if not image:
            continue
        if image in by_image:
            raise DataError(f"{path} is the second annotation of {image}")
        boxes = [
            _parse_object(cells, f"{path}, line {n}", names, layout, keypoint_errors)
            for n, cells in cells_by_file.pop(path).items()
        ]
        by_image[image] = ImageBoxes(boxes)
    label_files = [path for path, image in images.items() if image]
    other_files = [*class_lists[:1], *([config.file] if config else [])]
    splits = _find_declared_splits(folder, config, root, matcher) if config else None
    moved = describe_moved_paths(config, root) if config and splits else []
    annotations = BoxAnnotations("YOLO", by_image, label_files, names, splits, moved, other_files)
    if layout:
        return annotations._replace(
            keypoint_names=layout.names,
            flip_indices=layout.flip_indices,
            keypoint_error=next(iter(keypoint_errors), ""),
        )
    return annotations


def _split_cells(line: str) -> list[str]:
    cells = line.split()
    if len(cells) == 1:
        cells = line.replace(";", ",").split(",")
    return [cell.rstrip(",") for cell in cells]


def _require_no_keypoints(rows: Mapping[str, Sequence[str]]) -> None:
    """Refuse lines that may be polygons as well as boxes with keypoints. Keys are locations.

    Polygons differ in their number of points, while every object has the same number of keypoints.
    """
    long_rows = {location: cells for location, cells in rows.items() if len(cells) > _BOX_CELLS + 1}
    if len(long_rows) < len(rows) or len({len(cells) for cells in long_rows.values()}) != 1:
        return
    location, cells = next(iter(long_rows.items()))
    raise DataError(
        f"{location} has {len(cells)} numbers, which may be a polygon or a box with keypoints. Add "
        "a data.yaml with `names`, and with `kpt_shape` if they are keypoints"
    )


def _require_no_orphans(folder: ImageFolder, images: Mapping[Path, Path | None]) -> None:
    """Refuse a text file without an image, if it is among the label files of a labels folder."""
    label_folders = {path.parent for path, image in images.items() if image}
    for path in sorted(path for path, image in images.items() if not image):
        if path.parent in label_folders and folder.is_in_folder(path, ANNOTATION_FOLDER):
            raise DataError(f"{path} has no image of that name in {folder.root}")


def _list_config_files(folder: ImageFolder) -> list[Path]:
    """Return the YAML files to try: those inside the root first, and among them the usual names."""
    other_names = {path.name.casefold() for path in filter_by_suffix(folder.files, YAML_SUFFIXES)}
    files = folder.find_metadata_files(_USUAL_CONFIG_FILES)
    files += folder.find_metadata_files(other_names)
    return sorted(files, key=lambda path: folder.root not in path.parents)


def _find_declared_splits(
    folder: ImageFolder, config: YoloConfig, root: Path, matcher: ImageMatcher
) -> FilesBySplit | None:
    """Return the images of each split that the YAML file declares, or None if it declares none."""
    if not config.entries.get("train"):
        return None
    splits: FilesBySplit = {}
    for split, entries in config.entries.items():
        images: list[Path] = []
        for entry in entries:
            path = resolve_entry(config, root, split, entry)
            if path and path.is_dir():
                path = _express_below(folder.root, path)
                images += [image for image in folder.input_images if image.is_relative_to(path)]
            elif path:
                images += matcher.read_image_list(path)
        splits[split] = sort_paths(set(images))
    if not splits["train"]:
        raise DataError(f"{config.file} has `train: {config.entries['train'][0]}`, without images")
    if splits["val"] == splits["train"]:  # Ultralytics needs a `val`, so small sets repeat `train`.
        splits["val"] = []
    return splits


def _express_below(root: Path, path: Path) -> Path:
    """Return a path so that it begins with `root` if it lies within it, in whatever spelling."""
    if path.is_relative_to(root) and ".." not in path.parts[len(root.parts) :]:
        return path
    return root / os.path.relpath(path.resolve(), root.resolve())


def _parse_object(
    cells: Sequence[str],
    location: str,
    names: Sequence[str],
    layout: KeypointLayout | None,
    keypoint_errors: list[str],
) -> Box:
    """Parse a box and any keypoints after it. A fault in those is added to `keypoint_errors`."""
    if layout is None:
        return _parse_box(cells, location, names)
    box = _parse_box(cells[:_BOX_CELLS], location, names)
    values = cells[_BOX_CELLS:]
    if keypoint_errors or not values:
        return box
    count = len(layout.names) * layout.values
    if len(values) not in (count, count + 1) or not all(map(is_number, values)):  # With a score.
        keypoint_errors.append(
            f"{location} has {len(values)} values after its box, but `kpt_shape` needs {count}"
        )
        return box
    x, y, *rest = np.reshape(list(map(parse_number, values[:count])), (-1, layout.values)).T
    # Without visibilities, Ultralytics marks a missing keypoint by a negative position, or by 0 0.
    visibility = rest[0] if rest else VISIBLE * ((x >= 0) & (y >= 0) & (x + y > 0))
    keypoints = np.c_[y, x, visibility]
    is_near = (abs(keypoints[visibility > 0, :2] - 0.5) <= 1).all()
    if not (is_near and np.isfinite(keypoints).all() and (abs(visibility - 1) <= 1).all()):
        keypoint_errors.append(
            f"{location} needs keypoints from 0 to 1 and visibilities from 0 to 2. If it has "
            "those, `kpt_shape` is wrong"
        )
        return box
    return box._replace(keypoints=keypoints)


def _parse_box(cells: Sequence[str], location: str, names: Sequence[str]) -> Box:
    """Parse a class and a box, which a score may follow, or a class and a polygon."""
    line = " ".join(cells)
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
    outline = np.c_[ys, xs] if is_polygon else None
    return Box(name, [min(ys), min(xs), max(ys), max(xs)], location, outline=outline)
