"""Fake quantization of weights, with a straight-through estimator and float master weights.

The forward pass reads weights that are rounded as the file will store them. The backward pass
treats the rounding as the identity, so the gradient updates the float master weights, where small
steps can add up.

Bengio et al. 2013, "Estimating or Propagating Gradients Through Stochastic Neurons for Conditional
Computation".
"""

import math

import numpy as np

from ...graph.ir import Quantization, Tensor
from ...graph.storage import nonzero_scale, quantization_for_values, stored_range
from ...kernels.arrays import Array
from ...kernels.backend import Backend


class FakeQuantizer:
    """Rounds float values to those that one quantized tensor can store.

    With `may_rescale`, the scales follow the values, as they do when the model is exported.
    """

    def __init__(self, tensor: Tensor, may_rescale: bool, backend: Backend) -> None:
        quantization = tensor.quantization
        assert quantization is not None
        self._tensor = tensor
        self._may_rescale = may_rescale
        self._backend = backend
        self._quantization = quantization
        self._integer_range = stored_range(tensor)

        # The kernel takes the shape (outer, channels, inner), with one scale per channel.
        self._channels = quantization.scale.size
        shape = quantization.layout(tensor.shape)
        # With a single scale any split will do, and one after the first axis lets threads share it.
        axis = quantization.axis if self._channels > 1 else min(1, len(shape) - 1)
        outer = math.prod(shape[:axis])
        self._kernel_shape = outer, self._channels, tensor.size // (outer * self._channels)
        self._kernel_parameters = self._make_kernel_parameters(quantization)

    def _make_kernel_parameters(self, quantization: Quantization) -> list[Array]:
        """Return each channel's scale, and the lowest and highest multiple of it that fits."""
        qmin, qmax = self._integer_range
        zero_point = quantization.zero_point
        parameters = nonzero_scale(quantization.scale), qmin - zero_point, qmax - zero_point
        return [np.broadcast_to(array, self._channels).astype(np.float32) for array in parameters]

    def round(self, values: Array, out: Array) -> None:
        """Write the values to `out` as they would be after quantizing and dequantizing."""
        parameters = self._kernel_parameters
        if self._may_rescale:
            quantization = quantization_for_values(self._tensor, values, self._integer_range)
            if quantization is not self._quantization:
                parameters = self._make_kernel_parameters(quantization)
        shape = self._kernel_shape
        self._backend.fake_quantize(values.reshape(shape), out.reshape(shape), *parameters)
