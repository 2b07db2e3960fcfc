"""A segmentation model's predictions: each class's mask, and its share of the image."""

from collections.abc import Sequence

import numpy as np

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
from .layout import find_mask_layout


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
    # A sigmoid alone may also end an autoencoder, whose output has the shape of its input.
    if not output.is_certain and (classes.size > 1 or output_shape == image_shape):
        return None
    if not output.holds_indices:
        require_name_count(context.class_names, classes.size)
    return Postprocessor(
        MaskPredictionFormat(),
        lambda outputs, row: _split_by_class(outputs[0], output, size, classes),
    )


def _split_by_class(
    values: Array, output: ClassOutput, size: Shape, classes: ClassAxis
) -> list[Prediction]:
    """Return a mask for each class in one sample's output, the largest first."""
    if output.holds_indices:
        class_map = values
    elif classes.size > 1:
        class_map = classes.view(values[None]).argmax(axis=2)
    else:
        class_map = values > (0.5 if output.head.activation else 0)
    class_map = class_map.reshape(size).astype(np.intp)
    names = output.class_names
    if len(names) == 1:  # A single channel names only the foreground.
        names = ["background", *names]
    indices, counts = np.unique(class_map, return_counts=True)
    shares = (counts / class_map.size).tolist()
    return [
        Prediction(get_class_name(names, index), share, mask=class_map == index)
        for share, index in sorted(zip(shares, indices.tolist(), strict=True), reverse=True)
    ]


class MaskPredictionFormat(PredictionFormat):
    """Shows the fraction of the image that each class covers, and draws the masks."""

    task_name = "segment"
    screen_columns = ("Classes by their share",)
    file_columns = ("label", "share")

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        return [[format_classes(predictions)]]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[prediction.label, prediction.score] for prediction in predictions]

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            if prediction.mask is not None:
                canvas.draw_mask(prediction.mask, prediction.label)
