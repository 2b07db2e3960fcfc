"""A tensor of a compiled program, which is the graph with known shapes and unrolled loops.

Its array has one more axis than its shape. That first axis counts *lanes*: independent runs of the
model, each at the file's own batch size. No operator of a file mixes lanes, so a micro-batch of any
size is correct whatever batch size the converter baked into shapes and slices. A value that does
not depend on the data has a single lane, which broadcasts.

A *schedule* is the list of a program's forward and backward steps.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..kernels.arrays import Array, Shape


@dataclass(eq=False, slots=True)
class Value:
    """The shape and type of a program's tensor, and its data if it is a constant or parameter."""

    shape: Shape
    dtype: np.dtype[Any]
    varies: bool = True  # True if each lane has its own array, False if all lanes share one.
    data: Array | None = None  # The array of a constant or parameter, with its lane axis.
    tensor: int | None = None  # Its index in the graph, if it has one.
    trained: bool = False  # Whether it is a parameter that needs a gradient.
    is_derived: bool = False  # Whether `data` is recomputed from parameters, as with merged LoRA.
    gradient_offset: int = 0  # The offset of its gradient within the gradient of `tensor`.
    row_scales: Array | None = None  # For an 8-bit constant, the scale of each index on axis 0.
    base: "Value | None" = None  # In a schedule: the value whose memory this one shares.
    # In a schedule: whether it is the part of the flat gradient that belongs to `tensor`.
    is_parameter_gradient: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None and not (self.trained or self.is_derived)

    @property
    def owner(self) -> "Value":
        """The value that owns this one's memory: its `base`, or itself."""
        return self.base or self

    @property
    def array(self) -> Array:
        """The `data` of a value that is known to have some."""
        assert self.data is not None
        return self.data

    def array_shape(self, lanes: int) -> Shape:
        """Return the shape with the lane axis."""
        return (lanes if self.varies else 1, *self.shape)

    def nbytes(self, lanes: int) -> int:
        return math.prod(self.array_shape(lanes)) * self.dtype.itemsize


def constant(array: Array, tensor: int | None = None) -> Value:
    """Return a single-lane value that holds `array`."""
    data = np.require(array[None], requirements=("C", "A"))
    return Value(array.shape, array.dtype, varies=False, data=data, tensor=tensor)
