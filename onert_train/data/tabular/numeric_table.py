"""CSV tables with numeric features and at most one label column.

Anything that could be read in two ways is refused, with its line and value.
"""

import re
import sys
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array
from ..base import DataFormat, DataPath, FormatHints, Splits, leave_out_columns
from ..columns import ArrayColumn, Column
from ..text_files import read_lines, require_decoded
from ..unsupported import has_unsupported_suffix
from .csv_reader import SNIFFED_ROWS, CsvReader, Row
from .numbers import NumberParser, is_number, may_be_thousands, parse_number
from .records import (
    JSON_SUFFIXES,
    LABEL_COLUMN_NAMES,
    TABLE_SUFFIXES,
    describe_missing_label_column,
    find_column,
    is_file_name,
    is_missing_label,
    leave_out_lines,
)

_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "average", "mean")
_INDEX_HEADER = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # How pandas and R head their row numbers.


class NumericTableFormat(DataFormat):
    """A CSV file with one sample per row, whose features are numbers."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder or data.suffix in JSON_SUFFIXES or data.hints.text_column is not None:
            return False
        may_be_table = data.hints.selects_columns and not has_unsupported_suffix(data.path)
        if data.suffix not in TABLE_SUFFIXES and not may_be_table:
            return False
        # A text model takes a table of token ids too, but its table may just as well hold texts.
        return data.hints.expected != "text" or is_numeric_table(data)

    def read(self, data: DataPath) -> Splits:
        return data.cached(_read_path)


def is_numeric_table(data: DataPath) -> bool:
    """Return whether the whole file can be read as a numeric table."""
    try:
        data.cached(_read_path)
    except DataError:
        return False
    return True


def _read_path(data: DataPath) -> Splits:
    return read_table(data.path, data.hints)


def read_table(path: Path, hints: FormatHints) -> Splits:
    """Return a table's features and, if it has a column for them, its labels."""
    return NumericTable(path, hints).read()


def read_numbers(path: Path) -> ArrayColumn:
    """Read a text file with one number per line, below an optional header."""
    cells = read_lines(path)
    first_line = min(cells, default=None)
    if first_line is not None and not any(map(str.isdigit, cells[first_line])):
        del cells[first_line]
    for line, cell in cells.items():
        if not is_number(cell) or ("," in cell and may_be_thousands(cell)):
            raise DataError(f"{path}, line {line} has '{cell:.40}', which is not one plain number")
    return _make_column(np.array(list(map(parse_number, cells.values()))), path, list(cells))


def reorder_features(training_names: Sequence[str], column: Column) -> Column:
    """Return a table with its features in the order that the model was trained on."""
    expected = [name.casefold() for name in training_names]
    actual = [name.casefold() for name in column.names]
    if not expected or not actual or expected == actual:
        return column
    if sorted(expected) != sorted(actual) or len(set(actual)) < len(actual):
        raise DataError(
            f"{column.origin} has the columns {', '.join(column.names)}, which cannot be matched "
            f"with the training data's {', '.join(training_names)}. Rename them, leave others out "
            "with --ignore-column, or remove the header to read them in file order"
        )
    values = column.read_all()[:, [actual.index(name) for name in expected]]
    reordered = ArrayColumn(np.ascontiguousarray(values), column.origin, column.lines)
    reordered.names = training_names
    return reordered


def _make_column(values: Array, path: Path, lines: Sequence[int] | Array) -> ArrayColumn:
    column = ArrayColumn(values, str(path), lines)
    column.paths = [path]
    return column


class NumericTable:
    """A table's width, header and first sample, as detected from its first rows."""

    def __init__(self, path: Path, hints: FormatHints, label_names: Sequence[str] = ()) -> None:
        """`label_names` mark the label column, in addition to the usual names."""
        self._label_names = {*LABEL_COLUMN_NAMES, *label_names}
        self._path = path
        self._label_column = hints.label_column
        self._reader = CsvReader(path, numeric=True)
        self._parser = NumberParser(path, self._reader.delimiter)
        rows = list(islice(self._reader.rows(), SNIFFED_ROWS))
        if not rows:
            raise DataError(f"{path} has no rows")
        widths = Counter(_measure_width(cells) for _, cells in reversed(rows))
        self._width = widths.most_common(1)[0][0]
        start = next((i for i, (_, cells) in enumerate(rows) if self._is_sample(cells)), None)
        if start is None:
            raise DataError(
                f"{path} has no row of numbers in its first {SNIFFED_ROWS} lines; for texts, give "
                "--text-column"
            )
        self._first_line = rows[start][0]
        self._first_samples = [cells for _, cells in rows[start:]]
        header_line, self.header = self._find_header(rows[:start])
        self._title_lines = [line for line, _ in rows[:start] if line != header_line]
        self.ignored = {
            find_column(path, self.header, self._width, key) for key in hints.ignored_columns
        }

    def _is_sample(self, cells: Sequence[str]) -> bool:
        """Return whether a row is a sample, rather than a title or the header.

        In a full-width row one number is enough, so that a damaged first sample is refused and not
        taken for a header.
        """
        num_numbers = sum(map(is_number, cells))
        if num_numbers and self._names_label_column(cells):  # As in label,0,1,2.
            return False
        if _measure_width(cells) < self._width:
            return 2 * num_numbers > sum(map(bool, cells))
        is_default_pandas_header = list(cells[:3]) == ["", "0", "1"]
        return num_numbers > 0 and not is_default_pandas_header

    def _names_label_column(self, cells: Sequence[str]) -> bool:
        """Return whether a cell is the label column's name, and not a class of that name.

        A class recurs in its column. If it does not, the numbers of a header still rise or fall.
        """
        for position, cell in enumerate(cells):
            word = cell.casefold()
            is_chosen = word == str(self._label_column).casefold()
            if is_number(cell) or not (is_chosen or word in LABEL_COLUMN_NAMES):
                continue
            column = (row[position].casefold() for _, row in self._reader.rows() if row[position:])
            if len(list(islice(filter(word.__eq__, column), 2))) > 1:
                continue
            steps = np.diff([parse_number(cell) for cell in cells if is_number(cell)])
            is_monotonic = abs(np.sign(steps).sum()) == len(steps)
            return bool(is_chosen or word.startswith("label") or is_monotonic)
        return False

    def _find_header(self, rows_above: Sequence[Row]) -> Row:
        """Return the full-width row above the samples that names the labels, or else the last."""
        candidates = []
        for line, cells in rows_above:
            if len(cells) > 1 and len(cells) == self._width - 1:
                cells = ["", *cells]  # R's write.table leaves out the cell above its row numbers.
            if _measure_width(cells) == self._width:
                candidates.append((line, cells[: self._width]))
        names = {*LABEL_COLUMN_NAMES, str(self._label_column).casefold()}
        named = [row for row in candidates if names.intersection(map(str.casefold, row[1]))]
        return (named or candidates or [(0, [])])[-1]

    def _is_left_out(self, position: int) -> bool:
        """Return whether a column is ignored by the user, or only identifies its rows."""
        cells = [row[position] for row in self._first_samples if len(row) > position]
        has_file_names = all(map(is_file_name, cells))
        return position in self.ignored or has_file_names or self._is_index_column(position)

    def _is_index_column(self, position: int) -> bool:
        """Return whether a column holds row numbers or names: leading, unnamed, no fractions."""
        if not self.header or not all(map(_INDEX_HEADER.fullmatch, self.header[: position + 1])):
            return False
        cells = (row[position] for row in self._first_samples if len(row) > position)
        return all(cell.isdigit() or not is_number(cell) for cell in cells)

    def find_named_label(self) -> int | None:
        """Return the position of the label column, if the user or the header names one."""
        if self._label_column is not None:
            return find_column(self._path, self.header, self._width, self._label_column)
        named = [i for i, name in enumerate(self.header) if name.casefold() in self._label_names]
        named = [position for position in named if position not in self.ignored]
        if len(named) > 1:
            raise DataError(describe_missing_label_column(self._path))
        return named[0] if named else None

    def _find_label_position(self) -> int | None:
        """Return the position of the label column, or None for a table of features alone."""
        if (named := self.find_named_label()) is not None:
            return named
        has_words = any(
            cell and not is_number(cell) and not self._is_left_out(position)
            for position, cell in enumerate(self._first_samples[0])
        )
        if has_words:
            raise DataError(describe_missing_label_column(self._path))
        return None

    def list_feature_positions(self) -> list[int]:
        label_position = self._find_label_position()
        return [i for i in range(self._width) if i != label_position and not self._is_left_out(i)]

    def read_cells(self, positions: Sequence[int]) -> Iterator[list[str]]:
        """Yield each sample's cells in these columns. Call `read` first, which checks the rows."""
        for line, cells in self._reader.rows():
            if line >= self._first_line:
                yield [cells[position] for position in positions]

    def read(self) -> Splits:
        """Read the whole file. Return the features and, if there are any, the labels."""
        label_position = self._find_label_position()
        others = [position for position in range(self._width) if position != label_position]
        feature_positions = self.list_feature_positions()
        features, lines, labels = self._read_samples(feature_positions, label_position)
        if not self.header and _starts_with_numeric_header(features[:SNIFFED_ROWS], labels):
            beginning = ", ".join(self._first_samples[0][:3])
            raise DataError(
                f"{self._path}, line {self._first_line} ({beginning} ...) may be a header of "
                "numbers or a sample. Name the label column 'label' in it, or put a header above it"
            )
        line_array = np.frombuffer(lines, np.int64)
        columns = [_make_column(features, self._path, line_array)]
        if label_position is not None:
            columns.append(_make_column(self._parse_labels(labels, lines), self._path, line_array))
        self._parser.require_unambiguous()
        if self.header:
            columns[0].names = [self.header[i] for i in feature_positions]
        unused = [i for i in others if i not in feature_positions and i not in self.ignored]
        names = [(self.header[i] if self.header else "") or str(i) for i in unused]
        return Splits(
            columns,
            no_targets_message=describe_missing_label_column(self._path),
            left_out=[
                *leave_out_lines(self._path, self._title_lines),
                *leave_out_columns(self._path, names),
            ],
        )

    def _read_samples(
        self, feature_positions: Sequence[int], label_position: int | None
    ) -> tuple[Array, "array[int]", list[str]]:
        """Return each sample's features, line number and label, which is "" if there are none."""
        # Typed arrays grow in place, without a Python object for each number.
        numbers = array("f")
        lines = array("q")
        labels = []
        for line, cells in self._reader.rows():
            if line < self._first_line:
                continue
            if len(cells) < self._width or any(cells[self._width :]):
                raise DataError(
                    f"{self._path}, line {line} has {_measure_width(cells)} columns, but most "
                    f"have {self._width}"
                )
            label = "" if label_position is None else cells[label_position]
            label = unicodedata.normalize("NFC", require_decoded(label, self._path, line))
            labels.append(sys.intern(label))
            numbers.extend(self._parser.parse_row(line, [cells[i] for i in feature_positions]))
            lines.append(line)
        return np.frombuffer(numbers, np.float32).reshape(len(lines), -1), lines, labels

    def _parse_labels(self, labels: list[str], lines: Sequence[int]) -> Array:
        """Return the labels as numbers or as text, refusing missing ones and a row of totals."""
        num_numbers = sum(map(is_number, labels))
        mostly_numbers = 2 * num_numbers > len(labels)
        for line, label in zip(lines, labels, strict=True):
            if is_missing_label(label, mostly_numbers) or (mostly_numbers and not is_number(label)):
                raise DataError(f"{self._path}, line {line} has '{label}' as its label")
        last = labels[-1]
        if last.casefold().rstrip(":") in _SUMMARY_LABELS and labels.count(last) == 1:
            raise DataError(f"{self._path}, line {lines[-1]} is a '{last}' row, not a sample")
        if num_numbers < len(labels):
            return np.array(labels)
        numbered = zip(lines, labels, strict=True)
        return np.array([self._parser.parse_row(line, [label])[0] for line, label in numbered])


def _starts_with_numeric_header(values: Array, labels: Sequence[str]) -> bool:
    """Return whether the first row looks like column numbers, times or wavelengths.

    Such a header is monotonic, and mostly evenly spaced, while the samples below it are not.
    """
    if min(values.shape) < 2:
        return False
    with np.errstate(all="ignore"):
        steps = np.diff(values, axis=1)
        is_evenly_spaced = (steps[:, 0] > 0) & np.isclose(steps, steps[:, :1], rtol=1e-3).all(1)
    if values.shape[1] < 4:
        # So few values are evenly spaced by chance. Count only integers from 0 or 1 on, above
        # samples that are mostly fractions.
        is_evenly_spaced &= (values == np.rint(values)).all(axis=1) & (values[:, 0] <= 1)
        is_evenly_spaced[0] &= np.mean(values[1:] != np.rint(values[1:])) >= 0.5
    if is_evenly_spaced[0] and not is_evenly_spaced[1:].any():
        return True
    label_counts = Counter(labels)
    first_label_is_unique_word = label_counts.pop(labels[0]) == 1 and not is_number(labels[0])
    is_monotonic = abs(np.sign(steps[0]).sum()) == steps.shape[1]
    return bool(first_label_is_unique_word and is_monotonic and min(label_counts.values()) > 1)


def _measure_width(cells: Sequence[str]) -> int:
    """Return the number of cells, not counting empty ones at the end."""
    return max(position for position, cell in enumerate(cells) if cell) + 1
