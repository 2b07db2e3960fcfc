"""Operators that rescale or rotate features, and keep the shape."""

from collections.abc import Collection

import numpy as np

from ...kernels.arrays import Array, Shape, scratch
from ...kernels.reduce import sum_to
from ...kernels.special import sum_last
from ..ir import show
from .arithmetic import Broadcasting
from .base import OUTPUT, Call, Fusing, Op, Role, Scale, Spec, define, flat, op, with_rank
from .site import Site


class Norm(Op):
    """`y = gamma * n + beta`, where `n` is `x` over its root mean square along `axes`."""

    joint = True
    shared = (1, 2)
    centres = False  # Whether the mean is taken off first.
    channel_axis = -1

    def lay_out(self, site: Site, axes: Shape, default_epsilon: float) -> None:
        x = site.vectors(0)
        for slot in range(1, len(site.inputs)):
            site.sized(slot, "scale or offset", x.shape[self.channel_axis], 1)
        self.axes, self.scratch_elements = axes, 2 * x.size
        self.epsilon = site.number("epsilon") or default_epsilon
        site.require(self.epsilon > 0, f"the option epsilon is {self.epsilon}")
        self.outputs = [Spec(x.shape, x.dtype)]

    def _mean(self, a: Array, b: Array | None = None) -> Array:
        """Of `a`, or of `a * b`, over the normalised axes."""
        shape = tuple(1 if axis - a.ndim in self.axes else n for axis, n in enumerate(a.shape))
        total = np.empty(shape, a.dtype)
        terms = a if b is None else np.multiply(a, b, out=scratch("product", a.shape, a.dtype))
        sum_to(terms, total)
        total *= total.size / a.size
        return total

    def _per_channel(self, array: Array) -> Array:
        return array.reshape(-1, *[1] * (-self.channel_axis - 1))

    def _normalize(self, x: Array, n: Array) -> Array:
        """Fills `n`, and returns the factor."""
        if self.centres:
            x = np.subtract(x, self._mean(x), out=n)
        factor: Array = 1 / np.sqrt(self._mean(x, x) + self.epsilon)
        np.multiply(x, factor, out=n)
        return factor

    def forward(self, c: Call) -> None:
        self._normalize(c.x, c.y)
        c.y *= self._per_channel(c.inputs[1])
        if (beta := c.optional(2)) is not None:
            c.y += self._per_channel(beta)

    def reads(self, slot: int) -> Collection[int]:
        return (0, 1)

    def backward(self, c: Call) -> None:
        n = scratch("inputs", c.dy.shape, c.dy.dtype)
        factor = self._normalize(c.x, n)
        dx, *affine = c.dxs
        terms = np.multiply(c.dy, n, out=scratch("product", n.shape, n.dtype)), c.dy
        for dparameter, term in zip(affine, terms, strict=False):
            if dparameter is not None:
                by_lane = dparameter.reshape(len(n), -1, *[1] * (-self.channel_axis - 1))
                sum_to(term, with_rank(by_lane, n.ndim))
        if dx is not None:
            # With n = x * f and f = (mean(x^2) + eps)^-1/2, dn_i/dx_j = f ([i = j] - n_i n_j / N).
            # Centring is a projection, so it takes the mean off the gradient as well.
            np.multiply(c.dy, self._per_channel(c.inputs[1]), out=dx)
            n *= self._mean(dx, n)
            dx -= n
            dx *= factor
            if self.centres:
                dx -= self._mean(dx)


@op("INSTANCE_NORM", "InstanceNorm", roles={1: Role.SCALE, 2: Role.OFFSET})
class InstanceNorm(Norm):
    centres = True

    def __init__(self, site: Site) -> None:
        rank = len(site.floats(0).shape)
        site.require(rank in (3, 4), f"its input must have rank 3 or 4, not {rank}")
        site.floats(1, "scale")
        self.channel_axis = -1 if rank == 4 else -2  # At rank 3, circle puts channels second.
        self.lay_out(site, (-3, -2) if rank == 4 else (-1,), 1e-5)


class RowNorm(Op):
    """The same along the last axis, where a scale and an offset are optional and as long as it.

    Without an epsilon, they are all that it applies.
    """

    joint = binds = in_place = True
    shared = accumulates = (1, 2)

    def __init__(self, site: Site, epsilon: float | None, centres: bool = False) -> None:
        x = site.vectors(0)
        self.epsilon, self.centres, self.numpy_per_lane = epsilon, centres, x.size
        self.outputs = [Spec(x.shape, x.dtype)]

    def forward(self, c: Call) -> None:
        scale, offset = flat(c.optional(1)), flat(c.optional(2))
        c.backend.normalize(c.x, scale, offset, c.y, self.epsilon, self.centres)

    def reads(self, slot: int) -> Collection[int]:
        return (0, 1)

    def backward(self, c: Call) -> None:
        gradients = c.dxs[0], flat(c.gradient(1)), flat(c.gradient(2))
        scale = flat(c.optional(1))
        c.backend.normalize_gradients(c.x, scale, c.dy, *gradients, self.epsilon, self.centres)


class _RmsNorm(Norm):
    def __init__(self, site: Site) -> None:
        site.floats(1, "scale")
        self.lay_out(site, (-1,), 1e-6)


def _rms_norm(site: Site) -> Op:
    general, width = _RmsNorm(site), site.vectors(0).shape[-1]
    is_by_row = all(v and v.size == width and not v.varies for v in site.inputs[1:])
    return RowNorm(site, general.epsilon) if is_by_row and not site.inputs[3:] else general


define("RMS_NORM", "RmsNorm", _rms_norm, roles={1: Role.SCALE, 2: Role.OFFSET})


@op("L2_NORMALIZATION", "L2Normalization", scale=Scale.PRESCRIBED, fusing=Fusing.NEVER)
class L2Normalization(Op):
    _SHORTEST = 1e-6

    def __init__(self, site: Site) -> None:
        x = site.vectors(0)
        self.outputs = [Spec(x.shape, x.dtype)]

    def forward(self, c: Call) -> None:
        np.divide(c.x, np.maximum(np.sqrt(sum_last(c.x * c.x)), self._SHORTEST), out=c.y)

    def reads(self, slot: int) -> Collection[int]:
        return (0, OUTPUT)

    def backward(self, c: Call) -> None:
        length = np.sqrt(sum_last(c.x * c.x))
        radial = c.y * (sum_last(c.dy * c.y) * (length > self._SHORTEST))
        np.divide(c.dy - radial, np.maximum(length, self._SHORTEST), out=c.dx)


@op("LOCAL_RESPONSE_NORMALIZATION", "LocalResponseNormalization")
class LocalResponseNormalization(Op):
    """`y = x * d^-beta`, with `d = bias + alpha * (the sum of x^2 over nearby channels)`."""

    def __init__(self, site: Site) -> None:
        x = site.floats(0, rank=4)
        self.radius = min(int(site.number("radius")), x.shape[3])
        site.require(self.radius >= 0, f"the option radius is {self.radius}")
        self.bias, self.alpha, self.beta = map(site.number, ("bias", "alpha", "beta"))
        self.outputs = [Spec(x.shape, x.dtype)]

    def _nearby(self, array: Array) -> Array:
        total = array.copy()
        for shift in range(1, self.radius + 1):
            total[..., shift:] += array[..., :-shift]
            total[..., :-shift] += array[..., shift:]
        return total

    def forward(self, c: Call) -> None:
        np.multiply(c.x, (self.bias + self.alpha * self._nearby(c.x * c.x)) ** -self.beta, out=c.y)

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, c: Call) -> None:
        d = self.bias + self.alpha * self._nearby(c.x * c.x)
        direct = c.dy * d**-self.beta
        c.dx[...] = direct - 2 * self.alpha * self.beta * c.x * self._nearby(direct * c.x / d)


@op("ROPE", "RoPE")
class RoPE(Broadcasting):
    """`y = x * cos + turn(x) * sin`, where `turn` takes each pair (a, b) to (-b, a)."""

    in_place = False

    def __init__(self, site: Site) -> None:
        x = site.vectors(0)
        sin, cos = site.vectors(1, "sine table"), site.vectors(2, "cosine table")
        site.require(
            x.shape[-1] % 2 == 0 and site.broadcast(x.shape, sin.shape, cos.shape) == x.shape,
            f"tables of {show(sin.shape)} and {show(cos.shape)} do not fit {show(x.shape)}",
        )
        half = x.shape[-1] // 2
        self.pair = (slice(half), slice(half, None))
        if site.choice("mode", "GPT_NEOX", "GPT_J") == "GPT_J":
            self.pair = (slice(0, None, 2), slice(1, None, 2))
        self.outputs = [Spec(x.shape, x.dtype)]

    def _turned(self, x: Array) -> Array:
        first, second = self.pair
        turned = np.empty_like(x)
        turned[..., first], turned[..., second] = -x[..., second], x[..., first]
        return turned

    def forward(self, c: Call) -> None:
        x, sin, cos = self.aligned(c)[:3]
        np.add(x * cos, self._turned(x) * sin, out=c.y)

    def reads(self, slot: int) -> Collection[int]:
        return (1, 2) if slot == 0 else (0,)

    def backward(self, c: Call) -> None:
        if c.slot == 0:
            sin, cos = (with_rank(table, c.dy.ndim) for table in c.inputs[1:3])
            np.subtract(c.dy * cos, self._turned(c.dy * sin), out=c.dx)
        else:
            np.multiply(c.dy, self._turned(c.x) if c.slot == 1 else c.x, out=c.dx)
