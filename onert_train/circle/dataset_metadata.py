"""The JSON metadata entry in which a trained file records its input scaling and class names.

docs/reference/file-formats.md describes the entry. It lists inputs and outputs in order and not by
tensor index, because other tools renumber tensors but keep that order.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ModelError
from .reader import ModelFile

_ENTRY_NAME = "onert_train"
_FORMAT_VERSION = 1


class InputScaling(NamedTuple):
    """The normalization `(x - mean) / std` with which an input was trained."""

    mean: Sequence[float]
    std: Sequence[float]
    data_mean: float  # The mean of the training data after normalization.
    data_std: float  # Its standard deviation after normalization.
    is_image: bool  # True if the training data were image files.


@dataclass(frozen=True)
class DatasetMetadata:
    """What a file records about its training data. All keys are tensor indices."""

    scalings: Mapping[int, InputScaling] = field(default_factory=dict)
    labels: Mapping[int, Sequence[str]] = field(default_factory=dict)  # Class names, by output.
    # For a segmentation output, the colour of each class in the masks.
    colours: Mapping[int, Sequence[int]] = field(default_factory=dict)


def _list_inputs_and_outputs(source: ModelFile) -> tuple[list[int], list[int]]:
    """Return the input tensors and the output tensors of all of the model's signatures in order."""
    entries = source.graph.entries
    inputs = [index for entry in entries for index in entry.inputs]
    outputs = [index for entry in entries for index in entry.outputs]
    return inputs, outputs


def read_dataset_metadata(source: ModelFile) -> DatasetMetadata:
    """Return what the file records about its training data; empty if it has no such entry."""
    if _ENTRY_NAME not in source.metadata:
        return DatasetMetadata()
    inputs, outputs = _list_inputs_and_outputs(source)
    scalings = {}
    labels = {}
    colours = {}
    try:
        stored = json.loads(source.metadata[_ENTRY_NAME].tobytes())
        if stored["format"] > _FORMAT_VERSION:
            raise ModelError(
                f"its metadata {_ENTRY_NAME} has format {stored['format']}; upgrade onert-train"
            )
        for index, record in zip(inputs, stored["inputs"], strict=False):
            if record:
                scalings[index] = _decode_scaling(record)
        for index, record in zip(outputs, stored["outputs"], strict=False):
            if record and "labels" in record:
                labels[index] = list(map(str, record["labels"]))
            if record and "colours" in record:
                colours[index] = list(map(int, record["colours"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise ModelError(f"its metadata {_ENTRY_NAME} is damaged") from None
    return DatasetMetadata(scalings, labels, colours)


def _decode_scaling(record: Mapping[str, Any]) -> InputScaling:
    mean = tuple(map(float, record["mean"]))
    std = tuple(map(float, record["std"]))
    data_mean = float(record["centre"])
    data_std = float(record["spread"])
    if not math.isfinite(data_mean + data_std):
        raise ValueError("the statistics are not finite")
    return InputScaling(mean, std, data_mean, data_std, bool(record["of_pictures"]))


def _encode_scaling(scaling: InputScaling) -> dict[str, Any]:
    return {
        "mean": scaling.mean,
        "std": scaling.std,
        "centre": scaling.data_mean,
        "spread": scaling.data_std,
        "of_pictures": scaling.is_image,
    }


def build_dataset_metadata(source: ModelFile, info: DatasetMetadata) -> dict[str, bytes]:
    """Return the entry that records `info` as {name: content}, or {} if the file has it already."""
    if info == read_dataset_metadata(source):
        return {}
    inputs, outputs = _list_inputs_and_outputs(source)
    input_records = [
        _encode_scaling(info.scalings[index]) if index in info.scalings else None
        for index in inputs
    ]
    output_records = []
    for index in outputs:
        record: dict[str, Any] = {}
        if index in info.labels:
            record["labels"] = info.labels[index]
        if index in info.colours:
            record["colours"] = info.colours[index]
        output_records.append(record or None)
    stored = {"format": _FORMAT_VERSION, "inputs": input_records, "outputs": output_records}
    return {_ENTRY_NAME: json.dumps(stored).encode()}
