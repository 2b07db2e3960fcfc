"""`Screen`: prints lines and tables to a terminal or a pipe.

Names from model and data files are untrusted, so their control characters are escaped here.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any, TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..messages import Message

_PIPE_WIDTH = 400  # A pipe has no right edge, so nothing should be wrapped or cut for it.
# A table style for pipes: only an ASCII rule under the header.
_ASCII_HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)

Cell = str | Text  # A table cell. A `Text` has a style, and is printed without escaping.


def escape_controls(text: str) -> str:
    """Spell out control characters, so that the text cannot send the terminal an escape code."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def _redirect_to_null(stream: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    """A rich console that falls silent, instead of exiting, when a reader such as `head` quits."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        _redirect_to_null(self.file)


class _FailSafeStream:
    """A stream wrapper that discards all further output after a write error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            _redirect_to_null(self._stream)
            if not isinstance(error, BrokenPipeError):
                warning = f"Warning: output is lost ({error.strerror}); the run goes on."
                with suppress(OSError):
                    print(warning, file=sys.stderr)


class Screen:
    """Standard output or standard error. Strings are never interpreted as rich's markup.

    `quiet` prints nothing. `ignore_write_errors` is for training, where a full disk or a closed
    terminal must not end a run of hours.
    """

    def __init__(
        self, *, stderr: bool = False, quiet: bool = False, ignore_write_errors: bool = False
    ) -> None:
        stream = sys.stderr if stderr else sys.stdout
        file = cast(TextIO, _FailSafeStream(stream)) if ignore_write_errors and stream else None
        self.console = _Console(
            file=file, stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False
        )
        if not self.console.is_terminal:
            self.console.width = _PIPE_WIDTH
        self._warnings: list[str] = []
        self._first_held: int | None = None  # From this index on, warnings are not yet printed.

    def line(self, text: str = "", style: str = "") -> None:
        """Print one line, wrapped between words in a terminal."""
        styled = Text(escape_controls(text), style)
        self.console.print(styled, soft_wrap=not self.console.is_terminal)

    def lines(self, texts: Iterable[str], style: str = "") -> None:
        """Print lines without wrapping them, since programs may parse them."""
        self.console.print(Text("\n".join(map(escape_controls, texts)), style), soft_wrap=True)

    def verbatim(self, text: str) -> None:
        """Print text unchanged. This is for formats such as JSON, which do their own escaping."""
        print(text, file=self.console.file, flush=True)

    def note(self, text: str) -> None:
        """Print a message. Only warnings are wrapped, so that flags can be copied from the rest."""
        if not (isinstance(text, Message) and text.severity == "warning"):
            self.lines([text])
            return
        self._warnings.append(text)
        if self._first_held is None:
            self.line(text, "yellow")

    def hold_warnings(self) -> None:
        """Keep further warnings for `repeat_warnings`, which would print them twice in a row."""
        self._first_held = len(self._warnings)

    def show_held_warnings(self) -> None:
        """Print the warnings that were held, and print later ones at once again."""
        if self._first_held is not None:
            for text in self._warnings[self._first_held :]:
                self.line(text, "yellow")
        self._first_held = None

    def repeat_warnings(self) -> None:
        """Print all warnings so far. A command ends with them, since that is where users look."""
        if self._warnings:
            self.line()
        for text in dict.fromkeys(self._warnings):
            self.line(text, "yellow")
        self._warnings = []
        self._first_held = None

    def heading(self, text: str) -> None:
        """Print an empty line and a bold title."""
        self.line()
        self.line(text, "bold")

    def new_table(self, show_header: bool = True) -> Table:
        """Return an empty rich table in the style that all tables share."""
        rule = box.SIMPLE_HEAD if self.console.is_terminal else _ASCII_HEADER_RULE
        return Table(
            box=rule, show_header=show_header, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )

    def table(
        self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], first_width: int | None = None
    ) -> None:
        """Print a table without its empty columns. Print nothing if there are no rows.

        A header that starts with ">" right-aligns its column, which is then never wrapped.
        `first_width` fixes the width of the first column.
        """
        text_rows = [[_to_text(cell) for cell in row] for row in rows]
        if not text_rows:
            return
        columns = [i for i in range(len(headers)) if any(row[i].plain for row in text_rows)]
        table = self.new_table(show_header=any(headers))
        for column in columns:
            is_right_aligned = headers[column].startswith(">")
            table.add_column(
                _to_text(headers[column].removeprefix(">")),
                justify="right" if is_right_aligned else "left",
                overflow="fold",
                no_wrap=is_right_aligned,
                width=first_width if column == 0 else None,
            )
        for row in text_rows:
            table.add_row(*(row[column] for column in columns))
        self.console.print(table)

    def key_values(self, rows: Iterable[tuple[str, str]]) -> None:
        """Print (name, value) pairs in two columns, skipping empty values."""
        self.table(["", ""], [(Text(name, "cyan"), value) for name, value in rows if value])


def _to_text(cell: Cell) -> Text:
    return Text(escape_controls(cell)) if isinstance(cell, str) else cell
