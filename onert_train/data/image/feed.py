"""The feed that gives a model its input images.

A feed writes batches of samples into arrays. A `Port` describes the model's input.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array, Shape
from ...settings import Resizing
from ..arrays.feed import ArrayFeed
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
        self._images = ImageCache(column, image_shape, self.framing)
        self.bytes_per_reader = column.estimate_decoding_bytes(image_shape)
        self.resident_bytes = self._images.resident_bytes

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        return self._images.plan_prefetch(batch, cache)

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for row, sample in zip(batch.rows.tolist(), out, strict=True):
            image = self._images.get_image(batch, row)
            if self._channels_first:
                image = image.transpose(2, 0, 1)
            np.copyto(sample, image.reshape(sample.shape), casting="unsafe")
        if self.scaling:
            self.scaling.apply(out, out)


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
