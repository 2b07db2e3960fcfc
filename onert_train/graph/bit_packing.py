"""Packs and unpacks the types that NumPy lacks: 2-bit and 4-bit integers, and bfloat16.

Several sub-byte integers share a byte, with the first in the lowest bits.
"""

from typing import NamedTuple

import numpy as np

from ..kernels.arrays import Array
from .ir import Tensor

BFLOAT16 = "bfloat16"


class SubByteType(NamedTuple):
    """An integer type of fewer than 8 bits."""

    bits: int
    dtype: type[np.integer]  # The type of a value after unpacking.


SUB_BYTE_TYPES = {
    "int4": SubByteType(4, np.int8),
    "uint4": SubByteType(4, np.uint8),
    "int2": SubByteType(2, np.int8),
}


def integer_limits(tensor: Tensor) -> tuple[int, int]:
    """Return the smallest and largest integer that the tensor's type can store."""
    limits = np.iinfo(tensor.dtype)
    sub_byte = SUB_BYTE_TYPES.get(tensor.type_name)
    unused_bits = 8 - sub_byte.bits if sub_byte else 0
    return limits.min >> unused_bits, limits.max >> unused_bits


def stored_bits(tensor: Tensor) -> int:
    """Return the number of bits that one value takes in the file."""
    if tensor.stored_as in SUB_BYTE_TYPES:
        return SUB_BYTE_TYPES[tensor.stored_as].bits
    return 16 if tensor.stored_as == BFLOAT16 else 8 * tensor.dtype.itemsize


def unpack_values(tensor: Tensor, data: Array) -> Array:
    """Convert all or part of the tensor's stored `data` to its `dtype`.

    Every byte is unpacked in full, so the result may end in padding.
    """
    if tensor.stored_as == BFLOAT16:
        return np.asarray(np.left_shift(data, 16, dtype=np.uint32)).view(np.float32)
    if tensor.stored_as not in SUB_BYTE_TYPES:
        return data
    bits = stored_bits(tensor)
    quantized = np.empty((*data.shape, 8 // bits), tensor.dtype)
    for position in range(8 // bits):  # Shifting right extends the sign of a signed type.
        top_aligned = data << (8 - bits * (position + 1))
        np.right_shift(top_aligned.view(tensor.dtype), 8 - bits, out=quantized[..., position])
    return quantized.reshape(*data.shape[:-1], -1)


def pack_values(tensor: Tensor, values: Array) -> Array:
    """Convert values of the tensor's `dtype` to the data that the file stores."""
    if tensor.stored_as == BFLOAT16:  # Round to nearest, ties to even.
        float_bits = values.view(np.uint32)
        return np.asarray((float_bits + 0x7FFF + (float_bits >> 16 & 1)) >> 16, np.uint16)
    if tensor.stored_as not in SUB_BYTE_TYPES:
        return values
    bits = stored_bits(tensor)
    quantized = np.pad(values.reshape(-1), (0, -values.size % (8 // bits))).view(np.uint8)
    data = np.zeros(quantized.size * bits // 8, np.uint8)
    for position in range(8 // bits):
        data |= (quantized[position :: 8 // bits] & 2**bits - 1) << bits * position
    return data
