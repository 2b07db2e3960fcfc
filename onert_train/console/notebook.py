"""A ready `Observer` for notebooks and scripts."""

import importlib
import time
from html import escape
from typing import Any

from ..training.results import Epoch, Observer
from .figures import in_words
from .run_view import REDRAW_SECONDS, ProgressView
from .screen import Screen, number


class ProgressBar(Observer):
    """Shows the run's notes, a bar and a line per epoch, in a notebook or a terminal."""

    def __init__(self) -> None:
        self._view, self._shown_at = ProgressView(Screen()), 0.0
        self._handle: Any = None

    def on_note(self, text: str) -> None:
        self._view.on_note(text)

    def on_progress(self, stage: str, done: int, total: int) -> None:
        if not self._view.screen.console.is_jupyter:
            self._view.on_progress(stage, done, total)
            if done == total:
                self._view.close()
        elif done == total or time.monotonic() - self._shown_at > REDRAW_SECONDS:
            # rich's own bar would need ipywidgets there.
            bar = f'<progress value="{done}" max="{total}"></progress>'
            self._show(f"{escape(stage)} {bar} {done:,}/{total:,}")

    def _show(self, html: str) -> None:
        display, self._shown_at = importlib.import_module("IPython.display"), time.monotonic()
        if self._handle:
            self._handle.update(display.HTML(html))
        else:
            self._handle = display.display(display.HTML(html), display_id=True)

    def on_epoch(self, epoch: Epoch) -> None:
        parts = [f"loss {number(epoch.loss)}", *in_words(epoch.accuracy, epoch.metrics)]
        if epoch.val_loss is not None:
            held_out = (
                f"loss {number(epoch.val_loss)}",
                *in_words(epoch.val_accuracy, epoch.val_metrics),
            )
            parts += (f"validation {part}" for part in held_out)
        self._view.on_note(f"Epoch {epoch.epoch}: {', '.join(parts)}")
