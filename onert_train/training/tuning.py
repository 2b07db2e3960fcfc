"""Chooses how to train when no learning rate is given.

No fixed rate serves: with BatchNorm folded in, the rate that trains a network from scratch destroys
a pretrained one. Nor does a short trial, which favours rates that a long run does not survive. So
the rate follows from the one at which a single update overshoots, and from the run's length.
The constants are set by benchmarks/defaults.py.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..edits.parameters import WEIGHT_ROLES
from ..edits.trainable import Trainable
from ..graph.storage import real_values
from ..runtime.memory import tidy
from .epochs import steps_per_epoch
from .head_stage import HeadStage, has_free_head
from .probe import Probe
from .progress import Fallback, Progress
from .recipe import Recipe
from .results import Epoch
from .run import Run

_LADDER = (1, 1.5, 2, 3, 5, 7, 10)  # Round rates can be typed, and hide the machine's rounding.
_HEAD_STEPS, _MOST_HEAD_EPOCHS, _LONGEST_HEAD_EPOCH = 1000, 30, 2000
_MOST_WARMUP = 500
# By the probe's knowledge, the rate as a multiple of the turning rate. Near a minimum, one update
# overshoots sooner than a run does, whose gradients mostly cancel.
_IGNORANT, _KNOWING = 0.3, 0.7
_BOLDNESS = (0.6, 3.0)
_SHORT_RUN, _USUAL_BATCH = 200, 32  # Noise adds up with more steps, and with smaller batches.
_MOST_CHANGE = 0.3  # Of the weights' size in one step, over all layers.
# Fewer samples than these teach less than they make a model forget: of its job, or of the features
# that a head has just learned to use.
_FEW_FOR_SKILL, _FEW_FOR_FEATURES = 100, 400
_VERY_CAREFUL = 0.05
_FOR_A_TWIN = 1 / 8  # It has only rounding to make up for.
_SKILLED = (0.1, 0.4)  # Few samples measure knowledge roughly, so a little of it counts in full.


def begin_as_given(run: Run) -> Progress:
    recipe, head = Recipe.plain(run.settings), None
    if run.settings.learning_rate is None and run.settings.epochs:
        recipe = replace(recipe, learning_rate=recipe.learning_rate / 10)  # Safe for any model.
        run.notify(f"Chosen recipe: {recipe.flags()}")
    if recipe.head_first and run.settings.epochs:
        head, _ = HeadStage(run, recipe.head_first).train(recipe.head_learning_rate)
    return _begin(run, recipe, head)


def begin_as_chosen(run: Run, probe: Probe) -> Progress:
    """Fills in what the user left open."""
    learner, given, head = run.learner, run.settings, None
    total = steps_per_epoch(run.problem.training, given) * given.epochs
    recipe, knowledge = _outline(run, total), probe.knowledge(learner)
    rate_for = partial(_rate, run, probe, recipe, total)
    is_new = run.problem.state.has_untrained_head
    epochs, samples = _head_epochs(run, probe, knowledge), run.problem.labelled_samples
    recovers = run.problem.task.recovers  # Then the twin keeps it from forgetting.
    care = _care_of_skill(math.inf if recovers else samples, total, knowledge)
    rate = 0.0 if epochs and is_new else rate_for(knowledge) * care
    rate *= _FOR_A_TWIN if recovers and not is_new else 1
    if care < _VERY_CAREFUL and not epochs:
        run.notify(
            "With so few samples or steps the rate is kept low, so that the model does not forget "
            "its job. For a larger change, give --learning-rate."
        )
    if epochs:
        start = learner.snapshot()
        head, head_rate = _train_head(run, probe, epochs, knowledge)
        recipe = replace(recipe, head_first=epochs, head_learning_rate=head_rate)
        gained = probe.knowledge(learner)
        # A new head that finds no features to use only grows large, which misleads the probe. Such
        # a body has nothing to lose.
        with learner.visiting(start if is_new and gained < _IGNORANT else None):
            staged = rate_for(1 if is_new else gained) * _care_of_features(samples, gained)
        # A head can fit a random body too, which then needs more than its caution.
        rate = max(staged, math.sqrt(staged * rate))
    recipe = replace(recipe, learning_rate=_rounded(rate))
    run.notify(f"Chosen recipe: {recipe.flags()}")
    progress = _begin(run, recipe, head)
    progress.fallback = Fallback(learner.snapshot(), learner.loss_on(probe.batch))
    return progress


def _begin(run: Run, recipe: Recipe, head: Epoch | None) -> Progress:
    learner = run.learner
    tidy(run.problem.state)
    learner.begin(recipe)
    # The first epoch pays for the frozen front's single pass, even if that came earlier.
    return Progress(seconds=learner.cache_seconds, head=head)


def _layers(trainable: Trainable) -> list[int]:
    return [p.tensor for p in trainable.parameters if p.role in WEIGHT_ROLES]


def _outline(run: Run, total: int) -> Recipe:
    given, trainable, learner = run.settings, run.problem.trainable, run.learner
    scales = given.optimizer != "sgd" and not trainable.ranks and len(_layers(trainable)) > 1
    return replace(
        Recipe.plain(given),
        schedule=given.schedule or "cosine",
        warmup=min(total // 10, _MOST_WARMUP) if given.warmup is None else given.warmup,
        step_scale=given.step_scale or ("rms" if scales and learner.may_scale else "none"),
    )


def _head_epochs(run: Run, probe: Probe, knowledge: float) -> int:
    """A head that knows nothing would send the body gradients that undo what that knows."""
    problem, given = run.problem, run.settings
    if given.head_first is not None:
        return given.head_first
    trainable, steps = problem.trainable, steps_per_epoch(problem.training, given)
    has_body = len(trainable.last_layer().parameters) < len(trainable.parameters)
    is_lost = len(problem.training) >= _FEW_FOR_SKILL and (
        knowledge < _IGNORANT or (knowledge < _KNOWING and probe.is_overconfident(run.learner))
    )
    is_lost = is_lost and not problem.task.recovers
    is_needed = run.problem.state.has_untrained_head or (
        has_body and is_lost and steps <= _LONGEST_HEAD_EPOCH
    )
    return min(_MOST_HEAD_EPOCHS, math.ceil(_HEAD_STEPS / steps)) * bool(
        is_needed and has_free_head(trainable)
    )


def _train_head(run: Run, probe: Probe, epochs: int, knowledge: float) -> tuple[Epoch, float]:
    stage, given = HeadStage(run, epochs), run.settings
    if not (rate := given.head_learning_rate):
        total = epochs * steps_per_epoch(run.problem.training, given)
        factor = _boldness(knowledge, total, given.batch_size) / 2
        turning = probe.turning_rate(stage.learner, _MOST_CHANGE / factor)
        rate = _rounded(factor * turning) if turning else Recipe.head_learning_rate
    return stage.train(rate)


def _boldness(knowledge: float, total: int, batch: int) -> float:
    factor = np.exp(np.interp(knowledge, (_IGNORANT, _KNOWING), np.log(_BOLDNESS)))
    return float(factor) * math.sqrt(min(1, _SHORT_RUN / total) * min(1, batch / _USUAL_BATCH))


def _rate(run: Run, probe: Probe, recipe: Recipe, total: int, knowledge: float) -> float:
    learner, factor = run.learner, _boldness(knowledge, total, run.settings.batch_size)
    learner.begin(recipe)
    turning = probe.turning_rate(learner, _highest_rate(run.problem.trainable, recipe) / factor)
    return factor * turning if turning else recipe.learning_rate / 10


def _care_of_skill(samples: float, total: int, knowledge: float) -> float:
    """A short run has no time to make up for a bold start."""
    few = _FEW_FOR_SKILL * float(np.interp(knowledge, _SKILLED, (0, 1)))
    return total / max(total, few) / (1 + (few / samples) ** 3)


def _care_of_features(samples: int, knowledge: float) -> float:
    return (samples / (samples + _FEW_FOR_FEATURES * knowledge**4)) ** 2


def _highest_rate(trainable: Trainable, recipe: Recipe) -> float:
    """Adam moves each weight by about the rate, whatever the loss says."""
    if recipe.optimizer == "sgd":
        return math.inf
    layers, tensors, size = _layers(trainable), trainable.graph.tensors, 1.0
    if recipe.step_scale != "rms" and len(layers) > 1:
        size = float(np.median([real_values(tensors[index]).std() for index in layers])) or 1.0
    return _MOST_CHANGE * size / max(1, len(layers))


def _rounded(rate: float) -> float:
    power = math.floor(math.log10(rate))
    step = min(_LADDER, key=lambda step: abs(math.log(step * 10.0**power / rate)))
    return float(f"{step}e{power}")
