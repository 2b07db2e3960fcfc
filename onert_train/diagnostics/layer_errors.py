"""Measures the quantization error of each layer, against the float source model.

That float model is called the teacher here, since `--teacher` names it.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..analysis.layers import Layer, match_layers
from ..analysis.model_info import ModelInfo
from ..errors import ModelError
from ..graph.activation_ranges import quantized_bounds
from ..graph.ir import Operation, Tensor
from ..graph.ops.activations import Bounds
from ..graph.storage import real_values
from ..kernels.arrays import Array
from ..messages import SILENT
from ..runtime.executable import Executable
from ..tasks.base import TaskContext
from ..tasks.bound_task import make_sampler
from ..tasks.distillation.compatibility import (
    inherit_teacher_metadata,
    is_same_network,
    share_input_feeds,
)
from ..tasks.distillation.teacher import Teacher
from ..tasks.inputs.binding import bind_inputs
from ..tasks.selection import count_synthetic_samples
from ..training.config import Hardware

_NUM_SAMPLES = 32
_BATCH_SIZE = 2  # A batch holds the outputs of all layers of both models.


class LayerError(NamedTuple):
    """How one layer differs from the teacher's. Errors are relative root mean squares.

    The last two fields are None if the layer's output is not quantized.
    """

    operation: Operation
    weight_error: float  # The median error of its filters.
    output_error: float  # The error of its outputs, which includes that of earlier layers.
    clipped_share: float | None  # The share of the teacher's outputs that are outside its range.
    levels_used: int | None  # How many quantized values the teacher's outputs span.


@dataclass
class _OutputStatistics:
    """Compares one layer's outputs with the teacher's, batch by batch."""

    tensor: Tensor
    squared_error: float = 0.0
    squared_reference: float = 0.0
    clipped_count: int = 0
    count: int = 0
    # The extremes of the teacher's outputs, within the tensor's range.
    minimum: float = math.inf
    maximum: float = -math.inf

    def add(self, outputs: Array, reference: Array) -> None:
        bounds = quantized_bounds(self.tensor) if self.tensor.quantization else Bounds()
        clamped = reference.clip(bounds.low, bounds.high)
        self.squared_error += float(np.square((outputs - reference).astype(np.float64)).sum())
        self.squared_reference += float(np.square(reference, dtype=np.float64).sum())
        self.clipped_count += int(np.count_nonzero(np.abs(reference - clamped) > bounds.step))
        self.count += reference.size
        self.minimum = min(self.minimum, float(clamped.min()))
        self.maximum = max(self.maximum, float(clamped.max()))

    def summarize(self, operation: Operation, weight_error: float) -> LayerError:
        output_error = 0.0
        if self.squared_reference:
            output_error = (self.squared_error / self.squared_reference) ** 0.5
        quantization = self.tensor.quantization
        if not quantization:
            return LayerError(operation, weight_error, output_error, None, None)
        clipped_share = self.clipped_count / self.count
        levels = 1 + round((self.maximum - self.minimum) / float(quantization.scale[0]))
        return LayerError(operation, weight_error, output_error, clipped_share, levels)


def measure_layer_errors(context: TaskContext, teacher: Teacher) -> list[LayerError]:
    """Run the model and its teacher on the same few samples, and compare each of their layers."""
    if not is_same_network(context.state, teacher):
        raise ModelError(
            f"{teacher.state.name} has other inputs or layers than {context.state.name}, so the "
            "two cannot be compared layer by layer; `eval --teacher` compares their outputs"
        )
    dataset, settings = context.dataset, context.settings
    num_synthetic = _NUM_SAMPLES if count_synthetic_samples(context) else 0
    state = inherit_teacher_metadata(context.state, teacher, dataset)
    if num_synthetic:
        context.notifier.info("The samples are random. Give --data to see the errors in real use.")
    layer_pairs = [
        (layer, teacher_layer)
        for layer, teacher_layer in match_layers(state, teacher.state)
        if layer.operation.within is None  # Layers inside loops and branches cannot be read.
    ]
    outputs = [layer.output for layer, _ in layer_pairs]
    teacher_outputs = [teacher_layer.output for _, teacher_layer in layer_pairs]

    inputs = bind_inputs(
        ModelInfo(state), outputs, dataset, context.notifier, num_synthetic, settings.seed
    )
    samples = make_sampler(inputs.feeds, dataset).random_subset(_NUM_SAMPLES, settings.seed)
    teacher_samples = replace(samples, feeds=share_input_feeds(state, teacher, inputs.feeds))
    teacher_ports = bind_inputs(
        teacher.model, teacher_outputs, dataset, SILENT, num_synthetic
    ).ports
    limits = Hardware.from_settings(replace(settings, distributed=False)).make_limits(_BATCH_SIZE)
    executable = Executable(state.graph, inputs.ports, samples, limits)
    teacher_executable = Executable(teacher.state.graph, teacher_ports, teacher_samples, limits)

    statistics = [_OutputStatistics(state.graph.tensors[index]) for index in outputs]
    for batch in executable.iterate_batches(samples, samples.rows):
        for layer_statistics, values, reference in zip(
            statistics,
            executable.run(samples, batch),
            teacher_executable.run(teacher_samples, batch),
            strict=True,
        ):
            layer_statistics.add(values, reference)

    errors = []
    for (layer, teacher_layer), layer_statistics in zip(layer_pairs, statistics, strict=True):
        weight_error = _compute_weight_error(
            layer,
            real_values(state.graph.tensors[layer.weights]),
            real_values(teacher.state.graph.tensors[teacher_layer.weights]),
        )
        errors.append(layer_statistics.summarize(layer.operation, weight_error))
    return errors


def _compute_weight_error(layer: Layer, weights: Array, reference: Array) -> float:
    """Return the median relative error of the filters that are not all zero in the reference."""
    errors = np.sqrt(layer.sum_per_filter(np.square(weights - reference)))
    norms = np.sqrt(layer.sum_per_filter(np.square(reference)))
    if not norms.any():
        return 0
    return float(np.median(errors[norms > 0] / norms[norms > 0]))
