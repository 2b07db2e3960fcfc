"""Chooses the optimizer's settings and the head stage before the first epoch.

With BatchNorm folded in, no plain learning rate suits all models. Centred steps (`step_scaling`)
are relative to each layer, so their learning rate follows from the number of layers and steps. A
model with *skill*, which already does its task, needs more care, and so do steps that are not
centred. For those, a line search measures the largest stable learning rate (`LRFinder`).

A *recipe* is the optimizer's settings and the learning rate schedule. The *head stage* is the
optional epochs before the main ones, in which only the last layer trains. A setting is *open* if
the user has not given it.
"""

import math
from dataclasses import replace

import numpy as np

from ...analysis.parameters import WEIGHT_ROLES
from ...graph.storage import real_values
from ...runtime.memory import release_unused_memory
from ...settings import format_flags
from ...transforms.trainable import TrainableGraph
from ..checkpoint.callback import Checkpoints
from ..progress import Progress
from ..recipe import Recipe
from ..results import Epoch
from ..run import Run
from ..task_defaults import has_mixable_clips
from . import constants
from .backbone import count_layers, is_pretrained
from .head_stage import HeadStage, count_head_epochs, has_free_head, must_prepare_new_head
from .lr_finder import LRFinder
from .probe import RunProbe
from .run_settings import can_center_steps, count_labels


def start_manual_recipe(run: Run, checkpoints: Checkpoints) -> None:
    """Start the user's recipe, after its head stage if it has one.

    A run on random samples without a learning rate comes here too, since they cannot choose one.
    """
    recipe = run.config.recipe
    head_epoch = None
    if run.config.is_open("learning_rate") and run.config.epochs:
        recipe = replace(recipe, learning_rate=recipe.learning_rate / constants.SAFE_LR_DIVISOR)
        _report_recipe(run, recipe)
    if recipe.head_first and run.config.epochs:
        head_lr = recipe.head_learning_rate
        head_epoch, _ = HeadStage(run, checkpoints, recipe.head_first).train(head_lr)
    _start_main_stage(run, recipe, head_epoch)


def start_automatic_recipe(run: Run, checkpoints: Checkpoints, finder: LRFinder) -> None:
    """Choose what the user left open, train the head first if that helps, and start the recipe."""
    # Mismatched targets, which measure skill, leave most samples with others of their identity.
    is_measurable = not (run.setup.state.has_untrained_head or run.setup.learns_identities)
    skill = finder.measure_skill(run.trainer) if is_measurable else 0.0
    recipe = _choose_schedule_and_step_scale(run)
    head_epoch = None
    if head_epochs := _choose_head_epochs(run, checkpoints, finder, recipe, skill):
        head_epoch, head_lr = _train_head(run, checkpoints, finder, head_epochs, skill)
        recipe = replace(recipe, head_first=head_epochs, head_learning_rate=head_lr)
        # A head that was trained anew has no skill from earlier data, unless it has only grown.
        skill = finder.measure_skill(run.trainer) if run.setup.kept_classes else 0.0
    if run.config.is_open("l2_sp") and _may_forget(run, skill, recipe):
        recipe = replace(recipe, l2_sp=_choose_penalty(run, finder, recipe))
        run.notifier.info(
            "With so few samples, --l2-sp holds the model near its starting weights. Give a tenth "
            "of it to learn more."
        )

    min_skill = constants.MIN_SKILL_TO_KEEP if recipe.l2_sp else constants.LOW_SKILL
    is_centered = recipe.step_scale == "centered" and recipe.optimizer != "sgd"
    if is_centered and skill < min_skill and not run.setup.task.recovers_precision:
        learning_rate = _compute_centered_lr(run)
    else:
        learning_rate = _search_learning_rate(run, finder, recipe, skill)
    if recipe.l2_sp:
        learning_rate *= constants.L2_SP_LR_FACTOR
        if recipe.optimizer == "sgd":  # A longer step would overshoot the starting weights.
            learning_rate = min(learning_rate, (1 - recipe.momentum) / recipe.l2_sp / 2)
    recipe = replace(recipe, learning_rate=_round_to_mantissa(learning_rate))
    _report_recipe(run, recipe)
    _start_main_stage(run, recipe, head_epoch)


def _report_recipe(run: Run, recipe: Recipe) -> None:
    """Show the choices as the flags that would give the same run."""
    flags = format_flags({**recipe.get_automatic_values(), **run.setup.recipe_settings})
    run.notifier.info(f"Chosen recipe: {flags}")


def _start_main_stage(run: Run, recipe: Recipe, head_epoch: Epoch | None) -> None:
    release_unused_memory(run.setup.state)
    run.trainer.start_recipe(recipe)
    # The first epoch's time includes caching the backbone's features, even if that came earlier.
    run.progress = Progress(seconds=run.trainer.executable.cache_seconds, head=head_epoch)


def _count_total_steps(run: Run) -> int:
    return run.config.count_steps(run.setup.training) * run.config.epochs


def _list_layer_weights(trainable: TrainableGraph) -> list[int]:
    """Return the trainable tensors that are a layer's weights, and not a bias or a scale."""
    return [p.tensor for p in trainable.parameters if p.role in WEIGHT_ROLES]


def _choose_schedule_and_step_scale(run: Run) -> Recipe:
    """Return the user's recipe with the schedule, the warmup and the step scale filled in."""
    config = run.config
    recipe = config.recipe
    if config.is_open("schedule"):
        recipe = replace(recipe, schedule="cosine")
    if config.is_open("warmup"):
        warmup = min(_count_total_steps(run) // 10, constants.MAX_WARMUP_STEPS)
        recipe = replace(recipe, warmup=warmup)
    can_scale = can_center_steps(run.setup, config)
    if config.is_open("step_scale") and can_scale:
        recipe = replace(recipe, step_scale="centered")
    if config.is_open("layer_decay") and can_scale and is_pretrained(run.setup):
        recipe = replace(recipe, layer_decay=constants.LAYER_DECAY)
    return recipe


def _may_forget(run: Run, skill: float, recipe: Recipe) -> bool:
    """Return whether the model has skill that its few samples cannot keep up by themselves."""
    setup = run.setup
    # A model that recovers its precision gets its targets from its own float source.
    if setup.task.recovers_precision or count_labels(setup) > constants.FEW_SAMPLES:
        return False
    if skill >= constants.MIN_SKILL_TO_KEEP:
        return True
    # The samples may just be those on which a trained model fails.
    keeps_head = not (setup.state.has_untrained_head or recipe.head_first)
    is_very_few = len(setup.training) < constants.MIN_SAMPLES_TO_REFIT_HEAD
    return keeps_head and is_very_few and is_pretrained(setup)


def _choose_penalty(run: Run, finder: LRFinder, recipe: Recipe) -> float:
    """Return the weight of L2-SP. At the weight w, the loss falls by about `|gradient|² / w`."""
    run.trainer.start_recipe(recipe)
    loss, squared_norm = finder.measure_gradient(run.trainer)
    num_samples = count_labels(run.setup) * min(1, _count_total_steps(run) / constants.STEPS_TO_FIT)
    allowed_drop = abs(loss) * (num_samples / constants.SAMPLES_TO_FIT) ** 2
    if not (allowed_drop > 0 and 0 < squared_norm < math.inf):
        return 0.0
    return _round_to_mantissa(squared_norm / allowed_drop)


def _choose_head_epochs(
    run: Run, checkpoints: Checkpoints, finder: LRFinder, recipe: Recipe, skill: float
) -> int:
    """Return the length of the head stage, or 0 for none."""
    setup, config = run.setup, run.config
    if not config.is_open("head_first"):
        return recipe.head_first
    steps_per_epoch = config.count_steps(setup.training)
    if setup.state.has_untrained_head:
        is_short = _count_total_steps(run) < constants.MIN_STEPS_WITHOUT_HEAD_STAGE
        is_needed = is_short or must_prepare_new_head(setup, recipe.step_scale == "centered")
    elif config.augment and has_mixable_clips(setup.task, setup.training):
        is_needed = False  # A head that fits the clean clips is far off for the mixed ones.
    else:
        is_needed = (
            len(setup.training) >= constants.MIN_SAMPLES_TO_REFIT_HEAD
            and steps_per_epoch <= constants.MAX_HEAD_STEPS_PER_EPOCH
            and not setup.task.recovers_precision
            and skill < constants.HIGH_SKILL
            and finder.is_overconfident(run.trainer)
        )
    if not ((is_needed or checkpoints.is_in_head_stage) and has_free_head(setup.trainable)):
        return 0
    return count_head_epochs(steps_per_epoch)


def _train_head(
    run: Run, checkpoints: Checkpoints, finder: LRFinder, epochs: int, skill: float
) -> tuple[Epoch, float]:
    """Run the head stage, and return its last epoch and its learning rate."""
    config = run.config
    stage = HeadStage(run, checkpoints, epochs)
    learning_rate = config.recipe.head_learning_rate
    if config.is_open("head_learning_rate"):
        num_steps = epochs * config.count_steps(run.setup.training)
        multiplier = _compute_lr_multiplier(skill, num_steps, config.batch_size) / 2
        limit = constants.MAX_RELATIVE_UPDATE / multiplier
        if stable_lr := finder.find_max_stable_lr(stage.trainer, limit):
            learning_rate = _round_to_mantissa(multiplier * stable_lr)
    return stage.train(learning_rate)


def _compute_centered_lr(run: Run) -> float:
    """Return the learning rate for centred steps. The changes of all layers add up."""
    steps = _count_total_steps(run)
    shortest, longest = constants.FULL_LR_STEPS
    # A short run cannot recover from large steps, and in a long one their noise adds up.
    length_factor = min(1, steps / shortest, longest / steps)
    batch_factor = min(1, run.config.batch_size / constants.MIN_BATCH_SIZE)
    full_lr = constants.LR_PER_MODEL / (count_layers(run.setup) + constants.LR_EXTRA_LAYERS)
    if run.setup.task.defaults.is_dense:
        full_lr *= constants.DENSE_LR_FACTOR
    task_factor = run.setup.task.objectives[0].choose_lr_factor(RunProbe(run))
    full_lr *= run.config.hardware.cluster.broadcast_object(task_factor)
    return full_lr * math.sqrt(length_factor * batch_factor)


def _search_learning_rate(run: Run, finder: LRFinder, recipe: Recipe, skill: float) -> float:
    """Return a multiple of the largest learning rate at which one update lowers the loss."""
    setup = run.setup
    multiplier = _compute_lr_multiplier(skill, _count_total_steps(run), run.config.batch_size)
    run.trainer.start_recipe(recipe)
    limit = _compute_lr_limit(run, recipe) / multiplier
    learning_rate = recipe.learning_rate / constants.SAFE_LR_DIVISOR
    if stable_lr := finder.find_max_stable_lr(run.trainer, limit):
        learning_rate = multiplier * stable_lr
    if setup.task.recovers_precision and not setup.state.has_untrained_head:
        learning_rate *= constants.RECOVERY_LR_FACTOR
    return learning_rate


def _compute_lr_multiplier(skill: float, num_steps: int, batch_size: int) -> float:
    """Return the ratio of a run's learning rate to the largest stable one of a single update."""
    skills = constants.LOW_SKILL, constants.HIGH_SKILL
    multiplier = np.exp(np.interp(skill, skills, np.log(constants.LR_MULTIPLIER_RANGE)))
    long_run = min(1, constants.REFERENCE_STEPS / num_steps)
    small_batch = min(1, batch_size / constants.REFERENCE_BATCH_SIZE)
    return float(multiplier) * math.sqrt(long_run * small_batch)


def _compute_lr_limit(run: Run, recipe: Recipe) -> float:
    """Return the highest learning rate that the line search may give.

    Adam needs a limit, because it moves each weight by about the learning rate, whatever the size
    of the gradient.
    """
    if recipe.optimizer == "sgd":
        return math.inf
    if recipe.step_scale == "centered":
        return _compute_centered_lr(run)
    trainable = run.setup.trainable
    layers = _list_layer_weights(trainable)
    typical_weight = 1.0
    if recipe.step_scale == "none" and len(layers) > 1:
        deviations = [real_values(trainable.graph.tensors[index]).std() for index in layers]
        typical_weight = float(np.median(deviations)) or 1.0
    return constants.MAX_RELATIVE_UPDATE * typical_weight / max(1, len(layers))


def _round_to_mantissa(value: float) -> float:
    """Return the nearest round number on a logarithmic scale, such as 0.003 or 0.015."""
    exponent = math.floor(math.log10(value))

    def log_distance(mantissa: float) -> float:
        return abs(math.log(mantissa * 10.0**exponent / value))

    return float(f"{min(constants.ROUND_MANTISSAS, key=log_distance)}e{exponent}")
