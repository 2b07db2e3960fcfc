"""Predictions, and the interfaces through which a task makes, lists and draws them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol

from ..data.feed import Feed
from ..data.ports import Ports
from ..kernels.arrays import Array
from .outputs.activations import OutputHead
from .outputs.class_names import make_label_count_error

LabelKind = Literal["objects", "masks"]
PixelBox = tuple[float, float, float, float]
"""The left, top, right and bottom edges, in pixels."""


@dataclass(frozen=True)
class Prediction:
    """A class with its probability, an object, an event, or a class with its share of an image."""

    label: str
    score: float | None  # None if the model gives only the class, or for a true annotation.
    box: PixelBox | None = None
    mask: Array | None = field(default=None, compare=False, repr=False)  # At the output's size.
    keypoints: Array | None = field(default=None, compare=False)  # Rows of x, y and a score.
    index: int | None = field(default=None, compare=False)  # Of an object's or a mask's class.
    start: float | None = None  # The times of an event.
    end: float | None = None


class Canvas(Protocol):
    """One sample image that a task draws on. Each label keeps its colour in all images."""

    def draw_box(self, box: PixelBox, label: str, caption: str | None) -> None:
        """Draw a predicted box in the label's colour."""

    def draw_true_box(self, box: PixelBox) -> None:
        """Draw an annotated box as a dotted line."""

    def draw_point(self, x: float, y: float, label: str) -> None:
        """Draw a predicted keypoint in the label's colour."""

    def draw_true_point(self, x: float, y: float) -> None:
        """Draw an annotated keypoint as a ring."""

    def draw_mask(self, mask: Array, label: str) -> None:
        """Tint the pixels of a mask in the label's colour."""

    def add_caption(self, text: str) -> None:
        """Add a line to the image's title."""


class PredictionFormat:
    """How one task's predictions appear on the screen, in files and in plots.

    Subclasses set the three attributes and implement the first three methods, each of which gets
    the predictions for one sample.
    """

    task_name: ClassVar[str]
    screen_columns: ClassVar[Sequence[str]]  # A title that starts with > is aligned right.
    file_columns: Sequence[str]
    # If the predictions can be saved as labels: their kind, and all classes and keypoints.
    label_kind: ClassVar[LabelKind | None] = None
    class_names: Sequence[str] = ()
    keypoint_names: Sequence[str] = ()
    # Whether files also hold the raw outputs. They then have a single row for each sample.
    keeps_outputs: ClassVar[bool] = False

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        """Return at least one table row."""
        raise NotImplementedError

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        """Return the rows for a CSV file."""
        raise NotImplementedError

    def draw(self, canvas: Canvas, predictions: Sequence[Prediction]) -> None:
        raise NotImplementedError

    def make_json_fields(self, prediction: Prediction) -> dict[str, Array]:
        """Return the numbers that a JSON file holds for a prediction beside its label and score."""
        return {}

    def make_arrays(self, samples: Sequence[Sequence[Prediction]]) -> dict[str, Array]:
        """Return the arrays that an .npz file holds beside the raw outputs, for all samples."""
        return {}


class Predictions(list[Array]):
    """The result of `predict`: an array for each output.

    `samples` has the files or texts that were read, and `answers` each sample's best classes,
    objects or masks. Both are empty where they do not apply.
    """

    samples: Sequence[str] = ()
    answers: Sequence[Sequence[Prediction]] = ()
    format: PredictionFormat | None = None  # None if there are only arrays.


class PredictionBatch(NamedTuple):
    """The predictions for some consecutive samples."""

    predictions: Predictions
    first_row: int
    total: int  # The number of samples in all batches.

    @property
    def rows(self) -> range:
        count = len(self.predictions.answers) or len(self.predictions[0])
        return range(self.first_row, self.first_row + count)


class PredictionIO(NamedTuple):
    """The inputs and outputs of the forward pass that a postprocessor follows."""

    ports: Ports
    heads: Sequence[OutputHead]  # The last operators before each output.
    feed: Feed  # The input that names the samples: the texts if there are any, or else the first.


class Postprocessor(NamedTuple):
    """Turns raw outputs into predictions."""

    format: PredictionFormat
    # Takes one sample's outputs, and its index in the dataset.
    process: Callable[[Sequence[Array], int], list[Prediction]]
    takes_min_score: bool = False


AnnotationReader = Callable[[int], list[Prediction]]
"""Returns the true annotations of the sample in a row."""


def get_class_name(names: Sequence[str], index: int) -> str:
    return names[index] if index < len(names) else str(index)


def require_name_count(names: Sequence[str], class_count: int) -> None:
    """Refuse a wrong number of `--labels`. A single sigmoid score may have one name or two."""
    if names and len(names) not in (class_count, max(class_count, 2)):
        raise make_label_count_error(names, [class_count])


def format_score(prediction: Prediction, decimals: int = 1) -> str:
    return "" if prediction.score is None else f"{prediction.score:.{decimals}%}"


def spread_positions(count: int, limit: int) -> list[int]:
    """Return up to `limit` positions that are evenly spread over `count` items."""
    chosen = min(count, limit)
    return [position * count // chosen for position in range(chosen)]
