"""Updates on batches that the caller brings, one at a time."""

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import ArrayLike

from ..data.columns import silent
from ..data.given import Data
from ..edits.named_weights import as_weights
from ..errors import DataError, SettingsError
from ..kernels.arrays import Array
from ..settings import Settings, flag, off_default, require_number
from ..state import ModelState
from ..tasks.habits import adopted
from .learner import Learner
from .problem import pose, vet
from .results import Observer

_OF_WHOLE_RUNS = ["validation_split", "flip", "crop", "augment", "head_learning_rate", "early_stop"]
_OF_WHOLE_RUNS += ["keep_best", "checkpoint_dir", "checkpoint_every", "log", "profile", "quantize"]
_OF_THE_CALLERS_LOOP = ("epochs", "batch_size", "shuffle")


def vet_for_steps(settings: Settings, observer: Observer) -> None:
    if settings.schedule not in (None, "constant") or settings.head_first:
        raise SettingsError("single steps have no schedule or stages; give `step` each rate")
    if settings.num_classes == "auto" or settings.add_classes:
        raise SettingsError("a stepper sees too few samples to count classes; give their number")
    if settings.class_weights == "balanced":
        observer.on_note("Warning: a stepper balances the classes by its first batch alone.")
    if unused := off_default(settings, _OF_WHOLE_RUNS):
        names = ", ".join(f"{name} ({flag(name)})" for name in unused)
        raise SettingsError(f"a stepper would ignore {names}; use `fit`, or leave that out")
    if described := off_default(settings, _OF_THE_CALLERS_LOOP):
        observer.on_note(f"With a stepper, your own loop decides {' and '.join(described)}.")


class Steps:
    """The task and the plan follow from the first batch."""

    def __init__(
        self, state: ModelState, first: Data, settings: Settings, observer: Observer
    ) -> None:
        problem = pose(state, first, replace(settings, epochs=1, batch_size=1), observer.on_note)
        self._task, source = problem.task, problem.training
        if self._task.is_synthetic:
            raise DataError("a step needs inputs and targets")
        unused = (*_OF_WHOLE_RUNS, *_OF_THE_CALLERS_LOOP, "schedule", "warmup")
        chosen = {name: value for name, value in problem.chosen.items() if name not in unused}
        settings = adopted(chosen, settings, observer.on_note)
        vet(problem, settings, observer.on_note, may_idle=False)
        self._learner = Learner(problem, replace(settings, batch_size=len(source)), "streamed")
        self._first = {first: source}
        self.latest = self._learner.uncalibrated()

    def take(self, data: Data, rate: float | None) -> float:
        require_number("learning_rate", rate, lambda value: value >= 0, "0 or more")
        source, learner = self._first.pop(data, None) or self._task.bind(data), self._learner
        source, recipe = self._task.learnable(source, silent), learner.recipe
        rate = recipe.rate_at(learner.updates, 0) if rate is None else rate
        return learner.loss(learner.step(source, source.rows, rate))

    def weights(self) -> dict[str, Array]:
        with self._learner.named() as views:
            return {name: view.copy() for name, view in views.items()}

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        with self._learner.named() as views:
            for name in (name for name in weights if name not in views):
                raise DataError(f"'{name}' does not train here; `Stepper.weights` has the names")
            given = {
                name: as_weights(name, own, views[name].shape) for name, own in weights.items()
            }
            for name, values in given.items():
                views[name][...] = values
