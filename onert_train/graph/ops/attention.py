"""Attention as one operator. No file has it: a pass puts it in place of its plain equivalent."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...kernels import attention
from ...kernels.arrays import Array, Shape
from .base import Call, Op, Spec, with_rank


class Layout(NamedTuple):
    """How a tensor holds its matrices: they are its memory as `stored`, transposed by `order`."""

    stored: Shape
    order: Sequence[int]
    shape: Shape  # The result, give or take axes of length 1.
    is_swapped: bool = False  # Whether each matrix is then transposed.

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        return cls(shape, range(len(shape)), shape)

    def view(self, array: Array) -> Array:
        moved = array.reshape(len(array), *self.stored).transpose(0, *(i + 1 for i in self.order))
        matrices = moved.reshape(len(array), *self.shape)
        return matrices.swapaxes(-1, -2) if self.is_swapped else matrices


class Attention(Op):
    """`softmax(factor * q @ k.T + mask) @ v`. The mask, which is optional, gets no gradient."""

    joint = binds = True

    def __init__(
        self, layouts: Sequence[Layout], result: Layout, factor: float, dtype: np.dtype[Any]
    ) -> None:
        self.layouts, self.result, self.factor = layouts, result, factor
        self.outputs = [Spec(result.stored, dtype)]
        *heads, queries, width = result.shape
        keys = math.prod(layouts[2].shape[-2:]) // width
        features = width + math.prod(layouts[0].shape[-2:]) // queries
        self.flops = 2 * math.prod(heads) * queries * keys * features
        self.thread_elements = attention.thread_elements(keys, features)
        self.numpy_per_lane = attention.elements_per_lane(math.prod(heads), queries, keys)

    def _operands(self, c: Call) -> tuple[Array, Array, Array, Array | None]:
        q, k, v = (layout.view(x) for layout, x in zip(self.layouts, c.inputs, strict=False))
        mask = c.optional(3)
        return q, k, v, None if mask is None else with_rank(mask, q.ndim)

    def forward(self, c: Call) -> None:
        c.backend.attend(*self._operands(c), self.result.view(c.y), self.factor)

    def reads(self, slot: int) -> Collection[int]:
        return (0, 1, 2, 3)

    def backward(self, c: Call) -> None:
        pairs = zip(self.layouts, c.dxs, strict=False)
        dq, dk, dv = (None if dx is None else layout.view(dx) for layout, dx in pairs)
        dy = self.result.view(c.dy)
        c.backend.attend_gradients(*self._operands(c), dy, dq, dk, dv, self.factor)
