"""Matrix products, and the base classes of all layers with weights and a bias.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *slot* is a position in
an operator's inputs. `finish` is the `Epilogue`: the bias, residual (addend) and clamp that a
kernel applies to its sums.
"""

import math
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from ...kernels import winograd
from ...kernels.arrays import Array, Shape, as_rows
from ...kernels.convolution import panel_elements
from ...kernels.epilogue import NO_EPILOGUE, Epilogue
from ...kernels.window import POINTWISE
from ..ir import OMITTED, Operation, Tensor, format_shape
from .activations import Bounds
from .base import (
    ActivationFusion,
    Call,
    Op,
    ParameterRole,
    ScaleConstraint,
    TensorSpec,
    define,
    flatten,
    op,
    with_rank,
)
from .channels import trace_layer
from .resizing_rules import ResizedGraph, require_same_axes
from .site import Site

# From this many rows, packing the filters for each micro-batch costs next to nothing.
_MAX_PREPACK_ROWS = 512


class WeightedLayer(Op):
    """The base class of layers that compute `y = clamp(product(x, w) + bias + addend)`.

    Compiler passes supply the clamp (`bounds`) and the addend, when they fuse a ReLU or a residual
    sum. `backward` receives the gradient of the value before the clamp.

    A subclass calls `configure` in its constructor, and implements `apply` and `compute_gradients`.
    """

    data_slot, weight_slot, bias_slot, addend_slot = 0, 1, 2, 3
    bounds = Bounds()
    joint_backward = recordable = takes_addend = True

    def configure(self, site: Site, shape: Shape, flops: int) -> None:
        """Validate the bias, and set an output of this shape."""
        if site.has(self.bias_slot):
            site.sized_input(self.bias_slot, "bias", shape[-1])
        self.configure_slots(TensorSpec(shape, site.float_input(self.data_slot).dtype), flops)

    def configure_slots(self, output: TensorSpec, flops: int) -> None:
        """Set the output, and declare how the gradient of each input is written."""
        self.shared = self.accumulates = (self.weight_slot, self.bias_slot)
        self.passes_gradient = (self.addend_slot,)
        self.epilogue_slot = self.data_slot if self.recordable else None
        self.outputs = [output]
        self.flops = flops

    def apply(self, call: Call, finish: Epilogue) -> None:
        """Compute the product into `call.y`, with the bias, addend and clamp of the epilogue."""
        raise NotImplementedError

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        """Write `dx`, and add to `dw` and `dbias`, skipping those that are None.

        At least one of `dx` and `dw` is an array.
        """
        raise NotImplementedError

    def forward(self, call: Call) -> None:
        bias = flatten(call.optional(self.bias_slot))
        addend = call.optional(self.addend_slot)
        self.apply(call, Epilogue(bias, addend, None, *self.bounds))

    def reads(self, slot: int) -> Collection[int]:
        """Return the inputs that a gradient needs: the weights for `dx`, the data for `dw`."""
        others = {self.data_slot: self.weight_slot, self.weight_slot: self.data_slot}
        return (others[slot],) if slot in others else ()

    def backward_flops(self, slots: Collection[int]) -> int:
        return self.flops * sum(slot in slots for slot in (self.data_slot, self.weight_slot))

    def backward(self, call: Call) -> None:
        dx, dw = call.gradient(self.data_slot), call.gradient(self.weight_slot)
        dbias = flatten(call.gradient(self.bias_slot))
        if dx is not None or dw is not None:
            self.compute_gradients(call, dx, dw, dbias)
        elif dbias is not None:
            call.backend.bias_gradient(call.dy, dbias)


class IntegerScales(NamedTuple):
    """The scales of a layer's 8-bit data and frozen filters, which allow an integer product.

    Each value is an integer of at most 255 in magnitude times its scale.
    """

    data: float
    filters: Array


class Dense(WeightedLayer):
    """A layer in which each output channel has a filter of `depth` weights over all input channels.

    It runs as a convolution. A subclass sets `depth` and `window`, and implements `as_images`.
    """

    window = POINTWISE
    depth = 0
    allows_winograd = False  # Whether Winograd's algorithm may be used where it is faster.
    integer_scales: IntegerScales | None = None  # Set by a compiler pass to compute in integers.

    def as_images(self, array: Array, is_input: bool) -> Array:
        """Return an NHWC view of the input or output, or of its gradient."""
        raise NotImplementedError

    def with_output_channels(self, channels: int) -> Self:
        """Return a copy with this many output channels and no clamp, for LoRA's down projection."""
        (*rows, old_channels), dtype = self.outputs[0]
        layer = copy(self)
        layer.outputs = [TensorSpec((*rows, channels), dtype)]
        layer.bounds = Bounds()
        layer.flops = self.flops // old_channels * channels
        return layer

    def _uses_winograd(self, output_shape: Shape) -> bool:
        # Only 3x3 filters allow it, so `depth // 9` is the number of input channels.
        return self.allows_winograd and winograd.is_faster(output_shape, self.depth // 9)

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        """Return the buffer size for the prepacked filters, or 0 if they are not prepacked."""
        *rows, filters = shape = self.outputs[0].shape
        num_rows = lanes * math.prod(rows)
        if num_rows == 1 or self._uses_winograd((lanes * shape[0], *shape[1:])):
            return 0
        if self.integer_scales:
            return panel_elements(filters, math.ceil(self.depth / 2))
        return (
            panel_elements(filters, self.depth) if is_reused and num_rows < _MAX_PREPACK_ROWS else 0
        )

    def prepare(self, call: Call) -> None:
        """Pack the filters into `call.prepared`, in the layout that the C kernel reads."""
        assert call.prepared is not None
        filters = call.inputs[1].reshape(-1, self.depth)
        if self.integer_scales:
            quantized = np.zeros((len(filters), self.depth + self.depth % 2), np.int16)
            quantized[:, : self.depth] = np.rint(filters / self.integer_scales.filters[:, None])
            filters = quantized.view(np.float32)  # Packing moves two int16 values as one float.
        call.backend.pack_filters(filters, call.prepared)

    def apply(self, call: Call, finish: Epilogue) -> None:
        x, w, y = self.as_images(call.x, True), call.inputs[1], self.as_images(call.y, False)
        if self.integer_scales and call.prepared is not None:
            step = self.integer_scales.data
            scales = self.integer_scales.filters * np.float32(self.integer_scales.data)
            call.backend.convolve_quantized(
                x, step, w, scales, y, self.window, finish, call.prepared
            )
        elif self._uses_winograd(y.shape):
            call.backend.winograd(x, w, y, self.window, finish)
        else:
            call.backend.convolve(x, w, y, self.window, finish, call.prepared)

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        x, dx = (None if a is None else self.as_images(a, True) for a in (call.optional(0), dx))
        dy = self.as_images(call.dy, False)
        kernel = (
            call.backend.winograd_gradients
            if self._uses_winograd(dy.shape)
            else call.backend.convolve_gradients
        )
        kernel(x, call.inputs[1], dy, dx, dw, dbias, self.window, call.epilogue)


_BIAS_TYPES = {2: np.int32, 4: np.int64}  # By the schema's TensorType number.


def integer_bias_type(
    operation: Operation, tensors: Sequence[Tensor], slots: Sequence[int]
) -> np.dtype[Any]:
    """Return the dtype of a quantized layer's bias. `slots` are those of data, weights and bias.

    With 16-bit data, kernels accumulate in 64 bits, unless the layer's option or its existing bias
    says 32.
    """
    data, _, bias = map(operation.input, slots)
    if tensors[data].dtype.itemsize == 1:
        return np.dtype(np.int32)
    default = np.int64 if bias == OMITTED else tensors[bias].dtype
    return np.dtype(_BIAS_TYPES.get(operation.options.get("quantized_bias_type", 0), default))


_DENSE_ROLES = {0: ParameterRole.MATRIX, 1: ParameterRole.FILTER, 2: ParameterRole.BIAS}


def _resize_dense(resized: ResizedGraph, operation: Operation) -> None:
    """Refuse a change to the features, including any axes that the layer flattens into them."""
    data, weights = (resized.old_shapes[index] for index in operation.inputs[:2])
    axes = [axis for axis in range(len(data)) if math.prod(data[axis:]) <= weights[-1]]
    require_same_axes(resized, operation, axes)


def make_dense_operation(index: int, data: int, weights: int, output: int) -> Operation:
    """Return a new FULLY_CONNECTED without a bias, for a graph edit."""
    return Operation(index, "FULLY_CONNECTED", (data, weights), (output,), {})


@op(
    "FULLY_CONNECTED",
    "FullyConnected",
    roles=_DENSE_ROLES,
    channels=trace_layer,
    resize=_resize_dense,
    scale=ScaleConstraint.CLAMPING,
    fusing=ActivationFusion.ALWAYS,
)
class FullyConnected(Dense):
    """`x @ w.T + bias`. The input is flattened to rows, unless `keep_num_dims` is set."""

    def __init__(self, site: Site) -> None:
        x = site.nonscalar_input(0)
        units, self.depth = site.float_input(1, "weights", rank=2).shape
        site.enum_option("weights_format", "DEFAULT")
        keeps_rank = site.bool_option("keep_num_dims")
        if keeps_rank:
            fits = x.shape[-1] == self.depth
        else:
            fits = self.depth > 0 and x.size % self.depth == 0
        site.require(
            fits,
            f"the input {format_shape(x.shape)} does not fit weights of "
            f"{format_shape((units, self.depth))}",
        )
        rows = x.shape[:-1] if keeps_rank else (x.size // self.depth,)
        self.configure(site, (*rows, units), 2 * x.size * units)

    def as_images(self, array: Array, is_input: bool) -> Array:
        """Return the rows as the pixels of one image, so that a 1x1 convolution applies."""
        return array.reshape(1, 1, -1, self.depth if is_input else array.shape[-1])


class MatMulTransposedWeights(FullyConnected):
    """`x @ w.T`, with one weight matrix for the whole batch."""

    def __init__(self, site: Site, shape: Shape) -> None:
        self.depth = site.float_input(0).shape[-1]
        self.configure(site, shape, 2 * math.prod(shape) * self.depth)


class MatMulWeights(MatMulTransposedWeights):
    """`x @ w`, with one weight matrix for the whole batch."""

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        return 0  # `matmul` takes no prepacked weights.

    def apply(self, call: Call, finish: Epilogue) -> None:
        call.backend.matmul(as_rows(call.x), as_rows(call.inputs[1]), as_rows(call.y), finish)

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        dy = as_rows(call.dy)
        if dbias is not None:
            call.backend.bias_gradient(dy, dbias)
        if dw is not None:
            call.backend.matmul(as_rows(call.x).T, dy, as_rows(dw), Epilogue(addend=dw))
        if dx is not None:
            call.backend.matmul(dy, as_rows(call.inputs[1]).T, as_rows(dx), call.epilogue)


class BatchMatMul(Op):
    """A batched matrix product that broadcasts batch axes and can transpose either operand."""

    recordable = True

    def __init__(self, site: Site) -> None:
        a, b = site.same_type_inputs((0, 1), "f")
        site.require(len(a.shape) > 1 and len(b.shape) > 1, "its inputs must have rank 2 or more")
        self.adjoint = (site.bool_option("adjoint_lhs"), site.bool_option("adjoint_rhs"))
        m, k = reversed(a.shape[-2:]) if self.adjoint[0] else a.shape[-2:]
        depth, n = reversed(b.shape[-2:]) if self.adjoint[1] else b.shape[-2:]
        site.require(
            k == depth, f"{format_shape(a.shape)} and {format_shape(b.shape)} cannot be multiplied"
        )
        self.batch = site.broadcast(a.shape[:-2], b.shape[:-2])
        self.outputs = [TensorSpec((*self.batch, m, n), a.dtype)]
        self.flops = 2 * math.prod(self.batch) * m * n * k

    def _matrices(self, array: Array, slot: int) -> Array:
        """Return operand `slot` at the output's rank, transposed if its option says so."""
        array = with_rank(array, len(self.batch) + 3)
        return array.swapaxes(-1, -2) if self.adjoint[slot] else array

    def forward(self, call: Call) -> None:
        call.backend.matmul(
            self._matrices(call.x, 0), self._matrices(call.inputs[1], 1), call.y, NO_EPILOGUE
        )

    def reads(self, slot: int) -> Collection[int]:
        """Keep the other operand for `backward`."""
        return (1 - slot,)

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        return (*self.batch, *shape[-2:])

    def backward(self, call: Call) -> None:
        other = self._matrices(call.inputs[1 - call.slot], 1 - call.slot).swapaxes(-1, -2)
        left, right = (call.dy, other) if call.slot == 0 else (other, call.dy)
        if self.adjoint[call.slot]:
            left, right = right.swapaxes(-1, -2), left.swapaxes(-1, -2)
        call.backend.matmul(left, right, call.dx, NO_EPILOGUE)


def _build_batch_matmul(site: Site) -> Op:
    """Build a BATCH_MATMUL. If all rows share one weight matrix, it is one large product."""
    general = BatchMatMul(site)
    right = site.float_input(1)
    # `varies` is true for a tensor that depends on the samples.
    is_one_matrix = not right.varies and math.prod(right.shape[:-2]) == 1
    if not is_one_matrix or general.adjoint[0] or len(site.inputs) > 2:
        return general
    op_class = MatMulTransposedWeights if general.adjoint[1] else MatMulWeights
    return op_class(site, general.outputs[0].shape)


_MATMUL_ROLES = {0: ParameterRole.MATRIX, 1: ParameterRole.MATRIX}
define(
    "BATCH_MATMUL",
    "BatchMatMul",
    _build_batch_matmul,
    roles=_MATMUL_ROLES,
    scale=ScaleConstraint.FREE,
)
