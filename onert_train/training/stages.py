"""Short runs ahead of the real one: the last layer alone, and the recipe's trials."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..data.source import Source
from ..edits.trainable import Trainable
from ..errors import DivergedError, SettingsError
from ..kernels.arrays import Array
from ..settings import Settings
from .epochs import Stepped, epochs
from .learner import Learner
from .problem import Problem
from .progress import Progress
from .recipe import Recipe
from .results import Observer

Head = dict[int, Array]


def run_stage(
    title: str,
    learner: Learner,
    recipe: Recipe,
    source: Source,
    settings: Settings,
    observer: Observer,
) -> None:
    learner.begin(recipe)
    progress = Progress()
    for event in epochs(
        learner, source, replace(settings, early_stop=None), progress, observer.should_stop
    ):
        if isinstance(event, Stepped):
            observer.on_progress(title, event.step, event.total)
        else:
            progress.close_epoch(event.figures, None)


def loss_after(train: Callable[[], object], learner: Learner, held_out: Source) -> float:
    try:
        train()
        return learner.evaluate(held_out).loss
    except DivergedError:
        return math.inf


def has_free_head(trainable: Trainable) -> bool:
    head = trainable.last_layer()
    return bool(head.parameters) and not head.ranks and not any(p.is_tied for p in head.parameters)


class HeadStage:
    """Trains the last layer alone with Adam, on cached features."""

    def __init__(
        self, problem: Problem, main: Learner, settings: Settings, observer: Observer
    ) -> None:
        if not has_free_head(problem.trainable):
            raise SettingsError(
                "--head-first needs a last layer that trains in full and is not tied"
            )
        plain = replace(
            settings, warmup=None, step_scale=None, flip=False, crop=False, profile=False
        )
        self._settings = replace(plain, optimizer="adam", momentum=0, schedule="cosine")
        trainable, head = problem.trainable, problem.trainable.last_layer()
        # A learner that trains just that layer has the features already.
        self._learner = main
        if head.parameters != trainable.parameters or not main.caches_front:
            self._learner = Learner(replace(problem, trainable=head), self._settings, "again")
        self._start, self._observer = self._learner.tensors(), observer

    def fit(self, source: Source, epochs: int, rate: float) -> Head:
        settings = replace(self._settings, epochs=epochs, learning_rate=rate)
        self._learner.assign(self._start)
        recipe = Recipe.plain(settings)
        run_stage("Training the head", self._learner, recipe, source, settings, self._observer)
        return self._learner.tensors()

    def trial(
        self, source: Source, epochs: int, rate: float, held_out: Source
    ) -> tuple[float, Head]:
        loss = loss_after(partial(self.fit, source, epochs, rate), self._learner, held_out)
        return loss, self._learner.tensors()
