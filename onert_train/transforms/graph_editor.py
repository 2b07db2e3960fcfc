"""A mutable editor for the immutable `Graph`, for transforms that make many small changes."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..graph.ir import OMITTED, Graph, Operation, Tensor
from ..graph.ops.base import find_stored_tensor


class GraphEditor:
    """Collects new and replaced tensors and operators. `build` returns the edited graph.

    `graph` stays the original. `tensors` and `operations` hold the replacements, by index.
    `edited_together` lists operators that all receive the same edit: a constant that only they
    share is replaced in place, so it stays shared.
    """

    def __init__(self, graph: Graph, edited_together: Collection[Operation] = ()) -> None:
        self.graph = graph
        self.tensors: dict[int, Tensor] = {}
        self.operations: dict[int, Operation] = {}
        self._edited_together = edited_together
        self._num_tensors = len(graph.tensors)

    def add_tensor(self, tensor: Tensor) -> int:
        """Append a tensor to the graph and return its index."""
        index = self._num_tensors
        self.tensors[index] = tensor
        self._num_tensors += 1
        return index

    def latest_version(self, operation: Operation) -> Operation:
        """Return the operator with the edits that were made to it so far."""
        return self.operations.get(operation.index, operation)

    def set_input(self, operation: Operation, slot: int, index: int) -> None:
        """Make the operator read tensor `index` at this input slot."""
        self.operations[operation.index] = self.latest_version(operation).with_input(slot, index)

    def can_overwrite(self, index: int) -> bool:
        """Return whether an input tensor can be replaced without affecting unrelated operators."""
        if index == OMITTED:
            return False
        if has_single_consumer(self.graph, index):
            return True
        chain = decoding_chain(self.graph, index)
        readers = (op for link in chain for op, _ in self.graph.consumers[link])
        return all(op in self._edited_together or op.outputs[0] in chain for op in readers)

    def set_constant_input(self, operation: Operation, slot: int, tensor: Tensor) -> None:
        """Put a constant at an input: in place of the old one if possible, else as a new tensor."""
        index = operation.input(slot)
        if self.can_overwrite(index) and self.graph.tensors[index].data is not None:
            self.tensors[index] = tensor
        else:
            renamed = replace(tensor, name=f"{tensor.name}/head_{operation.index}")
            self.set_input(operation, slot, self.add_tensor(renamed))

    def build(self) -> Graph:
        """Return the edited graph, or the original graph if nothing was edited."""
        if not self.tensors and not self.operations:
            return self.graph
        return self.graph.with_edits(self.tensors, list(self.operations.values()))


def float_constant(name: str, values: np.typing.ArrayLike) -> Tensor:
    """Return a float32 constant with a copy of `values`."""
    data = np.array(values, np.float32)
    return Tensor(name, data.shape, data.dtype, data)


def decoding_chain(graph: Graph, index: int) -> list[int]:
    """Return the tensors from `index` back through any Dequantize or Densify to the stored one."""
    stored = find_stored_tensor(graph, index)
    chain = [index]
    while chain[-1] != stored:
        chain.append(graph.producers[chain[-1]].inputs[0])
    return chain


def has_single_consumer(graph: Graph, index: int) -> bool:
    """Return whether the tensor, and each tensor that it is decoded from, is read exactly once."""
    if index == OMITTED:
        return False
    return all(len(graph.consumers[link]) == 1 for link in decoding_chain(graph, index))
