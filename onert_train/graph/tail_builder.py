"""Replaces the operators that select a model's answers from its heads.

Such operators hold the number of classes or keypoints in many constants, and each exporter in
other ones. So they are built anew, in float32, in place of being edited.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..kernels.arrays import Shape
from .ir import Graph, Operation, Tensor
from .traversal import operations_for


class TailBuilder:
    """Adds operators after some tensors of a graph, and drops all that those do not need."""

    def __init__(self, graph: Graph, kept: Sequence[int]) -> None:
        self._graph = graph
        self._tensors = list(graph.tensors)
        self._operations = operations_for(graph, kept)

    def add(
        self, kind: str, *inputs: int, shape: Shape, dtype: DTypeLike = np.float32, **options: Any
    ) -> int:
        """Add an operator with one output, and return that."""
        output = self.add_tensor(shape, dtype)
        self.add_operation(kind, inputs, (output,), **options)
        return output

    def add_operation(
        self, kind: str, inputs: Sequence[int], outputs: Sequence[int], **options: Any
    ) -> None:
        # An index past the file's own operators marks the operator as new.
        index = len(self._graph.operations) + len(self._operations)
        self._operations.append(Operation(index, kind, tuple(inputs), tuple(outputs), options))

    def add_tensor(self, shape: Shape, dtype: DTypeLike, data: Any = None) -> int:
        name = f"decoding/{len(self._tensors)}"
        self._tensors.append(Tensor(name, tuple(shape), np.dtype(dtype), data))
        return len(self._tensors) - 1

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> int:
        data = np.array(values, dtype)
        return self.add_tensor(data.shape, dtype, data)

    def dequantize(self, tensor: int) -> int:
        """Add a Dequantize if the tensor is quantized, and return the real values."""
        if not self._tensors[tensor].quantization:
            return tensor
        return self.add("DEQUANTIZE", tensor, shape=self._tensors[tensor].shape)

    def reshape(self, tensor: int, *shape: int) -> int:
        """Add a Reshape, after a Dequantize if the tensor is quantized."""
        tensor = self.dequantize(tensor)
        sizes = self.add_constant(shape, np.int32)
        return self.add("RESHAPE", tensor, sizes, shape=shape, dtype=self._tensors[tensor].dtype)

    def gather(self, table: int, indices: int) -> int:
        """Add a Gather of a table's rows."""
        rows = self._tensors[table]
        shape = (*self._tensors[indices].shape, *rows.shape[1:])
        return self.add("GATHER", table, indices, shape=shape, dtype=rows.dtype)

    def get_tensor(self, index: int) -> Tensor:
        return self._tensors[index]

    def finish_as(self, result: int, tensor: Tensor) -> Graph:
        """Return a graph to write to a file, whose output is `result` reshaped to `tensor`."""
        (output,) = self._graph.outputs
        self._tensors[output] = tensor
        sizes = self.add_constant(tensor.signature or tensor.shape, np.int32)
        self.add_operation("RESHAPE", [result, sizes], [output])
        return self._build()

    def finish(self, result: int, shape: Shape) -> Graph:
        """Return a graph to write to a file, whose output is `result` in this shape."""
        # The output tensor keeps its index and name, since signatures and metadata refer to it.
        (output,) = self._graph.outputs
        self._tensors[output] = replace(self._tensors[output], shape=shape, signature=None)
        if self._tensors[output].quantization:
            self.add_operation("QUANTIZE", [self.reshape(result, *shape)], [output])
        else:
            self.add_operation("RESHAPE", [result, self.add_constant(shape, np.int32)], [output])
        return self._build()

    def _build(self) -> Graph:
        graph = self._graph
        return Graph(tuple(self._tensors), tuple(self._operations), graph.inputs, graph.outputs)
