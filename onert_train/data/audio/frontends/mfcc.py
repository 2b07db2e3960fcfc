"""The mel-frequency cepstral coefficients of MLPerf Tiny's keyword spotter.

Banbury et al. 2021, "MLPerf Tiny Benchmark".
"""

import numpy as np

from ....kernels.arrays import Array
from .base import FFT_LENGTH, FRAME_LENGTH, NUM_BANDS, Frontend, make_mel_filters, split_into_frames

_FREQUENCY_RANGE = (20, 4000)
_LOG_OFFSET = 1e-6


class MfccFrontend(Frontend):
    """Computes what `tf.signal` does, after dividing the audio by its highest value."""

    name = "mfcc"
    hop = 320
    is_causal = False

    def __init__(self, num_features: int) -> None:
        self.num_features = num_features
        self._hann = np.hanning(FRAME_LENGTH + 1)[:-1]
        self._filters = make_mel_filters(*_FREQUENCY_RANGE)
        angles = np.outer(np.arange(NUM_BANDS) + 0.5, np.arange(num_features)) * np.pi / NUM_BANDS
        self._cosines = np.cos(angles) * np.sqrt(2 / NUM_BANDS)

    def compute(self, waveform: Array) -> Array:
        peak = waveform.max()
        frames = split_into_frames(waveform / peak if peak > 0 else waveform, self.hop)
        magnitudes = abs(np.fft.rfft(frames * self._hann, FFT_LENGTH))
        return np.asarray(np.log(magnitudes @ self._filters + _LOG_OFFSET) @ self._cosines)
