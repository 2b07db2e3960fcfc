"""The arguments of `Model`'s methods, as people who know other libraries write them."""

import os

from .data.given import Data
from .errors import DataError, SettingsError
from .settings import Settings
from .training.results import Observer


def arguments(
    method: str, data: object, settings: object, observer: Observer | None
) -> tuple[Data, Settings, Observer]:
    """Fills in the defaults, or says what to write."""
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
