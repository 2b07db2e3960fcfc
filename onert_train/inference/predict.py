"""Runs a model on samples without targets, and lets its task interpret the outputs."""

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
from ..tasks.prediction import Prediction, PredictionIO, Predictions, spread_positions
from ..tasks.registry import iterate_tasks
from ..training.config import Hardware
from ..training.results import Observer


def predict(
    context: TaskContext,
    observer: Observer,
    min_score: float | None = None,
    *,
    max_samples: int | None = None,
    max_masks: int | None = None,
) -> Predictions:
    """Return the model's outputs, and each sample's predictions if a task can make them.

    `max_samples` limits the run to that many samples, evenly spread over the dataset. `max_masks`
    saves memory: only that many samples keep their masks, and the raw outputs have no rows if the
    task's .csv and .json files omit them.
    """
    # A task may run its kind of model itself, as that of language models does.
    tasks = [task for task in iterate_tasks() if task.matches_prediction(context)]
    for task in tasks:
        if (arrays := task.predict_arrays(context)) is not None:
            return Predictions(arrays)

    state, dataset, settings = context.state, context.dataset, context.settings
    outputs = state.find_loss_tensors(settings.loss_at)
    extra = [tensor for task in tasks for tensor in task.find_prediction_tensors(context)]
    # This gives the input and output tensors (ports), and a reader (feed) for each input's data.
    inputs = bind_inputs(context.model, [*outputs, *extra], dataset, context.notifier)
    sampler = make_sampler(inputs.feeds, dataset)
    sampler.inspect(context.notifier)
    if max_samples:
        sampler = sampler.subset(np.array(spread_positions(len(sampler), max_samples)))

    results = Predictions()
    postprocessor = None
    if sampler.inputs:  # A model may have no inputs but those that decide shapes.
        feed = next((feed for feed in sampler.inputs if feed.column.texts), sampler.inputs[0])
        results.samples = _name_samples(feed.column, sampler.rows)
        io = PredictionIO(inputs.ports, inputs.program, feed, min_score)
        candidates = (task.make_postprocessor(context, io) for task in tasks)
        postprocessor = next(filter(None, candidates), None)
    results.format = postprocessor.format if postprocessor else None
    keeps_outputs = max_masks is None or results.format is None or results.format.keeps_outputs
    kept_rows = len(sampler) if keeps_outputs else 0
    for port in inputs.ports.outputs[: len(outputs)]:
        results.append(np.empty((kept_rows, *port.sample_shape), port.dtype))

    # Each rank predicts all samples for itself.
    hardware = Hardware.from_settings(replace(settings, distributed=False))
    limits = hardware.make_limits(settings.batch_size)
    executable = Executable(state.graph, inputs.ports, sampler, limits)
    with_masks = spread_positions(len(sampler), max_masks) if max_masks else range(len(sampler))
    answers: list[list[Prediction]] = []
    done = 0
    for batch in executable.iterate_batches(sampler, sampler.rows):
        flat_outputs = zip(
            _run_batch(executable, sampler, batch), inputs.ports.outputs, strict=True
        )
        arrays = [flat.reshape(len(flat), *port.sample_shape) for flat, port in flat_outputs]
        if keeps_outputs:
            for result, array in zip(results, arrays, strict=False):
                result[done : done + len(array)] = array
        if postprocessor:
            for sample, row in zip(zip(*arrays, strict=True), batch.rows.tolist(), strict=True):
                predictions = postprocessor.process(sample, row)
                if len(answers) not in with_masks:
                    predictions = [replace(prediction, mask=None) for prediction in predictions]
                answers.append(predictions)
        done += len(batch.rows)
        observer.on_progress("Predicting", done, len(sampler))
    results.answers = answers
    return results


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
