"""Reads a CSV file of features and one label column, as people and spreadsheets save it.

What could be read in two ways is refused, with the line and the value.
"""

import codecs
import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array
from .arrays import reading
from .columns import ArrayColumn

_DELIMITERS = "\t;|, "  # Commas also stand inside numbers, so the others get the first chance.
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_LABEL_NAMES = ("label", "labels", "class", "target")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")

Row = tuple[int, list[str]]  # A line number and its cells.


def read_table(path: Path, label_column: str | int | None) -> list[ArrayColumn]:
    """Returns the features and the labels."""
    with reading(path):
        try:
            return _Table(path, label_column).columns()
        except (UnicodeError, csv.Error) as error:
            raise DataError(f"{path} is not CSV text in UTF-8 or UTF-16 ({error})") from None


def read_numbers(path: Path) -> ArrayColumn:
    """A text file with one number a line, below a header if it has one."""
    with reading(path):
        lines = path.read_text("utf-8-sig", "replace").splitlines()
    cells = {n: line.strip() for n, line in enumerate(lines, start=1) if line.strip()}
    for position, (line, cell) in enumerate(list(cells.items())):
        if position == 0 and not any(map(str.isdigit, cell)):
            del cells[line]
        elif not _is_number(cell) or ("," in cell and _THOUSANDS.fullmatch(cell)):
            raise DataError(f"{path}, line {line} has '{cell}', which is not one plain number")
    numbers = [float(cell.replace(",", ".")) for cell in cells.values()]
    return ArrayColumn(np.array(numbers), str(path), list(cells))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


class _Table:
    def __init__(self, path: Path, label_column: str | int | None) -> None:
        self.path, self.label_column = path, label_column
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        self.encoding = "utf-16" if is_wide else "utf-8-sig"
        self.delimiter = max(_DELIMITERS, key=self._evidence)
        sample = list(islice(self._rows(self.delimiter), _SAMPLE_ROWS))
        if not sample:
            raise DataError(f"{path} has no rows")
        self.width = Counter(_filled(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
        self.marks: dict[str, tuple[int, str]] = {}  # The first number with each decimal mark.
        self.marks_are_certain = False
        # Titles and the header hold words where samples hold numbers.
        lead = next((i for i, (_, cells) in enumerate(sample) if self._is_sample(cells)), None)
        if lead is None:
            raise DataError(f"{path} has no row of numbers in its first {_SAMPLE_ROWS} lines")
        headers = [cells for _, cells in sample[:lead] if _filled(cells) == self.width]
        self.header, self.first_line = headers[-1] if headers else [], sample[lead][0]
        if (
            sample[lead][1] == [str(i) for i in range(self.width)]
            and self.width > 2
            and not headers
        ):
            raise DataError(
                f"{path}, line {self.first_line} counts 0, 1, 2 ..., which may be a header or a "
                "sample. Give the columns names"
            )

    def _rows(self, delimiter: str) -> Iterator[Row]:
        with self.path.open(newline="", encoding=self.encoding) as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
                if any(cells):
                    yield reader.line_num, cells

    def _evidence(self, delimiter: str) -> float:
        """The share of cells that are numbers when the text is cut at this delimiter."""
        try:
            rows = [cells for _, cells in islice(self._rows(delimiter), _SAMPLE_ROWS)]
        except csv.Error:
            return 0
        cut = [[cell for cell in cells if cell] for cells in rows if len(cells) > 1]
        if len(cut) * 2 < len(rows) or not cut:
            return 0
        return sum(sum(map(_is_number, cells)) / len(cells) for cells in cut) / len(cut)

    def _is_sample(self, cells: Sequence[str]) -> bool:
        """A damaged first sample must not pass for a header, so a few numbers are enough."""
        numbers = sum(map(_is_number, cells))
        words = {cell.casefold() for cell in cells if not _is_number(cell)}
        if words & {*_LABEL_NAMES, str(self.label_column).casefold()}:  # Such as label,0,1,2.
            return False
        if _filled(cells) < self.width:
            return numbers * 2 > len(list(filter(None, cells)))
        return numbers > 0

    def _label_position(self) -> int:
        wanted = self.label_column
        names = [name.casefold() for name in self.header[: self.width]]
        if wanted is None:
            usual = [i for i, name in enumerate(names) if name in _LABEL_NAMES]
            if len(usual) == 1:
                return usual[0]
            raise DataError(f"{self.path}: say which column holds the labels, with --label-column")
        found = {i for i, name in enumerate(names) if name == str(wanted).casefold()}
        if re.fullmatch(r"-?\d+", str(wanted)) and -self.width <= int(wanted) < self.width:
            found.add(int(wanted) % self.width)
        if len(found) == 1:
            return found.pop()
        known = f", named {', '.join(self.header)}" if self.header else " and no header"
        raise DataError(
            f"{self.path} has no single column '{wanted}': it has columns 0 to {self.width - 1}"
            f"{known}"
        )

    def columns(self) -> list[ArrayColumn]:
        position = self._label_position()
        features, lines, labels = array("f"), array("q"), []
        for line, cells in self._rows(self.delimiter):
            if line < self.first_line:
                continue
            if len(cells) < self.width or _filled(cells) > self.width:
                raise DataError(
                    f"{self.path}, line {line} has {_filled(cells)} columns, but most have "
                    f"{self.width}"
                )
            cells = cells[: self.width]
            labels.append(cells.pop(position))
            features.extend(self._numbers(line, cells))
            lines.append(line)
        rows = np.frombuffer(lines, np.int64)
        columns = (
            np.frombuffer(features, np.float32).reshape(len(rows), -1),
            self._labels(labels, lines),
        )
        self._check_marks()
        return [ArrayColumn(column, str(self.path), rows) for column in columns]

    def _labels(self, cells: list[str], lines: Sequence[int]) -> Array:
        numeric = sum(map(_is_number, cells))
        for line, cell in zip(lines, cells, strict=True):
            if cell.casefold() in _MISSING or (numeric * 2 > len(cells) and not _is_number(cell)):
                raise DataError(f"{self.path}, line {line} has '{cell}' as its label")
        if cells[-1].casefold().rstrip(":") in _SUMMARIES and cells.count(cells[-1]) == 1:
            raise DataError(f"{self.path}, line {lines[-1]} is a '{cells[-1]}' row, not a sample")
        if numeric < len(cells):
            return np.array(cells)
        return np.array([self._numbers(n, [cell])[0] for n, cell in zip(lines, cells, strict=True)])

    def _numbers(self, line: int, cells: Sequence[str]) -> list[float]:
        text = "".join(cells)
        for mark in ".,":
            if mark in text and not (self.marks_are_certain and mark in self.marks):
                marked = [cell for cell in cells if mark in cell]
                self.marks.setdefault(mark, (line, marked[0]))
                self.marks_are_certain |= not all(map(_THOUSANDS.fullmatch, marked))
        try:
            if "_" not in text:
                return [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            pass
        bad = next(cell for cell in cells if not _is_number(cell))
        what = f"'{bad}', which is not a plain number" if bad else "an empty cell"
        raise DataError(f"{self.path}, line {line} has {what}")

    def _check_marks(self) -> None:
        """1,234 and 1.234 may both be a thousand, unless another number shows what the mark is."""
        examples = " and ".join(f"line {line} has '{cell}'" for line, cell in self.marks.values())
        is_usual = list(self.marks) == ["."] and self.delimiter != ";"
        if len(self.marks) > 1 or (self.marks and not self.marks_are_certain and not is_usual):
            raise DataError(
                f"{self.path}: {examples}, so decimal marks and thousands separators cannot be "
                "told apart. Save it with commas between cells and plain decimal points"
            )


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max(i for i, cell in enumerate(cells) if cell) + 1
