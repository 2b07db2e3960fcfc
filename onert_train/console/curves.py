"""A run's figures by epoch, and its loss drawn in Braille cells."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from rich.text import Text

from ..kernels.arrays import Array
from ..tasks.figures import Evaluation, headline
from ..training.results import History, RunInfo
from .screen import Screen, number

_HEIGHT, _WIDTH = 8, 60
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # Their bits in a Braille cell.
_BLANK, _WIDE_SPAN = 0x2800, 20
_LINES = {"training": ("loss", "cyan", "*"), "validation": ("validation loss", "magenta", "o")}


def start_is_comparable(before: Evaluation, info: RunInfo) -> bool:
    """Labels alone measure the start, but a teacher's loss counts in the epochs."""
    return bool(info.validation_samples) or len(info.losses) <= len(before.outputs)


def curves(history: History) -> dict[str, dict[str, dict[int, float]]]:
    """The loss and the headline figure, for each part of the data by epoch. The start is 0."""
    before, found = history.before, defaultdict[str, dict[str, dict[int, float]]](dict)
    first = "validation" if history.info.validation_samples else "training"
    rows = [(first, 0, before.loss, headline(before.accuracy, before.metrics))] if before else []
    for e in history.epochs:
        rows.append(("training", e.epoch, e.loss, headline(e.accuracy, e.metrics)))
        if e.val_loss is not None:
            rows.append(
                ("validation", e.epoch, e.val_loss, headline(e.val_accuracy, e.val_metrics))
            )
    for part, epoch, loss, figure in sorted(rows, key=lambda row: row[0]):
        for title, value in filter(None, [("loss", loss), figure]):
            found[title].setdefault(part, {})[epoch] = value
    if before and history.epochs and not start_is_comparable(before, history.info):
        del found["loss"][first][0]
    return dict(found)


def _cells(values: Mapping[int, float], epochs: Array, low: float, high: float) -> Array:
    """`epochs` has one for each column of dots. Neighbours are joined, so a fall has no gaps."""
    dots, columns = (
        np.zeros((4 * _HEIGHT, len(epochs)), bool),
        np.flatnonzero(epochs >= min(values)),
    )
    line = np.interp(epochs[columns], list(values), list(values.values()))
    rows = np.rint((high - line) / (high - low or 1) * (len(dots) - 1)).astype(int)
    for column, row, before in zip(columns, rows, [rows[0], *rows], strict=False):
        dots[min(row, before + 1) : max(row, before - 1) + 1, column] = True
    return np.asarray((dots.reshape(_HEIGHT, 4, -1, 2) * _DOTS[:, None]).sum((1, 3)))


def show_loss_curve(screen: Screen, history: History) -> None:
    if (last := len(history.epochs)) < 2:
        return
    parts = curves(history)["loss"]
    first = min(map(min, parts.values()))
    every = [value for values in parts.values() for value in values.values()]
    low, high, width = min(every), max(every), max(10, min(_WIDTH, screen.console.width - 14))
    # A start far above the rest would press that flat.
    is_log = 0 < _WIDE_SPAN * low < high
    scale = math.log if is_log else float
    epochs, bounds = np.linspace(first, last, 2 * width), (scale(low), scale(high))
    cells = {
        part: _cells({epoch: scale(loss) for epoch, loss in values.items()}, epochs, *bounds)
        for part, values in parts.items()
    }
    console = screen.console
    # Without colours, only letters tell two lines apart.
    is_plain = console.options.ascii_only or not console.is_terminal
    is_plain = is_plain or (console.no_color and len(parts) > 1)

    def drawn(bits: Mapping[str, int]) -> Text:
        _, colour, letter = _LINES[next(iter(bits), "training")]
        mark = letter if is_plain else chr(_BLANK | int(np.bitwise_or.reduce([0, *bits.values()])))
        return Text(mark if bits else " ", colour)

    screen.line()
    for row in range(_HEIGHT):
        tick = {0: number(high), _HEIGHT // 2: "log" * is_log, _HEIGHT - 1: number(low)}.get(
            row, ""
        )
        by_column = (
            {p: own[row, n] for p, own in cells.items() if own[row, n]} for n in range(width)
        )
        (text := Text.assemble(f"{tick:>10} |", *map(drawn, by_column))).rstrip()
        screen.console.print(text)
    keys = (Text.assemble(drawn({part: 18}), f" {_LINES[part][0]}") for part in parts)
    (legend := Text("   ").join(keys)).align("center", width - 5)
    screen.lines([f"{'':>10} +{'-' * width}"])
    screen.console.print(Text.assemble(f"{'epoch':>10}  {first}", legend, f"{last:>4}"))
