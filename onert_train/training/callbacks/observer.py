"""Forwards a run's events to the user's `Observer`."""

from ..results import Epoch
from ..run import Run
from .base import Callback, StepResult


class ObserverCallback(Callback):
    """Calls the methods of `run.observer`."""

    def on_start(self, run: Run) -> None:
        run.observer.on_start(run.info)
        for epoch in run.progress.history:  # A resumed run reports its earlier epochs again.
            run.observer.on_epoch(epoch)

    def on_step_end(self, run: Run, step: StepResult) -> None:
        run.observer.on_step(step.number, step.loss)
        run.observer.on_progress("Training", step.number, step.total)

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        run.observer.on_epoch(epoch)
        if run.config.hardware.cluster.any(run.observer.should_stop_early()):
            run.should_finish = True
