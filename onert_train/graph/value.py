"""A tensor while it is being computed.

Its array has one axis more than its shape. That first axis counts *lanes*: runs of the file, each
at the file's own batch size, side by side. No operator mixes lanes, so a wide micro-batch is
right whatever batch size the converter baked into shapes and slices. What does not depend on the
data has a single lane, which broadcasts.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..kernels.arrays import Array, Shape


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: np.dtype[Any]
    varies: bool = True  # Whether it has a lane per run, or one for all.
    data: Array | None = None  # The array of a constant or parameter, with its lane axis.
    tensor: int | None = None  # Its index in the file, if it has one.
    trained: bool = False  # `data` changes between steps, and wants its gradient.
    is_live: bool = False  # `data` changes between steps, as a result of others that train.
    place: int = 0  # Where its gradient starts in that of `tensor`.
    steps: Array | None = None  # Of an 8-bit constant: each index on axis 0 has whole multiples.
    base: "Value | None" = None  # In a schedule: the value whose memory this one shares.
    is_parameter_gradient: bool = False  # In a schedule: lies in the flat gradient, at `tensor`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None and not (self.trained or self.is_live)

    @property
    def owner(self) -> "Value":
        return self.base or self

    @property
    def array(self) -> Array:
        assert self.data is not None
        return self.data

    def array_shape(self, lanes: int) -> Shape:
        return (lanes if self.varies else 1, *self.shape)

    def nbytes(self, lanes: int) -> int:
        return math.prod(self.array_shape(lanes)) * self.dtype.itemsize


def constant(array: Array, tensor: int | None = None) -> Value:
    data = np.require(array[None], requirements=("C", "A"))
    return Value(array.shape, array.dtype, varies=False, data=data, tensor=tensor)
