"""A model's outputs in words: classes with scores, boxes, masks or a reconstruction's error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..compiler.program import Program
from ..data.boxes.column import BoxColumn
from ..data.columns import FilesColumn
from ..data.pictures import Frame
from ..data.ports import Ports, squeezed
from ..data.source import Feed, Pick
from ..data.targets import Classes
from ..edits.detectors import Detector
from ..edits.reach import decision_at
from ..errors import SettingsError
from ..graph.ops.base import Decision
from ..kernels.arrays import Array, Shape
from ..settings import Settings
from ..state import ModelState
from .detect.job import decoder_of
from .detect.precision import LEAST_SCORE
from .endings import Ending, find_ending, probabilities
from .naming import unfitting_labels
from .reconstruct import errors_of, mirror_of_input, require_whole_samples
from .segment import pixels_of

_BEST = 3


@dataclass(frozen=True)
class Answer:
    """A class with its probability, an object, or a class with its share of a picture."""

    label: str
    score: float | None
    box: tuple[float, float, float, float] | None = None  # Left, top, right and bottom, in pixels.
    mask: Array | None = field(default=None, compare=False, repr=False)  # At the output's size.


class Predictions(list[Array]):
    """An array for each output. `samples` has the files or texts that were read, and `answers`
    each one's best classes, objects or masks; both are empty where they do not apply.
    """

    samples: Sequence[str] = ()
    answers: Sequence[Sequence[Answer]] = ()
    job: str | None = None  # That the answers are of.


class Reader(NamedTuple):
    job: str
    read: Callable[[Sequence[Array], int], list[Answer]]  # From one sample's outputs, and its row.


def spread(count: int, most: int) -> list[int]:
    """Up to so many positions from all over that many."""
    return [position * count // min(count, most) for position in range(min(count, most))]


def _name(labels: Sequence[str], index: int) -> str:
    return labels[index] if index < len(labels) else str(index)


def _require_fitting(labels: Sequence[str], count: int) -> None:
    """A single score may also have the names of both its sides."""
    if labels and len(labels) not in (count, max(count, 2)):
        raise unfitting_labels(labels, [count])


def reader_for(
    state: ModelState,
    detector: Detector | None,
    ports: Ports,
    program: Program,
    feed: Feed,
    labels: Sequence[str],
    settings: Settings,
    min_score: float | None,
) -> Reader | None:
    """Plain arrays get answers only if the user has named a job."""
    if detector:
        least = LEAST_SCORE if min_score is None else min_score
        return _of_detector(state, detector, program, feed, labels, least)
    if settings.task == "reconstruct":
        outputs = state.outputs(settings.loss_at)
        if (mirror := mirror_of_input(state, outputs)) is None:
            raise SettingsError("--task reconstruct needs an output like the input")
        return _of_reconstruction(outputs.index(mirror), feed)
    if settings.task or feed.column.texts or isinstance(feed.column, FilesColumn):
        return _of_classes(state, ports, program, labels, settings.task)
    return None


def _of_detector(
    state: ModelState,
    detector: Detector,
    program: Program,
    feed: Feed,
    labels: Sequence[str],
    least_score: float,
) -> Reader:
    """Its boxes and scores are the program's last outputs."""
    squash = find_ending(program.producers(), program.outputs[-1]).squash
    _require_fitting(labels, detector.classes)
    decoder = decoder_of(state, detector, feed.shape, squash)
    labels = labels or state.labels(detector.named)

    def read(outputs: Sequence[Array], row: int) -> list[Answer]:
        found = decoder.detections(
            outputs[-2], outputs[-1] if squash else decoder.scores(outputs[-1])
        )
        size = (
            Frame.read(feed.column.paths[row]).upright if feed.is_augmented else decoder.size[::-1]
        )
        boxes = (found.boxes[:, [1, 0, 3, 2]] * np.tile(size, 2)).tolist()
        each = zip(found.classes.tolist(), found.scores.tolist(), boxes, strict=True)
        return [Answer(_name(labels, i), s, tuple(box)) for i, s, box in each if s >= least_score]

    return Reader("detect", read)


def true_answers(column: BoxColumn, row: int, picture: Path) -> list[Answer]:
    """The labelled boxes, which have no score."""
    own = slice(*column.starts[row : row + 2])
    boxes = column.boxes[own][:, [1, 0, 3, 2]] * np.tile(Frame.read(picture).upright, 2)
    names = column.labels.whole()[own].tolist()
    return [Answer(name, None, tuple(box)) for name, box in zip(names, boxes.tolist(), strict=True)]


def _of_reconstruction(position: int, feed: Feed) -> Reader:
    require_whole_samples(feed)

    def read(outputs: Sequence[Array], row: int) -> list[Answer]:
        given = feed.read(Pick(np.array([row])))
        return [Answer("error", errors_of(outputs[position], given).item())]

    return Reader("reconstruct", read)


def _of_classes(
    state: ModelState, ports: Ports, program: Program, labels: Sequence[str], task: str | None
) -> Reader | None:
    """For the first output, if it has names or ends as classes do."""
    port, ending = ports.outputs[0], find_ending(program.producers(), program.outputs[0])
    given, picture = labels, ports.inputs[0].sample_shape
    labels = given or state.labels(port.index)
    are_indices = (
        decision_at(state.graph, port.index) is Decision.LARGEST and not port.tensor.is_real
    )
    is_known = bool(labels or task or are_indices or ending.squash == "softmax")
    if task == "regress" or not (is_known or ending.squash):
        return None
    if len(squeezed(port.sample_shape)) <= 1 and not port.is_stacked:
        _require_fitting(() if are_indices else given, math.prod(port.sample_shape))
        return Reader("classify", lambda y, row: _best(y[0].ravel(), ending, labels, are_indices))
    found = pixels_of(port.sample_shape, ending.classes, picture)
    if not found or not (is_known or (found[1].size == 1 and picture != port.sample_shape)):
        return None
    _require_fitting(() if are_indices else given, found[1].size)
    threshold = None if are_indices else 0.5 * bool(ending.squash)
    return Reader("segment", lambda y, row: _areas(y[0], *found, threshold, labels))


def _best(y: Array, ending: Ending, labels: Sequence[str], are_indices: bool) -> list[Answer]:
    if are_indices:
        return [Answer(_name(labels, index), None) for index in y.tolist()]
    if not ending.squash:
        y = probabilities(y, "softmax" if y[1:].size else "logistic")
    elif y.min() < 0:  # Behind a LogSoftmax.
        y = np.exp(y)
    y = y if y[1:].size else np.r_[1 - y, y]
    order = np.argsort(-y, kind="stable")[:_BEST].tolist()
    return [Answer(_name(labels, index), y[index].item()) for index in order]


def _areas(
    y: Array, size: Shape, classes: Classes, threshold: float | None, labels: Sequence[str]
) -> list[Answer]:
    """Without a `threshold` for a single channel, the output holds the classes themselves."""
    if threshold is not None:
        y = classes.view(y[None]).argmax(axis=2) if classes.size > 1 else y > threshold
    labels = ["background", *labels] if len(labels) == 1 else labels
    found, counts = np.unique(pixels := y.reshape(size).astype(np.intp), return_counts=True)
    shares = sorted(
        zip((counts / math.prod(size)).tolist(), found.tolist(), strict=True), reverse=True
    )
    return [Answer(_name(labels, index), share, mask=pixels == index) for share, index in shares]
