"""`LRFinder`: measures a model's skill and its largest stable learning rate, without training it.

Unlike a learning rate range test, it takes no series of steps. It does a line search along the
optimizer's first update, on one fixed batch.

A `Sampler` holds samples: their rows in the dataset, and a reader (`Feed`) for each input and
target (`Field`).
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...data.arrays.disk_array import DiskArray
from ...data.arrays.feed import ArrayFeed
from ...data.feed import Feed
from ...data.sampler import Field, Sampler
from ...machine import MB
from ..config import RunConfig
from ..measurement import sum_scores
from ..setup import TrainingSetup
from ..trainer import Trainer
from . import constants
from .line_search import LossLine, trace_first_update

_MAX_TRIALS = 6
_FALLBACK_FIRST_LR = 1e-3  # The first trial if the loss is 0.
_MAX_LR_RATIO = 10  # Between one trial and the next.
_CONVERGED_LR_RATIO = 1.4
_BRACKET_MARGIN = 1.1  # An estimate within this factor of an earlier trial would add nothing.


class LRFinder:
    """A few fixed training samples, and the measurements that the automatic recipe makes on them.

    The samples are stored as the model gets them, so none is decoded or drawn a second time. Each
    also has a mismatched target, that of another sample, which shows the loss of guessing.
    """

    def __init__(self, setup: TrainingSetup, config: RunConfig) -> None:
        task = setup.task
        budget = round(len(setup.training) * config.epochs * constants.PROBE_SHARE)
        min_samples, max_samples = constants.PROBE_SAMPLES
        subset = setup.training.random_subset(max_samples, config.seed)
        self._task = task
        self._samples = _store_samples(subset.subset(slice(max(budget, min_samples))))
        batch_size = int(np.clip(budget, *constants.PROBE_BATCH_SIZES))
        self.batch = self._samples.subset(slice(batch_size))  # For line searches and for rollback.
        mismatched = [
            replace(objective, fields=[_mismatched_field(field) for field in objective.fields])
            for objective in task.objectives
        ]
        # One forward pass gives the losses for both kinds of targets.
        self._scoring = replace(task, objectives=[*task.objectives, *mismatched]).make_scoring()

    @cached_property
    def _loss_of_zeros(self) -> float:
        return self._task.compute_loss_of_zeros(self.batch)

    def _compute_losses(self, trainer: Trainer, sampler: Sampler) -> tuple[float, float]:
        """Return the loss with the true targets, and the loss with the mismatched ones."""
        cluster = trainer.config.hardware.cluster
        sums = sum_scores(trainer.executable, self._scoring, sampler, cluster)
        losses = self._scoring.get_weighted_losses(sums)
        half = len(losses) // 2
        return sum(losses[:half]), sum(losses[half:])

    def compute_guessing_loss(self, trainer: Trainer) -> float:
        """Return the batch's loss for zero outputs or for mismatched targets, whichever is less."""
        _, mismatched_loss = self._compute_losses(trainer, self.batch)
        return min(self._loss_of_zeros, mismatched_loss)

    def measure_skill(self, trainer: Trainer) -> float:
        """Return a score from 0, for outputs unrelated to the targets, to 1 for a perfect match."""
        loss, mismatched_loss = self._compute_losses(trainer, self._samples)
        if loss == mismatched_loss and self._are_all_targets_equal():
            return 1.0  # Skill cannot be measured, so assume that the model has much to lose.
        if 0 <= loss < mismatched_loss < math.inf:
            return 1 - loss / mismatched_loss
        return 0.0

    def _are_all_targets_equal(self) -> bool:
        for field, feed in self._samples.feeds.items():
            if field.role == "target":
                first_target = feed.column.read(np.zeros(1, np.intp))
                if not all((chunk == first_target).all() for _, chunk in feed.column.chunks()):
                    return False
        return True

    def measure_gradient(self, trainer: Trainer) -> tuple[float, float]:
        """Return the mean loss, and the squared length of its gradient in the step scale."""
        samples = self._samples
        gradient, sums = trainer.compute_gradient(samples, samples.rows)
        if gradient is None:
            return 0.0, 0.0
        squared_norm = trainer.optimizer.compute_scaled_square(gradient)
        gradient.fill(0)  # The next backward pass adds to this array.
        if trainer.config.reduction == "sum":  # Both gradients then grow with their batches.
            batch_size = min(trainer.config.batch_size, len(trainer.setup.training))
            squared_norm *= batch_size / len(samples) ** 2
        return trainer.scoring.get_total_loss(sums), squared_norm

    def find_max_stable_lr(self, trainer: Trainer, limit: float = math.inf) -> float | None:
        """Return the learning rate at which one update overshoots so far that it gains nothing.

        The result is at most `limit`. It is None if the gradient is zero or not finite.
        """
        with trace_first_update(trainer, self.batch) as line:
            if not 0 < line.slope < math.inf:
                return None
            if self._is_overconfident_loss(line.start):
                # Even a step that wrecks an overconfident model would lower its loss.
                # So stop at twice the learning rate at which the initial slope would reach 0 loss.
                limit = min(limit, 2 * line.start / line.slope)
            return _find_break_even_lr(line, limit)

    def is_overconfident(self, trainer: Trainer) -> bool:
        """Return whether the model is so sure of wrong answers that zeros would clearly beat it."""
        return self._is_overconfident_loss(trainer.compute_loss(self.batch))

    def _is_overconfident_loss(self, loss: float) -> bool:
        return loss > constants.OVERCONFIDENT_LOSS_RATIO * self._loss_of_zeros


def _mismatched_field(field: Field) -> Field:
    return field._replace(role="mismatched target")


def _store_samples(sampler: Sampler) -> Sampler:
    """Return a copy of the samples in which each also has the previous sample's targets."""
    weights = None if sampler.sample_weights is None else sampler.get_weights(sampler.rows)
    target_fields = [field for field in sampler.feeds if field.role == "target"]
    shifted_targets = _store_feeds(sampler.with_rows(np.roll(sampler.rows, 1)), target_fields)
    feeds = _store_feeds(sampler, sampler.feeds)
    if sampler.identities is not None:
        feeds[target_fields[0]].identities = sampler.identities[sampler.rows]
    for field, feed in shifted_targets.items():
        feeds[_mismatched_field(field)] = feed
    return Sampler(feeds, np.arange(len(sampler)), weights)


def _store_feeds(sampler: Sampler, fields: Iterable[Field]) -> dict[Field, Feed]:
    """Read these fields of every sample once, and return feeds that replay the values."""
    feeds = {field: sampler.feeds[field] for field in fields}
    arrays = {
        field: DiskArray((len(sampler), *feed.shape), feed.dtype, max_memory_bytes=MB)
        for field, feed in feeds.items()
    }
    for position, row in enumerate(sampler.rows.reshape(-1, 1)):
        batch = sampler.make_batch(row)
        for field, feed in feeds.items():
            arrays[field].write(position, feed.read(batch))
    return {
        field: ArrayFeed(arrays[field].column, feed.shape, feed.dtype)
        for field, feed in feeds.items()
    }


def _find_break_even_lr(line: LossLine, limit: float) -> float:
    """Return the learning rate at which the loss is back at its starting value, up to `limit`.

    Each trial fits a parabola to the starting loss, its slope and the latest loss. If the estimate
    leaves the bracket that the earlier trials have set, the search bisects that bracket instead.
    """
    stable_lr = 0.0  # The latest trial that lowered the loss.
    unstable_lr = math.inf  # The latest trial that did not.
    learning_rate = min(limit, 2 * abs(line.start) / line.slope or _FALLBACK_FIRST_LR)
    for _ in range(_MAX_TRIALS):
        loss_change = line.loss_at(learning_rate) - line.start
        if loss_change < 0:
            stable_lr = learning_rate
        else:
            unstable_lr = learning_rate
        quadratic_term = loss_change + line.slope * learning_rate
        estimate = math.inf
        if quadratic_term > 0:
            estimate = line.slope * learning_rate**2 / quadratic_term
        estimate = max(estimate, learning_rate / _MAX_LR_RATIO)
        estimate = min(estimate, learning_rate * _MAX_LR_RATIO, limit)
        has_bracket = stable_lr > 0 and unstable_lr < math.inf
        is_inside = _BRACKET_MARGIN * stable_lr < estimate < unstable_lr / _BRACKET_MARGIN
        if has_bracket and not is_inside:
            estimate = math.sqrt(stable_lr * unstable_lr)
        if 1 / _CONVERGED_LR_RATIO < estimate / learning_rate < _CONVERGED_LR_RATIO:
            return estimate
        learning_rate = estimate
    return learning_rate
