"""`Dataset`: the samples of one run, opened for one kind of model.

A `Column` is one input or target of all samples, such as the images or their labels. A
`NamedColumn` adds the name of the model's input or output that it is for.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from ..files import PathLike
from ..kernels.arrays import Array
from ..messages import Notifier
from ..settings import FrontendName, Interpolation, ResizeMode, Settings
from .base import DataKind, LeftOut, WindowHints
from .columns import Column, FetchedSamples, NamedColumn
from .folders import list_files
from .labels import read_labels
from .scaling import ChannelValues

LabelSource = Sequence[str] | PathLike | None
_FileStamp = tuple[int, int, int]  # The inode, size and time of the last change.


@dataclass(frozen=True, eq=False)
class DataOptions:
    """How the user wants samples prepared. None leaves a choice to the model's metadata."""

    mean: ChannelValues = None
    std: ChannelValues = None
    has_pixel_range: bool | None = None  # Whether the mean and std come from `--input-range`.
    resize: ResizeMode | None = None
    interpolation: Interpolation | None = None
    labels: LabelSource = None
    tokenizer: Path | None = None
    sequence_length: int | None = None
    sample_rate: int | None = None
    frontend: FrontendName | None = None
    noise: Path | None = None

    def list_noise_files(self) -> list[Path]:
        """Return the files of `--noise`, which is a folder or one file."""
        if self.noise is None:
            return []
        return list_files(self.noise) if self.noise.is_dir() else [self.noise]

    @property
    def has_scaling(self) -> bool:
        return self.mean is not None or self.std is not None


@dataclass(frozen=True, eq=False)
class Contents:
    """The opened columns of a dataset."""

    inputs: Sequence[NamedColumn] = ()
    targets: Sequence[NamedColumn] = ()
    sample_weights: Column | None = None
    validation: "Dataset | None" = None  # The split that the files themselves hold out.
    # Reads the samples at these indices from a user's dataset object (`Data.from_samples`).
    fetch: Callable[[Array], FetchedSamples] | None = None
    no_targets_reason: str = ""  # The error message if targets are needed and the files have none.
    left_out: Sequence[LeftOut] = ()
    # Opens the test split, if the files hold one out beside their validation split.
    open_test_split: Callable[[], "Contents"] | None = None

    def columns(self) -> list[Column]:
        columns = [column for _, column in (*self.inputs, *self.targets)]
        if self.sample_weights is not None:
            columns.append(self.sample_weights)
        return columns


class LazyContents:
    """Opens files on first use, so that a model that cannot run is refused before that."""

    def __init__(self, open_contents: Callable[[], Contents] = Contents) -> None:
        self._open_contents = open_contents
        self._contents: Contents | None = None
        self._stamps: dict[Path, _FileStamp] = {}

    def get(self) -> Contents:
        if self._contents is None:
            self._contents = self._open_contents()
            self._stamps = _stamp_files(self._contents)
        return self._contents

    def is_stale(self) -> bool:
        """Return whether a file has been written or replaced since it was opened."""
        if self._contents is None:
            return False
        validation = self._contents.validation
        if validation and validation.contents.is_stale():
            return True
        return not _stamp_files(self._contents).items() <= self._stamps.items()


def _stamp_files(contents: Contents) -> dict[Path, _FileStamp]:
    """Return the inode, size and modification time of each file that holds a whole column.

    Columns with a file per sample are left out, because checking them would be slow.
    """
    stamps = {}
    for column in contents.columns():
        if len(column.paths) == 1 and column.paths[0].is_file():
            status = column.paths[0].stat()
            stamps[column.paths[0]] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return stamps


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """An immutable set of input and target columns. `Data.load` makes one.

    Reading a field opens no file; the properties do.
    """

    # The kind of data that the model takes, such as "boxes" or "text", or None if that is unknown.
    # It decides how files are read that several formats could read.
    kind: DataKind = None
    windows: WindowHints | None = None  # The model's input, if it could take sensor recordings.
    options: DataOptions = DataOptions()
    input_count: int = 0
    target_names: Sequence[str | None] = ()  # None for a target that is given by position.
    explicit_validation: "Dataset | None" = None  # From `--validation-data`.
    contents: LazyContents = field(default_factory=LazyContents)

    @property
    def inputs(self) -> Sequence[NamedColumn]:
        return self.contents.get().inputs

    @property
    def targets(self) -> Sequence[NamedColumn]:
        return self.contents.get().targets

    @property
    def first_target(self) -> Column | None:
        return self.targets[0].column if self.targets else None

    @property
    def sample_weights(self) -> Column | None:
        return self.contents.get().sample_weights

    @property
    def fetch(self) -> Callable[[Array], FetchedSamples] | None:
        return self.contents.get().fetch

    @property
    def no_targets_reason(self) -> str:
        """Why files that could have had targets have none. It is empty if there are targets."""
        return "" if self.targets else self.contents.get().no_targets_reason

    @property
    def validation(self) -> "Dataset | None":
        """The user's validation data, or else the split that the files hold out."""
        return self.explicit_validation or self.contents.get().validation

    def open_test_split(self) -> "Dataset | None":
        """Return the test split that the files hold beside a validation split, if there is one."""
        open_contents = self.contents.get().open_test_split
        if open_contents is None:
            return None
        return replace(self, explicit_validation=None, contents=LazyContents(open_contents))

    def validation_for(self, settings: Settings) -> "Dataset | None":
        """Return the validation data, unless `--validation-split` takes its place."""
        return None if settings.validation_split else self.validation

    def report_left_out(self, notifier: Notifier, with_test_split: bool = True) -> None:
        """Name the files, rows and columns that are not used, also in the validation data."""
        for entry in self.contents.get().left_out:
            if entry.is_test_split and not with_test_split:
                continue
            report = notifier.warn if entry.is_warning else notifier.info
            report(f"{entry.message}.")
        if self.explicit_validation:
            self.explicit_validation.report_left_out(notifier)

    def read_class_names(self) -> list[str]:
        """Return the names that the user gave with `--labels`."""
        labels = self.options.labels
        if isinstance(labels, str | os.PathLike):
            return read_labels(Path(labels))
        return [] if labels is None else list(map(str, labels))

    def with_options_of(self, other: "Dataset") -> "Dataset":
        """Return this dataset with the options of `other` where it has none of its own."""
        missing = [f.name for f in fields(DataOptions) if getattr(self.options, f.name) is None]
        inherited = {name: getattr(other.options, name) for name in missing}
        return replace(self, options=replace(self.options, **inherited))

    def list_test_files(self) -> list[Path]:
        """Return the files of a test split that training leaves out."""
        entries = self.contents.get().left_out
        return [path for entry in entries if entry.is_test_split for path in entry.files]

    def list_files(self) -> Iterator[Path]:
        """Yield every file that this dataset and its validation data read."""
        contents = self.contents.get()
        for column in contents.columns():
            yield from column.paths
        if isinstance(self.options.labels, str | os.PathLike):
            yield Path(self.options.labels)
        if self.options.tokenizer:
            yield self.options.tokenizer
        yield from self.options.list_noise_files()
        for validation in (self.explicit_validation, contents.validation):
            if validation:
                yield from validation.list_files()
