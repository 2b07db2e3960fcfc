"""Heuristics that detect input data in the wrong range, which usually means a wrong scaling.

Each check returns the text of a warning, or None if the values look right.
"""

import math

import numpy as np

from ...circle.dataset_metadata import InputScaling
from ...data.arrays.feed import ArrayFeed
from ...data.ports import Port
from ...data.scaling import Scaling
from ...graph.activation_ranges import quantized_bounds
from ...kernels.arrays import Array
from .normalization import SCALING_FLAGS, ExpectedScaling, compute_pixel_range

# For a quantized input.
MAX_CLIPPED_SHARE = 0.05
MIN_QUANTIZATION_STEPS = 4  # The data's range must span this many steps.

# For an input with a known pixel range: values in 0..1 are suspect if that range is wider.
MAX_WIDTH_FOR_UNIT_DATA = 1.5

# For the comparison with the statistics of the training data.
MAX_STD_RATIO = 10
MAX_MEAN_SHIFT = 1.5  # In standard deviations.
MIN_COMPARED_VALUES = 33
MIN_COMPARED_ROWS = 4  # With fewer samples, only values that are far too large are reported.


def describe_range_mismatch(
    feed: ArrayFeed, values: Array, port: Port, expected: ExpectedScaling
) -> str | None:
    """Return a warning if `values`, sampled from the feed, are clearly wrong for this input."""
    origin = feed.column.origin
    warning = None
    if port.tensor.quantization:
        warning = _check_quantized_range(origin, values, port)
    elif expected.for_pixels and feed.scaling is not expected.for_pixels:
        source = expected.architecture or "the model's metadata"
        warning = _check_pixel_range(origin, values, expected.for_pixels, source)
    if warning is None and expected.stored:
        warning = _check_training_statistics(origin, values, expected.stored)
    return warning


def _check_quantized_range(origin: str, values: Array, port: Port) -> str | None:
    """Check that a quantized input neither clips the values nor rounds them to a few levels."""
    low, high, step = quantized_bounds(port.tensor)
    clipped_share = np.mean((values < low - step) | (values > high + step))
    if clipped_share > MAX_CLIPPED_SHARE:
        return (
            f"{clipped_share:.0%} of {origin} lies outside the range of the quantized input, "
            f"{low:.4g} to {high:.4g}, and is clipped. Only {port.tensor.dtype} data counts "
            f"as already quantized; scale other data with {SCALING_FLAGS}."
        )
    data_width = float(values.max()) - float(values.min())
    if 0 < data_width < MIN_QUANTIZATION_STEPS * step:
        return (
            f"{_describe_range(origin, values)}, but the quantized input has steps of {step:.3g}. "
            f"Check {SCALING_FLAGS}."
        )
    return None


def _check_pixel_range(
    origin: str, values: Array, normalization: Scaling, source: str
) -> str | None:
    """Check that the values could be pixels after the normalization that `source` prescribes."""
    low, high = compute_pixel_range(normalization)
    data_low, data_high = float(values.min()), float(values.max())
    tolerance = (high - low) / 10
    is_too_narrow = 0 <= data_low < data_high <= 1 and high - low > MAX_WIDTH_FOR_UNIT_DATA
    is_outside = data_low < low - tolerance or data_high > high + tolerance
    if not (is_too_narrow or is_outside):
        return None
    mean = ",".join(f"{value:g}" for value in np.ravel(normalization.mean))
    std = ",".join(f"{value:g}" for value in np.ravel(normalization.std))
    return (
        f"{_describe_range(origin, values)}, but {source} expects {low:.3g} to {high:.3g}. "
        f"For pixels from 0 to 255, give --input-mean {mean} --input-std {std}."
    )


def _check_training_statistics(origin: str, values: Array, stored: InputScaling) -> str | None:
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
        return (
            f"{_describe_range(origin, values)}, but the model was trained on values around "
            f"{stored.data_mean:.3g} with a deviation of {stored.data_std:.3g}. "
            f"Check {SCALING_FLAGS}."
        )
    return None


def _describe_range(origin: str, values: Array) -> str:
    return f"{origin} goes in as {float(values.min()):.3g} to {float(values.max()):.3g}"
