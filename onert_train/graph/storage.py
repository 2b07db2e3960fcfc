"""Converts between a constant as the file stores it (packed, quantized, sparse) and real values."""

from dataclasses import replace

import numpy as np

from ..kernels.arrays import Array
from ..kernels.quantized_weights import BLOCK_MULTIPLE, QuantizedMatrix
from .bit_packing import SUB_BYTE_TYPES, integer_limits, pack_values, stored_bits, unpack_values
from .ir import Quantization, Tensor

# Weights keep their zero point unless that needs a scale this many times the smallest possible one.
_MAX_WEIGHT_SCALE_SLACK = 1.25


def stored_values(tensor: Tensor) -> Array:
    """Return a constant's stored values, unpacked but not dequantized. Sparse ones are flat."""
    assert tensor.data is not None
    values = unpack_values(tensor, tensor.data)
    return (
        values[: tensor.size].reshape(tensor.shape)
        if tensor.stored_as in SUB_BYTE_TYPES
        else values
    )


def real_values(tensor: Tensor) -> Array:
    """Return a constant as a dense array: float32 if it holds real numbers, else as stored.

    A variable, or a tensor without data, is all zeros. The result may be read-only.
    """
    if tensor.data is None or tensor.variable:
        return np.zeros(tensor.shape, np.float32 if tensor.is_real else tensor.dtype)
    values = stored_values(tensor)
    if tensor.positions is not None:
        stored = values
        values = np.zeros(tensor.shape, tensor.dtype)
        if tensor.quantization:
            values += tensor.quantization.broadcast(values.ndim)[1].astype(tensor.dtype)
        values.reshape(-1)[tensor.positions] = stored
    if tensor.quantization:
        return dequantize(values, tensor.quantization)
    return values.astype(np.float32, copy=False) if tensor.is_real else values


def can_slice_rows(tensor: Tensor) -> bool:
    """Return whether a constant can be sliced by rows without splitting a byte or a block."""
    if tensor.data is None or tensor.positions is not None or not (tensor.shape and tensor.size):
        return False
    if len(tensor.shape) == 1 and tensor.quantization and tensor.quantization.block:
        return False
    row_bits = tensor.size // tensor.shape[0] * stored_bits(tensor)
    return row_bits % 8 == 0


def slice_rows(tensor: Tensor, rows: Array | slice) -> Tensor:
    """Return these rows of a constant that `can_slice_rows`. The other rows are not read."""
    assert tensor.data is not None
    count = tensor.shape[0]
    quantization = tensor.quantization
    data = tensor.data.reshape(count, -1)[rows]
    shape = len(data), *tensor.shape[1:]
    if quantization and quantization.scale.size > 1 and not quantization.axis:
        scale = quantization.scale.reshape(count, -1)[rows].ravel()
        zero_point = quantization.zero_point.reshape(count, -1)[rows].ravel()
        quantization = Quantization(scale, zero_point, block=quantization.block)
    data = data.reshape(-1 if tensor.stored_as in SUB_BYTE_TYPES else shape)
    return replace(tensor, shape=shape, data=data, quantization=quantization)


def as_packed(tensor: Tensor) -> QuantizedMatrix | None:
    """Return a matrix in the form that the int4 and int8 matmul kernels read, or None.

    They need signed, symmetric quantization, with scales per tensor, per row or per block.
    """
    quantization = tensor.quantization
    bits = stored_bits(tensor)
    if not (quantization and can_slice_rows(tensor) and len(tensor.shape) == 2 and bits in (4, 8)):
        return None
    rows, columns = tensor.shape
    is_symmetric = tensor.dtype == np.int8 and not quantization.zero_point.any()
    is_per_column = quantization.scale.size != 1 and quantization.axis != 0
    if not is_symmetric or is_per_column or (quantization.block or columns) % BLOCK_MULTIPLE:
        return None
    assert tensor.data is not None
    scales = quantization.scale.repeat(rows) if quantization.scale.size == 1 else quantization.scale
    return QuantizedMatrix(
        tensor.data.view(np.uint8).reshape(rows, -1), scales.reshape(rows, -1), bits
    )


def dequantize(stored: Array, quantization: Quantization) -> Array:
    """Return `scale * (stored - zero_point)` in float32."""
    float_type = np.float32 if stored.itemsize < 4 else np.float64
    values: Array = stored.astype(float_type).reshape(quantization.layout(stored.shape))
    scale, zero_point = quantization.broadcast(values.ndim)
    if zero_point.any():
        values -= zero_point.astype(float_type)
    values *= scale
    return values.astype(np.float32, copy=False).reshape(stored.shape)


def per_filter_scales(tensor: Tensor) -> Array | None:
    """Return one scale per index of the first axis, for weights of at most 8 bits.

    Return None if the scales vary in any other way, or a scale or zero point is out of range.
    """
    quantization = tensor.quantization
    if not quantization or not tensor.shape or tensor.dtype.itemsize > 1:
        return None
    scale, zero_point = quantization.scale, quantization.zero_point
    if quantization.block or (scale.size > 1 and quantization.axis):
        return None
    if not (scale > 0).all() or (zero_point.clip(*integer_limits(tensor)) != zero_point).any():
        return None
    return np.broadcast_to(scale.astype(np.float32), tensor.shape[:1])


def stored_range(tensor: Tensor) -> tuple[int, int]:
    """Return the smallest and largest integer that quantization may write to the tensor.

    Integer kernels assume that weights avoid the type's minimum, such as -128. So it is allowed
    only in activations, and in weights that already contain it.
    """
    qmin, qmax = integer_limits(tensor)
    uses_lowest = tensor.data is None or stored_values(tensor).min(initial=qmax) == qmin
    return (qmin if uses_lowest else qmin + 1), qmax


def nonzero_scale(scale: Array) -> Array:
    """Return the scale, made safe to divide by.

    A filter of zeros may have the scale 0. It becomes the smallest float32, so that 0 still
    quantizes to 0 and any other weight falls out of range.
    """
    return np.maximum(scale, np.finfo(np.float32).smallest_subnormal)


def _quantize(tensor: Tensor, values: Array, quantization: Quantization) -> Array:
    """Return the rounded and clipped integers, as floats in the shape `quantization.layout`."""
    values = values.reshape(quantization.layout(values.shape))
    scale, zero_point = quantization.broadcast(values.ndim)
    float_type = np.float32 if tensor.dtype.itemsize < 4 else np.float64
    with np.errstate(over="ignore"):
        quantized = np.rint(
            values.astype(float_type, copy=False) / nonzero_scale(scale)
        ) + zero_point.astype(float_type)
    return np.asarray(quantized).clip(*stored_range(tensor))


def round_to_quantization(tensor: Tensor, values: Array, quantization: Quantization) -> Array:
    """Return `values` quantized and dequantized again (fake quantization)."""
    quantized = _quantize(tensor, values, quantization)
    scale, zero_point = quantization.broadcast(quantized.ndim)
    result: Array = (quantized - zero_point.astype(np.float32)) * scale
    return result.reshape(values.shape)


def with_values(tensor: Tensor, values: Array, quantization: Quantization | None = None) -> Tensor:
    """Return a copy of the tensor that stores these real values in its own type and sparsity."""
    quantization = quantization or tensor.quantization
    if quantization:
        values = _quantize(tensor, values, quantization)
    with np.errstate(over="ignore"):  # The writer refuses what overflows float16.
        data = values.astype(tensor.dtype, copy=False).reshape(tensor.shape)
    if tensor.positions is not None:
        data = data.reshape(-1)[tensor.positions]
    return replace(tensor, data=pack_values(tensor, data), quantization=quantization)


def widen_quantization(
    tensor: Tensor, low: Array, high: Array, limits: tuple[int, int] | None = None
) -> Quantization:
    """Return the tensor's quantization, widened in the channels that do not cover [low, high].

    `limits` is the range of integers to use, by default the `stored_range`.
    """
    old = tensor.quantization
    assert old is not None
    qmin, qmax = limits or stored_range(tensor)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    steps_below, steps_above = old.zero_point - qmin, qmax - old.zero_point
    with np.errstate(over="ignore"):
        step = nonzero_scale(old.scale)
        fits = (np.rint(-low / step) <= steps_below) & (np.rint(high / step) <= steps_above)
    if fits.all():
        return old
    # Keeping the zero point keeps most quantized values, so few are rounded a second time.
    stretched_scale = np.maximum(
        -low / np.maximum(steps_below, 1e-9), high / np.maximum(steps_above, 1e-9)
    )
    scale, zero_point = stretched_scale, old.zero_point
    is_weight = tensor.data is not None
    # Kernels need the zero point 0 for signed weights and for all 16-bit tensors.
    is_symmetric = tensor.dtype.kind == "i" and (is_weight or tensor.dtype.itemsize > 1)
    if old.block:  # Blockwise scales are stored in float16, without zero points.
        scale = np.nextafter(stretched_scale.astype(np.float16), np.float16(np.inf))
    elif not is_symmetric or old.zero_point.any():
        tight_scale = np.maximum((high - low) / (qmax - qmin), old.scale)
        slack = _MAX_WEIGHT_SCALE_SLACK if is_weight else 1
        moves_zero_point = ~fits & (stretched_scale > slack * tight_scale)
        scale = np.where(moves_zero_point, tight_scale, stretched_scale)
        shifted = qmin + np.rint(-low / nonzero_scale(tight_scale))
        zero_point = np.where(moves_zero_point, shifted, zero_point).astype(np.int64)
    return replace(
        old, scale=np.where(fits, old.scale, scale).astype(np.float32), zero_point=zero_point
    )


def scale_and_zero_point(tensor: Tensor, low: float, high: float) -> tuple[float, int]:
    """Return the scale and zero point for an activation range [low, high] that includes 0."""
    qmin, qmax = integer_limits(tensor)
    if tensor.dtype.itemsize > 1:  # 16-bit kernels need the zero point 0.
        return float(np.float32(max(-low, high) / qmax)), 0
    scale = float(np.float32((high - low) / (qmax - qmin)))
    return scale, qmin + round(-low / scale)


def quantization_for_values(
    tensor: Tensor, values: Array, limits: tuple[int, int] | None = None
) -> Quantization:
    """Return the tensor's quantization, widened so that it clips none of `values`.

    `limits` is the range of integers to use, by default the `stored_range`.
    """
    assert tensor.quantization is not None
    values = values.reshape(tensor.quantization.layout(values.shape))
    per_channel = tensor.quantization.scale.size > 1
    axes = tuple(a for a in range(values.ndim) if not per_channel or a != tensor.quantization.axis)
    return widen_quantization(
        tensor, values.min(axis=axes).reshape(-1), values.max(axis=axes).reshape(-1), limits
    )
