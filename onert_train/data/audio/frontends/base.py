"""`Frontend`, and the mel scale that front ends share."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ....kernels.arrays import Array

SAMPLE_RATE = 16_000
FRAME_LENGTH = 480  # 30 ms.
FFT_LENGTH = 512
NUM_BANDS = 40


class Frontend:
    """Turns mono audio into a row of features for each frame of `FRAME_LENGTH` samples."""

    name: str  # The value of `--frontend` that selects it for any model.
    hop: int  # The samples from one frame to the next.
    num_features: int
    is_causal: ClassVar[bool] = True  # Whether a frame's features ignore later audio.

    def compute(self, waveform: Array) -> Array:
        """Return the features of a waveform from -1 to 1, as (frames, features)."""
        raise NotImplementedError

    def count_samples(self, frames: int) -> int:
        """Return the length of the audio that gives this many frames."""
        return FRAME_LENGTH + (frames - 1) * self.hop


def split_into_frames(waveform: Array, hop: int) -> Array:
    return np.lib.stride_tricks.sliding_window_view(waveform, FRAME_LENGTH)[::hop]


def to_mel(hertz: ArrayLike) -> Array:
    return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))


def make_mel_filters(lowest: float, highest: float) -> Array:
    """Return triangular filters between these frequencies, as (FFT bins, bands)."""
    mels = to_mel(np.fft.rfftfreq(FFT_LENGTH, 1 / SAMPLE_RATE))
    edges, spacing = np.linspace(to_mel(lowest), to_mel(highest), NUM_BANDS + 2, retstep=True)
    return np.asarray((1 - abs(mels[:, None] - edges[1:-1]) / spacing).clip(0))
