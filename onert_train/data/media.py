"""The formats that images and audio share: one folder per class, and files without labels."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from .audio.waveforms import AudioColumn
from .base import SUPPORTED_DATA, DataFormat, DataKind, DataPath, Splits
from .columns import ClassNameColumn, Column
from .folders import (
    AUDIO,
    IMAGES,
    MEDIA_SUFFIXES,
    MediaType,
    filter_by_suffix,
    list_files,
    list_subfolders,
    normalize_accents,
)
from .image.column import ImageColumn
from .splits import get_validation_files, group_by_split

_COLUMN_TYPES: Mapping[MediaType, type[ImageColumn | AudioColumn]] = {
    IMAGES: ImageColumn,
    AUDIO: AudioColumn,
}


class ClassFoldersFormat(DataFormat):
    """A subfolder of images or audio per class, optionally within `train/` and `val/` folders."""

    def matches(self, data: DataPath) -> bool:
        return data.may_be_media_folder and bool(list_subfolders(data.path))

    def read(self, data: DataPath) -> Splits:
        expected = data.hints.expected
        splits = group_by_split(list_subfolders(data.path), lambda folder: [folder.name])
        validation = next(iter(get_validation_files(splits)), None)
        match splits.get("train"):
            case [train] if list_subfolders(train):
                return Splits(_read_class_folders(train, expected), validation)
            case [train] if validation and None not in splits:
                # The folders are splits without classes inside, not classes named after splits.
                return data.read_folder(train, expected)._replace(validation=validation)
            case [first, second, *_] if list_subfolders(first) and list_subfolders(second):
                raise DataError(f"both {first} and {second} look like the training split; give one")
        return Splits(_read_class_folders(data.path, expected))


class LooseFilesFormat(DataFormat):
    """A single image or audio file, or a folder of them, without labels."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder:
            return data.may_be_media_folder and bool(
                filter_by_suffix(list_files(data.path), MEDIA_SUFFIXES)
            )
        return data.suffix in IMAGES.suffixes or data.suffix in AUDIO.suffixes

    def read(self, data: DataPath) -> Splits:
        if data.is_folder:
            splits = read_unlabelled([data.path], data.hints.expected)
            message = f"{describe_missing_labels(data.path)}, and no boxes or masks"
        else:
            splits = read_unlabelled([data.path], None)
            noun = "image" if data.suffix in IMAGES.suffixes else "audio file"
            message = f"{data.path} is a single {noun}; {SUPPORTED_DATA}"
        return splits._replace(no_targets_message=message)


def describe_missing_labels(folder: Path) -> str:
    return f"{folder} has neither x.npy and y.npy nor a subfolder of images or audio per class"


def read_unlabelled(paths: Sequence[Path], expected: DataKind) -> Splits:
    """Read the images or audio among these files and, recursively, in these folders."""
    groups = [(path, list_files(path) if path.is_dir() else [path]) for path in paths]
    origin = f"{paths[0]} and others" if len(paths) > 1 else str(paths[0])
    column, _ = _open_media(origin, groups, expected)
    return Splits([column], no_targets_message=f"{origin} has no targets")


def _read_class_folders(folder: Path, expected: DataKind) -> Sequence[Column]:
    """Return the files of all subfolders, and each file's subfolder name as its label."""
    groups = [(subfolder, list_files(subfolder)) for subfolder in list_subfolders(folder)]
    advice = "; each subfolder must be one class"
    column, counts = _open_media(str(folder), groups, expected, advice)
    # A folder's name need not be UTF-8, but a class name must be, to be printed and stored.
    class_names = [
        os.fsencode(normalize_accents(subfolder.name)).decode(errors="backslashreplace")
        for subfolder, _ in groups
    ]
    return column, ClassNameColumn(np.repeat(class_names, counts), str(folder))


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
