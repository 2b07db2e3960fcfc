"""The graph as the file states it: its own indices, types and batch size. Immutable."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ..kernels.arrays import Array, Shape

OMITTED = -1
"""Stands for an optional input that an operation does not have."""


def bearers(name: str, known: Mapping[int, Sequence[str]]) -> list[int]:
    """Those that have this name or else, as users type it, have it in another letter case."""
    exact = [key for key, names in known.items() if name in names]
    return exact or [k for k, names in known.items() if name.casefold() in map(str.casefold, names)]


def show(shape: Iterable[object]) -> str:
    return f"[{','.join(map(str, shape))}]"


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = scale * (stored - zero_point)`, with one pair in all or per index of `axis`.

    With a `block`, there is a pair for each run of that many values instead.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block: int = 0

    def layout(self, shape: Shape) -> Shape:
        """The shape that `axis` speaks of, for a tensor of this one."""
        return (math.prod(shape) // self.block, self.block) if self.block else shape

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        shape = [1] * rank
        if self.scale.size > 1:
            shape[self.axis] = -1
        return self.scale.reshape(shape), self.zero_point.reshape(shape)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    data: Array | None = None  # A constant's stored values; flat if it is sparse or packed.
    quantization: Quantization | None = None
    signature: Shape | None = None  # The shape with -1 where the converter left a size open.
    positions: Array | None = None  # Sparse only: where each stored value lies in the flat tensor.
    variable: bool = False
    unreadable: str | None = None  # Why it cannot be computed with, such as its type.
    stored_as: str | None = None  # The file's type, if NumPy lacks it and `dtype` only stands in.

    @property
    def type_name(self) -> str:
        return self.stored_as or str(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def open_axes(self) -> list[int]:
        """The axes behind the batch whose size the data decides."""
        signature = self.signature if len(self.signature or ()) == len(self.shape) else None
        return [axis for axis, size in enumerate(signature or ()) if axis and size == -1]

    @property
    def is_real(self) -> bool:
        """Whether it stands for real numbers, in a float type or quantized."""
        return self.dtype.kind == "f" or self.quantization is not None

    @property
    def is_differentiable(self) -> bool:
        return self.is_real or self.dtype.kind == "c"


@dataclass(frozen=True, eq=False)
class Operation:
    index: int
    kind: str  # The schema's name, such as CONV_2D.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    within: int | None = None  # The index of the loop or branch that runs it.
    keeps_state: bool = True  # Whether its next run sees what it leaves in variable tensors.

    def input(self, slot: int) -> int:
        return self.inputs[slot] if slot < len(self.inputs) else OMITTED

    def with_input(self, slot: int, tensor: int) -> Self:
        inputs = [self.input(i) for i in range(max(slot + 1, len(self.inputs)))]
        inputs[slot] = tensor
        return replace(self, inputs=tuple(inputs))


class State(NamedTuple):
    """In each time step but the first, `before` has what `after` had in the one ahead."""

    before: int
    after: int


@dataclass(frozen=True, eq=False)
class Entry:
    """A subgraph that apps call, with all that it calls."""

    names: tuple[str, ...]  # Of its signatures.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[State, ...]
    operations: frozenset[int]


@dataclass(frozen=True, eq=False)
class Graph:
    """One subgraph of a file or, from `linking`, all of them as seen from one entry."""

    tensors: tuple[Tensor, ...]
    operations: tuple[Operation, ...]  # In file order.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    aliases: Mapping[int, str] = field(default_factory=dict)  # Names in the file's signature.
    states: tuple[State, ...] = ()
    entry: Entry | None = None
    entries: tuple[Entry, ...] = ()
    # What the values in and out of loops and branches follow from, in place of a producer's inputs.
    links: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    pinned: frozenset[int] = frozenset()  # Other subgraphs rely on their shapes and scales.

    def entered(self, entry: Entry) -> "Graph":
        return replace(
            self, inputs=entry.inputs, outputs=entry.outputs, states=entry.states, entry=entry
        )

    def runs(self, operation: Operation) -> bool:
        """Whether it belongs to this entry."""
        return self.entry is None or operation.index in self.entry.operations

    @cached_property
    def producers(self) -> dict[int, Operation]:
        return {tensor: operation for operation in self.operations for tensor in operation.outputs}

    @cached_property
    def consumers(self) -> list[list[tuple[Operation, int]]]:
        """For each tensor, the operations that read it and at which slot."""
        uses: list[list[tuple[Operation, int]]] = [[] for _ in self.tensors]
        for operation in self.operations:
            for slot, tensor in enumerate(operation.inputs):
                if tensor != OMITTED:
                    uses[tensor].append((operation, slot))
        return uses

    def names(self, index: int) -> tuple[str, ...]:
        """All that a user may call the tensor. The first is for messages."""
        name = self.tensors[index].name
        short = name.removeprefix("serving_default_").removesuffix(":0")
        return tuple(filter(None, (self.aliases.get(index), name, short, f"%{index}")))

    def describe(self, index: int) -> str:
        name = self.tensors[index].name
        return f"%{index} '{name}'" if name else f"%{index}"

    def edited(
        self, tensors: Mapping[int, Tensor], operations: Sequence[Operation] = ()
    ) -> "Graph":
        """A copy with these tensors and operations replaced. New tensors take the next indices."""
        merged = dict(enumerate(self.tensors)) | dict(tensors)
        changed = {operation.index: operation for operation in operations}
        return replace(
            self,
            tensors=tuple(merged[index] for index in range(len(merged))),
            operations=tuple(changed.get(old.index, old) for old in self.operations),
        )
