"""Texts as samples, from a table, from JSON lines or one a line."""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import dropwhile, islice
from pathlib import Path

import numpy as np

from ..errors import DataError
from .cells import SAMPLE_ROWS, Row, is_number, open_text, read_lines, require_decoded
from .columns import ArrayColumn, Column, reading
from .tables import LABEL_NAMES, MISSING, no_labels

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_NAMES = ("text", "sentence", "review", "message", "utterance", "query", "comment", "tweet")
_LABEL_NAMES = (*LABEL_NAMES, "category", "intent", "sentiment", "topic")
_LONGEST_CELL = 1 << 24

Wanted = str | int | None


class TextColumn(Column):
    dtype, has_values = np.dtype(np.str_), False

    def __init__(self, texts: Sequence[str], origin: str, lines: Sequence[int] = ()) -> None:
        self.texts, self.origin, self.lines, self.shape = texts, origin, lines, (len(texts),)
        self.resident_bytes = sum(map(len, texts)) + 100 * len(texts)

    def locate(self, row: int) -> str:
        return f"{self.origin}, line {self.lines[row]}" if self.lines else super().locate(row)

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()


def read_texts(path: Path, text_column: Wanted, label_column: Wanted) -> tuple[list[Column], str]:
    """The texts, and the labels or else what to say where those are needed."""
    if path.suffix.lower() in JSON_SUFFIXES:
        header, rows = _records(path)
    else:
        header, rows = _table(path, text_column, label_column)
    if not rows:
        raise DataError(f"{path} has no texts")
    names, width = [name.casefold() for name in header], len(rows[0][1])

    def position(wanted: Wanted, usual: Sequence[str], flag: str) -> int | None:
        if wanted is None:
            return next((names.index(name) for name in usual if name in names), None)
        if str(wanted).casefold() in names:
            return names.index(str(wanted).casefold())
        if str(wanted).removeprefix("-").isdecimal() and -width <= int(wanted) < width:
            return int(wanted) % width
        known = ", ".join(header) or f"0 to {width - 1}"
        raise DataError(f"{flag}: {path} has no column '{wanted}'; it has {known}")

    text = position(text_column, _TEXT_NAMES, "--text-column")
    label = position(label_column, _LABEL_NAMES, "--label-column")
    free = [
        i for i in range(width) if i not in (text, label) and names[i : i + 1] not in ([""], ["id"])
    ]
    if text is None and len(free) != 1:
        known = ", ".join(header) or "its columns"
        raise DataError(f"{path}: say with --text-column which of {known} holds the texts")
    text = free.pop() if text is None else text
    label = free[0] if label is None and len(free) == 1 else label
    lines = [line for line, _ in rows]
    texts = [require_decoded(cells[text], path, line) for line, cells in rows]
    for line in (line for line, own in zip(lines, texts, strict=True) if not own):
        raise DataError(
            f"{path}, line {line} has no text"
            + ". Chats are for a language model, and this is none" * ("messages" in names)
        )
    samples = TextColumn(texts, str(path), lines)
    samples.paths = [path]
    if label is None:
        return [samples], no_labels(path)
    for line, cells in (row for row in rows if row[1][label].casefold() in MISSING):
        return [
            samples
        ], f"{path}, line {line} has '{cells[label]}' as its label, but needs one class"
    labels = [require_decoded(cells[label], path, line) for line, cells in rows]
    return [samples, ArrayColumn(np.array(labels), str(path), lines)], ""


def text_rows(path: Path, most: int | None = None, delimiter: str = "") -> list[Row]:
    """Texts hold commas and semicolons, so the delimiter is the one that gives even rows."""

    def evenness(candidate: str) -> float:
        try:
            rows = text_rows(path, SAMPLE_ROWS, candidate)
        except DataError:
            return 0
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with reading(path), open_text(path) as file:
        if not delimiter:  # A table of one column has none, and is quoted as if it had commas.
            best = max("\t,;|", key=evenness)
            delimiter = best if evenness(best) >= 0.5 else ","
        # Tab-separated texts are mostly written bare, and may then begin with a quote.
        is_bare = delimiter == "\t" and any(line.count('"') % 2 for line in file) and _is_even(path)
        file.seek(0)
        quote = None if is_bare else '"'
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, quotechar=quote)
        found, start = list[Row](), 1
        try:
            for cells in islice(reader, most):
                if any(cells := [cell.strip() for cell in cells]):
                    found.append((start, cells))
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{path}, line {start} is not CSV text ({error})") from None
        return found


def _is_even(path: Path) -> bool:
    with open_text(path) as file:
        return len({line.count("\t") for line in file if line.strip()}) == 1


def _table(path: Path, text_column: Wanted, label_column: Wanted) -> tuple[list[str], list[Row]]:
    """The header, if it has one, and the rows below it."""
    rows, given = (
        text_rows(path),
        [str(w).casefold() for w in (text_column, label_column) if w is not None],
    )
    widths = Counter(len(list(filter(None, cells))) for _, cells in rows[:SAMPLE_ROWS][::-1])
    usual = widths.most_common(1)[0][0] if rows else 0
    # Titles fill fewer cells. The first does not count, as pandas leaves it empty in a header.
    rows = list(dropwhile(lambda row: len(list(filter(None, row[1][1:]))) < usual - 1, rows))
    words = {*_TEXT_NAMES, *_LABEL_NAMES, *(word for word in given if not is_number(word))}
    first = [cell.casefold() for _, cells in rows[:1] for cell in cells]
    if path.suffix.lower() == ".txt" and not given and not set(first).intersection(_TEXT_NAMES):
        return [], [(number, [line]) for number, line in read_lines(path).items()]
    has_header = _is_header([cells for _, cells in rows], words)
    header, rows = (rows[0][1], rows[1:]) if has_header else ([], rows)
    width = len(header) or (len(rows[0][1]) if rows else 0)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{path}, line {line} has {len(cells)} columns, but the first row has {width}; a "
                "text that holds the separator needs quotes around it"
            )
    return header, [(line, cells[:width]) for line, cells in rows]


def _is_header(rows: Sequence[Sequence[str]], words: Collection[str]) -> bool:
    """Whether the first row is one. Labels come again, and a column's name does not."""
    if not rows[1:]:
        return bool(rows) and any(cell.casefold() in words for cell in rows[0])
    columns = [
        Counter(row[i].casefold() for row in rows[1:] if row[i:]) for i in range(len(rows[0]))
    ]
    pairs = [(cell.casefold(), below) for cell, below in zip(rows[0], columns, strict=True)]
    if any(cell in words and cell not in below for cell, below in pairs):
        return True
    return any(cell not in below and min(below.values(), default=0) > 1 for cell, below in pairs)


def _records(path: Path) -> tuple[list[str], list[Row]]:
    records = {}
    lines = read_lines(path)
    if next(iter(lines.values()), "").startswith("["):
        raise DataError(f"{path} is one JSON list; save it as JSON lines, with an object a line")
    for number, line in lines.items():
        try:
            records[number] = {key.casefold(): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            raise DataError(f"{path}, line {number} is not a JSON object") from None
    keys = list(dict.fromkeys(key for record in records.values() for key in record))[:100]

    def cell(value: object) -> str:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value  # doccano's.
        is_plain = isinstance(value, str | int | float)
        return str(int(value) if isinstance(value, bool) else value).strip() if is_plain else ""

    return keys, [(n, [cell(record.get(key)) for key in keys]) for n, record in records.items()]
