"""The cost model that decides when a convolution uses Winograd's F(4x4, 3x3).

The algorithm itself is only in C, in native/compute/winograd.h.
Lavin and Gray, 2016, "Fast Algorithms for Convolutional Neural Networks".
"""

import math

from .arrays import Shape
from .window import Window

_POINTS = 36  # WINOGRAD_POINTS in native/params.h.
_MAX_TILES = 64  # As in params.h. The filters are transformed again for each block of tiles.
_MIN_CHANNELS = 16
_MAX_COST_RATIO = 0.85  # Relative to the direct convolution.
_LARGE_BATCH = 64

# Costs, in multiplications.
_PRODUCT_COST = 40  # Per tile and pair of an input and an output channel.
_TILE_TRANSFORM_COST = 450  # Per tile and channel.
_FILTER_TRANSFORM_COST = 600  # Per 3x3 filter.


def supports_window(window: Window) -> bool:
    """Return whether the window is 3x3, without stride or dilation. Any padding will do."""
    return window._replace(top=0, left=0) == Window(3, 3)


def is_faster(output_shape: Shape, in_channels: int) -> bool:
    """Return whether Winograd beats the direct convolution, for an output of (N, OH, OW, O)."""
    count, height, width, out_channels = output_shape
    if min(in_channels, out_channels) < _MIN_CHANNELS:
        return False
    # A tile is 4x4 output pixels.
    tiles = count * math.ceil(height / 4) * math.ceil(width / 4)
    pairs = in_channels * out_channels
    cost = tiles * (_PRODUCT_COST * pairs + _TILE_TRANSFORM_COST * (in_channels + out_channels))
    cost += math.ceil(tiles / _MAX_TILES) * _FILTER_TRANSFORM_COST * pairs
    # The direct convolution takes 9 multiplications per pixel and pair of channels.
    return cost < _MAX_COST_RATIO * count * height * width * 9 * pairs


def scratch_elements(output_shape: Shape, in_channels: int) -> int:
    """Estimate the scratch floats of one thread; 0 if even a large batch would not use Winograd."""
    if not is_faster((_LARGE_BATCH, *output_shape[1:]), in_channels):
        return 0
    # One block of transformed tiles. The 64 extra channels are a rough allowance for padding and
    # the kernel's smaller buffers.
    return _POINTS * _MAX_TILES * (max(in_channels, output_shape[3]) + 64)
