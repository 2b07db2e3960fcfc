"""Checking a column against a model's input, and building the feed for it.

A `Column` holds one input of all samples, and a `Port` describes the model's tensor for it. The
feed reads batches from the column, in the port's shape and type.
"""

import math

import numpy as np

from ..errors import DataError
from ..graph.ir import format_shape
from ..kernels.arrays import Shape
from .arrays.feed import ArrayFeed
from .columns import ArrayColumn, Column, make_integer_constraint, require_numeric
from .image.column import ImageColumn
from .ports import Port, squeeze_shape
from .scaling import Scaling, make_dequantizing_scaling

# The size of a dynamic axis if neither the data nor the model file gives one.
DEFAULT_IMAGE_SIDE = 224
DEFAULT_AXIS_SIZE = 64

MAX_LISTED_FEATURES = 8


def make_input_feed(
    column: Column,
    port: Port,
    scaling: Scaling | None,
    may_be_constant: bool,
    table_size: int | None,
) -> ArrayFeed:
    """Check a column of arrays against a model's input, and return its feed.

    With `may_be_constant`, a column that has the shape of the input itself is one value for all
    samples. `table_size` is the size of the lookup table that an integer input indexes, if any.
    Without a `scaling`, values stay as they are, except that quantized ones are dequantized.
    """
    is_constant = may_be_constant and _is_single_value(column, port) and not column.is_generated
    if is_constant:
        column = ArrayColumn(column.read_all().reshape(1, *port.sample_shape), column.origin)
    require_shape(column, port, "input")
    column = require_numeric(column)
    if not port.tensor.is_real:
        low, high = _get_integer_bounds(port, table_size)
        column = column.validate(make_integer_constraint(low, high, f"the values of '{port.name}'"))
    elif scaling is None and port.tensor.quantization and column.dtype == port.tensor.dtype:
        scaling = make_dequantizing_scaling(port)
    return ArrayFeed(column, port.sample_shape, port.dtype, scaling, is_constant)


def _is_single_value(column: Column, port: Port) -> bool:
    """Return whether the whole column is one sample's value for this input."""
    if port.is_batched:
        return port.shape[0] <= 1 and column.shape == port.shape
    return squeeze_shape(column.shape) == squeeze_shape(port.shape)


def _get_integer_bounds(port: Port, table_size: int | None) -> tuple[int, int]:
    """Return the lowest and highest value that an integer or boolean input may take."""
    dtype = port.tensor.dtype
    if dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if table_size:
        return 0, min(high, table_size - 1)
    return low, high


def require_shape(column: Column, port: Port, side: str) -> None:
    """Refuse samples whose shape does not fit the port. `side` is "input" or "output"."""
    if column.shape and squeeze_shape(column.shape[1:]) == squeeze_shape(port.sample_shape):
        return
    hint = ""
    if sorted(column.shape[1:]) == sorted(port.sample_shape):
        hint = "; the axes are in another order (NCHW and NHWC?)"
    elif column.names:
        features = ", ".join(column.names[:MAX_LISTED_FEATURES])
        hint = f". All columns but the labels count as features: {features}"
        if len(column.names) > MAX_LISTED_FEATURES:
            hint += ", ..."
        hint += ". --ignore-column leaves one out"
    is_table = isinstance(column, ArrayColumn) and column.lines is not None
    if is_table and column.shape[1:] == (math.prod(port.sample_shape) + 1,):
        hint += ". If one column holds the labels, give --label-column"
    raise DataError(
        f"{column.origin} has the shape {format_shape(column.shape)}, but the {side} '{port.name}' "
        f"is {format_shape(port.shape)} and needs {format_shape(('N', *port.sample_shape))}{hint}"
    )


def resolve_dynamic_shape(port: Port, column: Column | None) -> Shape:
    """Return the input's shape, with its dynamic axes sized by the data where it has them."""
    shape = list(port.shape)
    for axis in port.tensor.dynamic_axes:
        if column is not None and len(column.shape) == len(shape):
            shape[axis] = column.shape[axis]
        elif shape[axis] <= 1:
            is_image = isinstance(column, ImageColumn)
            shape[axis] = DEFAULT_IMAGE_SIDE if is_image else DEFAULT_AXIS_SIZE
    return tuple(shape)
