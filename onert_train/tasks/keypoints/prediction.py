"""A keypoint model's predictions: objects and their keypoints, in the pixels of the image file."""

from collections.abc import Sequence

import numpy as np

from ...data.image.boxes import BoxColumn
from ...data.image.column import ImageColumn
from ...data.image.feed import ImageFeed
from ...kernels.arrays import Array
from ..base import TaskContext
from ..detect.metrics import DEFAULT_MIN_SCORE
from ..detect.prediction import BoxFormat
from ..prediction import (
    Canvas,
    Postprocessor,
    Prediction,
    PredictionIO,
    format_score,
    get_class_name,
)
from .base import KeypointModel
from .objective import choose_keypoint_names
from .yolo import YoloPoseModel

_SINGLE_OBJECT_CLASS = "object"


def make_keypoint_postprocessor(
    context: TaskContext, model: KeypointModel, io: PredictionIO
) -> Postprocessor:
    """Return a postprocessor for a program whose last outputs are the model's `tensors`."""
    names = [_SINGLE_OBJECT_CLASS]
    min_score = 0.0
    if isinstance(model, YoloPoseModel):
        known_names = context.class_names or context.state.labels(model.output)
        names = [get_class_name(known_names, i) for i in range(model.detector.num_classes)]
        min_score = DEFAULT_MIN_SCORE
    if context.min_score is not None:
        min_score = context.min_score

    def to_pixels(row: int, points: Array) -> Array:
        if not isinstance(io.feed, ImageFeed):
            return np.asarray((points * model.input_size)[..., ::-1])
        start, stop = np.reshape(io.feed.framing.find_window(row) or (0, 0, 1, 1), (2, 2))
        assert isinstance(io.feed.column, ImageColumn)
        return io.feed.column.to_file_pixels(row, start + points * (stop - start))

    def decode(outputs: Sequence[Array], row: int) -> list[Prediction]:
        detections, keypoints = model.decode(outputs[-len(model.tensors) :], are_logits=False)
        predictions = []
        for index in np.flatnonzero(detections.scores >= min_score):
            left, top, right, bottom = to_pixels(row, detections.boxes[index].reshape(2, 2)).flat
            points = np.c_[to_pixels(row, keypoints[index, :, :2]), keypoints[index, :, 2]]
            box = float(left), float(top), float(right), float(bottom)
            score = float(detections.scores[index])
            label = int(detections.classes[index])
            predictions.append(Prediction(names[label], score, box, keypoints=points, index=label))
        return predictions

    keypoint_format = KeypointFormat(
        names, choose_keypoint_names(model), isinstance(model, YoloPoseModel)
    )
    return Postprocessor(keypoint_format, decode, takes_min_score=True)


def read_true_objects(boxes: BoxColumn, images: ImageColumn, row: int) -> list[Prediction]:
    """Return the annotated objects of one sample. They have no score."""
    objects = []
    for index in range(boxes.starts[row], boxes.starts[row + 1]):
        left, top, right, bottom = images.to_file_pixels(row, boxes.boxes[index].reshape(2, 2)).flat
        keypoints = boxes.keypoints[index]
        points = np.c_[images.to_file_pixels(row, keypoints[:, :2]), keypoints[:, 2] > 0]
        objects.append(Prediction("", None, (left, top, right, bottom), keypoints=points))
    return objects


class KeypointFormat(BoxFormat):
    """Shows each keypoint as a table row, and draws it as a dot in its own colour."""

    task_name = "keypoints"
    screen_columns = ("Class", ">Score", "Keypoint", ">X", ">Y", ">Keypoint score")

    def __init__(
        self, class_names: Sequence[str], keypoint_names: Sequence[str], has_boxes: bool
    ) -> None:
        super().__init__(class_names)
        self._has_boxes = has_boxes
        self.keypoint_names = keypoint_names
        columns = [f"{name}_{value}" for name in keypoint_names for value in ("x", "y", "score")]
        self.file_columns = (*BoxFormat.file_columns, *columns)

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        rows: list[Sequence[str | float]] = []
        for prediction in predictions:
            title = [prediction.label, format_score(prediction)]
            for name, (x, y, score) in zip(
                self.keypoint_names, _get_points(prediction), strict=True
            ):
                rows.append([*title, name, f"{x:.0f}", f"{y:.0f}", f"{score:.1%}"])
                title = ["", ""]
        return rows or super().make_screen_rows(predictions)

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        rows = zip(super().make_file_rows(predictions), predictions, strict=True)
        return [[*row, *_get_points(prediction).ravel().tolist()] for row, prediction in rows]

    def make_json_fields(self, prediction: Prediction) -> dict[str, Array]:
        return {**super().make_json_fields(prediction), "keypoints": _get_points(prediction)}

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        if self._has_boxes:
            super().draw(canvas, predictions)
        for prediction in predictions:
            for name, (x, y, score) in zip(
                self.keypoint_names, _get_points(prediction), strict=True
            ):
                if prediction.score is None and score:
                    canvas.draw_true_point(x, y)
                elif prediction.score is not None and score >= DEFAULT_MIN_SCORE:
                    canvas.draw_point(x, y, f"keypoint {name}" if name.isdigit() else name)


def _get_points(prediction: Prediction) -> Array:
    assert prediction.keypoints is not None
    return prediction.keypoints
