"""`Data`: where a run's samples come from."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from numbers import Integral, Number
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np

from ..errors import DataError
from ..files import PathLike
from ..graph.ir import show
from ..kernels.arrays import Array
from ..settings import INPUT_RANGES, InputRange, Settings, require_number
from .arrays import open_array
from .columns import ArrayColumn, Column, Demand, Entry, Fetched, of_numbers
from .corpus import corpus_of
from .inputs import Numbers
from .layouts import Expected, Hints, open_files, open_path
from .names import read_labels
from .samples import Indexable, Samples
from .tables import TABLE_SUFFIXES, read_numbers
from .texts import TextColumn

Given = Array | PathLike | Column
Chats = Sequence[Mapping[str, Any] | Sequence[Mapping[str, Any]]]
Sources = Given | Mapping[str, Given] | Sequence[Given | tuple[str | None, Given]]
Labels = Sequence[str] | PathLike | None
Stamps = dict[Path, tuple[int, int, int]]  # They differ once a file is written or replaced.
Weights = Array | Sequence[float] | PathLike | None


class Contents(NamedTuple):
    """What a `Data` holds, with its files opened."""

    inputs: Sequence[Entry] = ()
    targets: Sequence[Entry] = ()
    validation: "Data | None" = None  # The part that the files themselves hold out.
    fetch: Callable[[Array], Fetched] | None = None
    sample_weights: Column | None = None
    lack: str = ""  # Why a file that might have had targets has none.
    held_out_columns: Sequence[Column] = ()  # Those of `validation` that were opened with the rest.

    def columns(self) -> list[Column]:
        weights = [] if self.sample_weights is None else [self.sample_weights]
        return [column for _, column in (*self.inputs, *self.targets)] + weights


class Request(NamedTuple):
    """What a `Data` was given. Nothing is opened for it."""

    input_count: int
    target_names: Sequence[str | None]
    validation: "Data | None"
    mean: Numbers
    std: Numbers
    labels: Labels
    tokenizer: Path | None
    sequence_length: int | None
    sample_rate: int | None


class Data:
    """Samples for a model. Files are opened when a run needs them.

    `inputs` and `targets` are each an array or the path of an .npy file, a list of them in the
    model's order, or a dictionary by name. Axis 0 counts samples. Inputs of real numbers become
    `(x - input_mean) / input_std`, with one value or one per channel; `input_range` is short for a
    usual pair of them. `sample_weights` has a number for each sample, and `labels` a name for each
    class. Either may be the path of a file. A list of texts is an input too, for a `tokenizer`,
    and so is a list of chats for a language model.
    """

    def __init__(
        self,
        inputs: Sources | Chats,
        targets: Sources = (),
        *,
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        input_range: InputRange | None = None,
        sample_weights: Weights = None,
        labels: Labels = None,
        tokenizer: PathLike | None = None,
        sequence_length: int | None = None,
    ) -> None:
        _require_count("sequence_length", sequence_length)
        self._inputs, self._targets = (
            _named(_as_column_if_texts(inputs)),
            _named(_as_array_if_labels(targets)),
        )
        self._sample_weights = sample_weights
        names = [name for name, _ in self._targets]
        mean, std = _scaling(input_mean, input_std, input_range)
        self._request = Request(
            len(self._inputs),
            names,
            validation,
            mean,
            std,
            labels,
            Path(tokenizer) if tokenizer else None,
            sequence_length,
            None,
        )
        self._open: Callable[[Expected], Contents] = _nothing
        self._expected: Expected = None
        self._opened: Contents | None = None
        self._stamps: Stamps = {}

    @classmethod
    def open(
        cls,
        path: PathLike | Sequence[PathLike],
        *,
        label_column: str | int | None = None,
        text_column: str | int | None = None,
        tokenizer: PathLike | None = None,
        sequence_length: int | None = None,
        sample_rate: int | None = None,
        inputs: Sources = (),
        targets: Sources = (),
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        input_range: InputRange | None = None,
        sample_weights: Weights = None,
        labels: Labels = None,
    ) -> Self:
        """Arrays `x` and `y`, a table, texts, or a folder of pictures or sounds with their labels.

        A list of files and folders gives their pictures or sounds, without targets.
        `inputs` and `targets` add what a model needs beyond that one pair.
        """
        data = cls(
            inputs,
            targets,
            validation=validation,
            input_mean=input_mean,
            input_std=input_std,
            input_range=input_range,
            labels=labels,
            tokenizer=tokenizer,
            sequence_length=sequence_length,
        )
        _require_count("sample_rate", sample_rate)
        data._request = data._request._replace(sample_rate=sample_rate)
        paths = Path(path) if isinstance(path, str | os.PathLike) else list(map(Path, path))
        columns = Hints(label_column, text_column)
        return data._led_by(partial(_open_path, paths, columns), [None], sample_weights)

    @classmethod
    def from_samples(
        cls,
        samples: Indexable,
        *,
        validation: "Data | None" = None,
        input_mean: Numbers = None,
        input_std: Numbers = None,
        input_range: InputRange | None = None,
        sample_weights: Weights = None,
        labels: Labels = None,
    ) -> Self:
        """Anything with a length whose `samples[i]` is `(inputs, targets)`, as a PyTorch dataset.

        Each side is an array, a tuple of them or a dictionary by name, without an axis for samples.
        """
        data = cls(
            (),
            validation=validation,
            input_mean=input_mean,
            input_std=input_std,
            input_range=input_range,
            labels=labels,
        )
        made = Samples(samples)
        return data._led_by(partial(_open_samples, made), made.target_names(), sample_weights)

    def _led_by(
        self, opener: Callable[[Expected], Contents], names: Sequence[str | None], weights: Weights
    ) -> Self:
        self._open, self._sample_weights = opener, weights
        self._request = self._request._replace(
            input_count=len(self._inputs) + 1, target_names=[*names, *self._request.target_names]
        )
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy opens its files for itself."""
        return vars(self) | {"_opened": None}

    def _contents(self) -> Contents:
        if self._opened is None or not _stamps(self._opened).items() <= self._stamps.items():
            self._opened = self._open_all()
            self._stamps = _stamps(self._opened)
        return self._opened

    def _open_all(self) -> Contents:
        opened = self._open(self._expected or ("texts" if self._request.tokenizer else None))
        return opened._replace(
            inputs=[*opened.inputs, *_entries(self._inputs, "input")],
            targets=[*opened.targets, *_entries(self._targets, "target")],
            sample_weights=_open_weights(self._sample_weights),
        )


def request_of(data: Data) -> Request:
    return data._request


def expect(data: Data, expected: Expected) -> None:
    """Has its files read for a model that takes this."""
    if data._expected != expected:
        data._expected, data._opened = expected, None
    if held_out := data._request.validation:
        expect(held_out, expected)


def contents_of(data: Data) -> Contents:
    return data._contents()


def first_target(data: Data) -> Column | None:
    return next((column for _, column in contents_of(data).targets), None)


def validation_of(data: Data) -> Data | None:
    return request_of(data).validation or contents_of(data).validation


def held_out_part(data: Data, settings: Settings) -> Data | None:
    """Under a split, the samples that validate come from the data itself."""
    return None if settings.validation_split else validation_of(data)


def asked_as(data: Data, first: Data) -> Data:
    """With the scaling, names and tokenizer of `first`, where it has none of its own."""
    own, given = data._request._asdict(), first._request._asdict()
    other = copy(data)
    other._opened, other._stamps = contents_of(data), data._stamps
    lent = (name for name in own if own[name] is None and name != "validation")
    other._request = data._request._replace(**{name: given[name] for name in lent})
    return other


def labels_of(data: Data) -> list[str]:
    given = request_of(data).labels
    if isinstance(given, str | os.PathLike):
        return read_labels(Path(given))
    return [] if given is None else list(map(str, given))


def files_of(data: Data | None) -> Iterator[Path]:
    """All that it reads. It opens them only when the first is asked for."""
    if data:
        yield from (path for column in contents_of(data).columns() for path in column.paths)
        if isinstance(labels := request_of(data).labels, str | os.PathLike):
            yield Path(labels)
        yield from filter(None, [request_of(data).tokenizer])
        yield from files_of(request_of(data).validation)
        yield from files_of(contents_of(data).validation)


def _scaling(mean: Numbers, std: Numbers, input_range: str | None) -> tuple[Numbers, Numbers]:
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


def _stamps(contents: Contents) -> Stamps:
    """Of the files that hold a whole column. Asking for a file of each sample would take long."""
    columns = *contents.columns(), *contents.held_out_columns
    paths = (column.paths[0] for column in columns if len(column.paths) == 1)
    found = {path: path.stat() for path in paths if path.is_file()}
    return {path: (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in found.items()}


def _nothing(expected: Expected) -> Contents:
    return Contents()


def _open_samples(samples: Samples, expected: Expected) -> Contents:
    return Contents(*samples.open(), fetch=samples.fetch)


def _open_weights(given: Weights) -> Column | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        column: Column = ArrayColumn(np.asarray(given), "the array of sample weights")
    elif Path(given).suffix.lower() in TABLE_SUFFIXES:
        column = read_numbers(Path(given))
    else:
        column = open_array(Path(given))
    if not column.shape or math.prod(column.shape[1:]) != 1:
        raise DataError(f"{column.origin} is {show(column.shape)}; give one weight per sample")
    return of_numbers(column).checked(Demand(lambda w: w < 0, "but no weight may be negative"))


def _require_count(name: str, value: int | None) -> None:
    require_number(name, value, lambda v: v >= 1 and isinstance(v, Integral), "1 or more")


def _names_no_file(item: object) -> bool:
    if not isinstance(item, str) or item.lower().endswith((".npy", ".npz")):
        return False
    return not os.path.isfile(item)  # noqa: PTH113 - Path raises on long words


def _is_record(item: object) -> bool:
    return isinstance(item[0] if isinstance(item, list) and item else item, Mapping)


def _as_column_if_texts(inputs: Any) -> Sources:
    if isinstance(inputs, list | tuple | np.ndarray) and getattr(inputs, "ndim", 1) == 1:
        if len(inputs) and all(map(_is_record, inputs)):
            return corpus_of(inputs, "the list of chats")
        are_words = len(inputs) and all(isinstance(item, str) for item in inputs)
        if are_words and any(map(_names_no_file, inputs)):
            return TextColumn(list(map(str, inputs)), "the list of texts")
    return cast(Sources, inputs)


def _as_array_if_labels(targets: Sources) -> Sources:
    """Plain numbers, or words that name no files, are each one sample's label."""

    def is_label(item: object) -> bool:
        return _names_no_file(item) or isinstance(item, Number | np.bool_)

    are_labels = isinstance(targets, list | tuple | range) and all(map(is_label, targets))
    return np.asarray(targets) if are_labels and targets else targets


def _named(sources: Sources) -> list[tuple[str | None, Given]]:
    if isinstance(sources, Mapping):
        return list(sources.items())
    if isinstance(sources, np.ndarray | str | os.PathLike | Column):
        return [(None, sources)]
    if hasattr(sources, "__array__"):  # A tensor or data frame, whose rows are no list of sources.
        return [(None, np.asarray(sources))]
    return [source if isinstance(source, tuple) else (None, source) for source in sources]


def _entries(sources: Sequence[tuple[str | None, Given]], side: str) -> list[Entry]:
    entries = []
    for position, (name, source) in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            source = open_array(Path(source))
        elif not isinstance(source, Column):
            source = ArrayColumn(np.asarray(source), f"the {side} array {name or position}")
        entries.append(Entry(name, source))
    return entries


def _open_path(path: Path | list[Path], hints: Hints, expected: Expected) -> Contents:
    if not path:
        raise DataError("the list of files is empty")
    hints = hints._replace(expected=expected)
    (x, *y), rest, lack = (
        open_path(path, hints) if isinstance(path, Path) else open_files(path, expected)
    )
    held_out = Data.open(rest) if isinstance(rest, Path) else Data(*rest) if rest else None
    if held_out:
        expect(held_out, expected)
    return Contents(
        [Entry(None, x)],
        [Entry(None, own) for own in y],
        held_out,
        lack="" if y else lack,
        held_out_columns=() if isinstance(rest, Path) else rest or (),
    )
