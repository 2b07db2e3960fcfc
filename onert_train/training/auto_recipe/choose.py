"""Chooses the learning rate, the schedule and the head stage before the first epoch.

No fixed learning rate suits all models: with BatchNorm folded in, one that trains a network from
scratch destroys a pretrained one. A short trial does not help either, because it favours learning
rates that a long run does not survive. So the learning rate is a multiple of the largest one at
which a single update still lowers the loss (see `LRFinder`). The multiple depends on the run's
length and on the model's "skill": 0 if it only guesses at the task, and 1 if it is always right.

A *recipe* is the optimizer's settings and the learning rate schedule. The *head stage* is the
optional epochs before the main ones, in which only the last layer trains. A setting is *open* if
the user has not given it.

The constants were tuned with benchmarks/defaults.py.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from ...analysis.parameters import WEIGHT_ROLES
from ...graph.storage import real_values
from ...runtime.memory import release_unused_memory
from ...transforms.trainable import TrainableGraph
from ..checkpoint.callback import Checkpoints
from ..progress import Progress
from ..recipe import Recipe
from ..results import Epoch
from ..run import Run
from ..snapshot import Snapshot
from ..trainer import Trainer
from .head_stage import HeadStage, has_free_head
from .lr_finder import LRFinder

LOW_SKILL = 0.3
HIGH_SKILL = 0.7
# The learning rate as a multiple of the largest stable one, at low and at high skill. Near a
# minimum, one update overshoots sooner than a run does, because a run's gradients mostly cancel.
LR_MULTIPLIER_RANGE = (0.6, 3.0)
# Gradient noise adds up in runs that are longer than this, and with batches that are smaller.
REFERENCE_STEPS = 200
REFERENCE_BATCH_SIZE = 32
MAX_RELATIVE_UPDATE = 0.3  # One step's change relative to the weights, summed over all layers.
RECOVERY_LR_FACTOR = 1 / 8  # For a run that only has to win back what quantization lost.
SAFE_LR_DIVISOR = 10  # The optimizer's default learning rate over this is safe for any model.
MAX_WARMUP_STEPS = 500
# Round learning rates are easy to type, and hide floating-point differences between machines.
ROUND_MANTISSAS = (1, 1.5, 2, 3, 5, 7, 10)

# With fewer samples than these, a model forgets more than it learns.
MIN_SAFE_SAMPLES = 100  # It forgets its task.
MIN_SAFE_SAMPLES_AFTER_HEAD = 400  # It forgets the features that its head has just learned to use.
SKILL_RAMP = (0.1, 0.4)  # Few samples measure skill roughly, so a modest skill counts in full.
NOTABLE_LR_FACTOR = 0.05  # The user is told if the learning rate is lowered by more than this.

HEAD_STAGE_STEPS = 1000
MAX_HEAD_EPOCHS = 30
MAX_HEAD_STEPS_PER_EPOCH = 2000  # With longer epochs, only a new head gets a head stage.


def start_manual_recipe(run: Run, checkpoints: Checkpoints) -> None:
    """Start the user's recipe, after its head stage if it has one.

    A run on random samples without a learning rate comes here too, since they cannot choose one.
    """
    recipe = run.config.recipe
    head_epoch = None
    if run.config.is_open("learning_rate") and run.config.epochs:
        recipe = replace(recipe, learning_rate=recipe.learning_rate / SAFE_LR_DIVISOR)
        run.notifier.info(f"Chosen recipe: {recipe.format_flags()}")
    if recipe.head_first and run.config.epochs:
        head_lr = recipe.head_learning_rate
        head_epoch, _ = HeadStage(run, checkpoints, recipe.head_first).train(head_lr)
    _start_main_stage(run, recipe, head_epoch)


def start_automatic_recipe(run: Run, checkpoints: Checkpoints, finder: LRFinder) -> None:
    """Choose what the user left open, train the head first if that helps, and start the recipe."""
    setup = run.setup
    recipe = _choose_schedule_and_step_scale(run)
    skill = finder.measure_skill(run.trainer)
    head_epochs = _choose_head_epochs(run, finder, skill)
    has_new_head = setup.state.has_untrained_head
    recovers_precision = setup.task.recovers_precision

    # A quantized model that learns from its float source cannot forget, however few the samples.
    num_samples = math.inf if recovers_precision else setup.label_count
    lr_factor = small_dataset_lr_factor(num_samples, _count_total_steps(run), skill)
    if head_epochs and has_new_head:
        learning_rate = 0.0  # With a random head, it is measured only after the head stage.
    else:
        learning_rate = _find_learning_rate(run, finder, recipe, skill) * lr_factor
    if recovers_precision and not has_new_head:
        learning_rate *= RECOVERY_LR_FACTOR
    if lr_factor < NOTABLE_LR_FACTOR and not head_epochs:
        run.notifier.info(
            "With so few samples or steps the learning rate is kept low, so that the model does "
            "not forget its task. For a larger change, give --learning-rate."
        )

    head_epoch = None
    if head_epochs:
        initial_weights = run.trainer.snapshot()
        head_epoch, head_lr = _train_head(run, checkpoints, finder, head_epochs, skill)
        recipe = replace(recipe, head_first=head_epochs, head_learning_rate=head_lr)
        lr_after_head = _find_lr_after_head_stage(run, finder, recipe, initial_weights)
        # A head can also fit a random backbone, which then needs more than a cautious fine-tuning.
        # So if the learning rate from before the head stage is higher, take the geometric mean.
        learning_rate = max(lr_after_head, math.sqrt(lr_after_head * learning_rate))
    recipe = replace(recipe, learning_rate=_round_learning_rate(learning_rate))
    run.notifier.info(f"Chosen recipe: {recipe.format_flags()}")
    _start_main_stage(run, recipe, head_epoch)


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
    config, trainable = run.config, run.setup.trainable
    recipe = config.recipe
    if config.is_open("schedule"):
        recipe = replace(recipe, schedule="cosine")
    if config.is_open("warmup"):
        recipe = replace(recipe, warmup=min(_count_total_steps(run) // 10, MAX_WARMUP_STEPS))
    if config.is_open("step_scale"):
        scales_steps = (
            config.may_scale_steps
            and recipe.optimizer != "sgd"
            and not trainable.lora_ranks
            and len(_list_layer_weights(trainable)) > 1
        )
        recipe = replace(recipe, step_scale="rms" if scales_steps else "none")
    return recipe


def _choose_head_epochs(run: Run, finder: LRFinder, skill: float) -> int:
    """Return the length of the head stage, or 0 for none.

    A head that does not fit the task would send the backbone gradients that undo its pretraining.
    """
    setup, config = run.setup, run.config
    if not config.is_open("head_first"):
        return config.recipe.head_first
    trainable = setup.trainable
    steps_per_epoch = config.count_steps(setup.training)
    trains_backbone = len(trainable.restrict_to_head().parameters) < len(trainable.parameters)
    has_unfit_head = len(setup.training) >= MIN_SAFE_SAMPLES and (
        skill < LOW_SKILL or (skill < HIGH_SKILL and finder.is_overconfident(run.trainer))
    )
    needs_head_stage = setup.state.has_untrained_head or (
        has_unfit_head
        and trains_backbone
        and not setup.task.recovers_precision
        and steps_per_epoch <= MAX_HEAD_STEPS_PER_EPOCH
    )
    if not (needs_head_stage and has_free_head(trainable)):
        return 0
    return min(MAX_HEAD_EPOCHS, math.ceil(HEAD_STAGE_STEPS / steps_per_epoch))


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
        if stable_lr := finder.find_max_stable_lr(stage.trainer, MAX_RELATIVE_UPDATE / multiplier):
            learning_rate = _round_learning_rate(multiplier * stable_lr)
    return stage.train(learning_rate)


def _find_learning_rate(run: Run, finder: LRFinder, recipe: Recipe, skill: float) -> float:
    """Return a learning rate for the current weights, before any reduction for few samples."""
    multiplier = _compute_lr_multiplier(skill, _count_total_steps(run), run.config.batch_size)
    run.trainer.start_recipe(recipe)
    limit = _compute_lr_limit(run.setup.trainable, recipe) / multiplier
    if stable_lr := finder.find_max_stable_lr(run.trainer, limit):
        return multiplier * stable_lr
    return recipe.learning_rate / SAFE_LR_DIVISOR


def _find_lr_after_head_stage(
    run: Run, finder: LRFinder, recipe: Recipe, initial_weights: Snapshot
) -> float:
    """Return a learning rate for fine-tuning the whole model, now that its head is trained."""
    has_new_head = run.setup.state.has_untrained_head
    skill = finder.measure_skill(run.trainer)
    # A new head that finds no useful features only grows large, which misleads the finder. Such a
    # backbone has nothing to lose, so the weights from before the head stage are measured.
    found_no_features = has_new_head and skill < LOW_SKILL
    with _use_weights(run.trainer, initial_weights) if found_no_features else nullcontext():
        learning_rate = _find_learning_rate(run, finder, recipe, 1 if has_new_head else skill)
    return learning_rate * backbone_lr_factor(run.setup.label_count, skill)


@contextmanager
def _use_weights(trainer: Trainer, snapshot: Snapshot) -> Iterator[None]:
    """Give the trainer these weights for the duration of the block."""
    current = trainer.snapshot()
    try:
        trainer.restore(snapshot)
        yield
    finally:
        trainer.restore(current)


def _compute_lr_multiplier(skill: float, num_steps: int, batch_size: int) -> float:
    """Return the ratio of a run's learning rate to the largest stable one of a single update."""
    multiplier = np.exp(np.interp(skill, (LOW_SKILL, HIGH_SKILL), np.log(LR_MULTIPLIER_RANGE)))
    long_run = min(1, REFERENCE_STEPS / num_steps)
    small_batch = min(1, batch_size / REFERENCE_BATCH_SIZE)
    return float(multiplier) * math.sqrt(long_run * small_batch)


def small_dataset_lr_factor(num_samples: float, num_steps: int, skill: float) -> float:
    """Return a factor in (0, 1] that lowers the learning rate to limit forgetting.

    A model that already does the task (`skill` near 1) loses more than it gains from few samples,
    and a short run has no time to recover from large first steps.
    """
    threshold = MIN_SAFE_SAMPLES * float(np.interp(skill, SKILL_RAMP, (0, 1)))
    short_run = num_steps / max(num_steps, threshold)
    return short_run / (1 + (threshold / num_samples) ** 3)


def backbone_lr_factor(num_samples: int, skill: float) -> float:
    """Return a factor in (0, 1] that protects a backbone's features after the head stage.

    The better the head does on the frozen features, the more samples it takes to improve them.
    """
    return (num_samples / (num_samples + MIN_SAFE_SAMPLES_AFTER_HEAD * skill**4)) ** 2


def _compute_lr_limit(trainable: TrainableGraph, recipe: Recipe) -> float:
    """Return the learning rate at which one step changes the weights by `MAX_RELATIVE_UPDATE`.

    Adam needs this limit, because it moves each weight by about the learning rate, whatever the
    size of the gradient.
    """
    if recipe.optimizer == "sgd":
        return math.inf
    layers = _list_layer_weights(trainable)
    typical_weight = 1.0
    if recipe.step_scale != "rms" and len(layers) > 1:
        deviations = [real_values(trainable.graph.tensors[index]).std() for index in layers]
        typical_weight = float(np.median(deviations)) or 1.0
    return MAX_RELATIVE_UPDATE * typical_weight / max(1, len(layers))


def _round_learning_rate(learning_rate: float) -> float:
    """Return the nearest round learning rate on a logarithmic scale, such as 0.003 or 0.015."""
    exponent = math.floor(math.log10(learning_rate))

    def log_distance(mantissa: float) -> float:
        return abs(math.log(mantissa * 10.0**exponent / learning_rate))

    return float(f"{min(ROUND_MANTISSAS, key=log_distance)}e{exponent}")
