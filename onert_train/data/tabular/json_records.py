"""Reading records from JSON Lines, a JSON list or a single JSON object."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import DataError
from ..columns import translate_read_errors
from ..packed_list import PackedList
from ..text_files import (
    iterate_lines,
    open_text,
    read_beginning,
    read_text,
)
from .csv_reader import Row
from .records import CSV_SUFFIXES, JSON_SUFFIXES, RecordTable

MAX_JSON_KEYS = 100
_MAX_FIRST_RECORD_LENGTH = 1 << 22
_JSON_CHUNK_CHARACTERS = 1 << 13
_INDENTED_JSON = re.compile(r"\s*[\[{][ \t\r]*\n")
_JSON_ITEM_END = re.compile(r"\s*([,\]])")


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
            positions.setdefault(key, len(positions))
        if len(positions) > MAX_JSON_KEYS:
            raise DataError(
                f"{path}, {unit} {number}: the records have over {MAX_JSON_KEYS} different fields. "
                "Keep only the text and the label"
            )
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
