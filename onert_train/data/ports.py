"""A model's inputs and outputs, as the data sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.bindings import Bindings, Timing
from ..errors import DataError
from ..graph.decoder import Decoder
from ..graph.ir import Graph, Tensor, bearers
from ..kernels.arrays import Array, Shape


@dataclass(frozen=True)
class Port:
    index: int
    tensor: Tensor
    names: tuple[str, ...]  # The first is for messages.
    shape: Shape  # For one run of the file.
    is_batched: bool  # Whether axis 0 counts samples. If not, a sample is the whole tensor.
    is_stacked: bool = False  # An output whose samples begin with the time axis.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """What the engine computes with."""
        return np.dtype(np.float32) if self.tensor.is_real else self.tensor.dtype

    @property
    def sample_shape(self) -> Shape:
        return self.shape[1:] if self.is_batched else self.shape

    @property
    def step_shape(self) -> Shape:
        return self.sample_shape[self.is_stacked :]


@dataclass(frozen=True)
class Ports:
    """Where the samples of one job enter and leave a model."""

    model: str  # Its name, for messages.
    batch: int  # The samples in one run of the file.
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    timing: Timing | None = None
    decoder: Decoder | None = None

    def bindings(self, fixed_inputs: Mapping[int, Array]) -> Bindings:
        shapes = {port.index: port.shape for port in self.inputs}
        return Bindings({}, fixed_inputs, shapes, timing=self.timing, decoder=self.decoder)


def make_port(graph: Graph, index: int, shape: Shape, batch: int) -> Port:
    return Port(index, graph.tensors[index], graph.names(index), shape, shape[:1] == (batch,))


def file_batch(input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> int:
    """The samples in one run of the file: the first axis, if the inputs and outputs agree on it."""
    first = next((shape[0] for shape in input_shapes if shape), 1)
    return first if all(shape[:1] == (first,) for shape in output_shapes) else 1


def names_of(graph: Graph, indices: Sequence[int]) -> dict[int, Sequence[str]]:
    return {index: graph.names(index) for index in indices}


def assign(known: Mapping[int, Sequence[str]], names: Sequence[str | None], side: str) -> list[int]:
    """The tensor for each name. Entries without one take the tensors that are left, in order."""
    listing = ", ".join(f"'{own[0]}'" for own in known.values())
    taken: dict[int, int] = {}
    for position, name in enumerate(names):
        if name is None:
            continue
        if len(found := bearers(name, known)) != 1:
            raise DataError(f"the model has no single {side} '{name}'; its {side}s are {listing}")
        if found[0] in taken.values():
            raise DataError(f"the {side} '{name}' is given twice")
        taken[position] = found[0]
    if len(names) > len(known):
        raise DataError(
            f"there is data for {len(names)} {side}s, but the model's {side}s are {listing}. "
            f"A list has one entry for each {side}; its samples go into one array"
        )
    left = (index for index in known if index not in taken.values())
    return [taken[position] if position in taken else next(left) for position in range(len(names))]


def squeezed(shape: Shape) -> Shape:
    """Axes of length 1 move no number, so shapes that differ only in them fit each other."""
    return tuple(size for size in shape if size != 1)
