"""The feed for samples that are arrays already.

A feed reads batches from a column (one input or target of all samples), in the shape and type
that the model or the loss takes.
"""

import numpy as np
from numpy.typing import DTypeLike

from ...kernels.arrays import Array, Shape
from ..columns import Column
from ..feed import BatchIndex, Feed
from ..scaling import Scaling


class ArrayFeed(Feed):
    """A feed that reshapes a column's rows, converts their type and optionally normalises them.

    With `is_constant`, every sample gets row 0.
    """

    def __init__(
        self,
        column: Column,
        shape: Shape,
        dtype: DTypeLike = np.float32,
        scaling: Scaling | None = None,
        is_constant: bool = False,
    ) -> None:
        self.column = column
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.scaling = scaling
        self.is_constant = is_constant

    def fill(self, batch: BatchIndex, out: Array) -> None:
        rows = np.zeros_like(batch.rows) if self.is_constant else batch.rows
        if self.scaling:
            self.scaling.apply(self.column.read_batch(rows, batch.fetched).reshape(out.shape), out)
        else:
            self.column.read_batch_into(rows, batch.fetched, out)
