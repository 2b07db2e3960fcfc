"""A task in which a teacher gives the targets, or adds its own to the labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ...circle.description import has_names
from ...data.columns import Notify
from ...data.given import Data
from ...data.ports import Ports
from ...data.source import Feed, Field, Pick, Source
from ...edits.detectors import find_detector, last_layers
from ...edits.twins import layers_of
from ...errors import DataError, SettingsError
from ...graph.structure import upstream_of
from ...machine import usable_cores
from ...runtime.executable import Allowance, Executable
from ...settings import Settings, Usual
from ...state import ModelState
from ..feeding import Feeding
from ..inputs import ending_at, infer_inputs
from ..losses import BuiltInLoss
from ..objective import Objective, Output
from ..outputs import describe_outputs
from ..regress import measures_of
from ..scoring import Reading, Scoring
from ..task import Task, source_of
from .imitation import Agreement, ImitationLoss
from .lessons import Lessons, Subject
from .pairing import Pair, described, features_of, loss_for, paired, places_in
from .teacher import LABELS, TEACHER, Teacher, are_twins, weight_of

Teach = Callable[[Data, Mapping[Field, Feed]], dict[Field, Feed]]
"""The teacher's targets for some data, given the feeds of the model's inputs."""

_SAMPLES_FOR_SPREAD, _LARGE_OUTPUT, _BATCH_FOR_LARGE = 8, 1 << 14, 8


@dataclass(frozen=True, eq=False)
class TaughtTask(Task):
    teach: Teach = field(kw_only=True)
    labelled: Task | None = field(kw_only=True)  # If the data or its validation part has labels.
    learns_labels: bool = field(kw_only=True)

    @property
    def judging(self) -> Task:
        """Labels judge alone, so that the figures are those of any other run."""
        return self.labelled or self

    @property
    def leading(self) -> Task:
        return self.labelled if self.labelled and self.learns_labels else self

    def bind(self, data: Data) -> Source:
        own = self.leading.bind(data).feeds if self.learns_labels else self.feeds_for(data)
        source = source_of({**own, **self.teach(data, own)}, data)
        return source if self.learns_labels else source.in_parts()

    def feeds_for(self, data: Data) -> Mapping[Field, Feed]:
        assert self.feeding is not None
        return self.feeding.feeds(data)

    def own_settings(self, source: Source, settings: Settings) -> dict[str, Any] | None:
        if self.learns_labels:
            return None
        is_large = sum(math.prod(port.sample_shape) for port in self.ports.outputs) > _LARGE_OUTPUT
        is_open = isinstance(settings.batch_size, Usual)
        return {"batch_size": _BATCH_FOR_LARGE} if is_large and is_open else {}


def _prefixed(notify: Notify) -> Notify:
    def note(text: str) -> None:
        plain = text.removeprefix("Warning: ")
        notify(f"{'Warning: for' if plain != text else 'For'} the teacher: {plain}")

    return note


def _outputs(
    state: ModelState, ports: Ports, source: Source, places: Sequence[int], stacked: Sequence[int]
) -> tuple[Ports, list[Output]]:
    ports, program = ending_at(state, ports, source, places, stacked)
    return ports, describe_outputs(state, ports.outputs, program, {})


def _as_teacher_takes(
    teacher: Teacher, places: Sequence[int], data: Data, notify: Notify
) -> tuple[Feeding, Ports, dict[Field, Feed]]:
    try:
        feeding, ports, _, feeds = infer_inputs(teacher.state, places, data, _prefixed(notify))
    except DataError as error:
        raise DataError(f"for the teacher, {error}") from None
    return feeding, ports, feeds


def shared_feeds(
    state: ModelState, teacher: Teacher, feeds: Mapping[Field, Feed]
) -> dict[Field, Feed]:
    """A twin's feeds. It must get the very same values."""
    inputs = dict(zip(state.graph.inputs, teacher.state.graph.inputs, strict=True))
    return {
        Field(f.role, inputs[f.tensor]): feed for f, feed in feeds.items() if f.role != "target"
    }


def taught(
    state: ModelState,
    teacher: Teacher,
    labelled: tuple[Task, Source | None] | None,
    data: Data,
    settings: Settings,
    notify: Notify,
) -> tuple[Task, Source]:
    """`labelled` has a source if it is the data's own labels that it was inferred from."""
    judge, with_labels = labelled or (None, None)
    if teacher.is_self and not with_labels:
        raise SettingsError("a model that is its own teacher has nothing to learn without labels")
    is_twin, other = are_twins(state, teacher), teacher.state
    places, offered = places_in(state, settings.loss_at), places_in(other, ())
    if by_features := is_twin and _has_other_classes(state, other, judge):
        notify("The classes are new, so the teacher holds the features ahead of the head.")
        places, offered = [features_of(state)], [features_of(other)]

    if judge and judge.feeding:
        feeding, ports = judge.feeding, judge.ports
        feeds = with_labels.feeds if with_labels else feeding.feeds(data)
        fed = {port.index for port in ports.inputs}.union(feeding.shape_inputs)
        needs = {i: upstream_of(state.graph, [i]).intersection(state.graph.inputs) for i in places}
        places = [index for index in places if needs[index] <= fed]
    else:
        feeding, ports, _, feeds = infer_inputs(state, places, data, notify)
    judged = [port.index for port in ports.outputs] if judge else []
    stacked = [p.index for p in ports.outputs if judge and p.is_stacked]
    stacked += [index for index in places if index not in judged]
    wanted = list(dict.fromkeys([*judged, *places]))
    ports, outputs = _outputs(state, ports, source_of(feeds, data), wanted, stacked)

    their_feeding, their_ports, their_feeds = _as_teacher_takes(
        teacher, offered, data, (lambda text: None) if is_twin else notify
    )
    their_feeds = shared_feeds(state, teacher, feeds) if is_twin else their_feeds
    their_source = source_of(their_feeds, data)
    all_steps = offered if set(places) <= set(stacked) else []
    their_ports, theirs = _outputs(other, their_ports, their_source, offered, all_steps)
    learning = [output for index in places for output in outputs if output.port.index == index]
    if not (pairs := paired(learning, theirs)):
        raise DataError(
            f"the teacher gives {described(theirs)}, which does not fit the model's "
            f"{described(learning)}. If only the classes differ, --num-classes auto takes the "
            "teacher's"
        )
    for output in (o for o in learning if not any(pair.own is o for pair in pairs)):
        notify(f"The teacher has nothing like the output '{output.port.name}', so it is left out.")

    imitations = [_imitation(state, pair, judge, len(pairs), settings, notify) for pair in pairs]
    tail = Reading(Scoring(their_ports, list(map(_mirrored, imitations, pairs))))
    rows = min(settings.batch_size, _BATCH_FOR_LARGE * (settings.threads or usable_cores()))
    allowance = Allowance(
        rows,
        settings.threads or usable_cores(),
        settings.backend,
        most_workers=1 if settings.memory_budget else None,
        comes_again=is_twin,
    )
    executable = Executable(other.graph, their_ports, their_source, allowance)
    subjects = [
        Subject(objective.fields[0], pair.theirs.port.sample_shape, pair.shape)
        for objective, pair in zip(imitations, pairs, strict=True)
    ]

    def teach(data: Data, own: Mapping[Field, Feed]) -> dict[Field, Feed]:
        given = shared_feeds(state, teacher, own) if is_twin else their_feeding.feeds(data)
        source = source_of(given, data)
        return Lessons(other, executable, tail, subjects, source, settings.batch_size).feeds()

    source = source_of({**feeds, **teach(data, feeds)}, data)
    weigh = partial(_weighted, source, settings, bool(pairs[1:] or by_features))
    learned = judge.objectives if judge and with_labels else ()
    objectives = [replace(o, weight=o.weight * weight_of(LABELS, settings)) for o in learned]
    task = TaughtTask(
        ports,
        feeding,
        [*objectives, *map(weigh, imitations)],
        judge.target_names if judge else {},
        recovers=is_twin and not teacher.is_self and _bytes_of(other) > 1.2 * _bytes_of(state),
        teach=teach,
        labelled=judge and replace(judge, ports=ports),
        learns_labels=bool(with_labels),
    )
    return task, source if with_labels else source.in_parts()


def _bytes_of(state: ModelState) -> int:
    arrays = (state.graph.tensors[layer.weights].data for layer in layers_of(state.graph))
    return sum(array.nbytes for array in arrays if array is not None)


def _has_other_classes(state: ModelState, other: ModelState, judge: Task | None) -> bool:
    """Whether the head is new, and not for the teacher's classes."""
    if not (state.new_head and judge) or "add_classes" in state.edits:
        return False
    names = {name.casefold() for name in judge.objectives[0].class_names}
    theirs = ({name.casefold() for name in other.labels(i)} for i in other.graph.outputs)
    return not any(has_names(list(own)) and own == names for own in theirs)


def _imitation(
    state: ModelState,
    pair: Pair,
    judge: Task | None,
    count: int,
    settings: Settings,
    notify: Notify,
) -> Objective:
    port, detector = pair.own.port, None if settings.loss_at else find_detector(state)
    losses = (o.loss for o in judge.objectives if o.ports[0].index == port.index) if judge else ()
    own = next((loss for loss in losses if isinstance(loss, BuiltInLoss)), None)
    plain = replace(settings, loss=None) if judge else settings
    loss = loss_for(pair, plain, (own.squash, own.labelling.classes) if own else None, notify)
    has_answers = loss.squash or len(pair.own.labels) == loss.labelling.classes.size > 1
    heads = (
        last_layers(state.graph, detector, [detector.boxes, detector.scores]) if detector else []
    )
    return Objective(
        name=f"{TEACHER}: {port.name}" if count > 1 else TEACHER,
        ports=[port],
        fields=[Field("target", -2 - port.index - len(state.graph.tensors))],
        loss=loss,
        metrics=[Agreement(loss)] if has_answers and not detector else [],
        evaluation_metrics=[] if has_answers else measures_of(loss),
        heads=[operation.index for operation in heads],
        fixed=[operation.index for operation in detector.decoding] if detector else (),
        decisions={port.index: pair.own.decided.tensors} if pair.own.decided else {},
    )


def _mirrored(objective: Objective, pair: Pair) -> Objective:
    """It reads of the teacher what the objective reads of the model."""
    port, decided = pair.theirs.port, pair.theirs.decided
    return replace(objective, ports=[port], decisions={port.index: ()} if decided else {})


def _weighted(source: Source, settings: Settings, is_relative: bool, own: Objective) -> Objective:
    """A relative loss is 1 for always giving the teacher's mean, so that unlike ones can add."""
    weight, loss = weight_of(TEACHER, settings), own.loss
    assert isinstance(loss, ImitationLoss)
    if is_relative and loss.squash != "softmax":
        t = source.feeds[own.fields[0]].read(Pick(source.rows[:_SAMPLES_FOR_SPREAD]))
        view = loss.labelling.classes.view(t)
        mean = np.broadcast_to(view.mean((0, 1), keepdims=True), view.shape).reshape(t.shape)
        spread = replace(loss, classes=()).compute([mean], [t], [np.empty_like(t)]).mean()
        weight /= float(f"{spread:.1e}") or 1
    return replace(own, weight=weight)
