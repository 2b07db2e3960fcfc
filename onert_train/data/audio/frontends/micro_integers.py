"""The micro front end's fixed-point arithmetic, for any hop.

Its rounding decides the features of quiet bands, so floats would not give the device's values.
Complex numbers here have whole parts, which float64 holds exactly.
"""

import numpy as np

from ....kernels.arrays import Array
from .base import FFT_LENGTH, FRAME_LENGTH, NUM_BANDS, make_mel_filters, split_into_frames

_ONE = 32767  # In the FFT's 16 bits.
_WEIGHT_BITS = 12  # Of the window and the filters.
_HANN = 0.5 - 0.5 * np.cos(2 * np.pi * (np.arange(FRAME_LENGTH) + 0.5) / FRAME_LENGTH)
_WINDOW = np.floor(_HANN * 2**_WEIGHT_BITS + 0.5).astype(np.int64)
_FILTERS = np.floor(make_mel_filters(125, 7500) * 2**_WEIGHT_BITS + 0.5)
_FILTERS[:5] = 0  # The library starts at the bin after that of 125 Hz.

_NOISE_BITS = 14
_ESTIMATE_BITS = 10
_SMOOTHING = (np.resize([0.025, 0.06], NUM_BANDS) * 2**_NOISE_BITS).astype(np.int64)
_MIN_SIGNAL = int(0.05 * 2**_NOISE_BITS)

_CORRECTION_BITS = 3  # Undoes the FFT's scaling.
_GAIN_BITS = 21
_GAIN_OFFSET = 80
_GAIN_STRENGTH = 0.95
_SNR_BITS = 12
_OUTPUT_BITS = 6


def compute_micro_features(samples: Array, hop: int) -> Array:
    """Return the library's features of int16 audio, to within 1, as (frames, bands)."""
    frames = split_into_frames(samples.astype(np.int64), hop) * _WINDOW >> _WEIGHT_BITS
    shifts = (15 - _count_bits(abs(frames).max(axis=1, keepdims=True))).clip(0)
    spectra = _compute_real_fft(np.pad(frames << shifts, [(0, 0), (0, FFT_LENGTH - FRAME_LENGTH)]))
    energies = (spectra.real**2 + spectra.imag**2) @ _FILTERS
    signal = np.rint(np.sqrt(energies)).astype(np.int64) >> shifts

    noise = _estimate_noise(signal)
    signal = np.maximum(
        ((signal << _ESTIMATE_BITS) - noise) >> _ESTIMATE_BITS, signal * _MIN_SIGNAL >> _NOISE_BITS
    )
    snr = signal * _look_up_gain(noise) >> (_GAIN_BITS - _CORRECTION_BITS - _SNR_BITS)
    shrunk = np.where(
        snr < 2 << _SNR_BITS,
        snr * snr >> (2 + 2 * _SNR_BITS - _OUTPUT_BITS),
        (snr >> (_SNR_BITS - _OUTPUT_BITS)) - (1 << _OUTPUT_BITS),
    )
    return np.asarray(np.rint(np.log((shrunk << _CORRECTION_BITS).clip(1)) * 2**_OUTPUT_BITS))


def _count_bits(values: Array) -> Array:
    return np.asarray(np.frexp(values)[1], np.int64)


def _floor(values: Array) -> Array:
    return np.asarray(np.floor(values.real) + 1j * np.floor(values.imag))


def _multiply(values: Array, factors: Array | int) -> Array:
    """Return a product of 16-bit fractions, rounded."""
    return _floor(values * factors / (_ONE + 1) + (0.5 + 0.5j))


def _make_twiddles(turns: Array) -> Array:
    return _floor(_ONE * np.exp(-2j * np.pi * turns) + (0.5 + 0.5j))


def _compute_fft(values: Array) -> Array:
    """Return the FFT along the last axis, over its length, in stages of radix 4."""
    length = values.shape[-1]
    if length == 1:
        return values
    quarters = _compute_fft(values.reshape(*values.shape[:-1], -1, 4).swapaxes(-1, -2))
    quarters = _multiply(quarters, _ONE // 4)
    turns = np.outer(np.arange(1, 4), np.arange(length // 4)) / length
    quarters[..., 1:, :] = _multiply(quarters[..., 1:, :], _make_twiddles(turns))
    a, b, c, d = np.moveaxis(quarters, -2, 0)
    rotated = 1j * (b - d)
    return np.concatenate([a + c + b + d, a - c - rotated, a + c - b - d, a - c + rotated], axis=-1)


def _compute_real_fft(frames: Array) -> Array:
    """Return the spectra of real frames from an FFT of half their length. Both ends stay 0."""
    half = FFT_LENGTH // 2
    packed = _compute_fft(frames[:, ::2] + 1j * frames[:, 1::2])
    bins = np.arange(1, half // 2 + 1)
    low = _multiply(packed[:, bins], _ONE // 2)
    high = _multiply(packed[:, half - bins].conj(), _ONE // 2)
    odd = _multiply(low - high, _make_twiddles(bins / FFT_LENGTH + 0.25))
    spectra = np.zeros((len(frames), half + 1), complex)
    spectra[:, bins] = _floor((low + high + odd) / 2)
    spectra[:, half - bins] = _floor((low + high - odd).conj() / 2)
    return spectra


def _estimate_noise(signal: Array) -> Array:
    """Return each band's moving average, with `_ESTIMATE_BITS` more bits."""
    estimates = (signal << _ESTIMATE_BITS) * _SMOOTHING
    kept = (1 << _NOISE_BITS) - _SMOOTHING
    previous = np.zeros(NUM_BANDS, np.int64)
    for estimate in estimates:
        estimate += previous * kept
        estimate >>= _NOISE_BITS
        previous = estimate
    return np.asarray(estimates)


def _compute_gain(noise: Array) -> Array:
    level = noise / 2 ** (_ESTIMATE_BITS - _CORRECTION_BITS) + _GAIN_OFFSET
    return np.asarray(np.rint(2**_GAIN_BITS * level**-_GAIN_STRENGTH).clip(0, _ONE), np.int64)


def _look_up_gain(noise: Array) -> Array:
    """Return the gain as the library's table gives it: a parabola for each power of 2."""
    start = 1 << (_count_bits(noise).clip(2) - 1)
    first, middle, last = (_compute_gain(x) for x in (start, start * 3 // 2, 2 * start))
    slope = 4 * (middle - first) - (last - first)
    curvature = last - first - slope
    fraction = (noise - start) * 1024 // start
    change = (((curvature * fraction >> 5) + (slope << 5)) * fraction + (1 << 14)) >> 15
    return np.where(noise <= 2, _compute_gain(noise), first + change)
