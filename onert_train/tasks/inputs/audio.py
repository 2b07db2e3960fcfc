"""How audio feeds a model: its sample rate or front end, and a streaming model's time steps."""

import math

from ...data.audio.feed import AudioLayout, describe_audio_input
from ...data.audio.waveforms import AudioColumn
from ...data.dataset import DataOptions
from ...data.folders import AUDIO, filter_by_suffix
from ...data.ports import Port
from ...errors import DataError
from ...state import ModelState

# A streaming model with a sigmoid is scored by its highest output in this much audio. Another must
# give its answer at the end, and so gets no more than it can be expected to remember.
POOLED_SECONDS = 2
# The audio before that. A fresh state gives the same scores whatever is heard, and if one of them
# were the highest, no gradient would reach the word.
WARM_UP_SECONDS = 1.5
LAST_STEP_SECONDS = 1
_MAX_CALL_SECONDS = 0.25  # A stateful model with a longer input takes a whole window at once.


def choose_audio_layout(
    state: ModelState, port: Port, column: AudioColumn, options: DataOptions
) -> AudioLayout:
    """Return the layout of one call, from what the model's file states and the user's options."""
    stored = state.input_preprocessing(port.index)
    stated_rate = stored.sample_rate or state.description.sample_rates.get(port.index)
    if options.sample_rate and stated_rate and options.sample_rate != stated_rate:
        raise DataError(
            f"{state.name} takes audio at {stated_rate} Hz, but --sample-rate is "
            f"{options.sample_rate}. Leave that option out: audio files of any rate are resampled "
            "to the model's"
        )
    if options.frontend and stated_rate:
        raise DataError(f"{state.name} takes a waveform, so leave --frontend out")
    frontend: str | None = options.frontend
    if stored.frontend and stored.frontend.startswith(frontend or ""):  # "micro" fits either hop.
        frontend = stored.frontend
    return describe_audio_input(column.origin, port, stated_rate or options.sample_rate, frontend)


def count_stream_steps(layout: AudioLayout, is_pooled: bool) -> tuple[int, int]:
    """Return a stateful model's calls for a clip, and how many of them are only a warm-up.

    Both are 0 if it takes a clip at once.
    """
    if layout.stride > _MAX_CALL_SECONDS * layout.sample_rate:
        return 0, 0
    if layout.features and not layout.features.frontend.is_causal:
        raise DataError(
            f"--frontend {layout.features.frontend.name} needs a whole clip at once, but the model "
            "is a streaming one"
        )
    seconds = POOLED_SECONDS if is_pooled else LAST_STEP_SECONDS
    calls_per_second = layout.sample_rate / layout.stride
    warm_up = round(WARM_UP_SECONDS * calls_per_second) if is_pooled else 0
    return warm_up + math.ceil(seconds * calls_per_second), warm_up


def open_noise(column: AudioColumn, options: DataOptions) -> AudioColumn | None:
    """Return the audio of `--noise`, or else the noise that the clips came with."""
    if options.noise is None:
        return column.noise
    files = options.list_noise_files()
    AUDIO.require_supported(files)
    if not (clips := filter_by_suffix(files, AUDIO.suffixes)):
        raise DataError(f"--noise takes a folder of audio files, but {options.noise} has none")
    return AudioColumn(options.noise, clips)
