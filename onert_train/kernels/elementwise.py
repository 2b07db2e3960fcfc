"""Element-wise kernels: copies, arithmetic, scatter-add of rows, and fake quantization.

The operands of copies and arithmetic have the output's rank, and broadcast to its shape.
"""

from collections.abc import Callable

import numpy as np

from .arrays import Array


def copy(x: Array, out: Array) -> None:
    out[...] = x


BinaryOp = Callable[[Array, Array, Array], object]  # (a, b, out)
add: BinaryOp = np.add
subtract: BinaryOp = np.subtract
multiply: BinaryOp = np.multiply


def scatter_add_rows(y: Array, indices: Array, table: Array) -> None:
    """Compute `table[indices] += y`, where an index may repeat: an embedding's gradient."""
    width = table.shape[1]
    # `np.add.at` is only fast with flat indices.
    flat_indices = np.add.outer(indices * width, np.arange(width))
    np.add.at(table.reshape(-1), flat_indices.reshape(-1), y.reshape(-1))


def fake_quantize(x: Array, y: Array, step: Array, qmin: Array, qmax: Array) -> None:
    """Compute `y = clip(round(x / step), qmin, qmax) * step`.

    `x` is (outer, channels, inner), and the other inputs have one value per channel.
    """
    np.rint(np.divide(x, step[:, None], out=y), out=y)
    y.clip(qmin[:, None], qmax[:, None], out=y)
    y *= step[:, None]
