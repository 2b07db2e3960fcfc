"""The reader for CSV, JSON and JSON-lines records, as spreadsheets and labelling tools save them.

Numeric tables, labelled texts and language-model corpora all get their records from here.
"""

import csv
import json
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import DataError
from ...kernels.arrays import blocks
from ..base import LeftOut
from ..columns import CategoricalColumn, translate_read_errors
from ..folders import MEDIA_SUFFIXES
from ..packed_list import PackedList
from ..text_files import (
    UNDECODABLE,
    iterate_lines,
    open_text,
    read_beginning,
    read_text,
    require_decoded,
)
from .numbers import is_number

CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

LABEL_COLUMN_NAMES = ("label", "labels", "class", "target")
_MISSING_VALUES = ("", "n/a", "#n/a", "nan", "null")  # Among words, "NA" may be North America.

SNIFFED_ROWS = 200  # The number of rows from which the delimiter and the width are detected.
MAX_TITLE_ROWS = 10
MAX_CELL_LENGTH = 1 << 24
MAX_JSON_KEYS = 100
_MAX_FIRST_RECORD_LENGTH = 1 << 22
_COMPARED_ROWS = 2000  # The rows among which a cell must recur to count as a label.
_JSON_CHUNK_CHARACTERS = 1 << 13

# To tell a header with unknown names from a first sample, by the cell above the texts.
_MAX_NAME_WORDS = 3
_MAX_NAME_LENGTH = 20
_SHORT_TEXT_SHARE = 0.1

# The first of equally good delimiters wins. Commas also occur inside numbers, so they come late.
_NUMBER_DELIMITERS = "\t;|, "
_TEXT_DELIMITERS = "\t,;|"
_INDENTED_JSON = re.compile(r"\s*[\[{][ \t\r]*\n")
_JSON_ITEM_END = re.compile(r"\s*([,\]])")

Row = tuple[int, list[str]]
"""The number of the line on which a record begins, and its cells."""


class CsvReader:
    """A reader of delimited text, which detects the delimiter.

    `numeric` says that the cells are expected to be mostly numbers. Spaces may then be delimiters.
    """

    def __init__(self, path: Path, *, numeric: bool = False) -> None:
        self._path = path
        self._numeric = numeric
        if numeric:
            self.delimiter = max(_NUMBER_DELIMITERS, key=self._measure_number_fraction)
        else:
            csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
            best = max(_TEXT_DELIMITERS, key=self._measure_evenness)
            # A table of one column has no delimiter, and is quoted as if it had commas.
            self.delimiter = best if self._measure_evenness(best) >= 0.5 else ","

    def rows(self) -> Iterator[Row]:
        """Yield the rows that are not empty. Spaces around a cell are removed, unless quoted."""
        return self._split(self.delimiter)

    def _split(self, delimiter: str) -> Iterator[Row]:
        with translate_read_errors(self._path), open_text(self._path) as file:
            quote = None if delimiter == "\t" and self._is_unquoted_tsv else '"'
            record_lines: list[str] = []  # The lines that the current row was read from.

            def track_lines() -> Iterator[str]:
                for text in file:
                    record_lines.append(text)
                    yield text

            split = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, quotechar=quote)
            line = 1
            try:
                for cells in split(track_lines()):
                    if len(record_lines) > 1:
                        # A quote that is left open would swallow the rows below it.
                        next(split([f"{text.rstrip()}\n" for text in record_lines], strict=True))
                    cells = self._strip(cells, "".join(record_lines))
                    if any(cell.strip() for cell in cells):
                        yield line, cells
                    line += len(record_lines)
                    record_lines.clear()
            except csv.Error as error:
                reason = "a quote is not closed" if len(record_lines) > 1 else error
                raise DataError(f"{self._path}, line {line} is not CSV text ({reason})") from None

    def _strip(self, cells: Sequence[str], record: str) -> list[str]:
        """Remove the spaces around each cell of a record, except inside the quotes of a text."""
        if self._numeric:
            return [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
        if '"' not in record:
            return [cell.strip() for cell in cells]
        unescaped = record.replace('""', '"')
        return [cell if f'"{cell}"' in unescaped else cell.strip() for cell in cells]

    @cached_property
    def _is_unquoted_tsv(self) -> bool:
        """Whether quotes are ordinary characters, as they are in most tab-separated files.

        That shows in an unpaired quote, while every line has the same number of tabs.
        """
        tab_counts = set()
        has_unpaired_quote = False
        with open_text(self._path) as file:
            for line in file:
                if line.isspace():
                    continue
                tab_counts.add(line.count("\t"))
                if len(tab_counts) > 1 or 0 in tab_counts:
                    return False
                if '"' in line and line.count('"') % 2:
                    has_unpaired_quote = True
        return has_unpaired_quote

    def _sniff(self, delimiter: str) -> list[list[str]]:
        """Return the cells of the first rows with this delimiter, up to any that is not CSV."""
        rows = []
        with suppress(DataError):
            for _, cells in islice(self._split(delimiter), SNIFFED_ROWS):
                rows.append(cells)
        return rows

    def _measure_number_fraction(self, delimiter: str) -> float:
        """Return the mean fraction of a row's cells that are numbers with this delimiter."""
        rows = self._sniff(delimiter)
        split_rows = [list(filter(None, cells)) for cells in rows if len(cells) > 1]
        if not split_rows or 2 * len(split_rows) < len(rows):
            return 0
        fractions = [sum(map(is_number, cells)) / len(cells) for cells in split_rows]
        return sum(fractions) / len(fractions)

    def _measure_evenness(self, delimiter: str) -> float:
        """Return the fraction of rows that this delimiter splits into the commonest width.

        Texts contain commas and semicolons too, but not the same number in every row.
        """
        rows = self._sniff(delimiter)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)


def sniff_rows(path: Path) -> list[list[str]]:
    """Return the cells of a CSV file's first rows."""
    return [cells for _, cells in islice(CsvReader(path).rows(), MAX_TITLE_ROWS)]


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


def read_csv_table(
    path: Path, known_names: Collection[str], *, has_header: bool = False
) -> RecordTable:
    """Read a CSV file of texts, skipping title rows and detecting the header.

    `known_names` are lower-case column names that mark a header. With `has_header`, the header is
    the first row with one of them, and the table is empty if there is no such row.
    """
    reader = CsvReader(path)
    rows = PackedList(reader.rows())
    for block in blocks(len(rows), _COMPARED_ROWS):
        _require_no_swallowed_rows(path, list(rows[block]), reader.delimiter)
    if has_header:
        start = _count_leading(not _find_known_names(row, known_names) for row in rows)
    else:
        start = _count_titles(rows, known_names)
    title_lines = [line for line, _ in rows[:start]]
    rows = rows[start:]
    if not rows or not (has_header or _starts_with_header(path, rows, known_names)):
        return RecordTable(path, [], rows, title_lines=title_lines)
    line, names = rows[0]
    return RecordTable(
        path,
        [name.strip() for name in names],
        rows[1:],
        title_lines=title_lines,
        inferred_header_line=None if _find_known_names(rows[0], known_names) else line,
    )


def _count_leading(conditions: Iterable[bool]) -> int:
    return sum(takewhile(bool, conditions))


def _require_no_swallowed_rows(path: Path, rows: Sequence[Row], delimiter: str) -> None:
    """Refuse a cell that holds whole rows, because a stray quote further down has closed it."""
    recurring: set[str] | None = None
    for line, cells in rows:
        inner_lines = [text for cell in cells for text in cell.splitlines()[1:] if text.strip()]
        if not inner_lines or len(cells) < 2:
            continue
        if recurring is None:
            counts = Counter(cell for _, row in rows for cell in row if cell)
            recurring = {cell for cell, count in counts.items() if count > 1}
        inner_rows = [[cell.strip() for cell in text.split(delimiter)] for text in inner_lines]
        if (
            sum(len(row) > 1 and not recurring.isdisjoint(row) for row in inner_rows)
            > len(inner_rows) / 2
        ):
            raise DataError(f"{path}, line {line} is not CSV text (a quote is not closed)")


def _find_known_names(row: Row, known_names: Collection[str]) -> set[str]:
    return {cell.strip().casefold() for cell in row[1]}.intersection(known_names)


def _count_titles(rows: Sequence[Row], known_names: Collection[str]) -> int:
    """Return the number of rows above the header or the first sample."""
    if not rows:
        return 0
    widths = Counter(_count_values(cells) for _, cells in reversed(rows[:SNIFFED_ROWS]))
    usual_width = widths.most_common(1)[0][0]
    # Titles fill fewer cells. The first cell does not count, as pandas leaves it empty in a header.
    count = _count_leading(_count_values(cells[1:]) < usual_width - 1 for _, cells in rows)
    # A title as wide as the table is skipped only if a row below it has two or more known names.
    for position, row in enumerate(rows[: count + MAX_TITLE_ROWS]):
        if names := _find_known_names(row, known_names):
            if len(names) > 1:
                return position
            if position >= count:
                break
    return count


def _count_values(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _starts_with_header(path: Path, rows: Sequence[Row], known_names: Collection[str]) -> bool:
    """Return whether the first row is a header. Refuse a table where that cannot be told."""
    if len(rows) < 2:
        return bool(rows and _find_known_names(rows[0], known_names))
    line, first = rows[0]
    samples = [cells for _, cells in rows[1:_COMPARED_ROWS]]
    columns = [[cells[i] for cells in samples if cells[i:]] for i in range(len(first))]
    # A label recurs in its column, and the column's name does not.
    names = [cell.strip().casefold() for cell in first]
    recurring = {
        name
        for _, cells in rows[1:]
        for name, cell in zip(names, cells, strict=False)
        if name == cell.casefold()
    }
    pairs = [(cell.strip(), column) for cell, column in zip(first, columns, strict=True) if column]
    for cell, column in pairs:
        if cell.casefold() in known_names and cell.casefold() not in recurring:
            return True
        for has_form in is_number, is_file_name:
            if all(map(has_form, column)) and not has_form(cell):
                return True
    has_typed_cell = any(is_number(cell) or is_file_name(cell) for cell, _ in pairs)
    if len(pairs) < 2 or recurring or has_typed_cell:
        return False

    # The first row is a header, or the only sample of its class. Its text must tell.
    cell, texts = max(pairs, key=lambda pair: sum(map(len, pair[1])))
    words = len(cell.split())
    is_short = sum(len(text) <= len(cell) for text in texts) < _SHORT_TEXT_SHARE * len(texts)
    if words == 1 and is_short:
        return True
    if words > _MAX_NAME_WORDS or (not is_short and (words > 1 or len(cell) > _MAX_NAME_LENGTH)):
        return False
    raise DataError(
        f"{path}, line {line} ({', '.join(first):.60}) may be a header or a sample. If it is a "
        f"header, give --text-column '{cell}'; if not, put one such as text,label above it"
    )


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


class JsonRecord(NamedTuple):
    """One record of a JSON file, with its line number or its position in a list."""

    number: int
    value: Any
    unit: str  # What `number` counts: "line" or "item".


def is_json_file(path: Path) -> bool:
    """Return whether a file holds JSON, by its suffix or, unless it is CSV, by how it begins."""
    suffix = path.suffix.lower()
    if suffix in (*JSON_SUFFIXES, *CSV_SUFFIXES):
        return suffix in JSON_SUFFIXES
    with translate_read_errors(path), open_text(path) as file:
        first_line = next((line for line in file if not line.isspace()), "")
    return first_line.lstrip().startswith('{"')


def iterate_json_records(path: Path) -> Iterator[JsonRecord]:
    """Yield JSON lines, the items of a JSON list, or a single JSON record, one at a time."""
    beginning = read_beginning(path)
    if beginning.lstrip().startswith("[") and not _has_json_lines(path):
        for number, value in enumerate(_iterate_json_items(path), start=1):
            yield JsonRecord(number, value, "item")
    elif _INDENTED_JSON.match(beginning) or _is_single_record(path):
        yield JsonRecord(1, parse_json(read_text(path), path), "line")
    else:
        for number, line in iterate_lines(path):
            yield JsonRecord(number, parse_json(line, path, number), "line")


def _has_json_lines(path: Path) -> bool:
    """Return whether a file's first line is a whole JSON value, and more follows it."""
    with translate_read_errors(path), open_text(path) as file:
        # The length is limited, since a list of any size may stand on one line.
        lines = filter(str.strip, iter(partial(file.readline, _MAX_FIRST_RECORD_LENGTH), ""))
        first = next(lines, "")
        return next(lines, None) is not None and _is_json(first)


def _is_single_record(path: Path) -> bool:
    return not _has_json_lines(path) and _is_json(read_text(path))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _iterate_json_items(path: Path) -> Iterator[Any]:
    """Yield the items of the list that a file holds, reading the file a piece at a time."""
    decoder = json.JSONDecoder()
    with translate_read_errors(path), open_text(path) as file:
        text = file.read(_JSON_CHUNK_CHARACTERS).lstrip().removeprefix("[")
        while True:
            end = None
            with suppress(ValueError, RecursionError):
                item, stop = decoder.raw_decode(text := text.lstrip())
                end = _JSON_ITEM_END.match(text, stop)
            if end:
                yield item
                text = text[end.end() :]
                if end[1] == "]":
                    break
            elif more := file.read(max(len(text), _JSON_CHUNK_CHARACTERS)):
                text += more
            else:
                break
        is_complete = end and not (text + file.read()).strip()
    if not is_complete:
        parse_json(read_text(path), path)  # This names the line, unless the list is just empty.


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse JSON that begins on this line of a file, or raise a `DataError` that names the line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}, line {line} is not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise DataError(f"{path}, line {first_line} is not JSON (too deep or too long)") from None


def normalize_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a record with its keys stripped and in lower case."""
    return {str(key).strip().casefold(): value for key, value in record.items()}


def read_json_table(path: Path) -> RecordTable:
    """Read JSON objects as a table, with their keys as its header."""
    positions: dict[str, int] = {}
    rows = PackedList[Row]()
    unit = "line"
    for number, record, unit in iterate_json_records(path):
        if not isinstance(record, dict | str):
            raise DataError(f"{path}, {unit} {number} is not a JSON object")
        fields = {"text": record} if isinstance(record, str) else normalize_keys(record)
        for key in fields:
            if len(positions) < MAX_JSON_KEYS:
                positions.setdefault(key, len(positions))
        rows.append((number, [_format_cell(fields.get(key)) for key in positions]))
    return RecordTable(path, list(positions), rows.map(partial(_pad_row, len(positions))), unit)


def _pad_row(width: int, row: Row) -> Row:
    number, cells = row
    return number, cells + [""] * (width - len(cells))


def _format_cell(value: object) -> str:
    """Return a JSON value as a cell's text, which is empty for a value that is not a scalar."""
    if isinstance(value, list) and len(value) == 1:  # doccano exports a label as a list.
        value = value[0]
    if isinstance(value, bool):
        return str(int(value))
    return str(value).strip() if isinstance(value, str | int | float) else ""
