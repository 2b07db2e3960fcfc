"""Data augmentation: random flips and crops of images, and random windows of audio."""

from typing import NamedTuple

import numpy as np

from ..random_streams import Stream

CropWindow = tuple[float, float, float, float]
"""Top, left, bottom and right, where the image spans 0 to 1. It may reach beyond the image."""

MIN_CROP_SIDE = 0.8  # As a fraction of the image's side.
MAX_ZOOM = 1.4
MAX_STRETCH = 1.15


class AugmentParams(NamedTuple):
    """The random changes to one sample in one epoch. The defaults change nothing."""

    flip: bool = False  # Horizontally.
    crop_window: CropWindow | None = None
    audio_offset: float | None = None  # From 0, the start of the clip, to 1, its last window.


class Augmentation(NamedTuple):
    """The augmentations that are switched on for one epoch."""

    seed: int
    epoch: int
    flip: bool
    crop: bool
    jitter: bool = False  # Zoom and stretch for images; a random window for audio.

    @property
    def crops(self) -> bool:
        """Whether images get a random crop window."""
        return self.crop or self.jitter

    def draw_params(self, row: int) -> AugmentParams:
        """Return the random changes to a sample.

        They depend on seed, epoch and row alone, so an image and its mask or boxes get the same.
        """
        rng = np.random.default_rng([self.seed, Stream.AUGMENTATION, self.epoch, row])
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
        return AugmentParams(flip, window, audio_offset=size_draw if self.jitter else None)
