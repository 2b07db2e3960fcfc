"""Datasets of NumPy arrays named `x` and `y`, or `x_train`, `y_train`, `x_test` and so on."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ...errors import DataError
from ..base import DataFormat, DataPath, LeftOut, Splits
from ..columns import translate_read_errors
from ..splits import find_split
from .numpy_files import ZIP_MAGIC, ArrayOpener, list_archive_arrays, list_folder_arrays, open_array

# A name with x or y as one of its words. The other words may name a split.
_SAMPLE_ARRAY = re.compile(r"(?:(.+)[_ .-])?([xy])(?:[_ .-]?(\d+)|[_ .-](.+))?")


class ArrayFolderFormat(DataFormat):
    """A folder of .npy files, which may be in subfolders such as `train/` and `val/`."""

    def matches(self, data: DataPath) -> bool:
        if not data.is_folder or data.hints.selects_columns:
            return False
        return any(map(_SAMPLE_ARRAY.fullmatch, list_folder_arrays(data.path, data.files))) or (
            bool(data.files) and all(path.suffix.lower() == ".npy" for path in data.files)
        )

    def read(self, data: DataPath) -> Splits:
        files = list_folder_arrays(data.path, data.files)
        arrays = {name: partial(open_array, path) for name, path in files.items()}
        return _open_splits(data, arrays)._replace(other_files=list(files.values()))


class ArrayFileFormat(DataFormat):
    """An .npz or .zip archive of arrays, or one .npy file of inputs without targets."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder:
            return False
        if data.suffix == ".npy":
            return True
        return is_archive(data.path) and bool(list_archive_arrays(data.path))

    def read(self, data: DataPath) -> Splits:
        path = data.path
        if data.suffix != ".npy":
            return _open_splits(data, list_archive_arrays(path))
        message = f"{path} is a single array; give it with --input, and its labels with --target"
        return Splits([open_array(path)], no_targets_message=message)


def is_archive(path: Path) -> bool:
    """Return whether a file is a zip archive, by its first bytes or the suffix .npz."""
    with translate_read_errors(path), path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC or path.suffix.lower() == ".npz"


def _open_splits(data: DataPath, arrays: Mapping[str, ArrayOpener]) -> Splits:
    """Open the training and validation arrays, which are recognised by their names."""
    path = data.path
    pairs = _group_pairs(data, [name for name in arrays if not data.is_excluded(path / name)])
    training = pairs.get("train") or pairs.get(None)
    held_out = pairs.get("val") or pairs.get("test")
    if not training and held_out and len(arrays) < 4:
        # A lone held-out pair, such as x_test and y_test, is used as the data. Four or more arrays
        # suggest a training pair under unknown names, which is refused.
        training, held_out = held_out, None
    if not training:
        raise DataError(f"{path} needs x and y, or x_train and y_train; it has {', '.join(arrays)}")
    if "train" in pairs and None in pairs:
        raise _make_unread_error(path, next(iter(pairs[None].values())))
    if held_out and "y" in training and "y" not in held_out:
        if "val" in pairs:
            raise DataError(_describe_missing(path, held_out, "y"))
        held_out = None  # A test split is often published without its targets.

    used = [pair for pair in (training, held_out) if pair]
    for pair in used:
        if "x" not in pair:
            raise DataError(_describe_missing(path, pair, "x"))
    columns = [[arrays[pair[side]]() for side in "xy" if side in pair] for pair in used]
    unused = [name for name in arrays if not any(name in pair.values() for pair in used)]
    left_out = [LeftOut(f"These arrays of {path} are not used: {', '.join(unused)}")]
    return Splits(
        columns[0],
        columns[1] if held_out else (),
        no_targets_message="" if "y" in training else _describe_missing(path, training, "y"),
        left_out=left_out if unused else (),
    )


def _group_pairs(data: DataPath, names: list[str]) -> dict[str | None, dict[str, str]]:
    """Return the names of the x and the y of each split. Refuse others that look like samples."""
    pairs: dict[str | None, dict[str, str]] = {}
    strays = []
    for name in names:
        if match := _SAMPLE_ARRAY.fullmatch(name):
            before, side, number, after = match.groups()
            words = [word for word in (before, after) if word]
            split = find_split(*words, whole_name=True)
            pair = pairs.get(split, {})
            if number or (words and not split) or side in pair:
                strays.append(name)
            else:
                pairs[split] = pair | {side: name}
    # Statistics such as x_mean come alone, while samples come as an x with its y.
    for name in strays:
        match = _SAMPLE_ARRAY.fullmatch(name)
        assert match is not None
        partner = name[: match.start(2)] + "y" + name[match.end(2) :]
        if pairs and match[2] == "x" and partner in strays:
            raise _make_unread_error(data.path, name)
    return pairs


def _describe_missing(path: Path, pair: Mapping[str, str], side: str) -> str:
    """Return the message for a pair that has only its other side."""
    (name,) = pair.values()
    match = _SAMPLE_ARRAY.fullmatch(name)
    assert match is not None
    return f"{path} has {name} but not {name[: match.start(2)]}{side}{name[match.end(2) :]}"


def _make_unread_error(path: Path, name: str) -> DataError:
    return DataError(
        f"{path} has the array {name}, which looks like samples but is in no split of its own. "
        f"Rename it, or leave it and its targets out with --exclude {name}"
    )
