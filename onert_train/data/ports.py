"""Ports: a model's inputs and outputs, described in terms of samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.bindings import Bindings, TimeUnrolling
from ..errors import DataError
from ..graph.decoder import DecodeSignature
from ..graph.ir import Graph, Tensor, match_name
from ..kernels.arrays import Array, Shape


@dataclass(frozen=True)
class Port:
    """A tensor at which samples enter or leave a model."""

    index: int  # The tensor's index in the graph.
    tensor: Tensor
    names: tuple[str, ...]  # All that the user may call it. The first is used in messages.
    shape: Shape  # At the model file's own batch size.
    is_batched: bool  # Whether axis 0 counts samples. If not, a sample is the whole tensor.
    has_time_axis: bool = False  # Whether it is an output whose samples begin with a time axis.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the engine computes with: float32 for float and quantized tensors."""
        return np.dtype(np.float32) if self.tensor.is_real else self.tensor.dtype

    @property
    def sample_shape(self) -> Shape:
        return self.shape[1:] if self.is_batched else self.shape

    @property
    def step_shape(self) -> Shape:
        """The shape of one time step of a sample."""
        return self.sample_shape[1:] if self.has_time_axis else self.sample_shape


@dataclass(frozen=True)
class Ports:
    """All the inputs and outputs of a model that one task uses."""

    model_name: str  # The model's name, for messages.
    batch_size: int  # The model file's own batch size.
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    timing: TimeUnrolling | None = None  # For a stateful model that is run once per time step.
    decoder: DecodeSignature | None = None  # For a language model with a KV cache.

    def make_bindings(self, fixed_inputs: Mapping[int, Array]) -> Bindings:
        """Return the input shapes to compile the model for, with no trainable weights.

        `fixed_inputs` has the values of inputs that decide shapes. They become constants.
        """
        shapes = {port.index: port.shape for port in self.inputs}
        return Bindings({}, fixed_inputs, shapes, timing=self.timing, decoder=self.decoder)


def make_port(graph: Graph, index: int, shape: Shape, batch_size: int) -> Port:
    """Return the port of a tensor. It is batched if its first axis has the size `batch_size`."""
    is_batched = shape[:1] == (batch_size,)
    return Port(index, graph.tensors[index], graph.names(index), shape, is_batched)


def infer_file_batch_size(input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> int:
    """Return a model's batch size: the first input's first axis if all outputs share it, or 1."""
    size = next((shape[0] for shape in input_shapes if shape), 1)
    return size if all(shape[:1] == (size,) for shape in output_shapes) else 1


def get_tensor_names(graph: Graph, indices: Sequence[int]) -> dict[int, Sequence[str]]:
    """Return the names of each of these tensors, by tensor index."""
    return {index: graph.names(index) for index in indices}


def match_columns_to_tensors(
    tensor_names: Mapping[int, Sequence[str]], column_names: Sequence[str | None], side: str
) -> list[int]:
    """Return the index of the tensor that each of the user's columns is for.

    Columns without a name take the remaining tensors in order. `side` names the tensors in
    messages, such as "input".
    """
    listing = ", ".join(f"'{names[0]}'" for names in tensor_names.values())
    assigned: dict[int, int] = {}
    for position, name in enumerate(column_names):
        if name is None:
            continue
        matches = match_name(name, tensor_names)
        if len(matches) != 1:
            raise DataError(f"the model has no single {side} '{name}'; its {side}s are {listing}")
        if matches[0] in assigned.values():
            raise DataError(f"the {side} '{name}' is given twice")
        assigned[position] = matches[0]
    if len(column_names) > len(tensor_names):
        raise DataError(
            f"there is data for {len(column_names)} {side}s, but the model's {side}s are "
            f"{listing}. A list has one entry for each {side}; its samples go into one array"
        )
    remaining = (index for index in tensor_names if index not in assigned.values())
    return [
        assigned[position] if position in assigned else next(remaining)
        for position in range(len(column_names))
    ]


def squeeze_shape(shape: Shape) -> Shape:
    """Return a shape without its axes of length 1, which do not affect the order of the values."""
    return tuple(size for size in shape if size != 1)
