"""`Data`: the public description of where a run's samples come from.

Each input or target is opened as a `Column`, which reads its samples on request.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Number
from pathlib import Path
from typing import Any, NamedTuple, Self, cast, get_args

import numpy as np

from ..errors import DataError
from ..files import PathLike
from ..graph.ir import format_shape
from ..kernels.arrays import Array
from ..settings import (
    INPUT_RANGES,
    FrontendName,
    InputRange,
    Interpolation,
    ResizeMode,
    require_number,
)
from .arrays.numpy_files import open_array
from .base import DataKind, FormatHints, WindowHints
from .columns import ArrayColumn, Column, Constraint, NamedColumn, require_numeric
from .dataset import Contents, DataOptions, Dataset, LabelSource, LazyContents
from .folders import MEDIA_SUFFIXES, filter_by_suffix
from .image.in_memory import InMemoryImageColumn, is_pillow_image
from .indexable import Indexable, IndexableReader
from .registry import open_files, open_path
from .scaling import ChannelValues
from .splits import find_split
from .tabular.numeric_table import read_numbers
from .tabular.records import TABLE_SUFFIXES
from .text.corpus import make_corpus
from .text.labelled_texts import TextColumn

ColumnSource = Array | PathLike | Column
Chats = Sequence[Mapping[str, Any] | Sequence[Mapping[str, Any]]]
Sources = (
    ColumnSource
    | Mapping[str, ColumnSource]
    | Sequence[ColumnSource | tuple[str | None, ColumnSource]]
)
SampleWeights = Array | Sequence[float] | PathLike | None
_NamedSources = Sequence[tuple[str | None, ColumnSource]]


class _Primary(NamedTuple):
    """The path of `Data.open` or the object of `Data.from_samples`.

    Its inputs and targets come before any that are given as `inputs` and `targets`.
    """

    open: Callable[[DataKind, WindowHints | None], Contents]
    target_names: Sequence[str | None]


class Data:
    """Samples for a model. Files are opened when a run needs them.

    `inputs` and `targets` are each an array or the path of an .npy file, a list of them in the
    model's order, or a dictionary by name. Axis 0 counts samples. Real-valued inputs become
    `(x - input_mean) / input_std`, with one value or one per channel; `input_range` is short for a
    common pair of them. `sample_weights` has a number for each sample, and `labels` a name for each
    class. Either may be the path of a file. A list of texts is an input too, for a `tokenizer`,
    and so is a list of chats for a language model.
    """

    def __init__(
        self,
        inputs: Sources | Chats,
        targets: Sources | None = None,
        *,
        validation: "Data | None" = None,
        input_mean: ChannelValues = None,
        input_std: ChannelValues = None,
        input_range: InputRange | None = None,
        sample_weights: SampleWeights = None,
        labels: LabelSource = None,
        tokenizer: PathLike | None = None,
        sequence_length: int | None = None,
    ) -> None:
        _require_count("sequence_length", sequence_length)
        self._inputs = _name_sources(_wrap_samples(inputs))
        self._targets = [] if targets is None else _name_sources(_wrap_labels(targets))
        self._validation = validation
        self._sample_weights = sample_weights
        mean, std = _resolve_scaling(input_mean, input_std, input_range)
        self._options = DataOptions(
            mean=mean,
            std=std,
            has_pixel_range=True if input_range else None,
            labels=labels,
            tokenizer=Path(tokenizer) if tokenizer else None,
            sequence_length=sequence_length,
        )
        self._primary: _Primary | None = None
        self._cache: tuple[object, LazyContents] | None = None

    @classmethod
    def open(
        cls,
        path: PathLike | Sequence[PathLike],
        *,
        label_column: str | int | None = None,
        text_column: str | int | None = None,
        ignore_column: str | int | Sequence[str | int] | None = None,
        exclude: str | Sequence[str] | None = None,
        tokenizer: PathLike | None = None,
        sequence_length: int | None = None,
        sample_rate: int | None = None,
        frontend: FrontendName | None = None,
        noise: PathLike | None = None,
        resize: ResizeMode | None = None,
        interpolation: Interpolation | None = None,
        inputs: Sources = (),
        targets: Sources = (),
        validation: "Data | None" = None,
        input_mean: ChannelValues = None,
        input_std: ChannelValues = None,
        input_range: InputRange | None = None,
        sample_weights: SampleWeights = None,
        labels: LabelSource = None,
    ) -> Self:
        """Describe arrays `x` and `y`, a table, texts, or a folder of labelled images or audio.

        A list of files and folders gives their images, audio or rows, without targets.
        `ignore_column` leaves out a table's columns, and `exclude` files that match its patterns.
        `inputs` and `targets` add what a model needs beyond that one pair.
        """
        data = cls(
            inputs,
            targets,
            validation=validation,
            input_mean=input_mean,
            input_std=input_std,
            input_range=input_range,
            sample_weights=sample_weights,
            labels=labels,
            tokenizer=tokenizer,
            sequence_length=sequence_length,
        )
        _require_count("sample_rate", sample_rate)
        _require_choice("--resize", resize, get_args(ResizeMode))
        _require_choice("--interpolation", interpolation, get_args(Interpolation))
        _require_choice("--frontend", frontend, get_args(FrontendName))
        data._options = replace(
            data._options,
            sample_rate=sample_rate,
            frontend=frontend,
            noise=Path(noise) if noise else None,
            resize=resize,
            interpolation=interpolation,
        )
        paths = Path(path) if isinstance(path, str | os.PathLike) else list(map(Path, path))
        hints = FormatHints(
            label_column,
            text_column,
            ignored_columns=_to_tuple(ignore_column),
            excluded=tuple(map(os.fspath, _to_tuple(exclude))),
        )
        # [None] stands for one target without a name.
        data._primary = _Primary(partial(_open_path, paths, hints), [None])
        return data

    @classmethod
    def from_samples(
        cls,
        samples: Indexable,
        *,
        validation: "Data | None" = None,
        input_mean: ChannelValues = None,
        input_std: ChannelValues = None,
        input_range: InputRange | None = None,
        sample_weights: SampleWeights = None,
        labels: LabelSource = None,
    ) -> Self:
        """Wrap an object with a length whose `samples[i]` is `(inputs, targets)`, as in PyTorch.

        Each side is an array, a tuple of them or a dictionary by name, without a batch axis.
        """
        data = cls(
            (),
            validation=validation,
            input_mean=input_mean,
            input_std=input_std,
            input_range=input_range,
            sample_weights=sample_weights,
            labels=labels,
        )
        wrapped = IndexableReader(samples)
        data._primary = _Primary(partial(_open_samples, wrapped), wrapped.get_target_names())
        return data

    @property
    def has_tokenizer(self) -> bool:
        return self._options.tokenizer is not None

    @property
    def has_frontend(self) -> bool:
        return self._options.frontend is not None

    def load(self, kind: DataKind = None, windows: WindowHints | None = None) -> Dataset:
        """Return the dataset that a task reads. `kind` says what the model takes, such as boxes.

        Files that an earlier run opened for the same kind are reused, unless they have changed.
        """
        if kind is None and self.has_tokenizer:
            kind = "text"
        if self._cache is None or self._cache[0] != (kind, windows) or self._cache[1].is_stale():
            arguments = self._primary, self._inputs, self._targets, self._sample_weights, kind
            self._cache = (
                (kind, windows),
                LazyContents(partial(_open_contents, *arguments, windows)),
            )
        input_count = len(self._inputs)
        target_names = [name for name, _ in self._targets]
        if self._primary:
            input_count += 1
            target_names = [*self._primary.target_names, *target_names]
        return Dataset(
            kind=kind,
            windows=windows,
            options=self._options,
            input_count=input_count,
            target_names=target_names,
            explicit_validation=self._validation.load(kind, windows) if self._validation else None,
            contents=self._cache[1],
        )

    def __getstate__(self) -> dict[str, object]:
        """Leave open files out of a pickle or copy, which opens its own."""
        return vars(self) | {"_cache": None}


def _require_choice(option: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise DataError(f"{option} must be one of {', '.join(choices)}, not {value}")


def _require_count(name: str, value: int | None) -> None:
    require_number(name, value, lambda v: v >= 1 and isinstance(v, Integral), "1 or more")


def _to_tuple(value: Any) -> tuple[Any, ...]:
    """Return an option that takes one value or several as a tuple."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str | int | os.PathLike) else tuple(value)


def _resolve_scaling(
    mean: ChannelValues, std: ChannelValues, input_range: str | None
) -> tuple[ChannelValues, ChannelValues]:
    """Return the mean and standard deviation, which `input_range` may stand for."""
    if input_range is None:
        return mean, std
    if input_range not in list(INPUT_RANGES):
        raise DataError(
            f"--input-range must be one of {', '.join(INPUT_RANGES)}, not {input_range}"
        )
    if mean is not None or std is not None:
        raise DataError(
            "--input-range is short for --input-mean and --input-std; give one or the other"
        )
    return INPUT_RANGES[input_range]


def _is_plain_text(item: object) -> bool:
    """Return whether an item is a string that is not the path of an array."""
    if not isinstance(item, str) or item.lower().endswith((".npy", ".npz")):
        return False
    return not os.path.isfile(item)  # noqa: PTH113 - Path raises on long words


def _is_chat(item: object) -> bool:
    """Return whether an item is a record, or a list of messages."""
    if isinstance(item, list) and item:
        return isinstance(item[0], Mapping)
    return isinstance(item, Mapping)


def _wrap_samples(inputs: Any) -> Sources:
    """Turn a list of texts, chats or PIL images into one column, and leave other inputs alone."""
    is_list = isinstance(inputs, list | tuple | np.ndarray) and getattr(inputs, "ndim", 1) == 1
    if is_list and len(inputs):
        if all(map(is_pillow_image, inputs)):
            return InMemoryImageColumn(inputs)
        if all(map(_is_chat, inputs)):
            return make_corpus(inputs, "the list of chats")
        if all(isinstance(item, str) for item in inputs) and any(map(_is_plain_text, inputs)):
            return TextColumn(list(map(str, inputs)), "the list of texts")
    return cast(Sources, inputs)


def _wrap_labels(targets: Sources) -> Sources:
    """Turn a list of numbers or class names, one for each sample, into one array."""
    if not isinstance(targets, list | tuple | range) or not targets:
        return targets
    if all(_is_plain_text(item) or isinstance(item, Number | np.bool_) for item in targets):
        return np.asarray(targets)
    return targets


def _name_sources(sources: Sources) -> _NamedSources:
    """Return a list of (name, source), with None as the name of a positional source."""
    if isinstance(sources, Mapping):
        return list(sources.items())
    if isinstance(sources, np.ndarray | str | os.PathLike | Column):
        return [(None, sources)]
    if hasattr(sources, "__array__"):  # A tensor or data frame is one source, not a list of rows.
        return [(None, np.asarray(sources))]
    return [source if isinstance(source, tuple) else (None, source) for source in sources]


def _open_contents(
    primary: _Primary | None,
    inputs: _NamedSources,
    targets: _NamedSources,
    sample_weights: SampleWeights,
    kind: DataKind,
    windows: WindowHints | None,
) -> Contents:
    contents = primary.open(kind, windows) if primary else Contents()
    return replace(
        contents,
        inputs=[*contents.inputs, *_open_sources(inputs, "input")],
        targets=[*contents.targets, *_open_sources(targets, "target")],
        sample_weights=_open_sample_weights(sample_weights),
    )


def _open_sources(sources: _NamedSources, role: str) -> list[NamedColumn]:
    entries = []
    for position, (name, source) in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            source = open_array(Path(source))
        elif not isinstance(source, Column):
            source = ArrayColumn(np.asarray(source), f"the {role} array {name or position}")
        entries.append(NamedColumn(name, source))
    return entries


def _open_sample_weights(weights: SampleWeights) -> Column | None:
    if weights is None:
        return None
    if not isinstance(weights, str | os.PathLike):
        column: Column = ArrayColumn(np.asarray(weights), "the array of sample weights")
    elif Path(weights).suffix.lower() in TABLE_SUFFIXES:
        column = read_numbers(Path(weights))
    else:
        column = open_array(Path(weights))
    if not column.shape or math.prod(column.shape[1:]) != 1:
        raise DataError(
            f"{column.origin} is {format_shape(column.shape)}; give one weight per sample"
        )
    return require_numeric(column).validate(
        Constraint(lambda w: w < 0, "but no weight may be negative")
    )


def _open_samples(
    samples: IndexableReader, kind: DataKind, windows: WindowHints | None
) -> Contents:
    inputs, targets = samples.open()
    return Contents(inputs, targets, fetch=samples.fetch)


def _open_test_split(root: Path | list[Path], files: list[Path], hints: FormatHints) -> Contents:
    """Open a test split's own file or folder or, if it has none, its samples without targets."""
    common = Path(os.path.commonpath(files))
    named = [path for path in (common, *common.parents) if find_split(path.stem) == "test"]
    if isinstance(root, Path) and named and root in named[0].parents:
        return _open_path(named[0], hints, hints.expected, hints.windows)
    return _open_path(filter_by_suffix(files, MEDIA_SUFFIXES) or files, hints, None, hints.windows)


def _open_path(
    path: Path | list[Path], hints: FormatHints, kind: DataKind, windows: WindowHints | None
) -> Contents:
    if not path:
        raise DataError("the list of files is empty")
    hints = hints._replace(expected=kind, windows=windows)
    splits = open_path(path, hints) if isinstance(path, Path) else open_files(path, hints)
    inputs, *targets = splits.train
    validation = None
    if splits.validation:
        validation = Data(*splits.validation).load(kind)
        validation.contents.get()  # Record its files' times now, so that `is_stale` sees changes.
    test_files = [file for entry in splits.left_out if entry.is_test_split for file in entry.files]
    return Contents(
        open_test_split=partial(_open_test_split, path, test_files, hints) if test_files else None,
        inputs=[NamedColumn(None, inputs)],
        targets=[NamedColumn(None, column) for column in targets],
        validation=validation,
        no_targets_reason=splits.no_targets_message,
        left_out=splits.left_out,
    )
