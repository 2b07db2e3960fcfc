"""The list of data formats, and the functions that open a path with the first that matches."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError
from .accounting import account_for_files
from .arrays.formats import ArrayFileFormat, ArrayFolderFormat, is_archive
from .audio.background import mark_background
from .audio.noise_folder import NOISE_FOLDER, attach_noise, list_noise_files
from .base import SUPPORTED_DATA, DataFormat, DataPath, FormatHints, Splits
from .concatenation import concatenate_tables
from .edge_impulse import EdgeImpulseFormat
from .image.formats.coco import CocoFormat
from .image.formats.cvat import CvatFormat
from .image.formats.labelme import LabelMeFormat
from .image.formats.masks import MaskFormat
from .image.formats.voc import VocFormat
from .image.formats.yolo import YoloConfigFormat, YoloFormat
from .media import ClassFoldersFormat, LooseFilesFormat, describe_missing_labels, read_unlabelled
from .sensors.format import RecordingsFormat
from .tabular.file_table import FileTableFormat
from .tabular.numeric_table import NumericTableFormat
from .tabular.pairs import PairsFormat
from .tabular.records import JSON_SUFFIXES, TABLE_SUFFIXES
from .tabular.table_folder import TableFolderFormat
from .text.corpus import CorpusFormat
from .text.labelled_texts import TextRecordsFormat
from .unsupported import describe_unsupported

FORMATS: list[DataFormat] = [
    CorpusFormat(),
    PairsFormat(),
    FileTableFormat(),
    RecordingsFormat(),
    NumericTableFormat(),
    TextRecordsFormat(),
    ArrayFolderFormat(),
    EdgeImpulseFormat(),
    YoloConfigFormat(),
    VocFormat(),
    YoloFormat(),
    CocoFormat(),
    CvatFormat(),
    LabelMeFormat(),
    MaskFormat(),
    TableFolderFormat(),
    ClassFoldersFormat(),
    LooseFilesFormat(),
    ArrayFileFormat(),
]
"""The formats in order of precedence."""


def register_format(format: DataFormat) -> None:
    """Add a format from outside the package. It takes precedence over all earlier ones."""
    FORMATS.insert(0, format)


def open_path(path: Path, hints: FormatHints) -> Splits:
    """Read a file or folder with the first format that matches it, and account for its files."""
    _require_exists(path)
    data = DataPath(path, hints, _read_any_format)
    if noise_files := list_noise_files(data):
        rest = hints._replace(excluded=(*hints.excluded, NOISE_FOLDER))
        splits = _read_any_format(DataPath(path, rest, _read_any_format))
        splits = attach_noise(data, noise_files, splits)
    else:
        splits = _read_any_format(data)
    mark_background(splits.train)
    mark_background(splits.validation)
    return account_for_files(data, splits) if data.is_folder else splits


def open_files(paths: Sequence[Path], hints: FormatHints) -> Splits:
    """Read samples without targets: the rows of tables, or the images or audio at these paths."""
    for path in paths:
        _require_exists(path)
    sources = [DataPath(path, hints, _read_any_format) for path in paths]
    if all(map(_holds_tables, sources)):
        return concatenate_tables([open_path(path, hints) for path in paths])
    return read_unlabelled(sources)


def _holds_tables(data: DataPath) -> bool:
    return data.suffix in (*TABLE_SUFFIXES, *JSON_SUFFIXES) or RecordingsFormat().matches(data)


def _require_exists(path: Path) -> None:
    if not path.exists():
        raise DataError(f"cannot read {path}: no such file or folder")


def _read_any_format(data: DataPath) -> Splits:
    for position, data_format in enumerate(FORMATS):
        if data_format.matches(data):
            return _choose_among_rivals(FORMATS[position:], data).read(data)
    if data.is_folder:
        raise DataError(_describe_unknown_folder(data))
    raise DataError(_describe_unknown_file(data))


def _choose_among_rivals(formats: Sequence[DataFormat], data: DataPath) -> DataFormat:
    """Return the first format, which matches, unless a later one annotates more of the images."""
    best = formats[0]
    best_count = best.count_annotated_images(data)
    if best_count is None:
        return best
    for rival in formats[1:]:
        count = rival.count_annotated_images(data)
        if count is not None and count > best_count:
            best = rival
            best_count = count
    return best


def _describe_unknown_folder(data: DataPath) -> str:
    """Return the error message for a folder that no format matches."""
    for path in data.files:
        if message := describe_unsupported(path):
            return message
    if data.hints.selects_columns:
        flag = "--label-column" if data.hints.text_column is None else "--text-column"
        return f"{flag} goes with a CSV file, but {data.path} is a folder"
    if data.hints.expected == "text":
        return f"{data.path} is a folder, but texts must be in a CSV or JSONL file"
    return describe_missing_labels(data.path)


def _describe_unknown_file(data: DataPath) -> str:
    """Return the error message for a file that no format matches."""
    if message := describe_unsupported(data.path):
        return message
    mime_type = mimetypes.guess_type(data.path)[0] or ""
    if mime_type.startswith("image/"):
        description = "a single image"
    else:
        description = f"a {data.suffix or 'plain'} file"
    if is_archive(data.path):
        description += " without arrays"
    return f"{data.path} is {description}; {SUPPORTED_DATA}"
