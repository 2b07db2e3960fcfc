"""Converts and checks the arguments of `Model`'s methods, with hints for common mistakes."""

import difflib
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from .data.folders import MEDIA_SUFFIXES
from .data.image.column import find_image_layout
from .data.image.in_memory import InMemoryImageColumn, is_frame, is_pillow_image
from .data.ports import squeeze_shape
from .data.tabular.records import JSON_SUFFIXES, TABLE_SUFFIXES
from .data.user_data import Data
from .errors import DataError, SettingsError
from .graph.ir import Tensor
from .settings import Settings
from .training.observer_group import ObserverGroup
from .training.results import Observer

Observers = Observer | list[Observer] | tuple[Observer, ...] | None

_DATA_KEYWORDS = list(inspect.signature(Data.open).parameters)[1:]
_IMAGE_RANK = 4  # With the batch axis.


def _is_sample_path(item: object) -> bool:
    """Return whether `item` is the path of an image, an audio file, a table or a folder."""
    if not isinstance(item, str | os.PathLike):
        return False
    path = Path(item)
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return True
    try:
        if path.suffix.lower() in (*TABLE_SUFFIXES, *JSON_SUFFIXES):
            return path.is_file()
        return bool(path.name) and path.is_dir()
    except OSError:  # A text sample may be too long for a file name.
        return False


def _find_images(data: object, inputs: Sequence[Tensor]) -> Sequence[Any] | None:
    """Return `data` as a list of Pillow images or frames, unless it is arrays for the inputs."""
    items = data if isinstance(data, list | tuple) else [data]
    if any(map(is_pillow_image, items)) and all(is_pillow_image(i) or is_frame(i) for i in items):
        return items
    (tensor, *others) = inputs
    if others or len(tensor.shape) != _IMAGE_RANK or not find_image_layout(tensor.shape[1:]):
        return None
    first = items[0] if len(items) == 1 else None
    if isinstance(first, np.ndarray) and first.dtype == np.uint8:
        if squeeze_shape(first.shape[1:]) == squeeze_shape(tensor.shape[1:]):
            return None  # It is a batch of the model's own size.
        if first.ndim == _IMAGE_RANK and not set(tensor.dynamic_axes) - {0}:
            items = list(first)
    return items if items and all(map(is_frame, items)) else None


def to_prediction_data(data: Any, inputs: Sequence[Tensor]) -> Data | list[Path]:
    """Convert the argument of `Model.predict` to a `Data` or paths, for these model inputs.

    Paths of images, audio files, tables and folders hold samples. In any other list, such as one of
    arrays or `.npy` paths, each item is one input of the model.
    """
    if isinstance(data, Data):
        return data
    items: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if items and all(map(_is_sample_path, items)):
        return [Path(item) for item in items]
    if images := _find_images(data, inputs):
        return Data(InMemoryImageColumn(images))
    return Data(data)


def normalize_arguments(
    method: str,
    data: object,
    settings: object,
    observer: Observers,
    keywords: Mapping[str, Any] = {},
) -> tuple[Data, Settings, Observer]:
    """Return the arguments of a `Model` method, with paths opened and defaults filled in.

    `keywords` override fields of `settings`, and may also be those of `Data.open` if `data` is a
    path. An argument of the wrong type raises an error that shows the correct call.
    """
    setting_names = [field.name for field in fields(Settings)]
    overrides = {name: value for name, value in keywords.items() if name in setting_names}
    data_keywords = {name: value for name, value in keywords.items() if name not in overrides}
    is_path = isinstance(data, str | os.PathLike) or (
        method == "predict" and isinstance(data, list)
    )
    for name in data_keywords:
        if name not in _DATA_KEYWORDS:
            matches = difflib.get_close_matches(name, [*setting_names, *_DATA_KEYWORDS], n=1)
            hint = f"; did you mean '{matches[0]}'?" if matches else ""
            raise SettingsError(f"{method} has no option '{name}'{hint}")
        if not is_path:
            raise SettingsError(f"{name} describes the data: write Data(..., {name}=...)")
    if is_path:
        data = Data.open(cast(Any, data), **data_keywords)
    if isinstance(data, Settings):
        raise SettingsError(f"the data comes first: write {method}(settings=...)")
    if not isinstance(data, Data | None):
        raise DataError(
            f"{method} takes a Data, not {type(data).__name__}: write {method}(Data(x, y)), or "
            f"{method}(Data.from_samples(dataset))"
        )
    if not isinstance(settings, Settings | None):
        raise SettingsError(
            f"{method} takes Settings, not {type(settings).__name__}: write "
            "Settings(epochs=3, ...), and put targets into Data(x, y)"
        )
    return data or Data(()), replace(settings or Settings(), **overrides), _to_observer(observer)


def _to_observer(observer: Observers) -> Observer:
    observers = observer if isinstance(observer, list | tuple) else [observer or Observer()]
    for member in observers:
        if isinstance(member, type):
            raise SettingsError(f"the observer is a class: write {member.__name__}()")
        if not isinstance(member, Observer):
            raise SettingsError(f"an observer must subclass Observer, unlike {member!r:.60}")
    return observers[0] if len(observers) == 1 else ObserverGroup(observers)
