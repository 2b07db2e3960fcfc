"""The formats that images and audio share: one folder per class, and files without labels."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from .audio.waveforms import AudioColumn
from .base import (
    SUPPORTED_DATA,
    DataFormat,
    DataKind,
    DataPath,
    Splits,
    leave_out,
    leave_out_test_split,
)
from .columns import ClassNameColumn, Column
from .folders import (
    AUDIO,
    IMAGES,
    MEDIA_SUFFIXES,
    MediaType,
    filter_by_suffix,
    list_files,
    normalize_accents,
    normalize_name,
)
from .image.column import ImageColumn
from .splits import FilesBySplit, assign_splits, find_split, group_by_split

_COLUMN_TYPES: Mapping[MediaType, type[ImageColumn | AudioColumn]] = {
    IMAGES: ImageColumn,
    AUDIO: AudioColumn,
}


class ClassFoldersFormat(DataFormat):
    """A subfolder of images or audio per class, optionally within `train/` and `val/` folders."""

    def matches(self, data: DataPath) -> bool:
        return data.may_be_media_folder and bool(data.list_subfolders(data.path))

    def read(self, data: DataPath) -> Splits:
        subfolders = data.list_subfolders(data.path)
        if len(subfolders) == 1:  # Unpacking an archive often adds a folder around the splits.
            inner = _find_split_folders(data, data.list_subfolders(subfolders[0]))
            if "train" in inner:
                return data.read_path(subfolders[0])
        by_split = _find_split_folders(data, subfolders)
        if list(by_split) == [None]:
            return Splits(_read_class_folders(data, data.path, subfolders))
        folders = assign_splits(by_split)
        for group in folders.validation, folders.train if "train" in by_split else ():
            if len(group) > 1:
                raise DataError(
                    f"both {group[0]} and {group[1]} look like the same split; leave one out with "
                    "--exclude"
                )
        if None in by_split and "train" not in by_split:
            splits = Splits(_read_class_folders(data, data.path, folders.train))
        elif len(folders.train) == 1:
            splits = data.read_path(folders.train[0])
        else:
            raise DataError(f"{data.path} has no training split; give one of its folders")

        left_out = list(splits.left_out)
        if "val" in by_split:
            test_files = _list_files_in(data, by_split.get("test", []))
            left_out += leave_out_test_split(test_files)
        if not folders.validation:
            return splits._replace(left_out=left_out)
        held_out = data.read_path(folders.validation[0])
        if len(held_out.train) == len(splits.train):
            return splits._replace(
                validation=held_out.train, left_out=[*left_out, *held_out.left_out]
            )
        if len(splits.train) == 1:  # Only the validation data has labels, as in distillation.
            return splits._replace(validation=held_out.train, left_out=left_out)
        if not folders.validates_on_test:
            raise DataError(held_out.no_targets_message)
        test_files = _list_files_in(data, folders.validation)
        left_out += leave_out(test_files, "a test split without classes")
        return splits._replace(left_out=left_out)


def _find_split_folders(data: DataPath, subfolders: Sequence[Path]) -> FilesBySplit:
    """Group a folder's subfolders by split. Those under None are classes, or are stray."""
    by_split = group_by_split(subfolders, lambda folder: [folder.name])
    has_nested_training = any(map(data.list_subfolders, by_split.get("train", [])))
    # Without subfolders, `train` beside `car` is a class, but beside `val` alone it is a split.
    if has_nested_training or ("train" in by_split and None not in by_split and len(by_split) > 1):
        return by_split
    # Class folders may also stand beside a held-out folder that repeats their names.
    names = {normalize_name(folder.name) for folder in subfolders}
    regrouped: FilesBySplit = {}
    for folder in subfolders:
        inner = {normalize_name(inner.name) for inner in data.list_subfolders(folder)}
        split = find_split(folder.name, whole_name=inner.isdisjoint(names))
        is_held_out = split != "train" and (inner & names or (inner and None not in by_split))
        regrouped.setdefault(split if is_held_out else None, []).append(folder)
    return regrouped


def _list_files_in(data: DataPath, folders: Sequence[Path]) -> list[Path]:
    return [path for path in data.files if any(map(path.is_relative_to, folders))]


class LooseFilesFormat(DataFormat):
    """A single image or audio file, or a folder of them, without labels."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder:
            return data.may_be_media_folder and bool(filter_by_suffix(data.files, MEDIA_SUFFIXES))
        return data.suffix in IMAGES.suffixes or data.suffix in AUDIO.suffixes

    def read(self, data: DataPath) -> Splits:
        if data.is_folder:
            message = f"{describe_missing_labels(data.path)}, and no boxes or masks"
        else:
            noun = "image" if data.suffix in IMAGES.suffixes else "audio file"
            message = f"{data.path} is a single {noun}; {SUPPORTED_DATA}"
        # The caller accounts for the files that are neither images nor audio.
        return read_unlabelled([data])._replace(no_targets_message=message, left_out=())


def describe_missing_labels(folder: Path) -> str:
    return f"{folder} has neither x.npy and y.npy nor a subfolder of images or audio per class"


def read_unlabelled(sources: Sequence[DataPath]) -> Splits:
    """Read the images or audio among these files and, recursively, in these folders."""
    groups = [(data.path, data.files if data.is_folder else [data.path]) for data in sources]
    first = sources[0]
    origin = f"{first.path} and others" if len(sources) > 1 else str(first.path)
    column, _ = _open_media(origin, groups, first.hints.expected)
    used = set(column.paths)
    others = [path for _, files in groups for path in files if path not in used]
    left_out = leave_out(others, "not of the same kind as the samples")
    return Splits([column], no_targets_message=f"{origin} has no targets", left_out=left_out)


def open_media_files(origin: str, files: Sequence[Path], expected: DataKind) -> Column:
    """Return a column of these files, all of which must be images or all audio."""
    column, _ = _open_media(origin, [(path, [path]) for path in files], expected)
    return column


def _read_class_folders(
    data: DataPath, folder: Path, class_folders: Sequence[Path]
) -> Sequence[Column]:
    """Return the files of these subfolders, and each file's subfolder name as its label."""
    groups = [
        (subfolder, [path for path in list_files(subfolder) if not data.is_excluded(path)])
        for subfolder in class_folders
    ]
    advice = "; each subfolder must be one class, or be left out with --exclude"
    column, counts = _open_media(str(folder), groups, data.hints.expected, advice)
    # A folder's name need not be UTF-8, but a class name must be, to be printed and stored.
    class_names = [
        os.fsencode(normalize_accents(subfolder.name)).decode(errors="backslashreplace")
        for subfolder, _ in groups
    ]
    labels = ClassNameColumn(np.repeat(class_names, counts), str(folder))
    labels.doubt = _describe_repeated_subfolders(data, class_folders)
    return column, labels


def _describe_repeated_subfolders(data: DataPath, folders: Sequence[Path]) -> str:
    """Return a message if several folders share subfolders' names, which may be the classes."""
    if len(folders) < 2:
        return ""
    names = [{normalize_name(path.name) for path in data.list_subfolders(f)} for f in folders]
    shared = sorted(set.intersection(*names))
    if len(shared) < 2:
        return ""
    return (
        f"{folders[0]} and {folders[1]} both have the subfolders {shared[0]} and {shared[1]}, so "
        "either level may be the classes. If the outer folders are splits, name them train and "
        "val; if they are the classes, list them in --labels FILE"
    )


def _open_media(
    origin: str, groups: Sequence[tuple[Path, list[Path]]], expected: DataKind, advice: str = ""
) -> tuple[Column, list[int]]:
    """Return one column with the images or the audio of all groups, and each group's count.

    A group is a path and the files in it. `advice` ends the error message for an empty group.
    """
    all_files = [path for _, files in groups for path in files]
    media_type = _choose_media_type(all_files, expected)
    media_type.require_supported(all_files)
    paths: list[Path] = []
    counts = []
    for group, files in groups:
        media_files = filter_by_suffix(files, media_type.suffixes)
        if not media_files:
            raise DataError(f"{group} has no {media_type.name}{advice}")
        paths += media_files
        counts.append(len(media_files))
    return _COLUMN_TYPES[media_type](origin, paths), counts


def _choose_media_type(files: Sequence[Path], expected: DataKind) -> MediaType:
    """Return the medium that the model suggests, unless the files hold only the other one."""
    candidates = (AUDIO, IMAGES) if expected == "audio" else (IMAGES, AUDIO)
    for media_type in candidates:
        if filter_by_suffix(files, media_type.suffixes):
            return media_type
    return candidates[0]
