"""Ends a run early if the machine has slowed down so much that it would miss its deadline."""

from ..deadline import Deadline
from ..results import Epoch
from ..run import Run
from .base import Callback

_NEGLIGIBLE_SECONDS = 1.0  # So short a delay is better than a schedule that is cut off.


class TimeLimit(Callback):
    """Makes an epoch the last if the next would end after the deadline."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._seconds_left = deadline.seconds_left  # When the current epoch began.
        self._first_cached_epoch = 0

    def on_start(self, run: Run) -> None:
        self._seconds_left = self._deadline.seconds_left
        self._first_cached_epoch = run.progress.epoch + max(1, run.config.views) + 1

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        seconds_left = self._deadline.seconds_left
        epoch_seconds = self._seconds_left - seconds_left
        self._seconds_left = seconds_left
        if epoch.epoch < self._first_cached_epoch:
            # An epoch that has filled caches says little about the next.
            is_late = seconds_left < 0 and epoch.epoch > 1
        else:
            delay = (run.config.epochs - epoch.epoch) * epoch_seconds - seconds_left
            is_late = epoch_seconds > seconds_left and delay > _NEGLIGIBLE_SECONDS
        # A model that has only seen smaller images is not ready for its own input size.
        may_stop = epoch.epoch > run.config.low_res_epochs and not run.is_finished
        if run.config.hardware.cluster.any(is_late) and may_stop:
            run.should_finish = True
            run.notifier.warn(
                f"--time-budget has run out after {epoch.epoch} of {run.config.epochs} epochs. "
                "The printed settings would train them all."
            )
