"""Where the stored values of a sparse tensor lie in the dense one."""

import math

import numpy as np

from ..errors import ModelError
from ..kernels.arrays import Array, Shape
from .tree import Table

_TRAVERSAL_ORDER, _BLOCK_MAP, _DIMENSIONS = range(3)
_FORMAT, _DENSE_SIZE, _SEGMENTS, _INDICES = 0, 1, 3, 5
_MOST_ELEMENTS = 1 << 28  # The dense form is allocated, and the file's size does not bound it.


def sparse_positions(sparsity: Table, shape: Shape) -> Array:
    """Walks the levels of the format: each is dense, or lists the indices that it has (CSR)."""
    order, blocked = sparsity.numbers(_TRAVERSAL_ORDER), sparsity.numbers(_BLOCK_MAP)
    levels, rank = sparsity.tables(_DIMENSIONS), len(shape)
    damaged = ModelError("has an inconsistent sparse format")
    is_order = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    if not is_order or any(not 0 <= axis < rank for axis in blocked):
        raise damaged
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ModelError(f"is sparse with more than {_MOST_ELEMENTS:,} elements")

    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for i, axis in enumerate(blocked):
        block = levels[order.index(rank + i)].get(_DENSE_SIZE, "i")
        if block < 1 or sizes[axis] % block:
            raise damaged
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.get(_FORMAT, "b") == 0:
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        segments, indices = (
            (level.table(slot) or Table()).array(0).astype(np.int64)
            for slot in (_SEGMENTS, _INDICES)
        )
        counts = np.diff(segments)
        if (
            len(segments) != len(positions) + 1
            or (counts < 0).any()
            or counts.sum() != len(indices)
        ):
            raise damaged
        if ((indices < 0) | (indices >= sizes[axis])).any() or (counts > sizes[axis]).any():
            raise damaged
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions
