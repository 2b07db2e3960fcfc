"""Decoding of TFLite's sparse tensor format.

The format has one level per axis, plus one per block axis. A level is either dense, or compressed
as in CSR. See Kjolstad et al., 2017, "The Tensor Algebra Compiler".
"""

import math

import numpy as np

from ..errors import ModelError
from ..kernels.arrays import Array, Shape
from .flatbuffer import Table

# Slots of SparsityParameters.
_TRAVERSAL_ORDER = 0
_BLOCK_MAP = 1
_LEVELS = 2
# Slots of DimensionMetadata, which describes one level.
_FORMAT = 0
_DENSE_SIZE = 1
_SEGMENTS = 3
_INDICES = 5
# The only slot of an index vector's table.
_VALUES = 0

_DENSE_FORMAT = 0
_MAX_DENSE_ELEMENTS = 1 << 28  # The dense form is allocated, and the file's size does not bound it.


def decode_sparse_positions(sparsity: Table, shape: Shape) -> Array:
    """Return the index in the flattened dense tensor of each value that a sparse tensor stores."""
    traversal_order = sparsity.numbers(_TRAVERSAL_ORDER)
    blocked_axes = sparsity.numbers(_BLOCK_MAP)
    levels = sparsity.tables(_LEVELS)
    rank = len(shape)
    format_error = ModelError("has an inconsistent sparse format")
    if (
        sorted(traversal_order) != list(range(rank + len(blocked_axes)))
        or len(levels) != len(traversal_order)
        or not all(0 <= axis < rank for axis in blocked_axes)
    ):
        raise format_error
    if math.prod(shape) > _MAX_DENSE_ELEMENTS:
        raise ModelError(f"is sparse with more than {_MAX_DENSE_ELEMENTS:,} elements")

    # Split each blocked axis into one over the blocks and a new last one within a block.
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block_axis, axis in enumerate(blocked_axes, start=rank):
        block_size = levels[traversal_order.index(block_axis)].get(_DENSE_SIZE, "i")
        if block_size < 1 or sizes[axis] % block_size:
            raise format_error
        sizes.append(block_size)
        strides.append(strides[axis])
        sizes[axis] //= block_size
        strides[axis] *= block_size

    # Each level expands every position so far by the indices that it has along its axis.
    positions = np.zeros(1, np.int64)
    for axis, level in zip(traversal_order, levels, strict=True):
        if level.get(_FORMAT, "b") == _DENSE_FORMAT:
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        segments = level.table_or_empty(_SEGMENTS).array(_VALUES).astype(np.int64)
        indices = level.table_or_empty(_INDICES).array(_VALUES).astype(np.int64)
        counts = np.diff(segments)
        if (
            len(segments) != len(positions) + 1
            or counts.sum() != len(indices)
            or ((counts < 0) | (counts > sizes[axis])).any()
            or ((indices < 0) | (indices >= sizes[axis])).any()
        ):
            raise format_error
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions
