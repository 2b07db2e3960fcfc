"""A language model's training data before tokenization: plain texts and chats."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ...errors import DataError
from ..arrays.numpy_files import list_folder_arrays
from ..base import DataFormat, DataPath, FormatHints, LeftOut, Splits, leave_out, leave_out_columns
from ..columns import Column
from ..folders import filter_by_suffix, sort_paths
from ..packed_list import PackedList
from ..splits import SplitFiles, assign_splits, find_split, group_by_split
from ..tabular.csv_table import read_csv_table
from ..tabular.json_records import is_json_file, iterate_json_records
from ..tabular.numeric_table import is_numeric_table
from ..tabular.records import CSV_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, find_column, is_position
from ..text_files import read_text, require_decoded, require_file_decoded
from ..unsupported import describe_unsupported, has_unsupported_suffix
from .chats import (
    ANSWER_KEYS,
    CHAT_KEYS,
    FLAT_FORMS,
    PROMPT_KEYS,
    Document,
    find_used_keys,
    get_fields,
    parse_document,
    parse_prompt,
)

PLAIN_TEXT_SUFFIXES = (".txt", ".md", ".text")

_RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES)
# The whole name without its suffix. In capitals, more may follow, as in LICENSE-MIT.
_DOCUMENTATION = re.compile(
    r"(?i:readme|licen[cs]e|copying|notice|changelog|citation)|(README|LICEN[CS]E)[-_.].*"
)
_MAX_METADATA_BYTES = 1 << 20

Records = Iterator[tuple[str, object]]
"""Unparsed records, each after its location, such as "chats.jsonl, line 3"."""


class Corpus(Column):
    """A column of texts and chats. `locations` says where each is, for messages."""

    dtype = np.dtype(np.str_)
    has_values = False  # `read` cannot return arrays: the texts must be tokenized first.

    def __init__(
        self, documents: Sequence[Document], locations: PackedList[str], origin: str
    ) -> None:
        if not documents:
            raise DataError(f"{origin} has no texts")
        self.documents = documents
        self.locations = locations
        self.origin = origin
        self.shape = (len(documents),)
        self.resident_bytes = locations.resident_bytes
        if isinstance(documents, PackedList):
            self.resident_bytes += documents.resident_bytes

    def locate(self, row: int) -> str:
        return self.locations[row]


class CorpusFormat(DataFormat):
    """Texts, chats or prompts for a language model: a text, JSON or CSV file, or a folder."""

    def matches(self, data: DataPath) -> bool:
        if data.hints.expected not in ("corpus", "prompts") or _may_hold_token_ids(data):
            return False
        return data.is_folder or not has_unsupported_suffix(data.path)

    def read(self, data: DataPath) -> Splits:
        files = _list_split_files(data)
        left_out = list(files.left_out)
        corpora = [
            _read_corpus(data.path, paths, data.hints, left_out)
            for paths in (files.train, files.validation)
            if paths or paths is files.train
        ]
        return Splits(corpora[:1], corpora[1:], left_out=left_out)


def make_corpus(records: Iterable[object], origin: str, are_prompts: bool = False) -> Corpus:
    """Return a corpus of Python objects: strings, records, or lists of messages."""
    documents = []
    locations = PackedList[str]()
    for index, record in enumerate(records):
        location = f"{origin}, item {index}"
        if document := _parse_record(record, location, None, are_prompts):
            documents.append(document)
            locations.append(location)
    return Corpus(documents, locations, origin)


def _may_hold_token_ids(data: DataPath) -> bool:
    """Return whether the path holds arrays or a numeric table, which other formats read."""
    if data.suffix in (".npz", ".npy"):
        return True
    if data.is_folder:
        return bool(list_folder_arrays(data.path, data.files))
    is_table = data.suffix in TABLE_SUFFIXES and data.hints.text_column is None
    return is_table and is_numeric_table(data)


def _list_split_files(data: DataPath) -> SplitFiles:
    """Return the training files and, if there are any, the validation files."""
    if not data.is_folder:
        return SplitFiles([data.path])
    candidates = filter_by_suffix(data.files, (*_RECORD_SUFFIXES, *PLAIN_TEXT_SUFFIXES))
    documentation = [
        path
        for path in filter_by_suffix(candidates, PLAIN_TEXT_SUFFIXES)
        if _DOCUMENTATION.fullmatch(path.stem)
    ]
    files = sort_paths(set(candidates).difference(documentation))
    if not files and (unsupported := list(filter(has_unsupported_suffix, data.files))):
        raise DataError(describe_unsupported(unsupported[0]))
    has_plain_text = bool(filter_by_suffix(files, PLAIN_TEXT_SUFFIXES))
    metadata = [path for path in files if _is_metadata(path, has_plain_text)]
    if len(metadata) == len(files):  # Reading them gives an error that names what they lack.
        metadata = []
    files = sort_paths(set(files).difference(metadata))

    records = filter_by_suffix(files, _RECORD_SUFFIXES)
    texts = filter_by_suffix(files, PLAIN_TEXT_SUFFIXES)
    if records and texts and not all(find_split(*data.get_names(path)) for path in files):
        raise DataError(
            f"{data.path} has both records, such as {records[0].name}, and plain text, such as "
            f"{texts[0].name}. Leave one kind out, as with --exclude '*{texts[0].suffix}'"
        )

    def get_names(path: Path) -> list[str]:
        # Files of records are often named like `chats_val.jsonl`. A text's title may say anything.
        words = [] if texts else re.split(r"[_ .-]", path.stem)
        return [*data.get_names(path), *words[:1], *words[-1:]]

    by_split = group_by_split(files, get_names)
    if "train" in by_split:
        by_split["train"] += by_split.pop(None, [])
    splits = assign_splits(by_split)
    left_out = leave_out([*documentation, *metadata], "documentation or metadata")
    return splits._replace(left_out=[*splits.left_out, *left_out])


def _is_metadata(path: Path, is_beside_plain_text: bool) -> bool:
    """Return whether a file is one JSON object that has none of a sample's fields.

    Beside plain text, a field named `text` is taken to describe that text.
    """
    if path.suffix.lower() != ".json" or path.stat().st_size > _MAX_METADATA_BYTES:
        return False
    records = list(islice(iterate_json_records(path), 2))
    if len(records) != 1 or records[0].unit == "item" or not isinstance(records[0].value, dict):
        return False
    sample_keys = {*CHAT_KEYS, *PROMPT_KEYS, *ANSWER_KEYS}
    if not is_beside_plain_text:
        sample_keys.add("text")
    return sample_keys.isdisjoint(get_fields(records[0].value))


def _read_corpus(
    origin: Path, files: Sequence[Path], hints: FormatHints, left_out: list[LeftOut]
) -> Corpus:
    """Read these files as one corpus, and add what is not used of them to `left_out`.

    With a label column, each label is its text's answer.
    """
    are_prompts = hints.expected == "prompts"
    text_key = None if hints.text_column is None else str(hints.text_column)
    label_key = None if hints.label_column is None else str(hints.label_column)
    chosen_keys = {(text_key or "text").casefold(), (label_key or "").casefold()}
    ignored_keys = {str(key).casefold() for key in hints.ignored_columns}
    documents = PackedList[Document]()
    locations = PackedList[str]()
    unused_keys: dict[str, None] = {}
    empty_locations = PackedList[str]()
    for path in files:
        for location, record in _read_records(path, hints, left_out):
            if isinstance(record, Mapping):
                fields = get_fields(record)
                record = {key: value for key, value in fields.items() if key not in ignored_keys}
                used_keys = chosen_keys if hints.selects_columns else find_used_keys(record)
                filled_keys = (key for key, value in record.items() if key and value != "")
                if not are_prompts:
                    unused_keys |= dict.fromkeys(k for k in filled_keys if k not in used_keys)
            if label_key is not None:
                record = _convert_to_prompt_record(record, text_key or "text", label_key, location)
            key = None if label_key else text_key
            if document := _parse_record(record, location, key, are_prompts):
                documents.append(document)
                locations.append(location)
            else:
                empty_locations.append(location)
    left_out += leave_out_columns(origin, list(unused_keys))
    if empty_locations:
        count = len(empty_locations)
        left_out.append(
            LeftOut(f"Empty texts are left out: {count:,}, first in {empty_locations[0]}")
        )
    documents.move_to_disk()  # They are read once to be tokenized, and a few again at the end.
    corpus = Corpus(documents, locations, str(origin))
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


def _parse_record(record: object, location: str, text_key: str | None, is_prompt: bool) -> Document:
    try:
        if is_prompt:
            return parse_prompt(record, text_key)
        return parse_document(record, text_key)
    except DataError as error:
        raise DataError(f"{location} {error}") from None


def _read_records(path: Path, hints: FormatHints, left_out: list[LeftOut]) -> Records:
    """Read a CSV or JSON file's records. Any other file is one text, or a prompt a line."""
    if path.suffix.lower() in CSV_SUFFIXES:
        yield from _read_csv_records(path, hints, left_out)
        return
    require_file_decoded(path)
    if is_json_file(path):
        yield from _read_json_records(path)
    elif hints.expected == "prompts":
        for number, line in enumerate(read_text(path).split("\n"), start=1):
            if line.strip():
                yield f"{path}, line {number}", line.strip()
    else:
        text = read_text(path).replace("\r\n", "\n")
        yield str(path), "" if text.isspace() else text


def _read_json_records(path: Path) -> Records:
    records = iterate_json_records(path)
    first = next(records, None)
    if first is None:
        return
    if first.unit == "item" and isinstance(first.value, dict) and "role" in first.value:
        yield f"{path}, line 1", [first.value, *(record.value for record in records)]  # One chat.
        return
    for number, value, unit in chain([first], records):
        yield f"{path}, {unit} {number}", value


def _read_csv_records(path: Path, hints: FormatHints, left_out: list[LeftOut]) -> Records:
    """Return each row as a dictionary. A column given by number is under that number."""
    text_key = hints.text_column
    has_header = text_key is None or not is_position(text_key)
    text_name = str(text_key).casefold() if text_key and has_header else "text"
    table = read_csv_table(path, {*PROMPT_KEYS, *ANSWER_KEYS, text_name}, has_header=has_header)
    if has_header and not table.header:
        raise DataError(f"{path} needs a header with {FLAT_FORMS}")
    table.require_even_rows(allow_short=True)
    left_out += table.list_skipped_lines()
    table, _ = table.without_columns(hints.ignored_columns)
    names = table.header or list(map(str, range(table.width)))
    keys = dict(enumerate(names))
    for key in text_key, hints.label_column:
        if key is not None and is_position(key):
            keys[find_column(path, table.header, table.width, key)] = str(key)
    for line, cells in table.rows:
        record = {
            name: require_decoded(cells[position], path, line)
            for position, name in keys.items()
            if position < len(cells)
        }
        yield table.locate(line), record
