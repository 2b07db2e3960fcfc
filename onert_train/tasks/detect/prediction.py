"""A detector's predictions: boxes in the pixels of the original image."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...analysis.detectors import Detector
from ...data.image.boxes import BoxColumn
from ...data.image.decoding import ImageGeometry
from ...data.image.feed import ImageFeed
from ...kernels.arrays import Array, Shape
from ..base import TaskContext
from ..prediction import (
    Canvas,
    PixelBox,
    Postprocessor,
    Prediction,
    PredictionFormat,
    PredictionIO,
    format_score,
    get_class_name,
    require_name_count,
)
from .decoding import SWAP_XY
from .metrics import DEFAULT_MIN_SCORE
from .objective import make_decoder

_MAX_CAPTIONS = 6  # Per image. More captions would hide the image.


def make_box_postprocessor(
    context: TaskContext, detector: Detector, io: PredictionIO
) -> Postprocessor:
    """Return a postprocessor for a program whose last outputs are the detector's `tensors`."""
    activation = io.heads[-1].activation
    require_name_count(context.class_names, detector.num_classes)
    decoder = make_decoder(context.state, detector, io.feed.shape, activation)
    names = context.class_names or context.state.labels(detector.class_output)
    min_score = DEFAULT_MIN_SCORE if context.min_score is None else context.min_score

    def decode(outputs: Sequence[Array], row: int) -> list[Prediction]:
        detections = decoder.detect(outputs[-len(detector.tensors) :], are_logits=not activation)
        corners = detections.boxes
        image_size: Shape = decoder.input_size[::-1]
        if isinstance(io.feed, ImageFeed):
            image_size = io.feed.framing.get_image_size(row)
            if window := io.feed.framing.find_window(row):
                start, stop = np.tile(window[:2], 2), np.tile(window[2:], 2)
                corners = (start + corners * (stop - start)).clip(0, 1)
        boxes = _to_pixels(corners, image_size)
        rows = zip(detections.classes.tolist(), detections.scores.tolist(), boxes, strict=True)
        return [
            Prediction(get_class_name(names, index), score, box, index=index)
            for index, score, box in rows
            if score >= min_score
        ]

    all_names = [get_class_name(names, index) for index in range(detector.num_classes)]
    return Postprocessor(BoxFormat(all_names), decode, takes_min_score=True)


def read_true_boxes(column: BoxColumn, images: Sequence[Path], row: int) -> list[Prediction]:
    """Return the annotated boxes of one image. They have no score."""
    objects = slice(column.starts[row], column.starts[row + 1])
    boxes = _to_pixels(column.boxes[objects], ImageGeometry.read(images[row]).upright_size)
    names = column.labels.read_all()[objects].tolist()
    return [Prediction(name, None, box) for name, box in zip(names, boxes, strict=True)]


def _to_pixels(boxes: Array, image_size: Shape) -> list[PixelBox]:
    """Convert boxes to (left, top, right, bottom) in pixels. `image_size` is (width, height)."""
    pixels = boxes[:, SWAP_XY] * np.tile(image_size, 2)
    return [tuple(box) for box in pixels.tolist()]


class BoxFormat(PredictionFormat):
    """Shows detections as table rows, and draws their boxes on the image."""

    task_name = "detect"
    label_kind = "objects"
    screen_columns: ClassVar[Sequence[str]] = (
        "Class",
        ">Score",
        ">Left",
        ">Top",
        ">Right",
        ">Bottom",
    )
    file_columns: Sequence[str] = ("label", "score", "left", "top", "right", "bottom")

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        if not predictions:
            return [["nothing found", "", "", "", "", ""]]
        return [
            [p.label, format_score(p), *(f"{edge:.0f}" for edge in p.box or ())]
            for p in predictions
        ]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[p.label, p.score, *(p.box or ())] for p in predictions]

    def make_json_fields(self, prediction: Prediction) -> dict[str, Array]:
        return {"box": np.array(prediction.box)}

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        for rank, prediction in reversed(list(enumerate(predictions))):  # The best ends on top.
            assert prediction.box is not None
            if prediction.score is None:
                canvas.draw_true_box(prediction.box)
                continue
            caption = f"{prediction.label} {format_score(prediction, decimals=0)}"
            canvas.draw_box(
                prediction.box, prediction.label, caption if rank < _MAX_CAPTIONS else None
            )
