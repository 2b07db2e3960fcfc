"""`--time-budget`: times a few steps, and chooses the epochs and frozen layers that fit.

The choice is made before the first epoch and reported as settings, so a run can be repeated on any
machine. A *workload* is such chosen settings, by name.
"""

import math
from collections.abc import Callable
from itertools import chain
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import blocks
from ...tasks.base import TaskContext
from ..callbacks.base import Callback
from ..comparison import choose_comparison_samples
from ..config import RunConfig
from ..exporter import CALIBRATION_SAMPLES
from ..loop import arrange_for_epoch
from ..results import Epoch
from ..run import Run
from ..setup import TrainingSetup
from ..trainer import Trainer
from . import constants
from .backbone import choose_trained_layers, count_layers
from .workload import Workload, is_transfer_learning, may_freeze

ApplyWorkload = Callable[[Workload], tuple[TrainingSetup, RunConfig]]

_TIMED_SECONDS = 0.4  # Of steps on new samples.
_COMPILATIONS = 3  # For steps, for evaluations and for the export.
_PROBED_SAMPLES = 400  # About what the automatic recipe and its rollback evaluate.
_LOW_RES_SAVING = 0.3  # Of a step's time.
_FREE_EPOCHS_FACTOR = 1.1
_NEGLIGIBLE_SECONDS = 1.0


class Deadline:
    """The moment that is `seconds` from now. With None, it never comes."""

    def __init__(self, seconds: float | None) -> None:
        self._end = perf_counter() + (math.inf if seconds is None else seconds)

    @property
    def seconds_left(self) -> float:
        return self._end - perf_counter()

    def halve(self) -> "Deadline":
        """Return the moment at which half of the time that is left has passed."""
        return Deadline(self.seconds_left / 2)


class SampleTimes(NamedTuple):
    """The seconds that one sample takes."""

    step: float  # In training, with whatever the caches hold.
    forward: float  # In an evaluation, likewise.
    caching: float  # More on its first use, to decode it and to run any frozen layers.


def fit_to_deadline(
    context: TaskContext, workload: Workload, apply: ApplyWorkload, deadline: Deadline
) -> Workload:
    """Return the workload with as many epochs as fit, and with more frozen layers if few do."""
    setup, config = apply(workload)
    cluster = config.hardware.cluster
    can_freeze = may_freeze(context.settings) and is_transfer_learning(setup)
    while True:
        estimate = _measure_run_time(setup, config)
        seconds = constants.PLANNED_SHARE * deadline.seconds_left
        # Further epochs on cached features may cost next to nothing beside the first.
        seconds = max(seconds, estimate(1) * _FREE_EPOCHS_FACTOR)
        most = max(constants.MAX_BUDGETED_EPOCHS, config.epochs)
        epochs = next(count for count in range(most, 0, -1) if estimate(count) <= seconds)
        excess = estimate(epochs) - deadline.seconds_left
        epochs, excess = cluster.broadcast_object((epochs, excess))
        num_layers = count_layers(setup)
        has_room = epochs >= constants.MIN_BUDGETED_EPOCHS and excess <= 0
        if has_room or not can_freeze or num_layers == 1:
            break
        # Timing takes time too, so a run that is far too long goes straight to the head alone.
        most_layers = 1 if excess > 0 else num_layers // 2
        num_layers = choose_trained_layers(setup, math.ceil(most_layers / 2), most_layers)
        workload = workload | {"train_last": num_layers}
        setup, config = apply(workload)
    if excess > 0:
        context.notifier.warn(
            f"--time-budget is too short even for the shortest run, which will take about "
            f"{math.ceil(excess)} s longer."
        )
    if "low_res_epochs" in workload:
        workload = workload | {"low_res_epochs": epochs * config.low_res_epochs // config.epochs}
    return workload | {"epochs": epochs}


def _measure_run_time(setup: TrainingSetup, config: RunConfig) -> Callable[[int], float]:
    """Return a function from the number of epochs to the seconds that the run would take."""
    start = perf_counter()
    trainer = Trainer(setup, config, "repeated")
    compiling = perf_counter() - start
    times = _time_samples(trainer)
    num_training = len(setup.training)
    num_compared = len(choose_comparison_samples(setup, config.seed))
    num_evaluated = 2 * num_compared + _PROBED_SAMPLES
    num_uncached = num_compared
    if trainer.draft.is_lossy:  # Exports are calibrated, and evaluated without the caches.
        num_evaluated += min(num_training, CALIBRATION_SAMPLES)
        num_uncached += 2 * num_compared
    fixed = _COMPILATIONS * compiling + num_evaluated * times.forward + num_uncached * times.caching
    per_step = times.step * (1 - _LOW_RES_SAVING * min(1, config.low_res_epochs / config.epochs))
    per_epoch = num_training * per_step + len(setup.validation or ()) * times.forward
    num_views = config.views if config.has_augmentation and config.views else 1

    def estimate(epochs: int) -> float:
        return fixed + epochs * per_epoch + min(epochs, num_views) * num_training * times.caching

    return estimate


def _time_samples(trainer: Trainer) -> SampleTimes:
    """Time the first batches. The learning rate is 0, so that nothing can diverge."""
    config = trainer.config
    sampler = arrange_for_epoch(trainer.setup.training, config, 0)
    rows = np.sort(sampler.rows)  # The feature cache is filled in runs of consecutive rows.
    batches = (rows[block] for block in blocks(len(rows), config.batch_size))
    warmup_batch = next(batches)
    timed = []
    with trainer.executable.limit_threads():
        trainer.step(sampler, warmup_batch, 0)
        trainer.compute_loss(sampler.with_rows(warmup_batch))
        start = perf_counter()
        for batch in chain(batches, [warmup_batch]):
            trainer.step(sampler, batch, 0)
            timed.append(batch)
            if config.hardware.cluster.any(perf_counter() - start > _TIMED_SECONDS):
                break
        first_use_end = perf_counter()
        for batch in timed:
            trainer.step(sampler, batch, 0)
        second_use_end = perf_counter()
        samples = sampler.with_rows(np.concatenate(timed))
        trainer.compute_loss(samples)
        forward = perf_counter() - second_use_end
    steps = second_use_end - first_use_end
    caching = max(0, first_use_end - start - steps)
    return SampleTimes(steps / len(samples), forward / len(samples), caching / len(samples))


class TimeLimit(Callback):
    """Ends a run early if the machine has slowed down so much that the next epoch would not fit."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._seconds_left = deadline.seconds_left  # When the last epoch ended.

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        seconds_left = self._deadline.seconds_left
        epoch_seconds = self._seconds_left - seconds_left
        self._seconds_left = seconds_left
        # Epochs that fill caches are slower than the next will be.
        is_typical = epoch.epoch > max(1, run.config.views)
        planned_seconds = (run.config.epochs - epoch.epoch) * epoch_seconds
        is_late = epoch_seconds > seconds_left and planned_seconds > _NEGLIGIBLE_SECONDS
        if run.config.hardware.cluster.any(is_typical and is_late) and not run.is_finished:
            run.should_finish = True
            run.notifier.warn(
                f"--time-budget has run out after {epoch.epoch} of {run.config.epochs} epochs. "
                "The same settings without it would train them all."
            )
