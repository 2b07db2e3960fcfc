"""Matrix products, and what all layers with weights and a bias share."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ...kernels.arrays import Array, Shape, as_rows
from ..ir import OMITTED, Operation, Tensor, show
from .activations import Bounds
from .base import Call, Fusing, Op, Role, Scale, Spec, Version, Versioning, op, with_rank
from .site import Site


class Layer(Op):
    """`y = clamp(product(x, w) + bias)`. The bounds are open until a pass fuses an activation.

    `backward` sees the gradient of the bare product: the schedule runs `finish_backward` first.
    """

    data_slot, weight_slot, bias_slot = 0, 1, 2
    bounds = Bounds()

    def lay_out(self, site: Site, shape: Shape, flops: int) -> None:
        if site.has(self.bias_slot):
            site.sized(self.bias_slot, "bias", shape[-1])
        self.shared = self.accumulates = (self.weight_slot, self.bias_slot)
        self.outputs = [Spec(shape, site.floats(self.data_slot).dtype)]
        self.flops = flops

    def apply(self, c: Call, bias: Array | None, low: float, high: float) -> None:
        raise NotImplementedError

    def forward(self, c: Call) -> None:
        bias = c.optional(self.bias_slot)
        self.apply(c, None if bias is None else bias.reshape(-1), *self.bounds[:2])
        if self.bounds.step:
            c.backend.clamp(c.y, c.y, *self.bounds)

    def reads(self, slot: int) -> Collection[int]:
        return (self.weight_slot if slot == self.data_slot else self.data_slot,)

    @staticmethod
    def finish_backward(bounds: Bounds, c: Call) -> None:
        """`dxs` holds the product's gradient if there is a clamp, and the bias's if wanted."""
        dproduct, dbias = c.dxs
        dbias = None if dbias is None else dbias.reshape(-1)
        if dproduct is not None:
            c.backend.clamp_gradient(
                as_rows(c.dy), as_rows(c.y), as_rows(dproduct), dbias, *bounds[:2]
            )
        elif dbias is not None:
            c.backend.bias_gradient(as_rows(c.dy), dbias)


_BIAS_TYPES = {2: np.int32, 4: np.int64}  # By the schema's codes of types.


def integer_bias_type(
    operation: Operation, tensors: Sequence[Tensor], slots: Sequence[int]
) -> np.dtype[Any]:
    """With 16-bit data, kernels add in 64 bits unless the layer's option or old bias says 32."""
    data, _, bias = map(operation.input, slots)
    if tensors[data].dtype.itemsize == 1:
        return np.dtype(np.int32)
    usual = np.int64 if bias == OMITTED else tensors[bias].dtype
    return np.dtype(_BIAS_TYPES.get(operation.options.get("quantized_bias_type", 0), usual))


def hybrid_since(number: int) -> Versioning:
    """For a layer that takes int8 weights beside float data from that version on."""

    def version(operation: Operation, tensors: Sequence[Tensor]) -> Version:
        types = [tensors[index].dtype for index in operation.inputs[:2]]
        return Version(number, "1.14.0") if types == [np.float32, np.int8] else Version()

    return version


_DENSE_ROLES = {0: Role.MATRIX, 1: Role.FILTER, 2: Role.BIAS}


@op(
    "FULLY_CONNECTED",
    "FullyConnected",
    roles=_DENSE_ROLES,
    scale=Scale.CLAMPING,
    fusing=Fusing.ALWAYS,
    version=hybrid_since(3),
)
class FullyConnected(Layer):
    def __init__(self, site: Site) -> None:
        x = site.vectors(0)
        units, self.features = site.floats(1, "weights", rank=2).shape
        site.choice("weights_format", "DEFAULT")
        keeps_rank = site.flag("keep_num_dims")
        site.require(
            x.shape[-1] == self.features
            if keeps_rank
            else self.features and x.size % self.features == 0,
            f"the input {show(x.shape)} does not fit weights of {show((units, self.features))}",
        )
        rows = x.shape[:-1] if keeps_rank else (x.size // self.features,)
        self.lay_out(site, (*rows, units), 2 * x.size * units)

    def apply(self, c: Call, bias: Array | None, low: float, high: float) -> None:
        x = c.x.reshape(-1, self.features)
        c.backend.matmul(x, c.inputs[1][0].T, as_rows(c.y), bias, low, high)

    def backward(self, c: Call) -> None:
        if c.slot == 0:
            dx = c.dx.reshape(-1, self.features)
            c.backend.matmul(as_rows(c.dy), c.inputs[1][0], dx, None, -math.inf, math.inf)
        else:
            c.backend.matmul_add(as_rows(c.dy).T, c.x.reshape(-1, self.features), c.dx[0])


@op("BATCH_MATMUL", "BatchMatMul", roles={0: Role.MATRIX, 1: Role.MATRIX}, scale=Scale.FREE)
class BatchMatMul(Op):
    def __init__(self, site: Site) -> None:
        a, b = site.alike((0, 1), "f")
        site.require(len(a.shape) > 1 and len(b.shape) > 1, "its inputs must have rank 2 or more")
        self.adjoint = (site.flag("adjoint_lhs"), site.flag("adjoint_rhs"))
        m, k = a.shape[-2:][:: -1 if self.adjoint[0] else 1]
        depth, n = b.shape[-2:][:: -1 if self.adjoint[1] else 1]
        site.require(k == depth, f"{show(a.shape)} and {show(b.shape)} cannot be multiplied")
        self.batch = site.broadcast(a.shape[:-2], b.shape[:-2])
        self.outputs = [Spec((*self.batch, m, n), a.dtype)]
        self.flops = 2 * math.prod(self.batch) * m * n * k
        # One weight matrix for all rows is a single large product, as in FullyConnected.
        self.is_dense_layer = not b.varies and b.size == k * n and not self.adjoint[0]
        self.accumulates = (1,) if self.is_dense_layer else ()

    def _matrices(self, array: Array, slot: int) -> Array:
        array = as_rows(array) if self.is_dense_layer else with_rank(array, len(self.batch) + 3)
        return array.swapaxes(-1, -2) if self.adjoint[slot] else array

    def _multiply(self, c: Call, a: Array, b: Array, out: Array) -> None:
        if self.is_dense_layer:
            c.backend.matmul(as_rows(a), b, as_rows(out), None, -math.inf, math.inf)
        else:
            np.matmul(a, b, out=out)

    def forward(self, c: Call) -> None:
        self._multiply(c, self._matrices(c.x, 0), self._matrices(c.inputs[1], 1), c.y)

    def reads(self, slot: int) -> Collection[int]:
        return (1 - slot,)

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        return shape if slot in self.accumulates else (*self.batch, *shape[-2:])

    def backward(self, c: Call) -> None:
        other = self._matrices(c.inputs[1 - c.slot], 1 - c.slot).swapaxes(-1, -2)
        dy = as_rows(c.dy) if self.is_dense_layer else c.dy
        left, right = (dy, other) if c.slot == 0 else (other, dy)
        if self.adjoint[c.slot]:
            left, right = right.swapaxes(-1, -2), left.swapaxes(-1, -2)
        if c.slot in self.accumulates:
            c.backend.matmul_add(left, right, as_rows(c.dx))
        else:
            self._multiply(c, left, right, c.dx)
