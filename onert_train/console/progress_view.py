"""`ProgressView`: the messages and the progress bar that all commands share."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ..tasks.metrics.results import Evaluation
from ..training.results import Epoch, Observer
from .screen import Screen

if TYPE_CHECKING:
    from rich.progress import Progress

REDRAW_SECONDS = 0.2  # The minimum time between two redraws of a progress bar.


class ProgressView(Observer):
    """Prints messages and, in a terminal, a progress bar.

    Use it as a context manager, which removes the bar at the end.
    """

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self._bar: Progress | None = None
        self._last_redraw = time.monotonic()
        # The `train` command sets these three before `on_start`.
        self.is_stop_requested: Callable[[], bool] = lambda: False
        self.initial_evaluation: Evaluation | None = None  # Of the model before training.
        self.head_epoch: Epoch | None = None  # The last epoch in which only the head trained.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def should_stop(self) -> bool:
        return self.is_stop_requested()

    def close(self) -> None:
        """Remove the progress bar. Later progress shows a new one."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def on_note(self, text: str) -> None:
        self.screen.note(text)

    def on_progress(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_redraw < REDRAW_SECONDS:
            return
        self._last_redraw = time.monotonic()
        if not self.screen.console.is_terminal:
            return
        if self._bar is None:
            self._bar = self._start_bar()
        bar = self._bar
        # Each stage is a separate task of rich's, so that validation does not reset the estimated
        # training time. Only the current stage is visible.
        if not any(task.description == stage for task in bar.tasks):
            bar.add_task(stage, total=total, completed=done)
        for task in bar.tasks:
            if task.description != stage:
                bar.update(task.id, visible=False)
                continue
            if done < task.completed:  # The stage has started again.
                bar.reset(task.id)
            bar.update(task.id, visible=True, total=total, completed=done)
        bar.refresh()

    def _start_bar(self) -> "Progress":
        from rich import progress  # Slow to import, and a pipe never needs it.

        bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self.screen.console,
            auto_refresh=False,
            transient=True,
        )
        bar.start()
        return bar
