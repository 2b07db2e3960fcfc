"""Chooses the front end that `--frontend` names, with the sizes of a model's input."""

import math
from typing import NamedTuple

from ....errors import DataError
from ....graph.ir import format_shape
from ...ports import Port, squeeze_shape
from .base import NUM_BANDS, Frontend
from .mfcc import MfccFrontend
from .micro import MicroFrontend10ms, MicroFrontend20ms

_FLAT_COEFFICIENTS = 10  # For a flat input, which does not show how many it takes.
_MICRO_SPEECH_FRAMES = 49


class FeatureLayout(NamedTuple):
    """How a front end fills one call of a model."""

    frontend: Frontend
    frames: int
    is_transposed: bool  # Whether the features are on the first axis, and time on the second.


def choose_frontend(name: str, port: Port) -> FeatureLayout:
    """Return the front end for an input that takes frames of features."""
    sizes = squeeze_shape(port.sample_shape) or (1,)
    num_features = NUM_BANDS
    if name == "mfcc":
        num_features = _FLAT_COEFFICIENTS
        if len(sizes) == 2:
            num_features = sizes[1] if sizes[1] <= NUM_BANDS else sizes[0]
    frames, remainder = divmod(math.prod(sizes), num_features)
    is_table = len(sizes) == 2 and num_features in sizes and num_features <= NUM_BANDS
    if remainder or not (is_table or len(sizes) == 1) or not port.tensor.is_real:
        count = f"up to {NUM_BANDS}" if name == "mfcc" else NUM_BANDS
        raise DataError(
            f"--frontend {name} gives frames of {count} features, but the input '{port.name}' is "
            f"{port.tensor.type_name} {format_shape(port.shape)}"
        )
    frontend: Frontend
    if name == "mfcc":
        frontend = MfccFrontend(num_features)
    elif name == "micro-20ms" or (name == "micro" and frames in (1, _MICRO_SPEECH_FRAMES)):
        frontend = MicroFrontend20ms()  # microWakeWord's first version takes one such frame a call.
    else:
        frontend = MicroFrontend10ms()
    return FeatureLayout(frontend, frames, is_table and sizes[1] != num_features)
