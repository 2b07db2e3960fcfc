"""Edge Impulse's export: `info.labels` files, with a class or boxes for each sample.

Older exports have `bounding_boxes.labels` instead, which holds only boxes.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from .base import DataFormat, DataPath, Splits, leave_out
from .columns import ClassNameColumn, Column
from .folders import MEDIA_SUFFIXES
from .image.boxes import Box, BoxAnnotations, ImageBoxes
from .image.formats.base import get_image_folder
from .image.formats.boxes import make_box_splits, unify_spellings
from .media import open_media_files
from .splits import FilesBySplit, assign_splits, find_split
from .text_files import read_text

_FILE_NAMES = ("info.labels", "bounding_boxes.labels")


class _Sample(NamedTuple):
    split: str | None
    label: str | None
    boxes: Sequence[Box]


class EdgeImpulseFormat(DataFormat):
    """A folder with images or audio, and Edge Impulse's label files at any depth."""

    def matches(self, data: DataPath) -> bool:
        has_media = any(path.suffix.lower() in MEDIA_SUFFIXES for path in data.files)
        return data.may_be_media_folder and has_media and bool(list_label_files(data))

    def read(self, data: DataPath) -> Splits:
        label_files = list_label_files(data)
        samples = _read_samples(data)
        splits: FilesBySplit = {}
        for path, sample in sorted(samples.items()):
            splits.setdefault(sample.split, []).append(path)
        if data.hints.expected not in ("boxes", "crops") and not any(
            s.boxes for s in samples.values()
        ):
            return _read_classes(data, samples, splits)._replace(other_files=label_files)
        by_image = {path: ImageBoxes(sample.boxes, (0, 0)) for path, sample in samples.items()}
        by_image, classes = unify_spellings(by_image)
        declared = None if list(splits) == [None] else splits
        annotations = BoxAnnotations("Edge Impulse", by_image, label_files, classes, declared)
        return make_box_splits(get_image_folder(data), annotations, data.hints.expected)


def list_label_files(data: DataPath) -> list[Path]:
    return [path for path in data.files if path.name.casefold() in _FILE_NAMES]


def _read_samples(data: DataPath) -> dict[Path, _Sample]:
    samples: dict[Path, _Sample] = {}
    # The root's file repeats those of the splits, and `info.labels` is read last.
    for path in sorted(list_label_files(data), key=lambda path: path.name):
        samples |= _read_file(path, data)
    return samples


def read_sample_labels(data: DataPath) -> dict[Path, str | None]:
    """Return the class of each file that a folder's label files list."""
    return {path: sample.label for path, sample in _read_samples(data).items()}


def _read_file(path: Path, data: DataPath) -> dict[Path, _Sample]:
    samples = {}
    try:
        content = json.loads(read_text(path))
        entries = content.get("files")
        if entries is None:
            by_name = content["boundingBoxes"]
            entries = [{"path": name, "boundingBoxes": by_name[name]} for name in by_name]
        for entry in entries:
            file = path.parent / entry["path"].replace("\\", "/")
            if data.is_excluded(file):
                continue
            if ".." in Path(entry["path"]).parts or not file.is_file():
                raise DataError(f"{path} names '{entry['path']}', which is not in {path.parent}")
            split = find_split(*data.get_names(file)[:-1], str(entry.get("category", "")))
            label = entry.get("label") or {}
            if label.get("type") == "multi-label":
                raise DataError(
                    f"{path} has several labels in time for '{entry['path']}'; split it"
                )
            boxes = [
                _read_box(box, f"{path}, '{file.name}'") for box in entry.get("boundingBoxes") or ()
            ]
            samples[file] = _Sample(split, label.get("label"), boxes)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is not Edge Impulse's JSON ({error!r})") from None
    return samples


def _read_box(box: Mapping[str, Any], location: str) -> Box:
    numbers = [float(box[key]) for key in ("x", "y", "width", "height")]
    left, top, width, height = np.asarray_chkfinite(numbers).tolist()
    return Box(str(box["label"]).strip(), [top, left, top + height, left + width], location)


def _read_classes(data: DataPath, samples: Mapping[Path, _Sample], splits: FilesBySplit) -> Splits:
    labelled = {split: [p for p in paths if samples[p].label] for split, paths in splits.items()}
    files = assign_splits(labelled)
    if not files.train:
        raise DataError(f"{data.path} has no training sample with a label")

    def open_split(paths: Sequence[Path]) -> Sequence[Column]:
        if not paths:
            return ()
        labels = np.array([str(samples[path].label).strip() for path in paths])
        origin = str(data.path)
        return open_media_files(origin, paths, data.hints.expected), ClassNameColumn(labels, origin)

    unlabelled = [path for path, sample in samples.items() if not sample.label]
    left_out = [*files.left_out, *leave_out(unlabelled, "without a label", is_warning=True)]
    return Splits(open_split(files.train), open_split(files.validation), left_out=left_out)
