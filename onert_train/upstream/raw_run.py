"""Set-up of a run on raw files that matches upstream: file order, whole batches, no tuning.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.targets import ClassAxis
from ..data.user_data import Data
from ..errors import DataError
from ..messages import Notifier
from ..settings import Settings
from ..state import ModelState
from ..tasks.losses.labels import LabelEncoding
from ..tasks.metrics.classification import Accuracy
from ..tasks.objective import Objective
from ..training.config import RunConfig
from ..training.recipe import Recipe
from ..training.setup import TrainingSetup
from .raw_files import read_raw_file


def disable_auto_tuning(settings: Settings) -> Settings:
    """Return `settings` with an explicit learning rate, which turns automatic tuning off."""
    return replace(settings, learning_rate=Recipe.from_settings(settings).learning_rate)


def load_raw_data(
    state: ModelState, settings: Settings, inputs: Path, targets: Path, **data_options: Any
) -> Data:
    """Return the dataset in a raw file of inputs and one of targets."""
    outputs = state.find_loss_tensors(settings.loss_at)
    state.require_runnable(outputs)
    input_columns = read_raw_file(inputs, state, state.graph.inputs)
    target_columns = read_raw_file(targets, state, outputs)
    return Data(input_columns, target_columns, **data_options)


def split_whole_batches(
    setup: TrainingSetup, config: RunConfig, notifier: Notifier, adds_accuracy: bool
) -> TrainingSetup:
    """Split off the last samples for validation, and drop incomplete batches from both parts.

    With `adds_accuracy`, every output also reports upstream's categorical accuracy.
    """
    task = setup.task
    if config.settings.train_last == 0:
        notifier.warn("no operator trains, so the weights stay as they are.")
    if adds_accuracy:
        task = replace(task, objectives=list(map(_add_categorical_accuracy, task.objectives)))
    samples = setup.training
    batch_size = config.batch_size
    # Upstream computes this in float32, whose rounding can move the split by one sample.
    training_share = np.float32(1) - np.float32(config.validation_split)
    num_training = int(np.float32(len(samples)) * training_share)
    num_validation = len(samples) - num_training
    _check_fills_a_batch("training", num_training, batch_size)
    if num_validation:
        _check_fills_a_batch("validation", num_validation, batch_size)
    training = samples.subset(slice(num_training - num_training % batch_size))
    validation = samples.subset(slice(num_training, len(samples) - num_validation % batch_size))
    return replace(setup, task=task, training=training, validation=validation or None)


def _check_fills_a_batch(split_name: str, num_samples: int, batch_size: int) -> None:
    if num_samples < batch_size:
        raise DataError(
            f"there are {num_samples} {split_name} samples, fewer than one batch of {batch_size}"
        )


def _add_categorical_accuracy(objective: Objective) -> Objective:
    """Give an output's loss the metric `argmax(output) == argmax(target)`, whatever the targets.

    A softmax classifier that has metrics already is left as it is.
    """
    if objective.loss.activation == "softmax" and objective.metrics:
        return objective
    classes = ClassAxis(math.prod(objective.ports[0].sample_shape))
    # The threshold of 0 is unused, since exclusive classes are compared by argmax.
    accuracy = Accuracy(LabelEncoding(classes, is_exclusive=True), 0)
    return replace(objective, metrics=[accuracy], evaluation_metrics=())
