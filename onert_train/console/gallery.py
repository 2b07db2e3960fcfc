"""Sample pictures, with the boxes, masks or classes that a model gives them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data import pictures
from ..data.folders import PICTURES
from ..errors import import_extra
from ..tasks.answers import Answer, Predictions, spread
from .screen import inert

MOST, WIDTH, ROW_HEIGHT = 8, 9.6, 2.3
_COLUMNS, _SIDE, _MOST_NAMED = 4, 480, 6


def _shown(predictions: Predictions) -> list[int]:
    samples = predictions.samples
    are_pictures = (
        predictions.answers and samples and Path(samples[0][-9:]).suffix.lower() in PICTURES
    )
    return spread(len(samples), MOST) if are_pictures else []


def rows_for(predictions: Predictions) -> int:
    return math.ceil(len(_shown(predictions)) / _COLUMNS)


def draw(figure: Any, predictions: Predictions) -> None:
    shown, palette = (
        _shown(predictions),
        import_extra("matplotlib", "plot", "--plot").colormaps["tab10"],
    )
    axes = figure.subplots(rows_for(predictions), min(_COLUMNS, len(shown)), squeeze=False).ravel()
    answers = [answer for row in shown for answer in predictions.answers[row]]
    labels = dict.fromkeys(a.label for a in answers if a.score and (a.box or a.mask is not None))
    colours = {label: palette(index % palette.N)[:3] for index, label in enumerate(labels)}
    for axis in axes:
        axis.set_axis_off()
    for axis, row in zip(axes, shown, strict=False):
        path = Path(predictions.samples[row])
        _draw_sample(axis, path, predictions.answers[row], colours, predictions.job)
    if colours:
        marks = [axes[0].plot([], [], "s", color=colour)[0] for colour in colours.values()]
        names = [inert(label)[:24] for label in colours]
        legend = figure.legend(marks, names, loc="outside lower center", ncols=6, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _outline(box: Sequence[float]) -> tuple[list[float], list[float]]:
    left, top, right, bottom = box
    return [left, right, right, left, left], [top, top, bottom, bottom, top]


def _draw_sample(
    axis: Any, path: Path, answers: Sequence[Answer], colours: Mapping[str, Any], job: str | None
) -> None:
    width, height = pictures.Frame.read(path).upright
    with pictures.opened(path) as file:
        # A picture's own colours would mix with those of the masks.
        mode = "L" if any(answer.mask is not None for answer in answers) else "RGB"
        (image := pictures.decoded(file, mode, _SIDE)).thumbnail((_SIDE, _SIDE))
        axis.imshow(np.asarray(image.convert("RGB")), extent=(extent := (0, width, height, 0)))
    title, words = path.name[:24], {"fontsize": 7, "parse_math": False, "clip_on": True}
    for position, answer in enumerate(answers):
        score = "" if answer.score is None else f"{answer.score:.0%}"
        if answer.box and answer.score is None:  # A true one.
            axis.plot(*_outline(answer.box), ":", color="white", lw=1)
        elif answer.box:
            (left, top, *_), colour = answer.box, colours[answer.label]
            score = f"{inert(answer.label)[:12]} {score}"
            axis.plot(*_outline(answer.box), color=colour, lw=1)
            if position < _MOST_NAMED:
                ground = {"color": colour, "pad": 0.5}
                axis.text(
                    max(left, 0), max(top, 0), score, va="top", color="white", bbox=ground, **words
                )
        elif answer.mask is not None:
            axis.imshow(answer.mask[..., None] * [*colours[answer.label], 0.55], extent=extent)
        elif job == "reconstruct":
            title += f"\nerror {answer.score:.3g}"
        elif not position:
            title += f"\n{answer.label[:24]} {score}"
    axis.set(xlim=extent[:2], ylim=extent[2:])
    axis.set_title("\n".join(map(inert, title.split("\n"))), fontsize=8, parse_math=False)
