"""Finds the height, width and class axis of a segmentation model's output."""

import math
from typing import NamedTuple

from ...data.image.column import find_image_layout
from ...data.targets import ClassAxis
from ...kernels.arrays import Shape


class MaskLayout(NamedTuple):
    """How an output holds a mask."""

    size: Shape  # The height and width.
    classes: ClassAxis


def find_mask_layout(
    output_shape: Shape, known_axis: ClassAxis | None, input_shape: Shape
) -> MaskLayout | None:
    """Return an output's layout, or None unless it can be a mask of the input image.

    Both shapes are one sample's. `known_axis` is the class axis, if the model's head shows it.
    """
    image_layout = find_image_layout(input_shape)
    if image_layout is None:
        return None
    (image_height, image_width, _), is_input_channels_first = image_layout
    if len(output_shape) == 2:
        layout = _find_2d_layout(output_shape, image_height, image_width)
    elif len(output_shape) == 3:
        layout = _find_3d_layout(output_shape, known_axis, is_input_channels_first)
    else:
        return None
    return layout if min(layout.size) > 1 else None


def _find_2d_layout(shape: Shape, image_height: int, image_width: int) -> MaskLayout:
    """Read a shape as (pixels, classes) if that fits the image's aspect ratio, else as (H, W)."""
    pixel_count, class_count = shape
    height = round(math.sqrt(pixel_count * image_height / image_width))
    width = round(height * image_width / image_height)
    if pixel_count > image_height and height * width == pixel_count:
        return MaskLayout((height, width), ClassAxis(class_count))
    return MaskLayout(shape, ClassAxis(1))


def _find_3d_layout(
    shape: Shape, known_axis: ClassAxis | None, is_input_channels_first: bool
) -> MaskLayout:
    """Read a shape as (C, H, W) or (H, W, C). Without a known class axis, follow the input."""
    if known_axis:
        is_channels_first = known_axis.inner > 1
    else:
        is_channels_first = is_input_channels_first and shape[2] != 1
    if is_channels_first:
        class_count, height, width = shape
        return MaskLayout((height, width), ClassAxis(class_count, inner=height * width))
    height, width, class_count = shape
    return MaskLayout((height, width), ClassAxis(class_count))
