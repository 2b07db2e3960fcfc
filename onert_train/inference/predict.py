"""Runs a model on samples without targets, and lets its task interpret the outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..data.columns import Column, FilesColumn
from ..data.feed import BatchIndex
from ..data.sampler import Sampler
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..tasks.base import TaskContext
from ..tasks.bound_task import make_sampler
from ..tasks.inputs.binding import bind_inputs
from ..tasks.objective import average_groups
from ..tasks.prediction import (
    Prediction,
    PredictionBatch,
    PredictionIO,
    Predictions,
    spread_positions,
)
from ..tasks.registry import iterate_tasks
from ..training.config import Hardware
from ..training.results import Observer


def predict(
    context: TaskContext,
    observer: Observer,
    min_score: float | None = None,
    max_samples: int | None = None,
) -> Predictions:
    """Return the results of `iterate_predictions` for all samples at once."""
    results = Predictions()
    samples: list[str] = []
    answers: list[Sequence[Prediction]] = []
    for batch in iterate_predictions(context, observer, min_score, max_samples):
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
    min_score: float | None = None,
    max_samples: int | None = None,
) -> Iterator[PredictionBatch]:
    """Yield the model's outputs, and each sample's predictions if a task can make them.

    `max_samples` limits the run to that many samples, evenly spread over the dataset.
    """
    # A task may run its kind of model itself, as that of language models does.
    tasks = [task for task in iterate_tasks() if task.matches_prediction(context)]
    for task in tasks:
        if (batches := task.predict_batches(context)) is not None:
            yield from batches
            return

    state, dataset, settings = context.state, context.dataset, context.settings
    outputs = state.find_loss_tensors(settings.loss_at)
    extra = [tensor for task in tasks for tensor in task.find_prediction_tensors(context)]
    # This gives the input and output tensors (ports), and a reader (feed) for each input's data.
    tensors = [*outputs, *extra]
    inputs = bind_inputs(context.model, tensors, dataset, context.notifier, is_strict=False)
    sampler = make_sampler(inputs.feeds, dataset)
    dataset.report_left_out(context.notifier)
    sampler.inspect(context.notifier)
    if max_samples:
        sampler = sampler.subset(np.array(spread_positions(len(sampler), max_samples)))

    feed = postprocessor = None
    if sampler.inputs:  # A model may have no inputs but those that decide shapes.
        feed = next((feed for feed in sampler.inputs if feed.column.texts), sampler.inputs[0])
        io = PredictionIO(inputs.ports, inputs.program, feed, min_score)
        candidates = (task.make_postprocessor(context, io) for task in tasks)
        postprocessor = next(filter(None, candidates), None)

    # Each rank predicts all samples for itself.
    hardware = Hardware.from_settings(replace(settings, distributed=False))
    limits = hardware.make_limits(settings.batch_size)
    # A batch's outputs are copied out of the arena, and the caller still holds the last batch.
    sample_bytes = sum(math.prod(p.sample_shape) * p.dtype.itemsize for p in inputs.ports.outputs)
    limits = replace(limits, reserved_bytes=2 * limits.batch_size * sample_bytes)
    executable = Executable(state.graph, inputs.ports, sampler, limits)
    done = 0
    for batch in executable.iterate_batches(sampler, sampler.rows):
        flat_outputs = zip(
            _run_batch(executable, sampler, batch), inputs.ports.outputs, strict=True
        )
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


def _name_samples(column: Column, rows: Array) -> list[str]:
    """Return each sample's file or text, or nothing for the rows of an array."""
    if isinstance(column, FilesColumn):
        return list(map(column.locate, rows.tolist()))
    return [column.texts[row] for row in rows.tolist()] if column.texts else []


def _run_batch(executable: Executable, sampler: Sampler, batch: BatchIndex) -> list[Array]:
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
