"""The terminal or pipe, and the one way in which foreign names reach it."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any, Literal, TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 400  # A pipe has no right edge, so nothing is wrapped or cut for it.
_PLAIN_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)

Cell = str | Text


def inert(text: str) -> str:
    """Spells out control characters, so that no name can send the terminal an escape code."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def percent(value: float | None) -> str:
    return "" if value is None else f"{value:.2%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _discard(stream: IO[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, such as `head`, is no error."""
        self.quiet = True
        _discard(self.file)


class _Expendable:
    """A stream that goes nowhere once it has failed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            _discard(self._stream)
            with suppress(OSError):
                if not isinstance(error, BrokenPipeError):
                    print(
                        f"Warning: output is lost ({error.strerror}); the run goes on.",
                        file=sys.stderr,
                    )


class Screen:
    """Strings are never read as markup."""

    def __init__(
        self, *, stderr: bool = False, quiet: bool = False, expendable: bool = False
    ) -> None:
        """What is `expendable` must not end a run of hours, on a full disk or a closed terminal."""
        stream = sys.stderr if stderr else sys.stdout
        file = cast(TextIO, _Expendable(stream)) if expendable and stream else None
        self.console = _Console(
            file=file, stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False
        )
        if not self.console.is_terminal:
            self.console.width = _PIPE_WIDTH

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(inert(text), style), soft_wrap=not self.console.is_terminal)

    def lines(self, texts: Iterable[str], style: str = "") -> None:
        """Whole, since programs may read them."""
        self.console.print(Text("\n".join(map(inert, texts)), style), soft_wrap=True)

    def verbatim(self, text: str) -> None:
        """For a format that escapes its own texts."""
        print(text, file=self.console.file, flush=True)

    def note(self, text: str) -> None:
        """Left to the terminal to wrap, so that flags in it can be copied."""
        self.lines([text], "yellow" if text.startswith("Warning") else "")

    def heading(self, text: str) -> None:
        self.line()
        self.line(text, "bold")

    def new_table(self, show_header: bool = True) -> Table:
        rule = box.SIMPLE_HEAD if self.console.is_terminal else _PLAIN_RULE
        return Table(
            box=rule, show_header=show_header, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )

    def table(
        self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], first_width: int | None = None
    ) -> None:
        """A header that starts with > has its column at the right. Empty columns are left out."""
        cells = [[Text(inert(c)) if isinstance(c, str) else c for c in row] for row in rows]
        shown = [i for i in range(len(headers)) if any(row[i].plain for row in cells)]
        table = self.new_table(any(headers))
        for i in shown:
            side: Literal["left", "right"] = "right" if headers[i].startswith(">") else "left"
            title = Text(inert(headers[i].removeprefix(">")))
            width = None if i else first_width
            is_whole = side == "right"
            table.add_column(title, justify=side, overflow="fold", no_wrap=is_whole, width=width)
        for row in cells:
            table.add_row(*(row[i] for i in shown))
        if cells:
            self.console.print(table)

    def facts(self, rows: Iterable[tuple[str, str]]) -> None:
        self.table(["", ""], [(Text(name, "cyan"), value) for name, value in rows if value])
