"""The image that `--plot` writes: learning curves and confusion matrices above sample images."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import SettingsError, import_extra
from ..files import check_writable, open_atomic
from ..kernels.arrays import Array
from ..messages import Notifier
from ..tasks.metrics.results import Evaluation, OutputMetrics
from ..tasks.prediction import Predictions
from ..training.results import History
from . import contact_sheet, gallery
from .contact_sheet import ContactSheet
from .curves import Curve, collect_curves
from .formatting import capitalize_title
from .screen import escape_controls

_PANEL_WIDTH_INCHES = 4.8
_PANEL_HEIGHT_INCHES = 4.2
_TITLE_INCHES = 0.3
_DOTS_PER_INCH = 120
_MAX_LABELLED_CLASSES = 20  # A larger confusion matrix has no names or counts.
_MAX_CLASS_NAME_LENGTH = 20
_MAX_UNROTATED_NAME_LENGTH = 2


def check_plot_path(path: Path) -> None:
    """Raise an error if the format is unknown, matplotlib is missing or the path is unwritable."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise SettingsError(f"--plot writes .png or .svg, not {path}")
    import_extra("matplotlib.figure", "plot", "--plot")
    check_writable(path)


def write_plot(
    path: Path,
    notifier: Notifier,
    *,
    history: History | None = None,
    evaluation: Evaluation | None = None,
    predictions: Predictions | None = None,
    sheets: Sequence[ContactSheet] = (),
) -> None:
    """Plot the history's curves, the evaluation's confusion matrices, predictions and samples."""
    curves = collect_curves(history) if history else {}
    outputs = evaluation.outputs if evaluation else ()
    matrices = [(o, o.confusion) for o in outputs if o.confusion is not None and o.confusion.any()]
    panel_count = len(curves) + len(matrices)
    gallery_rows = 0 if predictions is None else gallery.count_rows(predictions)
    if not (panel_count or gallery_rows or sheets):
        raise SettingsError("--plot has nothing to draw: there are no epochs, classes or images")

    # The figure has a row of panels, then the gallery, and then the contact sheets.
    width = _PANEL_WIDTH_INCHES * panel_count
    heights = [_PANEL_HEIGHT_INCHES] if panel_count else []
    if gallery_rows:
        width = max(width, gallery.WIDTH_INCHES)
        heights.append(gallery.ROW_HEIGHT_INCHES * gallery_rows)
    for sheet in sheets:
        width = max(width, contact_sheet.WIDTH_INCHES)
        heights.append(contact_sheet.ROW_HEIGHT_INCHES * sheet.row_count + _TITLE_INCHES)
    figure_module = import_extra("matplotlib.figure", "plot", "--plot")
    figure = figure_module.Figure((width, sum(heights)), layout="constrained")
    sections = iter(figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0])
    if panel_count:
        axes = iter(next(sections).subplots(1, panel_count, squeeze=False)[0])
        for title, by_split in curves.items():
            _draw_curves(next(axes), by_split, title)
        for output, confusion in matrices:
            _draw_confusion_matrix(next(axes), output, confusion)
    if predictions is not None and gallery_rows:
        gallery.draw(next(sections), predictions)
    for sheet in sheets:
        sheet.draw(next(sections))
    with open_atomic(path) as file, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=_DOTS_PER_INCH)
    if any("Glyph" in str(warning.message) for warning in caught):
        notifier.info(
            f"Matplotlib's font lacks some letters of the names in {path}. Set font.family in "
            "your matplotlibrc to one that has them."
        )


def _draw_curves(axis: Any, by_split: Mapping[str, Curve], title: str) -> None:
    for split, curve in by_split.items():
        axis.plot(list(curve), list(curve.values()), ".-", label=split)
    axis.set(title=capitalize_title(title), xlabel="epoch")
    axis.xaxis.get_major_locator().set_params(integer=True)
    axis.grid(alpha=0.3)
    axis.legend()


def _draw_confusion_matrix(axis: Any, output: OutputMetrics, confusion: Array) -> None:
    classes = output.list_confused_classes()
    counts = confusion[np.ix_(classes, classes)]
    axis.imshow(counts, cmap="Blues", vmin=0)
    axis.set(title="Confusion matrix", xlabel="predicted", ylabel="true", xticks=[], yticks=[])
    if len(classes) > _MAX_LABELLED_CLASSES:
        return
    names = [
        escape_controls(output.get_class_name(index))[:_MAX_CLASS_NAME_LENGTH] for index in classes
    ]
    has_long_names = max(map(len, names)) > _MAX_UNROTATED_NAME_LENGTH
    rotation = {"rotation": 45, "ha": "right"} if has_long_names else {}
    axis.set_xticks(range(len(names)), names, parse_math=False, **rotation)
    axis.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        colour = "white" if count > counts.max() / 2 else "black"
        axis.text(column, row, count, ha="center", va="center", color=colour, fontsize=8)
