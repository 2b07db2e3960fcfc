"""Curves, the confusion matrix and sample pictures as one picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SettingsError, import_extra
from ..files import check_writable, replacing
from ..kernels.arrays import Array
from ..tasks.answers import Predictions
from ..tasks.figures import Evaluation, OutputFigures
from ..training.results import History
from . import gallery
from .curves import curves
from .figures import capital
from .results_view import class_name, occurring_classes
from .screen import inert

_MOST_LABELLED = 20


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise SettingsError(f"--plot writes .png or .svg, not {path}")
    import_extra("matplotlib.figure", "plot", "--plot")
    check_writable(path)


def write_plot(
    path: Path,
    history: History | None,
    evaluation: Evaluation | None,
    predictions: Predictions | None = None,
) -> None:
    lines, outputs = curves(history) if history else {}, evaluation.outputs if evaluation else ()
    matrices = [(o, o.confusion) for o in outputs if o.confusion is not None]
    panels, rows = len(lines) + len(matrices), gallery.rows_for(predictions) if predictions else 0
    if not panels + rows:
        raise SettingsError("--plot has nothing to draw: there are no epochs, classes or pictures")
    heights = [height for height in (4.2 * bool(panels), gallery.ROW_HEIGHT * rows) if height]
    size = max(4.8 * panels, gallery.WIDTH * bool(rows)), sum(heights)
    figure = import_extra("matplotlib.figure", "plot", "--plot").Figure(size, layout="constrained")
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    axes = parts[0].subplots(1, panels, squeeze=False)[0] if panels else []
    for axis, name in zip(axes, lines, strict=False):
        _draw_curves(axis, lines[name], name)
    for axis, (output, confusion) in zip(axes[len(lines) :], matrices, strict=True):
        _draw_confusion(axis, output, confusion)
    if predictions and rows:
        gallery.draw(parts[-1], predictions)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _draw_curves(axis: Any, parts: Mapping[str, Mapping[int, float]], name: str) -> None:
    for part, points in parts.items():
        axis.plot(list(points), list(points.values()), ".-", label=part)
    axis.set(title=capital(name), xlabel="epoch")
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
