"""A table that lists image or audio files, with a label or some numbers for each."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ...errors import DataError
from ..base import TEXT_KINDS, DataFormat, DataPath, Splits, leave_out_columns
from ..columns import ArrayColumn
from ..folders import list_files, normalize_name
from ..media import open_media_files
from .csv_reader import sniff_rows
from .csv_table import read_csv_table
from .numbers import is_number, parse_number
from .records import (
    CSV_SUFFIXES,
    LABEL_COLUMN_NAMES,
    RecordTable,
    describe_missing_label_column,
    find_column,
    is_file_name,
    read_label_column,
)

_FILE_COLUMN_NAMES = ("file", "filename", "file_name", "path", "filepath", "image", "audio")
_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "category")


class FileTableFormat(DataFormat):
    """A CSV file with a column of file names, which are relative to its folder or lie below it."""

    def matches(self, data: DataPath) -> bool:
        is_for_texts = data.hints.expected in TEXT_KINDS or data.hints.text_column
        if data.is_folder or data.suffix not in CSV_SUFFIXES or is_for_texts:
            return False
        rows = sniff_rows(data.path)
        sample = next((cells for cells in reversed(rows) if any(map(is_file_name, cells))), None)
        if sample is None:
            return False
        # With features beside them, file names only say where each row came from.
        numbers = sum(map(is_number, sample))
        others = len(sample) - numbers - 1
        has_label_column = data.hints.label_column is not None or any(
            cell.casefold() in _LABEL_NAMES for cells in rows for cell in cells
        )
        if has_label_column and numbers > 1 and others <= 1:
            return data.hints.expected != "audio" and _lists_existing_file(data.path, sample)
        return _lists_existing_file(data.path, sample) or numbers <= 1

    def read(self, data: DataPath) -> Splits:
        label_key = data.hints.label_column
        known_names = {*_FILE_COLUMN_NAMES, *_LABEL_NAMES, str(label_key).casefold()}
        table = read_csv_table(data.path, known_names)
        table.require_even_rows()
        table, ignored = table.without_columns(data.hints.ignored_columns)
        positions = (i for _, cells in table.rows for i, c in enumerate(cells) if is_file_name(c))
        file_position = next(positions, None)
        if file_position is None:
            raise DataError(f"{data.path}: --ignore-column leaves no column of file names")
        files = locate_files(table, ((line, cells[file_position]) for line, cells in table.rows))
        inputs = open_media_files(str(data.path), files, data.hints.expected)

        target_positions = _find_target_positions(table, file_position, label_key)
        used = {file_position, *target_positions}
        table.require_no_split_column(set(range(table.width)) - used)
        unused = [name for i, name in enumerate(table.header) if i not in used and i not in ignored]
        splits = Splits(
            [inputs], left_out=[*table.list_skipped_lines(), *leave_out_columns(data.path, unused)]
        )
        if not target_positions:
            return splits._replace(no_targets_message=describe_missing_label_column(data.path))
        if len(target_positions) == 1:
            return splits._replace(train=[inputs, read_label_column(table, target_positions[0])])
        values = _read_numbers(table, target_positions)
        targets = ArrayColumn(values, str(data.path), table.list_lines())
        targets.paths = [data.path]
        if table.header and np.isin(values, (0, 1)).all():  # A column per class.
            targets.names = [table.header[i].strip() for i in target_positions]
        return splits._replace(train=[inputs, targets])


def _lists_existing_file(table_path: Path, cells: Sequence[str]) -> bool:
    name = next(cell for cell in cells if is_file_name(cell))
    return bool(_FileFinder(table_path.parent).find(name))


def _find_target_positions(
    table: RecordTable, file_position: int, label_key: str | int | None
) -> list[int]:
    """Return the label column or, without one, all other columns if they hold numbers."""
    if label_key is not None:
        return [find_column(table.path, table.header, table.width, label_key)]
    names = [name.casefold() for name in table.header]
    if named := [names.index(name) for name in _LABEL_NAMES if name in names]:
        return named[:1]
    filled: set[int] = set()
    numeric: set[int] = set()
    for _, cells in table.rows:
        filled.update(i for i, cell in enumerate(cells) if cell)
        numeric.update(i for i, cell in enumerate(cells) if is_number(cell))
    others = [
        i for i in sorted(filled - {file_position}) if not names or names[i] not in ("", "id")
    ]
    return others if len(others) == 1 or numeric.issuperset(others) else []


def _read_numbers(table: RecordTable, positions: Sequence[int]) -> np.ndarray:
    for line, cells in table.rows:
        for position in positions:
            if not is_number(cells[position]):
                raise DataError(f"{table.locate(line)} has '{cells[position]}', which is no number")
    return np.array([[parse_number(cells[i]) for i in positions] for _, cells in table.rows])


def locate_files(table: RecordTable, names: Iterable[tuple[int, str]]) -> list[Path]:
    """Return the files that a table names. Each name comes after its line number."""
    finder = _FileFinder(table.path.parent)
    files = []
    for line, name in names:
        matches = finder.find(name)
        if len(matches) != 1:
            problem = f"fits {len(matches)} files" if matches else "is not"
            raise DataError(
                f"{table.locate(line)} names '{name}', which {problem} in "
                f"{table.path.parent.resolve()}"
            )
        files += matches
    return files


class _FileFinder:
    """Finds the file that a table names: at that path, or else by its name in any subfolder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_name: dict[str, list[Path]] | None = None

    def find(self, name: str) -> list[Path]:
        path = self._folder / name.replace("\\", "/")
        if path.is_file():
            return [path]
        if self._by_name is None:
            self._by_name = {}
            for file in list_files(self._folder):
                self._by_name.setdefault(normalize_name(file.name), []).append(file)
        matches = self._by_name.get(normalize_name(path.name), [])
        in_same_folder = [file for file in matches if file.parent.name == path.parent.name]
        return in_same_folder or matches
