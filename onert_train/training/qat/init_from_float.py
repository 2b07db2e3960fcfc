"""Improves a quantized model before its first step, if its teacher is its float source model.

1. The master weights start from the teacher's unrounded weights.
2. Weight clipping. Where a whole tensor has one scale, a few large weights can leave the others
   only one or two quantized values. Such outliers often belong to channels that are hardly ever
   active, so clipping them costs less than the coarse scale does.
3. Bias correction. Each bias absorbs the shift that rounding causes in its layer's mean output.
4. The activation ranges are updated.

Nagel et al. 2019, "Data-Free Quantization Through Weight Equalization and Bias Correction".
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...analysis.layers import Layer, iter_layers, match_layers
from ...compiler.observers import make_moments_observer
from ...data.sampler import Sampler
from ...graph.ir import Graph, Quantization, Tensor
from ...graph.storage import real_values, round_to_quantization, scale_and_zero_point, stored_range
from ...kernels.arrays import Array
from ...random_streams import Subsample
from ...state import ModelState
from ...transforms.quantization.requantize import QuantizationOverrides, can_rescale
from ..setup import TrainingSetup
from ..trainer import Trainer
from .range_observer import RangeObserver

_CALIBRATION_SAMPLES = 32
_MAX_RANGE_UPDATES = 4
_SCALE_FACTORS = 2 ** -np.arange(0.25, 12, 0.25)  # The search tries ever smaller scales.
# These are relative to the error with the file's scale.
_MAX_ACCEPTED_ERROR = 0.7
_GIVE_UP_ERROR = 4


def init_from_float(
    setup: TrainingSetup, trainer: Trainer, range_observer: RangeObserver, seed: int
) -> None:
    """Apply the four steps above, and undo them unless they lower the loss."""
    if not (setup.teacher and setup.task.recovers_precision):
        return
    trainable = setup.trainable
    fully_trained = {p.tensor for p in trainable.parameters} - set(trainable.lora_ranks)
    float_weights = {
        index: values
        for index, values in _iterate_float_weights(setup.state, setup.teacher.state)
        if index in fully_trained
    }
    layers = [
        layer
        for layer in iter_layers(trainer.graph)
        if layer.weights in float_weights and _is_correctable(trainer.graph, layer)
    ]
    samples = setup.training.random_subset(_CALIBRATION_SAMPLES, seed + Subsample.INIT_FROM_FLOAT)
    initial_weights = trainer.snapshot()
    initial_loss = trainer.compute_loss(samples)

    masters = trainer.copy_weights() | float_weights
    trainer.assign_weights(masters)
    input_moments = _measure_input_moments(trainer, samples, layers)
    overrides = _clip_weights_and_correct_biases(trainer.graph, layers, masters, input_moments)
    trainer.assign_weights(masters)
    trainer.set_quantization(overrides)
    for _ in range(_MAX_RANGE_UPDATES):
        if not range_observer.update_ranges(trainer):
            break
    if not trainer.compute_loss(samples) < initial_loss:
        trainer.restore(initial_weights)


def _iterate_float_weights(state: ModelState, teacher: ModelState) -> Iterator[tuple[int, Array]]:
    """Yield the teacher's weights and biases, each with the index of the model's tensor.

    Only layers count whose quantized weights are still the teacher's, apart from rounding.
    """
    teacher_tensors = teacher.graph.tensors
    for layer, teacher_layer in match_layers(state, teacher, state.new_head):
        tensor = state.graph.tensors[layer.weights]
        teacher_tensor = teacher_tensors[teacher_layer.weights]
        if not tensor.quantization or teacher_tensor.quantization:
            continue
        values = real_values(teacher_tensor)
        if (np.abs(real_values(tensor) - values) <= tensor.quantization.scale.max()).all():
            yield layer.weights, values
            if layer.bias is not None and teacher_layer.bias is not None:
                yield layer.bias, real_values(teacher_tensors[teacher_layer.bias]).copy()


def _is_correctable(graph: Graph, layer: Layer) -> bool:
    """Return whether clipping and bias correction can handle this layer's weights."""
    tensor = graph.tensors[layer.weights]
    is_unshared = len(graph.consumers[layer.weights]) == 1 and can_rescale(graph, layer.weights)
    has_input_channels_last = tensor.shape[-1:] == graph.tensors[layer.input].shape[-1:]
    is_dense = tensor.positions is None
    return bool(tensor.quantization) and is_unshared and has_input_channels_last and is_dense


def _measure_input_moments(
    trainer: Trainer, samples: Sampler, layers: Sequence[Layer]
) -> dict[int, Array]:
    """Return the mean and the mean square of each input channel, in two rows, by input tensor."""
    tensors = trainer.graph.tensors
    observers = {
        layer.input: make_moments_observer(tensors[layer.weights].shape[-1]) for layer in layers
    }
    with _use_unrounded_weights(trainer):
        statistics = trainer.measure_tensors(samples, observers)
    return {index: rows.mean(0).reshape(2, -1) for index, rows in statistics.items()}


@contextmanager
def _use_unrounded_weights(trainer: Trainer) -> Iterator[None]:
    """Run the model with its float master weights, which must not change meanwhile."""
    with trainer.executable.limit_threads():
        trainer.weights.refresh(quantize=False)
        try:
            yield
        finally:
            trainer.weights.refresh()


def _clip_weights_and_correct_biases(
    graph: Graph,
    layers: Sequence[Layer],
    masters: dict[int, Array],
    input_moments: dict[int, Array],
) -> QuantizationOverrides:
    """Change `masters`, and return the new scale and zero point of each clipped tensor."""
    overrides = {}
    for layer in layers:
        if layer.input not in input_moments:
            continue
        input_means, input_squares = input_moments[layer.input]
        tensor = graph.tensors[layer.weights]
        values = masters[layer.weights]
        quantization = _choose_quantization(tensor, values, input_squares)
        if quantization is not tensor.quantization:
            scale, zero_point = quantization.scale, quantization.zero_point
            overrides[layer.weights] = scale.item(), zero_point.item()
            low, high = (np.array(stored_range(tensor)) - zero_point) * scale
            masters[layer.weights] = values.clip(low, high)
        if layer.bias in masters:
            output_shift = layer.sum_per_filter(
                (values - round_to_quantization(tensor, values, quantization)) * input_means
            )
            masters[layer.bias] += output_shift.reshape(masters[layer.bias].shape)
    return overrides


def _choose_quantization(tensor: Tensor, values: Array, input_squares: Array) -> Quantization:
    """Return the scale and zero point with the least squared error in the layer's outputs.

    The error is estimated as if the input channels were independent. The tensor keeps its own
    parameters unless it has 8 bits or fewer and a single scale, and others are clearly better.
    """
    original = tensor.quantization
    assert original is not None
    if original.scale.size != 1 or tensor.dtype.itemsize != 1:
        return original

    def estimate_error(quantization: Quantization) -> float:
        squared = np.square(values - round_to_quantization(tensor, values, quantization))
        return float((squared * input_squares).sum())

    original_error = estimate_error(original)
    best = original
    best_error = _MAX_ACCEPTED_ERROR * original_error
    for factor in _SCALE_FACTORS:
        if tensor.dtype.kind == "u":  # The zero point is free, so each end is clipped on its own.
            limit = factor * np.abs(values).max()
            low, high = np.clip([values.min(initial=0), values.max(initial=0)], -limit, limit)
            scale, zero_point = scale_and_zero_point(tensor, low, high)
            candidate = Quantization(np.array([scale], np.float32), np.array([zero_point]))
        else:
            candidate = replace(original, scale=original.scale * np.float32(factor))
        error = estimate_error(candidate)
        if error < best_error:
            best = candidate
            best_error = error
        elif error > _GIVE_UP_ERROR * original_error:
            break
    return best
