"""`LiveModel`: the one mutable reference to a model, which follows the weights while they train."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..data.user_data import Data
from ..errors import Error
from ..settings import Settings
from ..state import ModelState
from ..transforms.entry_point import (
    EntryPointView,
    get_entry_point,
    select_entry_point,
    with_entry_point,
)
from .callbacks.base import Callback, StepResult
from .exporter import ModelExporter
from .fit import fit
from .preparation import RunExtensions
from .results import History, Observer
from .run import Run


class LiveModel:
    """Holds a model's current state. During training it is exported only when someone reads it."""

    def __init__(self, state: ModelState) -> None:
        self._current: ModelState | Callable[[], ModelState] = state
        self.version = 0  # Counts the changes.
        self.cache: dict[Hashable, Any] = {}  # For objects compiled from the current state.

    @property
    def state(self) -> ModelState:
        if not isinstance(self._current, ModelState):
            self._current = self._current()
        return self._current

    def update(self, state: ModelState) -> None:
        self._current = state
        self._mark_changed()

    def update_lazily(self, export: Callable[[], ModelState], view: EntryPointView) -> None:
        """Take the state from `export` when it is next read, so that a step costs no copy.

        `view` is the model's selected signature, inputs and outputs. It is put back after the
        export, so that a run's `--signature` and `--state` do not outlast the run.
        """
        self._current = lambda: with_entry_point(export(), view)
        self._mark_changed()

    def _mark_changed(self) -> None:
        self.version += 1
        self.cache = {}

    def enter(self, settings: Settings) -> ModelState:
        """Return the state as a run sees it, with the settings' signature and recurrent states."""
        return select_entry_point(self.state, settings.signature, tuple(settings.state))

    def fit(
        self,
        data: Data,
        settings: Settings,
        observer: Observer,
        extensions: RunExtensions = RunExtensions(),  # noqa: B008 - frozen
    ) -> History:
        """Train this model. However the run ends, it keeps the last consistent weights."""
        self.cache = {}  # Training needs the memory.
        tracker = _ResultTracker(self)
        extensions = replace(extensions, callbacks=[tracker, *extensions.callbacks])
        try:
            return fit(self.enter(settings), data, settings, observer, extensions)
        finally:
            tracker.release_run()


class _ResultTracker(Callback):
    """Copies `run.result` to the live model, which observers may save at any step."""

    def __init__(self, model: LiveModel) -> None:
        self._model = model
        self._file = model.state.file
        self._view = get_entry_point(model.state)
        self._run: Run | None = None

    def on_setup(self, run: Run) -> None:
        self._run = run
        if run.setup.state.file is not self._file:  # `--quantize` has converted the file.
            self._view = get_entry_point(select_entry_point(run.setup.state, None, ()))

    def on_start(self, run: Run) -> None:
        self._follow(run)

    def on_step_end(self, run: Run, step: StepResult) -> None:
        self._follow(run)

    def on_end(self, run: Run, history: History) -> None:
        self.release_run()

    def _follow(self, run: Run) -> None:
        """Point the live model at the run's current result."""
        if isinstance(run.result, ModelExporter):
            self._model.update_lazily(run.result.export, self._view)
        elif run.result:
            self._model.update(with_entry_point(run.result, self._view))

    def release_run(self) -> None:
        """Export the result now, so that the model no longer holds the trainer and the data."""
        run, self._run = self._run, None
        if run is None:
            return
        self._follow(run)
        if isinstance(run.result, ModelExporter):
            # The fallback, in case the full export below cannot read the data for calibration.
            self._model.update_lazily(run.result.export_without_data(), self._view)
            with suppress(Error):
                self._model.update(
                    with_entry_point(run.result.export(share_weights=True), self._view)
                )
