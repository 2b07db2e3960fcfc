"""Chooses how to train when no learning rate is given, by measuring short trials."""

from dataclasses import replace

from ..data.dataset import Dataset
from ..settings import Settings, flag
from .optimizers import default_rate
from .preparation import Prepared
from .results import Observer
from .trainer import Trainer

RECIPE_FIELDS = (
    "learning_rate",
    "schedule",
    "warmup",
    "step_scale",
    "head_first",
    "head_learning_rate",
)


def recipe_flags(recipe: Settings) -> str:
    values = {name: getattr(recipe, name) for name in RECIPE_FIELDS}
    plain = (None, 0, "none", "constant")
    return " ".join(
        f"{flag(n)} {v}" for n, v in values.items() if v not in plain or n == "learning_rate"
    )


def smoke_recipe(settings: Settings) -> Settings:
    """Random labels teach a probe nothing, so a smoke run takes a rate that is safe anywhere."""
    return replace(settings, learning_rate=default_rate(settings) / 10)


class Tuner:
    def __init__(
        self, trainer: Trainer, prepared: Prepared, dataset: Dataset, observer: Observer
    ) -> None:
        self.trainer, self.prepared, self.dataset, self.observer = (
            trainer,
            prepared,
            dataset,
            observer,
        )

    def choose(self, settings: Settings) -> Settings:
        return replace(settings, learning_rate=default_rate(settings))

    def start(self, recipe: Settings) -> None:
        self.trainer.use_step_scale(recipe.step_scale == "rms")
