"""`Data`: where a run's samples come from."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..errors import DataError
from ..files import PathLike
from ..kernels.arrays import Array
from .arrays import Opener, list_archive, list_folder, open_array
from .columns import ArrayColumn, Column
from .images import class_folders, open_images, split_folders
from .tables import read_table

Source = Array | PathLike | Column
Sources = Source | Mapping[str, Source] | Sequence[Source | tuple[str | None, Source]]

_TRAINING_NAMES = (("x", "y"), ("x_train", "y_train"), ("train_x", "train_y"))
_VALIDATION_NAMES = (
    ("val_x", "val_y"),
    ("x_val", "y_val"),
    ("x_test", "y_test"),
    ("test_x", "test_y"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class Entry(NamedTuple):
    name: str | None
    column: Column


class Contents(NamedTuple):
    inputs: Sequence[Entry]
    targets: Sequence[Entry]
    validation: "Data | None" = None


class Data:
    """Samples for a model. Files are opened when a run needs them.

    `inputs` and `targets` are each an array or the path of an .npy file, a list of them in the
    model's order, or a dictionary by name. Axis 0 counts samples. Inputs of real numbers become
    `(x - input_mean) / input_std`, with one value or one per channel.
    """

    def __init__(
        self,
        inputs: Sources,
        targets: Sources = (),
        *,
        validation: "Data | None" = None,
        input_mean: float | Sequence[float] | None = None,
        input_std: float | Sequence[float] | None = None,
    ) -> None:
        self._inputs, self._targets = _named(inputs), _named(targets)
        self._target_names = [name for name, _ in self._targets]
        self._validation, self._mean, self._std = validation, input_mean, input_std
        self._open_path: Callable[[], Contents] = lambda: Contents([], [])

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        label_column: str | int | None = None,
        inputs: Sources = (),
        targets: Sources = (),
        validation: "Data | None" = None,
        input_mean: float | Sequence[float] | None = None,
        input_std: float | Sequence[float] | None = None,
    ) -> Self:
        """A folder or .npz file with `x` and `y`, a folder of pictures per class, or a CSV file.

        `inputs` and `targets` add what a model needs beyond that one pair.
        """
        data = cls(
            inputs, targets, validation=validation, input_mean=input_mean, input_std=input_std
        )
        data._target_names.insert(0, None)
        data._open_path = partial(_open_path, Path(path), label_column)
        return data

    @cached_property
    def _contents(self) -> Contents:
        inputs, targets, validation = self._open_path()
        return Contents(
            [*inputs, *_entries(self._inputs, "input")],
            [*targets, *_entries(self._targets, "target")],
            self._validation or validation,
        )


def _named(sources: Sources) -> list[tuple[str | None, Source]]:
    if isinstance(sources, Mapping):
        return list(sources.items())
    if isinstance(sources, np.ndarray | np.generic | str | os.PathLike | Column):
        return [(None, sources)]
    return [source if isinstance(source, tuple) else (None, source) for source in sources]


def _entries(sources: Sequence[tuple[str | None, Source]], side: str) -> list[Entry]:
    entries = []
    for position, (name, source) in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            source = open_array(Path(source))
        elif not isinstance(source, Column):
            source = ArrayColumn(np.asarray(source), f"the {side} array {name or position}")
        entries.append(Entry(name, source))
    return entries


def _open_path(path: Path, label_column: str | int | None) -> Contents:
    if not path.exists():
        raise DataError(f"cannot read {path}: no such file or folder")
    columns: Sequence[Column]
    if path.is_file() and (path.suffix.lower() in _TABLE_SUFFIXES or label_column is not None):
        columns = read_table(path, label_column)
    elif label_column is not None:
        raise DataError(f"--label-column goes with a CSV file, but {path} is a folder")
    elif path.suffix.lower() == ".npy":
        raise DataError(
            f"{path} is a single array; give it with --input, and its labels with --target"
        )
    elif arrays := list_folder(path) if path.is_dir() else list_archive(path):
        return _from_arrays(path, arrays)
    elif path.is_dir() and (parts := split_folders(path)):
        held_out = Data.open(parts[1]) if len(parts) > 1 else None
        return _open_path(parts[0], None)._replace(validation=held_out)
    elif path.is_dir() and class_folders(path):
        columns = open_images(path)
    else:
        raise DataError(f"{path} has neither x.npy and y.npy nor a subfolder of pictures per class")
    return Contents([Entry(None, columns[0])], [Entry(None, columns[1])])


def _from_arrays(path: Path, arrays: Mapping[str, Opener]) -> Contents:
    folded = {name.casefold(): opener for name, opener in arrays.items()}
    if len(folded) < len(arrays):
        raise DataError(f"{path} has names that differ only in letter case: {', '.join(arrays)}")

    def pair(candidates: Sequence[tuple[str, str]]) -> list[Column]:
        for x, y in candidates:
            if (x in folded) != (y in folded):
                raise DataError(
                    f"{path} has {x if x in folded else y} but not {y if x in folded else x}"
                )
            if x in folded:
                return [folded[x](), folded[y]()]
        return []

    training, validation = pair(_TRAINING_NAMES), pair(_VALIDATION_NAMES)
    if not training and not validation:
        raise DataError(f"{path} needs x and y, or x_train and y_train; it has {', '.join(arrays)}")
    x, y = training or validation
    held_out = Data(validation[0], validation[1]) if training and validation else None
    return Contents([Entry(None, x)], [Entry(None, y)], held_out)
