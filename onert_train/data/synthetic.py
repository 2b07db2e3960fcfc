"""Seeded random inputs and targets, for a smoke test of a model without real data.

A `Port` describes one of the model's inputs or outputs, and a `Column` has its value for every
sample. *Dense* targets have the output's own shape, unlike class indices.
"""

import math
from collections.abc import Callable

import numpy as np

from ..graph.activation_ranges import quantized_bounds
from ..kernels.arrays import Array, Shape
from ..random_streams import Stream
from .columns import Column, Constraint
from .ports import Port
from .targets import ClassAxis, TargetStatistics

Distribution = Callable[[np.random.Generator, Shape], Array]


class RandomColumn(Column):
    """A column of random samples. Each row has a generator of its own, so nothing is stored.

    `validate` and `statistics` generate no rows, because they run before the check that even one
    row fits in memory.
    """

    origin = "synthetic data"

    def __init__(
        self, count: int, shape: Shape, seed: tuple[int, ...], distribution: Distribution
    ) -> None:
        self.shape = (count, *shape)
        self.dtype = distribution(np.random.default_rng(0), (1,)).dtype
        self._seed = seed
        self._distribution = distribution

    def read(self, rows: Array) -> Array:
        generators = (np.random.default_rng([*self._seed, row]) for row in rows.tolist())
        return np.stack([self._distribution(rng, self.shape[1:]) for rng in generators])

    def validate(self, constraint: Constraint) -> Column:
        return self

    @property
    def statistics(self) -> TargetStatistics:
        """The result that `compute_target_statistics` would have, if these are dense targets."""
        return TargetStatistics(True, is_binary=self.dtype.kind == "i", sums_to_one=False)

    def digest(self) -> str:
        return f"{self.origin} {self.shape} {self._seed}"


def make_random_input(port: Port, count: int, seed: int, table_size: int | None) -> Column:
    """Return random values for an input. `table_size` limits indices into a lookup table."""
    if port.tensor.quantization:
        low, high = quantized_bounds(port.tensor)[:2]
        distribution = _make_uniform(low, high)
    elif port.tensor.is_real:
        distribution = _make_uniform(0, 1)  # These are valid under a logarithm or a root too.
    else:
        distribution = _make_integers(table_size or (256 if port.tensor.dtype == np.uint8 else 2))
    full_seed = _derive_seed(seed, Stream.SYNTHETIC_INPUTS, port)
    return RandomColumn(count, port.sample_shape, full_seed, distribution)


def make_random_labels(port: Port, count: int, seed: int, classes: ClassAxis) -> Column:
    """Return random class indices, one for each position of an output."""
    positions = math.prod(port.sample_shape) // classes.size
    full_seed = _derive_seed(seed, Stream.SYNTHETIC_TARGETS, port)
    return RandomColumn(count, (positions,), full_seed, _make_integers(classes.size))


def make_random_targets(port: Port, count: int, seed: int, is_binary: bool) -> Column:
    """Return random dense targets: zeros and ones, or floats from 0 to 1."""
    distribution = _make_integers(2) if is_binary else _make_uniform(0, 1)
    full_seed = _derive_seed(seed, Stream.SYNTHETIC_TARGETS, port)
    return RandomColumn(count, port.sample_shape, full_seed, distribution)


def _derive_seed(seed: int, stream: Stream, port: Port) -> tuple[int, ...]:
    # The stream is a plain number, since checkpoints store this tuple's text in the digest.
    return seed, stream.value, port.index


def _make_uniform(low: float, high: float) -> Distribution:
    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        return np.asarray(low + (high - low) * rng.random(shape, np.float32), np.float32)

    return draw


def _make_integers(count: int) -> Distribution:
    return lambda rng, shape: rng.integers(count, size=shape)
