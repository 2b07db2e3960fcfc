"""The immutable graph of a model, with the file's own indices, types and batch size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ..kernels.arrays import Array, Shape

OMITTED = -1
"""The tensor index of an optional input that is left out, as in the file format."""


def match_name(name: str, names_by_key: Mapping[int, Sequence[str]]) -> list[int]:
    """Return the keys that have this name. If none matches exactly, ignore letter case."""
    if exact := [key for key, names in names_by_key.items() if name in names]:
        return exact
    folded = name.casefold()
    return [key for key, names in names_by_key.items() if folded in map(str.casefold, names)]


def format_shape(shape: Iterable[object]) -> str:
    """Format a shape for a message, as in `[1,224,224,3]`."""
    return f"[{','.join(map(str, shape))}]"


@dataclass(frozen=True, eq=False)
class Quantization:
    """Affine quantization: `real = scale * (stored - zero_point)`.

    There is one scale and zero point per tensor, or one per index of `axis`. If `block` is not 0,
    there is instead one for each `block` consecutive values (blockwise quantization).
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block: int = 0

    def layout(self, shape: Shape) -> Shape:
        """Return the shape that `axis` refers to: (blocks, block) if blockwise, else `shape`."""
        return (math.prod(shape) // self.block, self.block) if self.block else shape

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Return the scale and zero point, reshaped to broadcast over an array of this rank."""
        shape = [1] * rank
        if self.scale.size > 1:
            shape[self.axis] = -1
        return self.scale.reshape(shape), self.zero_point.reshape(shape)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor as the file declares it: a constant, a variable or an activation."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    data: Array | None = None  # A constant's stored values; flat if it is sparse or packed.
    quantization: Quantization | None = None
    signature: Shape | None = None  # The shape with -1 on dynamic axes.
    positions: Array | None = None  # If sparse: the flat index of each stored value.
    variable: bool = False  # Whether it holds state between runs, as in a fused LSTM.
    unreadable: str | None = None  # Why it cannot be used, such as an unsupported type.
    stored_as: str | None = None  # The file's type if NumPy lacks it; `dtype` is then wider.

    @property
    def type_name(self) -> str:
        return self.stored_as or str(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dynamic_axes(self) -> list[int]:
        """The dynamic axes other than the batch axis. The data decides their sizes."""
        if self.signature is None or len(self.signature) != len(self.shape):
            return []
        return [axis for axis, size in enumerate(self.signature) if axis > 0 and size == -1]

    @property
    def is_real(self) -> bool:
        """Whether the tensor represents real numbers, in a float type or quantized."""
        return self.dtype.kind == "f" or self.quantization is not None

    @property
    def is_differentiable(self) -> bool:
        return self.is_real or self.dtype.kind == "c"


@dataclass(frozen=True, eq=False)
class Operation:
    """A node of the graph. `inputs` and `outputs` are tensor indices.

    A position in `inputs` is called a *slot*.
    """

    index: int
    kind: str  # The schema's name, such as CONV_2D.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    within: int | None = None  # The index of the enclosing loop or branch operation.
    keeps_state: bool = True  # Whether its variable tensors persist until its next run.

    def input(self, slot: int) -> int:
        """Return the tensor index at `slot`, or OMITTED."""
        return self.inputs[slot] if slot < len(self.inputs) else OMITTED

    def with_input(self, slot: int, tensor: int) -> Self:
        """Return a copy that reads `tensor` at `slot`."""
        inputs = [self.input(i) for i in range(max(slot + 1, len(self.inputs)))]
        inputs[slot] = tensor
        return replace(self, inputs=tuple(inputs))


class RecurrentState(NamedTuple):
    """A recurrent state: in each time step, tensor `before` is the previous step's `after`."""

    before: int
    after: int


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """An entry point: a subgraph that applications run, with all the subgraphs that it calls."""

    names: tuple[str, ...]  # The names of its signatures.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[RecurrentState, ...]
    operations: frozenset[int]


@dataclass(frozen=True, eq=False)
class Graph:
    """One subgraph of a file, or all of them inlined into one graph (see `inlining`).

    In an inlined graph, `inputs`, `outputs` and `states` are those of the selected `entry`.
    """

    tensors: tuple[Tensor, ...]
    operations: tuple[Operation, ...]  # In file order.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    aliases: Mapping[int, str] = field(default_factory=dict)  # The signature's tensor names.
    states: tuple[RecurrentState, ...] = ()
    entry: EntryPoint | None = None
    entries: tuple[EntryPoint, ...] = ()
    # The tensors that each value entering or leaving a loop or branch depends on. Traversals follow
    # these instead of the producer's inputs.
    links: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    # Tensors whose shape and quantization must not change, because other subgraphs rely on them.
    pinned: frozenset[int] = frozenset()

    def with_entry(self, entry: EntryPoint) -> "Graph":
        """Return the same graph with this entry point selected."""
        return replace(
            self, inputs=entry.inputs, outputs=entry.outputs, states=entry.states, entry=entry
        )

    def entry_contains(self, operation: Operation) -> bool:
        """Return whether the operation belongs to the selected entry point."""
        return self.entry is None or operation.index in self.entry.operations

    @cached_property
    def producers(self) -> dict[int, Operation]:
        """The operation that writes each tensor, by tensor index."""
        return {tensor: operation for operation in self.operations for tensor in operation.outputs}

    @cached_property
    def consumers(self) -> list[list[tuple[Operation, int]]]:
        """The (operation, slot) pairs that read each tensor, by tensor index."""
        uses: list[list[tuple[Operation, int]]] = [[] for _ in self.tensors]
        for operation in self.operations:
            for slot, tensor in enumerate(operation.inputs):
                if tensor != OMITTED:
                    uses[tensor].append((operation, slot))
        return uses

    def names(self, index: int) -> tuple[str, ...]:
        """Return every name by which a user may refer to the tensor. Messages use the first."""
        name = self.tensors[index].name
        short = name.removeprefix("serving_default_").removesuffix(":0")
        return tuple(filter(None, (self.aliases.get(index), name, short, f"%{index}")))

    def describe(self, index: int) -> str:
        """Return the tensor's index and name for a message, as in `%3 'conv/bias'`."""
        name = self.tensors[index].name
        return f"%{index} '{name}'" if name else f"%{index}"

    def with_edits(
        self, tensors: Mapping[int, Tensor], operations: Sequence[Operation] = ()
    ) -> "Graph":
        """Return a copy with these tensors and operations replaced.

        New tensors must take the next free indices.
        """
        merged = dict(enumerate(self.tensors)) | dict(tensors)
        changed = {operation.index: operation for operation in operations}
        return replace(
            self,
            tensors=tuple(merged[index] for index in range(len(merged))),
            operations=tuple(changed.get(old.index, old) for old in self.operations),
        )
