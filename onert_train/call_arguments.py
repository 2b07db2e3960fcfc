"""Converts and checks the arguments of `Model`'s methods, with hints for common mistakes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .data.folders import MEDIA_SUFFIXES
from .data.tabular.records import JSON_SUFFIXES, TABLE_SUFFIXES
from .data.user_data import Data, Sources
from .errors import DataError, SettingsError
from .settings import Settings
from .training.results import Observer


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


def to_prediction_data(data: Data | Sources) -> Data:
    """Convert the argument of `Model.predict` to a `Data`.

    Paths of images, audio files, tables and folders hold samples. In any other list, such as one of
    arrays or `.npy` paths, each item is one input of the model.
    """
    if isinstance(data, Data):
        return data
    items: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if items and all(map(_is_sample_path, items)):
        return Data.open([Path(item) for item in items])
    if any(type(item).__module__.startswith("PIL.") for item in items):
        raise DataError("predict takes an image as its path, or as an array with a batch axis")
    return Data(data)


def normalize_arguments(
    method: str, data: object, settings: object, observer: Observer | None
) -> tuple[Data, Settings, Observer]:
    """Return the arguments of a `Model` method, with paths opened and defaults filled in.

    An argument of the wrong type raises an error that shows the correct call.
    """
    if isinstance(data, str | os.PathLike):
        data = Data.open(data)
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
    if isinstance(observer, type):
        raise SettingsError(f"the observer is a class: write {observer.__name__}()")
    return data or Data(()), settings or Settings(), observer or Observer()
