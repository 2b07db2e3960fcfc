"""What a run is about, settled before any step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..data.columns import Notify
from ..data.given import Data, request_of, validation_of
from ..data.source import Source, split_positions
from ..edits.caveats import caveats
from ..edits.export import serialized
from ..edits.reach import reached_from, without_gradient
from ..edits.selection import Choice
from ..edits.trainable import Trainable, make_trainable, require_parameters, with_late_merging
from ..errors import SettingsError
from ..settings import Settings, as_plain
from ..state import ModelState
from ..tasks.habits import usual_settings
from ..tasks.infer import infer_task, smoke_samples, with_classes
from ..tasks.task import Task
from ..tasks.teaching.teacher import Teacher, open_teacher
from .cluster import get_cluster


@dataclass(frozen=True, eq=False)
class Problem:
    state: ModelState
    task: Task
    trainable: Trainable
    training: Source
    validation: Source | None = None
    kept_classes: int = 0  # Those that the model had before `--add-classes`.
    chosen: Mapping[str, Any] = field(default_factory=dict)  # The job's own settings.
    teacher: Teacher | None = None
    origin: ModelState | None = None  # What `state` was converted from.

    @property
    def name(self) -> str:
        return self.state.name

    @property
    def labelled_samples(self) -> int:
        """The training samples, where one with many boxes or pixels counts as several."""
        return len(self.training) * self.task.objectives[0].habit.worth

    def inspect(self, notify: Notify) -> None:
        """The checks of the data that take time or memory."""
        for source in self.training, self.validation:
            if source and (source is self.training or source.feeds is not self.training.feeds):
                source.inspect(notify)
        if not (self.kept_classes or self.task.is_synthetic) and (
            gaps := self.task.missing(self.training)
        ):
            notify(gaps)

    def flops(self) -> int:
        """Of one forward run of the file, in all time steps."""
        return int(sum(self.state.survey.flops.values()) * self.task.runs_of(self.training))


def choice_of(settings: Settings) -> Choice:
    return Choice(
        **{name: value for name, value in vars(settings).items() if name in Choice._fields}
    )


def pose(
    state: ModelState,
    data: Data,
    settings: Settings,
    notify: Notify,
    teacher: Teacher | None = None,
) -> Problem:
    """With all samples for training. Without data, they are drawn at random."""
    teacher = teacher or open_teacher(state, settings)
    state, kept = with_classes(state, data, settings, notify, teacher)
    drawn = smoke_samples(state, data, settings)
    task, source = infer_task(state, data, settings, notify, drawn, teacher)
    reached = reached_from(state.graph, task.scored, through_time=task.steps > 1)
    flops = sum(state.survey.flops.values()) // task.batch
    chosen = usual_settings(task, source, flops, bool(state.new_head), settings, notify)
    choice = choice_of(replace(settings, **chosen))._replace(heads=task.heads, fixed=task.fixed)
    trainable = make_trainable(state, task.outputs, choice, reached)
    trainable = with_late_merging(trainable) if task.merges_late else trainable
    if trainable.unreached:
        is_all = not trainable.parameters
        notify(without_gradient(trainable.graph, task.scored, trainable.unreached, is_all))
    return Problem(
        state, task, trainable, source, kept_classes=kept, chosen=chosen, teacher=teacher
    )


def split(problem: Problem, data: Data, settings: Settings, notify: Notify) -> Problem:
    """Which samples train, and which validate."""
    task, given = problem.task, validation_of(data)
    source = task.counting(problem.training, notify)
    if not settings.validation_split:
        held_out = task.judging.counting(task.judging.bind(given), notify) if given else None
        return replace(problem, training=task.learnable(source, notify), validation=held_out)
    if request_of(data).validation:
        raise SettingsError("--validation-data and --validation-split exclude each other")
    if given:
        notify("The data's own validation part is left out, since a split was asked for.")
    labels, seed = task.strata(source), settings.seed if settings.shuffle else None
    kept, held = split_positions(len(source), settings.validation_split, labels, seed)
    for side, positions in ("training", kept), ("validation", held):
        if labels is not None and len(missing := np.setdiff1d(labels, labels[positions])):
            why = "" if settings.shuffle else ", which without shuffling is cut from the end"
            shown = ", ".join(map(str, missing[:10]))
            notify(f"Warning: the {side} part of the split{why} misses the classes {shown}.")
    training = task.learnable(source.subset(kept), notify)
    return replace(problem, training=training, validation=source.subset(held))


def vet(problem: Problem, settings: Settings, notify: Notify, may_idle: bool) -> None:
    """Refuses now what would fail or hang later, and warns of what will go stale in the file."""
    state, trainable, training = problem.state, problem.trainable, problem.training
    if (settings.flip or settings.crop) and not any(feed.is_augmented for feed in training.inputs):
        raise SettingsError("--flip and --crop need a folder of pictures as --data")
    if (
        settings.augment
        and training.part_counts is None
        and not any(feed.is_augmented for feed in training.inputs)
    ):
        raise SettingsError("--augment needs a folder of pictures or sounds as --data")
    if not may_idle:
        require_parameters(trainable, state.name, settings.train_bias_only)
    if (cluster := get_cluster(settings.distributed)).size > 1:
        # Ranks that disagree would wait for each other forever, or sum unlike gradients.
        common = as_plain(replace(settings, threads=None, backend="auto"))
        mine = state.digest(), len(training), len(problem.validation or ()), common
        if cluster.agree(mine) != mine:
            raise SettingsError("this rank's model, sample count or settings differ from rank 0's")
    edited = replace(problem.task.remembered_by(state), graph=trainable.graph)
    if trainable.graph is not state.file.graph:
        serialized(edited)
    for note in caveats(edited, {parameter.tensor for parameter in trainable.parameters}):
        notify(note)
