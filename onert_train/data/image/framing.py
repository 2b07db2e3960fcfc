"""Fitting an image to a model's input: by stretching, letterboxing or cropping its centre.

Each is expressed as a window on the image, as a random crop is. Boxes and masks that take the same
window therefore stay aligned with their image.
"""

from ...kernels.arrays import Shape
from ...settings import Resizing
from ..augmentation import AugmentParams, CropWindow
from ..feed import BatchIndex
from .column import ImageColumn

_LETTERBOX_GREY = 114  # As Ultralytics pads.
_AUGMENTATION_GREY = 128


class Framing:
    """The window of each image of a column that an input of this height and width shows."""

    def __init__(self, images: ImageColumn, input_size: Shape, resizing: Resizing) -> None:
        self._images = images
        self._input_size = input_size
        self.mode = resizing.mode
        self.interpolation = resizing.interpolation
        # The colour of any part of a window that lies outside its image.
        self.fill_level = _LETTERBOX_GREY if self.mode == "letterbox" else _AUGMENTATION_GREY

    def get_image_size(self, row: int) -> tuple[int, int]:
        """Return the width and height of the upright image."""
        return self._images.get_upright_size(row)

    def find_window(self, row: int) -> CropWindow | None:
        """Return the window without augmentation, or None if it is the whole image."""
        if self.mode == "stretch":
            return None
        width, height = self.get_image_size(row)
        input_height, input_width = self._input_size
        scales = input_height / height, input_width / width
        scale = min(scales) if self.mode == "letterbox" else max(scales)
        top, bottom = _centre(max(1, round(height * scale)), input_height)
        left, right = _centre(max(1, round(width * scale)), input_width)
        window = top, left, bottom, right
        return None if window == (0, 0, 1, 1) else window

    def draw_params(self, batch: BatchIndex, row: int) -> AugmentParams:
        """Return a sample's random changes, with its random crop taken within its window."""
        params = batch.draw_augmentation(row)
        window = self.find_window(row)
        if window is None:
            return params
        top, left, bottom, right = window
        height, width = bottom - top, right - left
        crop_top, crop_left, crop_bottom, crop_right = params.crop_window or (0, 0, 1, 1)
        combined = (
            top + crop_top * height,
            left + crop_left * width,
            top + crop_bottom * height,
            left + crop_right * width,
        )
        return params._replace(crop_window=combined)


def _centre(image_pixels: int, input_pixels: int) -> tuple[float, float]:
    """Return where the input begins and ends along one axis, if the image spans 0 to 1."""
    margin = (input_pixels - image_pixels) // 2
    return -margin / image_pixels, (input_pixels - margin) / image_pixels
