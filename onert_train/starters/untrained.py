"""Small untrained networks for spoken keywords and for windows of sensor readings."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..builder import GraphBuilder
from ..circle.dataset_metadata import Preprocessing
from ..kernels.arrays import Array, Shape
from .base import Network

SAMPLE_RATE = 16_000

_PLACEHOLDER_CLASSES = 2
# The filter bank has frames of 25 ms every 10 ms.
_FRAME_LENGTH = 400
_FRAME_STEP = 160
_BANDS = 40
_FREQUENCY_RANGE = (100, 7000)
_SILENCE = 1e-3  # Keeps the logarithm of a band's magnitude finite.
# About the mean and the standard deviation of that logarithm in speech.
_LOG_MEAN = -5
_LOG_STD = 2


class _RandomLayers:
    """Adds layers along the time axis of [1, time, 1, channels], with He's initialization."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._rng = np.random.default_rng(0)

    def convolve(self, x: int, channels: int, width: int, stride: int) -> int:
        filters = self._draw((channels, width, 1, self._builder.shape(x)[-1]))
        bias = np.zeros(channels)
        return self._builder.op("CONV_2D", x, filters, bias, stride_h=stride, activation="RELU")

    def classify(self, x: int) -> int:
        """Add the mean over time and a softmax head, and return its probabilities."""
        op = self._builder.op
        features = op("MEAN", x, [1, 2], name="features")
        weights = self._draw((_PLACEHOLDER_CLASSES, self._builder.shape(x)[-1]))
        logits = op("FULLY_CONNECTED", features, weights, np.zeros(len(weights)), name="logits")
        return op("SOFTMAX", logits, name="probabilities")

    def _draw(self, shape: Shape) -> Array:
        return self._rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)


def build_keyword_spotter(builder: GraphBuilder, size: Shape, files: Mapping[str, Path]) -> Network:
    """Add a log-mel filter bank and temporal convolutions, as in Choi et al. 2019, "TC-ResNet"."""
    op = builder.op
    waveform = builder.input((1, *size), name="waveform")
    x = op("RESHAPE", waveform, [1, *size, 1, 1])
    filters = _make_gabor_filters()
    x = op("CONV_2D", x, filters, np.zeros(len(filters)), stride_h=_FRAME_STEP, padding="VALID")
    # The two phases of a band add up to its magnitude, give or take a fifth.
    magnitudes = op("MEAN", op("RESHAPE", op("ABS", x), [1, -1, 2, _BANDS]), [2], keep_dims=True)
    x = op("LOG", op("ADD", magnitudes, [_SILENCE]))
    x = op("MUL", op("SUB", x, [float(_LOG_MEAN)]), [1 / _LOG_STD])
    layers = _RandomLayers(builder)
    for channels, width, stride in (32, 3, 1), (48, 9, 2), (48, 9, 2), (64, 9, 2):
        x = layers.convolve(x, channels, width, stride)
    return Network(waveform, layers.classify(x), Preprocessing(sample_rate=SAMPLE_RATE))


def _make_gabor_filters() -> Array:
    """Return a cosine filter for each mel band, and then a sine filter for each."""
    lowest, highest = np.log1p(np.divide(_FREQUENCY_RANGE, 700))
    centres = 700 * np.expm1(np.linspace(lowest, highest, _BANDS))
    seconds = (np.arange(_FRAME_LENGTH) - _FRAME_LENGTH / 2) / SAMPLE_RATE
    # A filter's Gaussian window is so short that its band reaches the next one.
    windows = np.exp(-0.5 * (np.pi * np.gradient(centres)[:, None] * seconds) ** 2)
    windows /= windows.sum(axis=1, keepdims=True)
    phases = 2 * np.pi * centres[:, None] * seconds
    return np.concatenate([windows * np.cos(phases), windows * np.sin(phases)])[..., None, None]


def build_sensor_classifier(
    builder: GraphBuilder, size: Shape, files: Mapping[str, Path]
) -> Network:
    """Add three temporal convolutions for windows of [time steps, channels]."""
    steps, channels = size
    window = builder.input((1, steps, channels), name="window")
    x = builder.op("RESHAPE", window, [1, steps, 1, channels])
    layers = _RandomLayers(builder)
    for channels, width, stride in (16, 7, 1), (32, 5, 2), (32, 5, 2):
        x = layers.convolve(x, channels, width, stride)
    return Network(window, layers.classify(x))
