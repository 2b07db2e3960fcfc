"""Fits columns to a model's inputs. Nothing is scaled unless it was asked for or is announced."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..graph.ir import show
from ..graph.ranges import quantized_bounds
from ..kernels.arrays import Array, Shape
from .columns import ArrayColumn, Column, of_numbers, whole
from .images import ImageColumn, image_layout
from .ports import Port, squeezed
from .source import Feed, Pick

Notify = Callable[[str], None]
Numbers = float | Sequence[float] | None


class Scaling(NamedTuple):
    """`(x - mean) / std`."""

    mean: Array
    std: Array

    def apply(self, samples: Array, out: Array) -> None:
        np.subtract(samples, self.mean, out=out, casting="unsafe")
        out /= self.std


class ArrayFeed(Feed):
    def __init__(
        self,
        column: Column,
        shape: Shape,
        dtype: DTypeLike = np.float32,
        scaling: Scaling | None = None,
        for_all: bool = False,
    ) -> None:
        self.column, self.shape, self.dtype = column, shape, np.dtype(dtype)
        self.scaling, self.holds_for_all = scaling, for_all

    def fill(self, pick: Pick, out: Array) -> None:
        rows = 0 * pick.rows if self.holds_for_all else pick.rows
        if self.scaling:
            self.scaling.apply(self.column.take(rows, pick.fetched).reshape(out.shape), out)
        else:
            self.column.take_into(rows, pick.fetched, out)


class ImageFeed(ArrayFeed):
    is_augmented = True

    def __init__(self, column: ImageColumn, port: Port, scaling: Scaling | None) -> None:
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        layout = image_layout(port.sample_shape)
        if not layout or not port.is_batched:
            raise DataError(
                f"{column.origin} holds pictures, but the input '{port.name}' is {show(port.shape)}"
            )
        self.images, (self.size, self.channels_first) = column, layout
        self.bytes_per_worker = 8 * min(column.largest_pixels, 1 << 22)

    def fill(self, pick: Pick, out: Array) -> None:
        for row, sample in zip(pick.rows.tolist(), out, strict=True):
            picture = self.images.load(row, self.size, *pick.draw(row))
            picture = picture.transpose(2, 0, 1) if self.channels_first else picture
            if self.scaling:
                self.scaling.apply(picture.reshape(sample.shape), sample)
            else:
                np.copyto(sample, picture.reshape(sample.shape), casting="unsafe")


def scaling_for(port: Port, mean: Numbers, std: Numbers) -> Scaling:
    shape = port.sample_shape

    def per_channel(given: Numbers, default: float, flag: str) -> Array:
        values = np.array(default if given is None else given, np.float32).reshape(-1)
        if not np.isfinite(values).all() or (flag == "std" and not values.all()):
            raise DataError(f"the input {flag} {values.tolist()} cannot be used")
        if values.size == 1:
            return values.reshape(())
        if shape[-1:] == values.shape:
            return values
        if shape[:1] == values.shape:
            return values.reshape(-1, *[1] * (len(shape) - 1))
        raise DataError(
            f"the input {flag} has {values.size} values, but a sample of '{port.name}' is "
            f"{show(shape)}"
        )

    return Scaling(per_channel(mean, 0, "mean"), per_channel(std, 1, "std"))


def decoding(port: Port, first_code: int = 0) -> Scaling:
    """From the tensor's own codes, counted from `first_code`, to real values."""
    assert port.tensor.quantization is not None
    scale, zero_point = port.tensor.quantization.broadcast(0)
    return Scaling((zero_point - first_code).astype(np.float32), 1 / scale)


def image_feed(
    column: ImageColumn,
    port: Port,
    scaling: Scaling | None,
    described: Scaling | None,
    notify: Notify,
) -> Feed:
    if scaling is None and port.tensor.quantization and port.tensor.dtype.itemsize == 1:
        scaling = decoding(port, np.iinfo(port.tensor.dtype).min)
        notify(f"Pixels 0..255 span the {port.tensor.dtype} range of the input '{port.name}'.")
    elif scaling is None and described:
        scaling = described
        mean, std = (",".join(f"{v:g}" for v in np.ravel(values)) for values in described)
        notify(f"Pixels are normalised as the model's metadata says: mean {mean}, std {std}.")
    elif scaling is None and port.tensor.is_real:
        notify(
            "Pixels go in as 0..255. If the model expects less, give --input-mean and --input-std."
        )
    return ImageFeed(column, port, scaling)


def array_feed(
    column: Column, port: Port, scaling: Scaling | None, may_hold_for_all: bool, limit: int | None
) -> Feed:
    """`limit` is the size of a table that the input indexes."""
    is_whole = column.shape == port.shape or (
        not port.is_batched and squeezed(column.shape) == squeezed(port.shape)
    )
    for_all = may_hold_for_all and is_whole and not (port.is_batched and port.shape[0] > 1)
    if for_all and isinstance(column, ArrayColumn):
        column = ArrayColumn(column.array.reshape(1, *port.sample_shape), column.origin)
    else:
        for_all = False
    require_shape(column, port, "input")
    column, dtype = of_numbers(column), port.tensor.dtype
    if not port.tensor.is_real:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = (0, min(high, limit - 1)) if limit else (low, high)
        column = column.checked(whole(low, high, f"the values of '{port.name}'"))
    elif scaling is None and port.tensor.quantization and column.dtype == dtype:
        scaling = decoding(port)
    return ArrayFeed(column, port.sample_shape, port.dtype, scaling, for_all)


def require_shape(column: Column, port: Port, side: str) -> None:
    if column.shape and squeezed(column.shape[1:]) == squeezed(port.sample_shape):
        return
    hint = ""
    if sorted(column.shape[1:]) == sorted(port.sample_shape):
        hint = "; the axes are in another order (NCHW and NHWC?)"
    raise DataError(
        f"{column.origin} has the shape {show(column.shape)}, but the {side} '{port.name}' is "
        f"{show(port.shape)} and needs {show(('N', *port.sample_shape))}{hint}"
    )


def open_shape(port: Port, column: Column | None) -> Shape:
    """The input's shape, with the sizes that the file leaves open taken from the data."""
    shape = list(port.shape)
    given = column.shape if column is not None and len(column.shape) == len(shape) else None
    for axis in port.tensor.open_axes:
        fallback = 224 if isinstance(column, ImageColumn) else 64
        shape[axis] = given[axis] if given else shape[axis] if shape[axis] > 1 else fallback
    return tuple(shape)


def warn_of_clipping(feed: Feed, port: Port, notify: Notify) -> None:
    if not port.tensor.quantization or not len(feed.column):
        return
    count = min(len(feed.column), 16)
    samples = feed.read(Pick(np.linspace(0, len(feed.column) - 1, count).astype(np.intp)))
    low, high, step = quantized_bounds(port.tensor)
    if (share := np.mean((samples < low - step) | (samples > high + step))) > 0.05:
        notify(
            f"Warning: {share:.0%} of {feed.column.origin} lies outside the range of the quantized "
            f"input, {low:.4g} to {high:.4g}, and is clipped. Only {port.tensor.dtype} data counts "
            "as already quantized."
        )
