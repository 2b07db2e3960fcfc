"""Input normalisation, `(x - mean) / std`, which also expresses dequantization.

A `Port` describes one of the model's inputs or outputs: its tensor and the shape of one sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..graph.ir import format_shape
from ..kernels.arrays import Array
from .ports import Port

ChannelValues = float | Sequence[float] | None
"""A mean or standard deviation as the user gives it: one value, one per channel, or none."""


class Scaling(NamedTuple):
    """The normalisation `(x - mean) / std`. Both arrays broadcast against a sample."""

    mean: Array
    std: Array

    def apply(self, samples: Array, out: Array) -> None:
        """Write the normalised samples to `out`, which may be `samples` itself."""
        mean, std = self
        if out.ndim > 3 and max(mean.ndim, std.ndim) == 1:
            # NumPy is several times slower where its innermost loop has only three channels.
            mean = np.broadcast_to(mean, out.shape[-2:]).copy()
            std = np.broadcast_to(std, out.shape[-2:]).copy()
        np.subtract(samples, mean, out=out, casting="unsafe")
        out /= std


def make_scaling(port: Port, mean: ChannelValues, std: ChannelValues) -> Scaling:
    """Return the normalisation of an input from the user's values, which default to 0 and 1."""
    return Scaling(
        _align_with_channels(0 if mean is None else mean, port, "mean"),
        _align_with_channels(1 if std is None else std, port, "std"),
    )


def _align_with_channels(numbers: float | Sequence[float], port: Port, name: str) -> Array:
    """Shape a mean or std to broadcast along a sample's channels: its last axis, or its first."""
    shape = port.sample_shape
    values = np.array(numbers, np.float32).reshape(-1)
    if not np.isfinite(values).all() or (name == "std" and not values.all()):
        raise DataError(f"the input {name} {values.tolist()} cannot be used")
    if values.size == 1:
        return values.reshape(())
    if shape[-1:] == values.shape:
        return values
    if shape[:1] == values.shape:
        return values.reshape(-1, *[1] * (len(shape) - 1))
    raise DataError(
        f"the input {name} has {values.size} values, but a sample of '{port.name}' is "
        f"{format_shape(shape)}"
    )


def make_dequantizing_scaling(port: Port, offset: int = 0) -> Scaling:
    """Return the scaling that dequantizes `x + offset` with the port's scale and zero point."""
    assert port.tensor.quantization is not None
    scale, zero_point = port.tensor.quantization.broadcast(0)
    return Scaling((zero_point - offset).astype(np.float32), 1 / scale)
