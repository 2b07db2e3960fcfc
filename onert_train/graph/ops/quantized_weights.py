"""Operators on large constants that stay quantized in memory until their values are needed.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A constant has one lane.
`stored` lists the file's arrays that an operator reads directly, for the memory estimate.
"""

import numpy as np

from ...kernels.arrays import Array, blocks
from ...kernels.epilogue import Epilogue
from ...kernels.quantized_weights import (
    DEQUANTIZE_BLOCK_ELEMENTS,
    NATIVE_SCRATCH_ELEMENTS,
    QuantizedMatrix,
)
from ..ir import Tensor
from ..storage import real_values, slice_rows
from .base import Call, Op, TensorSpec
from .linear import Dense
from .lookup import Lookup

_ELEMENTS_PER_BLOCK = 1 << 17  # Dequantizing in blocks keeps the temporaries small.


class DequantizeConstant(Op):
    """Dequantizes a constant.

    It runs just before its first consumer, and again for the backward pass.
    """

    def __init__(self, tensor: Tensor, dtype: np.dtype[np.generic]) -> None:
        self.tensor = tensor
        self.outputs = [TensorSpec(tensor.shape, dtype)]

    def forward(self, call: Call) -> None:
        num_rows = self.tensor.shape[0]
        for rows in blocks(num_rows, max(1, _ELEMENTS_PER_BLOCK * num_rows // self.tensor.size)):
            call.y[0, rows] = real_values(slice_rows(self.tensor, rows))  # 0 is the only lane.


class QuantizedLookup(Op):
    """An embedding lookup that dequantizes only the selected rows. Its input is the indices."""

    def __init__(self, lookup: Lookup, tensor: Tensor) -> None:
        assert tensor.data is not None
        self.lookup = lookup
        self.tensor = tensor
        self.outputs = lookup.outputs
        self.stored = [tensor.data]

    def forward(self, call: Call) -> None:
        rows: Array = self.lookup.checked(call.x).reshape(-1)
        call.y[...] = real_values(slice_rows(self.tensor, rows)).reshape(call.y.shape)


class PackedDense(Dense):
    """A dense layer whose matmul kernel reads int4 or int8 weights directly.

    The weights are frozen, and are not an input. All else is as in the `layer` that it replaces.
    """

    # Temporary memory, in floats: for each thread of the C kernel, and for the NumPy kernel.
    thread_elements = NATIVE_SCRATCH_ELEMENTS
    numpy_elements = DEQUANTIZE_BLOCK_ELEMENTS

    def __init__(self, layer: Dense, weights: QuantizedMatrix, transposes: bool) -> None:
        self.configure_slots(layer.outputs[0], layer.flops)  # The same output and cost.
        self.depth = layer.depth  # The number of input features.
        self.bounds = layer.bounds  # The fused clamp, such as a ReLU.
        self.weights = weights
        self.transposes = transposes  # True for `x @ w.T`, False for `x @ w`.
        self.stored = weights[:2]  # The quantized values and their scales.

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        """Return 0: the kernel needs no buffer of prepacked weights."""
        return 0

    def apply(self, call: Call, finish: Epilogue) -> None:
        """Compute the product into `call.y`, with the bias, residual and clamp in `finish`."""
        x = call.x.reshape(-1, self.depth)
        call.backend.quantized_matmul(
            x, self.weights, call.y.reshape(len(x), -1), self.transposes, finish
        )

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        """Write `dx` and add to `dbias`. The weights are frozen, so `dw` is ignored."""
        dy = call.dy.reshape(-1, call.dy.shape[-1])
        if dbias is not None:
            call.backend.bias_gradient(dy, dbias)
        if dx is not None:
            rows = dx.reshape(-1, self.depth)
            call.backend.quantized_matmul(
                dy, self.weights, rows, not self.transposes, call.epilogue
            )
