"""Curves and the confusion matrix as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SettingsError, import_extra
from ..files import check_writable, replacing
from ..kernels.arrays import Array
from ..tasks.scoring import Evaluation, OutputFigures
from ..training.results import History
from .results_view import class_name, curves, occurring_classes
from .screen import inert

_MOST_LABELLED = 20


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise SettingsError(f"--plot writes .png or .svg, not {path}")
    import_extra("matplotlib.figure", "plot", "--plot")
    check_writable(path)


def write_plot(path: Path, history: History | None, evaluation: Evaluation | None) -> None:
    figures = {name: curves(history, name) for name in ("loss", "accuracy") if history}
    lines = {name: parts for name, parts in figures.items() if parts}
    matrices = [
        (o, o.confusion)
        for o in (evaluation.outputs if evaluation else ())
        if o.confusion is not None
    ]
    panels = len(lines) + len(matrices)
    if not panels:
        raise SettingsError("--plot has nothing to draw: there are no epochs and no classes")
    figure = import_extra("matplotlib.figure", "plot", "--plot").Figure(
        (4.8 * panels, 4.2), layout="constrained"
    )
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for axis, name in zip(axes, lines, strict=False):
        _draw_curves(axis, lines[name], name)
    for axis, (output, confusion) in zip(axes[len(lines) :], matrices, strict=True):
        _draw_confusion(axis, output, confusion)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _draw_curves(axis: Any, parts: Mapping[str, Mapping[int, float]], name: str) -> None:
    for part, points in parts.items():
        axis.plot(list(points), list(points.values()), ".-", label=part)
    axis.set(title=name.capitalize(), xlabel="epoch")
    axis.xaxis.get_major_locator().set_params(integer=True)
    axis.grid(alpha=0.3)
    axis.legend()


def _draw_confusion(axis: Any, output: OutputFigures, confusion: Array) -> None:
    classes = occurring_classes(confusion)
    counts = confusion[np.ix_(classes, classes)]
    axis.imshow(counts, cmap="Blues", vmin=0)
    axis.set(title="Confusion matrix", xlabel="predicted", ylabel="true", xticks=[], yticks=[])
    if len(classes) > _MOST_LABELLED:
        return
    names = [inert(class_name(output, index))[:20] for index in classes]
    slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 2 else {}
    axis.set_xticks(range(len(names)), names, parse_math=False, **slant)
    axis.set_yticks(range(len(names)), names, parse_math=False)
    for i, j in np.argwhere(counts):
        colour = "white" if counts[i, j] > counts.max() / 2 else "black"
        axis.text(j, i, counts[i, j], ha="center", va="center", color=colour, fontsize=8)
