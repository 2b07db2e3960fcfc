"""`GraphBuilder`, which builds small models from scratch for examples and tests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .circle import schema
from .circle.options import add_default_options, check_option_names
from .circle.writer import write_new_model
from .errors import ModelError
from .graph.ir import OMITTED, Graph, Operation, Tensor
from .graph.ops import OP_DEFS, find_op_def, op_label
from .graph.ops.base import TensorSpec
from .graph.ops.site import Site
from .graph.storage import real_values
from .graph.value import Value, constant
from .kernels.arrays import Array, Shape
from .model import Model
from .state import ModelState

# A tensor's index, the values of a new constant, or None for an omitted optional input.
OperatorInput = int | Array | list[Any] | None


class GraphBuilder:
    """Builds a model one operator at a time. A tensor is its index, in the order of creation.

    For example, a linear classifier:

        builder = GraphBuilder()
        x = builder.input((1, 4))
        logits = builder.op("FULLY_CONNECTED", x, np.zeros((3, 4)), np.zeros(3))
        model = builder.build(builder.op("SOFTMAX", logits))
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._operations: list[Operation] = []
        self._inputs: list[int] = []

    def _add(self, tensor: Tensor) -> int:
        """Add a tensor, with a default name if it has none, and return its index."""
        index = len(self._tensors)
        self._tensors.append(replace(tensor, name=tensor.name or f"t{index}"))
        return index

    def input(self, shape: Sequence[int], dtype: DTypeLike = np.float32, name: str = "") -> int:
        """Add a model input and return it. `shape` includes the batch dimension."""
        index = self._add(Tensor(name, tuple(shape), np.dtype(dtype)))
        self._inputs.append(index)
        return index

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> int:
        """Add a constant and return it. By default float64 becomes float32, Python ints int32."""
        data = np.array(values, dtype)
        if dtype is None and data.dtype == np.float64:
            data = data.astype(np.float32)
        elif dtype is None and data.dtype == np.int64 and not isinstance(values, np.ndarray):
            data = data.astype(np.int32)
        return self._add(Tensor(name, data.shape, data.dtype, data))

    def shape(self, tensor: int) -> Shape:
        """Return the shape of a tensor."""
        return self._tensors[tensor].shape

    def op(
        self,
        kind: str,
        *inputs: OperatorInput,
        name: str = "",
        dtype: DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        **options: Any,
    ) -> int:
        """Add an operator, such as "CONV_2D", and return its output.

        An input is a tensor, an array or list for a new constant, or None to omit it. `name`,
        `dtype` and `shape` describe the output: give `dtype` for an operator that changes the type,
        and `shape` where it cannot be inferred. Other keywords are the operator's options.
        """
        return self.multi_op(kind, 1, *inputs, name=name, dtype=dtype, shape=shape, **options)[0]

    def multi_op(
        self,
        kind: str,
        outputs: int,
        *inputs: OperatorInput,
        name: str = "",
        dtype: DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        **options: Any,
    ) -> list[int]:
        """Add an operator with `outputs` outputs and return them. The rest is as in `op`."""
        if kind in OP_DEFS and OP_DEFS[kind].is_custom:
            options = {**options, "code": kind}
            kind = "CUSTOM"
        elif kind != "CUSTOM":
            check_option_names(kind, options)
        input_indices = tuple(self._resolve_input(value) for value in inputs)
        options = add_default_options(kind, options)
        operation = Operation(len(self._operations), kind, input_indices, (), options)
        if shape is None:
            # int32 is for operators whose output type does not follow from their inputs.
            specs = self._infer_outputs(operation, [np.dtype(dtype or np.int32)] * outputs)
        else:
            specs = [TensorSpec(tuple(shape), np.dtype(np.float32))] * outputs
        output_indices = [
            self._add(Tensor(name, spec.shape, np.dtype(dtype or spec.dtype)))
            for spec in specs[:outputs]
        ]
        self._operations.append(replace(operation, outputs=tuple(output_indices)))
        return output_indices

    def _resolve_input(self, value: OperatorInput) -> int:
        """Return the tensor index for an operator's input, adding a constant if it is an array."""
        if value is None:
            return OMITTED
        return value if isinstance(value, int) else self.constant(value)

    def _infer_outputs(
        self, operation: Operation, declared_dtypes: Sequence[np.dtype[Any]]
    ) -> Sequence[TensorSpec]:
        """Return each output's shape and dtype. Operators such as CAST use `declared_dtypes`."""
        op_def = find_op_def(operation)
        if not op_def:
            raise ModelError(f"the output shape of {operation.kind} is not known; give `shape`")
        inputs = [
            None if index == OMITTED else _to_value(self._tensors[index])
            for index in operation.inputs
        ]
        return op_def.build(
            Site(op_label(operation), inputs, operation.options, declared_dtypes)
        ).outputs

    def build(self, *outputs: int, format: Literal["circle", "tflite"] = "circle") -> Model:
        """Return the model that has the given tensors as its outputs."""
        return Model(build_state(self.make_graph(*outputs), format, "the built model"))

    def make_graph(self, *outputs: int) -> Graph:
        """Return the graph so far. This is for the package itself; `build` gives a model."""
        return Graph(tuple(self._tensors), tuple(self._operations), tuple(self._inputs), outputs)


def build_state(graph: Graph, format: Literal["circle", "tflite"], name: str) -> ModelState:
    """Write a graph as a new file, and read that back as a model with this name."""
    identifier = schema.TFLITE if format == "tflite" else schema.CIRCLE
    return ModelState.read(name, memoryview(b"".join(write_new_model(graph, identifier))))


def _to_value(tensor: Tensor) -> Value:
    """Return a tensor in the form that shape inference takes, with quantized types as float32."""
    if tensor.data is not None or tensor.variable:
        return constant(real_values(tensor))
    return Value(tensor.shape, np.dtype(np.float32) if tensor.is_real else tensor.dtype)
