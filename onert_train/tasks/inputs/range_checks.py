"""Checks that data fits the scaling that was chosen for it. They never change that scaling."""

import math
from typing import NamedTuple

import numpy as np

from ...circle.dataset_metadata import InputScaling
from ...data.arrays.feed import ArrayFeed
from ...data.feed import BatchIndex
from ...data.image.feed import ImageFeed
from ...data.ports import Port
from ...graph.activation_ranges import quantized_bounds
from ...kernels.arrays import Array
from .normalization import (
    MAX_NORMALIZED_VALUE,
    SCALING_FLAGS,
    Normalization,
    compute_pixel_range,
    format_scaling,
    holds_pixels,
)

# How much of a column `sample_values` reads.
MAX_SAMPLED_VALUES = 1 << 18
MIN_SAMPLED_ROWS = 4
MAX_SAMPLED_ROWS = 256
MAX_SAMPLED_FILES = 16

# For a quantized input.
NOTABLE_CLIPPED_SHARE = 0.05
MAX_CLIPPED_SHARE = 0.9
MIN_QUANTIZATION_STEPS = 2  # The data's range must span more steps than this.

# For the comparison with the statistics of the training data.
MAX_STD_RATIO = 10
MAX_MEAN_SHIFT = 1.5  # In standard deviations.
MIN_COMPARED_VALUES = 33
MIN_COMPARED_ROWS = 4  # With fewer samples, only values that are far too large are reported.


class Mismatch(NamedTuple):
    """A sign that data is in other units than its scaling is for."""

    message: str
    is_certain: bool  # If not, the data may only be unusual.


def sample_values(feed: ArrayFeed) -> Array:
    """Return a few evenly spaced samples of a feed, as the model gets them.

    Image files always hold pixels from 0 to 255, so all grey levels stand in for them.
    """
    if isinstance(feed, ImageFeed) and feed.scaling:
        levels = np.arange(256.0).reshape(-1, *[1] * len(feed.shape))
        return np.asarray((levels - feed.scaling.mean) / feed.scaling.std)
    sample_size = max(1, math.prod(feed.shape))
    max_rows = MAX_SAMPLED_FILES if feed.is_augmented else MAX_SAMPLED_ROWS
    row_budget = max(MIN_SAMPLED_ROWS, MAX_SAMPLED_VALUES // sample_size)
    row_count = min(len(feed.column), max_rows, row_budget)
    rows = np.linspace(0, len(feed.column) - 1, row_count).astype(np.intp)
    return feed.read(BatchIndex(rows))


def find_mismatch(
    feed: ArrayFeed,
    values: Array,
    port: Port,
    chosen: Normalization | None,
    stated: Normalization | None,
    stored: InputScaling | None,
) -> Mismatch | None:
    """Check `values`, which are sampled from the feed after its `chosen` normalization.

    `stated` is the model's own normalization, and `stored` the record of an earlier run.
    """
    origin = feed.column.origin
    mismatch = None
    if chosen and chosen.is_for_pixels:
        if not holds_pixels(feed.column, port):
            mismatch = _check_raw_pixels(feed, chosen)
    elif stated and stated.is_for_pixels and chosen and feed.column.has_values:
        mismatch = _check_normalized_pixels(origin, values, stated)
    if mismatch is None and port.tensor.quantization:
        mismatch = _check_quantized_range(origin, values, port)
    if mismatch is None and stored and chosen is stated and not holds_pixels(feed.column, port):
        mismatch = _check_training_statistics(origin, values, stored)
    return mismatch


def _check_raw_pixels(feed: ArrayFeed, normalization: Normalization) -> Mismatch | None:
    """Check that arrays which are scaled as pixels are not normalized already."""
    raw = sample_values(ArrayFeed(feed.column, feed.shape))
    is_whole_and_positive = raw.min() >= 0 and (raw == np.rint(raw)).all()
    if is_whole_and_positive or np.abs(raw).max() > 2 * MAX_NORMALIZED_VALUE:
        return None
    message = (
        f"{feed.column.origin} has values from {raw.min():.3g} to {raw.max():.3g}, but the scaling "
        f"({format_scaling(normalization.scaling)}) is for pixels from 0 to 255. Give the pixels, "
        "or say how to scale these arrays; --input-mean 0 --input-std 1 leaves them as they are"
    )
    return Mismatch(message, is_certain=True)


def _check_normalized_pixels(origin: str, values: Array, stated: Normalization) -> Mismatch | None:
    """Check that arrays with a scaling of their own end in the range that the model's gives."""
    low, high = compute_pixel_range(stated.scaling)
    margin = (high - low) / 2
    if low - margin <= values.min() and values.max() <= high + margin:
        return None
    message = (
        f"{_describe_range(origin, values)}, but the model takes {low:.3g} to {high:.3g}. To "
        "change the model's range, give pixels from 0 to 255 and --input-range"
    )
    return Mismatch(message, is_certain=True)


def _check_quantized_range(origin: str, values: Array, port: Port) -> Mismatch | None:
    """Check that a quantized input neither clips the values nor rounds them to a few levels."""
    low, high, step = quantized_bounds(port.tensor)
    clipped_share = float(np.mean((values < low - step) | (values > high + step)))
    if clipped_share > NOTABLE_CLIPPED_SHARE:
        message = (
            f"{clipped_share:.0%} of {origin} lies outside the range of the quantized input, "
            f"{low:.4g} to {high:.4g}, and is clipped. Only {port.tensor.dtype} data counts "
            f"as already quantized; scale other data with {SCALING_FLAGS}"
        )
        return Mismatch(message, is_certain=clipped_share > MAX_CLIPPED_SHARE)
    data_width = float(values.max()) - float(values.min())
    if 0 < data_width < MIN_QUANTIZATION_STEPS * step:
        message = (
            f"{_describe_range(origin, values)}, but the quantized input has steps of {step:.3g}. "
            f"Give {SCALING_FLAGS}"
        )
        return Mismatch(message, is_certain=True)
    return None


def _check_training_statistics(origin: str, values: Array, stored: InputScaling) -> Mismatch | None:
    """Check that the values have about the mean and deviation of the model's training data."""
    if not stored.data_std or values.size < MIN_COMPARED_VALUES:
        return None
    rms_distance = math.sqrt(np.mean((values.astype(np.float64) - stored.data_mean) ** 2))
    std = values.std()
    mean_shift = abs(values.mean() - stored.data_mean)
    is_too_wide = rms_distance > MAX_STD_RATIO * stored.data_std
    is_too_narrow = stored.data_std > MAX_STD_RATIO * std
    is_shifted = mean_shift > MAX_MEAN_SHIFT * min(std, stored.data_std)
    is_representative = len(values) >= MIN_COMPARED_ROWS and std > 0
    if is_too_wide or (is_representative and (is_too_narrow or is_shifted)):
        message = (
            f"{_describe_range(origin, values)}, but the model was trained on values around "
            f"{stored.data_mean:.3g} with a deviation of {stored.data_std:.3g}. If the data is "
            "scaled already, give --input-mean 0 --input-std 1"
        )
        return Mismatch(message, is_certain=False)
    return None


def _describe_range(origin: str, values: Array) -> str:
    return f"{origin} goes in as {float(values.min()):.3g} to {float(values.max()):.3g}"
