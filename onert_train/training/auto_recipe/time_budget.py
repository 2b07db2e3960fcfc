"""`--time-budget`: times a few steps, and chooses the epochs and frozen layers that fit.

The choice is made before the first epoch and reported as settings, so a run can be repeated on any
machine.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import blocks
from ...messages import SILENT
from ...tasks.base import TaskContext
from ..comparison import choose_comparison_samples
from ..config import RunConfig
from ..deadline import Deadline
from ..exporter import CALIBRATION_SAMPLES
from ..loop import arrange_for_epoch
from ..setup import TrainingSetup
from ..trainer import Trainer, make_trainer_within_budget
from . import constants
from .backbone import choose_trained_layers, count_layers
from .head_stage import count_head_epochs, must_prepare_new_head
from .run_settings import ChosenSettings, can_center_steps, is_transfer_learning, may_freeze

ApplySettings = Callable[[ChosenSettings], tuple[TrainingSetup, RunConfig]]


class SampleTimes(NamedTuple):
    """The seconds that one sample takes."""

    step: float  # In training, with whatever the caches hold.
    forward: float  # In an evaluation, likewise.
    caching: float  # More on its first use, to decode it and to run any frozen layers.


def fit_to_deadline(
    context: TaskContext, chosen: ChosenSettings, apply: ApplySettings, deadline: Deadline
) -> ChosenSettings:
    """Return `chosen` with as many epochs as fit, and with more frozen layers if few do."""
    setup, config = apply(chosen)
    cluster = config.hardware.cluster
    can_freeze = may_freeze(context.settings) and is_transfer_learning(setup)
    while True:
        estimate = _measure_run_time(setup, config)
        seconds = constants.PLANNED_SHARE * deadline.seconds_left
        # Further epochs on cached features may cost next to nothing beside the first.
        seconds = max(seconds, estimate(1) * constants.FREE_EPOCHS_FACTOR)
        most = max(constants.MAX_BUDGETED_EPOCHS, config.epochs)
        epochs = next(count for count in range(most, 0, -1) if estimate(count) <= seconds)
        excess = estimate(epochs) - deadline.seconds_left
        epochs, excess = cluster.broadcast_object((epochs, excess))
        num_layers = count_layers(setup)
        has_room = epochs >= constants.MIN_BUDGETED_EPOCHS and excess <= 0
        if has_room or not can_freeze or 1 in (num_layers, chosen.get("train_last")):
            break
        # Timing takes time too, so a run that is far too long goes straight to the head alone.
        most_layers = 1 if excess > 0 else num_layers // 2
        num_layers = choose_trained_layers(setup, math.ceil(most_layers / 2), most_layers)
        chosen = chosen | {"train_last": num_layers}
        setup, config = apply(chosen)
    if excess > 0:
        context.notifier.warn(
            f"--time-budget is too short for one pass over the data. The run will take about "
            f"{math.ceil(excess)} s longer."
        )
    if "low_res_epochs" in chosen:
        chosen = chosen | {"low_res_epochs": epochs * config.low_res_epochs // config.epochs}
    return chosen | {"epochs": epochs}


def _measure_run_time(setup: TrainingSetup, config: RunConfig) -> Callable[[int], float]:
    """Return a function from the number of epochs to the seconds that the run would take."""
    start = perf_counter()
    trainer = make_trainer_within_budget(setup, config, "repeated", SILENT)
    is_automatic = config.is_open("learning_rate")
    is_centered = is_automatic and can_center_steps(setup, trainer.config)
    compiling = perf_counter() - start
    if is_centered:
        trainer.start_recipe(replace(config.recipe, step_scale="centered"))
    times = _time_samples(trainer)
    num_training = len(setup.training)
    num_compared = len(choose_comparison_samples(setup, config.seed))
    num_evaluated = 2 * num_compared
    num_uncached = num_compared
    head_epochs = config.recipe.head_first
    if is_automatic:
        num_evaluated += constants.CHECKS_PER_RUN * max(constants.PROBE_BATCH_SIZES)
        num_uncached += 2 * max(constants.PROBE_SAMPLES)
        if config.is_open("head_first") and must_prepare_new_head(setup, is_centered):
            head_epochs = count_head_epochs(config.count_steps(setup.training))
    if head_epochs or config.has_augmentation:  # Both read the samples once as they are.
        num_uncached += num_training
    if head_epochs:
        num_evaluated += num_training
    if trainer.draft.is_lossy:  # Exports are calibrated, and evaluated without the caches.
        num_evaluated += min(num_training, CALIBRATION_SAMPLES)
        num_uncached += 2 * num_compared
    fixed = constants.START_AND_END_SECONDS + constants.COMPILATIONS * compiling
    fixed += num_evaluated * times.forward + num_uncached * times.caching
    fixed += head_epochs * num_training * times.step / count_layers(setup)
    low_res_share = min(1, config.low_res_epochs / config.epochs)
    per_epoch = num_training * times.step * (1 - constants.LOW_RES_SAVING * low_res_share)
    per_epoch += config.count_steps(setup.training) * constants.STEP_OVERHEAD_SECONDS
    per_epoch += len(setup.validation or ()) * times.forward
    num_views = config.views if config.has_augmentation and config.views else 1

    def estimate(epochs: int) -> float:
        return fixed + epochs * per_epoch + min(epochs, num_views) * num_training * times.caching

    return estimate


def _time_samples(trainer: Trainer) -> SampleTimes:
    """Time the first batches. The learning rate is 0, so that nothing can diverge."""
    config = trainer.config
    sampler = arrange_for_epoch(trainer.setup.training, trainer.setup.task, config, 0)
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
            if config.hardware.cluster.any(perf_counter() - start > constants.TIMED_SECONDS):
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
