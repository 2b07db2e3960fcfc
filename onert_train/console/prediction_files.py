"""Writes the files of `predict`, `audit` and `eval --mistakes`. A suffix selects the format.

The *outputs* are the model's raw arrays. The *answers* are what a task decodes from them for each
sample: a list of classes, boxes or masks. `predictions.format` lays the answers out, and is None if
no task decodes this model's outputs.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple
from zipfile import ZipFile

import numpy as np

from ..data.arrays.disk_array import DiskArray
from ..errors import SettingsError
from ..files import open_atomic
from ..kernels.arrays import Array, Shape
from ..tasks.metrics.results import Mistake
from ..tasks.prediction import Prediction, PredictionBatch, PredictionFormat, Predictions

_JSON_FORMAT_VERSION = 1
_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
# Any unknown suffix gets an .npy file. These are refused, since they promise another format.
_UNSUPPORTED_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".parquet",
    ".h5",
    ".mat",
    ".pkl",
    ".pt",
    ".png",
    ".jpg",
    ".wav",
)
# The parameters of `np.savez`, and the arrays that are stored beside the model's outputs.
_RESERVED_NPZ_KEYS = ("file", "allow_pickle", "samples", "error")
_MISTAKE_FIELDS = ("row", "sample", "output", "loss", "expected", "found", "text")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet evaluates such a cell.


class OutputName(NamedTuple):
    """One of the model's outputs, as a file names it."""

    position: int  # Among the arrays of a batch.
    name: str
    class_names: Sequence[str]


class PredictionWriter:
    """Writes predictions to a file one batch at a time, so that they need not fit in memory."""

    def __init__(self, file: BinaryIO, outputs: Sequence[OutputName]) -> None:
        self._file = file
        self._outputs = outputs

    def add(self, batch: PredictionBatch) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the file after the last batch."""


def is_text_file(path: Path) -> bool:
    """Return whether the path names a JSON file or a table, as opposed to NumPy arrays."""
    return path.suffix.lower() in (".json", *_DELIMITER_BY_SUFFIX)


def can_hold_several_outputs(path: Path) -> bool:
    return is_text_file(path) or path.suffix.lower() == ".npz"


def check_predictions_suffix(path: Path) -> None:
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise SettingsError(f"predict writes .npy, .npz, .csv, .tsv or .json, but not {path}")


def check_records_suffix(path: Path, writer: str) -> None:
    """Refuse a path that `write_records` has no format for. `writer` is for the message."""
    if not is_text_file(path):
        raise SettingsError(f"{writer} writes .csv, .tsv or .json, but not {path}")


@contextmanager
def open_prediction_file(path: Path, outputs: Sequence[OutputName]) -> Iterator[PredictionWriter]:
    """Return a writer for the path's format. The file appears once the block ends without error."""
    suffix = path.suffix.lower()
    with open_atomic(path) as file:
        writer: PredictionWriter
        if suffix in _DELIMITER_BY_SUFFIX:
            writer = _TableWriter(file, outputs, _DELIMITER_BY_SUFFIX[suffix])
        else:
            writer = {".json": _JsonWriter, ".npz": _NpzWriter}.get(suffix, _NpyWriter)(
                file, outputs
            )
        yield writer
        writer.finish()


def write_mistakes(path: Path, mistakes_by_split: Mapping[str, Sequence[Mistake]]) -> None:
    """Write a record for each mistake. Its field "part" names the split that the sample is in."""
    records = [
        {"part": split, **{name: getattr(mistake, name) for name in _MISTAKE_FIELDS}}
        for split, mistakes in mistakes_by_split.items()
        for mistake in mistakes
    ]
    write_records(path, "mistakes", ["part", *_MISTAKE_FIELDS], records)


def write_records(
    path: Path, key: str, header: Sequence[str], records: Sequence[Mapping[str, object]]
) -> None:
    """Write records with the fields in `header` as a table, or as the JSON list `key`."""
    with open_atomic(path) as file:
        if delimiter := _DELIMITER_BY_SUFFIX.get(path.suffix.lower()):
            _write_table(file, [header, *(list(record.values()) for record in records)], delimiter)
        else:
            file.write(f"{json.dumps({'format': _JSON_FORMAT_VERSION, key: records})}\n".encode())


def _require_arrays(batch: PredictionBatch) -> None:
    if not batch.predictions:
        raise SettingsError(
            "the answers are texts or events, so -o must be a .csv, .tsv or .json file"
        )


class _NpyWriter(PredictionWriter):
    def add(self, batch: PredictionBatch) -> None:
        _require_arrays(batch)
        array = batch.predictions[self._outputs[0].position]
        if batch.first_row == 0:
            _write_npy_header(self._file, (batch.total, *array.shape[1:]), array.dtype)
        self._file.write(array.tobytes())


class _NpzWriter(PredictionWriter):
    """An archive holds one array after another, so they are first collected in temporary files."""

    def __init__(self, file: BinaryIO, outputs: Sequence[OutputName]) -> None:
        super().__init__(file, outputs)
        self._arrays: dict[str, DiskArray] = {}
        self._samples: list[str] = []

    def add(self, batch: PredictionBatch) -> None:
        _require_arrays(batch)
        predictions = batch.predictions
        arrays = {_make_npz_key(out.name): predictions[out.position] for out in self._outputs}
        if predictions.format:
            arrays |= predictions.format.make_arrays(predictions.answers)
        _store_rows(self._arrays, arrays, batch)
        self._samples += predictions.samples

    def finish(self) -> None:
        with ZipFile(self._file, "w") as archive:
            for key, array in self._arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    _write_npy_header(member, array.column.shape, array.column.dtype)
                    member.writelines(chunk.tobytes() for _, chunk in array.column.chunks())
            if self._samples:
                dtype = np.dtype((np.str_, max(1, *map(len, self._samples))))
                with archive.open("samples.npy", "w", force_zip64=True) as member:
                    _write_npy_header(member, (len(self._samples),), dtype)
                    member.writelines(np.array(name, dtype).tobytes() for name in self._samples)


def _write_npy_header(file: IO[bytes], shape: Shape, dtype: np.dtype[Any]) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _store_rows(
    stored: dict[str, DiskArray], arrays: Mapping[str, Array], batch: PredictionBatch
) -> None:
    """Add a batch's arrays to those for all samples, which are created on first use."""
    for key, array in arrays.items():
        if key not in stored:
            stored[key] = DiskArray((batch.total, *array.shape[1:]), array.dtype)
        stored[key].write(batch.first_row, array)


def _make_npz_key(tensor_name: str) -> str:
    """Return a key that is neither a path inside the archive nor a reserved name."""
    key = re.sub(r"[^\w:.-]|\.\.", "_", tensor_name)
    return f"{key}_" if key in _RESERVED_NPZ_KEYS else key


def _write_table(file: BinaryIO, rows: Iterable[Sequence[object]], delimiter: str) -> None:
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in rows)
    text.detach()  # Flush, and leave `file` open for its owner.


def _format_cell(value: object) -> str:
    """Return a table cell. A text that a spreadsheet would run as a formula gets an apostrophe."""
    if value is None:
        return ""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_PREFIXES) else value
    # NumPy's scalars already print with as few digits as their type needs.
    return f"{value:.7g}" if type(value) is float else str(value)


class _TableWriter(PredictionWriter):
    """Writes a row per sample with its raw outputs, or else a row per prediction such as a box."""

    def __init__(self, file: BinaryIO, outputs: Sequence[OutputName], delimiter: str) -> None:
        super().__init__(file, outputs)
        self._delimiter = delimiter

    def add(self, batch: PredictionBatch) -> None:
        table_format = batch.predictions.format
        if table_format and not table_format.keeps_outputs:
            rows = _make_prediction_rows(batch, table_format)
        else:
            rows = _make_output_rows(self._outputs, batch.predictions)
        if batch.first_row > 0:
            next(rows)  # The header.
        _write_table(self._file, rows, self._delimiter)


def _make_prediction_rows(
    batch: PredictionBatch, table_format: PredictionFormat
) -> Iterator[Sequence[object]]:
    """Yield a header and a row per prediction, such as a box. A sample without any is blank."""
    yield "sample", *table_format.file_columns
    names = batch.predictions.samples or batch.rows
    empty_row = [None] * len(table_format.file_columns)
    for name, answers in zip(names, batch.predictions.answers, strict=True):
        for row in table_format.make_file_rows(answers) or [empty_row]:
            yield name, *row


def _make_output_rows(
    outputs: Sequence[OutputName], predictions: Predictions
) -> Iterator[Sequence[object]]:
    """Yield a header and a row per sample: any name and best prediction, and its outputs."""
    header = ["sample"] if predictions.samples else []
    if predictions.format:
        header += predictions.format.file_columns
    arrays = [predictions[output.position] for output in outputs]
    for output, array in zip(outputs, arrays, strict=True):
        header += _make_column_names(output, array[0].size)
    yield header
    for position, sample in enumerate(zip(*arrays, strict=True)):
        row: list[object] = [predictions.samples[position]] if predictions.samples else []
        if predictions.format:
            row += predictions.format.make_file_rows(predictions.answers[position])[0]
        yield *row, *(value for array in sample for value in np.ravel(array))


def _make_column_names(output: OutputName, count: int) -> Sequence[str]:
    """Return a name for each of a sample's values: its class name, or else a numbered name."""
    if len(output.class_names) == count and not all(map(str.isdigit, output.class_names)):
        return output.class_names
    return [f"{output.name}_{i}" for i in range(count)] if count > 1 else [output.name]


class _JsonWriter(PredictionWriter):
    """Writes a record per sample, or just the arrays by name if there is nothing else to say."""

    def __init__(self, file: BinaryIO, outputs: Sequence[OutputName]) -> None:
        super().__init__(file, outputs)
        self._arrays: dict[str, DiskArray] = {}

    def add(self, batch: PredictionBatch) -> None:
        predictions = batch.predictions
        if not (predictions.samples or predictions.format):
            arrays = {output.name: predictions[output.position] for output in self._outputs}
            _store_rows(self._arrays, arrays, batch)
            return
        if batch.first_row == 0:
            task = json.dumps(predictions.format.task_name if predictions.format else None)
            self._write(f'{{"format": {_JSON_FORMAT_VERSION}, "job": {task}, "samples": [')
        for position, name in enumerate(predictions.samples or batch.rows):
            record = {"sample": name, **self._describe_sample(predictions, position)}
            self._write_item(batch.first_row + position, record)

    def finish(self) -> None:
        for position, (name, array) in enumerate(self._arrays.items()):
            self._write(f"{'], ' if position else '{'}{json.dumps(name)}: [")
            for rows, chunk in array.column.chunks():
                for row, values in zip(rows, chunk, strict=True):
                    self._write_item(row, _to_json_numbers(np.asarray(values)))
        self._write("]}\n")

    def _describe_sample(self, predictions: Predictions, row: int) -> dict[str, Any]:
        record: dict[str, Any] = {}
        if predictions.format:
            record["answers"] = [
                _prediction_to_dict(answer, predictions.format)
                for answer in predictions.answers[row]
            ]
        if predictions.format is None or predictions.format.keeps_outputs:
            record["outputs"] = {
                output.name: _to_json_numbers(predictions[output.position][row])
                for output in self._outputs
            }
        return record

    def _write_item(self, index: int, value: object) -> None:
        """Write an item of a JSON list."""
        self._write(f"{', ' if index else ''}{json.dumps(value)}")

    def _write(self, text: str) -> None:
        self._file.write(text.encode())


def _prediction_to_dict(
    prediction: Prediction, prediction_format: PredictionFormat
) -> dict[str, Any]:
    record: dict[str, Any] = {"label": prediction.label, "score": prediction.score}
    if prediction.score:
        record["score"] = _to_json_numbers(np.array(prediction.score))
    for name, values in prediction_format.make_json_fields(prediction).items():
        record[name] = _to_json_numbers(values)
    return record


def _to_json_numbers(values: Array) -> Any:
    """Return an array as nested lists, with None for NaN and infinity, which JSON lacks."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
