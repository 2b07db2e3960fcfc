"""A run as upstream makes it: file order, whole batches, the plain optimizer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.given import Data
from ..errors import DataError
from ..settings import Settings
from ..state import ModelState
from ..tasks.classify import judged_by_argmax
from ..training.problem import Problem
from ..training.recipe import Recipe
from .raw import read_raw


def plain(settings: Settings) -> Settings:
    return replace(settings, learning_rate=Recipe.plain(settings).learning_rate)


def raw_data(
    state: ModelState,
    settings: Settings,
    inputs: Path,
    targets: Path,
    **more: Any,
) -> Data:
    """`more` goes to `Data`."""
    outputs = state.outputs(settings.loss_at)
    state.require_runnable(outputs)
    columns = read_raw(inputs, state, state.graph.inputs), read_raw(targets, state, outputs)
    return Data(*columns, **more)


def split_in_batches(problem: Problem, settings: Settings, accuracy: bool) -> Problem:
    """With `accuracy`, every output has upstream's categorical one."""
    task, source, size = problem.task, problem.training, settings.batch_size
    if accuracy:
        task = replace(task, objectives=list(map(judged_by_argmax, task.objectives)))
    count = len(source)
    kept = int(np.float32(count) * (np.float32(1) - np.float32(settings.validation_split)))
    for side, samples in ("training", kept), ("validation", count - kept or size):
        if samples < size:
            raise DataError(f"there are {samples} {side} samples, fewer than one batch of {size}")
    training = source.subset(slice(kept - kept % size))
    validation = source.subset(slice(kept, count - (count - kept) % size))
    return replace(problem, task=task, training=training, validation=validation or None)
