"""The feed of an audio input, which takes a waveform or a front end's features."""

from typing import NamedTuple

import numpy as np

from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array
from ..feed import BatchIndex
from ..ports import Port, squeeze_shape
from ..scaling import Scaling
from ..windows import WindowFeed
from .frontends.base import SAMPLE_RATE
from .frontends.registry import FeatureLayout, choose_frontend
from .mixing import LONE_NOISE_SHARE, AudioMixer, compute_rms
from .waveforms import AudioColumn, DecodedClips

# A model input beyond these limits is taken for features, not a waveform.
MIN_WAVEFORM_FRAMES = 256
MAX_CHANNELS = 2
_LEAD_STEP = 320  # A multiple of every front end's hop.

_FEATURES_ADVICE = (
    "If it takes features, give --frontend mfcc or micro, or else compute them as your app does "
    "and give them as arrays, or with Data.from_samples"
)


class AudioLayout(NamedTuple):
    """The audio that a model takes for one sample."""

    sample_rate: int
    stride: int  # The audio samples that a call of a streaming model moves on by.
    channels: int = 1
    is_channels_first: bool = False
    features: FeatureLayout | None = None
    calls: int = 1  # A streaming model gets several.
    warm_up: int = 0  # The first of those, which take the audio before the sample's window.

    def count_samples(self, calls: int) -> int:
        """Return the length of the audio for this many consecutive calls."""
        if self.features:
            return self.features.frontend.count_samples(calls * self.features.frames)
        return calls * self.stride


def describe_audio_input(
    origin: str, port: Port, sample_rate: int | None, frontend: str | None
) -> AudioLayout:
    """Return how audio fills an input, or raise an error that says what is missing."""
    if frontend:
        if sample_rate not in (None, SAMPLE_RATE):
            raise DataError(f"--frontend {frontend} takes {SAMPLE_RATE} Hz, not {sample_rate}")
        features = choose_frontend(frontend, port)
        return AudioLayout(SAMPLE_RATE, features.frames * features.frontend.hop, features=features)
    sizes = squeeze_shape(port.sample_shape)
    length = max(sizes, default=1)
    channels = min(sizes) if len(sizes) > 1 else 1
    model_input = f"the input '{port.name}' is {format_shape(port.shape)}"
    if len(sizes) > 2 or channels > MAX_CHANNELS or length < MIN_WAVEFORM_FRAMES:
        raise DataError(f"{origin} holds audio, but {model_input}. {_FEATURES_ADVICE}")
    if not sample_rate:
        raise DataError(
            f"{origin} holds audio, and {model_input}. If that is a waveform, give its "
            f"--sample-rate, since the model does not state it. {_FEATURES_ADVICE}"
        )
    if port.dtype.kind != "f" and port.dtype != np.int16:
        raise DataError(f"audio needs an input of real numbers or int16, not {port.dtype}")
    return AudioLayout(sample_rate, length, channels, sizes[0] == channels)


class AudioFeed(WindowFeed):
    """A feed that takes one window from each clip. A streaming model's window is several calls.

    If the batch has `parts`, those select the windows. Otherwise the window is random under
    augmentation, and else the loudest.
    """

    column: AudioColumn

    def __init__(
        self,
        column: AudioColumn,
        port: Port,
        layout: AudioLayout,
        scaling: Scaling | None,
        noise: AudioColumn | None,
    ) -> None:
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        self.layout = layout
        window = layout.count_samples(layout.calls - layout.warm_up)
        self._clips = DecodedClips(column, layout.sample_rate, layout.channels, window)
        # On a device, a front end has adapted to the noise before a window begins.
        is_adaptive = layout.features is not None and layout.features.frontend.is_causal
        self._lead = layout.warm_up * layout.stride
        if is_adaptive and layout.calls == 1:
            self._lead = SAMPLE_RATE
        self._mixer = AudioMixer(noise, layout.sample_rate, layout.channels, window, self._lead)
        self.resident_bytes = self._clips.resident_bytes
        self.set_windows(window, self._clips.lengths)

    @property
    def has_short_clips(self) -> bool:
        """Whether most clips are about one window long or shorter, as spoken words are."""
        assert self.part_counts is not None
        return bool(np.mean(self.part_counts == 1) > 0.5)

    def digest(self) -> str:
        digest = f"{self.column.digest()} at {self.layout.sample_rate} Hz"
        if self.layout.features:
            digest += f" through {self.layout.features.frontend.name}"
        if self._mixer.noise:
            digest += f" with the noise {self._mixer.noise.digest()}"
        return digest

    def get_time(self, row: int, frame: float) -> float:
        return round(frame / self.layout.sample_rate, 2)

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for position, (row, sample) in enumerate(zip(batch.rows.tolist(), out, strict=True)):
            values = self._convert(self._read_window(batch, position, row))
            np.copyto(sample, values.reshape(sample.shape), casting="unsafe")
        if self.scaling:
            self.scaling.apply(out, out)

    def _read_window(self, batch: BatchIndex, position: int, row: int) -> Array:
        """Return the audio for the sample at this position in the batch, after any lead-in."""
        clips, mixer = self._clips, self._mixer
        if batch.parts is not None:
            start = int(batch.parts[position]) * self.hop
            lead = min(start, self._lead) // _LEAD_STEP * _LEAD_STEP
            return clips.read_window(row, start - lead, lead + self.window)
        length = int(clips.lengths[row])
        last_start = max(0, length - self.window)
        offset = batch.draw_augmentation(row).window_offset
        start = min(int(clips.loudest_starts[row]), last_start)
        if offset is not None:
            start = round(offset * last_start)
        if not (batch.augmentation and batch.augmentation.mixes_audio):
            return clips.read_window(row, start, self.window)

        rng = batch.augmentation.make_audio_rng(row)
        replaceable = self.column.may_be_lone_noise
        if replaceable is not None and replaceable[row] and rng.random() < LONE_NOISE_SHARE:
            return mixer.draw_lone_noise(rng)
        assert self.part_counts is not None
        if self.part_counts[row] == 1:
            return mixer.add_noise(*mixer.place(clips.read_window(row, 0, length), rng), rng)
        window = clips.read_window(row, start, self.window)
        # A long clip may be of rain, which synthetic noise is like.
        if mixer.noise is None:
            return window
        return mixer.add_noise(window, compute_rms(window), rng)

    def _convert(self, audio: Array) -> Array:
        """Return a window of audio as the model's calls take it, one after another."""
        calls = self.layout.calls
        if (missing := self.layout.count_samples(calls) - len(audio)) > 0:
            audio = np.pad(audio, [(missing, 0), (0, 0)])  # A warm-up on silence.
        if features := self.layout.features:
            values = features.frontend.compute(audio[:, 0])[-calls * features.frames :]
            is_transposed = features.is_transposed
        else:
            values = audio
            is_transposed = self.layout.is_channels_first
            if self.dtype == np.int16:
                values = np.rint(audio.clip(-1, 1) * np.iinfo(np.int16).max)
        by_call = values.reshape(calls, -1, values.shape[1])
        return by_call.swapaxes(1, 2) if is_transposed else by_call
