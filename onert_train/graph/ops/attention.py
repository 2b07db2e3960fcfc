"""Fused scaled dot-product attention. A compiler pass substitutes it for the separate operators.

Axis 0 of each array in a `Call` is the lane: one inference of the model.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...kernels import attention
from ...kernels.arrays import Array, Shape
from .base import Call, Op, TensorSpec, with_rank


class MatrixLayout(NamedTuple):
    """How to view a tensor's memory as a batch of matrices, without copying it.

    The memory has the shape `stored`. It is transposed by `order` and reshaped to `shape`.
    """

    stored: Shape
    order: Sequence[int]
    shape: Shape  # Differs from the transposed shape only by axes of length 1.
    is_swapped: bool = False  # Whether each matrix is then transposed.

    @classmethod
    def plain(cls, shape: Shape) -> "MatrixLayout":
        """Return the layout of a tensor that already is a batch of matrices."""
        return cls(shape, range(len(shape)), shape)

    def view(self, array: Array) -> Array:
        """Return the matrices of an array that has a lane axis."""
        moved = array.reshape(len(array), *self.stored).transpose(0, *(i + 1 for i in self.order))
        matrices = moved.reshape(len(array), *self.shape)
        return matrices.swapaxes(-1, -2) if self.is_swapped else matrices


class Attention(Op):
    """`softmax(scale * q @ k.T + mask) @ v`. The mask is optional and gets no gradient.

    `layouts` describes the inputs q, k and v, and `result` describes the output.
    """

    joint_backward = recordable = True

    def __init__(
        self,
        layouts: Sequence[MatrixLayout],
        result: MatrixLayout,
        scale: float,
        dtype: np.dtype[Any],
    ) -> None:
        self.layouts = layouts
        self.result = result
        self.scale = scale
        self.outputs = [TensorSpec(result.stored, dtype)]
        *heads, num_queries, value_dim = result.shape
        num_keys = math.prod(layouts[2].shape[-2:]) // value_dim
        features = value_dim + math.prod(layouts[0].shape[-2:]) // num_queries
        self.flops = 2 * math.prod(heads) * num_queries * num_keys * features
        # Temporary memory of the C kernel and of the NumPy kernel, for the memory planner.
        self.thread_elements = attention.native_scratch_elements(num_keys, features)
        self.numpy_per_lane = attention.numpy_scratch_per_lane(
            math.prod(heads), num_queries, num_keys
        )

    def _operands(self, call: Call) -> tuple[Array, Array, Array, Array | None]:
        """Return the queries, keys, values and mask as the kernel takes them."""
        q, k, v = (layout.view(x) for layout, x in zip(self.layouts, call.inputs, strict=False))
        mask = call.optional(3)
        return q, k, v, None if mask is None else with_rank(mask, q.ndim)

    def forward(self, call: Call) -> None:
        call.backend.attend(*self._operands(call), self.result.view(call.y), self.scale)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the queries, keys, values and mask for `backward`."""
        return (0, 1, 2, 3)

    def backward(self, call: Call) -> None:
        pairs = zip(self.layouts, call.dxs, strict=False)
        dq, dk, dv = (None if dx is None else layout.view(dx) for layout, dx in pairs)
        dy = self.result.view(call.dy)
        call.backend.attend_gradients(*self._operands(call), dy, dq, dk, dv, self.scale)
