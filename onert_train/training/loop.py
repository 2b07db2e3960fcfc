"""The training loop over epochs and batches.

A `Sampler` holds the samples, and its `rows` are their indices in the dataset. A step's `sums` are
its summed losses and metrics, in one flat array.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..data.augmentation import Augmentation
from ..data.sampler import Sampler
from ..errors import DivergedError
from ..kernels.arrays import Array
from ..random_streams import Stream
from ..tasks.bound_task import BoundTask
from ..tasks.metrics.results import Evaluation
from .callbacks.base import StepResult
from .config import RunConfig
from .results import StopRequested
from .run import Run

Validate = Callable[[Sampler, bool], Evaluation | None]
"""Evaluates the validation samples after an epoch, and is told whether that was the last one."""


def run_epochs(run: Run, sampler: Sampler, validate: Validate) -> None:
    """Train from where `run.progress` stands until the run is finished."""
    try:
        with run.trainer.executable.limit_threads():
            while not run.is_finished:
                epoch = run.progress.epoch
                low_resolution = run.trainer.use_low_resolution(epoch < run.config.low_res_epochs)
                _run_steps(
                    run,
                    arrange_for_epoch(low_resolution or sampler, run.setup.task, run.config, epoch),
                )
                _end_epoch(run, validate)
    except (StopRequested, Exception) as error:
        for callback in run.callbacks:
            callback.on_interrupt(run, error)
        raise


def arrange_for_epoch(sampler: Sampler, task: BoundTask, config: RunConfig, epoch: int) -> Sampler:
    """Shuffle and augment from the seed and the epoch alone, so that resuming repeats both."""
    if config.shuffle:
        rng = np.random.default_rng([config.seed, Stream.SHUFFLE, epoch])
        sampler = sampler.shuffle(config.batch_size, rng)
    augmentation = None
    if config.has_augmentation:
        view = epoch % config.views if config.views else epoch
        augmentation = Augmentation(
            config.seed,
            view,
            config.flip,
            config.crop,
            config.augment,
            config.hardware.backend,
            mixes_audio=config.augment and task.allows_noise,
        )
    return replace(sampler, augmentation=augmentation)


def _run_steps(run: Run, sampler: Sampler) -> None:
    """Take the remaining steps of the current epoch."""
    trainer, config, progress = run.trainer, run.config, run.progress
    steps_per_epoch = config.count_steps(sampler)
    total = steps_per_epoch * config.epochs
    while progress.step < steps_per_epoch:
        started = time.perf_counter()
        done = progress.epoch * steps_per_epoch + progress.step
        first_row = progress.step * config.batch_size
        rows = sampler.rows[first_row : first_row + config.batch_size]
        is_stopping = config.hardware.cluster.any(run.observer.should_stop())
        sums = _take_step(run, sampler, rows, trainer.recipe.get_learning_rate(done, total))
        progress.add_step(sums, time.perf_counter() - started)
        run.use_trained_weights()
        step = StepResult(done + 1, total, trainer.scoring.get_total_loss(sums))
        for callback in run.callbacks:
            callback.on_step_end(run, step)
        if is_stopping:
            raise StopRequested


def _take_step(run: Run, sampler: Sampler, rows: Array, learning_rate: float) -> Array:
    """Make one update. If it diverges and a callback recovers from that, try it once more."""
    try:
        return run.trainer.step(sampler, rows, learning_rate * run.learning_rate_scale)
    except DivergedError:
        if not any(callback.on_divergence(run) for callback in run.callbacks):
            raise
    return run.trainer.step(sampler, rows, learning_rate * run.learning_rate_scale)


def _end_epoch(run: Run, validate: Validate) -> None:
    """Validate, record the epoch, and tell the callbacks."""
    progress, validation = run.progress, run.setup.validation
    assert progress.sums is not None
    training_result = run.evaluator.summarize_epoch(progress.sums)
    is_last = progress.epoch + 1 == run.config.epochs
    validation_result = validate(validation, is_last) if validation else None
    epoch = progress.finish_epoch(training_result, validation_result)
    progress.final = validation_result if is_last else None
    for callback in run.callbacks:
        callback.on_epoch_end(run, epoch)
