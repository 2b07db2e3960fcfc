"""A folder with a table for each split, such as `train.csv` and `val.csv`."""

from pathlib import Path

from ...errors import DataError
from ..base import DataFormat, DataPath, Splits, leave_out
from ..folders import MEDIA_SUFFIXES, filter_by_suffix
from ..splits import assign_splits, group_by_split
from .csv_reader import sniff_rows
from .records import CSV_SUFFIXES, JSON_SUFFIXES, is_file_name


class TableFolderFormat(DataFormat):
    """A folder of CSV or JSON Lines files, or of images or audio that such files list."""

    def matches(self, data: DataPath) -> bool:
        if not data.is_folder or data.hints.expected in ("boxes", "masks"):
            return False
        tables = _list_tables(data)
        if not filter_by_suffix(data.files, MEDIA_SUFFIXES) or data.hints.selects_columns:
            return bool(tables)
        return bool(tables) and all(map(_lists_files, tables))

    def read(self, data: DataPath) -> Splits:
        tables = _list_tables(data)
        by_split = group_by_split(tables, lambda path: data.get_names(path))
        files = assign_splits(by_split)
        for paths in files.train, files.validation:
            if len(paths) > 1:
                raise DataError(
                    f"{data.path} has several tables for one split, such as {paths[0].name} and "
                    f"{paths[1].name}. Give one as --data, or leave the others out with --exclude"
                )
        splits = data.read_path(files.train[0])
        left_out = [*splits.left_out, *files.left_out]
        if files.validation:
            held_out = data.read_path(files.validation[0])
            if len(held_out.train) == len(splits.train):
                splits = splits._replace(validation=held_out.train)
                left_out += held_out.left_out
            elif "val" in by_split:
                raise DataError(held_out.no_targets_message or splits.no_targets_message)
            else:
                left_out += leave_out(files.validation, "a test split without labels")
        listed = {path for column in (*splits.train, *splits.validation) for path in column.paths}
        unlisted = [p for p in filter_by_suffix(data.files, MEDIA_SUFFIXES) if p not in listed]
        left_out += leave_out(unlisted, "not in the tables", is_warning=True)
        return splits._replace(left_out=left_out, other_files=[*files.train, *files.validation])


def _list_tables(data: DataPath) -> list[Path]:
    """Return the CSV and JSON Lines files. A .json file counts only for a text model."""
    tables = filter_by_suffix(data.files, (*CSV_SUFFIXES, *JSON_SUFFIXES))
    without_json = [path for path in tables if path.suffix.lower() != ".json"]
    return without_json or (tables if data.hints.expected == "text" else [])


def _lists_files(table: Path) -> bool:
    rows = sniff_rows(table) if table.suffix.lower() in CSV_SUFFIXES else []
    return any(is_file_name(cell) for cells in rows for cell in cells)
