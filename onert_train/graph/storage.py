"""Between how the file stores a constant (narrow, quantized, sparse) and its real values."""

from dataclasses import replace

import numpy as np

from ..kernels.arrays import Array
from ..kernels.packed import UNIT, Packed
from .ir import Quantization, Tensor
from .packing import NARROW, code_limits, packed, stored_bits, unpacked


def stored_values(tensor: Tensor) -> Array:
    """A constant's, one element for each. They are flat if it is sparse."""
    assert tensor.data is not None
    values = unpacked(tensor, tensor.data)
    return values[: tensor.size].reshape(tensor.shape) if tensor.stored_as in NARROW else values


def real_values(tensor: Tensor) -> Array:
    """Dense float32 for a tensor of real numbers, else the stored values. May be read-only."""
    if tensor.data is None or tensor.variable:
        return np.zeros(tensor.shape, np.float32 if tensor.is_real else tensor.dtype)
    values = stored_values(tensor)
    if tensor.positions is not None:
        stored, values = values, np.zeros(tensor.shape, tensor.dtype)
        if tensor.quantization:
            values += tensor.quantization.broadcast(values.ndim)[1].astype(tensor.dtype)
        values.reshape(-1)[tensor.positions] = stored
    if tensor.quantization:
        return dequantize(values, tensor.quantization)
    return values.astype(np.float32, copy=False) if tensor.is_real else values


def has_whole_rows(tensor: Tensor) -> bool:
    """Whether each index on its first axis has bytes and blocks of its own."""
    if tensor.data is None or tensor.positions is not None or not (tensor.shape and tensor.size):
        return False
    return tensor.size // tensor.shape[0] * stored_bits(tensor) % 8 == 0 and (
        len(tensor.shape) > 1 or not (tensor.quantization and tensor.quantization.block)
    )


def rows_of(tensor: Tensor, rows: Array | slice) -> Tensor:
    """These of its whole rows, as a constant. The others are not read."""
    assert tensor.data is not None
    count, grid = tensor.shape[0], tensor.quantization
    data = tensor.data.reshape(count, -1)[rows]
    shape = len(data), *tensor.shape[1:]
    if grid and grid.scale.size > 1 and not grid.axis:
        parts = (array.reshape(count, -1)[rows].ravel() for array in (grid.scale, grid.zero_point))
        grid = Quantization(next(parts), next(parts), block=grid.block)
    data = data.reshape(-1 if tensor.stored_as in NARROW else shape)
    return replace(tensor, shape=shape, data=data, quantization=grid)


def as_packed(tensor: Tensor) -> Packed | None:
    """A matrix as the products can take it without decoding."""
    grid, bits = tensor.quantization, stored_bits(tensor)
    if not (grid and has_whole_rows(tensor) and len(tensor.shape) == 2 and bits in (4, 8)):
        return None
    (rows, columns), is_by_row = tensor.shape, grid.scale.size == 1 or not grid.axis
    if tensor.dtype != np.int8 or grid.zero_point.any() or (grid.block or columns) % UNIT:
        return None
    assert tensor.data is not None
    scales = grid.scale.repeat(rows) if grid.scale.size == 1 else grid.scale
    codes = tensor.data.view(np.uint8).reshape(rows, -1)
    return Packed(codes, scales.reshape(rows, -1), bits) if is_by_row else None


def dequantize(stored: Array, quantization: Quantization) -> Array:
    wide = np.float32 if stored.itemsize < 4 else np.float64
    values: Array = stored.astype(wide).reshape(quantization.layout(stored.shape))
    scale, zero_point = quantization.broadcast(values.ndim)
    if zero_point.any():
        values -= zero_point.astype(wide)
    values *= scale
    return values.astype(np.float32, copy=False).reshape(stored.shape)


def steps_by_filter(tensor: Tensor) -> Array | None:
    """Of 8-bit codes whose scale depends on the first axis at most, one for each index on it."""
    grid = tensor.quantization
    if not grid or not tensor.shape or tensor.dtype.itemsize > 1 or not (grid.scale > 0).all():
        return None
    is_by_filter = not grid.block and not (grid.scale.size > 1 and grid.axis)
    if not is_by_filter or (grid.zero_point.clip(*code_limits(tensor)) != grid.zero_point).any():
        return None
    return np.broadcast_to(grid.scale.astype(np.float32), tensor.shape[:1])


def stored_range(tensor: Tensor) -> tuple[int, int]:
    """Weights avoid the lowest code, as integer kernels assume, unless the file already uses it."""
    least, most = code_limits(tensor)
    uses_lowest = tensor.data is None or stored_values(tensor).min(initial=most) == least
    return least + (not uses_lowest), most


def divisor(scale: Array) -> Array:
    """A filter of zeros may have the scale 0, under which any other value is out of range."""
    return np.maximum(scale, np.finfo(np.float32).smallest_subnormal)


def _codes(tensor: Tensor, values: Array, quantization: Quantization) -> Array:
    """In the quantization's layout."""
    values = values.reshape(quantization.layout(values.shape))
    scale, zero_point = quantization.broadcast(values.ndim)
    wide = np.float32 if tensor.dtype.itemsize < 4 else np.float64
    with np.errstate(over="ignore"):
        codes = np.rint(values.astype(wide, copy=False) / divisor(scale)) + zero_point.astype(wide)
    return np.asarray(codes).clip(*stored_range(tensor))


def rounded(tensor: Tensor, values: Array, quantization: Quantization) -> Array:
    """What `values` become when they are stored in this tensor and read again."""
    codes = _codes(tensor, values, quantization)
    scale, zero_point = quantization.broadcast(codes.ndim)
    result: Array = (codes - zero_point.astype(np.float32)) * scale
    return result.reshape(values.shape)


def holding(tensor: Tensor, values: Array, quantization: Quantization | None = None) -> Tensor:
    """The tensor with these real values in its own type and sparsity."""
    quantization = quantization or tensor.quantization
    if quantization:
        values = _codes(tensor, values, quantization)
    with np.errstate(over="ignore"):  # The writer refuses what overflows float16.
        data = values.astype(tensor.dtype, copy=False).reshape(tensor.shape)
    if tensor.positions is not None:
        data = data.reshape(-1)[tensor.positions]
    return replace(tensor, data=packed(tensor, data), quantization=quantization)


def covering(
    tensor: Tensor, low: Array, high: Array, codes: tuple[int, int] | None = None
) -> Quantization:
    """The tensor's quantization, widened for those channels where it misses [low, high]."""
    old = tensor.quantization
    assert old is not None
    least, most = codes or stored_range(tensor)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    below, above = old.zero_point - least, most - old.zero_point
    with np.errstate(over="ignore"):
        step = divisor(old.scale)
        fits = (np.rint(-low / step) <= below) & (np.rint(high / step) <= above)
    if fits.all():
        return old
    # Keeping the zero point keeps most codes, so little is rounded a second time.
    stretched = np.maximum(-low / np.maximum(below, 1e-9), high / np.maximum(above, 1e-9))
    scale, zero_point = stretched, old.zero_point
    is_weight = tensor.data is not None
    # Kernels want the zero point 0 for signed weights, and for all that has 16 bits.
    is_symmetric = tensor.dtype.kind == "i" and (is_weight or tensor.dtype.itemsize > 1)
    if old.block:  # Their scales are stored in float16, and their zero points not at all.
        scale = np.nextafter(stretched.astype(np.float16), np.float16(np.inf))
    elif not is_symmetric or old.zero_point.any():
        tight = np.maximum((high - low) / (most - least), old.scale)
        moves = ~fits & (stretched > (1.25 if is_weight else 1) * tight)
        scale = np.where(moves, tight, stretched)
        shifted = least + np.rint(-low / divisor(tight))
        zero_point = np.where(moves, shifted, zero_point).astype(np.int64)
    return replace(
        old, scale=np.where(fits, old.scale, scale).astype(np.float32), zero_point=zero_point
    )


def spanning(tensor: Tensor, low: float, high: float) -> tuple[float, int]:
    """The scale and zero point of an activation with that range, which includes 0."""
    least, most = code_limits(tensor)
    if tensor.dtype.itemsize > 1:  # Its kernels want the zero point 0.
        return float(np.float32(max(-low, high) / most)), 0
    scale = float(np.float32((high - low) / (most - least)))
    return scale, least + round(-low / scale)


def fitted(tensor: Tensor, values: Array, codes: tuple[int, int] | None = None) -> Quantization:
    """A quantization under which none of `values` is clipped. `codes` is the stored range."""
    assert tensor.quantization is not None
    values = values.reshape(tensor.quantization.layout(values.shape))
    per_channel = tensor.quantization.scale.size > 1
    axes = tuple(a for a in range(values.ndim) if not per_channel or a != tensor.quantization.axis)
    return covering(
        tensor, values.min(axis=axes).reshape(-1), values.max(axis=axes).reshape(-1), codes
    )
