"""`--step-scale`: gives the optimizer back what a converter takes away by folding BatchNorm.

"rms" scales each filter's update by the size of its weights. "centered" also updates each layer as
if its inputs had a mean of zero: `W @ (x - mean) + b`. Activations after a ReLU are all positive,
so that a plain step shifts all of a layer's outputs at once, which limits the learning rate.
Wiesler et al. 2014, "Mean-Normalized Stochastic Gradient for Large-Scale Deep Learning".
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..analysis.layers import Layer, iter_layers
from ..analysis.parameters import WEIGHT_ROLES, Parameter
from ..graph.ops.base import ParameterRole
from ..kernels.arrays import Array
from ..kernels.backend import Backend
from ..kernels.epilogue import Epilogue
from .recipe import Recipe
from .setup import TrainingSetup
from .weights import Weights

# With "centered", a step of 1 changes the head's outputs by about this much.
HEAD_GAIN = 2.0


class InputMoments(NamedTuple):
    """The mean and the variance of each channel of a layer's input."""

    layer: Layer
    mean: Array
    variance: Array


def list_measurable_layers(setup: TrainingSetup) -> list[Layer]:
    """Return the layers that train in full, and whose weights have an axis of input channels."""
    trainable = setup.trainable
    tensors, shapes = trainable.graph.tensors, setup.state.report.shapes
    free = {p.tensor for p in trainable.parameters if not p.is_tied} - trainable.lora_ranks.keys()
    return [
        layer
        for layer in iter_layers(trainable.graph)
        if layer.weights in free
        and tensors[layer.weights].positions is None
        and layer.operation.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        and shapes.get(layer.input, ())[-1:] == tensors[layer.weights].shape[-1:]
    ]


def summarize_moments(
    layers: Sequence[Layer], statistics: Mapping[int, Array]
) -> list[InputMoments]:
    """Average the observers' rows. A layer that did not run, or that got NaN, is left out."""
    moments = []
    for layer in layers:
        if layer.input in statistics and np.isfinite(statistics[layer.input]).all():
            mean, mean_square = np.split(statistics[layer.input].mean(0), 2)
            moments.append(InputMoments(layer, mean, (mean_square - mean**2).clip(0)))
    return moments


def compute_step_scale(
    setup: TrainingSetup, weights: Weights, moments: Sequence[InputMoments], recipe: Recipe
) -> Array:
    """Return a factor on each weight's step.

    A filter gets its root mean square, since folding BatchNorm spreads the filters' sizes over many
    orders of magnitude. A new head has no meaningful size, so it follows the size of its inputs if
    `moments` has them. Everything else gets 1. `--layer-decay` then lowers earlier layers' factors.
    """
    scale = np.ones_like(weights.flat)
    scales, values = weights.split_by_tensor(scale), weights.split_by_tensor(weights.flat)
    head = {parameter.tensor for parameter in setup.trainable.restrict_to_head().parameters}
    for parameter in setup.trainable.parameters:
        is_scaled = parameter.tensor in scales and parameter.tensor not in head
        if is_scaled and recipe.step_scale != "none":
            scales[parameter.tensor][...] = _measure_filters(parameter, values[parameter.tensor])
    for layer, mean, variance in moments:
        if layer.weights in head:
            squares = variance if layer.bias in scales else variance + mean**2
            taps = values[layer.weights][0].size // len(mean)
            if squares.any():
                scales[layer.weights][...] = HEAD_GAIN / np.sqrt(taps * squares.sum())
    for tensor, depth in measure_depths(setup).items():
        scale[weights.slices[tensor]] *= recipe.layer_decay**depth
    return scale


def measure_depths(setup: TrainingSetup) -> dict[int, int]:
    """Return by trained tensor how many trained layers follow it. All heads count as one layer."""
    trainable, head_operators = setup.trainable, setup.task.head_operators
    head = [p for p in trainable.parameters if p.uses[0].operation.index in head_operators]
    head = head or trainable.restrict_to_head().parameters
    depths = {parameter.tensor: 0 for parameter in head}
    backbone = [parameter for parameter in trainable.parameters if parameter not in head]
    depth = 1
    for _, group in groupby(reversed(backbone), lambda parameter: parameter.uses[0].operation):
        parameters = list(group)
        depths |= {parameter.tensor: depth for parameter in parameters}
        if any(parameter.role in WEIGHT_ROLES for parameter in parameters):
            depth += 1
    return depths


def _measure_filters(parameter: Parameter, values: Array) -> Array | float:
    """Return the root mean square of each filter, or 1 if the parameter has no filters."""
    is_depthwise = parameter.role is ParameterRole.DEPTHWISE_FILTER
    has_filters = is_depthwise or parameter.role is ParameterRole.FILTER
    if not (has_filters and values.any()):  # A layer of zeros could otherwise never move.
        return 1.0
    axes = tuple(range(values.ndim - 1) if is_depthwise else range(1, values.ndim))
    return np.asarray(np.sqrt(np.mean(values * values, axis=axes, keepdims=True)))


class _CenteredLayer(NamedTuple):
    """The places of a layer's weights and bias in the flat array, and its input's mean."""

    weights: slice
    bias: slice
    mean: Array  # For each weight of one filter or, if it is depthwise, for each channel.
    is_depthwise: bool


class InputCentering:
    """Converts between the file's biases and those that go with centred inputs, `b + W @ mean`."""

    def __init__(self, weights: Weights, moments: Sequence[InputMoments], backend: Backend) -> None:
        self._backend = backend
        self._layers = []
        views = weights.split_by_tensor(weights.flat)
        for layer, mean, _ in moments:
            if layer.bias is not None and layer.bias in views:
                is_depthwise = layer.operation.kind == "DEPTHWISE_CONV_2D"
                if not is_depthwise:
                    mean = np.resize(mean, views[layer.weights][0].size)
                places = weights.slices[layer.weights], weights.slices[layer.bias]
                self._layers.append(_CenteredLayer(*places, mean, is_depthwise))

    def center_gradient(self, gradient: Array) -> None:
        """Convert a flat gradient to that of the centred layers."""
        for weights, bias, mean, is_depthwise in self._layers:
            dw = gradient[weights].reshape(-1, len(mean))
            if is_depthwise:
                dw -= gradient[bias] * mean
            else:
                self._backend.matmul(-gradient[bias, None], mean[None], dw, Epilogue(addend=dw))

    def shift_biases(self, flat: Array, sign: int) -> None:
        """Add `W @ mean` to the biases in a flat array, or with a `sign` of -1 subtract it."""
        for weights, bias, mean, is_depthwise in self._layers:
            w = flat[weights].reshape(-1, len(mean))
            flat[bias] += sign * (w.sum(0) * mean if is_depthwise else w @ mean)

    @contextmanager
    def use_centered_biases(self, flat: Array) -> Iterator[None]:
        """Give the flat weights the biases for centred inputs, for the duration of an update."""
        self.shift_biases(flat, 1)
        try:
            yield
        finally:
            self.shift_biases(flat, -1)
