"""A segmentation model's predictions: each class's mask, and its share of the image."""

from collections.abc import Sequence

import numpy as np

from ...data.augmentation import CropWindow
from ...data.image.column import find_image_layout
from ...data.image.decoding import have_same_aspect
from ...data.image.feed import ImageFeed
from ...data.targets import ClassAxis
from ...kernels.arrays import Array, Shape
from ..base import TaskContext
from ..classify.prediction import ClassOutput, describe_class_output, format_classes
from ..prediction import (
    Canvas,
    Postprocessor,
    Prediction,
    PredictionFormat,
    PredictionIO,
    get_class_name,
    require_name_count,
)
from .layout import MaskLayout, find_mask_layout


def make_mask_postprocessor(context: TaskContext, io: PredictionIO) -> Postprocessor | None:
    """Return a postprocessor if the first output has classes for each pixel."""
    output = describe_class_output(context, io)
    if output is None or output.is_vector:
        return None
    image_shape = io.ports.inputs[0].sample_shape
    output_shape = output.port.sample_shape
    layout = find_mask_layout(output_shape, output.head.class_axis, image_shape)
    if layout is None:
        return None
    size, classes = layout
    if not (context.named_task or _is_evidently_a_mask(output, layout, image_shape)):
        return None
    # A sigmoid alone may also end an autoencoder, whose output has the shape of its input.
    if not output.is_certain and (classes.size > 1 or output_shape == image_shape):
        return None
    if not output.holds_indices:
        require_name_count(context.class_names, classes.size)

    def decode(outputs: Sequence[Array], row: int) -> list[Prediction]:
        class_map = _find_classes(outputs[0], output, classes).reshape(size).astype(np.intp)
        if isinstance(io.feed, ImageFeed) and (window := io.feed.framing.find_window(row)):
            class_map = _undo_window(class_map, window)
        return _split_by_class(class_map, names)

    names = list(output.class_names)
    if len(names) == 1:  # A single channel names only the foreground.
        names = ["background", *names]
    all_names = [get_class_name(names, i) for i in range(max(classes.size, len(names), 2))]
    return Postprocessor(MaskPredictionFormat(all_names), decode)


def _is_evidently_a_mask(output: ClassOutput, layout: MaskLayout, image_shape: Shape) -> bool:
    """Return whether an output has the image's proportions, and a channel for each named class.

    A list of boxes or keypoints also has two long axes, and may have class names.
    """
    image_layout = find_image_layout(image_shape)
    assert image_layout is not None
    (image_height, image_width, _), _ = image_layout
    height, width = layout.size
    if not have_same_aspect((width, height), (image_width, image_height)):
        return False
    if output.holds_indices or output.head.activation or output.has_given_names:
        return True
    return max(len(output.class_names), 2) == max(layout.classes.size, 2)


def _find_classes(values: Array, output: ClassOutput, classes: ClassAxis) -> Array:
    """Return the class of each pixel in one sample's output."""
    if output.holds_indices:
        return values
    if classes.size > 1:
        return np.asarray(classes.view(values[None]).argmax(axis=2))
    return values > (0.5 if output.head.activation else 0)


def _undo_window(class_map: Array, window: CropWindow) -> Array:
    """Return the classes of the whole image: without padding, and with -1 where it was cropped."""
    top, left, bottom, right = window
    for axis, (start, stop) in enumerate([(top, bottom), (left, right)]):
        size = class_map.shape[axis]
        pixels_per_image = size / (stop - start)
        positions = np.arange(max(1, round(pixels_per_image))) + round(-start * pixels_per_image)
        is_seen = np.expand_dims((positions >= 0) & (positions < size), 1 - axis)
        class_map = np.where(is_seen, class_map.take(positions, axis, mode="clip"), -1)
    return class_map


def _split_by_class(class_map: Array, names: Sequence[str]) -> list[Prediction]:
    """Return a mask for each class in one image, the largest first."""
    indices, counts = np.unique(class_map[class_map >= 0], return_counts=True)
    shares = (counts / counts.sum()).tolist()
    return [
        Prediction(get_class_name(names, index), share, mask=class_map == index, index=index)
        for share, index in sorted(zip(shares, indices.tolist(), strict=True), reverse=True)
    ]


class MaskPredictionFormat(PredictionFormat):
    """Shows the fraction of the image that each class covers, and draws the masks."""

    task_name = "segment"
    label_kind = "masks"
    screen_columns = ("Classes by their share",)
    file_columns = ("label", "share")

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        return [[format_classes(predictions)]]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[prediction.label, prediction.score] for prediction in predictions]

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            if prediction.mask is not None:
                canvas.draw_mask(prediction.mask, prediction.label)
