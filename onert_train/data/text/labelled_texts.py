"""Texts for a classifier, with their labels: from CSV, from JSON, or one text per line."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import DataError
from ..base import ColumnKey, DataFormat, DataPath, Splits, leave_out_columns
from ..columns import Column
from ..packed_list import PackedList
from ..tabular.csv_reader import Row
from ..tabular.csv_table import read_csv_table
from ..tabular.json_records import is_json_file, read_json_table
from ..tabular.numbers import is_number
from ..tabular.records import (
    JSON_SUFFIXES,
    LABEL_COLUMN_NAMES,
    TABLE_SUFFIXES,
    RecordTable,
    describe_missing_label_column,
    find_column,
    is_file_name,
    read_label_column,
)
from ..text_files import iterate_lines, require_decoded
from ..unsupported import has_unsupported_suffix

# The column names that are recognised without a flag, in order of preference.
_TEXT_NAMES = ("text", "sentence", "review", "message", "utterance", "query", "comment", "tweet")
_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "category", "intent", "sentiment", "topic")

_BYTES_PER_STRING = 100  # An estimate of a Python string's overhead.


class TextColumn(Column):
    """A column of texts that are not tokenized yet."""

    dtype = np.dtype(np.str_)
    has_values = False  # `read` cannot return arrays: the texts must be tokenized first.

    def __init__(
        self, texts: Sequence[str], origin: str, lines: Sequence[int] | None = None
    ) -> None:
        self.texts = texts
        self.origin = origin
        self.lines = lines
        self.shape = (len(texts),)
        if isinstance(texts, PackedList):
            self.resident_bytes = texts.resident_bytes
        else:
            self.resident_bytes = sum(map(len, texts)) + _BYTES_PER_STRING * len(texts)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for text in self.texts:
            digest.update(json.dumps(text).encode())
        return digest.hexdigest()


class TextRecordsFormat(DataFormat):
    """A CSV or JSON file with a text and perhaps a label per record, or a .txt file of texts."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder or has_unsupported_suffix(data.path):
            return False
        if data.hints.selects_columns:
            return True
        if data.suffix == ".json":
            # Unless the model takes text, a .json file is read as COCO box annotations.
            return data.hints.expected == "text"
        return data.suffix in (*TABLE_SUFFIXES, *JSON_SUFFIXES)

    def read(self, data: DataPath) -> Splits:
        text_key, label_key = data.hints.text_column, data.hints.label_column
        chosen_keys = [key for key in (text_key, label_key) if key is not None]
        table = _read_table(data.path, [*chosen_keys, *data.hints.ignored_columns])
        if not table.rows:
            raise DataError(f"{data.path} has no texts")
        table, ignored = table.without_columns(data.hints.ignored_columns)
        text_position, label_position = _find_columns(table, text_key, label_key, ignored)
        texts = _read_texts(table, text_position)
        used = {text_position, label_position, *ignored}
        table.require_no_split_column(set(range(table.width)) - used)
        names = table.header or list(map(str, range(table.width)))
        unused = [name for position, name in enumerate(names) if position not in used and name]
        left_out = [
            *table.list_skipped_lines(),
            *leave_out_columns(data.path, unused),
        ]
        message = describe_missing_label_column(data.path)
        if label_position is not None:
            try:
                return Splits([texts, read_label_column(table, label_position)], left_out=left_out)
            except DataError as error:  # The texts alone are still good for prediction.
                message = str(error)
        return Splits([texts], no_targets_message=message, left_out=left_out)


def _read_table(path: Path, chosen_keys: Sequence[str | int]) -> RecordTable:
    """Read the file's records. `chosen_keys` are the columns that the user has given."""
    if is_json_file(path):
        return read_json_table(path)
    chosen_names = [str(key).casefold() for key in chosen_keys if not is_number(str(key))]
    table = read_csv_table(path, {*_TEXT_NAMES, *_LABEL_NAMES, *chosen_names})
    if path.suffix.lower() == ".txt" and not chosen_keys and not _names_text_column(table):
        return RecordTable(path, [], PackedList((n, [line]) for n, line in iterate_lines(path)))
    table.require_even_rows()
    return table


def _names_text_column(table: RecordTable) -> bool:
    """Return whether the first row has one of the usual names of a text column."""
    first_row = table.header or next((cells for _, cells in table.rows), [])
    return any(cell.casefold() in _TEXT_NAMES for cell in first_row)


def _find_columns(
    table: RecordTable, text_key: ColumnKey, label_key: ColumnKey, ignored: set[int]
) -> tuple[int, int | None]:
    """Return the positions of the text column and of the label column, if there is one.

    Each is the column that the user gave, or one with a usual name, or the only one that is left.
    """
    text_position = _find_named_column(table, text_key, _TEXT_NAMES)
    label_position = _find_named_column(table, label_key, _LABEL_NAMES)
    id_positions = [i for i, name in enumerate(table.header) if name.casefold() in ("", "id")]
    file_positions = [
        position
        for position in range(table.width)
        if table.width > 1 and all(is_file_name(cells[position]) for _, cells in table.rows)
    ]
    excluded = {text_position, label_position, *id_positions, *file_positions, *ignored}
    remaining = [position for position in range(table.width) if position not in excluded]
    if text_position is None:
        if len(remaining) != 1:
            names = ", ".join(table.header) or "its columns"
            raise DataError(
                f"{table.path}: say with --text-column which of {names} holds the texts"
            )
        text_position = remaining.pop()
    if label_position is None and len(remaining) == 1:
        label_position = remaining[0]
    return text_position, label_position


def _find_named_column(
    table: RecordTable, key: ColumnKey, usual_names: Sequence[str]
) -> int | None:
    """Return the position of the column `key` or, without a key, of the first usual name."""
    if key is not None:
        return find_column(table.path, table.header, table.width, key)
    names = [name.casefold() for name in table.header]
    return next((names.index(name) for name in usual_names if name in names), None)


def _get_cell(position: int, row: Row) -> str:
    return row[1][position]


def _read_texts(table: RecordTable, position: int) -> TextColumn:
    """Return the column at this position, refusing an empty text."""
    for number, cells in table.rows:
        if require_decoded(cells[position], table.path, number, table.unit).strip():
            continue
        message = f"{table.locate(number)} has no text"
        if "messages" in map(str.casefold, table.header):
            message += ". Chats are for a language model, and this model is not one"
        raise DataError(message)
    texts = table.rows.map(partial(_get_cell, position))
    column = TextColumn(texts, str(table.path), table.list_lines())
    column.paths = [table.path]
    return column
