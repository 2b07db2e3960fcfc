"""Reading text files in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import json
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


def read_lines(path: Path) -> dict[int, str]:
    """Return the stripped non-blank lines by their line numbers."""
    with translate_read_errors(path), open_text(path) as file:
        return {number: line.strip() for number, line in enumerate(file, start=1) if line.strip()}


def require_decoded(text: str, path: Path, number: int, unit: str = "line") -> str:
    """Return `text`, which is from that line of the file, unless it had invalid bytes."""
    if UNDECODABLE in text:
        raise DataError(
            f"{path}, {unit} {number} has '{text}', which is not UTF-8; save it as that"
        )
    return text


def require_file_decoded(text: str, path: Path) -> None:
    """Refuse the whole text of a file if it had invalid bytes, quoting the first such place."""
    if UNDECODABLE not in text:
        return
    for number, line in enumerate(text.split("\n"), start=1):
        start = max(0, line.find(UNDECODABLE) - 30)
        require_decoded(line[start : start + 60], path, number)
