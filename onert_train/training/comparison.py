"""The starting model and the written one, measured on the same samples."""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.columns import silent
from ..data.given import Data, asked_as, held_out_part
from ..data.source import Source
from ..errors import DataError, DivergedError, SettingsError
from ..runtime.executable import Executable
from ..runtime.memory import tidy
from ..tasks.figures import Evaluation, headline
from ..tasks.infer import infer_task
from ..tasks.teaching.teacher import for_labels
from .cluster import get_cluster
from .evaluation import allowance_for, measure
from .problem import Problem
from .results import History
from .run import Run

_FEWEST, _MOST, _SHARE = 128, 2048, 1 / 8
_FREE_FLOPS = 2e9  # So much takes no time that anyone notices.
_NOISE_IN_ACCURACY, _NOISE_IN_LOSS = 0.02, 0.01
_MOST_VALUES, _FEWEST_FOR_A_MEAN, _CLEARLY = 1 << 18, 16, 1.5
_TOO_FEW_TO_TELL, _LEAST_AGREEMENT = 100, 0.9
# A short measurement is finished before a request to stop is answered, so that the first step can
# leave a checkpoint.
_PATIENCE = 2048


class Start(NamedTuple):
    samples: Source
    figures: Evaluation | None  # A smoke run has none.


def _yardstick(problem: Problem, seed: int) -> Source:
    """The validation data, or else a sample of the training data."""
    training = problem.training
    fewest = max(_FEWEST_FOR_A_MEAN, _FEWEST / problem.task.figures_per_sample(training))
    wanted = max(fewest, len(training) * _SHARE, _FREE_FLOPS / max(1, problem.flops()))
    if problem.validation or len(training) <= min(wanted, _MOST):
        return problem.validation or training
    drawn = training.drawn(int(min(wanted, _MOST)), seed + 1)
    return training.at(np.sort(drawn.rows))


def measure_start(run: Run) -> Start:
    """It also warns if the figures point to a wrong input range."""
    problem, learner = run.problem, run.learner
    tidy(problem.state)
    samples, figures = _yardstick(problem, run.settings.seed), None
    tick = partial(run.reporter.evaluating, patience=_PATIENCE)
    # In the training data, the step that meets such a number can say more about it.
    with nullcontext() if problem.validation else suppress(DivergedError):
        if not problem.task.is_synthetic:
            figures = learner.evaluate_as_written(samples, tick, is_untrained=True)
            learner.check_range(figures, run.notify)
    return Start(samples, figures)


def compare_with_teacher(run: Run, data: Data, start: Start) -> Evaluation | None:
    """Where labels judge, they judge the teacher too. One of another form is passed over."""
    problem, settings, before = run.problem, for_labels(run.settings), start.figures
    teacher = problem.teacher
    if not (teacher and before) or teacher.is_self or problem.task.judging is problem.task:
        return None
    held_out = held_out_part(data, settings)
    part, cluster = asked_as(held_out or data, data), get_cluster(settings.distributed)
    try:
        task, source = infer_task(teacher.state, part, settings, silent)
    except (DataError, SettingsError):
        return None
    executable = Executable(
        teacher.state.graph, task.ports, source, allowance_for(settings, cluster)
    )
    theirs = measure(
        executable, task.scoring(evaluates=True), source.at(start.samples.rows), cluster
    )
    figure = headline(theirs.accuracy, theirs.metrics)
    words = f"{figure[0]} {figure[1]:.2%}, " if figure else ""
    who = "The float model" if problem.origin is teacher.state else "The teacher"
    run.notify(f"{who} has {words}loss {theirs.loss:.4g} on the samples that judge this run.")
    if is_worse(theirs, before) and problem.origin is not teacher.state:
        run.notify(
            "Warning: the teacher is worse than the model. Check its classes and input range."
        )
    return theirs


def shortfall(problem: Problem, after: Evaluation | None, twin: Evaluation | None) -> str | None:
    """A warning, if a small file stays clearly behind its twin, which "before" does not show."""
    if not (after and problem.task.recovers):
        return None
    theirs, ours = (each and headline(each.accuracy, each.metrics) for each in (twin, after))
    if theirs and ours and theirs[1] - ours[1] > _NOISE_IN_ACCURACY:
        words = f"has {ours[0]} {ours[1]:.1%}, and its float twin {theirs[1]:.1%}"
    elif (agreement := (after.metrics or {}).get("agreement", 1)) < _LEAST_AGREEMENT:
        words = f"gives its float twin's answer for only {agreement:.1%} of the samples"
    else:
        return None
    return (
        f"Warning: the written model {words}. Give more samples or --epochs, or keep more bits "
        "with --quantize int8-weights or float16."
    )


def is_worse(after: Evaluation, before: Evaluation) -> bool:
    """The accuracy or the job's own figure decides, unless it has hardly moved."""
    was, now = (headline(each.accuracy, each.metrics) for each in (before, after))
    fall = was[1] - now[1] if was and now else 0
    has_risen = after.loss - before.loss > _NOISE_IN_LOSS * abs(before.loss)
    return fall > _NOISE_IN_ACCURACY or (fall >= 0 and has_risen)


def _better_constant(problem: Problem, after: Evaluation) -> float | None:
    (objective, *others), samples = (
        problem.task.judging.objectives,
        problem.validation or problem.training,
    )
    count = min(_FEWEST, _MOST_VALUES // math.prod(objective.ports[0].sample_shape))
    if others or min(count, len(samples)) < _FEWEST_FOR_A_MEAN:
        return None
    loss = objective.baseline(samples.drawn(count, 0))
    return loss if loss and after.outputs[0].loss > _CLEARLY * loss else None


def verdict(run: Run, history: History) -> str | None:
    """What the user must know beyond the figures."""
    problem, settings, before, after = run.problem, run.settings, history.before, history.after
    if not (before and after) or after is before:
        return None
    if is_worse(after, before):
        figures = f"loss {before.loss:.4g} to {after.loss:.4g}"
        was, now = (headline(each.accuracy, each.metrics) for each in (before, after))
        if was and now:
            figures = f"{was[0]} {was[1]:.1%} to {now[1]:.1%}, {figures}"
        advice = (
            "Leave --learning-rate out or lower it"
            if settings.learning_rate and "learning_rate" not in problem.chosen
            else "Check the labels, try a low --learning-rate"
        )
        return (
            f"Warning: the trained model is worse than the one that it started from, on the "
            f"{'validation' if problem.validation else 'training'} data: {figures}. {advice}"
            f"{'' if settings.keep_best else ', or give --keep-best'}."
        )
    if constant := _better_constant(problem, after):
        return (
            f"Warning: always giving the targets' mean has a loss of about {constant:.3g}, which "
            "beats the trained model. Bring inputs and targets to a size near 1, or train longer."
        )
    is_kept = not problem.state.new_head and (before.accuracy or 0) > 0.4
    if is_kept and not problem.validation and len(problem.training) < _TOO_FEW_TO_TELL:
        return (
            f"These {len(problem.training)} samples cannot show what the model has forgotten; "
            "--validation-data can."
        )
    return None
