"""What a path given as `--data` holds: arrays, a table, texts, pictures or sounds."""

import mimetypes
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..errors import DataError
from .arrays import Opener, list_archive, list_folder, open_array
from .boxes.layout import open_boxes, open_coco
from .columns import Column, GivenNames, reading
from .corpus import read_corpora
from .folders import (
    MASK_FOLDER,
    MEDIA,
    PICTURES,
    SOUNDS,
    Tree,
    by_part,
    composed,
    ending_in,
    files_in,
    held_out_of,
    require_read_formats,
    subfolders,
)
from .images import ImageColumn
from .masks import open_masks
from .sounds import SoundColumn
from .tables import TABLE_SUFFIXES, no_labels, read_table
from .texts import JSON_SUFFIXES, Wanted, read_texts

Pair = Sequence[Column]  # Inputs and, if there are any, targets.
Expected = Literal["boxes", "masks", "sounds", "texts", "language"] | None
"""What the model suggests, since the same files can often be read in several ways."""

_HELD_OUT = ("val", "valid", "validation", "test")
_PARTS = ("train", *_HELD_OUT)
_TAKEN = "--data takes an .npz, CSV or JSONL file, or a folder of arrays, pictures or sounds"


class Layout(NamedTuple):
    samples: Pair
    held_out: Pair | Path | None = None  # By the data set itself.
    lack: str = ""  # What to say if targets are needed, and there are none.


class Hints(NamedTuple):
    """What the user has said of a table, and what the model takes."""

    label_column: Wanted = None
    text_column: Wanted = None
    expected: Expected = None


def open_path(path: Path, hints: Hints) -> Layout:
    if not path.exists():
        raise DataError(f"cannot read {path}: no such file or folder")
    suffix, is_named = path.suffix.lower(), hints[:2] != (None, None)
    if hints.expected == "language" and (corpora := _corpora(path, hints)):
        return Layout(corpora[:1], corpora[1:])
    if path.is_dir():
        if is_named:
            flag = "--label-column" if hints.text_column is None else "--text-column"
            raise DataError(f"{flag} goes with a CSV file, but {path} is a folder")
        return _from_folder(path, hints.expected)
    if suffix == ".json" and hints.expected != "texts" and not is_named:
        is_apart = path.resolve().parent.name.casefold() == "annotations"
        tree = Tree(path.resolve().parents[1] if is_apart else path.parent)
        return Layout(open_coco(tree, [path])[0])
    if suffix in (*TABLE_SUFFIXES, *JSON_SUFFIXES) or is_named:
        return _from_table(path, hints)
    if suffix in (*PICTURES, *SOUNDS):
        kind = "picture" if suffix in PICTURES else "sound"
        return open_files([path], None)._replace(lack=f"{path} is a single {kind}; {_TAKEN}")
    if suffix in (".yaml", ".yml"):
        return _from_folder(path.parent, "boxes", path)
    if suffix == ".npy":
        lack = f"{path} is a single array; give it with --input, and its labels with --target"
        return Layout([open_array(path)], lack=lack)
    return _from_arrays(path, _arrays_in_file(path))


def _corpora(path: Path, hints: Hints) -> Sequence[Column]:
    """Unless it holds numbers, which may be token ids."""
    if path.suffix.lower() in (".npz", ".npy") or (path.is_dir() and list_folder(path, _PARTS)):
        return ()
    if path.suffix.lower() in TABLE_SUFFIXES and hints.text_column is None:
        with suppress(DataError):
            read_table(path, hints.label_column)
            return ()
    return read_corpora(path, hints.text_column, hints.label_column)


def _from_table(path: Path, hints: Hints) -> Layout:
    """A model that takes token ids may get those as a table of numbers too."""
    if hints.text_column is None and path.suffix.lower() not in JSON_SUFFIXES:
        with suppress(DataError) if hints.expected == "texts" else nullcontext():
            return Layout(read_table(path, hints.label_column), lack=no_labels(path))
    columns, lack = read_texts(path, hints.text_column, hints.label_column)
    return Layout(columns, lack=lack)


def open_files(paths: Sequence[Path], expected: Expected) -> Layout:
    """Pictures or sounds without targets, from these files and from all depths of these folders."""
    for path in (path for path in paths if not path.exists()):
        raise DataError(f"cannot read {path}: no such file or folder")
    found = [(path, files_in(path) if path.is_dir() else [path]) for path in paths]
    origin = f"{paths[0]}{' and others' * (len(paths) > 1)}"
    return Layout([_media(origin, found, expected)[0]], lack=f"{origin} has no targets")


def _media(
    origin: object, groups: Sequence[tuple[Path, list[Path]]], expected: Expected, rule: str = ""
) -> tuple[Column, list[int]]:
    """The pictures or the sounds of all groups, and how many each has."""
    every = [path for _, files in groups for path in files]
    kinds = (SOUNDS, PICTURES) if expected == "sounds" else (PICTURES, SOUNDS)
    kind = next((kind for kind in kinds if ending_in(kind, every)), kinds[0])
    require_read_formats(every, kind)
    kept = [ending_in(kind, files) for _, files in groups]
    for (place, _), files in zip(groups, kept, strict=True):
        if not files:
            raise DataError(f"{place} has no {'sounds' if kind is SOUNDS else 'pictures'}{rule}")
    column = SoundColumn if kind is SOUNDS else ImageColumn
    return column(origin, [path for files in kept for path in files]), list(map(len, kept))


def _from_folder(path: Path, expected: Expected, index: Path | None = None) -> Layout:
    if arrays := list_folder(path, _PARTS):
        return _from_arrays(path, arrays)
    if expected == "texts":
        raise DataError(f"{path} is a folder, but texts must be in one CSV or JSONL file")
    folders = subfolders(path)
    if readers := _annotation_readers([folder.name.casefold() for folder in folders], expected):
        tree = Tree(path, index)
        for read in readers:
            if pairs := read(tree):
                require_read_formats(tree.files, PICTURES)
                return Layout(pairs[0], next(iter(pairs[1:]), None))
    parts = by_part(folders, lambda folder: [folder.name])
    held_out = next(iter(held_out_of(parts)), None)
    match parts.get("train"):
        case [training] if subfolders(training):
            return Layout(_by_class(training, expected), held_out)
        case [training] if held_out and None not in parts:
            return _from_folder(training, expected)._replace(held_out=held_out)
        case [first, second, *_] if subfolders(first) and subfolders(second):
            raise DataError(f"both {first} and {second} look like the training part; give one")
    if folders:
        return Layout(_by_class(path, expected))
    lack = f"{path} has neither x.npy and y.npy nor a subfolder of pictures or sounds per class"
    if not ending_in(MEDIA, files_in(path)):
        raise DataError(lack)
    return open_files([path], expected)._replace(lack=f"{lack}, and no boxes or masks")


def _annotation_readers(
    folders: Collection[str], expected: Expected
) -> Sequence[Callable[[Tree], list[Pair]]]:
    """A classifier's folders are classes, unless they are plainly those of a labelling tool."""
    if expected in ("boxes", "masks"):
        return (open_boxes, open_masks) if expected == "boxes" else (open_masks, open_boxes)
    is_exported = {"images", "jpegimages"} & {*folders} and any(map(MASK_FOLDER.fullmatch, folders))
    return (open_boxes, open_masks) if is_exported else ()


def _by_class(folder: Path, expected: Expected) -> Pair:
    groups = [(subfolder, files_in(subfolder)) for subfolder in subfolders(folder)]
    column, counts = _media(folder, groups, expected, "; each subfolder must be one class")
    names = [os.fsencode(composed(own.name)).decode(errors="backslashreplace") for own, _ in groups]
    return column, GivenNames(np.repeat(names, counts), str(folder))


def _arrays_in_file(path: Path) -> dict[str, Opener]:
    suffix = path.suffix.lower()
    with reading(path), path.open("rb") as file:
        is_archive = file.read(2) == b"PK" or suffix == ".npz"
    if is_archive and (arrays := list_archive(path)):
        return arrays
    kind = mimetypes.guess_type(path)[0] or ""
    what = "a single picture" if kind.startswith("image/") else f"a {suffix or 'plain'} file"
    advice = {".zip": ". Unpack it", ".xlsx": ". Save it as CSV"}.get(suffix, "")
    raise DataError(f"{path} is {what}{' without arrays' * is_archive}; {_TAKEN}{advice}")


def _from_arrays(path: Path, arrays: Mapping[str, Opener]) -> Layout:
    def part(forms: Sequence[str]) -> Layout | None:
        for x, y in ((form.format("x"), form.format("y")) for form in forms):
            if y in arrays and x not in arrays:
                raise DataError(f"{path} has {y} but not {x}")
            if x in arrays:
                found = [arrays[name]() for name in (x, y) if name in arrays]
                return Layout(found, lack=f"{path} has {x} but not {y}")
        return None

    training = part(["{}", "{}_train", "train_{}"])
    held_out = part([form for name in _HELD_OUT for form in (name + "_{}", "{}_" + name)])
    if training:
        is_uneven = held_out and len(held_out.samples) < len(training.samples)
        if held_out and is_uneven:
            raise DataError(held_out.lack)
        return training._replace(held_out=held_out and held_out.samples)
    if held_out and len(arrays) < 4:  # Another pair would be the training part, by other names.
        return held_out
    raise DataError(f"{path} needs x and y, or x_train and y_train; it has {', '.join(arrays)}")
