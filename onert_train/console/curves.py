"""Learning curves: their points by epoch, and a chart of the loss for the terminal.

The chart is drawn with Braille characters, each of which is a block of 4 by 2 dots.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from rich.text import Text

from ..kernels.arrays import Array
from ..tasks.metrics.definitions import find_main_score
from ..tasks.metrics.results import Evaluation
from ..training.results import History, RunInfo
from .formatting import format_number
from .screen import Screen

Curve = dict[int, float]  # A value by epoch. Epoch 0 is the model before training.

# The chart's size, in characters.
_HEIGHT = 8
_MIN_WIDTH = 10
_MAX_WIDTH = 60
_AXIS_MARGIN = 14
# Losses that span a larger ratio get a log scale, since a high start would flatten the rest.
_MAX_LINEAR_RATIO = 20

_BRAILLE_BLANK = 0x2800  # A character's code point is this plus the bits of its dots.
_BRAILLE_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # By dot row and column.
_DOT_ROWS, _DOT_COLUMNS = _BRAILLE_BITS.shape
_LEGEND_BITS = 2 | 16  # A short horizontal line.


class _LineStyle(NamedTuple):
    label: str
    colour: str
    ascii_mark: str  # Used where Braille or colour is not available.


_STYLE_BY_SPLIT = {
    "training": _LineStyle("loss", "cyan", "*"),
    "validation": _LineStyle("validation loss", "magenta", "o"),
}


def is_initial_loss_comparable(before: Evaluation, info: RunInfo) -> bool:
    """Return whether the loss before training measures the same thing as the epochs' losses.

    It does not when distilling with labels and no validation data: the initial evaluation uses
    only the labels, while an epoch's training loss includes the teacher's term.
    """
    # The teacher's term is a loss of the run that `before` has no output for.
    return bool(info.validation_samples) or len(info.losses) <= len(before.outputs)


def collect_curves(history: History) -> dict[str, dict[str, Curve]]:
    """Return the loss and the main metric by title, then by split ("training" or "validation")."""
    curves: dict[str, dict[str, Curve]] = {}

    def add_points(
        split: str,
        epoch: int,
        loss: float,
        accuracy: float | None,
        metrics: Mapping[str, float] | None,
    ) -> None:
        curves.setdefault("loss", {}).setdefault(split, {})[epoch] = loss
        if score := find_main_score(accuracy, metrics):
            curves.setdefault(score.definition.title, {}).setdefault(split, {})[epoch] = score.value

    before = history.before
    initial_split = "validation" if history.info.validation_samples else "training"
    # The training curves are added first, which is their order in charts and legends.
    if before and initial_split == "training":
        add_points("training", 0, before.loss, before.accuracy, before.metrics)
    for epoch in history.epochs:
        add_points("training", epoch.epoch, epoch.loss, epoch.accuracy, epoch.metrics)
    if before and initial_split == "validation":
        add_points("validation", 0, before.loss, before.accuracy, before.metrics)
    for epoch in history.epochs:
        if epoch.val_loss is not None:
            add_points(
                "validation", epoch.epoch, epoch.val_loss, epoch.val_accuracy, epoch.val_metrics
            )
    if before and history.epochs and not is_initial_loss_comparable(before, history.info):
        del curves["loss"][initial_split][0]
    return curves


def show_loss_curve(screen: Screen, history: History) -> None:
    """Print a chart of the training and validation loss, if there are at least two epochs."""
    last_epoch = len(history.epochs)
    if last_epoch < 2:
        return
    console = screen.console
    curves = collect_curves(history)["loss"]
    first_epoch = min(min(curve) for curve in curves.values())
    low = min(min(curve.values()) for curve in curves.values())
    high = max(max(curve.values()) for curve in curves.values())
    width = max(_MIN_WIDTH, min(_MAX_WIDTH, console.width - _AXIS_MARGIN))
    is_log = 0 < _MAX_LINEAR_RATIO * low < high
    scale = math.log if is_log else float
    dot_epochs = np.linspace(first_epoch, last_epoch, _DOT_COLUMNS * width)
    rasters = {}
    for split, curve in curves.items():
        scaled = {epoch: scale(loss) for epoch, loss in curve.items()}
        rasters[split] = _rasterize(scaled, dot_epochs, scale(low), scale(high))

    # Without colours, only different marks tell two lines apart.
    needs_marks = console.no_color and len(curves) > 1
    use_ascii = console.options.ascii_only or not console.is_terminal or needs_marks
    axis_labels = {0: format_number(high), _HEIGHT - 1: format_number(low)}
    if is_log:
        axis_labels[_HEIGHT // 2] = "log"
    screen.line()
    for row in range(_HEIGHT):
        line = Text(f"{axis_labels.get(row, ''):>10} |")
        for column in range(width):
            bits_by_split = {split: int(raster[row, column]) for split, raster in rasters.items()}
            line.append(_draw_character(bits_by_split, use_ascii))
        line.rstrip()
        console.print(line)

    legend = Text("   ").join(
        Text.assemble(
            _draw_character({split: _LEGEND_BITS}, use_ascii), f" {_STYLE_BY_SPLIT[split].label}"
        )
        for split in curves
    )
    legend.align("center", width - 5)  # The two epoch numbers take the other five characters.
    screen.lines([f"{'':>10} +{'-' * width}"])
    console.print(Text.assemble(f"{'epoch':>10}  {first_epoch}", legend, f"{last_epoch:>4}"))


def _rasterize(curve: Curve, dot_epochs: Array, low: float, high: float) -> Array:
    """Return a curve's Braille bits for each character of the chart, as [row, column].

    `dot_epochs` is the x coordinate of each column of dots. The y axis spans `low` to `high`.
    """
    dots = np.zeros((_DOT_ROWS * _HEIGHT, len(dot_epochs)), bool)
    columns = np.flatnonzero(dot_epochs >= min(curve))
    values = np.interp(dot_epochs[columns], list(curve), list(curve.values()))
    rows = np.rint((high - values) / (high - low or 1) * (len(dots) - 1)).astype(int)
    previous_row = rows[0]
    for column, row in zip(columns, rows, strict=True):
        # Fill the column up to the previous dot, so that a steep line has no gaps.
        dots[min(row, previous_row + 1) : max(row, previous_row - 1) + 1, column] = True
        previous_row = row
    by_character = dots.reshape(_HEIGHT, _DOT_ROWS, -1, _DOT_COLUMNS)
    return np.asarray((by_character * _BRAILLE_BITS[:, None]).sum((1, 3)))


def _draw_character(bits_by_split: Mapping[str, int], use_ascii: bool) -> Text:
    """Return one character of the chart. Where lines meet, it has the first line's style."""
    splits = [split for split, bits in bits_by_split.items() if bits]
    if not splits:
        return Text(" ")
    style = _STYLE_BY_SPLIT[splits[0]]
    if use_ascii:
        return Text(style.ascii_mark, style.colour)
    code_point = _BRAILLE_BLANK
    for bits in bits_by_split.values():
        code_point |= bits
    return Text(chr(code_point), style.colour)
