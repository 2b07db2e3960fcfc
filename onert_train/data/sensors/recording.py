"""`Recording`, and how its channels fit a model's input."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import DataError
from ...kernels.arrays import Array, Shape

MIN_FLAT_WINDOW = 8  # With fewer rows, a table more likely just has the wrong number of columns.

_TIME_NAME = re.compile(
    r"((unix|epoch|elapsed|sample|relative|date)[ _]?)?(time([ _]?stamps?)?|ts|t|millis|micros|ms"
    r"|elapsed|seconds([ _]elapsed)?)([ _]?[(\[]?(s|sec|seconds|ms|millis|us|µs|ns|utc)[)\]]?)?",
    re.IGNORECASE,
)
_COUNTER_NAMES = ("id", "index", "sample", "row", "counter", "date")
_PERSON_NAME = re.compile(r"(subject|user|participant|person)([ _]?(id|no|number))?", re.IGNORECASE)
_RECORDING_NAME = re.compile(
    r"(recording|series|sequence|trial|session)([ _]?(id|no|number))?", re.IGNORECASE
)


def is_time_column(name: str) -> bool:
    return _TIME_NAME.fullmatch(name) is not None


def is_person_column(name: str) -> bool:
    return _PERSON_NAME.fullmatch(name) is not None


def is_group_column(name: str) -> bool:
    """Return whether a column says which recording, or whose, each row is from."""
    return is_person_column(name) or _RECORDING_NAME.fullmatch(name) is not None


def is_channel(name: str) -> bool:
    """Return whether a column holds readings, and not times, row numbers or a recording's name."""
    return not (is_time_column(name) or is_group_column(name) or name.casefold() in _COUNTER_NAMES)


class Recording(NamedTuple):
    """Consecutive readings."""

    path: Path
    values: Array  # As (rows, channels).
    names: Sequence[str]  # Of the channels. It is empty without a header.
    times: Array  # Each row's timestamp, or else its number in the file.
    lines: Array | None = None  # Each row's line, if the file holds several recordings.
    label: str | None = None
    group: str | None = None  # Recordings with the same one stay on one side of a split.

    @property
    def location(self) -> str:
        if self.lines is None:
            return str(self.path)
        return f"{self.path}, lines {self.lines[0]} to {self.lines[-1]}"


def find_channel_order(origin: object, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Return the position of each wanted channel among `names`, in any letter case."""
    folded = [name.casefold() for name in names]
    if any(folded.count(name.casefold()) != 1 for name in wanted):
        raise DataError(
            f"{origin} has the columns {', '.join(names)}, but needs {', '.join(wanted)} once each"
        )
    return [folded.index(name.casefold()) for name in wanted]


def count_window_rows(shape: Shape, channels: int) -> int | None:
    """Return the rows in a window for an input of this squeezed shape, if the channels fit it."""
    if len(shape) == 2 and channels in shape:
        return shape[0] if shape[1] == channels else shape[1]
    is_flat = len(shape) == 1 and channels > 0 and shape[0] % channels == 0
    if is_flat and shape[0] >= MIN_FLAT_WINDOW * channels:
        return shape[0] // channels
    return None
