"""Reading a CSV file of texts as a table: finding its title rows and its header."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from ...errors import DataError
from ...kernels.arrays import blocks
from ..packed_list import PackedList
from .csv_reader import MAX_TITLE_ROWS, SNIFFED_ROWS, CsvReader, Row
from .numbers import is_number
from .records import RecordTable, is_file_name

_COMPARED_ROWS = 2000  # The rows among which a cell must recur to count as a label.

# To tell a header with unknown names from a first sample, by the cell above the texts.
_MAX_NAME_WORDS = 3
_MAX_NAME_LENGTH = 20
_SHORT_TEXT_SHARE = 0.1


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
        if start > MAX_TITLE_ROWS:  # So many rows are samples, and the name is one of them too.
            start = len(rows)
    else:
        start = _count_titles(rows, known_names)
    title_lines = [line for line, _ in rows[:start]]
    rows = rows[start:]
    if rows and len(_find_known_names(rows[0], known_names)) > 1:
        _require_single_header(path, rows)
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


def _require_single_header(path: Path, rows: Sequence[Row]) -> None:
    """Refuse a table whose header recurs, as it does after files are joined with `cat`."""
    _, header = rows[0]
    for line, cells in rows[1:]:
        if cells == header:
            raise DataError(f"{path}, line {line} repeats the header; remove that line")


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
