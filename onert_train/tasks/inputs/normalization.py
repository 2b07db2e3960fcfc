"""Choosing an input's normalization, `(x - mean) / std`, when the user has not given one.

The first choice is the scaling that an earlier training run stored in the model file. For images,
the next are the input's quantization, the TFLite metadata and the convention of the architecture.

A `Port` is an input of the model. A column holds its data for all samples, and a feed reads that
column in batches, scaled as the model gets them.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...analysis.model_info import ModelInfo
from ...circle.dataset_metadata import InputScaling
from ...data.arrays.feed import ArrayFeed
from ...data.columns import Column
from ...data.feed import BatchIndex
from ...data.image.column import ImageColumn
from ...data.ports import Port, squeeze_shape
from ...data.scaling import Scaling, make_dequantizing_scaling, make_scaling
from ...errors import DataError, ModelError
from ...graph.activation_ranges import quantized_bounds
from ...graph.ops import get_op_def
from ...graph.ops.arithmetic import Broadcasting
from ...kernels.arrays import Array
from ...messages import Notifier
from ...state import ModelState

SCALING_FLAGS = "--input-range, or --input-mean and --input-std"

# How much of a column `sample_values` reads.
MAX_SAMPLED_VALUES = 1 << 18
MIN_SAMPLED_ROWS = 4
MAX_SAMPLED_ROWS = 256
MAX_SAMPLED_IMAGES = 16

# The metadata's normalization is used for an 8-bit input only if the normalized pixel range and
# the quantized range overlap by more than these shares of each.
MIN_OVERLAP_OF_PIXEL_RANGE = 0.8
MIN_OVERLAP_OF_QUANTIZED_RANGE = 0.4

MAX_LISTED_CHANNELS = 4


class ExpectedScaling(NamedTuple):
    """What a model file says about the scaling of one input. At most one scaling is set."""

    stored: InputScaling | None = None  # Recorded by an earlier training run.
    for_pixels: Scaling | None = None  # From the TFLite metadata or the architecture's convention.
    architecture: str | None = None  # The architecture's name, if `for_pixels` is its convention.

    @property
    def is_known(self) -> bool:
        """Whether the model says anything about this input's scaling."""
        return self.stored is not None or self.for_pixels is not None


def find_expected_scaling(model: ModelInfo, port: Port) -> ExpectedScaling:
    """Return what the model's stored scaling, metadata or architecture says about an input."""
    state = model.state
    if stored := state.input_scaling(port.index):
        return ExpectedScaling(stored=stored)
    with suppress(ModelError, DataError):  # Metadata that cannot be used is ignored.
        if normalization := state.description.normalizations.get(port.index):
            return ExpectedScaling(for_pixels=make_scaling(port, *normalization))
    if _is_yolo_without_preprocessing(model, port):
        return ExpectedScaling(for_pixels=make_scaling(port, mean=0, std=255), architecture="YOLO")
    return ExpectedScaling()


def _is_yolo_without_preprocessing(model: ModelInfo, port: Port) -> bool:
    """Return whether this is the float input of a YOLO detector that does not scale it itself.

    Such a model takes pixels from 0 to 1, and its file does not say so.
    """
    detector = model.detector
    if detector is None or detector.box_encoding or port.tensor.quantization:
        return False
    # An arithmetic operator such as Mul or Sub on the input is taken to be its scaling.
    consumers = model.state.graph.consumers[port.index]
    return not any(get_op_def(operation).is_a(Broadcasting) for operation, _ in consumers)


def warn_of_damaged_metadata(state: ModelState, notifier: Notifier) -> None:
    with suppress(ModelError):
        if parse_error := state.description.parse_error:
            notifier.warn(f"{parse_error}. The scaling and labels that it states are not used.")


def choose_image_scaling(
    port: Port, expected: ExpectedScaling, notifier: Notifier
) -> Scaling | None:
    """Choose and report the scaling of pixels. None means that they go in as 0 to 255."""
    if expected.stored:
        scaling = make_scaling(port, expected.stored.mean, expected.stored.std)
        notifier.info(f"Pixels are scaled as the model was trained: {_format_scaling(scaling)}.")
        return scaling

    tensor = port.tensor
    normalization = expected.for_pixels
    if tensor.quantization and tensor.dtype.itemsize == 1:
        full_range = make_dequantizing_scaling(port, np.iinfo(tensor.dtype).min)
        if not (normalization and _applies_before_quantization(normalization, full_range, port)):
            notifier.info(
                f"Pixels 0..255 span the {tensor.dtype} range of the input '{port.name}'."
            )
            return full_range

    if normalization:
        reason = "the model's metadata says"
        if expected.architecture:
            reason = f"{expected.architecture} expects"
        notifier.info(f"Pixels are normalised as {reason}: {_format_scaling(normalization)}.")
    elif tensor.is_real:
        notifier.info(
            f"Pixels go in as 0..255. If the model expects another range, give {SCALING_FLAGS}."
        )
    return normalization


def _applies_before_quantization(normalization: Scaling, full_range: Scaling, port: Port) -> bool:
    """Return whether pixels should get the metadata's normalization and then be quantized.

    The alternative is `full_range`, which maps 0..255 onto the input's 256 quantized values. It is
    used if the normalized pixels do not fit the quantized range, as when the metadata describes
    the float source model, or if the two scalings agree to within two quantization steps.
    """
    low, high = compute_pixel_range(normalization)
    bounds = quantized_bounds(port.tensor)
    overlap = min(high, bounds.high) - max(low, bounds.low)
    pixels_fit = overlap > MIN_OVERLAP_OF_PIXEL_RANGE * (high - low)
    range_is_used = overlap > MIN_OVERLAP_OF_QUANTIZED_RANGE * (bounds.high - bounds.low)
    differences = [
        _scale_pixel(pixel, normalization) - _scale_pixel(pixel, full_range) for pixel in (0, 255)
    ]
    return pixels_fit and range_is_used and np.abs(differences).max() > 2 * bounds.step


def compute_pixel_range(scaling: Scaling) -> tuple[float, float]:
    """Return the lowest and the highest value that pixels from 0 to 255 have after scaling."""
    extremes = [_scale_pixel(pixel, scaling) for pixel in (0, 255)]
    return float(np.min(extremes)), float(np.max(extremes))


def _scale_pixel(pixel: int, scaling: Scaling) -> Array:
    return np.asarray((pixel - scaling.mean) / scaling.std)


def choose_array_scaling(
    column: Column, port: Port, stored: InputScaling | None, notifier: Notifier
) -> Scaling | None:
    """Return the model's stored scaling for a column of arrays, unless it looks scaled already."""
    is_text = column.dtype.kind in "US"
    if not stored or is_text:
        return None
    scaling = make_scaling(port, stored.mean, stored.std)
    if _looks_scaled(column, port, stored, scaling):
        notifier.info(f"{column.origin} looks scaled already, and goes in as it is.")
        return None
    is_identity = not scaling.mean.any() and (scaling.std == 1).all()
    if not is_identity:
        notifier.info(
            f"{column.origin} is scaled as the model was trained: {_format_scaling(scaling)}."
        )
    return scaling


def _looks_scaled(column: Column, port: Port, stored: InputScaling, scaling: Scaling) -> bool:
    """Return whether a column resembles the scaled training data more without `scaling`."""
    is_quantized = port.tensor.quantization and column.dtype == port.tensor.dtype
    if column.dtype.kind != "f" and not is_quantized:
        return False
    if not column.shape or len(column) == 0:
        return False
    if squeeze_shape(column.shape[1:]) != squeeze_shape(port.sample_shape):
        return False
    # Blank samples, such as a camera's first frame, say nothing about their range.
    if np.ptp(sample_values(ArrayFeed(column, port.sample_shape))) == 0:
        return False

    def compute_negative_log_likelihood(candidate: Scaling | None) -> float:
        """Score the values scaled by `candidate` under a Gaussian fitted to the training data."""
        values = sample_values(ArrayFeed(column, port.sample_shape, np.float32, candidate))
        z_scores = (values.astype(np.float64) - stored.data_mean) / (stored.data_std or 1)
        # Dividing by `std` changes the density by that factor.
        log_std = np.log(np.abs(candidate.std)).mean() if candidate else 0
        return float(np.mean(z_scores**2) / 2 + log_std)

    unscaled = make_dequantizing_scaling(port) if is_quantized else None
    return compute_negative_log_likelihood(unscaled) < compute_negative_log_likelihood(scaling)


def sample_values(feed: ArrayFeed) -> Array:
    """Return a few evenly spaced samples of a feed, as the model gets them."""
    sample_size = max(1, math.prod(feed.shape))
    max_rows = MAX_SAMPLED_IMAGES if feed.is_augmented else MAX_SAMPLED_ROWS
    row_budget = max(MIN_SAMPLED_ROWS, MAX_SAMPLED_VALUES // sample_size)
    row_count = min(len(feed.column), max_rows, row_budget)
    rows = np.linspace(0, len(feed.column) - 1, row_count).astype(np.intp)
    return feed.read(BatchIndex(rows))


def make_scaling_record(feed: ArrayFeed, values: Array) -> InputScaling:
    """Return what a model file stores about a feed: its scaling, and statistics of its `values`."""
    mean, std = feed.scaling or (0.0, 1.0)
    return InputScaling(
        mean=tuple(np.ravel(mean).tolist()),
        std=tuple(np.ravel(std).tolist()),
        data_mean=float(f"{values.mean():.4g}"),
        data_std=float(f"{values.std():.4g}"),
        is_image=isinstance(feed.column, ImageColumn),
    )


def report_scaling_change(
    port: Port, old: InputScaling, new: InputScaling, notifier: Notifier
) -> None:
    """Tell the user if this run replaces the model's stored scaling with a different one."""
    if old.mean == new.mean and old.std == new.std:
        return
    old_text = _format_scaling(make_scaling(port, old.mean, old.std))
    new_text = _format_scaling(make_scaling(port, new.mean, new.std))
    notifier.info(
        f"The model remembers {old_text}. This run uses {new_text}, and so will a file that it "
        "writes."
    )


def _format_scaling(scaling: Scaling) -> str:
    return f"mean {_format_channels(scaling.mean)}, std {_format_channels(scaling.std)}"


def _format_channels(values: Array) -> str:
    """Join the values of the first few channels with commas."""
    text = ",".join(f"{value:g}" for value in np.ravel(values)[:MAX_LISTED_CHANNELS])
    if np.size(values) > MAX_LISTED_CHANNELS:
        text += ",..."
    return text
