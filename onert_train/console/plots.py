"""Curves and the confusion matrix as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SettingsError, import_extra
from ..files import check_writable, replacing
from ..kernels.arrays import Array
from ..tasks.scoring import Evaluation, OutputFigures
from ..training.results import Epoch
from .results_view import class_name, occurring_classes
from .screen import inert

_MOST_LABELLED = 20


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise SettingsError(f"--plot writes .png or .svg, not {path}")
    import_extra("matplotlib.figure", "plot", "--plot")
    check_writable(path)


def write_plot(path: Path, epochs: Sequence[Epoch], evaluation: Evaluation | None) -> None:
    curves = [
        name for name in ("loss", "accuracy") if epochs and getattr(epochs[0], name) is not None
    ]
    matrices = [
        (o, o.confusion)
        for o in (evaluation.outputs if evaluation else ())
        if o.confusion is not None
    ]
    panels = len(curves) + len(matrices)
    if not panels:
        raise SettingsError("--plot has nothing to draw: there are no epochs and no classes")
    figure = import_extra("matplotlib.figure", "plot", "--plot").Figure(
        (4.8 * panels, 4.2), layout="constrained"
    )
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for axis, name in zip(axes, curves, strict=False):
        _draw_curves(axis, epochs, name)
    for axis, (output, confusion) in zip(axes[len(curves) :], matrices, strict=True):
        _draw_confusion(axis, output, confusion)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _draw_curves(axis: Any, epochs: Sequence[Epoch], name: str) -> None:
    for field, title in (name, "training"), (f"val_{name}", "validation"):
        if getattr(epochs[0], field) is not None:
            axis.plot(
                [e.epoch for e in epochs], [getattr(e, field) for e in epochs], ".-", label=title
            )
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
