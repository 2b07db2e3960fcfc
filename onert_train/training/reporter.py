"""Tells the observer and the log what happens in a run."""

from ..settings import Settings
from .cluster import get_cluster
from .epochs import Stepped
from .log import Log
from .progress import Progress
from .results import Epoch, Observer, RunInfo, StopRequested


class Reporter:
    def __init__(self, observer: Observer, settings: Settings) -> None:
        self._observer, self._cluster = observer, get_cluster(settings.distributed)
        self.note, self.should_stop, self.progress = (
            observer.on_note,
            observer.should_stop,
            observer.on_progress,
        )
        self._log = Log(None if self._cluster.rank else settings.log, observer.on_note)

    def start(self, info: RunInfo, progress: Progress) -> None:
        self._observer.on_start(info)
        self._log.start(progress.epoch * info.steps_per_epoch + progress.step, progress.epoch)

    def replay(self, progress: Progress) -> None:
        for epoch in progress.history:
            self._observer.on_epoch(epoch)

    def step(self, event: Stepped) -> None:
        self._log.step(event.step, event.loss)
        self._observer.on_step(event.step, event.loss)
        self._observer.on_progress("Training", event.step, event.total)

    def epoch(self, epoch: Epoch) -> None:
        self._log.epoch(epoch)
        self._observer.on_epoch(epoch)

    def evaluating(self, done: int, total: int, patience: int = 0) -> None:
        """Ranks have unequal shares here, so they cannot agree on stopping."""
        self._observer.on_progress("Evaluating", done, total)
        if done > patience and self._cluster.size == 1 and self._observer.should_stop():
            raise StopRequested
