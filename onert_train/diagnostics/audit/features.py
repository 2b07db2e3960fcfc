"""Describes each sample by the features that a model computes for it before its head."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...analysis.heads import ends_in_features, find_head
from ...analysis.layers import iter_layers
from ...data.dataset import Dataset
from ...data.sampler import Sampler
from ...errors import DataError, ModelError, SettingsError
from ...inference.predict import run_batch
from ...kernels.arrays import Array
from ...runtime.executable import Executable
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.bound_task import make_sampler
from ...tasks.inputs.binding import bind_inputs
from ...training.config import Hardware
from .fingerprints import SampleKind, compute_fingerprints, find_sample_kind, fold_columns


class Descriptors(NamedTuple):
    """Descriptions of the samples of all splits, each with a row per sample."""

    features: Array
    fingerprints: Array
    kind: SampleKind


def find_feature_tensor(state: ModelState) -> int:
    """Return the input of the model's head or, without a single head, its widest layer's output."""
    graph = state.graph
    if len(graph.outputs) == 1:
        (output,) = graph.outputs
        if ends_in_features(state, output):
            return output
        with suppress(SettingsError):
            head, _ = find_head(graph, output)
            return head.inputs[0] if head.inputs[0] in graph.producers else output
    outputs = [layer.output for layer in iter_layers(graph) if layer.output in state.report.shapes]
    if not outputs:
        raise ModelError(f"{state.name} has no layer with weights, and so no features")
    return max(reversed(outputs), key=lambda index: state.report.shapes[index][-1])


def describe_samples(
    context: TaskContext, splits: Sequence[Dataset], report_progress: Callable[[int, int], None]
) -> tuple[Descriptors, list[Sampler]]:
    """Run the model on all splits. Return their samples' descriptors, and their samplers."""
    state, settings = context.state, context.settings
    tensor = state.find_loss_tensors(settings.loss_at)[0]
    if not settings.loss_at:
        tensor = find_feature_tensor(state)
    first, *others = splits
    inputs = bind_inputs(context.model, [tensor], first, context.notifier)
    samplers = [make_sampler(inputs.feeds, first)]
    samplers += [make_sampler(inputs.pipeline.make_feeds(split), split) for split in others]
    limits = Hardware.from_settings(replace(settings, distributed=False)).make_limits(None)
    executable = Executable(state.graph, inputs.ports, samplers[0], limits)
    width = math.prod(inputs.ports.outputs[0].sample_shape[-1:])
    total = sum(map(len, samplers))
    features = []
    fingerprints = []
    done = 0
    for sampler in samplers:
        sampler.inspect(context.notifier)
        for batch in executable.iterate_batches(sampler, sampler.rows):
            (values,) = run_batch(executable, sampler, batch)
            pooled = values.reshape(len(values), -1, width).mean(axis=1, dtype=np.float32)
            if not (is_finite := np.isfinite(pooled).all(axis=1)).all():
                location = sampler.locate(batch.rows[is_finite.argmin()])
                raise DataError(f"the model's features for {location} are not finite")
            features.append(fold_columns(pooled))
            fingerprints.append(compute_fingerprints(sampler, batch))
            done += len(values)
            report_progress(done, total)
    kind = find_sample_kind(samplers[0])
    return Descriptors(np.concatenate(features), np.concatenate(fingerprints), kind), samplers
