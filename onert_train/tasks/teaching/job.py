"""A task in which a teacher gives the targets, or adds its own to the labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...circle.description import has_names
from ...data.columns import Notify, silent
from ...data.given import Data
from ...data.ports import Ports, assign
from ...data.source import Feed, Field, Pick, Source
from ...edits.detectors import find_detector, own_operators
from ...edits.twins import layers_of
from ...errors import DataError, SettingsError
from ...graph.structure import upstream_of
from ...machine import usable_cores
from ...runtime.executable import Allowance, Executable
from ...settings import Settings, Usual, by_output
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
from .teacher import (
    LABELS,
    TEACHER,
    Teacher,
    are_twins,
    for_labels,
    scale_alike,
    shared_feeds,
    weight_of,
)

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

    def remembered_by(self, state: ModelState) -> ModelState:
        return Task.remembered_by(self.judging, state)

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


class _Side(NamedTuple):
    """How samples go through the model, or through its teacher."""

    feeding: Feeding
    feeds: Mapping[Field, Feed]
    ports: Ports
    outputs: Sequence[Output]  # Those that may be matched.


def _own_side(
    state: ModelState,
    places: Sequence[int],
    judge: Task | None,
    with_labels: Source | None,
    data: Data,
    notify: Notify,
) -> _Side:
    """It has the outputs that the labels need too. The others have a result for each time step."""
    if judge and judge.feeding:
        feeding, ports, judged = judge.feeding, judge.ports, judge.ports.outputs
        feeds = with_labels.feeds if with_labels else feeding.feeds(data)
        unfed = set(state.graph.inputs) - {p.index for p in ports.inputs} - {*feeding.shape_inputs}
        places = [i for i in places if unfed.isdisjoint(upstream_of(state.graph, [i]))]
    else:
        (feeding, ports, _, feeds), judged = infer_inputs(state, places, data, notify), []
    stacked = dict.fromkeys(places, True) | {port.index: port.is_stacked for port in judged}
    wanted = list(dict.fromkeys([*(port.index for port in judged), *places]))
    timed = [index for index in wanted if stacked[index]]
    ports, program = ending_at(state, ports, source_of(feeds, data), wanted, timed)
    outputs = dict(zip(wanted, describe_outputs(state, ports.outputs, program, {}), strict=True))
    return _Side(feeding, feeds, ports, [outputs[index] for index in places])


def _teachers_side(
    teacher: ModelState, places: Sequence[int], own: _Side, data: Data, notify: Notify
) -> _Side:
    def note(text: str) -> None:
        plain = text.removeprefix("Warning: ")
        notify(f"{'Warning: for' if plain != text else 'For'} the teacher: {plain}")

    try:
        feeding, ports, _, feeds = infer_inputs(teacher, places, data, note)
    except DataError as error:
        raise DataError(f"for the teacher, {error}") from None
    timed = places if all(output.port.is_stacked for output in own.outputs) else ()
    ports, program = ending_at(teacher, ports, source_of(feeds, data), places, timed)
    return _Side(feeding, feeds, ports, describe_outputs(teacher, ports.outputs, program, {}))


def _pairs(own: _Side, theirs: _Side, notify: Notify) -> list[Pair]:
    if not (pairs := paired(own.outputs, theirs.outputs)):
        raise DataError(
            f"the teacher gives {described(theirs.outputs)}, which does not fit the model's "
            f"{described(own.outputs)}. If only the classes differ, --num-classes auto takes the "
            "teacher's"
        )
    for output in (o for o in own.outputs if not any(pair.own is o for pair in pairs)):
        notify(f"The teacher has nothing like the output '{output.port.name}', so it is left out.")
    return pairs


def _teaching(
    teacher: ModelState,
    side: _Side,
    imitations: Mapping[Objective, Pair],
    feeds_for: Teach,
    first: Source,
    settings: Settings,
) -> Teach:
    """`feeds_for` gives the teacher's inputs, as `first` has them for the first data."""
    tail = Reading(Scoring(side.ports, [_mirrored(*entry) for entry in imitations.items()]))
    threads = settings.threads or usable_cores()
    rows, workers = min(settings.batch_size, 8 * threads), 1 if settings.memory_budget else None
    allowance = Allowance(rows, threads, settings.backend, most_workers=workers, comes_again=True)
    executable = Executable(teacher.graph, side.ports, first, allowance)
    subjects = [
        Subject(objective.fields[0], pair.theirs.port.sample_shape, pair.shape)
        for objective, pair in imitations.items()
    ]

    def teach(data: Data, own: Mapping[Field, Feed]) -> dict[Field, Feed]:
        source = source_of(feeds_for(data, own), data)
        return Lessons(teacher, executable, tail, subjects, source, settings.batch_size).feeds()

    return teach


def taught(
    state: ModelState,
    teacher: Teacher,
    judge: Task | None,
    with_labels: Source | None,
    data: Data,
    settings: Settings,
    notify: Notify,
) -> tuple[Task, Source]:
    """`judge` is the task of any labels. If they are the data's own, `with_labels` has them."""
    if teacher.is_self and not with_labels:
        raise SettingsError("a model that is its own teacher has nothing to learn without labels")
    state, other = judge.remembered_by(state) if judge else state, teacher.state
    is_twin = are_twins(state, teacher)
    places, offered = places_in(state, settings.loss_at), places_in(other, ())
    if by_features := bool(is_twin and with_labels and _has_other_classes(state, other, judge)):
        notify("The classes are new, so the teacher holds the features ahead of the head.")
        places, offered = [features_of(state)], [features_of(other)]
    shares = is_twin and scale_alike(state, teacher)
    own = _own_side(state, places, judge, with_labels, data, notify)
    theirs = _teachers_side(other, offered, own, data, silent if shares else notify)
    pairs = _pairs(own, theirs, notify)
    imitations = {_imitation(state, p, judge, len(pairs), settings, notify): p for p in pairs}

    def feeds_for(data: Data, feeds: Mapping[Field, Feed]) -> dict[Field, Feed]:
        return shared_feeds(state, teacher, feeds) if shares else theirs.feeding.feeds(data)

    first = source_of(feeds_for(data, own.feeds) if shares else theirs.feeds, data)
    teach = _teaching(other, theirs, imitations, feeds_for, first, settings)
    source = source_of({**own.feeds, **teach(data, own.feeds)}, data)
    learned = judge.objectives if judge and with_labels else ()
    objectives = [replace(o, weight=o.weight * weight_of(LABELS, settings)) for o in learned]
    for objective, weight in zip(imitations, _weights(pairs, judge, settings), strict=True):
        spread = _spread(objective, source) if pairs[1:] or by_features else 1
        objectives.append(replace(objective, weight=weight / spread))
    if not any(objective.weight for objective in objectives):
        raise SettingsError("--loss-weight: every loss has the weight 0")
    task = TaughtTask(
        own.ports,
        own.feeding,
        objectives,
        judge.target_names if judge else {},
        recovers=is_twin and not teacher.is_self and _bytes_of(other) > 1.2 * _bytes_of(state),
        teach=teach,
        labelled=judge and replace(judge, ports=own.ports),
        learns_labels=bool(with_labels),
    )
    return task, source if with_labels else source.in_parts()


def _weights(pairs: Sequence[Pair], judge: Task | None, settings: Settings) -> list[float]:
    """Without labels, the weights by output are the teacher's."""
    given = {} if judge else by_output(for_labels(settings).loss_weight)
    known = {position: pair.own.port.names for position, pair in enumerate(pairs)}
    try:
        weights = dict(zip(assign(known, list(given), "output"), given.values(), strict=True))
    except DataError as error:
        raise SettingsError(f"--loss-weight: {error}; or give {TEACHER} or {LABELS}") from None
    return [weight_of(TEACHER, settings) * weights.get(position, 1) for position in known]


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
    heads, fixed = own_operators(state.graph, detector) if detector else ([], [])
    return Objective(
        name=f"{TEACHER}: {port.name}" if count > 1 else TEACHER,
        ports=[port],
        fields=[Field("target", -2 - port.index - len(state.graph.tensors))],
        loss=loss,
        metrics=[Agreement(loss)] if has_answers and not detector else [],
        evaluation_metrics=[] if has_answers else measures_of(loss),
        heads=heads,
        fixed=fixed,
        decisions={port.index: pair.own.decided.tensors} if pair.own.decided else {},
    )


def _mirrored(objective: Objective, pair: Pair) -> Objective:
    """It reads of the teacher what the objective reads of the model."""
    port, decided = pair.theirs.port, pair.theirs.decided
    return replace(objective, ports=[port], decisions={port.index: ()} if decided else {})


def _spread(objective: Objective, source: Source) -> float:
    """The loss of always giving the teacher's mean. Divided by that, unlike losses can add."""
    loss = objective.loss
    assert isinstance(loss, ImitationLoss)
    if loss.squash == "softmax":
        return 1
    t = source.feeds[objective.fields[0]].read(Pick(source.rows[:_SAMPLES_FOR_SPREAD]))
    view = loss.labelling.classes.view(t)
    mean = np.broadcast_to(view.mean((0, 1), keepdims=True), view.shape).reshape(t.shape)
    spread = replace(loss, classes=()).compute([mean], [t], [np.empty_like(t)]).mean()
    return float(f"{spread:.1e}") or 1
