"""A table of records with text cells, whatever file it came from, and its columns and labels."""

import unicodedata
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import DataError
from ..base import LeftOut
from ..columns import CategoricalColumn
from ..folders import MEDIA_SUFFIXES
from ..packed_list import PackedList
from ..splits import STANDARD_SPLITS, find_split
from ..text_files import (
    UNDECODABLE,
    require_decoded,
)
from .csv_reader import Row
from .numbers import is_number

CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

LABEL_COLUMN_NAMES = ("label", "labels", "class", "target")
_MISSING_VALUES = ("", "n/a", "#n/a", "nan", "null", "?")  # Among words, "NA" may be North America.


def is_file_name(cell: str) -> bool:
    """Return whether a cell names an image or audio file."""
    stem, dot, suffix = cell.rpartition(".")
    return bool(stem) and dot + suffix.lower() in MEDIA_SUFFIXES


def leave_out_lines(path: Path, lines: Sequence[int]) -> list[LeftOut]:
    """Return the entry for the lines above a table's header, or nothing if there are none."""
    if not lines:
        return []
    numbers = f"Line {lines[0]}" if len(lines) == 1 else f"Lines {lines[0]} to {lines[-1]}"
    return [LeftOut(f"{numbers} of {path} left out: a title or comment above the samples")]


class RecordTable(NamedTuple):
    """Records as rows of text cells."""

    path: Path
    header: list[str]  # Empty if the file has none.
    rows: PackedList[Row]
    unit: str = "line"  # What the rows' numbers count: lines, or the items of a JSON list.
    title_lines: Sequence[int] = ()  # Lines above the header, which are skipped.
    inferred_header_line: int | None = None  # Set if no name in the header is a known one.

    @property
    def width(self) -> int:
        if self.header:
            return len(self.header)
        return len(self.rows[0][1]) if self.rows else 0

    def locate(self, number: int) -> str:
        """Return where the row with this number is, for messages."""
        return f"{self.path}, {self.unit} {number}"

    def list_lines(self) -> Sequence[int] | None:
        """Return the line of each row, unless the rows are the items of a list."""
        return array("q", (number for number, _ in self.rows)) if self.unit == "line" else None

    def list_skipped_lines(self) -> list[LeftOut]:
        """Return the entries for the lines that are not taken as samples."""
        entries = leave_out_lines(self.path, self.title_lines)
        if line := self.inferred_header_line:
            entries.append(LeftOut(f"Line {line} of {self.path} is taken as the header"))
        return entries

    def without_columns(self, keys: Sequence[str | int]) -> tuple["RecordTable", set[int]]:
        """Return the table with these columns emptied, and their positions. The others stay put."""
        positions = {find_column(self.path, self.header, self.width, key) for key in keys}
        if not positions:
            return self, positions

        rows = self.rows.map(partial(_blank_cells, positions))
        _, header = _blank_cells(positions, (0, self.header))
        return self._replace(header=header, rows=rows), positions

    def require_no_split_column(self, unused_positions: Iterable[int]) -> None:
        """Refuse an unused column that marks some rows as held out, since all would be trained."""
        for position in unused_positions:
            values = {cells[position] for _, cells in self.rows if position < len(cells)} - {""}
            if 1 < len(values) <= len(STANDARD_SPLITS) and all(map(find_split, values)):
                name = self.header[position] if self.header else position
                raise DataError(
                    f"{self.path} marks splits in the column '{name}'. Save each split as a file "
                    f"such as train.csv and val.csv, or use all rows with --ignore-column '{name}'"
                )

    def require_even_rows(self, *, allow_short: bool = False) -> None:
        """Refuse a row with values beyond the table's width or, by default, with too few cells."""
        width = self.width
        for number, cells in self.rows:
            if any(cells[width:]) or (len(cells) < width and not allow_short):
                raise DataError(
                    f"{self.locate(number)} has {len(cells)} columns, but the first row has "
                    f"{width}; a text that holds the separator needs quotes around it"
                )


def _blank_cells(positions: Collection[int], row: Row) -> Row:
    number, cells = row
    return number, ["" if position in positions else cell for position, cell in enumerate(cells)]


def is_missing_label(label: str, are_numbers: bool) -> bool:
    """Return whether a cell stands for no label. `are_numbers` says that the other labels are."""
    return label.casefold() in _MISSING_VALUES or (are_numbers and label.casefold() == "na")


def read_label_column(table: RecordTable, position: int) -> CategoricalColumn:
    """Return a column of labels, in Unicode NFC. Refuse a row that has none."""
    labels = (unicodedata.normalize("NFC", cells[position].strip()) for _, cells in table.rows)
    column = CategoricalColumn(labels, str(table.path), table.list_lines())
    column.paths = [table.path]
    distinct = column.categories.tolist()
    are_numbers = all(is_number(label) or label.casefold() == "na" for label in distinct)
    for code, label in enumerate(distinct):
        if UNDECODABLE in label or is_missing_label(label, are_numbers and len(distinct) > 1):
            number, _ = table.rows[int((column.codes == code).argmax())]
            require_decoded(label, table.path, number, table.unit)
            raise DataError(
                f"{table.locate(number)} has '{label}' as its label, but needs one class"
            )
    return column


def is_position(key: str | int) -> bool:
    """Return whether a column is given as a number, such as 0 or "-1"."""
    return str(key).removeprefix("-").isdecimal()


def find_column(path: Path, header: Sequence[str], width: int, key: str | int) -> int:
    """Return the position of a column that is given by name, in any letter case, or by number.

    A key that fits two columns is refused, such as 0 if another column is named "0".
    """
    matches = {i for i, name in enumerate(header) if name.casefold() == str(key).casefold()}
    if is_position(key) and -width <= int(key) < width:
        matches.add(int(key) % width)
    if len(matches) == 1:
        return matches.pop()
    if any(UNDECODABLE in name for name in header):
        raise DataError(f"{path} has a header that is not UTF-8; save it as that")
    names = f", named {', '.join(header)}" if header else " and no header"
    raise DataError(f"{path} has no single column '{key}': it has columns 0 to {width - 1}{names}")


def describe_missing_label_column(path: Path) -> str:
    return f"{path}: say which column holds the labels, with --label-column"
