"""Forward passes over a dataset: figures and predictions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..data.dataset import Dataset
from ..data.source import Data
from ..errors import DivergedError
from ..kernels.arrays import Array, blocks
from ..settings import Settings
from .cluster import Cluster, get_cluster
from .inspection import locate_fault
from .losses import Objective
from .network import Network
from .results import Evaluation, Observer, OutputFigures
from .runner import Mode, Runner, Setup
from .task import Task

Tick = Callable[[int, int], None]
_MOST_CLASSES_IN_MATRIX = 2048


def forward_runner(task: Task, settings: Settings) -> Runner:
    """For the model as it would be written."""
    return Runner(task, task.network.graph(), settings, Setup())


def _chunks(
    runner: Runner, mode: Mode, dataset: Dataset, rows: Array, tick: Tick | None
) -> Iterator[list[Array]]:
    batch = runner.task.batch
    for block in blocks(len(rows), -(-runner.settings.batch_size // batch) * batch):
        yield runner.run(mode, dataset, rows[block])
        if tick:
            tick(block.stop, len(rows))


def predict(runner: Runner, dataset: Dataset, tick: Tick | None = None) -> list[Array]:
    ports = runner.task.output_ports
    results: list[Array] = []
    done = 0
    with runner.engine.active():
        for parts in _chunks(runner, Mode.PREDICT, dataset, dataset.rows, tick):
            results = results or [np.empty((len(dataset), p.shape[1]), p.dtype) for p in parts]
            for result, part in zip(results, parts, strict=True):
                result[done : done + len(part)] = part
            done += len(parts[0])
    return [r.reshape(len(r), *port.sample_shape) for r, port in zip(results, ports, strict=True)]


def summarize(objectives: Sequence[Objective], tally: Array) -> tuple[float, float | None]:
    """The loss and accuracy of a tally, as `Trainer.gradient` describes it."""
    means = tally[:-1] / tally[-1, 0]
    accuracies = [
        mean[1] for mean, objective in zip(means, objectives, strict=True) if objective.metric
    ]
    return float(means[:, 0].sum()), float(np.mean(accuracies)) if accuracies else None


class _ClassCounts:
    def __init__(self, objective: Objective, top_k: int) -> None:
        self.objective, count = objective, objective.classes.size
        self.top_k = top_k if objective.metric == "argmax" and top_k < count else None
        size = count if objective.metric == "argmax" else 2
        self.size = size if objective.metric and size <= _MOST_CLASSES_IN_MATRIX else 0
        self.counts = np.zeros(self.size**2 + 2, np.int64)  # The matrix, top-k hits, positions.

    def add(self, prediction: Array, target: Array) -> None:
        z, t = self.objective.classes.view(prediction), self.objective.classes.view(target)
        if self.objective.metric == "argmax":
            guess, truth = z.argmax(axis=2, keepdims=True), t.argmax(axis=2, keepdims=True)
        else:
            guess, truth = z > self.objective.threshold, t > 0.5
        if self.size:
            np.add.at(self.counts, (truth * self.size + guess).ravel(), 1)
        if self.top_k:
            right = np.take_along_axis(z, truth, axis=2)
            earlier = np.arange(z.shape[2])[:, None] < truth  # Ties go to the first, as in argmax.
            ahead = ((z > right) | ((z == right) & earlier)).sum(axis=2)
            self.counts[-2:] += np.count_nonzero(ahead < self.top_k), ahead.size


def evaluate(
    runner: Runner,
    dataset: Dataset,
    cluster: Cluster,
    top_k: int | None = None,
    tick: Tick | None = None,
) -> Evaluation:
    """With `top_k`, also the figures per class."""
    objectives = runner.task.objectives
    count, rows = len(objectives), cluster.share(dataset.rows)
    tally = np.zeros((count + 1, 2))
    tally[-1, 0] = len(rows)
    details = [_ClassCounts(objective, top_k) for objective in objectives] if top_k else []
    with runner.engine.active():
        for results in _chunks(runner, Mode.MEASURE, dataset, rows, tick):
            tally[:-1] += [figures.sum(axis=0, dtype=np.float64) for figures in results[:count]]
            for i, detail in enumerate(details):
                detail.add(results[count + 2 * i], results[count + 2 * i + 1])
    for array in (tally.reshape(-1), *(detail.counts for detail in details)):
        cluster.sum(array)

    outputs = []
    for i, objective in enumerate(objectives):
        loss, accuracy = (tally[i] / len(dataset)).tolist()
        extra = details[i] if details else None
        outputs.append(
            OutputFigures(
                name=objective.port.name,
                loss_name=objective.loss,
                loss=loss,
                accuracy=accuracy if objective.metric else None,
                top_k=extra.top_k if extra else None,
                top_k_accuracy=float(extra.counts[-2] / extra.counts[-1])
                if extra and extra.top_k
                else None,
                confusion=extra.counts[:-2].reshape(extra.size, -1)
                if extra and extra.size
                else None,
                class_names=objective.names,
            )
        )
    loss, mean_accuracy = summarize(objectives, tally)
    if not math.isfinite(loss):
        raise DivergedError(
            f"the loss is not finite, {locate_fault(runner, dataset, Mode.MEASURE) or 'in its sum'}"
        )
    return Evaluation(samples=len(dataset), loss=loss, accuracy=mean_accuracy, outputs=outputs)


def evaluate_all(
    network: Network, data: Data, settings: Settings, observer: Observer, top_k: int
) -> Iterator[Evaluation]:
    """The figures of the data, and then those of its validation part, if it has one."""
    task = Task(network, data, settings, observer.on_note)
    runner, cluster = forward_runner(task, settings), get_cluster(settings.distributed)
    tick = partial(observer.on_progress, "Evaluating")
    yield evaluate(runner, task.dataset, cluster, top_k, tick)
    if held_out := data._contents.validation:
        yield evaluate(runner, task.bind(held_out), cluster, top_k, tick)
