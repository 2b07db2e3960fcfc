"""Chooses what a run computes, so that its time goes where it buys accuracy.

The result is values for settings that the user left open, by name. Most apply to transfer learning:
a new head on a pretrained backbone.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ...data.audio.background import is_background_class
from ...errors import SettingsError
from ...kernels.backend import load_backend
from ...settings import Settings, list_non_default
from ...tasks.base import TaskContext
from ..config import RunConfig
from ..low_resolution import make_low_resolution_setup
from ..setup import TrainingSetup
from . import constants
from .backbone import choose_trained_layers, count_layers, is_pretrained

ChosenSettings = dict[str, Any]

_LAYER_SETTINGS = ("train", "freeze", "train_last", "train_bias_only", "lora_rank")


def choose_run_settings(
    context: TaskContext, setup: TrainingSetup, config: RunConfig
) -> ChosenSettings:
    """Return values for open settings. `context` has the user's, and `config` the task's too."""
    given = context.settings
    if given.learning_rate is not None or setup.task.is_synthetic or not config.epochs:
        return {}
    chosen: ChosenSettings = {}
    is_costly = setup.count_flops() >= constants.MIN_COSTLY_FLOPS
    if is_costly and load_backend(given.backend).gains_from_mixed_precision:
        chosen["precision"] = "mixed"
    if is_costly and is_transfer_learning(setup):
        chosen |= _choose_for_transfer(context, setup, config)
    if class_weights := _choose_class_weights(setup):
        chosen["class_weights"] = class_weights
    steps_per_epoch = math.ceil(
        len(setup.training) / (given.batch_size or chosen.get("batch_size", config.batch_size))
    )
    min_steps = 0
    if _has_new_head(setup):
        min_steps = constants.MIN_NEW_HEAD_STEPS
    elif is_costly and not setup.state.has_added_classes:
        min_steps = constants.STEPS_TO_FIT
    chosen["epochs"] = max(config.epochs, math.ceil(min_steps / steps_per_epoch))
    return {
        name: value
        for name, value in chosen.items()
        if getattr(given, name) is None and value != getattr(config.settings, name)
    }


def _choose_for_transfer(
    context: TaskContext, setup: TrainingSetup, config: RunConfig
) -> ChosenSettings:
    chosen: ChosenSettings = {}
    if not setup.task.spans_batch:  # Such a loss needs many samples to compare.
        chosen["batch_size"] = _choose_batch_size(setup, config)
    if count_labels(setup) < constants.MIN_TRANSFER_SAMPLES:
        return chosen
    if may_freeze(config.settings) and (num_layers := _choose_train_last(setup)):
        chosen["train_last"] = num_layers
    defaults = setup.task.defaults
    has_images = any(feed.is_augmented for feed in setup.training.inputs)
    if not defaults.is_dense:
        if setup.task.has_class_labels:
            # It keeps a gradient for the backbone after the head has fitted the training data.
            chosen["label_smoothing"] = constants.LABEL_SMOOTHING
        # Boxes and masks need more variety than a few views have.
        is_frozen = "train_last" in chosen or config.settings.train_last
        is_augmented = has_images and config.has_augmentation
        may_repeat = config.epochs > constants.CACHED_VIEWS
        if is_frozen and is_augmented and may_repeat:
            chosen["views"] = constants.CACHED_VIEWS
    if defaults.allows_low_resolution and not config.hardware.memory_budget:
        with suppress(SettingsError):
            make_low_resolution_setup(context, setup)
            chosen["low_res_epochs"] = int(constants.LOW_RES_SHARE * config.epochs) or None
    return chosen


def _choose_class_weights(setup: TrainingSetup) -> str | tuple[float, ...] | None:
    """Return weights if the samples have one class each, and some classes are much rarer."""
    task = setup.task.primary_task
    if setup.training.sample_weights is not None or len(task.objectives) > 1:
        return None
    objective = task.objectives[0]
    if not objective.takes_class_weights:
        return None
    classes = task.read_sample_classes(setup.training)
    assert classes is not None
    present, counts = np.unique(classes, return_counts=True)
    if counts.max() < constants.MIN_IMBALANCE * counts.min():
        return None
    names = objective.class_names
    has_all_classes = len(present) == len(names)
    is_audio = setup.dataset.kind == "audio"
    if is_audio and has_all_classes and is_background_class(names[int(counts.argmax())]):
        # A wake word is rare on the device too, so full balance would give many false accepts.
        return tuple(np.cbrt(counts.mean() / counts).round(2).tolist())
    return "balanced"


def can_center_steps(setup: TrainingSetup, config: RunConfig) -> bool:
    """Return whether the recipe may choose `--step-scale centered`."""
    is_adam = config.recipe.optimizer != "sgd"
    return config.may_scale_steps and is_adam and not setup.trainable.lora_ranks


def count_labels(setup: TrainingSetup) -> int:
    """Return the number of training samples, where one with boxes or a mask counts as several."""
    return len(setup.training) * (constants.DENSE_LABELS if setup.task.defaults.is_dense else 1)


def is_transfer_learning(setup: TrainingSetup) -> bool:
    """Return whether the run trains a wholly new head or an embedding on a pretrained backbone."""
    return (_has_new_head(setup) or setup.learns_identities) and is_pretrained(setup)


def _has_new_head(setup: TrainingSetup) -> bool:
    return setup.state.has_untrained_head and not setup.state.has_added_classes


def may_freeze(settings: Settings) -> bool:
    """Return whether the user has left it open which layers train."""
    return not list_non_default(settings, _LAYER_SETTINGS)


def _choose_train_last(setup: TrainingSetup) -> int | None:
    """Return how many layers to train, or None for all.

    The first layers take much of the time, and have general features that few samples only harm.
    """
    num_layers = count_layers(setup)
    factor = min(1, constants.FROZEN_SAMPLES / len(setup.training))
    has_texts = any(feed.column.texts for feed in setup.training.inputs)
    shares = constants.FROZEN_SHARES_FOR_TEXT if has_texts else constants.FROZEN_SHARES
    fewest_frozen, most_frozen = (int(share * factor * num_layers) for share in shares)
    if not fewest_frozen:
        return None
    return choose_trained_layers(setup, num_layers - most_frozen, num_layers - fewest_frozen)


def _choose_batch_size(setup: TrainingSetup, config: RunConfig) -> int:
    """Return a batch size that gives a short run enough steps. A sample costs the same in any."""
    batch_size = config.batch_size
    samples_seen = len(setup.training) * config.epochs
    while batch_size > constants.MIN_BATCH_SIZE:
        if samples_seen >= constants.MIN_TRANSFER_STEPS * batch_size:
            break
        batch_size //= 2
    return batch_size
