"""`ProgressBar`, the public `Observer` for notebooks and scripts."""

import importlib
import time
from html import escape
from typing import Any

from ..training.results import Epoch, Observer
from .formatting import format_metrics, format_number
from .progress_view import REDRAW_SECONDS, ProgressView
from .screen import Screen


class ProgressBar(Observer):
    """Shows a run's messages, a progress bar and one line per epoch, in a notebook or a terminal.

    Pass it as the observer: `model.fit(data, settings, ProgressBar())`.
    """

    def __init__(self) -> None:
        self._view = ProgressView(Screen())
        self._last_redraw = 0.0
        self._display_handle: Any = None  # IPython's handle of the bar, once it is shown.

    def on_note(self, text: str) -> None:
        self._view.on_note(text)

    def on_progress(self, stage: str, done: int, total: int) -> None:
        if not self._view.screen.console.is_jupyter:
            self._view.on_progress(stage, done, total)
            if done == total:
                self._view.close()
        elif done == total or time.monotonic() - self._last_redraw > REDRAW_SECONDS:
            # In a notebook, rich's own bar would need ipywidgets.
            bar = f'<progress value="{done}" max="{total}"></progress>'
            self._show_in_notebook(f"{escape(stage)} {bar} {done:,}/{total:,}")

    def _show_in_notebook(self, html: str) -> None:
        display = importlib.import_module("IPython.display")
        self._last_redraw = time.monotonic()
        if self._display_handle:
            self._display_handle.update(display.HTML(html))
        else:
            self._display_handle = display.display(display.HTML(html), display_id=True)

    def on_epoch(self, epoch: Epoch) -> None:
        phrases = [f"loss {format_number(epoch.loss)}"]
        phrases += format_metrics(epoch.accuracy, epoch.metrics)
        if epoch.val_loss is not None:
            phrases.append(f"validation loss {format_number(epoch.val_loss)}")
            for phrase in format_metrics(epoch.val_accuracy, epoch.val_metrics):
                phrases.append(f"validation {phrase}")
        self._view.screen.lines([f"Epoch {epoch.epoch}: {', '.join(phrases)}"])
