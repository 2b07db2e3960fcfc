"""Draws a grid of samples, each with a caption: images, waveforms, texts or rows of numbers."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.audio.waveforms import AudioColumn
from ..data.columns import Column
from ..data.image.column import ImageColumn, find_image_layout
from ..kernels.arrays import Array
from ..tasks.metrics.results import Evaluation, Mistake
from .screen import escape_controls

COLUMNS = 6
WIDTH_INCHES = 12
ROW_HEIGHT_INCHES = 2.4
_MAX_MISTAKES = 3 * COLUMNS
_THUMBNAIL_SIDE = 240  # In pixels.
_LINE_LENGTH = 32
_MAX_TEXT_LINES = 8
_WAVEFORM_RATE = 4000
_MAX_POINTS = 20_000
_MIN_IMAGE_SIDE = 8


class Tile(NamedTuple):
    """One sample to draw."""

    column: Column
    row: int
    caption: str


class ContactSheet(NamedTuple):
    """A title and the samples below it."""

    title: str
    tiles: Sequence[Tile]

    @property
    def row_count(self) -> int:
        return math.ceil(len(self.tiles) / COLUMNS)

    def draw(self, figure: Any) -> None:
        """Fill a matplotlib figure."""
        figure.suptitle(self.title)
        if not self.tiles:
            return
        axes = figure.subplots(self.row_count, COLUMNS, squeeze=False).ravel()
        for axis in axes:
            axis.set_axis_off()
        for axis, tile in zip(axes, self.tiles, strict=False):
            _draw_sample(axis, tile.column, tile.row)
            name = "/".join(Path(tile.column.locate(tile.row)).parts[-3:])
            axis.set_title(
                wrap_lines([name, *tile.caption.split("\n")]), fontsize=7, parse_math=False
            )


def wrap_lines(lines: Sequence[str]) -> str:
    """Return lines as one printable text that is no wider than a tile."""
    return "\n".join(textwrap.fill(escape_controls(line), _LINE_LENGTH) for line in lines)


def holds_images(column: Column) -> bool:
    """Return whether a column is image files, or arrays that have the shape of images."""
    layout = find_image_layout(column.shape[1:]) if column.has_values else None
    return isinstance(column, ImageColumn) or bool(layout and min(layout[0][:2]) >= _MIN_IMAGE_SIDE)


def shows_mistakes(column: Column, evaluation: Evaluation) -> bool:
    """Return whether a plot shows the mistakes of this evaluation: those of an image classifier."""
    return holds_images(column) and any(output.class_metrics for output in evaluation.outputs)


def make_mistakes_sheet(column: Column, mistakes: Sequence[Mistake]) -> ContactSheet:
    """Return the worst mistakes on the samples of a column."""
    tiles = [
        Tile(column, mistake.row, f"true: {mistake.expected}\npredicted: {mistake.found}")
        for mistake in mistakes[:_MAX_MISTAKES]
    ]
    return ContactSheet(f"Mistakes, the worst first: {len(tiles)} of {len(mistakes):,}", tiles)


def _draw_sample(axis: Any, column: Column, row: int) -> None:
    if column.texts:
        text = escape_controls(column.texts[row])
        text = textwrap.fill(text, _LINE_LENGTH, max_lines=_MAX_TEXT_LINES, placeholder=" ...")
        axis.text(0.5, 0.95, text, ha="center", va="top", fontsize=8, parse_math=False)
    elif isinstance(column, ImageColumn):
        width, height = column.get_upright_size(row)
        scale = min(1, _THUMBNAIL_SIDE / max(width, height))
        shape = (math.ceil(height * scale), math.ceil(width * scale), 3)
        axis.imshow(column.load(row, shape, interpolation="antialias"))
    elif isinstance(column, AudioColumn):
        _draw_curves(axis, np.concatenate(list(column.decode(row, _WAVEFORM_RATE, 1))))
    elif holds_images(column):
        axis.imshow(_to_image(column.read(np.array([row]))[0]), cmap="gray")
    else:
        values = np.squeeze(column.read(np.array([row]))[0])
        _draw_curves(axis, values if values.ndim == 2 else values.ravel())


def _draw_curves(axis: Any, values: Array) -> None:
    axis.plot(values[:: len(values) // _MAX_POINTS + 1], lw=0.5)


def _to_image(sample: Array) -> Array:
    """Return an array of any range and layout as H x W x C, from 0 to 1."""
    layout = find_image_layout(sample.shape)
    assert layout is not None
    shape, is_channels_first = layout
    image = (sample.transpose(1, 2, 0) if is_channels_first else sample.reshape(shape))[..., :3]
    image = image.astype(np.float32) - image.min()
    return np.asarray(image / (image.max() or 1))
