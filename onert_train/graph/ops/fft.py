"""Real Fourier transforms, and operators from complex to real numbers.

The gradient of a complex number is that of its real part, plus i times that of its imaginary part.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ...kernels.arrays import Array
from ..ir import format_shape
from .base import Call, Op, TensorSpec, custom, define
from .site import Site
from .slicing import Index


class RealFFT(Op):
    """A real FFT over the last `rank` axes, which are first cropped or zero-padded to `lengths`."""

    def __init__(self, site: Site, rank: int) -> None:
        x = site.float_input(0)
        self.lengths = site.static_ints(1, "lengths", rank, minimum=1)
        site.require(len(x.shape) >= rank, f"its input {format_shape(x.shape)} has too few axes")
        *others, last = self.lengths
        self.axes = tuple(range(-rank, 0))
        shape = (*x.shape[:-rank], *others, last // 2 + 1)
        self.crop: Index = (
            ...,
            *(slice(min(pair)) for pair in zip(x.shape[-rank:], self.lengths, strict=True)),
        )
        self.outputs = [TensorSpec(shape, np.promote_types(x.dtype, np.complex64))]
        # An estimate of NumPy's temporaries, in elements per run of the model file.
        self.scratch_per_lane = 12 * int(np.prod(shape, dtype=np.float64))

    def forward(self, call: Call) -> None:
        call.y[...] = np.fft.rfftn(call.x, self.lengths, self.axes)

    def backward(self, call: Call) -> None:
        call.dx.fill(0)
        # The adjoint of the FFT is the inverse FFT without 1/n, which "forward" leaves out.
        call.dx[self.crop] = np.fft.ifftn(call.dy, self.lengths, self.axes, "forward").real[
            self.crop
        ]


class ComplexToReal(Op):
    """A real-valued function of a complex tensor: its magnitude, real part or imaginary part."""

    def __init__(
        self,
        site: Site,
        function: Callable[[Array], Array],
        derivative: Callable[[Array], Array | complex],
    ) -> None:
        x = site.value(0, kinds="c")
        self.function = function
        self.derivative = derivative
        self.outputs = [TensorSpec(x.shape, np.finfo(x.dtype).dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = self.function(call.x)

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, call: Call) -> None:
        call.dx[...] = call.dy * self.derivative(call.x)


def _direction(z: Array) -> Array:
    """Return `z / |z|`, the derivative of the magnitude, or 0 where `z` is 0."""
    result: Array = np.divide(z, np.abs(z), out=np.zeros_like(z), where=z != 0)
    return result


_magnitude = partial(ComplexToReal, function=np.abs, derivative=_direction)
define("RFFT2D", "Rfft2d", partial(RealFFT, rank=2), static=[1])
define("COMPLEX_ABS", "ComplexAbs", _magnitude)
define("REAL", "Real", partial(ComplexToReal, function=np.real, derivative=lambda z: 1))
define("IMAG", "Imag", partial(ComplexToReal, function=np.imag, derivative=lambda z: 1j))
custom("FlexRFFT", partial(RealFFT, rank=1), static=[1])
custom("FlexComplexAbs", _magnitude)
