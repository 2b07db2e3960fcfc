"""tflite-micro's micro front end: a filter bank with noise reduction and automatic gain control.

Wang et al. 2017, "Trainable Frontend for Robust and Far-Field Keyword Spotting".
"""

import numpy as np

from ....errors import import_extra
from ....kernels.arrays import Array
from .base import NUM_BANDS, Frontend
from .micro_integers import compute_micro_features

_FULL_SCALE = 1 << 15
_FEATURE_SCALE = 1 / 25.6  # Its models take the library's integers times this.


def _to_int16(waveform: Array) -> Array:
    return np.asarray(np.rint(waveform * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1), np.int16)


class MicroFrontend10ms(Frontend):
    """A frame every 10 ms, as microWakeWord takes it, from the device's own C library."""

    name = "micro-10ms"
    hop = 160
    num_features = NUM_BANDS

    def __init__(self) -> None:
        self._library = import_extra("pymicro_features", "audio", "--frontend micro")

    def compute(self, waveform: Array) -> Array:
        frontend = self._library.MicroFrontend()
        chunks = _to_int16(waveform).reshape(-1, self.hop)
        frames = (frontend.process_samples(chunk.tobytes()).features for chunk in chunks)
        return np.array([features for features in frames if features])


class MicroFrontend20ms(Frontend):
    """A frame every 20 ms, as micro_speech takes it.

    The library's package has a fixed hop, and every other frame of it would not do, since each
    frame updates the noise estimate.
    """

    name = "micro-20ms"
    hop = 320
    num_features = NUM_BANDS

    def compute(self, waveform: Array) -> Array:
        return compute_micro_features(_to_int16(waveform), self.hop) * _FEATURE_SCALE
