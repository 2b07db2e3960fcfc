"""Fits columns to a model's inputs. Nothing is scaled unless it was asked for or is announced."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..graph.ir import show
from ..kernels.arrays import Array, Shape
from .album import Album
from .columns import ArrayColumn, Column, of_numbers, whole
from .images import ImageColumn, image_layout
from .ports import Port, squeezed
from .source import Feed, Pick

Numbers = float | Sequence[float] | None


class Scaling(NamedTuple):
    """`(x - mean) / std`."""

    mean: Array
    std: Array

    def apply(self, samples: Array, out: Array) -> None:
        mean, std = self
        if out.ndim > 3 and max(mean.ndim, std.ndim) == 1:
            # NumPy is several times slower where its innermost loop has only three channels.
            mean, std = (np.broadcast_to(part, out.shape[-2:]).copy() for part in self)
        np.subtract(samples, mean, out=out, casting="unsafe")
        out /= std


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
    is_augmented = reads_ahead = True

    def __init__(self, column: ImageColumn, port: Port, scaling: Scaling | None) -> None:
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        layout = image_layout(port.sample_shape)
        if not layout or not port.is_batched:
            raise DataError(
                f"{column.origin} holds pictures, but the input '{port.name}' is {show(port.shape)}"
            )
        self.size, self.channels_first = layout
        self._album = Album(column, self.size)
        self.bytes_per_reader = column.decoding_bytes(self.size)
        self.resident_bytes = self._album.resident_bytes

    def ahead(self, pick: Pick, keeps: bool) -> Sequence[Callable[[], None]]:
        return self._album.decoding(pick, keeps)

    def fill(self, pick: Pick, out: Array) -> None:
        for row, sample in zip(pick.rows.tolist(), out, strict=True):
            picture = self._album.picture(pick, row)
            picture = picture.transpose(2, 0, 1) if self.channels_first else picture
            np.copyto(sample, picture.reshape(sample.shape), casting="unsafe")
        if self.scaling:
            self.scaling.apply(out, out)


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


def array_feed(
    column: Column, port: Port, scaling: Scaling | None, may_hold_for_all: bool, limit: int | None
) -> ArrayFeed:
    """`limit` is the size of a table that the input indexes."""
    is_whole = column.shape == port.shape or (
        not port.is_batched and squeezed(column.shape) == squeezed(port.shape)
    )
    for_all = may_hold_for_all and is_whole and not (port.is_batched and port.shape[0] > 1)
    if for_all and not column.is_drawn:
        column = ArrayColumn(column.whole().reshape(1, *port.sample_shape), column.origin)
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
    elif column.names:
        shown = ", ".join(column.names[:8]) + ", ..." * (len(column.names) > 8)
        hint = f". All columns but the labels count as features: {shown}"
    is_table = isinstance(column, ArrayColumn) and column.lines is not None
    if is_table and column.shape[1:] == (math.prod(port.sample_shape) + 1,):
        hint += ". If one column holds the labels, give --label-column"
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
