"""The data format of sensor recordings: finds their files, classes and splits."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...graph.ir import format_shape
from ..base import DataFormat, DataPath, LeftOut, Splits, leave_out
from ..columns import ClassNameColumn, Column
from ..edge_impulse import list_label_files, read_sample_labels
from ..folders import MEDIA_SUFFIXES, filter_by_suffix, normalize_accents
from ..splits import assign_splits, group_by_split
from ..tabular.records import CSV_SUFFIXES, TABLE_SUFFIXES, find_column
from .class_names import find_file_classes
from .column import RecordingColumn
from .edge_impulse import is_edge_impulse_recording, read_edge_impulse_recording
from .recording import Recording, count_window_rows
from .tables import RecordingTable


class RecordingsFormat(DataFormat):
    """Tables with a row per reading, for a model that takes several rows at once."""

    def matches(self, data: DataPath) -> bool:
        windows = data.hints.windows
        if not windows or data.hints.expected not in (None, "audio") or data.hints.text_column:
            return False
        files = data.cached(_list_files)
        if not files or filter_by_suffix(data.files, (*MEDIA_SUFFIXES, ".npy")):
            return False
        if is_edge_impulse_recording(files[0]):
            return True
        try:
            table = RecordingTable(files[0], data.hints)
        except DataError:  # The format that reads other tables explains it.
            return len({path.parent for path in files}) > 1 and _have_class_names(data, files)
        if math.prod(windows.shape) in (table.num_channels, table.num_columns):
            return False  # Each row is a sample.
        fits = count_window_rows(windows.shape, table.num_channels) is not None
        return fits or (len(files) > 1 and _have_class_names(data, files))

    def read(self, data: DataPath) -> Splits:
        files = data.cached(_list_files)
        reader = _Reader(data, files)
        parts = assign_splits(group_by_split(files, lambda path: _get_names(data, path)))
        if reader.keeps_recordings:
            parts = parts._replace(train=files, validation=(), left_out=())
        train = reader.read(parts.train)
        validation = reader.read(parts.validation) if parts.validation else ()
        message = (
            f"{data.path} has no classes. Put the recordings into a folder per class, or name a "
            "column with --label-column"
        )
        left_out = [*parts.left_out, *reader.left_out]
        return Splits(train, validation, message, left_out, list_label_files(data))


def _list_files(data: DataPath) -> list[Path]:
    files = data.files if data.is_folder else [data.path]
    tables = filter_by_suffix(files, CSV_SUFFIXES if data.is_folder else TABLE_SUFFIXES)
    return tables + list(filter(is_edge_impulse_recording, files))


def _get_names(data: DataPath, file: Path) -> list[str]:
    return data.get_names(file) if data.is_folder else [file.stem]


def _have_class_names(data: DataPath, files: Sequence[Path]) -> bool:
    """Return whether the files are not just a table for each split."""
    return max(map(len, group_by_split(files, lambda path: _get_names(data, path)).values())) > 1


class _Reader:
    """Reads the files of one dataset, and collects what it leaves out."""

    def __init__(self, data: DataPath, files: Sequence[Path]) -> None:
        assert data.hints.windows is not None
        self._data = data
        self._windows = data.hints.windows
        self.keeps_recordings = self._windows.sample != "window"
        self.left_out: list[LeftOut] = []
        self._own_labels: Mapping[Path, str | None] = {}  # For files that are one recording each.
        self._stem_labels: Mapping[Path, str] = {}
        self._doubt = ""
        if data.is_folder:
            names = find_file_classes(data, files)
            listed = read_sample_labels(data)
            self._own_labels = names.by_folder | listed
            self._stem_labels = names.by_stem
            self._doubt = "" if listed else names.doubt

    def read(self, files: Sequence[Path]) -> Sequence[Column]:
        """Return a column of these files' samples, and one of their classes if they have any."""
        recordings = [recording for path in files for recording in self._read_file(path)]
        if self.keeps_recordings:
            return [RecordingColumn(self._data.path, recordings, None)]
        window = self._find_window(recordings[0].path, recordings[0].values.shape[1])
        recordings = self._drop_short(recordings, window)
        self._warn_of_other_width(recordings, window)
        has_labels = any(recording.label for recording in recordings)
        if has_labels:
            unlabelled = [recording.path for recording in recordings if not recording.label]
            self.left_out += leave_out(unlabelled, "without a class", is_warning=True)
            recordings = [recording for recording in recordings if recording.label]
        column = RecordingColumn(self._data.path, recordings, window)
        if not has_labels:
            return [column]
        labels = np.array([normalize_accents(str(recording.label)) for recording in recordings])
        classes = ClassNameColumn(labels[column.owners], column.origin)
        classes.doubt = self._doubt
        return column, classes

    def _read_file(self, path: Path) -> list[Recording]:
        label = self._own_labels.get(path, self._stem_labels.get(path))
        if is_edge_impulse_recording(path):
            recordings = [self._drop_ignored_channels(read_edge_impulse_recording(path))]
            self._find_window(path, recordings[0].values.shape[1])
        else:
            table = RecordingTable(path, self._data.hints)
            window = self._find_window(path, table.num_channels)
            recordings, left_out = table.read(
                window,
                splits_labels=self._windows.sample != "file",
                splits_blocks=path not in self._own_labels,
            )
            self.left_out += left_out
        if any(recording.label for recording in recordings):
            self._doubt = ""  # A column names the classes, and not the path.
        return [recording._replace(label=recording.label or label) for recording in recordings]

    def _drop_ignored_channels(self, recording: Recording) -> Recording:
        """Apply `--ignore-column` to a file that is no table, and the model's own choice."""
        names = recording.names
        keys = self._data.hints.ignored_columns
        ignored = {find_column(recording.path, names, len(names), key) for key in keys}
        if self._windows.columns and set(self._windows.columns) <= set(names):
            ignored |= {i for i, name in enumerate(names) if name not in self._windows.columns}
        kept = [position for position in range(len(names)) if position not in ignored]
        return recording._replace(
            values=recording.values[:, kept], names=tuple(names[i] for i in kept)
        )

    def _find_window(self, path: Path, channels: int) -> int:
        if window := count_window_rows(self._windows.shape, channels):
            return window
        raise DataError(
            f"{path} has {channels} columns of readings, which do not fill windows for the "
            f"model's input of {format_shape(self._windows.shape)}. --ignore-column leaves one out"
        )

    def _warn_of_other_width(self, recordings: Sequence[Recording], window: int) -> None:
        """Warn if each recording would fill a flat input exactly, but with other columns."""
        (rows, channels), *others = {recording.values.shape for recording in recordings}
        size, *other_sizes = self._windows.shape
        if others or other_sizes or self._windows.columns or size % rows or not rows % window:
            return
        message = (
            f"each recording has {rows:,} rows, which would fill the model's input with "
            f"{size // rows} columns. They have {channels}, so a window is {window:,} rows; check "
            "that your app sends the same"
        )
        self.left_out.append(LeftOut(message, is_warning=True))

    def _drop_short(self, recordings: Sequence[Recording], window: int) -> list[Recording]:
        """Return the recordings that fill half a window. Most rows must be in those."""
        kept = [recording for recording in recordings if 2 * len(recording.values) >= window]
        short = [recording for recording in recordings if 2 * len(recording.values) < window]
        if not short:
            return kept
        if sum(len(r.values) for r in short) > sum(len(r.values) for r in kept):
            channels = short[0].values.shape[1]
            raise DataError(
                f"{short[0].location} is a recording of {len(short[0].values):,} rows, but the "
                f"model takes windows of {window:,} rows of {channels} columns. If each row is a "
                f"sample, it needs {window * channels:,} columns. If the rows of several subjects "
                "alternate, sort them by subject"
            )
        message = (
            f"{len(short):,} of {len(recordings):,} recordings are left out, such as "
            f"{short[0].location}: they are shorter than half a window of {window:,} rows"
        )
        self.left_out.append(LeftOut(message, [r.path for r in short], is_warning=True))
        return kept
