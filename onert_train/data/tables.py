"""Reads a table of features and one label column.

What could be read in two ways is refused, with the line and the value.
"""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from .cells import SAMPLE_ROWS, THOUSANDS, Cells, as_number, is_number, read_lines, require_decoded
from .columns import ArrayColumn, Column, reading

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
LABEL_NAMES = ("label", "labels", "class", "target")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # How pandas and R head their row numbers.


def read_table(path: Path, label_column: str | int | None) -> list[ArrayColumn]:
    """Returns the features and, if it has a column for them, the labels."""
    with reading(path):
        try:
            return _Table(path, label_column).columns()
        except csv.Error as error:
            raise DataError(f"{path} is not CSV text ({error})") from None


def no_labels(path: object) -> str:
    return f"{path}: say which column holds the labels, with --label-column"


def read_numbers(path: Path) -> ArrayColumn:
    """A text file with one number a line, below a header if it has one."""
    cells = read_lines(path)
    for position, (line, cell) in enumerate(list(cells.items())):
        if position == 0 and not any(map(str.isdigit, cell)):
            del cells[line]
        elif not is_number(cell) or ("," in cell and THOUSANDS.fullmatch(cell)):
            raise DataError(f"{path}, line {line} has '{cell:.40}', which is not one plain number")
    return _column(np.array(list(map(as_number, cells.values()))), path, list(cells))


def in_order_of(names: Sequence[str], column: Column) -> Column:
    """A table's features in the order that an earlier table's header had."""
    wanted, own = ([name.casefold() for name in header] for header in (names, column.names))
    if all(a == b or (a not in own and b not in wanted) for a, b in zip(wanted, own, strict=False)):
        return column
    if sorted(wanted) != sorted(own) or len(set(own)) < len(own):
        raise DataError(
            f"{column.origin} has the columns {', '.join(column.names)}, which cannot be matched "
            f"with the training data's {', '.join(names)}"
        )
    values = column.whole()[:, list(map(own.index, wanted))]
    return ArrayColumn(np.ascontiguousarray(values), column.origin, getattr(column, "lines", None))


def _column(values: Array, path: Path, lines: Sequence[int] | Array) -> ArrayColumn:
    column = ArrayColumn(values, str(path), lines)
    column.paths = [path]
    return column


class _Table:
    def __init__(self, path: Path, label_column: str | int | None) -> None:
        self.path, self.label_column, self.cells = path, label_column, Cells(path)
        sample = list(islice(self.cells.rows(), SAMPLE_ROWS))
        if not sample:
            raise DataError(f"{path} has no rows")
        self.width = Counter(_filled(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
        # Titles and the header hold words where samples hold numbers.
        lead = next((i for i, (_, cells) in enumerate(sample) if self._is_sample(cells)), None)
        if lead is None:
            raise DataError(
                f"{path} has no row of numbers in its first {SAMPLE_ROWS} lines; for texts, give "
                "--text-column"
            )
        self.first_line, self.sample = sample[lead][0], [cells for _, cells in sample[lead:]]
        # R's write.table leaves out the cell above its row numbers.
        above = [[""] * (2 < len(c) + 1 == self.width) + c for _, c in sample[:lead]]
        headers = [cells[: self.width] for cells in above if _filled(cells) == self.width]
        self.header = headers[-1] if headers else []

    def _is_sample(self, cells: Sequence[str]) -> bool:
        """A damaged first sample must not pass for a header, so a few numbers are enough."""
        numbers = sum(map(is_number, cells))
        words = {cell.casefold() for cell in cells if not is_number(cell)}
        if words & {*LABEL_NAMES, str(self.label_column).casefold()}:  # Such as label,0,1,2.
            return False
        if _filled(cells) < self.width:
            return numbers * 2 > len(list(filter(None, cells)))
        return numbers > 0 and list(cells[:3]) != ["", "0", "1"]

    def _label_position(self) -> int | None:
        wanted, names = self.label_column, [name.casefold() for name in self.header]
        if wanted is None:
            usual = [i for i, name in enumerate(names) if name in LABEL_NAMES]
            features = (
                c
                for row in self.sample[:1]
                for i, c in enumerate(row)
                if c and not self._is_index(i)
            )
            if len(usual) > 1 or not (usual or all(map(is_number, features))):
                raise DataError(no_labels(self.path))
            return next(iter(usual), None)
        found = {i for i, name in enumerate(names) if name == str(wanted).casefold()}
        if re.fullmatch(r"-?\d+", str(wanted)) and -self.width <= int(wanted) < self.width:
            found.add(int(wanted) % self.width)
        if len(found) == 1:
            return found.pop()
        if any("\N{REPLACEMENT CHARACTER}" in name for name in self.header):
            raise DataError(f"{self.path} has a header that is not UTF-8; save it as that")
        known = f", named {', '.join(self.header)}" if self.header else " and no header"
        raise DataError(
            f"{self.path} has no single column '{wanted}': it has columns 0 to {self.width - 1}"
            f"{known}"
        )

    def _is_index(self, position: int) -> bool:
        """Row numbers or names: among the first columns, without a name and without fractions."""
        cells = (row[position] for row in self.sample if len(row) > position)
        is_unnamed = self.header and all(map(_UNNAMED.fullmatch, self.header[: position + 1]))
        return bool(is_unnamed) and all(c.isdigit() or not is_number(c) for c in cells)

    def columns(self) -> list[ArrayColumn]:
        position = self._label_position()
        kept = [i for i in range(self.width) if i != position and not self._is_index(i)]
        numbers, lines, labels = array("f"), array("q"), []
        for line, cells in self.cells.rows():
            if line < self.first_line:
                continue
            if len(cells) < self.width or _filled(cells) > self.width:
                raise DataError(
                    f"{self.path}, line {line} has {_filled(cells)} columns, but most have "
                    f"{self.width}"
                )
            labels.append(
                "" if position is None else require_decoded(cells[position], self.path, line)
            )
            numbers.extend(self.cells.numbers(line, [cells[i] for i in kept]))
            lines.append(line)
        values = np.frombuffer(numbers, np.float32).reshape(len(lines), -1)
        if not self.header and _starts_like_a_header(values[:SAMPLE_ROWS], labels):
            raise DataError(
                f"{self.path}, line {self.first_line} ({', '.join(self.sample[0][:3])} ...) may be "
                "a header of numbers or a sample. Name the label column 'label' in it, or put a "
                "header above it"
            )
        rows = np.frombuffer(lines, np.int64)
        parts = [values] if position is None else [values, self._labels(labels, lines)]
        columns = [_column(part, self.path, rows) for part in parts]
        self.cells.require_certain_marks()
        columns[0].names = [self.header[i] for i in kept] if self.header else ()
        return columns

    def _labels(self, cells: list[str], lines: Sequence[int]) -> Array:
        numeric, numbered = sum(map(is_number, cells)), zip(lines, cells, strict=True)
        for line, cell in zip(lines, cells, strict=True):
            if cell.casefold() in MISSING or (numeric * 2 > len(cells) and not is_number(cell)):
                raise DataError(f"{self.path}, line {line} has '{cell}' as its label")
        if cells[-1].casefold().rstrip(":") in _SUMMARIES and cells.count(cells[-1]) == 1:
            raise DataError(f"{self.path}, line {lines[-1]} is a '{cells[-1]}' row, not a sample")
        if numeric < len(cells):
            return np.array(cells)
        return np.array([self.cells.numbers(line, [cell])[0] for line, cell in numbered])


def _starts_like_a_header(values: Array, labels: Sequence[str]) -> bool:
    """Column numbers, times and wavelengths run one way, and mostly in equal steps."""
    if min(values.shape) < 2:
        return False
    with np.errstate(all="ignore"):
        steps = np.diff(values, axis=1)
        is_even = (steps[:, 0] > 0) & np.isclose(steps, steps[:, :1], rtol=1e-3).all(axis=1)
    if values.shape[1] < 4:  # So few values run evenly by chance, but not in whole numbers alone.
        is_even &= (values == np.rint(values)).all(axis=1) & (values[:, 0] <= 1)
        is_even[0] &= np.mean(values[1:] != np.rint(values[1:])) >= 0.5
    counts = Counter(labels)
    is_lone_word = counts.pop(labels[0]) == 1 and not is_number(labels[0])
    runs_one_way = abs(np.sign(steps[0]).sum()) == steps.shape[1]
    return bool(
        (is_even[0] and not is_even[1:].any())
        or (is_lone_word and runs_one_way and min(counts.values()) > 1)
    )


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max(i for i, cell in enumerate(cells) if cell) + 1
