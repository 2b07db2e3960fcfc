"""Chooses how to train when no learning rate is given, by measuring short trials.

No fixed rate serves: with BatchNorm folded in, the rate that trains a network from scratch destroys
a pretrained one. Each trial is a small copy of the real run, judged on samples that it leaves out.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.dataset import Dataset, split_positions
from ..edits.parameters import WEIGHT_ROLES
from ..errors import SettingsError
from ..machine import return_free_memory
from ..settings import Settings
from .optimizers import default_rate
from .preparation import Prepared, last_layer
from .progress import steps_per_epoch
from .results import Observer
from .snapshot import Snapshot
from .stages import Head, HeadStage, StageView, loss_after, run_stage
from .trainer import Trainer

_RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
_HEAD_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
_HEAD_STEPS, _MOST_HEAD_EPOCHS = 1000, 30
_FEWEST_STEPS, _MOST_STEPS = 10, 200
_CHEAP_FLOPS, _FLOPS_PER_CALL = 2e10, 5e5  # A trial of a small model may be longer.
_MOST_HELD_OUT, _FEWEST_SAMPLES = 200, 20
# A short trial flatters caution, so the bolder choice wins unless it is worse by this factor.
_BOLDNESS = 1.05
# A head that fits the training data perfectly leaves the body nothing to learn from.
_HEAD_SLACK = 1.15


def smoke_recipe(settings: Settings) -> Settings:
    """Random labels teach a trial nothing, so a smoke run takes a rate that is safe anywhere."""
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
        self._trial_head: Head = {}  # Fitted without the held-out samples.
        self._head: Head = {}
        self._losses: dict[tuple[float | None, bool, bool], float] = {}

    def start(self, recipe: Settings) -> None:
        """Brings the trainer to the state in which the recipe's first epoch begins."""
        if recipe.head_first and recipe.epochs and not self._head:
            self._head = self._head_stage().fit(
                self.dataset, recipe.head_first, recipe.head_learning_rate
            )
            self._free_head_stage()
        self._begin_with(recipe, self._head)

    def _free_head_stage(self) -> None:
        return_free_memory()
        self.trainer.task.network.release_source()

    def _begin_with(self, recipe: Settings, head: Head) -> None:
        self.trainer.use_step_scale(recipe.step_scale == "rms")
        if recipe.head_first:
            for index, values in head.items():
                self.trainer.weights.direct[index][...] = values
        self.trainer.weights.refresh()

    def _head_stage(self) -> HeadStage:
        if not HeadStage.is_possible(self.prepared):
            raise SettingsError(
                "--head-first needs a last layer that trains in full and is not tied"
            )
        return HeadStage(self.trainer, self.prepared, self.dataset, self.observer)

    def choose(self, given: Settings) -> Settings:
        """Fills in what the user left open. The weights are as before when it returns."""
        count, total = len(self.dataset), steps_per_epoch(self.dataset, given) * given.epochs
        self._rest = self._held_out = self.dataset
        if count >= _FEWEST_SAMPLES:
            parts = split_positions(count, min(0.2, _MOST_HELD_OUT / count), None, given.seed)
            self._rest, self._held_out = map(self.dataset.subset, parts)
        schedule = self.trainer.plan.schedule.steps
        step_flops = sum(step.flops * given.batch_size + _FLOPS_PER_CALL for step in schedule)
        self._steps = min(
            total, _MOST_STEPS, max(_FEWEST_STEPS, total // 10, int(_CHEAP_FLOPS / step_flops))
        )
        self._total = total
        warmup = min(total // 10, 500) if given.warmup is None else given.warmup
        recipe = replace(
            given,
            schedule=given.schedule or "cosine",
            warmup=warmup,
            learning_rate=default_rate(given),
        )

        self._start = Snapshot(self.trainer.weights.flat)
        try:
            recipe = self._choose_rate(self._choose_start(recipe))
            is_open = given.step_scale is None and self.trainer.may_scale
            return self._choose_scale(recipe) if is_open else recipe
        finally:
            self._start.restore(self.trainer.weights.flat)
            self.trainer.restart()

    def _choose_start(self, recipe: Settings) -> Settings:
        has_body = len(last_layer(self.prepared.parameters)) < len(self.prepared.parameters)
        is_new = bool(self.trainer.task.network.new_head)
        is_wanted = HeadStage.is_possible(self.prepared) and (has_body or is_new)
        if not (is_wanted if recipe.head_first is None else recipe.head_first):
            return recipe
        stage = self._head_stage()
        epochs = min(
            _MOST_HEAD_EPOCHS, math.ceil(_HEAD_STEPS / steps_per_epoch(self.dataset, recipe))
        )
        epochs, results = recipe.head_first or epochs, {}
        for rate in [recipe.head_learning_rate] if recipe.head_learning_rate else _HEAD_RATES:
            loss = loss_after(
                partial(stage.fit, self._rest, epochs, rate), stage.trainer, self._held_out
            )
            results[rate] = loss, stage.result()
            if loss > (best := min(earlier for earlier, _ in results.values())):
                break
        if math.isinf(best):
            return recipe
        rate = next(rate for rate in results if results[rate][0] <= _HEAD_SLACK * best)
        self._trial_head, self._head = results[rate][1], stage.fit(self.dataset, epochs, rate)
        del stage
        self._free_head_stage()

        staged = replace(
            recipe,
            head_first=epochs,
            head_learning_rate=rate,
            learning_rate=_neighbour(recipe.learning_rate, -1),
        )
        if is_new or recipe.head_first or self._trial(recipe) > _BOLDNESS * self._trial(staged):
            return staged
        return recipe

    def _choose_rate(self, recipe: Settings) -> Settings:
        """Climbs while that is about as good, or else descends while that is clearly better."""
        first, best = recipe, self._trial(recipe)
        while (bolder := _stepped(recipe, 1)) and self._trial(bolder) < _BOLDNESS * best:
            recipe, best = bolder, min(best, self._trial(bolder))
        if recipe is first:
            while (safer := _stepped(recipe, -1)) and not self._trial(
                recipe
            ) < _BOLDNESS * self._trial(safer):
                recipe = safer
        return recipe

    def _choose_scale(self, recipe: Settings) -> Settings:
        """Filters have a root mean square near 0.1, so the like rate is ten times higher."""
        layers = sum(parameter.role in WEIGHT_ROLES for parameter in self.prepared.parameters)
        if recipe.optimizer == "sgd" or self.prepared.ranks or layers < 2:
            return recipe
        scaled = replace(
            recipe, step_scale="rms", learning_rate=_neighbour(recipe.learning_rate, 2)
        )
        return scaled if self._trial(scaled) < self._trial(recipe) else recipe

    def _trial(self, recipe: Settings) -> float:
        key = recipe.learning_rate, recipe.step_scale == "rms", bool(recipe.head_first)
        if key not in self._losses:
            self._start.restore(self.trainer.weights.flat)
            self._begin_with(recipe, self._trial_head)
            size = min(recipe.batch_size, len(self._rest))
            order = np.random.default_rng([recipe.seed, 6]).permutation(len(self._rest))
            batches = self._rest.subset(np.resize(order, self._steps * size))
            warmup = math.ceil(min(1, 2 * (recipe.warmup or 0) / self._total) * self._steps)
            # A long run averages its noise away, and so bears a higher rate than a short one.
            rate = (recipe.learning_rate or 0) * math.sqrt(self._steps / self._total)
            short = replace(
                recipe, epochs=1, shuffle=False, batch_size=size, warmup=warmup, learning_rate=rate
            )
            stage = StageView(f"Trying the rate {recipe.learning_rate:g}", self.observer)
            self._losses[key] = loss_after(
                partial(run_stage, self.trainer, batches, short, stage),
                self.trainer,
                self._held_out,
            )
        return self._losses[key]


def _neighbour(rate: float | None, distance: int) -> float:
    return _RATES[min(len(_RATES) - 1, max(0, _RATES.index(rate) + distance))]


def _stepped(recipe: Settings, distance: int) -> Settings | None:
    rate = _neighbour(recipe.learning_rate, distance)
    return None if rate == recipe.learning_rate else replace(recipe, learning_rate=rate)
