"""`--early-stop`: ends a run whose loss has stopped falling."""

from ..results import Epoch
from ..run import Run
from .base import Callback


class EarlyStopping(Callback):
    """Finishes the run after `patience` epochs without a new lowest loss."""

    def __init__(self, patience: int) -> None:
        self._patience = patience

    def on_start(self, run: Run) -> None:
        if run.progress.history:  # The checkpoint may be of a run that had stopped already.
            self._check(run)

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        self._check(run)

    def _check(self, run: Run) -> None:
        if run.progress.epoch - run.progress.get_best_epoch().epoch >= self._patience:
            run.should_finish = True
