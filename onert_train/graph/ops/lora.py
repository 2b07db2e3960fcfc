"""Weights that train through a low-rank adapter (LoRA).

Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models". `up` is the paper's B, and
`down` is its A.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, Shape
from ...kernels.epilogue import Epilogue
from .base import Call, Op, TensorSpec


class LoRAFactors(NamedTuple):
    """A low-rank update `up @ down` of a weight matrix."""

    up: Array
    down: Array
    # Statistics of the layer's inputs. With `d` its first row and `U` the other rows, the inputs'
    # second-moment matrix is roughly proportional to `diag(d * d) + U.T @ U`.
    input_statistics: Array | None = None

    def combined_with(self, later: "LoRAFactors") -> "LoRAFactors":
        """Return the sum of both updates, whose rank is the sum of their ranks."""
        up, down = np.hstack([self.up, later.up]), np.vstack([self.down, later.down])
        return LoRAFactors(up, down, later.input_statistics)


class LoRAAdapter(NamedTuple):
    """The arrays of one LoRA layer: `weights = base + up @ down`. Only the two factors train."""

    base: Array | None  # None means the file's weights.
    up: Array
    down: Array
    down_offset: int  # The offset of the gradient of `down` from that of `up`.
    is_merged: bool = False  # Whether `base` already holds the sum, rounded to the file's type.
    mask: Array | None = None  # For sparse weights, the elements that are stored.


class LoRAWeights(Op):
    """Computes the full weights `base + up @ down` from those three inputs.

    Where it can, a compiler pass replaces this by adding `x @ down.T @ up.T` to the layer's output.
    """

    joint_backward = True
    accumulates = (1, 2)  # `backward` adds to the gradients of `up` and `down`.

    def __init__(self, adapter: LoRAAdapter, shape: Shape) -> None:
        self.is_merged = adapter.is_merged
        self.mask = adapter.mask
        self.matrix_shape = len(adapter.up), adapter.down.shape[1]
        self.outputs = [TensorSpec(shape, adapter.up.dtype)]

    def forward(self, call: Call) -> None:
        # Each array has a leading axis of length 1 (the lane axis), which `(up,)` removes.
        base, (up,), (down,) = call.inputs
        if self.is_merged:
            call.backend.copy(base, call.y)
        else:
            call.backend.matmul(up, down, call.y.reshape(self.matrix_shape), Epilogue(addend=base))

    def reads(self, slot: int) -> Collection[int]:
        """Keep `up` and `down` for `backward`."""
        return (1, 2)

    def backward(self, call: Call) -> None:
        (up,), (down,) = call.inputs[1:]
        d_up, d_down = call.dxs[1:]
        assert d_up is not None
        assert d_down is not None
        dy = call.dy.reshape(-1) if self.mask is None else call.dy.reshape(-1) * self.mask
        call.backend.matmul(dy.reshape(self.matrix_shape), down.T, d_up[0], Epilogue(addend=d_up))
        call.backend.matmul(up.T, dy.reshape(self.matrix_shape), d_down[0], Epilogue(addend=d_down))
