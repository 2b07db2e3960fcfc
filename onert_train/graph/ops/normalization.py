"""Normalization layers, and rotary position embeddings (RoPE).

Axis 0 of each array in a `Call` is the lane: one inference of the model. `reads` lists the inputs
that `backward` needs. `scratch(name, ...)` returns a reused temporary array.
"""

from collections.abc import Collection

import numpy as np

from ...kernels.arrays import Array, Shape, scratch
from ...kernels.reduce import sum_to
from ...kernels.special import sum_last
from ..ir import Operation, format_shape
from .arithmetic import Broadcasting
from .base import (
    OUTPUT,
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
from .channels import ChannelTracer, tie_operands
from .site import Site


class Norm(Op):
    """A base class for `y = gamma * n + beta`, where `n` is `x` over its root mean square.

    A subclass's constructor calls `configure` with the axes to normalize over.
    """

    joint_backward = True
    shared = (1, 2)
    subtract_mean = False  # Whether the mean is subtracted first.
    channel_axis = -1

    def configure(self, site: Site, axes: Shape, default_epsilon: float) -> None:
        """Validate the scale, offset and epsilon, and set the output. `axes` count from the end."""
        x = site.nonscalar_input(0)
        for slot in range(1, len(site.inputs)):
            site.sized_input(slot, "scale or offset", x.shape[self.channel_axis], 1)
        self.axes = axes
        self.scratch_elements = 2 * x.size
        self.epsilon = site.float_option("epsilon") or default_epsilon
        site.require(self.epsilon > 0, f"the option epsilon is {self.epsilon}")
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def _mean(self, a: Array, b: Array | None = None) -> Array:
        """Return the mean of `a`, or of `a * b`, over the normalized axes."""
        shape = tuple(1 if axis - a.ndim in self.axes else n for axis, n in enumerate(a.shape))
        total = np.empty(shape, a.dtype)
        terms = a if b is None else np.multiply(a, b, out=scratch("product", a.shape, a.dtype))
        sum_to(terms, total)
        total *= total.size / a.size
        return total

    def _per_channel(self, array: Array) -> Array:
        """Return a scale or offset, reshaped to broadcast along the channel axis."""
        return array.reshape(-1, *[1] * (-self.channel_axis - 1))

    def _normalize(self, x: Array, n: Array) -> Array:
        """Write the normalized input into `n`, and return one over the root mean square."""
        if self.subtract_mean:
            x = np.subtract(x, self._mean(x), out=n)
        factor: Array = 1 / np.sqrt(self._mean(x, x) + self.epsilon)
        np.multiply(x, factor, out=n)
        return factor

    def forward(self, call: Call) -> None:
        self._normalize(call.x, call.y)
        call.y *= self._per_channel(call.inputs[1])
        if (beta := call.optional(2)) is not None:
            call.y += self._per_channel(beta)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the scale for `backward`."""
        return (0, 1)

    def backward(self, call: Call) -> None:
        n = scratch("inputs", call.dy.shape, call.dy.dtype)
        factor = self._normalize(call.x, n)
        dx, *affine = call.dxs
        terms = np.multiply(call.dy, n, out=scratch("product", n.shape, n.dtype)), call.dy
        for dparameter, term in zip(affine, terms, strict=False):
            if dparameter is not None:
                by_lane = dparameter.reshape(len(n), -1, *[1] * (-self.channel_axis - 1))
                sum_to(term, with_rank(by_lane, n.ndim))
        if dx is not None:
            # With n = x * f and f = (mean(x^2) + eps)^-1/2, dn_i/dx_j = f ([i = j] - n_i n_j / N).
            # Centring is a projection, so it takes the mean off the gradient as well.
            np.multiply(call.dy, self._per_channel(call.inputs[1]), out=dx)
            n *= self._mean(dx, n)
            dx -= n
            dx *= factor
            if self.subtract_mean:
                dx -= self._mean(dx)


def _trace_instance_norm(tracer: ChannelTracer, operation: Operation) -> None:
    if len(tracer.shapes[operation.inputs[0]]) == 4:  # With three axes, the channels are second.
        tracer.get_ids(operation.inputs[0], -1)  # Keeps any channels on another axis.
        tie_operands(tracer, operation)
    else:
        tracer.keep(operation.inputs)


@op(
    "INSTANCE_NORM",
    "InstanceNorm",
    roles={1: ParameterRole.SCALE, 2: ParameterRole.OFFSET},
    channels=_trace_instance_norm,
)
class InstanceNorm(Norm):
    """Normalizes each channel of each sample over its spatial axes."""

    subtract_mean = True

    def __init__(self, site: Site) -> None:
        rank = len(site.float_input(0).shape)
        site.require(rank in (3, 4), f"its input must have rank 3 or 4, not {rank}")
        site.float_input(1, "scale")
        self.channel_axis = -1 if rank == 4 else -2  # At rank 3, circle puts channels second.
        self.configure(site, (-3, -2) if rank == 4 else (-1,), 1e-5)


class RowNorm(Op):
    """Fused layer normalization, or RMS normalization without `subtract_mean`, along the last axis.

    The scale and the offset are optional, and as long as that axis. If `epsilon` is None, nothing
    is normalized: `y = x * scale + offset`.
    """

    joint_backward = recordable = in_place = True
    shared = accumulates = (1, 2)

    def __init__(self, site: Site, epsilon: float | None, subtract_mean: bool = False) -> None:
        x = site.nonscalar_input(0)
        self.epsilon = epsilon
        self.subtract_mean = subtract_mean
        self.numpy_per_lane = x.size
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def forward(self, call: Call) -> None:
        scale, offset = flatten(call.optional(1)), flatten(call.optional(2))
        call.backend.normalize(call.x, scale, offset, call.y, self.epsilon, self.subtract_mean)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the scale for `backward`."""
        return (0, 1)

    def backward(self, call: Call) -> None:
        gradients = call.dxs[0], flatten(call.gradient(1)), flatten(call.gradient(2))
        scale = flatten(call.optional(1))
        call.backend.normalize_gradients(
            call.x, scale, call.dy, *gradients, self.epsilon, self.subtract_mean
        )


class _RmsNorm(Norm):
    """RMS normalization in NumPy, for parameters that `RowNorm` cannot take, such as a scalar."""

    def __init__(self, site: Site) -> None:
        site.float_input(1, "scale")
        self.configure(site, (-1,), 1e-6)


def _build_rms_norm(site: Site) -> Op:
    """Build an RMS_NORM, with the fused kernel if its parameters allow that."""
    general = _RmsNorm(site)
    width = site.nonscalar_input(0).shape[-1]
    parameters = site.inputs[1:]
    are_vectors = all(value and value.size == width and not value.varies for value in parameters)
    return RowNorm(site, general.epsilon) if are_vectors and len(parameters) <= 2 else general


define(
    "RMS_NORM", "RmsNorm", _build_rms_norm, roles={1: ParameterRole.SCALE, 2: ParameterRole.OFFSET}
)


@op(
    "L2_NORMALIZATION",
    "L2Normalization",
    is_activation=True,
    interval=lambda _: (-1, 1),
    scale=ScaleConstraint.FIXED_OUTPUT,
    fusing=ActivationFusion.NEVER,
)
class L2Normalization(Op):
    """Divides each vector along the last axis by its Euclidean norm."""

    _MIN_NORM = 1e-6

    def __init__(self, site: Site) -> None:
        x = site.nonscalar_input(0)
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def forward(self, call: Call) -> None:
        np.divide(
            call.x, np.maximum(np.sqrt(sum_last(call.x * call.x)), self._MIN_NORM), out=call.y
        )

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the output for `backward`."""
        return (0, OUTPUT)

    def backward(self, call: Call) -> None:
        norm = np.sqrt(sum_last(call.x * call.x))
        radial = call.y * (sum_last(call.dy * call.y) * (norm > self._MIN_NORM))
        np.divide(call.dy - radial, np.maximum(norm, self._MIN_NORM), out=call.dx)


@op("LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalization")
class LocalResponseNormalization(Op):
    """`y = x * d^-beta`, with `d = bias + alpha * (the sum of x^2 over nearby channels)`."""

    def __init__(self, site: Site) -> None:
        x = site.float_input(0, rank=4)
        self.radius = min(int(site.float_option("radius")), x.shape[3])
        site.require(self.radius >= 0, f"the option radius is {self.radius}")
        self.bias, self.alpha, self.beta = map(site.float_option, ("bias", "alpha", "beta"))
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def _window_sum(self, array: Array) -> Array:
        """Return the sum over the channels within `radius` of each channel."""
        total = array.copy()
        for shift in range(1, self.radius + 1):
            total[..., shift:] += array[..., :-shift]
            total[..., :-shift] += array[..., shift:]
        return total

    def forward(self, call: Call) -> None:
        np.multiply(
            call.x,
            (self.bias + self.alpha * self._window_sum(call.x * call.x)) ** -self.beta,
            out=call.y,
        )

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, call: Call) -> None:
        d = self.bias + self.alpha * self._window_sum(call.x * call.x)
        direct = call.dy * d**-self.beta
        call.dx[...] = direct - 2 * self.alpha * self.beta * call.x * self._window_sum(
            direct * call.x / d
        )


@op("ROPE", "RoPE")
class RoPE(Broadcasting):
    """Rotary position embedding: `y = x * cos + rotate(x) * sin`, where (a, b) rotates to (-b, a).

    GPT-NeoX pairs the two halves of the features, and GPT-J pairs neighbours. Su et al., 2021,
    "RoFormer: Enhanced Transformer with Rotary Position Embedding".
    """

    in_place = False

    def __init__(self, site: Site) -> None:
        x = site.nonscalar_input(0)
        sin, cos = site.nonscalar_input(1, "sine table"), site.nonscalar_input(2, "cosine table")
        site.require(
            x.shape[-1] % 2 == 0 and site.broadcast(x.shape, sin.shape, cos.shape) == x.shape,
            f"tables of {format_shape(sin.shape)} and {format_shape(cos.shape)} do not fit "
            f"{format_shape(x.shape)}",
        )
        half = x.shape[-1] // 2
        self.pair = (slice(half), slice(half, None))
        if site.enum_option("mode", "GPT_NEOX", "GPT_J") == "GPT_J":
            self.pair = (slice(0, None, 2), slice(1, None, 2))
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def _rotate_pairs(self, x: Array) -> Array:
        first, second = self.pair
        rotated = np.empty_like(x)
        rotated[..., first], rotated[..., second] = -x[..., second], x[..., first]
        return rotated

    def forward(self, call: Call) -> None:
        x, sin, cos = self.aligned(call)[:3]
        np.add(x * cos, self._rotate_pairs(x) * sin, out=call.y)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the sine and cosine tables for the gradient of `x`, and `x` for theirs."""
        return (1, 2) if slot == 0 else (0,)

    def backward(self, call: Call) -> None:
        if call.slot == 0:
            sin, cos = (with_rank(table, call.dy.ndim) for table in call.inputs[1:3])
            np.subtract(call.dy * cos, self._rotate_pairs(call.dy * sin), out=call.dx)
        else:
            np.multiply(
                call.dy, self._rotate_pairs(call.x) if call.slot == 1 else call.x, out=call.dx
            )
