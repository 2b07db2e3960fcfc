"""All the guessing: which outputs learn, from which targets, in which job and by which loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ..data.columns import Notify
from ..data.given import Data, contents_of, labels_of, request_of
from ..data.ports import assign, names_of
from ..data.source import Source
from ..edits.reach import decision_at
from ..errors import DataError, SettingsError
from ..settings import OTHER_OUTPUTS, LossChoice, Settings, by_output, flag
from ..state import ModelState
from . import classify, custom, heads, reconstruct, regress, segment
from .detect import job as detect
from .expecting import read_for
from .inputs import infer_inputs
from .language import job as language
from .naming import unfitting_labels, with_added_classes
from .objective import Found, Job, Objective, Output, Recognise, Situation
from .outputs import describe_outputs, learning_places
from .task import Task, source_of, target_columns
from .teaching.job import taught
from .teaching.teacher import (
    LABELS,
    Teacher,
    for_labels,
    informed,
    labelled_part,
    with_classes_of,
)

JOBS: list[Job] = [reconstruct.JOB, detect.JOB, segment.JOB]
BY_OUTPUT: list[Recognise] = [custom.recognise, classify.recognise, regress.recognise]
"""These share the outputs of a model that none of the `JOBS` claims."""
_SMOKE_BATCHES = 2
_Value = TypeVar("_Value")


def smoke_samples(state: ModelState, data: Data, settings: Settings) -> int:
    """Data without targets that only holds the inputs that decide shapes makes a smoke run."""
    request = request_of(data)
    is_smoke = not request.target_names and request.input_count <= len(state.survey.shape_inputs)
    return _SMOKE_BATCHES * settings.batch_size * is_smoke


def _claimed(
    state: ModelState, data: Data, settings: Settings, is_smoke: bool
) -> tuple[Job | None, Sequence[int]]:
    """A model that cannot run is refused before its data is opened."""
    is_blocked = state.survey.blocking(state.graph, state.outputs(settings.loss_at)[:1])
    for job in JOBS if settings.task or not (is_smoke or is_blocked) else ():
        if places := job.claim(state, data, settings):
            if callable(settings.loss):
                raise SettingsError("a loss function needs arrays as targets, and no --task")
            return job, places
    return None, ()


def with_classes(
    state: ModelState, data: Data, settings: Settings, notify: Notify, teacher: Teacher | None
) -> tuple[ModelState, int]:
    """The model with the head that the settings ask for, and how many old classes that keeps."""
    read_for(state, data, settings)
    if language.claims(state, data, settings):
        return state, 0
    if teacher:
        if labelled_part(data, settings) is not data:
            return informed(with_classes_of(teacher, state, settings, notify), teacher, data), 0
        return with_classes(informed(state, teacher, data), data, settings, notify, None)
    job, _ = _claimed(state, data, settings, bool(smoke_samples(state, data, settings)))
    if job:
        return job.with_classes(state, data, settings, notify), 0
    return heads.with_classes(state, data, settings, notify)


def infer_task(
    state: ModelState,
    data: Data,
    settings: Settings,
    notify: Notify,
    synthetic_samples: int = 0,
    teacher: Teacher | None = None,
) -> tuple[Task, Source]:
    """The task, and the data as it reads it. With `synthetic_samples`, the data is drawn."""
    read_for(state, data, settings)
    if teacher and synthetic_samples:
        raise DataError("a teacher needs samples; give --data or --input. They need no labels")
    if language.claims(state, data, settings):
        return language.task_of(state, data, settings, notify, synthetic_samples, teacher)
    if not teacher:
        return _from_targets(state, data, settings, notify, synthetic_samples)
    if not (labelled := labelled_part(data, settings)):
        return taught(state, teacher, None, None, data, settings, notify)
    try:
        task, source = _from_targets(state, labelled, for_labels(settings), notify)
    except DataError as error:
        hint = f". To learn from the teacher alone, give --loss-weight {LABELS}=0"
        raise DataError(f"{error}{hint * (labelled is data)}") from None
    own = source if labelled is data else None
    return taught(state, teacher, task, own, data, settings, notify)


def _from_targets(
    state: ModelState, data: Data, settings: Settings, notify: Notify, synthetic_samples: int = 0
) -> tuple[Task, Source]:
    job, places = _claimed(state, data, settings, is_smoke := bool(synthetic_samples))
    places = places or learning_places(state, settings.loss_at, data, is_smoke, notify)
    known = names_of(state.graph, places)
    losses = by_output(settings.loss)
    chosen = _by_tensor("loss", losses, known)
    further = _further_targets(known, data) if callable(settings.loss) else {}
    offered = known | further
    indices = places if job else _learning_outputs(state, offered, data, settings, notify, is_smoke)
    targets = partial(target_columns, offered, data, job is not reconstruct.JOB)
    feeding, ports, program, feeds = infer_inputs(
        state, indices, data, notify, synthetic_samples, settings.seed, targets
    )
    columns = targets()
    outputs = [
        output._replace(loss=chosen.get(output.port.index, losses.get(OTHER_OUTPUTS)))
        for output in describe_outputs(state, ports.outputs, program, columns)
    ]
    labels = with_added_classes(labels_of(data), state)
    others = {key: columns[key] for key in further}
    situation = Situation(
        settings, notify, synthetic_samples, others, labels, state, feeds, list(columns.values())
    )
    found = _ask_jobs([job.recognise] if job else BY_OUTPUT, outputs, situation)
    objectives = _weighted([objective for objective, _ in found], settings, known)
    _require_effect(chosen, objectives, settings, known)
    if labels and not any(list(objective.class_names) == labels for objective in objectives):
        raise unfitting_labels(labels, filter(None, (o.class_count for o in objectives)))

    task = Task(
        ports,
        feeding,
        objectives,
        {i: known[i] for i in indices} | further,
        bool(synthetic_samples),
    )
    source = source_of(feeds | {f: feed for _, own in found for f, feed in own.items()}, data)
    if synthetic_samples:
        notify(f"No data was given: this is a smoke run on {synthetic_samples} synthetic samples.")
    return task, source


def _further_targets(known: Mapping[int, Sequence[str]], data: Data) -> dict[int, Sequence[str]]:
    """A function may take targets beyond one for each output, and under names of their own."""
    names = request_of(data).target_names
    outputs = {n.casefold() for o in known.values() for n in o}
    own = [name for name in names if name and name.casefold() not in outputs]
    own += [str(position) for position in range(len(known) + len(own), len(names))]
    return {-1 - position: [name] for position, name in enumerate(own)}


def _learning_outputs(
    state: ModelState,
    offered: Mapping[int, Sequence[str]],
    data: Data,
    settings: Settings,
    notify: Notify,
    is_smoke: bool,
) -> list[int]:
    graph, names = state.graph, request_of(data).target_names
    known = {index: offered[index] for index in offered if index >= 0}
    real = [i for i in known if graph.tensors[i].is_real or decision_at(graph, i)]
    taken = assign(offered, names, "output")
    given = [index for index in taken if index in known]
    are_named = any(name for name, index in zip(names, taken, strict=True) if index in known)
    if is_smoke or (callable(settings.loss) and not are_named):
        given = real or list(known)
    is_mirror = reconstruct.mirror_of_input(state, list(known)) is not None
    if not given:
        hint = ", or --task reconstruct" * is_mirror
        raise DataError(f"there are no targets; give --target or --data, or a --teacher{hint}")
    state.require_runnable(given)
    if is_mirror and not is_smoke and (contents := contents_of(data)).lack and not contents.targets:
        raise DataError(f"{contents.lack}. An autoencoder needs none, with --task reconstruct")
    for index, (name, *_) in known.items():
        if index not in given:
            notify(f"The output '{name}' has no target and is left out.")
    return [index for index in known if index in given]


def _ask_jobs(
    jobs: Sequence[Recognise], outputs: Sequence[Output], situation: Situation
) -> list[Found]:
    """The objectives in the order of their outputs, each with a name of its own."""
    order, found = [output.port.index for output in outputs], list[Found]()
    for job in jobs:
        taken = {port.index for objective, _ in found for port in objective.ports}
        found += job([output for output in outputs if output.port.index not in taken], situation)
    found.sort(key=lambda entry: order.index(entry[0].ports[0].index))
    decided = {o.port.index: o.decided.tensors for o in outputs if o.decided}
    for position, (objective, feeds) in enumerate(found):
        own = {p.index: decided[p.index] for p in objective.ports if p.index in decided}
        found[position] = replace(objective, decisions=own), feeds
    names = [objective.name for objective, _ in found]
    return [
        (o if names.count(o.name) == 1 else replace(o, name=f"%{o.ports[0].index}"), feeds)
        for o, feeds in found
    ]


def _by_tensor(
    setting: str, given: Mapping[str, _Value], known: Mapping[int, Sequence[str]]
) -> dict[int, _Value]:
    names = [name for name in given if name != OTHER_OUTPUTS]
    try:
        return {i: given[n] for i, n in zip(assign(known, names, "output"), names, strict=True)}
    except DataError as error:
        raise SettingsError(f"{flag(setting)}: {error}") from None


def _weighted(
    objectives: Sequence[Objective], settings: Settings, known: Mapping[int, Sequence[str]]
) -> list[Objective]:
    weights = _by_tensor("loss_weight", by_output(settings.loss_weight), known)
    alone = {o.ports[0].index for o in objectives if len(o.ports) == 1}
    for index in weights.keys() - alone:
        raise SettingsError(f"--loss-weight: the output '{known[index][0]}' has no loss of its own")
    weighted = [replace(o, weight=weights.get(o.ports[0].index, 1.0)) for o in objectives]
    if not any(objective.weight for objective in weighted):
        raise SettingsError("--loss-weight: every loss has the weight 0")
    return weighted


def _require_effect(
    chosen: Mapping[int, LossChoice],
    objectives: Sequence[Objective],
    settings: Settings,
    known: Mapping[int, Sequence[str]],
) -> None:
    for index in chosen.keys() - {
        port.index for objective in objectives for port in objective.ports
    }:
        raise SettingsError(f"--loss: the output '{known[index][0]}' has no target")
    for job in (
        {objective.job for objective in objectives} - {settings.task} if settings.task else ()
    ):
        raise SettingsError(
            f"--task is {settings.task}, but the targets are for {job or 'a function'}"
        )
    if settings.ignore_label is not None and not any(o.loss.is_selective for o in objectives):
        raise SettingsError("--ignore-label needs a built-in loss over classes or single values")
