"""2D convolutions: regular, grouped, depthwise and transposed. Images are NHWC.

Axis 0 of each array in a `Call` is the lane: one run of the model file. `finish` is the `Epilogue`:
the bias, residual and clamp that a kernel applies to its sums. `WeightedLayer` describes `apply`
and `compute_gradients`. `scratch(name, ...)` returns a reused temporary array.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...kernels import convolution
from ...kernels.arrays import Array, Shape, blocks, scratch
from ...kernels.epilogue import NO_EPILOGUE, Epilogue
from ...kernels.window import POINTWISE, Window
from ..ir import OMITTED, Operation, Tensor, format_shape
from .base import Call, OpVersion, ParameterRole, ScaleConstraint, custom, define, get_op_def, op
from .channels import ChannelTracer, trace_layer
from .joining import Pad
from .linear import Dense, WeightedLayer
from .resizing_rules import IMAGE_AXES, ResizedGraph, require_same_axes
from .site import Site
from .windows import as_nhwc, sliding_window


def _im2col_elements(window: Window, patch_size: int) -> int:
    """Return the size of the NumPy backend's im2col buffer. A pointwise convolution needs none."""
    return 0 if window == POINTWISE else patch_size * convolution.im2col_block_pixels(patch_size)


def _configure_conv(layer: WeightedLayer, site: Site) -> Window:
    """Set a regular or grouped convolution's output and costs, and return its window."""
    x, w = site.float_input(0), site.float_input(1)
    window, size = sliding_window(site, x.shape[1:3], w.shape[1:3])
    layer.numpy_elements = _im2col_elements(window, math.prod(w.shape[1:]))
    layer.configure(
        site, (x.shape[0], *size, w.shape[0]), 2 * x.shape[0] * math.prod(size) * w.size
    )
    return window


class Conv2D(Dense):
    """A convolution with one group. The filter is (output channels, KH, KW, input channels)."""

    def __init__(self, site: Site) -> None:
        self.window = _configure_conv(self, site)
        self.depth = math.prod(site.float_input(1).shape[1:])  # The weights of one filter.

    def as_images(self, array: Array, is_input: bool) -> Array:
        return as_nhwc(array)


class GroupedConv2D(WeightedLayer):
    """A grouped convolution. Each group's channels are copied to a contiguous array and back."""

    recordable = False

    def __init__(self, site: Site, groups: int) -> None:
        self.groups = groups
        self.window = _configure_conv(self, site)

    def _split_groups(self, array: Array) -> list[Array]:
        """Return an NHWC view of each group's channels."""
        channels = array.shape[-1]
        return [as_nhwc(array)[..., group] for group in blocks(channels, channels // self.groups)]

    def _group_filters(self, w: Array) -> Array:
        """Reshape filters of (1, O, KH, KW, I) to (groups, O / groups, KH, KW, I)."""
        return w.reshape(self.groups, -1, *w.shape[2:])

    def apply(self, call: Call, finish: Epilogue) -> None:
        product = call.y if finish.addend is None else scratch("whole", call.y.shape, call.y.dtype)
        groups = (
            self._split_groups(call.x),
            self._group_filters(call.inputs[1]),
            self._split_groups(product),
        )
        for x, w, y in zip(*groups, strict=True):
            group_output = scratch("outputs", y.shape, y.dtype)
            call.backend.convolve(
                _contiguous_copy(call, "inputs", x), w, group_output, self.window, NO_EPILOGUE, None
            )
            call.backend.copy(group_output, y)
        call.backend.apply_epilogue(product, call.y, finish)

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        gradients = call.backend.convolve_gradients
        if dbias is not None:
            call.backend.bias_gradient(call.dy, dbias)
        x_groups = [] if dw is None else self._split_groups(call.x)
        dx_groups = [] if dx is None else self._split_groups(dx)
        for group, strided_dy in enumerate(self._split_groups(call.dy)):
            dy = _contiguous_copy(call, "outputs", strided_dy)
            if dw is not None:
                x = _contiguous_copy(call, "inputs", x_groups[group])
                group_dw = self._group_filters(dw)[group]
                gradients(x, None, dy, None, group_dw, None, self.window, NO_EPILOGUE)
            if dx is not None:
                w = self._group_filters(call.inputs[1])[group]
                group_dx = scratch("inputs", dx_groups[group].shape, dx.dtype)
                gradients(None, w, dy, group_dx, None, None, self.window, NO_EPILOGUE)
                call.backend.copy(group_dx, dx_groups[group])


def _resize_convolution(resized: ResizedGraph, operation: Operation) -> None:
    """Refuse a filter that covers its whole input, and so acts as a dense layer."""
    image, weights = (resized.old_shapes[index] for index in operation.inputs[:2])
    is_valid = operation.options.get("padding") == "VALID"
    producer = resized.graph.producers.get(operation.inputs[0])
    is_padded = producer is not None and get_op_def(producer).is_a(Pad)
    if is_valid and not is_padded and image[1:3] == weights[1:3] != (1, 1):
        require_same_axes(resized, operation, IMAGE_AXES)


def _contiguous_copy(call: Call, name: str, array: Array) -> Array:
    """Copy `array` into the scratch buffer called `name`, and return the copy."""
    copy = scratch(name, array.shape, array.dtype)
    call.backend.copy(array, copy)
    return copy


_DEPTHWISE_ROLES = {1: ParameterRole.DEPTHWISE_FILTER, 2: ParameterRole.BIAS}


@op(
    "DEPTHWISE_CONV_2D",
    "DepthwiseConv2D",
    roles=_DEPTHWISE_ROLES,
    scale=ScaleConstraint.CLAMPING,
    channels=trace_layer,
    resize=_resize_convolution,
)
class DepthwiseConv2D(WeightedLayer):
    """A depthwise convolution. With a depth multiplier, the input's channels are repeated first."""

    channel_axis = 3  # The filter is (1, KH, KW, C). With 0, it is (C, KH, KW, 1).

    def __init__(self, site: Site) -> None:
        x, w = site.float_input(0, rank=4), site.float_input(1, "filter", rank=4)
        channels = w.shape[self.channel_axis]
        self.multiplier, remainder = divmod(channels, max(1, x.shape[3]))
        site.require(
            w.shape[3 - self.channel_axis] == 1 and self.multiplier and not remainder,
            f"the input {format_shape(x.shape)} does not fit a filter of {format_shape(w.shape)}",
        )
        self.window, size = sliding_window(site, x.shape[1:3], w.shape[1:3])
        self.recordable = self.multiplier == 1 and self.channel_axis == 3
        self.numpy_per_lane = 4 * x.size * self.multiplier // 3  # About one padded copy.
        self.scratch_elements = 2 * x.size * self.multiplier if self.multiplier > 1 else 0
        pixels = x.shape[0] * math.prod(size)
        self.configure(site, (x.shape[0], *size, channels), 2 * pixels * w.size)

    def _channels_last(self, w: Array) -> Array:
        """Return a view of the filter as (KH, KW, C)."""
        return w.swapaxes(self.channel_axis + 1, 4)[0, 0, ...]

    def _repeat_channels(self, x: Array) -> Array:
        """Return the images with each channel repeated `multiplier` times."""
        x = as_nhwc(x)
        if self.multiplier == 1:
            return x
        repeated = scratch("inputs", (*x.shape, self.multiplier), x.dtype)
        repeated[...] = x[..., None]
        return repeated.reshape(*x.shape[:3], -1)

    def apply(self, call: Call, finish: Epilogue) -> None:
        x = self._repeat_channels(call.x)
        w = np.ascontiguousarray(self._channels_last(call.inputs[1]))
        call.backend.depthwise(x, w, as_nhwc(call.y), self.window, finish)

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        x = w = repeated_dx = contiguous_dw = None
        if dw is not None:
            dw = self._channels_last(dw)
            x = self._repeat_channels(call.x)
            contiguous_dw = np.ascontiguousarray(dw)
        if dx is not None:
            w = np.ascontiguousarray(self._channels_last(call.inputs[1]))
            repeated_dx = as_nhwc(dx)
            if self.multiplier > 1:
                repeated_dx = scratch(
                    "outputs", (*repeated_dx.shape[:3], call.dy.shape[-1]), dx.dtype
                )
        call.backend.depthwise_gradients(
            x, w, as_nhwc(call.dy), repeated_dx, contiguous_dw, dbias, self.window, call.epilogue
        )
        if dw is not None and contiguous_dw is not dw:
            dw[...] = contiguous_dw
        if dx is not None and repeated_dx is not None and self.multiplier > 1:
            repeated_dx.reshape(*dx.shape, self.multiplier).sum(axis=-1, out=dx)


class _GroupPerChannelConv2D(DepthwiseConv2D):
    """A CONV_2D with one group per channel, as Keras writes ConvNeXt's depthwise layers."""

    channel_axis = 0


def _build_conv_2d(site: Site) -> WeightedLayer:
    """Build a regular, grouped or depthwise convolution, depending on the filter's shape."""
    x, w = site.float_input(0, rank=4), site.float_input(1, "filter", rank=4)
    if w.shape[3] == 1 < x.shape[3]:
        return _GroupPerChannelConv2D(site)
    groups = x.shape[3] // max(1, w.shape[3])
    site.require(
        groups and groups * w.shape[3] == x.shape[3] and w.shape[0] % groups == 0,
        f"the input {format_shape(x.shape)} does not fit a filter of {format_shape(w.shape)}",
    )
    return Conv2D(site) if groups == 1 else GroupedConv2D(site, groups)


_CONV_ROLES = {1: ParameterRole.FILTER, 2: ParameterRole.BIAS}
define(
    "CONV_2D",
    "Conv2D",
    _build_conv_2d,
    roles=_CONV_ROLES,
    scale=ScaleConstraint.CLAMPING,
    channels=trace_layer,
    resize=_resize_convolution,
)


def _transposed_version(operation: Operation, tensors: Sequence[Tensor]) -> OpVersion:
    """Return the version that a TRANSPOSE_CONV needs: a bias requires version 3."""
    return OpVersion() if operation.input(3) == OMITTED else OpVersion(3, "2.3.0")


def _trace_transposed(tracer: ChannelTracer, operation: Operation) -> None:
    trace_layer(tracer, operation)
    tracer.count_channels(operation, 0, 3, tracer.get_ids(operation.outputs[0], -1))


def _resize_transposed(resized: ResizedGraph, operation: Operation) -> None:
    shape = resized.read_ints(operation, 0)
    extents = resized.get_extents(operation.inputs[2])
    for axis, side in zip(IMAGE_AXES, "hw", strict=True):
        shape[axis] += (extents[axis].new - extents[axis].old) * operation.options[f"stride_{side}"]
    resized.set_constant(operation, 0, shape)


@op(
    "TRANSPOSE_CONV",
    "TransposeConv",
    static=[0],
    roles={1: ParameterRole.FILTER, 3: ParameterRole.BIAS},
    scale=ScaleConstraint.FREE,
    version=_transposed_version,
    onert_takes_bias=False,
    channels=_trace_transposed,
    resize=_resize_transposed,
)
class TransposeConv(WeightedLayer):
    """A transposed convolution. Its inputs are the output shape, filter, data and bias.

    Its forward pass is the input gradient of a regular convolution, and vice versa.
    """

    data_slot, bias_slot, addend_slot = 2, 3, 4
    recordable = False

    def __init__(self, site: Site) -> None:
        shape = tuple(site.static_ints(0, "output shape", 4, minimum=1))
        x, w = site.float_input(2, rank=4), site.float_input(1, "filter", rank=4)
        if (shape[0], shape[3]) != (x.shape[0], w.shape[0]):
            site.reject(0, "output shape", f"it must be [{x.shape[0]}, H, W, {w.shape[0]}]")
        window, _ = sliding_window(site, shape[1:3], w.shape[1:3])
        self.configure_transposed(site, shape, window)

    def configure_transposed(self, site: Site, shape: Shape, window: Window) -> None:
        """Validate the geometry, and set the window, the output of this `shape` and the costs."""
        x, w = site.float_input(self.data_slot), site.float_input(1)
        site.require(
            x.shape[3] == w.shape[3],
            f"the input {format_shape(x.shape)} does not fit a filter of {format_shape(w.shape)}",
        )
        stride_h, stride_w = site.positive_option("stride_h"), site.positive_option("stride_w")
        self.window = window._replace(stride_h=stride_h, stride_w=stride_w)
        site.require(
            (x.shape[1] - 1) * self.window.stride_h < shape[1] + w.shape[1]
            and (x.shape[2] - 1) * self.window.stride_w < shape[2] + w.shape[2],
            f"its strides spread the input {format_shape(x.shape)} beyond the output "
            f"{format_shape(shape)}",
        )
        self.numpy_elements = _im2col_elements(self.window, w.size // max(1, w.shape[3]))
        self.configure(site, shape, 2 * math.prod(x.shape[:3]) * w.size)

    @staticmethod
    def _swap_channel_axes(w: Array) -> Array:
        """Return filters of (1, O, KH, KW, I) as (I, KH, KW, O), without the lane axis."""
        return np.ascontiguousarray(w[0].swapaxes(0, 3))

    def apply(self, call: Call, finish: Epilogue) -> None:
        x, w = as_nhwc(call.inputs[self.data_slot]), self._swap_channel_axes(call.inputs[1])
        call.backend.convolve_gradients(
            None, w, x, as_nhwc(call.y), None, None, self.window, finish
        )

    def compute_gradients(
        self, call: Call, dx: Array | None, dw: Array | None, dbias: Array | None
    ) -> None:
        dy = as_nhwc(call.dy)
        if dbias is not None:
            call.backend.bias_gradient(dy, dbias)
        if dw is not None:
            x = as_nhwc(call.inputs[self.data_slot])
            swapped_dw = np.zeros_like(dw[0].swapaxes(0, 3), order="C")
            call.backend.convolve_gradients(
                dy, None, x, None, swapped_dw, None, self.window, NO_EPILOGUE
            )
            dw += swapped_dw.swapaxes(0, 3)
        if dx is not None:
            w = self._swap_channel_axes(call.inputs[1])
            call.backend.convolve(dy, w, as_nhwc(dx), self.window, NO_EPILOGUE, None)


class TransposeConvWithBias(TransposeConv):
    """MediaPipe's custom transposed convolution, which has its own rule for the output size."""

    data_slot, bias_slot, addend_slot = 0, 2, 3

    def __init__(self, site: Site) -> None:
        x, w = site.float_input(0, rank=4), site.float_input(1, "filter", rank=4)
        same = site.enum_option("padding", "SAME", "VALID") == "SAME"
        sizes, padding_before = [], []
        for length, filter_size, side in zip(x.shape[1:3], w.shape[1:3], "hw", strict=True):
            stride = site.positive_option(f"stride_{side}")
            padding = max(0, filter_size - (length - 1) % stride - 1) if same else 0
            sizes.append(stride * (length - 1) + filter_size - padding)
            padding_before.append(padding // 2)
        site.require(min(*sizes, *w.shape) > 0, f"its filter is {format_shape(w.shape)}")
        # The 1s are the dilations and placeholder strides, which the next call replaces.
        window = Window(w.shape[1], w.shape[2], 1, 1, 1, 1, *padding_before)
        self.configure_transposed(site, (x.shape[0], *sizes, w.shape[0]), window)


_STRUCT_OPTIONS = ("padding", "stride_w", "stride_h")
custom(
    "Convolution2DTransposeBias",
    TransposeConvWithBias,
    roles=_CONV_ROLES,
    struct=_STRUCT_OPTIONS,
    channels=trace_layer,
)
