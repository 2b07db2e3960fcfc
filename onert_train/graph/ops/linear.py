"""Matrix products, and what all layers with weights and a bias share."""

import math
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from ...kernels import winograd
from ...kernels.arrays import Array, Shape, as_rows
from ...kernels.convolution import panel_elements
from ...kernels.finish import PLAIN, Finish
from ...kernels.window import POINTWISE
from ..ir import OMITTED, Operation, Tensor, show
from .activations import Bounds
from .base import (
    Call,
    Fusing,
    Op,
    Role,
    Scale,
    Spec,
    Version,
    Versioning,
    define,
    flat,
    op,
    with_rank,
)
from .site import Site

_MANY_ROWS = 512  # With these, packing the filters for each micro-batch hardly shows.


class Layer(Op):
    """`y = clamp(product(x, w) + bias + addend)`. Only passes give it bounds and an addend.

    `backward` sees the gradient from before the clamp.
    """

    data_slot, weight_slot, bias_slot, addend_slot = 0, 1, 2, 3
    bounds = Bounds()
    joint = binds = takes_addend = True

    def lay_out(self, site: Site, shape: Shape, flops: int) -> None:
        if site.has(self.bias_slot):
            site.sized(self.bias_slot, "bias", shape[-1])
        self.shared = self.accumulates = (self.weight_slot, self.bias_slot)
        self.passes_gradient = (self.addend_slot,)
        self.finishes = self.data_slot if self.binds else None
        self.outputs = [Spec(shape, site.floats(self.data_slot).dtype)]
        self.flops = flops

    def apply(self, c: Call, finish: Finish) -> None:
        raise NotImplementedError

    def differentiate(
        self, c: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        """At least one of the first two is wanted."""
        raise NotImplementedError

    def forward(self, c: Call) -> None:
        bias, addend = flat(c.optional(self.bias_slot)), c.optional(self.addend_slot)
        self.apply(c, Finish(bias, addend, None, *self.bounds))

    def reads(self, slot: int) -> Collection[int]:
        others = {self.data_slot: self.weight_slot, self.weight_slot: self.data_slot}
        return (others[slot],) if slot in others else ()

    def backward_flops(self, slots: Collection[int]) -> int:
        return self.flops * sum(slot in slots for slot in (self.data_slot, self.weight_slot))

    def backward(self, c: Call) -> None:
        dx, dw = c.gradient(self.data_slot), c.gradient(self.weight_slot)
        dbias = flat(c.gradient(self.bias_slot))
        if dx is not None or dw is not None:
            self.differentiate(c, dx, dw, dbias)
        elif dbias is not None:
            c.backend.bias_gradient(c.dy, dbias)


class CodeSteps(NamedTuple):
    """A layer's data and its frozen filters are whole multiples of these, up to 255 of them."""

    data: float
    filters: Array


class Dense(Layer):
    """Each output channel has a filter of `depth` weights, over all input channels."""

    window, depth = POINTWISE, 0
    may_tile = False  # By Winograd, where that pays.
    steps: CodeSteps | None = None

    def as_images(self, array: Array, is_input: bool) -> Array:
        raise NotImplementedError

    def narrowed(self, channels: int) -> Self:
        """The bare product with that many filters."""
        other, ((*rows, own), dtype) = copy(self), self.outputs[0]
        other.outputs, other.bounds = [Spec((*rows, channels), dtype)], Bounds()
        other.flops = self.flops // own * channels
        return other

    def _tiles(self, results: Shape) -> bool:
        return self.may_tile and winograd.pays(results, self.depth // 9)

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        *rows, filters = shape = self.outputs[0].shape
        count = lanes * math.prod(rows)
        if count == 1 or self._tiles((lanes * shape[0], *shape[1:])):
            return 0
        if self.steps:
            return panel_elements(filters, math.ceil(self.depth / 2))
        return panel_elements(filters, self.depth) if is_reused and count < _MANY_ROWS else 0

    def prepare(self, c: Call) -> None:
        assert c.prepared is not None
        filters = c.inputs[1].reshape(-1, self.depth)
        if self.steps:
            codes = np.zeros((len(filters), self.depth + self.depth % 2), np.int16)
            codes[:, : self.depth] = np.rint(filters / self.steps.filters[:, None])
            filters = codes.view(np.float32)
        c.backend.pack_filters(filters, c.prepared)

    def apply(self, c: Call, finish: Finish) -> None:
        x, w, y = self.as_images(c.x, True), c.inputs[1], self.as_images(c.y, False)
        if self.steps and c.prepared is not None:
            step, scales = self.steps.data, self.steps.filters * np.float32(self.steps.data)
            c.backend.convolve_codes(x, step, w, scales, y, self.window, finish, c.prepared)
        elif self._tiles(y.shape):
            c.backend.winograd(x, w, y, self.window, finish)
        else:
            c.backend.convolve(x, w, y, self.window, finish, c.prepared)

    def differentiate(
        self, c: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        x, dx = (None if a is None else self.as_images(a, True) for a in (c.optional(0), dx))
        dy = self.as_images(c.dy, False)
        loop = (
            c.backend.winograd_gradients if self._tiles(dy.shape) else c.backend.convolve_gradients
        )
        loop(x, c.inputs[1], dy, dx, dw, dbias, self.window, c.finish)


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
class FullyConnected(Dense):
    def __init__(self, site: Site) -> None:
        x = site.vectors(0)
        units, self.depth = site.floats(1, "weights", rank=2).shape
        site.choice("weights_format", "DEFAULT")
        keeps_rank = site.flag("keep_num_dims")
        site.require(
            x.shape[-1] == self.depth if keeps_rank else self.depth and x.size % self.depth == 0,
            f"the input {show(x.shape)} does not fit weights of {show((units, self.depth))}",
        )
        rows = x.shape[:-1] if keeps_rank else (x.size // self.depth,)
        self.lay_out(site, (*rows, units), 2 * x.size * units)

    def as_images(self, array: Array, is_input: bool) -> Array:
        return array.reshape(1, 1, -1, self.depth if is_input else array.shape[-1])


class TimesFilters(FullyConnected):
    """`x @ w.T` for one matrix of weights."""

    def __init__(self, site: Site, shape: Shape) -> None:
        self.depth = site.floats(0).shape[-1]
        self.lay_out(site, shape, 2 * math.prod(shape) * self.depth)


class TimesMatrix(TimesFilters):
    """`x @ w` for one matrix of weights."""

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        return 0

    def apply(self, c: Call, finish: Finish) -> None:
        c.backend.matmul(as_rows(c.x), as_rows(c.inputs[1]), as_rows(c.y), finish)

    def differentiate(
        self, c: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        dy = as_rows(c.dy)
        if dbias is not None:
            c.backend.bias_gradient(dy, dbias)
        if dw is not None:
            c.backend.matmul(as_rows(c.x).T, dy, as_rows(dw), Finish(addend=dw))
        if dx is not None:
            c.backend.matmul(dy, as_rows(c.inputs[1]).T, as_rows(dx), c.finish)


class BatchMatMul(Op):
    binds = True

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

    def _matrices(self, array: Array, slot: int) -> Array:
        array = with_rank(array, len(self.batch) + 3)
        return array.swapaxes(-1, -2) if self.adjoint[slot] else array

    def forward(self, c: Call) -> None:
        c.backend.matmul(self._matrices(c.x, 0), self._matrices(c.inputs[1], 1), c.y, PLAIN)

    def reads(self, slot: int) -> Collection[int]:
        return (1 - slot,)

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        return (*self.batch, *shape[-2:])

    def backward(self, c: Call) -> None:
        other = self._matrices(c.inputs[1 - c.slot], 1 - c.slot).swapaxes(-1, -2)
        left, right = (c.dy, other) if c.slot == 0 else (other, c.dy)
        if self.adjoint[c.slot]:
            left, right = right.swapaxes(-1, -2), left.swapaxes(-1, -2)
        c.backend.matmul(left, right, c.dx, PLAIN)


def _batch_matmul(site: Site) -> Op:
    """One matrix of weights for all rows is a single large product, as in FullyConnected."""
    general, right = BatchMatMul(site), site.floats(1)
    if right.varies or math.prod(right.shape[:-2]) != 1 or general.adjoint[0] or site.inputs[2:]:
        return general
    return (TimesFilters if general.adjoint[1] else TimesMatrix)(site, general.outputs[0].shape)


_MATRICES = {0: Role.MATRIX, 1: Role.MATRIX}
define("BATCH_MATMUL", "BatchMatMul", _batch_matmul, roles=_MATRICES, scale=Scale.FREE)
