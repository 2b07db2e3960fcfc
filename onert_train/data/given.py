"""`Data`: where a run's samples come from."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..errors import DataError
from ..files import PathLike
from ..graph.ir import show
from ..kernels.arrays import Array
from .arrays import Opener, list_archive, list_folder, open_array
from .columns import ArrayColumn, Column, Demand, Entry, Fetched, of_numbers
from .images import class_folders, open_images, split_folders
from .inputs import Numbers
from .samples import Indexable, Samples
from .tables import read_numbers, read_table

Given = Array | PathLike | Column
Sources = Given | Mapping[str, Given] | Sequence[Given | tuple[str | None, Given]]
Weights = Array | Sequence[float] | PathLike | None

_TRAINING_NAMES = (("x", "y"), ("x_train", "y_train"), ("train_x", "train_y"))
_VALIDATION_NAMES = (
    ("val_x", "val_y"),
    ("x_val", "y_val"),
    ("x_test", "y_test"),
    ("test_x", "test_y"),
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class Contents(NamedTuple):
    """What a `Data` holds, with its files opened."""

    inputs: Sequence[Entry] = ()
    targets: Sequence[Entry] = ()
    validation: "Data | None" = None  # The part that the files themselves hold out.
    fetch: Callable[[Array], Fetched] | None = None
    sample_weights: Column | None = None


class Request(NamedTuple):
    """What a `Data` was given. Nothing is opened for it."""

    input_count: int
    target_names: Sequence[str | None]
    validation: "Data | None"
    mean: Numbers
    std: Numbers


class Data:
    """Samples for a model. Files are opened when a run needs them.

    `inputs` and `targets` are each an array or the path of an .npy file, a list of them in the
    model's order, or a dictionary by name. Axis 0 counts samples. Inputs of real numbers become
    `(x - input_mean) / input_std`, with one value or one per channel. `sample_weights` has a
    number for each sample, or is the path of a file of them.
    """

    def __init__(
        self,
        inputs: Sources,
        targets: Sources = (),
        *,
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        sample_weights: Weights = None,
    ) -> None:
        self._inputs, self._targets = _named(inputs), _named(targets)
        self._sample_weights = sample_weights
        names = [name for name, _ in self._targets]
        self._request = Request(len(self._inputs), names, validation, input_mean, input_std)
        self._open: Callable[[], Contents] = Contents

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        label_column: str | int | None = None,
        inputs: Sources = (),
        targets: Sources = (),
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        sample_weights: Weights = None,
    ) -> Self:
        """A folder or .npz file with `x` and `y`, a folder of pictures per class, or a CSV file.

        `inputs` and `targets` add what a model needs beyond that one pair.
        """
        data = cls(
            inputs, targets, validation=validation, input_mean=input_mean, input_std=input_std
        )
        return data._led_by(partial(_open_path, Path(path), label_column), [None], sample_weights)

    @classmethod
    def from_samples(
        cls,
        samples: Indexable,
        *,
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        sample_weights: Weights = None,
    ) -> Self:
        """Anything with a length whose `samples[i]` is `(inputs, targets)`, as a PyTorch dataset.

        Each side is an array, a tuple of them or a dictionary by name, without an axis for samples.
        """
        data = cls((), validation=validation, input_mean=input_mean, input_std=input_std)
        made = Samples(samples)
        return data._led_by(partial(_open_samples, made), made.target_names(), sample_weights)

    def _led_by(
        self, opener: Callable[[], Contents], names: Sequence[str | None], weights: Weights
    ) -> Self:
        self._open, self._sample_weights = opener, weights
        self._request = self._request._replace(
            input_count=len(self._inputs) + 1, target_names=[*names, *self._request.target_names]
        )
        return self

    @cached_property
    def _contents(self) -> Contents:
        opened = self._open()
        return opened._replace(
            inputs=[*opened.inputs, *_entries(self._inputs, "input")],
            targets=[*opened.targets, *_entries(self._targets, "target")],
            sample_weights=_open_weights(self._sample_weights),
        )


def request_of(data: Data) -> Request:
    return data._request


def contents_of(data: Data) -> Contents:
    return data._contents


def validation_of(data: Data) -> Data | None:
    return request_of(data).validation or contents_of(data).validation


def _open_samples(samples: Samples) -> Contents:
    return Contents(*samples.open(), fetch=samples.fetch)


def _open_weights(given: Weights) -> Column | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        column: Column = ArrayColumn(np.asarray(given), "the array of sample weights")
    elif Path(given).suffix.lower() in _TABLE_SUFFIXES:
        column = read_numbers(Path(given))
    else:
        column = open_array(Path(given))
    if not column.shape or math.prod(column.shape[1:]) != 1:
        raise DataError(f"{column.origin} is {show(column.shape)}; give one weight per sample")
    return of_numbers(column).checked(Demand(lambda w: w < 0, "but no weight may be negative"))


def _named(sources: Sources) -> list[tuple[str | None, Given]]:
    if isinstance(sources, Mapping):
        return list(sources.items())
    if isinstance(sources, np.ndarray | np.generic | str | os.PathLike | Column):
        return [(None, sources)]
    return [source if isinstance(source, tuple) else (None, source) for source in sources]


def _entries(sources: Sequence[tuple[str | None, Given]], side: str) -> list[Entry]:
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
