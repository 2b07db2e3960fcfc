"""A YOLO dataset's YAML file, such as `data.yaml`, read as Ultralytics reads it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ....errors import DataError, import_extra
from ....settings import MAX_KEYPOINTS
from ...base import LeftOut
from ...folders import IMAGES, filter_by_suffix, list_files, normalize_name
from ...splits import STANDARD_SPLITS, find_split
from ...text_files import read_text

YAML_SUFFIXES = (".yaml", ".yml")
MAX_CLASSES = 100_000


class KeypointLayout(NamedTuple):
    """The keypoints that follow each box in a label file."""

    names: Sequence[str]
    values: int  # For each: x and y, and with 3 also its visibility.
    flip_indices: Sequence[int]
    error: str = ""  # What is wrong with the YAML file's description of them.


class YoloConfig(NamedTuple):
    """The contents of a YAML file that describes a dataset."""

    file: Path
    names: Sequence[str]  # Empty if it has only `nc`, or neither.
    class_count: int | None
    keypoints: KeypointLayout | None
    root: str  # The value of `path`, which the splits are relative to.
    entries: dict[str, list[str]]  # By split, its folders of images or files that list images.


def read_yolo_config(path: Path) -> YoloConfig | None:
    """Read a YAML file. Return None if it has neither classes nor a training split."""
    yaml = import_extra("yaml", "images", "Reading YOLO's YAML file")
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)  # A class `no` stays a string.
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict) or content.keys().isdisjoint(("names", "nc", "train")):
        return None
    names = content.get("names") or []
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DataError(f"{path}: `names` must have a name for each class from 0")
    count = str(content.get("nc") or len(names))
    if not count.isdecimal() or int(count) > MAX_CLASSES or (names and int(count) != len(names)):
        raise DataError(f"{path}: `nc` is {count}, but `names` has {len(names)} classes")

    entries: dict[str, list[str]] = {split: [] for split in STANDARD_SPLITS}
    for key, value in content.items():
        if split := find_split(str(key), whole_name=True):
            values = value if isinstance(value, list) else [value]
            entries[split] += [str(item) for item in values if item not in ("", "null", "~")]
    root = str(content.get("path") or "")
    return YoloConfig(
        path, names, int(count) or None, _read_keypoints(path, content), root, entries
    )


def _read_keypoints(path: Path, content: Mapping[str, Any]) -> KeypointLayout | None:
    if "kpt_shape" not in content:
        return None
    try:
        count, values = map(int, content["kpt_shape"])
        flip_indices = list(map(int, content.get("flip_idx") or ()))
    except (TypeError, ValueError):
        return KeypointLayout([], 0, [], f"{path}: `kpt_shape` and `flip_idx` must list numbers")
    if not (0 < count <= MAX_KEYPOINTS and values in (2, 3)):
        error = f"{path}: `kpt_shape` must be 1 to {MAX_KEYPOINTS:,} keypoints, and 2 or 3"
        return KeypointLayout([], 0, [], error)
    if flip_indices and sorted(flip_indices) != list(range(count)):
        error = f"{path}: `flip_idx` must have each of the {count} keypoints once"
        return KeypointLayout([], 0, [], error)
    names = content.get("kpt_names")
    if isinstance(names, dict):  # By class.
        names = next(iter(names.values()), None)
    if not (isinstance(names, list) and len(names) == count):
        names = range(count)
    return KeypointLayout(list(map(str, names)), values, flip_indices)


def find_dataset_root(config: YoloConfig) -> Path:
    """Return the folder that the YAML file's splits are relative to.

    Ultralytics looks for a relative `path` in the working directory and in a folder `datasets`.
    Without such a folder, the file's own is used, which `describe_moved_paths` reports.
    """
    return _find_declared_root(config) or config.file.parent


def _find_declared_root(config: YoloConfig) -> Path | None:
    folder = config.file.parent
    declared = Path(config.root.replace("\\", "/")).expanduser()
    bases = folder, Path(), folder / "datasets", folder / ".." / "datasets", Path("datasets")
    candidates = [base / declared for base in bases]
    candidates += [folder / declared.name, folder / ".." / declared.name]
    for candidate in candidates:
        if candidate.is_dir():
            return Path(os.path.normpath(candidate))
    return None


def describe_moved_paths(config: YoloConfig, root: Path) -> list[LeftOut]:
    """Name each path in the YAML file that is from another machine, and what stands in for it."""
    stand_ins: dict[str, Path | None] = {}
    if _find_declared_root(config) is None:
        stand_ins[f"path: {config.root}"] = root
    for split, entries in config.entries.items():
        for entry in entries:
            if _is_absolute(entry) and not Path(entry).exists():
                stand_ins[f"{split}: {entry}"] = resolve_entry(config, root, split, entry)
    return [
        LeftOut(f"{config.file} has `{line}`, which does not exist; {path} is read", (), True)
        for line, path in stand_ins.items()
        if path
    ]


def _is_absolute(entry: str) -> bool:
    return bool(PureWindowsPath(entry).anchor)  # It knows both systems' forms.


def resolve_entry(config: YoloConfig, root: Path, split: str, entry: str) -> Path | None:
    """Return the folder or list file that an entry names. Only a test split may be missing."""
    exact = Path(os.path.normpath(root / entry.replace("\\", "/")))
    names = [name for name in re.split(r"[/\\]", entry) if name.strip(".")]
    # Roboflow writes `../train/images` for `train/images`.
    if entry.startswith("..") and (inside := _find_below(root, names)):
        return inside
    if exact.exists():
        return exact
    # An absolute path may begin on another machine, so its longest ending that exists is used.
    is_outside = _is_absolute(entry) or entry.startswith("..")
    starts = range(len(names) if is_outside else 1)
    found = next(filter(None, (_find_below(root, names[start:]) for start in starts)), None)
    if found is None and split != "test":
        raise DataError(f"{config.file} has `{split}: {entry}`, but {exact} does not exist")
    return found


def _find_below(folder: Path, names: Sequence[str]) -> Path | None:
    """Return the path with these parts below a folder, in any letter case, if it exists."""
    for name in names:
        children = sorted(folder.iterdir()) if folder.is_dir() else []
        matches = [
            child for child in children if normalize_name(child.name) == normalize_name(name)
        ]
        if not matches:
            return None
        folder = matches[0]
    return folder


def list_declared_files(config: YoloConfig, root: Path) -> list[Path]:
    """Return the images of the declared splits, and the files in their label folders."""
    files: dict[Path, None] = {}
    for split, entries in config.entries.items():
        for entry in entries:
            path = resolve_entry(config, root, split, entry)
            if path is None:
                continue
            if not path.is_dir():  # The images of a list may be anywhere in the dataset.
                return list_files(root)
            for folder in path, _get_label_folder(path):
                if folder.is_dir():
                    wanted = (*IMAGES.suffixes, *IMAGES.unsupported_suffixes, ".txt")
                    files |= dict.fromkeys(filter_by_suffix(list_files(folder), wanted))
    return list(files)


def _get_label_folder(image_folder: Path) -> Path:
    """Return the folder with `labels` in place of the last `images` in its path."""
    parts = list(image_folder.parts)
    for position in reversed(range(len(parts))):
        if parts[position].casefold() == "images":
            parent = Path(*parts[:position])
            return _find_below(parent, ["labels", *parts[position + 1 :]]) or image_folder
    return image_folder
