"""Numbers in text files, written with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import DataError
from ..text_files import require_decoded

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|[+-]?(nan|inf|infinity)", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_number(cell: str) -> float:
    """Parse a number, taking a comma as its decimal mark."""
    return float(cell.replace(",", "."))


def may_be_thousands(cell: str) -> bool:
    """Return whether the mark in a number such as 1,234 or 1.234 may be a thousands separator."""
    return _THOUSANDS.fullmatch(cell) is not None


class NumberParser:
    """A parser for the numbers of one file, which tracks the decimal marks that they use."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self._path = path
        self._delimiter = delimiter
        self._first_use: dict[str, tuple[int, str]] = {}  # By mark, its first line and cell.
        self._saw_certain_decimal = False  # Such as 0.5, whose mark cannot separate thousands.

    def parse_row(self, line: int, cells: Sequence[str]) -> list[float]:
        """Parse the cells of one line, or raise `DataError` for the first that is not a number."""
        text = "".join(cells)
        for mark in ".,":
            if mark in text and not (self._saw_certain_decimal and mark in self._first_use):
                marked_cells = [cell for cell in cells if mark in cell]
                self._first_use.setdefault(mark, (line, marked_cells[0]))
                if not all(map(may_be_thousands, marked_cells)):
                    self._saw_certain_decimal = True
        try:
            if "_" not in text:  # `float` would accept 1_000.
                return list(map(parse_number, cells))
        except ValueError:
            pass
        cell = next(cell for cell in cells if not is_number(cell))
        require_decoded(cell, self._path, line)
        problem = f"'{cell}', which is not a plain number" if cell else "an empty cell"
        raise DataError(
            f"{self._path}, line {line} has {problem}. Correct it, or leave its column out with "
            "--ignore-column"
        )

    def require_unambiguous(self) -> None:
        """Refuse the file if the marks in the numbers parsed so far may be thousands separators.

        That is so if both marks occur, or if every mark is as in 1,234. Points are trusted unless
        the delimiter is a semicolon, which is usual where points separate thousands.
        """
        marks = list(self._first_use)
        has_trusted_points = marks == ["."] and self._delimiter != ";"
        is_certain = len(marks) == 1 and (self._saw_certain_decimal or has_trusted_points)
        if marks and not is_certain:
            examples = [f"line {line} has '{cell}'" for line, cell in self._first_use.values()]
            raise DataError(
                f"{self._path}: {' and '.join(examples)}, so decimal marks and thousands "
                "separators cannot be told apart. Save it with commas between cells and plain "
                "decimal points"
            )
