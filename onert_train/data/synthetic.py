"""Seeded random samples for a smoke run."""

import math
from collections.abc import Callable

import numpy as np

from ..graph.ranges import quantized_bounds
from ..kernels.arrays import Array, Shape
from .columns import Column, Demand
from .ports import Port
from .targets import Classes, Form

Draw = Callable[[np.random.Generator, Shape], Array]


class RandomColumn(Column):
    """Each row has a generator of its own, so nothing is stored.

    Its values are known without drawing one: a single row may be too large for the memory, and
    only the plan refuses that.
    """

    origin = "synthetic data"

    def __init__(self, count: int, shape: Shape, seed: tuple[int, ...], draw: Draw) -> None:
        self.shape, self.seed, self.draw = (count, *shape), seed, draw
        self.dtype = draw(np.random.default_rng(0), (1,)).dtype

    def read(self, rows: Array) -> Array:
        generators = (np.random.default_rng([*self.seed, row]) for row in rows.tolist())
        return np.stack([self.draw(generator, self.shape[1:]) for generator in generators])

    def checked(self, demand: Demand) -> Column:
        return self

    @property
    def form(self) -> Form:
        """As dense targets."""
        return Form(is_unit=True, is_binary=self.dtype.kind == "i", sums_to_one=False)

    def digest(self) -> str:
        return f"{self.origin} {self.shape} {self.seed}"


def _uniform(low: float, high: float) -> Draw:
    return lambda rng, shape: np.asarray(
        low + (high - low) * rng.random(shape, np.float32), np.float32
    )


def _integers(count: int) -> Draw:
    return lambda rng, shape: rng.integers(count, size=shape)


def random_input(port: Port, count: int, seed: int, limit: int | None) -> Column:
    """Floats from 0 to 1 are valid under a logarithm or root too."""
    draw = (
        _uniform(0, 1)
        if port.tensor.is_real
        else _integers(limit or (256 if port.tensor.dtype == np.uint8 else 2))
    )
    if port.tensor.quantization:
        draw = _uniform(*quantized_bounds(port.tensor)[:2])
    return RandomColumn(count, port.sample_shape, (seed, 3, port.index), draw)


def random_labels(port: Port, count: int, seed: int, classes: Classes) -> Column:
    positions = math.prod(port.sample_shape) // classes.size
    return RandomColumn(count, (positions,), (seed, 4, port.index), _integers(classes.size))


def random_values(port: Port, count: int, seed: int, is_binary: bool) -> Column:
    draw = _integers(2) if is_binary else _uniform(0, 1)
    return RandomColumn(count, port.sample_shape, (seed, 4, port.index), draw)
