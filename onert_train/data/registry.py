"""The list of data formats, and the functions that open a path with the first that matches."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError
from .accounting import account_for_files
from .arrays.formats import ArrayFileFormat, ArrayFolderFormat, is_archive
from .audio.background import NOISE_FOLDER
from .audio.waveforms import AudioColumn
from .base import SUPPORTED_DATA, DataFormat, DataPath, FormatHints, LeftOut, Splits
from .concatenation import concatenate_tables
from .folders import AUDIO, filter_by_suffix
from .image.formats.coco import CocoFormat
from .image.formats.cvat import CvatFormat
from .image.formats.edge_impulse import EdgeImpulseFormat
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
    if not data.is_folder:
        return _read_any_format(data)
    audio_files = filter_by_suffix(data.files, AUDIO.suffixes)
    noise_files = [file for file in audio_files if NOISE_FOLDER in data.get_names(file)]
    if noise_files:
        return _open_with_noise(data, noise_files)
    return account_for_files(data, _read_any_format(data))


def _open_with_noise(data: DataPath, noise_files: Sequence[Path]) -> Splits:
    """Read a folder of audio, whose `_background_noise_` folders are no class."""
    rest = DataPath(
        data.path,
        data.hints._replace(excluded=(*data.hints.excluded, NOISE_FOLDER)),
        _read_any_format,
    )
    splits = _read_any_format(rest)
    if isinstance(clips := splits.train[0], AudioColumn):
        clips.noise = AudioColumn(noise_files[0].parent, noise_files)
    note = LeftOut(f"{noise_files[0].parent} is no class, but noise for training", noise_files)
    return account_for_files(data, splits._replace(left_out=[*splits.left_out, note]))


def open_files(paths: Sequence[Path], hints: FormatHints) -> Splits:
    """Read samples without targets: the rows of tables, or the images or audio at these paths."""
    for path in paths:
        _require_exists(path)
    if all(
        path.suffix.lower() in (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".cbor") for path in paths
    ) or all(
        path.is_dir() and RecordingsFormat().matches(DataPath(path, hints, _read_any_format))
        for path in paths
    ):
        return concatenate_tables([open_path(path, hints) for path in paths])
    return read_unlabelled([DataPath(path, hints, _read_any_format) for path in paths])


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
