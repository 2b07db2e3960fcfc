"""Draws sample images with the boxes, masks or classes that a model predicts for them."""

import colorsys
import itertools
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..data.folders import IMAGE_SUFFIXES
from ..data.image import decoding
from ..errors import import_extra
from ..kernels.arrays import Array
from ..tasks.prediction import (
    PixelBox,
    Prediction,
    PredictionBatch,
    PredictionFormat,
    Predictions,
    spread_positions,
)
from .contact_sheet import wrap_lines
from .screen import escape_controls

MAX_IMAGES = 8
WIDTH_INCHES = 9.6
ROW_HEIGHT_INCHES = 2.3
_MAX_COLUMNS = 4
_THUMBNAIL_SIDE = 480  # In pixels.
_LEGEND_CHARACTERS = 110  # So many fit across the figure.
_COLOUR_LEVELS = 7  # Of red, green and blue each.
_MAX_LUMA_UNDER_WHITE = 0.55
_MASK_OPACITY = 0.55
_ABOVE_CAPTIONS = 4  # matplotlib draws text at the level 3.

_Colour = tuple[float, float, float]


class GallerySamples:
    """Keeps the few samples that a plot draws, out of a stream of batches."""

    def __init__(self) -> None:
        self._samples: list[str] = []
        self._answers: list[Sequence[Prediction]] = []
        self._format: PredictionFormat | None = None

    def add(self, batch: PredictionBatch) -> None:
        predictions = batch.predictions
        self._format = predictions.format
        for row in spread_positions(batch.total, MAX_IMAGES):
            if row in batch.rows and predictions.samples and predictions.answers:
                self._samples.append(predictions.samples[row - batch.first_row])
                self._answers.append(predictions.answers[row - batch.first_row])

    def collect(self) -> Predictions:
        predictions = Predictions()
        predictions.samples = self._samples
        predictions.answers = self._answers
        predictions.format = self._format
        return predictions


def _choose_samples(predictions: Predictions) -> list[int]:
    """Return the positions of the samples to draw, or nothing if they are not images."""
    samples = predictions.samples
    if not (predictions.answers and samples and samples[0].lower().endswith(tuple(IMAGE_SUFFIXES))):
        return []
    return spread_positions(len(samples), MAX_IMAGES)


def count_rows(predictions: Predictions) -> int:
    """Return how many rows of images `draw` fills, which is 0 if there is nothing to draw."""
    return math.ceil(len(_choose_samples(predictions)) / _MAX_COLUMNS)


def draw(figure: Any, predictions: Predictions) -> None:
    """Fill a matplotlib figure with images, and a legend of the labels' colours."""
    assert predictions.format is not None
    positions = _choose_samples(predictions)
    columns = min(_MAX_COLUMNS, len(positions))
    axes = figure.subplots(count_rows(predictions), columns, squeeze=False).ravel()
    for axis in axes:
        axis.set_axis_off()
    colours: dict[str, _Colour] = {}
    for axis, position in zip(axes, positions, strict=False):
        canvas = _ImageCanvas(axis, Path(predictions.samples[position]), colours)
        predictions.format.draw(canvas, predictions.answers[position])
        canvas.finish()
    if colours:
        marks = [axes[0].plot([], [], "s", color=colour)[0] for colour in colours.values()]
        names = [escape_controls(label) for label in colours]
        per_row = max(1, _LEGEND_CHARACTERS // (max(map(len, names)) + 8))
        place = "outside lower center"
        legend = figure.legend(marks, names, loc=place, ncols=per_row, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)


class _ImageCanvas:
    """A `Canvas` on matplotlib axes, in the pixel coordinates of the original image."""

    def __init__(self, axis: Any, path: Path, colours: dict[str, _Colour]) -> None:
        """`colours` is shared by all images, and grows as new labels are drawn."""
        self._axis = axis
        self._path = path
        self._colours = colours
        width, height = decoding.ImageGeometry.read(path).upright_size
        self._extent = (0, width, height, 0)
        self._title_lines = [path.name]
        self._has_mask = False

    def draw_box(self, box: PixelBox, label: str, caption: str | None) -> None:
        colour = self._choose_colour(label)
        self._axis.plot(*_outline(box), color=colour, lw=1)
        if caption:
            # The caption runs toward the image's middle, where there is room for all of it.
            _, width, height, _ = self._extent
            is_on_left = box[0] + box[2] < width
            is_dark = colorsys.rgb_to_yiq(*colour)[0] < _MAX_LUMA_UNDER_WHITE
            self._axis.text(
                np.clip(box[0] if is_on_left else box[2], 0, width),
                np.clip(box[1], 0, height),
                wrap_lines([caption]),
                ha="left" if is_on_left else "right",
                va="top",
                color="white" if is_dark else "black",
                bbox={"color": colour, "pad": 0.5},
                fontsize=7,
                parse_math=False,
                in_layout=False,
            )

    def draw_true_box(self, box: PixelBox) -> None:
        self._axis.plot(*_outline(box), ":", color="white", lw=1)

    def draw_point(self, x: float, y: float, label: str) -> None:
        self._axis.plot(
            x, y, "o", color=self._choose_colour(label), markersize=3, zorder=_ABOVE_CAPTIONS
        )

    def draw_true_point(self, x: float, y: float) -> None:
        self._axis.plot(x, y, "o", color="white", markersize=5, fillstyle="none", mew=0.7)

    def draw_mask(self, mask: Array, label: str) -> None:
        self._has_mask = True
        tint = [*self._choose_colour(label), _MASK_OPACITY]
        self._axis.imshow(mask[..., None] * tint, extent=self._extent)

    def add_caption(self, text: str) -> None:
        self._title_lines.append(text)

    def finish(self) -> None:
        """Put the image under what was drawn: in grey, if its colours would mix with masks."""
        with decoding.open_image(self._path) as file:
            image = decoding.decode_image(file, "L" if self._has_mask else "RGB", _THUMBNAIL_SIDE)
            image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            self._axis.imshow(np.asarray(image.convert("RGB")), extent=self._extent, zorder=-1)
        self._axis.set(xlim=self._extent[:2], ylim=self._extent[2:])
        self._axis.set_title(wrap_lines(self._title_lines), fontsize=8, parse_math=False)

    def _choose_colour(self, label: str) -> _Colour:
        """Return the label's colour. A new label takes the next one of the palette."""
        if label not in self._colours:
            self._colours[label] = make_colour(len(self._colours))
        return self._colours[label]


def make_colour(number: int) -> _Colour:
    """Return the colour of the label with this number."""
    palette = _make_palette()
    red, green, blue = palette[number % len(palette)]
    return red, green, blue


@cache
def _make_palette() -> list[Sequence[float]]:
    """Return matplotlib's ten colours, and then always the one farthest from those before it."""
    palette = list(import_extra("matplotlib", "plot", "--plot").colormaps["tab10"].colors)
    grid = np.array(list(itertools.product(np.linspace(0, 1, _COLOUR_LEVELS), repeat=3)))
    taken = np.array([*palette, (0, 0, 0), (1, 1, 1)])  # Black and white are for true boxes.
    distances = np.linalg.norm(grid[:, None] - taken, axis=2).min(axis=1)
    while distances.any():
        colour = grid[distances.argmax()]
        palette.append(colour.tolist())
        distances = np.minimum(distances, np.linalg.norm(grid - colour, axis=1))
    return palette


def _outline(box: PixelBox) -> tuple[list[float], list[float]]:
    """Return the x and y coordinates of a closed line around a box."""
    left, top, right, bottom = box
    return [left, right, right, left, left], [top, top, bottom, bottom, top]
