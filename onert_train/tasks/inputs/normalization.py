"""Choosing an input's normalization, `(x - mean) / std`.

It comes from the user's options, or else from the model file: what an earlier run stored, the
TFLite metadata, a rescaling in the graph, the exporter's convention, or the input's quantization.
The kind of data matters (image files, or the type of an array), but its values never do.

A `Port` is an input of the model, and a `Column` holds its data for all samples.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...analysis.model_info import ModelInfo
from ...analysis.preprocessing import find_pixel_convention, suggest_input_range
from ...data.columns import Column
from ...data.dataset import DataOptions
from ...data.image.column import ImageColumn, find_image_layout
from ...data.ports import Port, squeeze_shape
from ...data.scaling import ChannelValues, Scaling, make_dequantizing_scaling, make_scaling
from ...data.sensors.column import RecordingColumn
from ...errors import DataError, ModelError
from ...graph.activation_ranges import quantized_bounds
from ...kernels.arrays import Array
from ...messages import Notifier
from ...settings import INPUT_RANGES
from ...state import ModelState

SCALING_FLAGS = "--input-range, or --input-mean and --input-std"

MIN_IMAGE_SIDE = 8  # An input with a shorter side is not taken for an image.
# Normalized pixels stay below this. A mean or std above it is therefore meant for 0..255.
MAX_NORMALIZED_VALUE = 3

# The metadata's normalization is used for an 8-bit input only if the normalized pixel range and
# the quantized range overlap by more than these shares of each.
MIN_OVERLAP_OF_PIXEL_RANGE = 0.8
MIN_OVERLAP_OF_QUANTIZED_RANGE = 0.4

MAX_LISTED_CHANNELS = 4


class Normalization(NamedTuple):
    """An input's scaling, the values that it is for, and where it comes from."""

    scaling: Scaling
    is_for_pixels: bool  # Whether it takes pixels from 0 to 255, and so applies to image files.
    reason: str = ""  # It follows "scaled as" in a message. It is empty for the user's options.


def is_image_input(port: Port) -> bool:
    """Return whether an input has the shape of an image."""
    layout = find_image_layout(port.sample_shape)
    return layout is not None and min(layout[0][:2]) >= MIN_IMAGE_SIDE


def holds_pixels(column: Column, port: Port) -> bool:
    """Return whether a column is pixels by its type: image files, or uint8 arrays for an image."""
    return isinstance(column, ImageColumn) or (column.dtype == np.uint8 and is_image_input(port))


def find_stated_normalization(model: ModelInfo, port: Port) -> Normalization | None:
    """Return the normalization that the model file states for an input, if any."""
    state = model.state
    if not port.tensor.is_real:
        return None
    if stored := state.input_preprocessing(port.index).scaling:
        scaling = make_scaling(port, stored.mean, stored.std)
        return Normalization(scaling, stored.is_for_pixels, "the model was trained")

    stated = _read_metadata_normalization(state, port)
    convention = find_pixel_convention(model, port.index) if is_image_input(port) else None
    if convention and not stated:
        scaling = make_scaling(port, *INPUT_RANGES[convention.input_range])
        stated = Normalization(scaling, True, convention.reason)
    full_range = _find_quantized_pixel_range(port)
    if not (stated and stated.is_for_pixels and full_range):
        return stated
    is_needed = _applies_before_quantization(stated.scaling, full_range.scaling, port)
    return stated if is_needed else full_range


def _read_metadata_normalization(state: ModelState, port: Port) -> Normalization | None:
    with suppress(ModelError, DataError):  # Metadata that cannot be used is ignored.
        if mean_and_std := state.description.normalizations.get(port.index):
            is_image = find_image_layout(port.sample_shape) is not None
            scaling = make_scaling(port, *mean_and_std)
            return Normalization(scaling, is_image, "the model's metadata says")
    return None


def _find_quantized_pixel_range(port: Port) -> Normalization | None:
    """Return the scaling that maps pixels onto the 256 values of an 8-bit input."""
    tensor = port.tensor
    if not tensor.quantization or tensor.dtype.itemsize != 1:
        return None
    scaling = make_dequantizing_scaling(port, np.iinfo(tensor.dtype).min)
    return Normalization(scaling, True, f"the range of the {tensor.dtype} input implies")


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


def make_user_normalization(
    options: DataOptions, column: Column, port: Port
) -> Normalization | None:
    """Return the normalization in the user's options, which they gave for this column.

    With float arrays, options such as a mean and std of 0.5 are not in pixel units. They then say
    how to scale those arrays, and nothing about images.
    """
    if not (options.has_scaling and port.tensor.is_real):
        return None
    mean, std = options.mean, options.std
    if isinstance(column, RecordingColumn):
        mean, std = (_repeat_for_window(values, column, port) for values in (mean, std))
    scaling = make_scaling(port, mean, std)
    if holds_pixels(column, port) and scaling.std.max() < 1:
        for_pixels = Scaling(scaling.mean * 255, scaling.std * 255)
        raise DataError(
            f"{column.origin} holds pixels from 0 to 255, but {format_scaling(scaling)} are for "
            f"values from 0 to 1. Give {format_scaling(for_pixels)}, or an --input-range"
        )
    has_pixel_units = max(scaling.mean.max(), scaling.std.max()) > MAX_NORMALIZED_VALUE
    describes_pixels = options.has_pixel_range or (has_pixel_units and scaling.mean.min() >= 0)
    is_for_pixels = holds_pixels(column, port) or (
        describes_pixels and column.has_values and is_image_input(port)
    )
    return Normalization(scaling, bool(is_for_pixels))


def _repeat_for_window(values: ChannelValues, column: RecordingColumn, port: Port) -> ChannelValues:
    """Return a value for each channel as one for each element of a flat input."""
    channels = column.recordings[0].values.shape[1]
    sizes = squeeze_shape(port.sample_shape)
    if values is None or len(sizes) != 1 or not np.size(values) == channels > 1:
        return values
    return list(np.resize(values, sizes))


def choose_normalization(
    state: ModelState,
    column: Column,
    port: Port,
    user: Normalization | None,
    stated: Normalization | None,
) -> Normalization | None:
    """Return the normalization for a column, or None if it holds what the input takes already."""
    if not port.tensor.is_real or column.dtype.kind in "US":
        return None
    if holds_pixels(column, port):
        for candidate in user, stated, _find_quantized_pixel_range(port):
            if candidate and candidate.is_for_pixels:
                return candidate
        raise _make_unknown_range_error(state, column, port)
    if not column.has_values and stated and stated.is_for_pixels:
        return user  # A spectrogram or a window of readings only has the shape of an image.
    is_quantized = port.tensor.quantization and column.dtype == port.tensor.dtype
    if is_quantized and not user and stated and stated.is_for_pixels:
        return None
    return user or stated


def _make_unknown_range_error(state: ModelState, column: Column, port: Port) -> DataError:
    layout = find_image_layout(port.sample_shape)
    likeliest = suggest_input_range(state.graph, is_channels_first=bool(layout and layout[1]))
    others = ", ".join(name for name in INPUT_RANGES if name != likeliest)
    return DataError(
        f"{column.origin} holds pixels, but {state.name} does not say which range it takes. Give "
        f"the one that your app uses. The likeliest is --input-range {likeliest}; the others are "
        f"{others}"
    )


def report_normalization(
    column: Column, chosen: Normalization, stated: Normalization | None, notifier: Notifier
) -> None:
    """Tell the user of a scaling that comes from the file, or that overrides the file's."""
    text = format_scaling(chosen.scaling)
    if chosen.reason:
        if chosen.is_for_pixels:
            notifier.info(f"Pixels are scaled as {chosen.reason}: {text}.")
        elif chosen.scaling.mean.any() or (chosen.scaling.std != 1).any():
            notifier.info(f"{column.origin} is scaled as {chosen.reason}: {text}.")
    elif stated and stated.is_for_pixels and not chosen.is_for_pixels:
        notifier.info(
            f"The options scale these arrays only. For pixels, the model keeps "
            f"{format_scaling(stated.scaling)}."
        )
    elif stated and format_scaling(stated.scaling) != text:
        notifier.info(
            f"The model states {format_scaling(stated.scaling)}. This run uses {text}, and so will "
            "a file that it writes."
        )


def warn_of_damaged_metadata(state: ModelState, notifier: Notifier) -> None:
    with suppress(ModelError):
        if parse_error := state.description.parse_error:
            notifier.warn(f"{parse_error}. The scaling and labels that it states are not used.")
        if missing := state.description.missing_label_files:
            notifier.warn(
                f"the metadata of {state.name} names the label file {missing[0]}, which is not "
                "appended to it. The file may be cut short."
            )


def format_scaling(scaling: Scaling) -> str:
    return f"mean {_format_channels(scaling.mean)}, std {_format_channels(scaling.std)}"


def _format_channels(values: Array) -> str:
    """Join the values of the first few channels with commas."""
    text = ",".join(f"{value:g}" for value in np.ravel(values)[:MAX_LISTED_CHANNELS])
    if np.size(values) > MAX_LISTED_CHANNELS:
        text += ",..."
    return text
