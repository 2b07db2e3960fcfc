"""A language model's training data before tokenization: plain texts and chats."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import DataError
from ..arrays.numpy_files import list_folder_arrays
from ..base import DataFormat, DataPath, FormatHints, Splits
from ..columns import Column
from ..folders import filter_by_suffix, list_files
from ..splits import get_validation_files, group_by_split
from ..tabular.numeric_table import is_numeric_table
from ..tabular.records import (
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    find_column,
    is_json_file,
    is_position,
    read_csv_table,
    read_json_records,
)
from ..text_files import read_text, require_decoded, require_file_decoded
from .chats import ANSWER_KEYS, FLAT_FORMS, PROMPT_KEYS, Document, get_fields, parse_document

PLAIN_TEXT_SUFFIXES = (".txt", ".md", ".text")

Records = dict[str, object]
"""Unparsed records by their location, such as "chats.jsonl, line 3"."""


class Corpus(Column):
    """A column of texts and chats. The keys of `documents` are their locations, for messages."""

    dtype = np.dtype(np.str_)
    has_values = False  # `read` cannot return arrays: the texts must be tokenized first.

    def __init__(self, items: Mapping[str, Document], origin: str) -> None:
        if not items:
            raise DataError(f"{origin} has no texts")
        self.documents = items
        self.origin = origin
        self.shape = (len(items),)


class CorpusFormat(DataFormat):
    """Texts or chats for a language model: a text, JSON or CSV file, or a folder of files.

    Of a folder, the JSON files are read or, if it has none, the plain text files.
    """

    def matches(self, data: DataPath) -> bool:
        return data.hints.expected == "corpus" and not _may_hold_token_ids(data)

    def read(self, data: DataPath) -> Splits:
        corpora = [_read_corpus(data.path, files, data.hints) for files in _list_split_files(data)]
        return Splits(corpora[:1], corpora[1:])  # Training, and validation if there is any.


def make_corpus(records: Iterable[object], origin: str) -> Corpus:
    """Return a corpus of Python objects: strings, records, or lists of messages."""
    located = {f"{origin}, item {index}": record for index, record in enumerate(records)}
    return _parse_corpus(located, origin, text_key=None)


def _may_hold_token_ids(data: DataPath) -> bool:
    """Return whether the path holds arrays or a numeric table, which other formats read."""
    if data.suffix in (".npz", ".npy"):
        return True
    if data.is_folder:
        return bool(list_folder_arrays(data.path))
    is_table = data.suffix in TABLE_SUFFIXES and data.hints.text_column is None
    return is_table and is_numeric_table(data)


def _list_split_files(data: DataPath) -> list[list[Path]]:
    """Return the training files and, if there are any, the validation files."""
    if not data.is_folder:
        return [[data.path]]
    files = list_files(data.path)
    files = filter_by_suffix(files, JSON_SUFFIXES) or filter_by_suffix(files, PLAIN_TEXT_SUFFIXES)
    splits = group_by_split(
        files, lambda file: [*file.relative_to(data.path).parts[:-1], file.stem]
    )
    if "train" not in splits:
        return [files]
    training = splits["train"] + splits.get(None, [])
    validation = get_validation_files(splits)
    return [training, validation] if validation else [training]


def _read_corpus(origin: Path, files: Sequence[Path], hints: FormatHints) -> Corpus:
    """Read these files as one corpus. With a label column, each label is its text's answer."""
    text_key = None if hints.text_column is None else str(hints.text_column)
    label_key = None if hints.label_column is None else str(hints.label_column)
    records: Records = {}
    for path in files:
        records |= _read_records(path, text_key, label_key)
    if label_key is not None:
        records = {
            location: _convert_to_prompt_record(record, text_key or "text", label_key, location)
            for location, record in records.items()
        }
        text_key = None
    corpus = _parse_corpus(records, str(origin), text_key)
    corpus.paths = files
    return corpus


def _convert_to_prompt_record(
    record: object, text_key: str, label_key: str, location: str
) -> dict[str, object]:
    """Return a record with this one's text as the prompt, and its label as the completion."""
    fields = get_fields(record) if isinstance(record, Mapping) else {}
    for key in text_key, label_key:
        if key.casefold() not in fields:
            raise DataError(f"{location} has no column with the name {key}")
    return {"prompt": fields[text_key.casefold()], "completion": fields[label_key.casefold()]}


def _parse_corpus(records: Records, origin: str, text_key: str | None) -> Corpus:
    """Parse each record as a text or a chat. Empty texts are left out."""
    documents = {}
    for location, record in records.items():
        try:
            document = parse_document(record, text_key)
        except DataError as error:
            raise DataError(f"{location} {error}") from None
        if document:
            documents[location] = document
    return Corpus(documents, origin)


def _read_records(path: Path, text_key: str | None, label_key: str | None) -> Records:
    """Read a CSV or JSON file's records. Any other file is one plain text."""
    if path.suffix.lower() in CSV_SUFFIXES:
        return _read_csv_records(path, text_key, label_key)
    if is_json_file(path):
        return _read_json_records(path)
    text = read_text(path).replace("\r\n", "\n")
    require_file_decoded(text, path)
    return {str(path): text if text.strip() else ""}


def _read_json_records(path: Path) -> Records:
    require_file_decoded(read_text(path), path)
    records, unit = read_json_records(path)
    first = next(iter(records.values()), None)
    if unit == "item" and isinstance(first, dict) and "role" in first:  # The list is one chat.
        return {f"{path}, line 1": list(records.values())}
    return {f"{path}, {unit} {number}": record for number, record in records.items()}


def _read_csv_records(path: Path, text_key: str | None, label_key: str | None) -> Records:
    """Return each row as a dictionary. A column given by number is also under that number."""
    known_names = {*PROMPT_KEYS, *ANSWER_KEYS}
    has_header = text_key is None or not is_position(text_key)
    known_names.add(text_key.casefold() if text_key and has_header else "text")
    table = read_csv_table(path, known_names, has_header=has_header)
    if has_header and not table.header:
        raise DataError(f"{path} needs a header with {FLAT_FORMS}")
    table.require_even_rows(allow_short=True)
    positions = {name: position for position, name in enumerate(table.header)}
    for key in text_key, label_key:
        if key is not None and is_position(key):
            positions[key] = find_column(path, table.header, table.width, key)
    records: Records = {}
    for line, cells in table.rows:
        records[table.locate(line)] = {
            name: require_decoded(cells[position], path, line)
            for name, position in positions.items()
            if position < len(cells)
        }
    return records
