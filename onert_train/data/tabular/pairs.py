"""Tables of pairs for an embedding: two texts or files that belong together, or have a score."""

from collections.abc import Sequence

import numpy as np

from ...errors import DataError
from ..base import DataFormat, DataPath, Splits, leave_out_columns
from ..columns import ArrayColumn, ClassNameColumn, Column
from ..media import open_media_files
from ..text.labelled_texts import TextColumn
from ..text_files import read_beginning, require_decoded
from .csv_table import read_csv_table
from .file_table import locate_files
from .json_records import is_json_file, read_json_table
from .numbers import NumberParser
from .records import CSV_SUFFIXES, JSON_SUFFIXES, RecordTable, find_column, is_file_name

PAIR, SCORE = 0, 1  # The values of a sample in a `ScoredPairColumn`.

_STEMS = ("sentence", "text", "question", "image", "file", "audio", "path")
_MEMBER_NAMES = (
    ("anchor", "positive"),
    ("query", "positive"),
    *((f"{stem}1", f"{stem}2") for stem in _STEMS),
    *((f"{stem}a", f"{stem}b") for stem in _STEMS),
)
_ANSWERS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_SCORE_NAMES = ("score", "similarity", "label", "isduplicate", "same")


class LinkedPairColumn(ClassNameColumn):
    """Each sample's identity. Samples that pairs link, directly or through others, share one."""


class ScoredPairColumn(ArrayColumn):
    """The number and the score of each sample's pair. A pair is two consecutive samples."""


class PairsFormat(DataFormat):
    """A CSV or JSON Lines file whose header names the two members of a pair."""

    def matches(self, data: DataPath) -> bool:
        if data.is_folder or data.suffix not in (*CSV_SUFFIXES, *JSON_SUFFIXES):
            return False
        if data.hints.text_column is not None or data.hints.expected not in (None, "text", "audio"):
            return False
        # Only a file that may have such a header is parsed.
        beginning = _simplify(read_beginning(data.path))
        if not any(first in beginning and second in beginning for first, second in _MEMBER_NAMES):
            return False
        table = data.cached(_read_table)
        members = _find_members(table.header)
        if members is None or data.hints.expected == "text":
            return members is not None
        # For another model, columns such as question1 and question2 may just be features.
        return any(is_file_name(cell) for _, cells in table.rows[:1] for cell in cells)

    def read(self, data: DataPath) -> Splits:
        table, ignored = data.cached(_read_table).without_columns(data.hints.ignored_columns)
        members = _find_members(table.header)
        if members is None or not table.rows:
            raise DataError(f"{data.path} has no pairs")
        table.require_even_rows()
        score = _find_score(table, data.hints.label_column)
        if score in ignored:
            score = None
        unused = [i for i in range(table.width) if i not in (*members, score, *ignored)]
        table.require_no_split_column(unused)
        names = [table.header[position] for position in unused if table.header[position]]
        if score is None and names and _simplify(table.header[members[1]]) != "positive":
            raise DataError(
                f"{data.path} has the column '{names[-1]}', which may say which pairs match. Give "
                "it as --label-column, or if all pairs match, leave it out with --ignore-column"
            )
        samples = _read_members(table, members)
        lines = [line for line, _ in table.rows for _ in members]
        targets: Column
        if score is None:
            kept, targets = _link_pairs(table, samples, lines)
            samples = [samples[position] for position in kept]
            lines = [lines[position] for position in kept]
        else:
            targets = _read_scores(table, score, lines)
        targets.paths = [data.path]
        left_out = [*table.list_skipped_lines(), *leave_out_columns(data.path, names)]
        return Splits([_open_samples(data, table, samples, lines), targets], left_out=left_out)


def _simplify(name: str) -> str:
    return name.casefold().replace("_", "").replace(" ", "")


def _read_table(data: DataPath) -> RecordTable:
    if is_json_file(data.path):
        return read_json_table(data.path)
    names = {name for pair in _MEMBER_NAMES for name in pair}
    spaced = {f"{name[:-1]}{gap}{name[-1]}" for name in names for gap in "_ "}
    return read_csv_table(data.path, names | spaced, has_header=True)


def _find_members(header: Sequence[str]) -> tuple[int, int] | None:
    names = list(map(_simplify, header))
    for first, second in _MEMBER_NAMES:
        if first in names and second in names:
            return names.index(first), names.index(second)
    return None


def _find_score(table: RecordTable, key: str | int | None) -> int | None:
    if key is not None:
        return find_column(table.path, table.header, table.width, key)
    names = list(map(_simplify, table.header))
    return next((names.index(name) for name in _SCORE_NAMES if name in names), None)


def _read_members(table: RecordTable, positions: Sequence[int]) -> list[str]:
    """Return both members of the first pair, then both of the second, and so on."""
    samples = []
    for line, cells in table.rows:
        for position in positions:
            if not require_decoded(cells[position], table.path, line, table.unit).strip():
                raise DataError(f"{table.locate(line)} has no {table.header[position]}")
            samples.append(cells[position])
    return samples


def _read_scores(table: RecordTable, position: int, lines: Sequence[int]) -> ScoredPairColumn:
    parser = NumberParser(table.path, ",")
    texts = [(line, cells[position]) for line, cells in table.rows]
    scores = np.array(
        [parser.parse_row(line, [_ANSWERS.get(text.casefold(), text)]) for line, text in texts]
    )
    if not np.isfinite(scores).all():
        raise DataError(f"{table.path} has a score that is not a finite number")
    if not np.ptp(scores):
        raise DataError(
            f"all pairs in {table.path} have the same score, so none is more similar. If they all "
            f"match, give --ignore-column {table.header[position]}"
        )
    rows = np.column_stack([np.arange(len(scores)), scores]).astype(np.float32)
    return ScoredPairColumn(rows.repeat(2, axis=0), str(table.path), lines)


def _link_pairs(
    table: RecordTable, samples: Sequence[str], lines: Sequence[int]
) -> tuple[list[int], LinkedPairColumn]:
    """Return the position of each distinct sample, and its identity, which is named by a line."""
    first_positions: dict[str, int] = {}
    positions = [first_positions.setdefault(sample, i) for i, sample in enumerate(samples)]
    parents = list(range(len(samples)))

    def find_root(position: int) -> int:
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    for pair in zip(positions[::2], positions[1::2], strict=True):
        earlier, later = sorted(map(find_root, pair))
        parents[later] = earlier
    kept = list(first_positions.values())
    names = [f"{table.path.name}, {table.unit} {lines[find_root(i)]}" for i in kept]
    return kept, LinkedPairColumn(np.array(names), str(table.path))


def _open_samples(
    data: DataPath, table: RecordTable, samples: Sequence[str], lines: Sequence[int]
) -> Column:
    if data.hints.expected != "text" and all(map(is_file_name, samples)):
        files = locate_files(table, zip(lines, samples, strict=True))
        return open_media_files(str(data.path), files, data.hints.expected)
    column = TextColumn(samples, str(data.path), lines if table.unit == "line" else None)
    column.paths = [data.path]
    return column
