"""The mean and covariance of the channels that each prunable layer reads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...analysis.channel_groups import ChannelGroups, get_layer_input
from ...compiler.observers import TensorObserver
from ...data.sampler import Sampler
from ...errors import DivergedError
from ...graph.ir import Graph
from ...graph.ops import get_op_def
from ...graph.ops.base import ValueEffect
from ...kernels.arrays import Array, Shape
from ...runtime.executable import Executable
from ...runtime.tensor_statistics import iterate_statistics

_POSITIONS_PER_SAMPLE = 32
_MAX_CORRELATED_CHANNELS = 2048  # The covariance of a wider input is taken to be diagonal.
_MIN_SHRINKAGE = 0.01
_MIN_RELATIVE_VARIANCE = 1e-6  # It keeps the covariance of constant channels invertible.
_VIEWS = (ValueEffect.RESHAPE, ValueEffect.ENCODE, ValueEffect.DECODE)


class Moments(NamedTuple):
    """The statistics of a tensor's channels, over all samples and positions."""

    mean: Array
    variance: Array
    covariance: Array | None = None  # None if the channels count as uncorrelated.


class _Accumulator:
    """Sums the channels and their products at some positions of one tensor."""

    def __init__(self, shape: Shape) -> None:
        self._width = shape[-1]
        num_positions = math.prod(shape[:-1])
        chosen = np.random.default_rng(0).permutation(num_positions)[:_POSITIONS_PER_SAMPLE]
        self._positions = np.sort(chosen)
        self.observer = TensorObserver(len(chosen) * self._width, self._select)
        self._count = 0
        self._sums = np.zeros(self._width)
        self._is_diagonal = self._width > _MAX_CORRELATED_CHANNELS
        self._products = np.zeros((self._width,) * (1 if self._is_diagonal else 2))

    def _select(self, values: Array) -> list[Array]:
        by_position = values.reshape(len(values), -1, self._width)
        positions = self._positions % by_position.shape[1]  # The data may decide an image's size.
        return [by_position[:, positions].reshape(len(values), -1)]

    def add(self, observed: Array) -> None:
        rows = observed.reshape(-1, self._width).astype(np.float64)
        self._count += len(rows)
        self._sums += rows.sum(axis=0)
        self._products += np.square(rows).sum(axis=0) if self._is_diagonal else rows.T @ rows

    def compute_moments(self) -> Moments:
        if not self._count:
            return make_unit_moments(self._width)
        if not np.isfinite(self._products).all():
            raise DivergedError("the model's activations are not finite for some of the samples")
        mean = self._sums / self._count
        squares = self._products if self._is_diagonal else self._products.diagonal()
        variance = np.maximum(squares / self._count - mean**2, 0)
        variance += _MIN_RELATIVE_VARIANCE * (variance.mean() or 1)
        if self._is_diagonal:
            return Moments(mean, variance)
        # Correlations from few rows are mostly chance, so they are shrunk towards zero.
        shrinkage = max(_MIN_SHRINKAGE, self._width / (self._width + self._count))
        covariance = (1 - shrinkage) * (self._products / self._count - np.outer(mean, mean))
        np.fill_diagonal(covariance, variance)
        return Moments(mean, variance, covariance.astype(np.float32))


def make_unit_moments(width: int) -> Moments:
    """Return the moments that stand in for unmeasured ones. Only the weights then rank channels."""
    return Moments(np.zeros(width), np.ones(width))


def measure_input_moments(
    graph: Graph,
    shapes: Mapping[int, Shape],
    groups: ChannelGroups,
    executable: Executable,
    sampler: Sampler,
) -> dict[int, Moments]:
    """Return the moments of each prunable layer's input, by tensor index."""
    pending = list(dict.fromkeys(map(get_layer_input, groups.readers)))
    moments = {}
    while pending:  # A pass observes each tensor once, so a second view of one waits for the next.
        by_source = {_skip_views(graph, index): index for index in pending}
        accumulators = {source: _Accumulator(shapes[index]) for source, index in by_source.items()}
        observers = {source: accumulator.observer for source, accumulator in accumulators.items()}
        for source, observed in iterate_statistics(executable, sampler, observers):
            accumulators[source].add(observed)
        for source, index in by_source.items():
            moments[index] = accumulators[source].compute_moments()
            pending.remove(index)
    return moments


def _skip_views(graph: Graph, index: int) -> int:
    """Return the tensor that holds the values of `index`, since a view is never computed."""
    while (producer := graph.producers.get(index)) and get_op_def(producer).effect in _VIEWS:
        index = producer.inputs[0]
    return index
