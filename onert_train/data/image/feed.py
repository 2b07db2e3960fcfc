"""The feed that gives a model its input images.

A feed writes batches of samples into arrays. A `Port` describes the model's input.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array, Shape, scratch
from ...kernels.backend import load_backend
from ...settings import Resizing
from ..arrays.feed import ArrayFeed
from ..augmentation import MAX_ZOOM
from ..feed import BatchIndex, Feed
from ..ports import Port
from ..scaling import Scaling
from .cache import ImageCache
from .column import ImageColumn, find_image_layout
from .framing import Framing


class ImageFeed(ArrayFeed):
    """A feed of images, resized, augmented and normalised for one input of a model."""

    is_augmented = True
    prefetches = True

    def __init__(
        self, column: ImageColumn, port: Port, scaling: Scaling | None, resizing: Resizing
    ) -> None:
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        image_shape, self._channels_first = require_image_input(column, port)
        self.framing = Framing(column, image_shape[:2], resizing)
        self._image_shape = image_shape
        self._framed = _make_framed_cache(column, image_shape, self.framing)
        source_shape = _choose_source_shape(column, image_shape, resizing)
        load_source = partial(column.load, shape=source_shape, interpolation=resizing.interpolation)
        self._sources = ImageCache(load_source, len(column), source_shape)  # For random crops.
        self.bytes_per_reader = column.estimate_decoding_bytes(image_shape)
        self.bytes_per_reader += np.dtype(np.float32).itemsize * math.prod(image_shape)
        self.resident_bytes = max(self._framed.resident_bytes, self._sources.resident_bytes)

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        needed, unneeded = self._framed, self._sources
        if batch.augmentation and batch.augmentation.crops:
            needed, unneeded = unneeded, needed
        unneeded.plan_prefetch([], cache)  # This frees its prefetched images.
        return needed.plan_prefetch(batch.rows.tolist(), cache)

    def _read_image(self, batch: BatchIndex, row: int) -> Array:
        """Return an augmented image as H x W x C. It is valid until this thread's next call."""
        if not batch.augmentation:
            return self._framed.get_image(row)
        params = self.framing.draw_params(batch, row)
        if batch.augmentation.crops:
            assert params.crop_window is not None
            source, (top, left, bottom, right) = self._sources.get_image(row), params.crop_window
        else:
            source, (top, left, bottom, right) = self._framed.get_image(row), (0, 0, 1, 1)
        window = (top, right, bottom, left) if params.flip else (top, left, bottom, right)
        colour = params.colour.to_matrix(source.shape[2])
        image = scratch("image", self._image_shape, np.float32)
        backend = load_backend(batch.augmentation.backend)
        backend.augment_image(source, window, colour, self.framing.fill_level, image)
        return image if self.dtype.kind == "f" else np.rint(image, out=image)

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for row, sample in zip(batch.rows.tolist(), out, strict=True):
            image = self._read_image(batch, row)
            if self._channels_first:
                image = image.transpose(2, 0, 1)
            np.copyto(sample, image.reshape(sample.shape), casting="unsafe")
        if self.scaling:
            self.scaling.apply(out, out)


def _make_framed_cache(column: ImageColumn, shape: Shape, framing: Framing) -> ImageCache:
    """Return a cache of the images as an application would give them to the model."""

    def load(row: int) -> Array:
        window = framing.find_window(row)
        return column.load(row, shape, window, framing.fill_level, framing.interpolation)

    return ImageCache(load, len(column), shape)


def _choose_source_shape(column: ImageColumn, input_shape: Shape, resizing: Resizing) -> Shape:
    """Return the shape at which whole images have enough pixels for the closest random crop."""
    height, width, channels = input_shape
    largest_width, largest_height = column.get_largest_size()
    if resizing.mode == "crop":  # Only the centre of the longer side fills the input.
        scale = max(height / largest_height, width / largest_width)
        height, width = round(scale * largest_height), round(scale * largest_width)
    return (
        min(largest_height, math.ceil(MAX_ZOOM * height)),
        min(largest_width, math.ceil(MAX_ZOOM * width)),
        channels,
    )


def require_image_input(column: ImageColumn, port: Port) -> tuple[Shape, bool]:
    """Return an input's (H, W, C) and whether it is channels-first. Refuse one that is no image."""
    layout = find_image_layout(port.sample_shape)
    if not layout or not port.is_batched:
        raise DataError(
            f"{column.origin} holds images, but the input '{port.name}' is "
            f"{format_shape(port.shape)}"
        )
    return layout


def get_framing(inputs: Iterable[Feed]) -> Framing:
    """Return the framing of the images among these feeds, which their boxes or masks must share."""
    return next(feed.framing for feed in inputs if isinstance(feed, ImageFeed))
