"""The interface of a data format: how a path given as `--data` is recognised and read.

A format reads the path into `Column`s. Each is one input or target of all samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ..kernels.arrays import Shape
from .columns import Column
from .folders import is_excluded, list_files, list_subfolders

_Result = TypeVar("_Result")

DataKind = str | None
"""The kind of data that a model suggests, since the same files can often be read in several ways.

The built-in formats know "boxes", "crops" (a sample for each object with keypoints), "masks",
"audio" and the `TEXT_KINDS`. A task may suggest a kind of its own, which they treat like None.
"""

TEXT_KINDS = ("text", "corpus", "prompts")
"""Labelled texts, a language model's training data, and prompts for it to answer."""

ColumnKey = str | int | None
"""A table's column as the user chose it: by name, by position, or None if they chose none."""

SUPPORTED_DATA = "--data takes an .npz, CSV or JSONL file, or a folder of arrays, images or audio"

MAX_NAMED_FILES = 5


class WindowHints(NamedTuple):
    """The model input that a table's rows may have to be grouped into windows for."""

    shape: Shape  # Of one sample, without axes of length 1.
    columns: Sequence[str] = ()  # The names of the columns that the model was trained on.
    sample: Literal["window", "recording", "file"] = "window"  # What one sample is.


class FormatHints(NamedTuple):
    """What is known before a path is read: the user's choice of columns, and the model's needs."""

    label_column: ColumnKey = None
    text_column: ColumnKey = None
    expected: DataKind = None
    ignored_columns: Sequence[str | int] = ()
    excluded: Sequence[str] = ()  # Patterns of files and folders to leave out.
    windows: WindowHints | None = None

    @property
    def selects_columns(self) -> bool:
        """Whether the user chose a column, which implies that the data is a table."""
        return self.label_column is not None or self.text_column is not None


class LeftOut(NamedTuple):
    """Some files, rows or columns that are not used."""

    message: str  # A sentence that names them and gives the reason. It has no full stop.
    files: Sequence[Path] = ()
    is_warning: bool = False  # Whether the user may well have meant them to be used.
    is_test_split: bool = False


def leave_out(files: Sequence[Path], reason: str, is_warning: bool = False) -> list[LeftOut]:
    """Return the entry for unused files, or nothing if there are none."""
    if not files:
        return []
    listing = ", ".join(map(str, files[:MAX_NAMED_FILES]))
    if len(files) > MAX_NAMED_FILES:
        listing += ", ..."
    subject = "1 file is" if len(files) == 1 else f"{len(files):,} files are"
    return [LeftOut(f"{subject} left out ({listing}): {reason}", files, is_warning)]


def leave_out_test_split(files: Sequence[Path]) -> list[LeftOut]:
    """Return the entry for a test split that is not used, because there is a validation split."""
    entries = leave_out(files, "the test split; `eval` measures it")
    return [entry._replace(is_test_split=True) for entry in entries]


def leave_out_columns(table: Path, names: Sequence[str]) -> list[LeftOut]:
    """Return the entry for a table's unused columns or fields, or nothing if there are none."""
    if not names:
        return []
    listing = ", ".join(f"'{name}'" for name in names)
    subject = "1 column is" if len(names) == 1 else f"{len(names):,} columns are"
    return [LeftOut(f"{subject} not used in {table}: {listing}")]


class Splits(NamedTuple):
    """The columns of a dataset, and what they leave out.

    Each split is an input column and, if it has one, a target column. `validation` is empty if the
    dataset has no validation split of its own. Each column lists its files in `paths`.
    """

    train: Sequence[Column]
    validation: Sequence[Column] = ()
    no_targets_message: str = ""  # The error to show if targets are needed and `train` has none.
    left_out: Sequence[LeftOut] = ()
    other_files: Sequence[Path] = ()  # Files that were read but hold no samples, such as a legend.


class DataPath:
    """A file or folder that is being opened. The same object is offered to each format in turn."""

    def __init__(
        self,
        path: Path,
        hints: FormatHints,
        read_any_format: Callable[["DataPath"], Splits],
        root: Path | None = None,
    ) -> None:
        """`root` is the path that the user gave, if this one lies within it."""
        self.path = path
        self.hints = hints
        self.is_folder = path.is_dir()
        self.suffix = path.suffix.lower()
        self._root = root or path
        self._read_any_format = read_any_format
        self._cache: dict[object, Any] = {}

    @cached_property
    def _all_files(self) -> list[Path]:
        return list_files(self.path) if self.is_folder else []

    @cached_property
    def files(self) -> list[Path]:
        """A folder's files at any depth, sorted, without hidden and excluded ones."""
        return [path for path in self._all_files if not self.is_excluded(path)]

    @property
    def excluded_files(self) -> list[Path]:
        return [path for path in self._all_files if self.is_excluded(path)]

    def is_excluded(self, path: Path, root: Path | None = None) -> bool:
        return is_excluded(path, root or self._root, self.hints.excluded)

    def list_subfolders(self, folder: Path) -> list[Path]:
        """Return the folders directly inside `folder`, sorted, without excluded ones."""
        return [path for path in list_subfolders(folder) if not self.is_excluded(path)]

    def get_names(self, file: Path) -> list[str]:
        """Return the names of the folders down to a file, and its own without the suffix."""
        return [*file.relative_to(self.path).parts[:-1], file.stem]

    @property
    def may_be_media_folder(self) -> bool:
        """Whether this is a folder, and the hints ask for neither a table nor texts."""
        return self.is_folder and not self.hints.selects_columns and self.hints.expected != "text"

    def cached(self, compute: Callable[["DataPath"], _Result]) -> _Result:
        """Return `compute(self)`, computed once, so that `matches` and `read` share slow work."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return cast(_Result, self._cache[compute])

    def read_path(self, path: Path) -> Splits:
        """Read a file or folder within this one, in whichever format it has."""
        return self._read_any_format(DataPath(path, self.hints, self._read_any_format, self._root))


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

    A format for folders sets each column's `paths`, and puts the files that it skips on purpose in
    `Splits.left_out`. Other unread files that look like the samples stop the run.
    """

    @abstractmethod
    def matches(self, data: DataPath) -> bool:
        """Return whether the path, which exists, is in this format, given `data.hints`.

        The first format that matches reads the path. Raise `DataError` only for files that are
        clearly in this format and damaged, because no later format is then tried.
        """

    def count_annotated_images(self, data: DataPath) -> int | None:
        """Return how many images of a folder that matches have annotations in this format.

        One folder may hold annotations in several formats, and the one that covers most images
        reads it. Formats that do not compete in this way return None.
        """
        return None

    @abstractmethod
    def read(self, data: DataPath) -> Splits:
        """Read a path that `matches` accepted. Raise `DataError`, naming the file, on bad data."""
