"""Prints the results of `predict`, and the list of `eval --mistakes`."""

from collections.abc import Sequence

import numpy as np

from ..graph.ir import format_shape
from ..kernels.arrays import Array
from ..tasks.metrics.results import Mistake
from ..tasks.prediction import Predictions
from .formatting import format_count, format_number
from .screen import Screen

_MAX_MISTAKES = 20
_MAX_SAMPLES = 1000
_MAX_ARRAY_ELEMENTS = 200  # NumPy abbreviates a larger array.
_MAX_TEXT_LENGTH = 70
_KEPT_START_LENGTH = 20  # Of a text that is longer than that.


def _shorten(text: str) -> str:
    """Replace the middle of a long path or text with an ellipsis."""
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    start = text[:_KEPT_START_LENGTH] + "..."
    end_length = _MAX_TEXT_LENGTH - len(start)
    return start + text[-end_length:]


def show_array(screen: Screen, name: str, array: Array) -> None:
    """Print a raw model output, for a model whose task has no table of predictions."""
    screen.heading(f"'{name}' {format_shape(array.shape)}; give -o FILE to keep it")
    text = np.array2string(array, precision=4, suppress_small=True, threshold=_MAX_ARRAY_ELEMENTS)
    screen.lines(text.split("\n"))


def show_predictions(screen: Screen, predictions: Predictions) -> None:
    """Print a table of each sample's predictions, in its task's format."""
    table_format = predictions.format
    assert table_format is not None
    names = predictions.samples or [f"row {row}" for row in range(len(predictions.answers))]
    rows = []
    for name, answers in zip(names[:_MAX_SAMPLES], predictions.answers, strict=False):
        for position, row in enumerate(table_format.make_screen_rows(answers)):
            cells = [cell if isinstance(cell, str) else format_number(cell) for cell in row]
            rows.append([_shorten(name) if position == 0 else "", *cells])
    screen.line()
    screen.table(["Sample", *table_format.screen_columns], rows)
    if len(names) > _MAX_SAMPLES:
        screen.line(f"These are the first {_MAX_SAMPLES:,} of {len(names):,}; -o FILE keeps all.")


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
            _shorten(mistake.text or ""),
            mistake.output if has_several_outputs else "",
            mistake.expected,
            mistake.found,
            format_number(mistake.loss),
        )
        for mistake in mistakes[:_MAX_MISTAKES]
    ]
    screen.heading(heading)
    screen.table(["Sample", "Text", "Output", "Expected", "Found", ">Loss"], rows)
