"""Reads a CSV file of readings into recordings."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array
from ..base import FormatHints, LeftOut, leave_out_columns
from ..columns import require_numeric
from ..tabular.numbers import is_number, parse_number
from ..tabular.numeric_table import NumericTable
from .recording import Recording, is_channel, is_group_column, is_person_column, is_time_column

_LABEL_NAMES = ("activity", "gesture")  # Beyond those of any table.


class RecordingTable:
    """A table whose rows are readings in time. Only its first rows are read at first."""

    def __init__(self, path: Path, hints: FormatHints) -> None:
        assert hints.windows is not None
        self._path = path
        self._table = NumericTable(path, hints, _LABEL_NAMES)
        header = self._table.header
        label = self._table.find_named_label()
        self._time_columns = [i for i, name in enumerate(header) if is_time_column(name)]
        self._group_columns = [
            i
            for i, name in enumerate(header)
            if is_group_column(name) and i not in (label, *self._table.ignored)
        ]
        trained = {name.casefold() for name in hints.windows.columns}
        others = [
            i
            for i, name in enumerate(header)
            if not (is_channel(name) or name.casefold() in trained or i == label)
        ]
        self._unused: list[int] = []
        if trained and trained <= set(map(str.casefold, header)):
            self._unused = [
                i
                for i, name in enumerate(header)
                if name.casefold() not in trained
                and i not in (label, *others, *self._table.ignored)
            ]
        self._table.ignored |= {*others, *self._unused}
        self.num_channels = len(self._table.list_feature_positions())
        self.num_columns = self.num_channels + len(others)

    def read(
        self, window: int, splits_labels: bool, splits_blocks: bool
    ) -> tuple[list[Recording], list[LeftOut]]:
        """Return the recordings. One ends where a column such as `subject` changes.

        The flags also end one where the label changes, and at empty lines between blocks of rows.
        """
        splits = self._table.read()
        readings, *labels = splits.train
        values = require_numeric(readings).read_all()
        lines = np.asarray(readings.lines)
        names = _to_names(labels[0].read_all()) if labels else None
        groups = self._read_keys(self._group_columns)
        # All trials of a person stay on one side of a split.
        persons = [i for i in self._group_columns if is_person_column(self._table.header[i])]
        split_keys = self._read_keys(persons) if persons else groups
        ends = {len(values), *(_find_block_ends(lines, window) if splits_blocks else ())}
        for keys in names if splits_labels else None, groups:
            if keys is not None:
                ends.update((np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist())
        bounds = [0, *sorted(ends)]
        times = self._read_times(len(values))
        steps = np.diff(times)
        if np.count_nonzero(steps < 0) > len(steps) / 2:
            raise DataError(f"the times in {self._path} run backwards; put the oldest row first")
        recordings = [
            Recording(
                self._path,
                values[start:stop],
                tuple(readings.names),
                times[start:stop],
                lines[start:stop] if len(bounds) > 2 else None,
                None if names is None else str(names[start]),
                None if split_keys is None else str(split_keys[start]),
            )
            for start, stop in pairwise(bounds)
        ]
        unused = [self._table.header[position] for position in self._unused]
        return recordings, [*splits.left_out, *leave_out_columns(self._path, unused)]

    def _read_keys(self, positions: Sequence[int]) -> Array | None:
        """Return the cells of these columns as one text for each row."""
        if not positions:
            return None
        return np.array(list(map("\n".join, self._table.read_cells(positions))))

    def _read_times(self, count: int) -> Array:
        """Return the first column of times if it holds numbers, or else the rows' numbers."""
        if self._time_columns:
            cells = [cell for (cell,) in self._table.read_cells(self._time_columns[:1])]
            if all(map(is_number, cells)):
                return np.array(list(map(parse_number, cells)))
        return np.arange(count)


def _to_names(labels: Array) -> Array:
    return labels if labels.dtype.kind == "U" else np.char.mod("%.15g", labels)


def _find_block_ends(lines: Array, window: int) -> Sequence[int]:
    """Return the rows before which empty lines end a block. A stray empty line ends none."""
    gaps = np.flatnonzero(np.diff(lines) > 1) + 1
    usual = np.median(np.diff([0, *gaps, len(lines)]))
    if usual < window / 2:
        return []
    shortest = min(usual, window)
    ends = [0]
    for gap in gaps.tolist():
        if min(gap - ends[-1], len(lines) - gap) >= shortest:
            ends.append(gap)
    return ends[1:]
