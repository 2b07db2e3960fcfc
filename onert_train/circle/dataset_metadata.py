"""The JSON metadata entry in which a trained file records its preprocessing and class names.

docs/reference/file-formats.md describes the entry. It lists inputs and outputs in order and not by
tensor index, because other tools renumber tensors but keep that order.
"""

import base64
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from ..errors import ModelError
from ..settings import FrontendName, Interpolation, ResizeMode
from .reader import ModelFile

_ENTRY_NAME = "onert_train"
_FORMAT_VERSION = 2
_MAX_TOKENIZER_BYTES = 256 << 20
_MIN_PIXEL_MEAN = 3  # For format 1: training data with a higher mean were pixels from 0 to 255.

_DECODING_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
)


class InputScaling(NamedTuple):
    """The normalization `(x - mean) / std` with which an input was trained."""

    mean: Sequence[float]
    std: Sequence[float]
    data_mean: float  # The mean of the training data after normalization.
    data_std: float  # Its standard deviation after normalization.
    is_for_pixels: bool  # Whether `x` is pixels from 0 to 255, and so may be an image file.


class TokenizerFile(NamedTuple):
    """A tokenizer as the user gave it. The name's suffix tells a vocabulary from other kinds."""

    name: str
    content: bytes


class Preprocessing(NamedTuple):
    """How one input's data was prepared in training. Each field is empty if it does not apply."""

    scaling: InputScaling | None = None
    resize: ResizeMode | None = None
    interpolation: Interpolation | None = None
    columns: Sequence[str] = ()  # The names of a table's features, in the model's order.
    sample_rate: int | None = None
    frontend: str | None = None  # What turns audio into the input's features.
    tokenizer: TokenizerFile | None = None
    sequence_length: int | None = None  # Texts are truncated to this many tokens.

    def updated_with(self, other: "Preprocessing") -> "Preprocessing":
        """Return this preprocessing with each field that `other` sets."""
        return self._replace(**{name: value for name, value in other._asdict().items() if value})


@dataclass(frozen=True)
class DatasetMetadata:
    """What a file records about its training data. All keys are tensor indices."""

    preprocessing: Mapping[int, Preprocessing] = field(default_factory=dict)
    labels: Mapping[int, Sequence[str]] = field(default_factory=dict)  # Class names, by output.
    # For a segmentation output, the colour of each class in the masks.
    colours: Mapping[int, Sequence[int]] = field(default_factory=dict)
    keypoints: Mapping[int, Sequence[str]] = field(default_factory=dict)  # Their names, by output.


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
    preprocessing = {}
    labels = {}
    colours = {}
    keypoints = {}
    try:
        stored = json.loads(source.metadata[_ENTRY_NAME].tobytes())
        if stored["format"] > _FORMAT_VERSION:
            raise ModelError(
                f"its metadata {_ENTRY_NAME} has format {stored['format']}; upgrade onert-train"
            )
        for index, record in zip(inputs, stored["inputs"], strict=False):
            if record and stored["format"] == 1:
                keys = "mean", "std", "centre", "spread", "of_pictures"
                old = InputScaling(*(record[key] for key in keys))
                record = migrate_scaling(old, source.graph.tensors[index].shape)
            if record:
                preprocessing[index] = decode_preprocessing(record)
        for index, record in zip(outputs, stored["outputs"], strict=False):
            if record and "labels" in record:
                labels[index] = list(map(str, record["labels"]))
            if record and "colours" in record:
                colours[index] = list(map(int, record["colours"]))
            if record and "keypoint_names" in record:
                keypoints[index] = list(map(str, record["keypoint_names"]))
    except _DECODING_ERRORS:
        raise ModelError(f"its metadata {_ENTRY_NAME} is damaged") from None
    return DatasetMetadata(preprocessing, labels, colours, keypoints)


def migrate_scaling(old: InputScaling, input_shape: Sequence[int]) -> dict[str, Any]:
    """Return an input's record for a scaling of format 1.

    That format marks only image files as pixels. For arrays, the training data's mean shows it.
    """
    raw_mean = old.data_mean * max(old.std) + max(old.mean)
    if len(input_shape) == 4 and raw_mean > _MIN_PIXEL_MEAN:
        old = old._replace(is_for_pixels=True)
    return {"scaling": old._asdict()}


def decode_preprocessing(record: Mapping[str, Any]) -> Preprocessing:
    """Check and convert one input's record. A malformed one raises one of Python's own errors."""
    resize = record.get("resize")
    if resize not in (None, *get_args(ResizeMode)):
        raise ValueError("the resize mode is unknown")
    interpolation = record.get("interpolation")
    if interpolation not in (None, *get_args(Interpolation)):
        raise ValueError("the interpolation is unknown")
    frontend = record.get("frontend")
    if frontend not in (None, *get_args(FrontendName)):
        raise ValueError("the front end is unknown")
    return Preprocessing(
        frontend=frontend,
        scaling=_decode_scaling(record["scaling"]) if "scaling" in record else None,
        resize=resize,
        interpolation=interpolation,
        columns=tuple(map(str, record.get("columns", ()))),
        sample_rate=_decode_count(record.get("sample_rate")),
        tokenizer=_decode_tokenizer(record["tokenizer"]) if "tokenizer" in record else None,
        sequence_length=_decode_count(record.get("sequence_length")),
    )


def _decode_scaling(record: Mapping[str, Any]) -> InputScaling:
    mean = tuple(map(float, record["mean"]))
    std = tuple(map(float, record["std"]))
    data_mean = float(record["data_mean"])
    data_std = float(record["data_std"])
    if not math.isfinite(data_mean + data_std):
        raise ValueError("the statistics are not finite")
    return InputScaling(mean, std, data_mean, data_std, bool(record["is_for_pixels"]))


def _decode_count(value: Any) -> int | None:
    if value is not None and int(value) < 1:
        raise ValueError("a count is not positive")
    return None if value is None else int(value)


def _decode_tokenizer(record: Mapping[str, Any]) -> TokenizerFile:
    packed = base64.b64decode(record["content"])
    content = zlib.decompressobj().decompress(packed, _MAX_TOKENIZER_BYTES)
    return TokenizerFile(str(record["name"]), content)


def encode_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return one input's record, which JSON can hold."""
    record = {name: value for name, value in preprocessing._asdict().items() if value}
    if scaling := preprocessing.scaling:
        record["scaling"] = scaling._asdict()
    if tokenizer := preprocessing.tokenizer:
        content = base64.b64encode(zlib.compress(tokenizer.content)).decode()
        record["tokenizer"] = {"name": tokenizer.name, "content": content}
    return record


def build_dataset_metadata(source: ModelFile, info: DatasetMetadata) -> dict[str, bytes]:
    """Return the entry that records `info` as {name: content}, or {} if the file has it already."""
    if info == read_dataset_metadata(source):
        return {}
    inputs, outputs = _list_inputs_and_outputs(source)
    input_records = [
        encode_preprocessing(info.preprocessing[index]) if index in info.preprocessing else None
        for index in inputs
    ]
    output_records = []
    for index in outputs:
        record: dict[str, Any] = {}
        if index in info.labels:
            record["labels"] = info.labels[index]
        if index in info.colours:
            record["colours"] = info.colours[index]
        if index in info.keypoints:
            record["keypoint_names"] = info.keypoints[index]
        output_records.append(record or None)
    stored = {"format": _FORMAT_VERSION, "inputs": input_records, "outputs": output_records}
    return {_ENTRY_NAME: json.dumps(stored).encode()}
