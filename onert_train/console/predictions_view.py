"""Prints the results of `predict`, and the list of `eval --mistakes`."""

from collections.abc import Sequence

import numpy as np

from ..graph.ir import format_shape
from ..kernels.arrays import Array
from ..tasks.metrics.results import Mistake
from ..tasks.prediction import PredictionBatch, PredictionFormat
from .formatting import format_count, format_number
from .screen import Screen

_MAX_MISTAKES = 20
_MAX_SAMPLES = 1000
_MAX_ARRAY_ELEMENTS = 200  # NumPy abbreviates a larger array.
_EDGE_ROWS = 3  # It then prints this many rows at each end.
_MAX_TEXT_LENGTH = 70
_KEPT_START_LENGTH = 20  # Of a text that is longer than that.


def shorten(text: str) -> str:
    """Replace the middle of a long path or text with an ellipsis."""
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    start = text[:_KEPT_START_LENGTH] + "..."
    end_length = _MAX_TEXT_LENGTH - len(start)
    return start + text[-end_length:]


class PredictionsView:
    """Collects as much of the predictions as the screen shows, and prints it at the end."""

    def __init__(self, output_names: Sequence[str]) -> None:
        self._output_names = output_names
        self._rows: list[list[str]] = []
        self._arrays: list[Array] = []  # Raw outputs. Only the first and last rows are kept.
        self._total = 0
        self._format: PredictionFormat | None = None

    def add(self, batch: PredictionBatch) -> None:
        predictions = batch.predictions
        self._total = batch.total
        self._format = predictions.format
        if predictions.format is None:
            earlier = self._arrays or [array[:0] for array in predictions]
            self._arrays = list(map(_join_and_shorten, earlier, predictions))
            return
        names = predictions.samples or [f"row {row}" for row in batch.rows]
        room = max(0, _MAX_SAMPLES - batch.first_row)
        for name, answers in zip(names[:room], predictions.answers, strict=False):
            for position, row in enumerate(predictions.format.make_screen_rows(answers)):
                cells = [cell if isinstance(cell, str) else format_number(cell) for cell in row]
                self._rows.append([shorten(name) if position == 0 else "", *cells])

    def show(self, screen: Screen) -> None:
        """Print a table in the task's format or, if the model has no task, its raw outputs."""
        if self._format is None:
            for name, array in zip(self._output_names, self._arrays, strict=True):
                _show_array(screen, name, array, self._total)
            return
        screen.line()
        screen.table(["Sample", *self._format.screen_columns], self._rows)
        if self._total > _MAX_SAMPLES:
            screen.line(
                f"These are the first {_MAX_SAMPLES:,} of {self._total:,}; -o FILE keeps all."
            )


def _join_and_shorten(earlier: Array, later: Array) -> Array:
    """Concatenate two arrays, without the middle rows that NumPy would not print."""
    array = np.concatenate([earlier, later])
    if array.size <= _MAX_ARRAY_ELEMENTS:
        return array
    return np.concatenate([array[: _EDGE_ROWS + 1], array[_EDGE_ROWS + 1 :][-_EDGE_ROWS:]])


def _show_array(screen: Screen, name: str, array: Array, total: int) -> None:
    screen.heading(f"'{name}' {format_shape((total, *array.shape[1:]))}; give -o FILE to keep it")
    threshold = _MAX_ARRAY_ELEMENTS if len(array) == total else 0
    text = np.array2string(
        array, precision=4, suppress_small=True, threshold=threshold, edgeitems=_EDGE_ROWS
    )
    screen.lines(text.split("\n"))


def show_mistakes(screen: Screen, mistakes: Sequence[Mistake], is_saved: bool) -> None:
    """Print the first mistakes, which are the worst. `is_saved` says that a file gets them all."""
    heading = format_count(len(mistakes), "mistake")
    if len(mistakes) > _MAX_MISTAKES:
        heading += "; these are the worst"
        if not is_saved:
            heading += ", and --mistakes FILE keeps all"
    has_several_outputs = len({mistake.output for mistake in mistakes}) > 1
    rows = [
        (
            mistake.sample,
            shorten(mistake.text or ""),
            mistake.output if has_several_outputs else "",
            shorten(mistake.expected),
            shorten(mistake.found),
            format_number(mistake.loss),
        )
        for mistake in mistakes[:_MAX_MISTAKES]
    ]
    screen.heading(heading)
    screen.table(["Sample", "Text", "Output", "Expected", "Found", ">Loss"], rows)
