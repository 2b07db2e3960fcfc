"""Large constants that stay as the file has them until a step needs their real values."""

import numpy as np

from ...kernels.arrays import Array, blocks
from ...kernels.finish import Finish
from ...kernels.packed import DECODED_AT_ONCE, THREAD_ELEMENTS, Packed
from ..ir import Tensor
from ..storage import real_values, rows_of
from .base import Call, Op, Spec
from .linear import Dense
from .lookup import Lookup

_AT_ONCE = 1 << 17


class Decode(Op):
    """The schedule runs it just ahead of its first reader, and again for the backward pass."""

    def __init__(self, tensor: Tensor, dtype: np.dtype[np.generic]) -> None:
        self.tensor, self.outputs = tensor, [Spec(tensor.shape, dtype)]

    def forward(self, c: Call) -> None:
        count = self.tensor.shape[0]
        for rows in blocks(count, max(1, _AT_ONCE * count // self.tensor.size)):
            c.y[0, rows] = real_values(rows_of(self.tensor, rows))


class DecodingLookup(Op):
    """Decodes only the rows that its one input picks."""

    def __init__(self, lookup: Lookup, tensor: Tensor) -> None:
        assert tensor.data is not None
        self.lookup, self.tensor, self.outputs = lookup, tensor, lookup.outputs
        self.stored = [tensor.data]

    def forward(self, c: Call) -> None:
        rows: Array = self.lookup.checked(c.x).reshape(-1)
        c.y[...] = real_values(rows_of(self.tensor, rows)).reshape(c.y.shape)


class PackedDense(Dense):
    """A layer that unpacks its weights inside the product, and so has no input for them."""

    thread_elements, numpy_elements = THREAD_ELEMENTS, DECODED_AT_ONCE

    def __init__(self, layer: Dense, weights: Packed, transposes: bool) -> None:
        vars(self).update(vars(layer))
        self.weights, self.transposes, self.stored = weights, transposes, weights[:2]

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        return 0

    def apply(self, c: Call, finish: Finish) -> None:
        x = c.x.reshape(-1, self.depth)
        c.backend.multiply_packed(x, self.weights, c.y.reshape(len(x), -1), self.transposes, finish)

    def differentiate(
        self, c: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        dy = c.dy.reshape(-1, c.dy.shape[-1])
        if dbias is not None:
            c.backend.bias_gradient(dy, dbias)
        if dx is not None:
            rows = dx.reshape(-1, self.depth)
            c.backend.multiply_packed(dy, self.weights, rows, not self.transposes, c.finish)
