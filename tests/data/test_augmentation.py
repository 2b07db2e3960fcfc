"""Random changes of colour."""

import numpy as np
import pytest

from onert_train.data.augmentation import ColourJitter
from tests.support import require


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter_is_that_of_pillow(channels):
    pillow, enhance = require("PIL.Image"), require("PIL.ImageEnhance")
    pixels = np.random.default_rng(0).integers(60, 180, (8, 8, channels), dtype=np.uint8)
    image = pillow.fromarray(pixels.squeeze())
    expected = enhance.Brightness(enhance.Color(image).enhance(0.8)).enhance(1.2)
    matrix = ColourJitter(brightness=1.2, saturation=0.8).to_matrix(channels)
    assert np.abs((pixels @ matrix[:-1] + matrix[-1]).squeeze() - expected).max() < 3
