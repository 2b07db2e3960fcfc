"""A classifier's predictions: the likeliest classes of each sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.gradient_flow import find_output_decision
from ...data.ports import Port, squeeze_shape
from ...graph.ops.base import Decision
from ...kernels.arrays import Array
from ..base import TaskContext
from ..outputs.activations import OutputHead, to_class_probabilities
from ..prediction import (
    Canvas,
    Prediction,
    PredictionFormat,
    PredictionIO,
    format_score,
    get_class_name,
)
from .multi_label import DEFAULT_MIN_SCORE
from .open_set import UNKNOWN

_MAX_CLASSES_SHOWN = 3


class ClassOutput(NamedTuple):
    """A model's first output, read as class scores or class indices."""

    port: Port
    head: OutputHead
    class_names: Sequence[str]
    holds_indices: bool  # Whether the model has already applied an ArgMax or TopK.
    # Whether it surely holds classes. A final sigmoid alone may also end an autoencoder.
    is_certain: bool
    has_given_names: bool  # Whether the names are from `--labels`.

    @property
    def is_vector(self) -> bool:
        """Whether it has one set of classes per sample, and not one per pixel or time step."""
        return len(squeeze_shape(self.port.sample_shape)) <= 1 and not self.port.has_time_axis


def describe_class_output(context: TaskContext, io: PredictionIO) -> ClassOutput | None:
    """Return the first output, if the model or the user says that it holds classes.

    Plain arrays get predictions only under `--task` or `--min-score`; files and texts always do.
    """
    task = context.named_task
    is_requested = task or context.min_score is not None
    if not (is_requested or io.feed.column.texts or io.feed.column.has_named_samples):
        return None
    port = io.ports.outputs[0]
    head = io.heads[0]
    names = context.class_names or context.state.labels(port.index)
    is_argmax = find_output_decision(context.state.graph, port.index) is Decision.ARGMAX
    holds_indices = is_argmax and not port.tensor.is_real
    is_certain = bool(names or task or holds_indices or head.activation == "softmax")
    if not (is_certain or head.activation):
        return None
    return ClassOutput(port, head, names, holds_indices, is_certain, bool(context.class_names))


def rank_classes(values: Array, output: ClassOutput, min_score: float | None) -> list[Prediction]:
    """Return the likeliest classes for one sample's output, the best first.

    With a `min_score`, only classes that reach it are returned, or else "unknown".
    """
    names = output.class_names
    if output.holds_indices:
        return [Prediction(get_class_name(names, index), None) for index in values.tolist()]
    scores = to_class_probabilities(values, output.head.activation)
    if min_score is None:
        # After a sigmoid, any number of classes can be present.
        count = max(_MAX_CLASSES_SHOWN, int(np.count_nonzero(scores >= DEFAULT_MIN_SCORE)))
    else:
        count = int(np.count_nonzero(scores >= np.float32(min_score)))
    if not count:
        return [Prediction(UNKNOWN, None)]
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Prediction(get_class_name(names, index), scores[index].item()) for index in best]


def format_classes(predictions: Sequence[Prediction]) -> str:
    """Return text such as "cat 91.0%, dog 8.2%"."""
    texts = [f"{prediction.label} {format_score(prediction)}" for prediction in predictions]
    return ", ".join(text.strip() for text in texts)


class ClassPredictionFormat(PredictionFormat):
    """Shows the likeliest classes on the screen, and only the best one in files and plots."""

    task_name = "classify"
    screen_columns = ("Likeliest classes",)
    file_columns = ("label", "score")
    keeps_outputs = True

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        return [[format_classes(predictions)]]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[predictions[0].label, predictions[0].score]]

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        best = predictions[0]
        canvas.add_caption(f"{best.label} {format_score(best, decimals=0)}")
