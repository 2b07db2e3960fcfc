"""What would train in a model, and whether its gradients match finite differences."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..kernels.arrays import Array
from ..settings import Settings
from .preparation import Prepared
from .runner import Mode
from .task import Task
from .trainer import Trainer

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


def check_gradients(task: Task, prepared: Prepared, settings: Settings) -> list[Comparison]:
    """In float64 and without rounding. Large models are checked in groups of tensors."""
    settings = replace(settings, batch_size=2, optimizer="sgd", momentum=0, memory_budget=None)
    trainer = Trainer(
        task, prepared._replace(ranks={}), task.dataset, settings, float_type=np.float64
    )
    runner, weights, rng = trainer.runner, trainer.weights, np.random.default_rng(settings.seed)
    program = runner.program(runner.first_group)
    rows = task.dataset.rows[: 2 if program.flops() < 1e9 else 1]
    spread = {}
    for index, values in weights.direct.items():
        # Zero biases put many activations exactly on a kink; a nudge takes them off it.
        spread[index] = float(np.sqrt(np.mean(values * values))) or 0.1
        values += 1e-3 * (np.abs(values) + 1e-2 * spread[index]) * rng.standard_normal(values.shape)

    def loss() -> float:
        figures = runner.run(Mode.MEASURE, task.dataset, rows)[: len(task.objectives)]
        return float(sum(part[:, 0].mean() for part in figures))

    def compare(gradient: Array, tensors: Sequence[int]) -> Comparison:
        starts = {i: weights.direct[i].copy() for i in tensors}
        directions = {i: spread[i] * rng.standard_normal(starts[i].shape) for i in tensors}
        for index, direction in directions.items():
            direction *= np.reshape(
                weights.masks.get(index, np.ones(direction.size)), direction.shape
            )

        def loss_at(step: float) -> float:
            for index in tensors:
                weights.direct[index][...] = starts[index] + step * directions[index]
            return loss()

        analytic = sum(
            float(gradient[weights.slices[i]] @ directions[i].reshape(-1)) for i in tensors
        )
        numeric, error = compare_slope(loss_at, analytic)
        for index in tensors:
            weights.direct[index][...] = starts[index]
        return Comparison(tensors, analytic, numeric, error)

    cost = 4 * (len(rows) * program.flops() + _FLOPS_PER_NODE * len(program.nodes))
    count = min(len(spread), max(3, int(_FLOPS_BUDGET / cost)))
    with runner.engine.active():
        gradient, _ = trainer.gradient(task.dataset, rows)
        return [compare(gradient, group.tolist()) for group in np.array_split(list(spread), count)]
