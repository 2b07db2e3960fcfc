"""Chooses how to train when no learning rate is given, by measuring short trials.

No fixed rate serves: with BatchNorm folded in, the rate that trains a network from scratch destroys
a pretrained one. Each trial is a small copy of the real run, judged on samples that it leaves out.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.source import split_positions
from ..edits.parameters import WEIGHT_ROLES
from ..runtime.memory import tidy
from ..settings import Settings
from .epochs import steps_per_epoch
from .learner import Learner
from .problem import Problem
from .progress import Progress
from .recipe import Recipe
from .results import Observer
from .stages import Head, HeadStage, has_free_head, loss_after, run_stage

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


def start(problem: Problem, learner: Learner, settings: Settings, observer: Observer) -> Progress:
    """Brings the learner to where the first epoch begins, with its recipe."""
    recipe, head = Recipe.plain(settings), Head()
    if settings.learning_rate is None and settings.epochs:
        if problem.task.is_synthetic:  # Random labels teach a trial nothing; this is safe anywhere.
            recipe = replace(recipe, learning_rate=recipe.learning_rate / 10)
        else:
            recipe, head = _Tuner(problem, learner, settings, observer).choose()
        observer.on_note(f"Chosen recipe: {recipe.flags()}")
    if recipe.head_first and settings.epochs:
        if not head:
            stage = HeadStage(problem, learner, settings, observer)
            head = stage.fit(problem.training, recipe.head_first, recipe.head_learning_rate)
            del stage
            tidy(problem.state)
        learner.assign(head)
    learner.begin(recipe)
    # The first epoch pays for the frozen front's single pass, even if a trial came first.
    return Progress(seconds=learner.cache_seconds)


class _Tuner:
    def __init__(
        self, problem: Problem, learner: Learner, given: Settings, observer: Observer
    ) -> None:
        self._problem = problem
        self._learner = learner
        self._given = given
        self._observer = observer
        self._rest = self._held_out = source = problem.training
        if (count := len(source)) >= _FEWEST_SAMPLES:
            parts = split_positions(count, min(0.2, _MOST_HELD_OUT / count), None, given.seed)
            self._rest, self._held_out = map(source.subset, parts)
        self._total = total = steps_per_epoch(source, given) * given.epochs
        cheap = int(_CHEAP_FLOPS / learner.step_flops(_FLOPS_PER_CALL))
        self._steps = min(total, _MOST_STEPS, max(_FEWEST_STEPS, total // 10, cheap))
        self._start = learner.snapshot()
        self._trial_head: Head = {}  # Fitted without the held-out samples.
        self._head: Head = {}
        self._losses: dict[tuple[float, str, bool], float] = {}

    def choose(self) -> tuple[Recipe, Head]:
        """Fills in what the user left open. The weights are as before when it returns."""
        given = self._given
        warmup = min(self._total // 10, 500) if given.warmup is None else given.warmup
        recipe = replace(Recipe.plain(given), schedule=given.schedule or "cosine", warmup=warmup)
        try:
            recipe = self._choose_rate(self._choose_start(recipe))
            is_open = given.step_scale is None and self._learner.may_scale
            return self._choose_scale(recipe) if is_open else recipe, self._head
        finally:
            self._learner.restore(self._start)

    def _choose_start(self, recipe: Recipe) -> Recipe:
        problem, given, trainable = self._problem, self._given, self._problem.trainable
        has_body = len(trainable.last_layer().parameters) < len(trainable.parameters)
        is_new = bool(problem.state.new_head)
        is_wanted = has_free_head(trainable) and (has_body or is_new)
        if not (is_wanted if given.head_first is None else given.head_first):
            return recipe
        stage = HeadStage(problem, self._learner, given, self._observer)
        enough = math.ceil(_HEAD_STEPS / steps_per_epoch(problem.training, given))
        epochs, results = recipe.head_first or min(_MOST_HEAD_EPOCHS, enough), {}
        for rate in [given.head_learning_rate] if given.head_learning_rate else _HEAD_RATES:
            loss, _ = results[rate] = stage.trial(self._rest, epochs, rate, self._held_out)
            if loss > (best := min(earlier for earlier, _ in results.values())):
                break
        if math.isinf(best):
            return recipe
        rate = next(rate for rate in results if results[rate][0] <= _HEAD_SLACK * best)
        self._trial_head, self._head = results[rate][1], stage.fit(problem.training, epochs, rate)
        del stage
        tidy(problem.state)

        lower = _neighbour(recipe.learning_rate, -1)
        staged = replace(recipe, head_first=epochs, head_learning_rate=rate, learning_rate=lower)
        if is_new or recipe.head_first or self._trial(recipe) > _BOLDNESS * self._trial(staged):
            return staged
        return recipe

    def _choose_rate(self, recipe: Recipe) -> Recipe:
        """Climbs while that is about as good, or else descends while that is clearly better."""
        first, best, trial = recipe, self._trial(recipe), self._trial
        while (bolder := _stepped(recipe, 1)) and trial(bolder) < _BOLDNESS * best:
            recipe, best = bolder, min(best, trial(bolder))
        if recipe is first:
            while (safer := _stepped(recipe, -1)) and not trial(recipe) < _BOLDNESS * trial(safer):
                recipe = safer
        return recipe

    def _choose_scale(self, recipe: Recipe) -> Recipe:
        """Filters have a root mean square near 0.1, so the like rate is ten times higher."""
        trainable = self._problem.trainable
        layers = sum(parameter.role in WEIGHT_ROLES for parameter in trainable.parameters)
        if recipe.optimizer == "sgd" or trainable.ranks or layers < 2:
            return recipe
        scaled = replace(
            recipe, step_scale="rms", learning_rate=_neighbour(recipe.learning_rate, 2)
        )
        return scaled if self._trial(scaled) < self._trial(recipe) else recipe

    def _trial(self, recipe: Recipe) -> float:
        key = (recipe.learning_rate, recipe.step_scale, bool(recipe.head_first))
        learner = self._learner
        if key not in self._losses:
            learner.restore(self._start)
            learner.assign(self._trial_head if recipe.head_first else {})
            size = min(self._given.batch_size, len(self._rest))
            order = np.random.default_rng([self._given.seed, 6]).permutation(len(self._rest))
            batches = self._rest.subset(np.resize(order, self._steps * size))
            warmup = math.ceil(min(1, 2 * recipe.warmup / self._total) * self._steps)
            # A long run averages its noise away, and so bears a higher rate than a short one.
            rate = recipe.learning_rate * math.sqrt(self._steps / self._total)
            short = replace(recipe, warmup=warmup, learning_rate=rate)
            once = replace(self._given, epochs=1, shuffle=False, batch_size=size)
            title = f"Trying the rate {recipe.learning_rate:g}"
            train = partial(run_stage, title, learner, short, batches, once, self._observer)
            self._losses[key] = loss_after(train, learner, self._held_out)
        return self._losses[key]


def _neighbour(rate: float, distance: int) -> float:
    return _RATES[min(len(_RATES) - 1, max(0, _RATES.index(rate) + distance))]


def _stepped(recipe: Recipe, distance: int) -> Recipe | None:
    rate = _neighbour(recipe.learning_rate, distance)
    return None if rate == recipe.learning_rate else replace(recipe, learning_rate=rate)
