"""The interface of a data format: how a path given as `--data` is recognised and read.

A format reads the path into `Column`s. Each is one input or target of all samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from .columns import Column

_Result = TypeVar("_Result")

DataKind = str | None
"""The kind of data that a model suggests, since the same files can often be read in several ways.

The built-in formats know "boxes", "masks", "audio", "text" and "corpus". A task may suggest a
kind of its own, which they treat like None: no suggestion.
"""

ColumnKey = str | int | None
"""A table's column as the user chose it: by name, by position, or None if they chose none."""

SUPPORTED_DATA = "--data takes an .npz, CSV or JSONL file, or a folder of arrays, images or audio"


class FormatHints(NamedTuple):
    """What is known before a path is read: the user's choice of columns, and the model's needs."""

    label_column: ColumnKey = None
    text_column: ColumnKey = None
    expected: DataKind = None

    @property
    def selects_columns(self) -> bool:
        """Whether the user chose a column, which implies that the data is a table."""
        return self.label_column is not None or self.text_column is not None


class Splits(NamedTuple):
    """The columns of a dataset. Each split is an input column and, if it has one, a target column.

    `validation` is None or empty if the dataset has no validation split of its own. It may also be
    a path, which is opened as a dataset when it is needed.
    """

    train: Sequence[Column]
    validation: Sequence[Column] | Path | None = None
    no_targets_message: str = ""  # The error to show if targets are needed and `train` has none.


class DataPath:
    """A file or folder that is being opened. The same object is offered to each format in turn."""

    def __init__(
        self,
        path: Path,
        hints: FormatHints,
        read_any_format: Callable[["DataPath"], Splits],
        config_file: Path | None = None,
    ) -> None:
        self.path = path
        self.hints = hints
        self.config_file = config_file  # The file describing this folder, if the user named it.
        self.is_folder = path.is_dir()
        self.suffix = path.suffix.lower()
        self._read_any_format = read_any_format
        self._cache: dict[object, Any] = {}

    @property
    def may_be_media_folder(self) -> bool:
        """Whether this is a folder, and the hints ask for neither a table nor texts."""
        return self.is_folder and not self.hints.selects_columns and self.hints.expected != "text"

    def cached(self, compute: Callable[["DataPath"], _Result]) -> _Result:
        """Return `compute(self)`, computed once, so that `matches` and `read` share slow work."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return cast(_Result, self._cache[compute])

    def read_folder(
        self, folder: Path, expected: DataKind, config_file: Path | None = None
    ) -> Splits:
        """Read another folder in whichever format it has, for a format that only points to data."""
        hints = FormatHints(expected=expected)
        return self._read_any_format(DataPath(folder, hints, self._read_any_format, config_file))


class DataFormat(ABC):
    """One way to store a dataset in a file or folder.

    To add a format, implement `matches` and `read`. Then add an instance to `FORMATS` in
    `registry.py` or, from outside the package, pass one to `register_format`:

        class RawBytes(DataFormat):
            def matches(self, data: DataPath) -> bool:
                return data.suffix == ".bytes"

            def read(self, data: DataPath) -> Splits:
                rows = np.fromfile(data.path, np.uint8).reshape(-1, 9)
                inputs = ArrayColumn(rows[:, :8], str(data.path))
                labels = ArrayColumn(rows[:, 8], str(data.path))
                return Splits(train=[inputs, labels])
    """

    @abstractmethod
    def matches(self, data: DataPath) -> bool:
        """Return whether the path, which exists, is in this format, given `data.hints`.

        The first format that matches reads the path. Raise `DataError` only for files that are
        clearly in this format and damaged, because no later format is then tried.
        """

    @abstractmethod
    def read(self, data: DataPath) -> Splits:
        """Read a path that `matches` accepted. Raise `DataError`, naming the file, on bad data."""
