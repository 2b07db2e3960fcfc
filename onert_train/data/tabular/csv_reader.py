"""Splitting delimited text into rows of cells, as spreadsheets and scripts save it."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from ...errors import DataError
from ..columns import translate_read_errors
from ..text_files import (
    open_text,
)
from .numbers import is_number

SNIFFED_ROWS = 200  # The number of rows from which the delimiter and the width are detected.
MAX_TITLE_ROWS = 10
MAX_CELL_LENGTH = 1 << 24

# The first of equally good delimiters wins. Commas also occur inside numbers, so they come late.
_NUMBER_DELIMITERS = "\t;|, "
_TEXT_DELIMITERS = "\t,;|"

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
