"""3D convolutions, decomposed into a sum of 2D convolutions, one per depth slice of the filter.

`self.apply("MUL", a, b)` adds an inner operator and returns its symbolic result.
"""

from __future__ import annotations

import numpy as np

from ..ir import format_shape
from ..value import Value, constant
from .base import ParameterRole, op
from .decomposition import DecomposedOp
from .site import Site

_MAX_FILTER_DEPTH = 256


class _Conv3DBase(DecomposedOp):
    """A base class that handles the depth axis of NDHWC volumes."""

    def read_inputs(self, site: Site, data_slot: int) -> tuple[Value, list[Value]]:
        """Read the depth options, and return the data and the filter's depth slices."""
        super().__init__(site)
        x, w = site.float_input(data_slot, rank=5), site.float_input(1, "filter", rank=5)
        site.require(0 < w.shape[0] <= _MAX_FILTER_DEPTH, f"its filter is {format_shape(w.shape)}")
        self.stride, self.dilation = (
            site.positive_option("stride_d"),
            site.positive_option("dilation_d"),
        )
        self.dilated_depth = (w.shape[0] - 1) * self.dilation + 1
        self.is_same = site.enum_option("padding", "SAME", "VALID") == "SAME"
        return x, list(self.apply_multi_output("UNPACK", w.shape[0], w))

    def output_depth_and_padding(self, depth: int) -> tuple[int, int]:
        """Return a convolution's output depth and total depth padding, for this input depth."""
        num_starts = depth if self.is_same else depth - self.dilated_depth + 1
        output_depth = -(-num_starts // self.stride)
        self.site.require(
            output_depth > 0, f"its filter reaches over {self.dilated_depth} layers of {depth}"
        )
        return output_depth, max(0, (output_depth - 1) * self.stride + self.dilated_depth - depth)

    def pad_depth(self, x: Value, low: int, high: int, between: int = 0) -> Value:
        """Pad the depth axis with zeros: at both ends, and between slices."""
        amounts = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": between}
        options = {name: (0, amount, 0, 0, 0) for name, amount in amounts.items()}
        return self.apply("STABLEHLO_PAD", x, constant(np.zeros((), x.dtype)), **options)

    def set_sum_result(self, terms: list[Value], bias_slot: int) -> None:
        """Output the sum of the terms and the optional bias."""
        if self.site.has(bias_slot):
            terms.append(self.site.sized_input(bias_slot, "bias", terms[0].shape[-1]))
        self.set_results(self.apply("ADD_N", *terms))


@op("CONV_3D", "Conv3D", roles={1: ParameterRole.MATRIX, 2: ParameterRole.BIAS})
class Conv3D(_Conv3DBase):
    """A 3D convolution. The filter is (KD, KH, KW, input channels, output channels)."""

    def __init__(self, site: Site) -> None:
        x, filter_slices = self.read_inputs(site, 0)
        output_depth, padding = self.output_depth_and_padding(x.shape[1])
        padded = self.pad_depth(x, padding // 2, padding - padding // 2)
        terms = []
        for position, filter_slice in enumerate(filter_slices):
            start = position * self.dilation
            ends = [x.shape[0], start + (output_depth - 1) * self.stride + 1]
            input_slices = self.apply("STRIDED_SLICE", padded, [0, start], ends, [1, self.stride])
            operands = (
                self.reshape(input_slices, -1, *x.shape[2:]),
                self.apply("TRANSPOSE", filter_slice, [3, 0, 1, 2]),
            )
            y = self.apply("CONV_2D", *operands, **site.options)
            terms.append(self.reshape(y, x.shape[0], output_depth, *y.shape[1:]))
        self.set_sum_result(terms, 2)


@op(
    "CONV_3D_TRANSPOSE",
    "Conv3DTranspose",
    static=[0],
    roles={1: ParameterRole.MATRIX, 3: ParameterRole.BIAS},
)
class Conv3DTranspose(_Conv3DBase):
    """A transposed 3D convolution. Its inputs are the output shape, filter, data and bias."""

    def __init__(self, site: Site) -> None:
        x, filter_slices = self.read_inputs(site, 2)
        _, depth, *image_shape = site.static_ints(0, "shape", 5, minimum=1)
        site.require_supported(
            all(site.positive_option(f"dilation_{a}") == 1 for a in "hw"), "a dilation"
        )
        images = self.reshape(x, -1, *x.shape[2:])
        terms = []
        for position, filter_slice in enumerate(filter_slices):
            w = self.apply("TRANSPOSE", filter_slice, [2, 0, 1, 3])
            y = self.apply(
                "TRANSPOSE_CONV", [images.shape[0], *image_shape], w, images, **site.options
            )
            # Spread the slices `stride` apart along the output's depth. Negative padding crops.
            low = position * self.dilation - self.output_depth_and_padding(depth)[1] // 2
            high = depth - low - (x.shape[1] - 1) * self.stride - 1
            terms.append(
                self.pad_depth(
                    self.reshape(y, *x.shape[:2], *image_shape), low, high, self.stride - 1
                )
            )
        self.set_sum_result(terms, 3)
