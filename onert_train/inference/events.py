"""Events: stretches of a recording in which one class has a high score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.arrays import Array
from ..tasks.prediction import Prediction, PredictionFormat, format_score

DEFAULT_MIN_SCORE = 0.5


class ScoreTrack(NamedTuple):
    """The likeliest class at each moment of a recording, and its score."""

    classes: Array
    scores: Array


class Event(NamedTuple):
    """A class's index and highest score, and the positions in a `ScoreTrack` that it covers."""

    class_index: int
    score: float
    start: int
    stop: int


def find_events(track: ScoreTrack, min_score: float, max_pause: int) -> list[Event]:
    """Return the runs of one class with at least this score. Short pauses do not end a run."""
    positions = np.flatnonzero(track.scores >= np.float32(min_score))
    if not len(positions):
        return []
    is_break = (np.diff(positions) > max_pause + 1) | (np.diff(track.classes[positions]) != 0)
    return [
        Event(int(track.classes[run[0]]), float(track.scores[run].max()), run[0], run[-1] + 1)
        for run in np.split(positions, np.flatnonzero(is_break) + 1)
    ]


class EventFormat(PredictionFormat):
    """Lists a recording's events in order."""

    task_name = "timeline"
    screen_columns = (">Start", ">End", "Class", ">Score")
    file_columns = ("start", "end", "label", "score")

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        rows: list[Sequence[str | float]] = [
            [f"{event.start:.13g}", f"{event.end:.13g}", event.label, format_score(event)]
            for event in predictions
        ]
        return rows or [["", "", "no event", ""]]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        # A timestamp may need all the digits that NumPy's scalars are written with.
        return [
            [np.float64(event.start), np.float64(event.end), event.label, event.score]
            for event in predictions
        ]

    def make_json_fields(self, prediction: Prediction) -> dict[str, Array]:
        return {"start": np.array(prediction.start), "end": np.array(prediction.end)}
