"""Writes the files of `predict -o` and `eval --mistakes`. A file's suffix selects its format.

The *outputs* are the model's raw arrays. The *answers* are what a task decodes from them for each
sample: a list of classes, boxes or masks. `predictions.format` lays the answers out, and is None if
no task decodes this model's outputs.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..errors import SettingsError
from ..files import open_atomic
from ..kernels.arrays import Array
from ..tasks.metrics.results import Mistake
from ..tasks.prediction import Prediction, PredictionFormat, Predictions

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
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet evaluates such a cell.


class OutputArray(NamedTuple):
    """The values of one model output for all samples."""

    name: str
    values: Array  # With the samples on axis 0.
    class_names: Sequence[str]


def is_text_file(path: Path) -> bool:
    """Return whether the path names a JSON file or a table, as opposed to NumPy arrays."""
    return path.suffix.lower() in (".json", *_DELIMITER_BY_SUFFIX)


def can_hold_several_outputs(path: Path) -> bool:
    return is_text_file(path) or path.suffix.lower() == ".npz"


def check_predictions_suffix(path: Path) -> None:
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise SettingsError(f"predict writes .npy, .npz, .csv, .tsv or .json, but not {path}")


def check_mistakes_suffix(path: Path) -> None:
    if not is_text_file(path):
        raise SettingsError(f"--mistakes writes .csv, .tsv or .json, but not {path}")


def write_predictions(path: Path, outputs: Sequence[OutputArray], predictions: Predictions) -> None:
    """Write outputs, with the sample names and decoded predictions if the format can hold them."""
    suffix = path.suffix.lower()
    with open_atomic(path) as file:
        if suffix in _DELIMITER_BY_SUFFIX:
            _write_table(file, _make_rows(outputs, predictions), _DELIMITER_BY_SUFFIX[suffix])
        elif suffix == ".json":
            _write_json(file, _make_json_document(outputs, predictions))
        elif suffix == ".npz":
            _write_npz(file, outputs, predictions)
        else:
            np.save(file, outputs[0].values)


def write_mistakes(path: Path, mistakes_by_split: Mapping[str, Sequence[Mistake]]) -> None:
    """Write a record for each mistake. Its field "part" names the split that the sample is in."""
    records = [
        {"part": split, **asdict(mistake)}
        for split, mistakes in mistakes_by_split.items()
        for mistake in mistakes
    ]
    with open_atomic(path) as file:
        if delimiter := _DELIMITER_BY_SUFFIX.get(path.suffix.lower()):
            header = ["part", *(field.name for field in fields(Mistake))]
            _write_table(file, [header, *(list(record.values()) for record in records)], delimiter)
        else:
            _write_json(file, {"format": _JSON_FORMAT_VERSION, "mistakes": records})


def _write_npz(file: BinaryIO, outputs: Sequence[OutputArray], predictions: Predictions) -> None:
    arrays: dict[str, Any] = {_make_npz_key(output.name): output.values for output in outputs}
    if predictions.samples:
        arrays["samples"] = np.array(predictions.samples)
    if predictions.format:
        arrays |= predictions.format.make_arrays(predictions.answers)
    np.savez(file, **arrays)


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


def _make_rows(
    outputs: Sequence[OutputArray], predictions: Predictions
) -> Iterator[Sequence[object]]:
    """Return a table's header and rows, with the raw outputs unless the task leaves them out."""
    if predictions.format and not predictions.format.keeps_outputs:
        return _make_prediction_rows(predictions, predictions.format)
    return _make_output_rows(outputs, predictions)


def _make_prediction_rows(
    predictions: Predictions, table_format: PredictionFormat
) -> Iterator[Sequence[object]]:
    """Yield a header and a row per prediction, such as a box. A sample without any is blank."""
    yield "sample", *table_format.file_columns
    names = predictions.samples or range(len(predictions.answers))
    empty_row = [None] * len(table_format.file_columns)
    for name, answers in zip(names, predictions.answers, strict=True):
        for row in table_format.make_file_rows(answers) or [empty_row]:
            yield name, *row


def _make_output_rows(
    outputs: Sequence[OutputArray], predictions: Predictions
) -> Iterator[Sequence[object]]:
    """Yield a header and a row per sample: any name and best prediction, and its outputs."""
    header = ["sample"] if predictions.samples else []
    if predictions.format:
        header += predictions.format.file_columns
    yield *header, *(name for output in outputs for name in _make_column_names(output))
    for position, arrays in enumerate(zip(*(output.values for output in outputs), strict=True)):
        row: list[object] = [predictions.samples[position]] if predictions.samples else []
        if predictions.format:
            row += predictions.format.make_file_rows(predictions.answers[position])[0]
        yield *row, *(value for array in arrays for value in np.ravel(array))


def _make_column_names(output: OutputArray) -> Sequence[str]:
    """Return a name for each of a sample's values: its class name, or else a numbered name."""
    count = output.values[0].size
    if len(output.class_names) == count and not all(map(str.isdigit, output.class_names)):
        return output.class_names
    return [f"{output.name}_{i}" for i in range(count)] if count > 1 else [output.name]


def _write_json(file: BinaryIO, document: Mapping[str, Any]) -> None:
    file.write(json.dumps(document).encode() + b"\n")


def _make_json_document(outputs: Sequence[OutputArray], predictions: Predictions) -> dict[str, Any]:
    """Return a record per sample, or just the arrays by name if there is nothing else to say."""
    prediction_format = predictions.format
    if not (predictions.samples or prediction_format):
        return {output.name: _to_json_numbers(output.values) for output in outputs}
    records = []
    for row, name in enumerate(predictions.samples or range(len(predictions.answers))):
        record: dict[str, Any] = {"sample": name}
        if prediction_format:
            record["answers"] = [
                _prediction_to_dict(answer, prediction_format)
                for answer in predictions.answers[row]
            ]
        if prediction_format is None or prediction_format.keeps_outputs:
            record["outputs"] = {
                output.name: _to_json_numbers(output.values[row]) for output in outputs
            }
        records.append(record)
    return {
        "format": _JSON_FORMAT_VERSION,
        "job": prediction_format.task_name if prediction_format else None,
        "samples": records,
    }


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
