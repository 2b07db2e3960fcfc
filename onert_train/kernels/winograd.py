"""When a 3x3 convolution is faster by Winograd's tiles, which only the C loops have."""

import math

from .arrays import Shape
from .window import Window

_MOST_TILES = 64  # As in native/jobs.h.
# In multiplications: to transform one channel of a tile, and one filter's nine taps.
_PER_CHANNEL, _PER_FILTER = 450, 600


def fits(window: Window) -> bool:
    return window[:6] == (3, 3, 1, 1, 1, 1)


def pays(results: Shape, channels: int) -> bool:
    """For results of (N, OH, OW, O) from that many channels."""
    count, height, width, filters = results
    tiles, pairs = count * math.ceil(height / 4) * math.ceil(width / 4), channels * filters
    by_tiles = tiles * (40 * pairs + _PER_CHANNEL * (channels + filters))
    by_tiles += math.ceil(tiles / _MOST_TILES) * _PER_FILTER * pairs
    return min(channels, filters) >= 16 and by_tiles < 0.85 * count * height * width * 9 * pairs


def scratch_elements(results: Shape, channels: int) -> int:
    """About what one thread touches, if wide micro-batches would make the tiles pay."""
    widest = max(channels, results[3])
    return pays((64, *results[1:]), channels) * 36 * _MOST_TILES * (widest + 64)
