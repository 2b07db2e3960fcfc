"""Runs a model on samples without targets, and lets its task interpret the outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..data.columns import Column
from ..data.feed import BatchIndex, Feed
from ..data.ports import Ports
from ..data.sampler import Sampler
from ..errors import SettingsError
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..runtime.limits import ResourceLimits
from ..runtime.memory import release_unused_memory
from ..settings import Settings
from ..tasks.base import Task, TaskContext
from ..tasks.bound_task import make_sampler
from ..tasks.inputs.binding import bind_inputs
from ..tasks.objective import average_groups
from ..tasks.outputs.activations import find_output_head
from ..tasks.prediction import (
    Postprocessor,
    Prediction,
    PredictionBatch,
    PredictionIO,
    Predictions,
    spread_positions,
)
from ..tasks.registry import iterate_tasks
from ..training.config import Hardware
from ..training.results import Observer
from .events import DEFAULT_MIN_SCORE, EventFormat
from .timeline import Timeline

_MAX_OUTPUT_BYTES = 4 << 20  # Under a memory budget, batches shrink until their outputs fit this.


def predict(
    context: TaskContext, observer: Observer, max_samples: int | None = None
) -> Predictions:
    """Return the results of `iterate_predictions` for all samples at once."""
    results = Predictions()
    samples: list[str] = []
    answers: list[Sequence[Prediction]] = []
    for batch in iterate_predictions(context, observer, max_samples):
        if not results:
            results.extend(
                np.empty((batch.total, *a.shape[1:]), a.dtype) for a in batch.predictions
            )
        for result, array in zip(results, batch.predictions, strict=True):
            result[batch.rows.start : batch.rows.stop] = array
        samples += batch.predictions.samples
        answers += batch.predictions.answers
        results.format = batch.predictions.format
    results.samples = samples
    results.answers = answers
    return results


def iterate_predictions(
    context: TaskContext,
    observer: Observer,
    max_samples: int | None = None,
) -> Iterator[PredictionBatch]:
    """Yield the model's outputs, and each sample's predictions if a task can make them.

    `max_samples` limits the run to that many samples, evenly spread over the dataset.
    """
    if context.purpose == "timeline":
        yield from _iterate_events(context, observer)
        return
    # A task may run its kind of model itself, as that of language models does.
    tasks = [task for task in iterate_tasks() if task.matches_prediction(context)]
    for task in tasks:
        if (batches := task.predict_batches(context)) is not None:
            for predictions in batches:
                yield predictions
                observer.on_progress("Predicting", predictions.rows.stop, predictions.total)
            return
    if context.max_tokens is not None:
        raise SettingsError("--max-tokens is for language models")

    outputs = context.state.find_loss_tensors(context.settings.loss_at)
    ports, sampler, feed, postprocessor = _bind(context, tasks, outputs)
    if context.min_score is not None and not (postprocessor and postprocessor.takes_min_score):
        raise SettingsError("--min-score is for classifiers and detectors")
    release_unused_memory(context.state)
    if max_samples:
        sampler = sampler.subset(np.array(spread_positions(len(sampler), max_samples)))
    limits = _choose_limits(context.settings, ports)
    executable = Executable(context.state.graph, ports, sampler, limits)
    done = 0
    for batch in executable.iterate_batches(sampler, sampler.rows):
        flat_outputs = zip(run_batch(executable, sampler, batch), ports.outputs, strict=True)
        arrays = [flat.reshape(len(flat), *port.sample_shape) for flat, port in flat_outputs]
        results = Predictions(arrays[: len(outputs)])
        if feed:
            results.samples = _name_samples(feed.column, batch.rows)
        if postprocessor:
            by_sample = zip(zip(*arrays, strict=True), batch.rows.tolist(), strict=True)
            results.answers = [postprocessor.process(sample, row) for sample, row in by_sample]
            results.format = postprocessor.format
        yield PredictionBatch(results, done, len(sampler))
        done += len(batch.rows)
        observer.on_progress("Predicting", done, len(sampler))


def _iterate_events(context: TaskContext, observer: Observer) -> Iterator[PredictionBatch]:
    """Yield the events of one recording after another."""
    timeline = Timeline(context)
    context.dataset.report_left_out(context.notifier)
    min_score = DEFAULT_MIN_SCORE if context.min_score is None else context.min_score
    total = len(timeline.sampler)
    for row in range(total):
        results = Predictions()
        results.samples = [timeline.sampler.locate(row)]
        results.answers = [timeline.list_events(row, min_score)]
        results.format = EventFormat()
        yield PredictionBatch(results, row, total)
        observer.on_progress("Predicting", row + 1, total)


def _bind(
    context: TaskContext, tasks: Sequence[Task], outputs: Sequence[int]
) -> tuple[Ports, Sampler, Feed | None, Postprocessor | None]:
    """Return the model's ports, the samples, the feed that names them, and their postprocessor.

    The program that is lowered here may hold a float copy of the weights, and is freed on return.
    """
    dataset = context.dataset
    extra = [tensor for task in tasks for tensor in task.find_prediction_tensors(context)]
    tensors = [*outputs, *extra]
    inputs = bind_inputs(context.model, tensors, dataset, context.notifier, is_strict=False)
    sampler = make_sampler(inputs.feeds, dataset)
    dataset.report_left_out(context.notifier)
    sampler.inspect(context.notifier)
    if not sampler.inputs:  # A model may have no inputs but those that decide shapes.
        return inputs.ports, sampler, None, None
    feed = next((feed for feed in sampler.inputs if feed.column.texts), sampler.inputs[0])
    producers = inputs.program.producers()
    heads = [find_output_head(producers, value) for value in inputs.program.outputs]
    io = PredictionIO(inputs.ports, heads, feed)
    candidates = (task.make_postprocessor(context, io) for task in tasks)
    return inputs.ports, sampler, feed, next(filter(None, candidates), None)


def _choose_limits(settings: Settings, ports: Ports) -> ResourceLimits:
    """Return the limits of a run that also holds the outputs of its batches."""
    # Each rank predicts all samples for itself.
    hardware = Hardware.from_settings(replace(settings, distributed=False))
    limits = hardware.make_limits(settings.batch_size)
    # A batch's outputs are copied out of the arena, and the caller still holds the last batch.
    sample_bytes = 2 * sum(math.prod(p.sample_shape) * p.dtype.itemsize for p in ports.outputs)
    batch_size = limits.batch_size
    if limits.memory_budget:
        batch_size = min(batch_size, max(_MAX_OUTPUT_BYTES // max(sample_bytes, 1), 1))
    return replace(limits, batch_size=batch_size, reserved_bytes=batch_size * sample_bytes)


def _name_samples(column: Column, rows: Array) -> list[str]:
    """Return each sample's file or text, or nothing for the rows of an array."""
    if column.has_named_samples:
        return list(map(column.locate, rows.tolist()))
    return [column.texts[row] for row in rows.tolist()] if column.texts else []


def run_batch(executable: Executable, sampler: Sampler, batch: BatchIndex) -> list[Array]:
    """Return the outputs. A long recording's are the mean, or a vote, over its windows."""
    if sampler.part_counts is None:
        return executable.run(sampler, batch)
    counts = sampler.part_counts[batch.rows]
    return [
        average_groups(windows, counts) if windows.dtype.kind == "f" else _vote(windows, counts)
        for windows in executable.run_in_parts(sampler.with_rows(batch.rows))
    ]


def _vote(rows: Array, counts: Array) -> Array:
    """Return the most frequent row in each group of consecutive rows, whose sizes are `counts`."""
    winners = []
    for group in np.split(rows, np.cumsum(counts)[:-1]):
        values, votes = np.unique(group, axis=0, return_counts=True)
        winners.append(values[votes.argmax()])
    return np.stack(winners)
