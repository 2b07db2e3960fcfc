"""Checks a model's gradients against central finite differences, along random directions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.sampler import Sampler
from ..errors import ModelError, SettingsError
from ..kernels.arrays import Array
from ..messages import SILENT
from ..settings import Settings
from ..training.config import RunConfig, resolve_config
from ..training.setup import TrainingSetup
from ..training.trainer import Trainer

TOLERANCE = 1e-4
"""The largest relative error that passes the check."""

# Several step sizes are tried, since a step across a kink, such as ReLU's, gives a wrong slope.
_STEP_SIZES = (1e-5, 1e-6, 1e-7, 1e-8, 1e-4, 1e-9)
_RELATIVE_LOSS_NOISE = 1e-14  # The rounding error of a loss in float64.
_JITTER = 1e-3  # The relative size of the noise that is added to the weights before the check.

_BATCH_SIZE = 2
_COMPARED_SAMPLES = 8  # For a loss across the batch, which needs two identities or more.
_LARGE_MODEL_FLOPS = 1e9  # Such a model is checked on a single sample.
_FLOPS_BUDGET = 6e10  # For the whole check.
_OVERHEAD_FLOPS_PER_NODE = 1e6  # The time that Python needs to call an operator.
_FORWARD_PASSES_PER_GROUP = 4
_MIN_GROUPS = 3


@dataclass(frozen=True)
class SlopeComparison:
    """The loss's derivative along one random direction in a group of tensors, computed twice."""

    tensors: Sequence[int]
    analytic: float  # From backpropagation.
    numeric: float  # From finite differences.
    error: float  # Relative, and beyond what float64 rounding explains.


def check_gradients(setup: TrainingSetup, settings: Settings) -> list[SlopeComparison]:
    """Return one comparison per trainable tensor, or per group of tensors in a large model.

    The model runs in float64 and without quantization.
    """
    flops = setup.count_flops()
    num_samples = 1 if flops >= _LARGE_MODEL_FLOPS else _BATCH_SIZE
    if setup.task.spans_batch:
        num_samples = _COMPARED_SAMPLES
    setup = _make_check_setup(setup, num_samples)
    samples = setup.training
    trainer = Trainer(setup, _make_check_config(settings), float_type=np.float64)
    rng = np.random.default_rng(settings.seed)
    weights = trainer.copy_weights()
    scales = {index: _root_mean_square(values) or 0.1 for index, values in weights.items()}
    _add_jitter(setup, weights, scales, rng)
    trainer.assign_weights(weights)
    gradient, _ = trainer.compute_gradient(samples, samples.rows)
    assert gradient is not None
    gradients = trainer.weights.split_by_tensor(gradient.copy())

    def draw_direction(index: int) -> Array:
        direction = scales[index] * rng.standard_normal(weights[index].shape)
        stored_positions = setup.trainable.graph.tensors[index].positions
        if stored_positions is not None:  # A sparse tensor's other elements do not train.
            is_stored = np.isin(np.arange(direction.size), stored_positions)
            direction *= is_stored.reshape(direction.shape)
        return direction

    def compare(tensors: Sequence[int]) -> SlopeComparison:
        directions = {index: draw_direction(index) for index in tensors}

        def compute_loss_at(step: float) -> float:
            trainer.assign_weights({i: weights[i] + step * directions[i] for i in tensors})
            return trainer.compute_loss(samples)

        analytic = sum(float(np.vdot(gradients[index], directions[index])) for index in tensors)
        numeric, error = find_best_finite_difference(compute_loss_at, analytic)
        trainer.assign_weights({index: weights[index] for index in tensors})
        return SlopeComparison(tensors, analytic, numeric, error)

    num_groups = min(len(weights), _count_affordable_groups(trainer, flops))
    return [compare(group.tolist()) for group in np.array_split(list(weights), num_groups)]


def _make_check_setup(setup: TrainingSetup, num_samples: int) -> TrainingSetup:
    """Return the setup with a few fixed samples, and with only the deferred LoRA adapters.

    Those run beside their layer's weights until export. The layers of other adapters are checked
    through their full weights.
    """
    task, trainable = setup.task, setup.trainable
    samples = task.drop_ignored_samples(setup.training, SILENT)
    samples = task.select_training_samples(samples, SILENT)
    if samples.identities is not None:
        samples = samples.random_subset(num_samples, 0)
    ranks = {index: trainable.lora_ranks[index] for index in trainable.deferred_merges}
    return replace(
        setup,
        trainable=trainable._replace(lora_ranks=ranks),
        training=_take_fixed_samples(samples, num_samples),
    )


def _take_fixed_samples(sampler: Sampler, count: int) -> Sampler:
    """Return the first samples. They are fetched once, in case the dataset draws them at random."""
    fetched = sampler.make_batch(sampler.rows[:count]).fetched
    return replace(sampler.subset(slice(count)), fetch=(lambda rows: fetched) if fetched else None)


def _make_check_config(settings: Settings) -> RunConfig:
    """Return a config for the plain mean loss in one process, without any optimizer state."""
    config = resolve_config(replace(settings, distributed=False))
    return replace(
        config,
        hardware=replace(config.hardware, memory_budget=None),
        recipe=replace(
            config.recipe, optimizer="sgd", momentum=0, step_scale="none", layer_decay=1.0
        ),
        open_choices=frozenset(),
        batch_size=_BATCH_SIZE,
        reduction="mean",
        label_smoothing=0,
        class_weights=None,
    )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values * values)))


def _add_jitter(
    setup: TrainingSetup,
    weights: Mapping[int, Array],
    scales: Mapping[int, float],
    rng: np.random.Generator,
) -> None:
    """Add noise to the weights in place, since zero biases put many activations on a kink."""
    for index, values in weights.items():
        # An adapter needs more: while one factor is near zero, the other has hardly any gradient.
        is_adapter = index in setup.trainable.deferred_merges
        floor = scales[index] * (100 if is_adapter else 1e-2)
        values += _JITTER * (np.abs(values) + floor) * rng.standard_normal(values.shape)


def _count_affordable_groups(trainer: Trainer, flops_per_sample: int) -> int:
    """Return how many comparisons fit into `_FLOPS_BUDGET`, but at least `_MIN_GROUPS`."""
    forward_steps = sum(step.phase == "forward" for step in trainer.plan.schedule.steps)
    num_nodes = max(forward_steps, len(trainer.graph.operations))
    num_samples = len(trainer.setup.training)
    pass_cost = num_samples * flops_per_sample + _OVERHEAD_FLOPS_PER_NODE * num_nodes
    return max(_MIN_GROUPS, int(_FLOPS_BUDGET / (_FORWARD_PASSES_PER_GROUP * pass_cost)))


def find_best_finite_difference(
    loss_at: Callable[[float], float], analytic: float
) -> tuple[float, float]:
    """Return the central difference that agrees best with `analytic`, and its relative error."""
    best_numeric = math.nan
    best_error = math.inf
    for step in _STEP_SIZES:
        loss_plus = loss_at(step)
        loss_minus = loss_at(-step)
        numeric = (loss_plus - loss_minus) / (2 * step)
        # The allowance for rounding is that of the first step size. At the smaller ones it would
        # be large enough to excuse a wrong gradient.
        noise = _RELATIVE_LOSS_NOISE * (abs(loss_plus) + abs(loss_minus)) / _STEP_SIZES[0]
        error = max(0, abs(numeric - analytic) - noise) / max(abs(numeric), abs(analytic), 1e-300)
        if error < best_error and math.isfinite(numeric - analytic):
            best_numeric = numeric
            best_error = error
        if best_error < TOLERANCE / 10:
            break
    return best_numeric, best_error


def require_agreement(setup: TrainingSetup, comparisons: Sequence[SlopeComparison]) -> float:
    """Return the largest relative error, or raise an error if it is beyond the tolerance."""
    worst = max(comparisons, key=lambda comparison: comparison.error)
    if worst.error < TOLERANCE:
        return worst.error
    problem = (
        f"the gradients do not match finite differences, or are not finite: the loss has the "
        f"slope {worst.numeric:.6g}, but the gradients say {worst.analytic:.6g}"
    )
    has_custom_loss = any(callable(objective.loss.option) for objective in setup.task.objectives)
    if has_custom_loss:
        raise SettingsError(
            f"{problem}. A loss function must return the gradient of each sample's own loss, and "
            "compute in float64 when it is given that"
        )
    raise ModelError(f"{setup.state.name}: {problem}")
