"""What would train in a model, and whether its gradients match finite differences."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.columns import silent
from ..data.source import Source
from ..errors import ModelError, SettingsError
from ..kernels.arrays import Array
from ..settings import Settings
from .learner import Learner
from .problem import Problem

TOLERANCE = 1e-4
_STEPS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-4, 1e-9)  # A step that crosses a kink is wrong by itself.
_FLOPS_BUDGET = 6e10
_FLOPS_PER_NODE = 1e6  # What the interpreter's share of an operator costs.


@dataclass(frozen=True)
class Comparison:
    """The loss's slope along one random direction in these tensors."""

    tensors: Sequence[int]
    analytic: float
    numeric: float
    error: float  # Relative, beyond what float64 rounding explains.


def compare_slope(loss_at: Callable[[float], float], analytic: float) -> tuple[float, float]:
    """The central difference that agrees best, and its error."""
    best = (math.nan, math.inf)
    for step in _STEPS:
        ahead, behind = loss_at(step), loss_at(-step)
        numeric = (ahead - behind) / (2 * step)
        # Rounding may excuse a difference only at the first step, where it is smallest.
        noise = 1e-14 * (abs(ahead) + abs(behind)) / _STEPS[0]
        error = max(0, abs(numeric - analytic) - noise) / max(abs(numeric), abs(analytic), 1e-300)
        if error < best[1] and math.isfinite(numeric - analytic):
            best = (numeric, error)
        if best[1] < TOLERANCE / 10:
            break
    return best


def _pinned(source: Source, count: int) -> Source:
    """Its first rows, which stay the same even if their owner draws them at random."""
    fetched = source.pick(source.rows[:count]).fetched
    return replace(source.subset(slice(count)), fetch=(lambda rows: fetched) if fetched else None)


def check_gradients(problem: Problem, settings: Settings) -> list[Comparison]:
    """In float64 and without rounding. Large models are checked in groups of tensors."""
    task, trainable, flops = problem.task, problem.trainable, problem.flops()
    problem = replace(
        problem, training=task.learnable(task.counting(problem.training, silent), silent)
    )
    trainable = trainable._replace(ranks={i: trainable.ranks[i] for i in trainable.late})
    plain = replace(
        settings, label_smoothing=0, class_weights=None, reduction="mean", step_scale=None
    )
    plain = replace(
        plain, batch_size=2, optimizer="sgd", momentum=0, memory_budget=None, distributed=False
    )
    source = _pinned(problem.training, 2 if flops < 1e9 else 1)
    rng = np.random.default_rng(settings.seed)
    learner = Learner(
        replace(problem, trainable=trainable, training=source), plain, float_type=np.float64
    )
    starts, spread = learner.tensors(), {}
    for index, values in starts.items():
        # Zero biases put many activations exactly on a kink; a nudge takes them off it.
        spread[index] = float(np.sqrt(np.mean(values * values))) or 0.1
        # While an adapter's one factor is near zero, the other has hardly any gradient.
        least = spread[index] * (100 if index in trainable.late else 1e-2)
        values += 1e-3 * (np.abs(values) + least) * rng.standard_normal(values.shape)
    learner.assign(starts)
    gradients = learner.tensors(learner.gradient(source, source.rows)[0])

    def direction(index: int) -> Array:
        drawn = spread[index] * rng.standard_normal(starts[index].shape)
        if (stored := trainable.graph.tensors[index].positions) is not None:
            drawn *= np.isin(np.arange(drawn.size), stored).reshape(drawn.shape)
        return drawn

    def compare(tensors: Sequence[int]) -> Comparison:
        directions = {index: direction(index) for index in tensors}

        def loss_at(step: float) -> float:
            learner.assign({index: starts[index] + step * directions[index] for index in tensors})
            return learner.loss_on(source)

        analytic = sum(float(np.vdot(gradients[index], directions[index])) for index in tensors)
        numeric, error = compare_slope(loss_at, analytic)
        learner.assign({index: starts[index] for index in tensors})
        return Comparison(tensors, analytic, numeric, error)

    forward = sum(step.phase == "forward" for step in learner.plan.schedule.steps)
    nodes = max(forward, len(trainable.graph.operations))
    cost = 4 * (len(source) * flops + _FLOPS_PER_NODE * nodes)
    count = min(len(starts), max(3, int(_FLOPS_BUDGET / cost)))
    return [compare(group.tolist()) for group in np.array_split(list(starts), count)]


def require_agreement(problem: Problem, comparisons: Sequence[Comparison]) -> float:
    """Returns the largest error."""
    worst, task = max(comparisons, key=lambda comparison: comparison.error), problem.task
    if worst.error < TOLERANCE:
        return worst.error
    found = (
        f"the gradients do not match finite differences, or are not finite: the loss has the "
        f"slope {worst.numeric:.6g}, but the gradients say {worst.analytic:.6g}"
    )
    if any(callable(objective.loss.choice) for objective in task.objectives):
        raise SettingsError(
            f"{found}. A loss function must return the gradient of each sample's own loss, and "
            "compute in float64 when it is given that"
        )
    raise ModelError(f"{problem.name}: {found}")
