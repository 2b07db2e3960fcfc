"""The list of data formats, and the functions that open a path with the first that matches."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError
from .arrays.formats import ArrayFileFormat, ArrayFolderFormat, is_archive
from .base import SUPPORTED_DATA, DataFormat, DataKind, DataPath, FormatHints, Splits
from .image.formats.coco import CocoFormat
from .image.formats.masks import MaskFormat
from .image.formats.voc import VocFormat
from .image.formats.yolo import YoloConfigFormat, YoloFormat
from .media import ClassFoldersFormat, LooseFilesFormat, describe_missing_labels, read_unlabelled
from .tabular.numeric_table import NumericTableFormat
from .text.corpus import CorpusFormat
from .text.labelled_texts import TextRecordsFormat

FORMATS: list[DataFormat] = [
    CorpusFormat(),
    NumericTableFormat(),
    TextRecordsFormat(),
    ArrayFolderFormat(),
    YoloConfigFormat(),
    VocFormat(),
    YoloFormat(),
    CocoFormat(),
    MaskFormat(),
    ClassFoldersFormat(),
    LooseFilesFormat(),
    ArrayFileFormat(),
]
"""The formats in order of precedence."""

_ADVICE_BY_SUFFIX = {".zip": ". Unpack it", ".xlsx": ". Save it as CSV"}


def register_format(format: DataFormat) -> None:
    """Add a format from outside the package. It takes precedence over all earlier ones."""
    FORMATS.insert(0, format)


def open_path(path: Path, hints: FormatHints) -> Splits:
    """Read a file or folder with the first format that matches it."""
    _require_exists(path)
    return _read_any_format(DataPath(path, hints, _read_any_format))


def open_files(paths: Sequence[Path], expected: DataKind) -> Splits:
    """Read images or audio without targets from these files and, recursively, these folders."""
    for path in paths:
        _require_exists(path)
    return read_unlabelled(paths, expected)


def _require_exists(path: Path) -> None:
    if not path.exists():
        raise DataError(f"cannot read {path}: no such file or folder")


def _read_any_format(data: DataPath) -> Splits:
    for data_format in FORMATS:
        if data_format.matches(data):
            return data_format.read(data)
    if data.is_folder:
        raise DataError(_describe_unknown_folder(data))
    raise DataError(_describe_unknown_file(data))


def _describe_unknown_folder(data: DataPath) -> str:
    """Return the error message for a folder that no format matches."""
    if data.hints.selects_columns:
        flag = "--label-column" if data.hints.text_column is None else "--text-column"
        return f"{flag} goes with a CSV file, but {data.path} is a folder"
    if data.hints.expected == "text":
        return f"{data.path} is a folder, but texts must be in one CSV or JSONL file"
    return describe_missing_labels(data.path)


def _describe_unknown_file(data: DataPath) -> str:
    """Return the error message for a file that no format matches."""
    mime_type = mimetypes.guess_type(data.path)[0] or ""
    if mime_type.startswith("image/"):
        description = "a single image"
    else:
        description = f"a {data.suffix or 'plain'} file"
    if is_archive(data.path):
        description += " without arrays"
    advice = _ADVICE_BY_SUFFIX.get(data.suffix, "")
    return f"{data.path} is {description}; {SUPPORTED_DATA}{advice}"
