"""Datasets of NumPy arrays named `x` and `y`, or `x_train`, `y_train`, `x_test` and so on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import DataError
from ..base import DataFormat, DataPath, Splits
from ..columns import translate_read_errors
from ..splits import HELD_OUT_NAMES
from .numpy_files import ZIP_MAGIC, ArrayOpener, list_archive_arrays, list_folder_arrays, open_array

# Patterns of array names, in which {} stands for x or y.
_TRAIN_PATTERNS = ("{}", "{}_train", "train_{}")
_VALIDATION_PATTERNS = [
    pattern for split in HELD_OUT_NAMES for pattern in (split + "_{}", "{}_" + split)
]


class ArrayFolderFormat(DataFormat):
    """A folder of .npy files, which may be in subfolders such as `train/` and `val/`."""

    def matches(self, data: DataPath) -> bool:
        if not data.is_folder or data.hints.selects_columns:
            return False
        return bool(list_folder_arrays(data.path))

    def read(self, data: DataPath) -> Splits:
        return _open_splits(data.path, list_folder_arrays(data.path))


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
            return _open_splits(path, list_archive_arrays(path))
        message = f"{path} is a single array; give it with --input, and its labels with --target"
        return Splits([open_array(path)], no_targets_message=message)


def is_archive(path: Path) -> bool:
    """Return whether a file is a zip archive, by its first bytes or the suffix .npz."""
    with translate_read_errors(path), path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC or path.suffix.lower() == ".npz"


def _open_splits(path: Path, arrays: Mapping[str, ArrayOpener]) -> Splits:
    """Open the training and validation arrays, which are recognised by their names."""
    training = _open_pair(path, arrays, _TRAIN_PATTERNS)
    held_out = _open_pair(path, arrays, _VALIDATION_PATTERNS)
    if training and held_out:
        if len(held_out.train) < len(training.train):  # Only the training split has targets.
            raise DataError(held_out.no_targets_message)
        return training._replace(validation=held_out.train)
    if training:
        return training
    # A lone held-out pair, such as x_test and y_test, is used as the data. Four or more arrays
    # suggest a training pair under unknown names, which is refused.
    if held_out and len(arrays) < 4:
        return held_out
    raise DataError(f"{path} needs x and y, or x_train and y_train; it has {', '.join(arrays)}")


def _open_pair(
    path: Path, arrays: Mapping[str, ArrayOpener], patterns: Sequence[str]
) -> Splits | None:
    """Open the x and any y that the first matching pattern names, as the result's `train`."""
    for pattern in patterns:
        x_name, y_name = pattern.format("x"), pattern.format("y")
        if x_name in arrays:
            columns = [arrays[name]() for name in (x_name, y_name) if name in arrays]
            return Splits(columns, no_targets_message=f"{path} has {x_name} but not {y_name}")
        if y_name in arrays:
            raise DataError(f"{path} has {y_name} but not {x_name}")
    return None
