"""Audio augmentation: a clip at a random speed, place and level, with noise mixed in.

Audio here is an array of shape (frames, channels), with values from -1 to 1.
"""

from functools import cached_property

import numpy as np

from ...kernels.arrays import Array
from .waveforms import AudioColumn, DecodedClips

MAX_SPEED_CHANGE = 0.1
MAX_CUT_SHARE = 0.1  # Of the window, by which a clip that fills it may stick out.
GAIN_RANGE = (-15, 10)  # In decibels, as are the next two.
SNR_RANGE = (0, 30)
LONE_NOISE_LEVELS = (-60, -15)  # Relative to full scale.
CLEAN_SHARE = 0.15  # The clips that get no noise.
LONE_NOISE_SHARE = 0.15  # The clips of a background class that noise replaces.

_SPECTRUM_POINTS = 8  # At which synthetic noise has a random gain.
_MAX_HARMONICS = 8


def compute_rms(audio: Array) -> float:
    return float(np.sqrt(np.mean(np.square(audio))))


def _from_decibels(level: float) -> float:
    return float(10 ** (level / 20))


def _draw_curve(rng: np.random.Generator, points: int, length: int) -> Array:
    """Return a line through a few values from the standard normal distribution."""
    return np.interp(np.linspace(0, points - 1, length), np.arange(points), rng.normal(size=points))


def synthesize_noise(rng: np.random.Generator, length: int, sample_rate: int) -> Array:
    """Return hiss, rumble or a gliding tone, which is steady or comes in bursts."""
    points = 2 + int(rng.integers(1 + 15 * length // sample_rate))
    if rng.random() < 0.25:
        pitch = np.exp(
            rng.uniform(np.log(50), np.log(1500)) + 0.1 * _draw_curve(rng, points, length)
        )
        cycles = np.cumsum(pitch / sample_rate) % 1
        harmonics = np.arange(1, _MAX_HARMONICS + 1)
        period = np.sin(np.outer(np.linspace(0, 2 * np.pi, 1025), harmonics))
        noise = (period @ rng.exponential(size=_MAX_HARMONICS))[(cycles * 1024).astype(np.intp)]
    else:
        size = 1 << (length - 1).bit_length()
        octaves = np.log2(np.fft.rfftfreq(size, 1 / sample_rate).clip(50))
        knots = np.linspace(octaves[0], octaves[-1], _SPECTRUM_POINTS)
        # The slope goes from that of brown noise to a little above that of white noise.
        gains = np.exp(rng.uniform(-0.7, 0.1) * knots + 0.5 * rng.normal(size=_SPECTRUM_POINTS))
        phases = rng.standard_normal(2 * len(octaves)).view(np.complex128)
        noise = np.fft.irfft(np.interp(octaves, knots, gains) * phases)[:length]
    if rng.random() < 0.5:
        noise = noise * np.exp(rng.uniform(0, 2) * _draw_curve(rng, points, length))
    return np.asarray(noise[:, None], np.float32)


class AudioMixer:
    """Makes training windows from clips, and from recorded noise or else synthetic noise."""

    def __init__(
        self, noise: AudioColumn | None, sample_rate: int, channels: int, window: int, lead: int
    ) -> None:
        """Half of the noisy windows begin with `lead` more frames of their noise."""
        self._lead = lead
        self.noise = noise
        self._sample_rate = sample_rate
        self._channels = channels
        self._window = window

    @cached_property
    def _noise_clips(self) -> DecodedClips:
        """The decoded noise. Only the feed of the training data ever needs it."""
        assert self.noise is not None
        return DecodedClips(self.noise, self._sample_rate, self._channels, self._window)

    def place(self, clip: Array, rng: np.random.Generator) -> tuple[Array, float]:
        """Return a window with a short clip in it, and the clip's root mean square there."""
        speed = 1 + MAX_SPEED_CHANGE * rng.uniform(-1, 1)
        times = np.arange(0, len(clip), speed)
        clip = np.column_stack([np.interp(times, np.arange(len(clip)), x) for x in clip.T])
        peak = max(float(abs(clip).max()), float(np.finfo(np.float32).eps))
        clip *= min(_from_decibels(rng.uniform(*GAIN_RANGE)), 1 / peak)
        slack = self._window - len(clip)
        margin = max(0, int(MAX_CUT_SHARE * self._window) - abs(slack) // 2)
        start = int(rng.integers(min(0, slack) - margin, max(0, slack) + margin + 1))
        window = np.zeros((self._window, self._channels), np.float32)
        visible = clip[max(0, -start) : self._window - start]
        window[max(0, start) :][: len(visible)] = visible
        return window, compute_rms(clip)

    def add_noise(self, window: Array, signal_rms: float, rng: np.random.Generator) -> Array:
        """Return most windows with noise at a random signal-to-noise ratio."""
        if rng.random() < CLEAN_SHARE:
            return window
        noise = self._draw_noise(rng, signal_rms / _from_decibels(rng.uniform(*SNR_RANGE)))
        return self._prepend_lead(window + noise, noise, rng)

    def draw_lone_noise(self, rng: np.random.Generator) -> Array:
        """Return a window of noise alone or, as often as a clip stays clean, of silence."""
        window = np.zeros((self._window, self._channels), np.float32)
        if rng.random() >= CLEAN_SHARE:
            window += self._draw_noise(rng, _from_decibels(rng.uniform(*LONE_NOISE_LEVELS)))
        return self._prepend_lead(window, window, rng)

    def _prepend_lead(self, window: Array, noise: Array, rng: np.random.Generator) -> Array:
        if self._lead and rng.random() < 0.5:
            window = np.concatenate([np.resize(noise, (self._lead, self._channels))[::-1], window])
        return window.clip(-1, 1)

    def _draw_noise(self, rng: np.random.Generator, rms: float) -> Array:
        if self.noise is None:
            noise = synthesize_noise(rng, self._window, self._sample_rate)
        else:
            row = int(rng.integers(len(self.noise)))
            length = int(self._noise_clips.lengths[row])
            start = int(rng.integers(max(0, length - self._window) + 1))
            noise = self._noise_clips.read_window(row, start, min(length, self._window))
            noise = np.resize(noise, (self._window, self._channels))  # A short one repeats.
        return noise * (rms / (compute_rms(noise) or 1))
