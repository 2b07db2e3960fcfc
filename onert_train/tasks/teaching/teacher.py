"""The model that teaches, and what the learning one takes over from it at the start."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...circle.description import has_names
from ...circle.memo import InputScaling
from ...data.columns import Notify
from ...data.given import Data, asked_as, contents_of, held_out_part, request_of
from ...data.images import ImageColumn
from ...data.source import Feed, Field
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
    held_out = held_out_part(data, settings)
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


def partners(state: ModelState, other: ModelState, side: str) -> dict[int, int]:
    """For the model's `inputs` or `outputs`: the other's of that name, or else in order."""
    own, theirs = (getattr(each.graph, side) for each in (state, other))
    named = {name: i for i in theirs for name in other.graph.names(i) if name[0] != "%"}
    found = {i: named[name] for i in own for name in state.graph.names(i)[::-1] if name in named}
    rest = (index for index in theirs if index not in found.values())
    return found | dict(zip([index for index in own if index not in found], [*rest], strict=False))


def are_twins(state: ModelState, teacher: Teacher) -> bool:
    other, inputs = teacher.state, partners(state, teacher.state, "inputs")
    shapes = (
        (state.graph.tensors[a].shape, other.graph.tensors[b].shape) for a, b in inputs.items()
    )
    fit = len(state.graph.inputs) == len(other.graph.inputs) and all(a == b for a, b in shapes)
    return fit and bool(twin_layers(state, other, state.new_head))


def _stated(state: ModelState, index: int) -> InputScaling | None:
    if (known := state.scaling(index)) or index not in state.description.normalizations:
        return known
    mean, std = (tuple(np.ravel(part).tolist()) for part in state.description.normalizations[index])
    return InputScaling(mean, std, 0, 0, True)


def scale_alike(state: ModelState, teacher: Teacher) -> bool:
    """Unless each says how an input is scaled, and they differ."""
    for own, theirs in partners(state, teacher.state, "inputs").items():
        one, other = _stated(state, own), _stated(teacher.state, theirs)
        if one and other and [{*part} for part in one[:2]] != [{*part} for part in other[:2]]:
            return False
    return True


def shared_feeds(
    state: ModelState, teacher: Teacher, feeds: Mapping[Field, Feed]
) -> dict[Field, Feed]:
    """For a twin, which gets the very same values."""
    own = {theirs: index for index, theirs in partners(state, teacher.state, "inputs").items()}
    fields = (Field(role, i) for role in ("input", "shape") for i in teacher.state.graph.inputs)
    pairs = ((field, field._replace(tensor=own[field.tensor])) for field in fields)
    return {theirs: feeds[ours] for theirs, ours in pairs if ours in feeds}


def informed(state: ModelState, teacher: Teacher, data: Data) -> ModelState:
    """With the teacher's class names, and a twin's input scaling, where it states none itself.

    Converters often lose those.
    """
    other, names, scalings = teacher.state, {}, {}
    for own, theirs in partners(state, other, "outputs").items():
        labels, ends = other.labels(theirs), other.survey.shapes[theirs][-1:]
        fits = len(state.labels(own)) == len(labels) or state.survey.shapes[own][-1:] == ends
        if fits and has_names(labels) and not has_names(state.labels(own)):
            names[own] = labels
    has_pictures = any(isinstance(column, ImageColumn) for _, column in contents_of(data).inputs)
    is_open = request_of(data).mean is None and request_of(data).std is None
    for own, theirs in partners(state, other, "inputs").items():
        known = _stated(other, theirs) if has_pictures else other.scaling(theirs)
        if known and is_open and not (_stated(state, own) or state.graph.tensors[own].quantization):
            scalings[own] = known
    return state.remembering(names, scalings if scalings and are_twins(state, teacher) else {}, {})
