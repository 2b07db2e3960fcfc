"""`ObserverGroup`, which lets a run have several observers."""

from collections.abc import Sequence

from ..messages import Message
from .results import Epoch, Observer, RunInfo


class ObserverGroup(Observer):
    """Calls each of its observers in order. Any of them can stop the run."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def on_note(self, text: Message) -> None:
        """Give a message to the observers that take messages. Without any, a warning is raised."""
        readers = [o for o in self._observers if type(o).on_note is not Observer.on_note]
        for observer in readers or [Observer()]:
            observer.on_note(text)

    def on_start(self, info: RunInfo) -> None:
        for observer in self._observers:
            observer.on_start(info)

    def on_progress(self, stage: str, done: int, total: int) -> None:
        for observer in self._observers:
            observer.on_progress(stage, done, total)

    def on_step(self, step: int, loss: float) -> None:
        for observer in self._observers:
            observer.on_step(step, loss)

    def on_epoch(self, epoch: Epoch) -> None:
        for observer in self._observers:
            observer.on_epoch(epoch)

    def should_stop_early(self) -> bool:
        return any(observer.should_stop_early() for observer in self._observers)

    def should_stop(self) -> bool:
        return any(observer.should_stop() for observer in self._observers)
