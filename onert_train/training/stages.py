"""Short runs ahead of the real one: the last layer alone, and the recipe's trials."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..data.dataset import Dataset
from ..errors import DivergedError
from ..kernels.arrays import Array
from ..settings import Settings
from .evaluation import evaluate
from .loop import Loop
from .preparation import Prepared, last_layer
from .progress import Progress
from .results import Observer
from .trainer import Trainer

Head = dict[int, Array]


class StageView(Observer):
    """Shows another loop's steps under its own name."""

    def __init__(self, name: str, observer: Observer) -> None:
        self.name, self.observer = name, observer

    def on_progress(self, stage: str, done: int, total: int) -> None:
        self.observer.on_progress(self.name, done, total)

    def should_stop(self) -> bool:
        return self.observer.should_stop()


def run_stage(trainer: Trainer, dataset: Dataset, settings: Settings, observer: Observer) -> None:
    trainer.optimizer.reset()
    plain = replace(settings, early_stop=None, keep_best=False)
    with trainer.runner.engine.active():
        Loop(trainer, dataset, plain, observer, Progress()).run()


def loss_after(train: Callable[[], object], trainer: Trainer, held_out: Dataset) -> float:
    try:
        train()
        return evaluate(trainer.runner, held_out, trainer.cluster).loss
    except DivergedError:
        return math.inf


class HeadStage:
    """Trains the last layer alone, on cached features. It has a trainer of its own."""

    def __init__(
        self, main: Trainer, prepared: Prepared, dataset: Dataset, observer: Observer
    ) -> None:
        self.settings = replace(
            main.settings,
            optimizer="adam",
            momentum=0,
            schedule="cosine",
            warmup=None,
            step_scale=None,
            flip=False,
            crop=False,
            profile=False,
        )
        head = Prepared(prepared.graph, last_layer(prepared.parameters), {})
        self.trainer = Trainer(main.task, head, dataset, self.settings, repeats=True)
        if head.parameters == prepared.parameters:
            self.trainer.runner.share_cache(main.runner)
        self._start = self.trainer.weights.flat.copy()
        self._observer = StageView("Training the head", observer)

    @staticmethod
    def is_possible(prepared: Prepared) -> bool:
        head = last_layer(prepared.parameters)
        return bool(head) and not any(p.is_tied or p.tensor in prepared.ranks for p in head)

    def fit(self, dataset: Dataset, epochs: int, rate: float | None) -> Head:
        self.trainer.weights.flat[...] = self._start
        self.trainer.changed()
        run_stage(
            self.trainer,
            dataset,
            replace(self.settings, epochs=epochs, learning_rate=rate),
            self._observer,
        )
        return self.result()

    def result(self) -> Head:
        return {index: values.copy() for index, values in self.trainer.weights.direct.items()}
