"""The epoch loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..data.dataset import Dataset
from ..errors import DivergedError
from ..settings import Settings
from .checkpoints import Checkpoints
from .evaluation import summarize
from .optimizers import rate_at
from .progress import Progress, augmentation, epoch_rows, steps_per_epoch
from .results import Epoch, Evaluation, Observer, StopRequested
from .snapshot import Snapshot
from .trainer import Trainer


@dataclass
class Loop:
    trainer: Trainer
    dataset: Dataset
    settings: Settings
    observer: Observer
    progress: Progress
    validate: Callable[[bool], Evaluation] | None = None  # Is told whether the epoch is the last.
    checkpoints: Checkpoints | None = None
    best: Snapshot | None = None
    after_step: Callable[[], None] | None = None
    after_epoch: Callable[[], None] | None = None

    def run(self) -> None:
        progress, settings = self.progress, self.settings
        while progress.epoch < settings.epochs and not progress.has_stalled(settings.early_stop):
            try:
                self._train_epoch()
                self._finish_epoch()
            except (StopRequested, DivergedError):
                self._save()
                raise
            self._save()
            if self.after_epoch:
                self.after_epoch()

    def _train_epoch(self) -> None:
        progress, settings, size = self.progress, self.settings, self.settings.batch_size
        rows, changes = (
            epoch_rows(self.dataset, settings, progress.epoch),
            augmentation(settings, progress.epoch),
        )
        steps = steps_per_epoch(self.dataset, settings)
        total = steps * settings.epochs
        while progress.step < steps:
            started, done = time.perf_counter(), progress.epoch * steps + progress.step
            batch = rows[progress.step * size : (progress.step + 1) * size]
            rate, stops = rate_at(settings, done, total), self.observer.should_stop()
            tally = self.trainer.step(self.dataset, batch, rate, changes, stops)
            progress.tally = (tally + np.array(progress.tally or 0)).tolist()
            progress.step += 1
            progress.seconds += time.perf_counter() - started
            if self.after_step:
                self.after_step()
            self.observer.on_progress("Training", done + 1, total)
            if tally[-1, 1]:
                raise StopRequested
            if self.checkpoints and self.checkpoints.is_due():
                self._save()

    def _finish_epoch(self) -> None:
        progress = self.progress
        loss, accuracy = summarize(self.trainer.task.objectives, np.array(progress.tally))
        held_out = (
            self.validate(progress.epoch + 1 == self.settings.epochs) if self.validate else None
        )
        epoch = Epoch(
            epoch=progress.epoch + 1,
            loss=loss,
            accuracy=accuracy,
            val_loss=held_out.loss if held_out else None,
            val_accuracy=held_out.accuracy if held_out else None,
            ms_per_step=1000 * progress.seconds / progress.step,
        )
        progress.history.append(epoch)
        progress.step, progress.tally, progress.seconds = 0, [], 0.0
        if self.settings.keep_best and progress.best_epoch() is epoch:
            self.best = Snapshot(self.trainer.weights.flat)
        self.observer.on_epoch(epoch)

    def _save(self) -> None:
        if self.checkpoints:
            self.checkpoints.save(self.trainer, self.settings, self.progress, self.best)
