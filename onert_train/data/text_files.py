"""Reading text files in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..errors import DataError
from .columns import translate_read_errors

UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def open_text(path: Path) -> TextIO:
    """Open a text file, leaving its line endings as they are.

    Invalid bytes become `UNDECODABLE`, which is harmless in a title or header. Callers pass the
    text that they really use through `require_decoded`.
    """
    with path.open("rb") as file:
        return path.open(newline="", encoding=json.detect_encoding(file.read(4)), errors="replace")


def read_text(path: Path) -> str:
    with translate_read_errors(path), open_text(path) as file:
        return file.read()


def read_beginning(path: Path) -> str:
    """Return the first few thousand characters, by which a file's format can be recognised."""
    with translate_read_errors(path), open_text(path) as file:
        return file.read(1 << 14)


def iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the stripped non-blank lines, each after its line number."""
    with translate_read_errors(path), open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if not line.isspace():
                yield number, line.strip()


def read_lines(path: Path) -> dict[int, str]:
    """Return the stripped non-blank lines by their line numbers."""
    return dict(iterate_lines(path))


def require_decoded(text: str, path: Path, number: int, unit: str = "line") -> str:
    """Return `text`, which is from that line of the file, unless it had invalid bytes."""
    if UNDECODABLE in text:
        raise DataError(
            f"{path}, {unit} {number} has '{text}', which is not UTF-8; save it as that"
        )
    return text


def require_file_decoded(path: Path) -> None:
    """Refuse a file that has invalid bytes, quoting the first such place."""
    number = 1
    with translate_read_errors(path), open_text(path) as file:
        while piece := file.readline(1 << 16):
            start = max(0, piece.find(UNDECODABLE) - 30)
            require_decoded(piece[start : start + 60].rstrip(), path, number)
            number += piece.endswith(("\n", "\r"))
