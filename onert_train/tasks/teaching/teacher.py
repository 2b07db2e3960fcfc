"""The model that teaches, and what the learning one takes over from it at the start."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...circle.description import has_names
from ...circle.memo import InputScaling
from ...data.columns import Notify
from ...data.given import Data, asked_as, contents_of, request_of, validation_of
from ...data.images import ImageColumn
from ...edits import changes
from ...edits.detectors import find_detector
from ...edits.entering import entered, signatures_of
from ...edits.twins import twin_layers
from ...errors import ModelError, SettingsError
from ...settings import ITSELF, Settings, by_output
from ...state import ModelState

TEACHER, LABELS = "teacher", "labels"
"""What `--loss-weight` calls the two."""


class Teacher(NamedTuple):
    state: ModelState
    is_self: bool = False  # It is there against forgetting, and knows nothing new.


def open_teacher(state: ModelState, settings: Settings) -> Teacher | None:
    if settings.teacher is None:
        return None
    if settings.teacher == ITSELF:
        return Teacher(state, True)
    try:
        other = ModelState.open(os.fspath(settings.teacher), Path(settings.teacher))
    except ModelError as error:
        raise ModelError(f"the teacher {error}") from None
    signature = settings.signature if settings.signature in signatures_of(other.graph) else None
    is_self = len(other.file.data) == len(state.file.data) and other.digest() == state.digest()
    return Teacher(entered(other, signature, tuple(settings.state)), is_self)


def weight_of(side: str, settings: Settings) -> float:
    return float(by_output(settings.loss_weight).get(side, 1))


def for_labels(settings: Settings) -> Settings:
    """As a run without a teacher would have them."""
    weights = by_output(settings.loss_weight).items()
    return replace(settings, loss_weight={n: w for n, w in weights if n not in (TEACHER, LABELS)})


def labelled_part(data: Data, settings: Settings) -> Data | None:
    """The data, if its labels are to be learned; or else validation data that has any."""
    has_labels = contents_of(data).targets or settings.task == "reconstruct"
    if has_labels and weight_of(LABELS, settings):
        return data
    held_out = None if settings.validation_split else validation_of(data)
    return asked_as(held_out, data) if held_out and contents_of(held_out).targets else None


def _classes(state: ModelState, loss_at: str | None) -> tuple[int, int]:
    """The output that has the names, and how many there are."""
    detector = None if loss_at else find_detector(state)
    return (detector.named, detector.classes) if detector else changes.classes_of(state, loss_at)


def with_classes_of(
    teacher: Teacher, state: ModelState, settings: Settings, notify: Notify
) -> ModelState:
    """The model with the head that the settings ask for, where no labels can count the classes."""
    if settings.add_classes:
        raise SettingsError("--add-classes needs labels; --num-classes auto takes the teacher's")
    if not settings.num_classes:
        return state
    count = _classes(teacher.state, None)[1] if settings.num_classes == "auto" else None
    if count:
        notify(f"The new head has the teacher's {count:,} classes.")
    loss_at = next(iter(settings.loss_at), None)
    return changes.with_new_head(state, loss_at, count or int(settings.num_classes), settings.seed)


def are_twins(state: ModelState, teacher: Teacher) -> bool:
    """Then both take the same inputs."""
    shapes = ([s.graph.tensors[i].shape for i in s.graph.inputs] for s in (state, teacher.state))
    return next(shapes) == next(shapes) and bool(twin_layers(state, teacher.state, state.new_head))


def informed(state: ModelState, teacher: Teacher, data: Data) -> ModelState:
    """With the teacher's class names, and a twin's input scaling, where it states none itself.

    Converters often lose those.
    """
    other, names, scalings = teacher.state, {}, {}
    for own, theirs in zip(state.graph.outputs, other.graph.outputs, strict=False):
        labels, shapes = (
            other.labels(theirs),
            (state.survey.shapes[own], other.survey.shapes[theirs]),
        )
        fits = len(state.labels(own)) == len(labels) or shapes[0][-1:] == shapes[1][-1:]
        if fits and has_names(labels) and not has_names(state.labels(own)):
            names[own] = labels
    has_pictures = any(isinstance(column, ImageColumn) for _, column in contents_of(data).inputs)
    is_open = request_of(data).mean is None and request_of(data).std is None
    for own, theirs in zip(state.graph.inputs, other.graph.inputs, strict=False):
        stated = other.description.normalizations.get(theirs) if has_pictures else None
        known = other.scaling(theirs)
        if stated and not known:
            mean, std = (tuple(np.ravel(part).tolist()) for part in stated)
            known = InputScaling(mean, std, 0, 0, True)
        says = state.scaling(own) or own in state.description.normalizations
        if known and is_open and not says and not state.graph.tensors[own].quantization:
            scalings[own] = known
    return state.remembering(names, scalings if scalings and are_twins(state, teacher) else {}, {})
