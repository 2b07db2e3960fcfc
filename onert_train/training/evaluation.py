"""Forward passes over a source, for its figures."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ..data.columns import Notify
from ..data.given import Data, validation_of
from ..data.source import Source
from ..errors import DivergedError
from ..kernels.arrays import Array
from ..machine import usable_cores
from ..runtime.executable import Allowance, Executable
from ..settings import Settings
from ..state import ModelState
from ..tasks.expecting import read_for
from ..tasks.figures import Evaluation
from ..tasks.infer import infer_task
from ..tasks.scoring import Reading, Scoring
from ..tasks.task import Task
from ..tasks.teaching.teacher import LABELS, for_labels, informed, labelled_part, open_teacher
from .cluster import Cluster, get_cluster
from .input_range import doubt_about_range
from .results import Observer

Tick = Callable[[int, int], None]


def allowance_for(settings: Settings, cluster: Cluster) -> Allowance:
    """One rank's share of the batch and of its host's cores."""
    threads = settings.threads or max(1, usable_cores() // cluster.on_this_host)
    rows = math.ceil(settings.batch_size / cluster.size)
    return Allowance(rows, threads, settings.backend, settings.memory_budget)


def summed(
    executable: Executable,
    scoring: Scoring,
    source: Source,
    cluster: Cluster,
    tick: Tick | None = None,
) -> Array:
    positions, sums, done = cluster.share(np.arange(len(source))), scoring.zeros(len(source)), 0
    with executable.limited():
        for pick in executable.picks(source, source.rows[positions]):
            if source.part_counts is None:
                factors = [np.zeros(len(pick.rows))] * len(scoring.loss_weights)
                results = executable.run(source, pick, scoring, factors)
            else:
                parts = executable.run_in_parts(source.at(pick.rows), Reading(scoring))
                results = scoring.of_means(parts, source.part_counts[pick.rows], source, pick)
            own = positions[done : (done := done + len(pick.rows))]
            scoring.add(sums, results, source.weights(pick.rows), own)
            if tick:
                tick(done, len(positions))
    cluster.sum(sums)
    return sums


def measure(
    executable: Executable,
    scoring: Scoring,
    source: Source,
    cluster: Cluster,
    tick: Tick | None = None,
    reviews: bool = False,
) -> Evaluation:
    sums = summed(executable, scoring, source, cluster, tick)
    if not np.isfinite(sums).all():
        where = executable.locate_fault(source, scoring, [0] * len(scoring.loss_weights), False)
        raise DivergedError(f"the loss is not finite, {where or 'in its sum'}")
    figures = scoring.evaluation(sums, len(source))
    return replace(figures, mistakes=scoring.mistakes(sums, source)) if reviews else figures


def check_range(
    state: ModelState,
    task: Task,
    source: Source,
    figures: Evaluation,
    executable: Executable,
    cluster: Cluster,
    notify: Notify,
) -> None:
    """The executable lends its threads and memory."""
    scoring, as_given = task.scoring(), cache(partial(executable.sibling, state.graph))

    def figures_of(samples: Source) -> Evaluation | None:
        sums = summed(as_given(), scoring, samples, cluster)
        return scoring.evaluation(sums, len(samples)) if np.isfinite(sums).all() else None

    if warning := doubt_about_range(state, task, source, figures, figures_of, as_given):
        notify(warning)


def evaluate(
    state: ModelState,
    data: Data,
    settings: Settings,
    observer: Observer,
    top_k: int,
    reviews: bool = False,
) -> Iterator[Evaluation]:
    """The figures of the data, and then those of its validation part, if it has one."""
    read_for(state, data, settings)
    is_labelled = settings.teacher and labelled_part(data, settings) is data
    if is_labelled:
        observer.on_note(f"The labels judge; with --loss-weight {LABELS}=0 the teacher would.")
    teacher = None if is_labelled else open_teacher(state, settings)
    state = informed(state, teacher, data) if teacher else state
    settings = for_labels(settings) if is_labelled else settings
    task, source = infer_task(state, data, settings, observer.on_note, teacher=teacher)
    cluster, scoring = get_cluster(settings.distributed), task.scoring(top_k, reviews=reviews)
    executable = Executable(state.graph, task.ports, source, allowance_for(settings, cluster))
    tick = partial(observer.on_progress, "Evaluating")
    source = task.counting(source, observer.on_note)
    source.inspect(observer.on_note)
    figures = measure(executable, scoring, source, cluster, tick, reviews)
    check_range(state, task, source, figures, executable, cluster, observer.on_note)
    yield figures
    if held_out := validation_of(data):
        task, scoring = task.judging, task.judging.scoring(top_k, reviews=reviews)
        source = task.counting(task.bind(held_out), observer.on_note)
        source.inspect(observer.on_note)
        yield measure(executable, scoring, source, cluster, tick, reviews)
