"""Data augmentation: random flips, crops and colours of images, and windows of recordings."""

from typing import NamedTuple

import numpy as np

from ..kernels.arrays import Array
from ..random_streams import Stream

CropWindow = tuple[float, float, float, float]
"""Top, left, bottom and right, where the image spans 0 to 1. It may reach beyond the image."""

MIN_CROP_SIDE = 0.8  # As a fraction of the image's side.
MAX_ZOOM = 1.4
MAX_STRETCH = 1.15
MAX_COLOUR_CHANGE = 0.2  # Of brightness, contrast and saturation. Hue stays, as it may be a class.

_LUMA = np.array([[0.299], [0.587], [0.114]])  # The share of red, green and blue in grey.
_MID_GREY = 128


class ColourJitter(NamedTuple):
    """Factors on an image's brightness, contrast and saturation."""

    brightness: float = 1
    contrast: float = 1
    saturation: float = 1

    def to_matrix(self, channels: int) -> Array:
        """Return the change as a matrix for grey, RGB or RGBA pixels, with a last row to add."""
        matrix = np.eye(channels + 1, channels, dtype=np.float32)
        colours = min(channels, len(_LUMA))
        if colours > 1:
            matrix[:colours, :colours] *= self.saturation
            matrix[:colours, :colours] += (1 - self.saturation) * _LUMA
        matrix[:colours, :colours] *= self.brightness * self.contrast
        matrix[-1, :colours] = self.brightness * (1 - self.contrast) * _MID_GREY
        return matrix


class AugmentParams(NamedTuple):
    """The random changes to one sample in one epoch. The defaults change nothing."""

    flip: bool = False  # Horizontally.
    crop_window: CropWindow | None = None
    window_offset: float | None = None  # From 0, a recording's first window, to 1, its last.
    colour: ColourJitter = ColourJitter()


class Augmentation(NamedTuple):
    """The augmentations that are switched on for one epoch."""

    seed: int
    view: int  # The epoch, unless `--views` repeats the augmentation.
    flip: bool
    crop: bool
    jitter: bool = False  # Zoom, stretch and colour for images; a random window of a recording.
    backend: str = "auto"  # Whose kernel changes the images.
    mixes_audio: bool = False  # Whether clips get a random place, speed and level, and noise.

    def make_audio_rng(self, row: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, Stream.AUDIO_MIXING, self.view, row])

    @property
    def crops(self) -> bool:
        """Whether images get a random crop window."""
        return self.crop or self.jitter

    def draw_params(self, row: int) -> AugmentParams:
        """Return the random changes to a sample.

        They depend on seed, view and row alone, so an image and its mask or boxes get the same.
        """
        rng = np.random.default_rng([self.seed, Stream.AUGMENTATION, self.view, row])
        flip_draw, size_draw, left_draw, top_draw, aspect_draw = rng.random(5)
        flip = self.flip and flip_draw < 0.5
        if not self.crops:
            return AugmentParams(flip)
        if self.jitter:
            side = MAX_ZOOM ** (2 * size_draw - 1)
            stretch = MAX_STRETCH ** (2 * aspect_draw - 1)
            height, width = side * stretch, side / stretch
        else:
            height = width = 1 - (1 - MIN_CROP_SIDE) * size_draw
        top, left = top_draw * (1 - height), left_draw * (1 - width)
        window = (top, left, top + height, left + width)
        if not self.jitter:
            return AugmentParams(flip, window)
        colour = ColourJitter(*(1 + MAX_COLOUR_CHANGE * rng.uniform(-1, 1, 3)))
        return AugmentParams(flip, window, size_draw, colour)
