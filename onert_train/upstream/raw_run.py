"""A run as upstream makes it: file order, whole batches, the plain optimizer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.source import Data
from ..data.targets import Classes
from ..errors import DataError
from ..settings import Settings
from ..training.fit import Run
from ..training.network import Network
from ..training.optimizers import default_rate
from ..training.preparation import require_parameters
from ..training.results import Observer
from ..training.task import Task
from .raw import read_raw


def plain(settings: Settings) -> Settings:
    rate = default_rate(settings) if settings.learning_rate is None else settings.learning_rate
    return replace(settings, learning_rate=rate)


def raw_data(
    network: Network,
    settings: Settings,
    inputs: Path,
    targets: Path,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Data:
    outputs = network.outputs(settings.loss_at)
    network.require_runnable(outputs)
    columns = (
        read_raw(inputs, network, network.source.graph.inputs),
        read_raw(targets, network, outputs),
    )
    return Data(*columns, input_mean=mean, input_std=std)


def start_raw_run(
    network: Network, data: Data, settings: Settings, accuracy: bool, observer: Observer
) -> Run:
    settings = replace(plain(settings), shuffle=False)
    task = Task(network, data, settings, observer.on_note)
    if accuracy:
        task.objectives = [
            replace(
                o,
                metric="argmax",
                classes=o.classes if o.loss == "cce" else Classes(math.prod(o.port.sample_shape)),
            )
            for o in task.objectives
        ]
    count, size = len(task.dataset), settings.batch_size
    kept = int(np.float32(count) * (np.float32(1) - np.float32(settings.validation_split)))
    for side, samples in ("training", kept), ("validation", count - kept or size):
        if samples < size:
            raise DataError(f"there are {samples} {side} samples, fewer than one batch of {size}")
    training = task.dataset.subset(slice(kept - kept % size))
    validation = task.dataset.subset(slice(kept, count - (count - kept) % size))
    run = Run(task, training, validation or None, settings, observer)
    if settings.train_last != 0:
        require_parameters(run.prepared, network.name, settings)
    else:
        observer.on_note("Warning: no operator trains, so the weights stay as they are.")
    return run
