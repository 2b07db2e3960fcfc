"""Full-integer models: quantizes the operators that are left in float, and sets the I/O types."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ...graph.activation_ranges import quantized_bounds, same_quantization
from ...graph.intervals import UNBOUNDED
from ...graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.base import Decision, ScaleConstraint, ValueEffect, find_stored_tensor
from ...graph.ops.integer_kernels import lacks_integer_kernel
from ...graph.ops.views import make_dequantize_operation, make_quantize_operation
from ...graph.storage import real_values, scale_and_zero_point, with_values
from ...graph.traversal import execution_order
from ...settings import IOType
from ..structure.editing import remove_dead_operations

ActivationRanges = Mapping[int, tuple[float, float]]
"""The (minimum, maximum) of each activation, by tensor index."""

_MIN_RANGE = 1e-6
_CONVERTIBLE = (ScaleConstraint.SAME, ScaleConstraint.FREE, ScaleConstraint.CLAMPING)


def _with_range(tensor: Tensor, dtype: np.dtype, low: float, high: float) -> Tensor:
    """Return a tensor in this integer type, quantized for a range."""
    typed = replace(tensor, dtype=dtype, data=None, stored_as=None)
    scale, zero_point = scale_and_zero_point(typed, min(low, 0), max(high, _MIN_RANGE))
    quantization = Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))
    return replace(typed, quantization=quantization)


def _with_type_of(tensor: Tensor, other: Tensor) -> Tensor:
    return replace(tensor, dtype=other.dtype, quantization=other.quantization)


class _Rewriter:
    """A subgraph's tensors, and a new list of its operators."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors = list(graph.tensors)
        self.operations: list[Operation] = []
        self._new_indices = count(1 + max((op.index for op in graph.operations), default=0))

    def add_tensor(self, tensor: Tensor) -> int:
        self.tensors.append(replace(tensor, name=f"{tensor.name}/{len(self.tensors)}"))
        return len(self.tensors) - 1

    def make_conversion(self, source: int, output: int) -> Operation:
        """Return the operator that converts one tensor to the type of another."""
        is_quantized = self.tensors[output].quantization is not None
        make = make_quantize_operation if is_quantized else make_dequantize_operation
        return make(next(self._new_indices), source, output)

    def rename(self, old: int, new: int) -> None:
        """Make all operators so far read and write the tensor `new` in place of `old`."""
        for position, operation in enumerate(self.operations):
            if old in (*operation.inputs, *operation.outputs):
                inputs = tuple(new if i == old else i for i in operation.inputs)
                outputs = tuple(new if i == old else i for i in operation.outputs)
                self.operations[position] = replace(operation, inputs=inputs, outputs=outputs)

    def build(self) -> Graph:
        return replace(self.graph, tensors=tuple(self.tensors), operations=tuple(self.operations))


class _IslandQuantizer(_Rewriter):
    """Gives each float activation a quantized version, and moves operators onto those."""

    def __init__(
        self, graph: Graph, ranges: ActivationRanges, keep_float: Collection[int], dtype: np.dtype
    ) -> None:
        super().__init__(graph)
        self._ranges = ranges
        self._keep_float = set(keep_float)
        self._quantized: dict[int, int] = {}
        self._aliases: dict[int, int] = {}  # For the results of dropped Quantize operators.
        self._dtype = dtype

    def add(self, operation: Operation) -> None:
        """Append an operator, in integers if that is possible."""
        inputs = tuple(self._aliases.get(index, index) for index in operation.inputs)
        if inputs != operation.inputs:
            operation = replace(operation, inputs=inputs)
        effect = get_op_def(operation).effect
        if effect is ValueEffect.ENCODE:
            self._add_quantize(operation)
        elif self._can_convert(operation):
            self._convert(operation)
        else:
            self.operations.append(operation)
            if effect is ValueEffect.DECODE and self._is_quantized_activation(inputs[0]):
                self._quantized[operation.outputs[0]] = inputs[0]

    def _is_quantized_activation(self, index: int) -> bool:
        return bool(self.tensors[index].quantization) and self.tensors[index].data is None

    def _add_quantize(self, operation: Operation) -> None:
        source, output = operation.inputs[0], operation.outputs[0]
        quantized = self._quantized.get(source)
        if quantized is None:
            self._quantized[source] = output
            self.operations.append(operation)
        elif self._is_alike(quantized, self.tensors[output]) and output not in self.graph.outputs:
            self._aliases[output] = quantized
        else:
            self.operations.append(operation.with_input(0, quantized))

    def _is_alike(self, index: int, other: Tensor) -> bool:
        tensor = self.tensors[index]
        return tensor.dtype == other.dtype and same_quantization(tensor, other)

    def _list_floats(self, indices: Sequence[int]) -> list[int]:
        return [i for i in indices if i != OMITTED and self.tensors[i].dtype == np.float32]

    def _get_constant(self, index: int) -> Tensor | None:
        if index >= len(self.graph.tensors):
            return None
        tensor = self.graph.tensors[find_stored_tensor(self.graph, index)]
        return None if tensor.data is None else tensor

    def _can_convert(self, operation: Operation) -> bool:
        if lacks_integer_kernel(operation, self._dtype):
            return False
        op_def = get_op_def(operation)
        activations = [i for i in self._list_floats(operation.inputs) if not self._get_constant(i)]
        outputs = self._list_floats(operation.outputs)
        if op_def.has_weights or not activations or self._keep_float.intersection(outputs):
            return False
        if not all(
            index in self._quantized or self._find_quantized_form(index) for index in activations
        ):
            return False
        if op_def.decision in (Decision.ARGMAX, Decision.ARGMIN):
            return True
        if self._find_fixed_form(operation):
            return True
        passes_one_input = op_def.scale is ScaleConstraint.SAME and len(activations) == 1
        has_ranges = passes_one_input or all(map(self._find_quantized_form, outputs))
        return op_def.scale in _CONVERTIBLE and bool(outputs) and has_ranges

    def _find_quantized_form(self, index: int) -> Tensor | None:
        """Return an activation as a later Quantize makes it, or else for its measured range."""
        tensor = self.tensors[index]
        reached = index
        while len(consumers := self.graph.consumers[reached]) == 1:
            ((consumer, _),) = consumers
            effect = get_op_def(consumer).effect
            if effect is ValueEffect.ENCODE:
                return _with_type_of(tensor, self.tensors[consumer.outputs[0]])
            if effect not in (ValueEffect.RESHAPE, ValueEffect.COPY):
                break
            reached = consumer.outputs[0]
        if index in self._ranges:
            return _with_range(tensor, self._dtype, *self._ranges[index])
        return None

    def _find_fixed_form(self, operation: Operation) -> Tensor | None:
        """Return the output as an 8-bit kernel fixes it: its whole interval, in 256 steps."""
        op_def = get_op_def(operation)
        if op_def.scale is not ScaleConstraint.FIXED_OUTPUT or not op_def.interval:
            return None
        low, high = op_def.interval(UNBOUNDED)
        if self._dtype.itemsize > 1 or not np.isfinite(high - low):
            return None
        output = self.tensors[operation.outputs[0]]
        return _with_range(output, self._dtype, low, high - (high - low) / 256)

    def _get_quantized(self, index: int) -> int:
        if index not in self._quantized:
            form = self._find_quantized_form(index)
            assert form is not None
            self._quantized[index] = self.add_tensor(form)
            self.operations.append(self.make_conversion(index, self._quantized[index]))
        return self._quantized[index]

    def _convert(self, operation: Operation) -> None:
        floats = self._list_floats(operation.inputs)
        activations = [index for index in floats if not self._get_constant(index)]
        shared = None  # The quantization of all inputs and outputs, if the kernel needs only one.
        if get_op_def(operation).scale is ScaleConstraint.SAME:
            shared = self.tensors[self._get_quantized(activations[0])]
            if len(floats) > 1 and self._list_floats(operation.outputs):
                shared = self._find_quantized_form(operation.outputs[0]) or shared
        inputs = tuple(
            self._quantize_input(i, shared) if i in floats else i for i in operation.inputs
        )
        results = self._list_floats(operation.outputs)
        for index in results:
            tensor = self.tensors[index]
            form = _with_type_of(tensor, shared) if shared else self._find_fixed_form(operation)
            form = form or self._find_quantized_form(index)
            assert form is not None
            self._quantized[index] = self.add_tensor(form)
        outputs = tuple(self._quantized[i] if i in results else i for i in operation.outputs)
        self.operations.append(replace(operation, inputs=inputs, outputs=outputs))
        self.operations += [
            self.make_conversion(self._quantized[index], index) for index in results
        ]

    def _quantize_input(self, index: int, shared: Tensor | None) -> int:
        if constant := self._get_constant(index):
            values = real_values(constant)
            form = shared or _with_range(constant, self._dtype, values.min(), values.max())
            typed = replace(
                _with_type_of(constant, form), data=None, positions=None, stored_as=None
            )
            return self.add_tensor(with_values(typed, values))
        quantized = self._get_quantized(index)
        if shared is None or self._is_alike(quantized, shared):
            return quantized
        rescaled = self.add_tensor(_with_type_of(self.tensors[quantized], shared))
        self.operations.append(self.make_conversion(quantized, rescaled))
        return rescaled


def quantize_float_operators(
    graph: Graph,
    ranges: ActivationRanges,
    keep_float: Collection[int] = (),
    dtype: np.dtype | None = None,
) -> Graph:
    """Return a subgraph in which every operator without weights runs on integers, if it can.

    It needs an integer kernel and, unless it only moves data, the `ranges` of its tensors. The
    operators that write `keep_float` are left as they are. `dtype` defaults to that of the layers.
    """
    if dtype is None:
        activations = (graph.tensors[index] for index in graph.producers)
        dtype = next((t.dtype for t in activations if t.quantization), np.dtype(np.int8))
    quantizer = _IslandQuantizer(graph, ranges, keep_float, dtype)
    for operation in execution_order(graph):
        quantizer.add(operation)
    return remove_dead_operations(quantizer.build())


def list_float_operators(graph: Graph) -> list[Operation]:
    """Return the operators that compute on floats. Conversions between types do not count."""
    return [
        operation
        for operation in filter(graph.entry_contains, graph.operations)
        if get_op_def(operation).effect not in (ValueEffect.ENCODE, ValueEffect.DECODE)
        and get_op_def(operation).reads_values
        and any(
            index != OMITTED and graph.tensors[index].dtype.kind in "fc"
            for index in (*operation.inputs, *operation.outputs)
        )
    ]


def with_io_type(graph: Graph, io_type: IOType) -> Graph:
    """Return a quantized subgraph whose real inputs and outputs have this type, and their names."""
    rewriter = _Rewriter(graph)
    rewriter.operations = list(graph.operations)
    for index in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if graph.tensors[index].is_real and graph.tensors[index].type_name != io_type:
            _set_edge_type(rewriter, index, np.dtype(io_type))
    return rewriter.build()


def _set_edge_type(rewriter: _Rewriter, index: int, dtype: np.dtype) -> None:
    """Give an input or output a type, with a conversion next to it only if one is needed."""
    is_input = index in rewriter.graph.inputs
    _remove_edge_conversion(rewriter, index, is_input)
    tensor = rewriter.tensors[index]
    if tensor.dtype == dtype or not tensor.quantization:
        return
    inner = rewriter.add_tensor(tensor)
    rewriter.rename(index, inner)
    if dtype.kind == "f":
        rewriter.tensors[index] = replace(tensor, dtype=dtype, quantization=None)
    else:
        rewriter.tensors[index] = _with_integer_type(tensor, dtype)
    if is_input:
        rewriter.operations.insert(0, rewriter.make_conversion(index, inner))
    else:
        rewriter.operations.append(rewriter.make_conversion(inner, index))


def _with_integer_type(tensor: Tensor, dtype: np.dtype) -> Tensor:
    """Return a quantized tensor in an 8-bit type, with the same range."""
    assert tensor.quantization is not None
    if tensor.dtype.itemsize > 1:
        low, high, _ = quantized_bounds(tensor)
        return _with_range(tensor, dtype, low, high)
    shift = np.iinfo(dtype).min - np.iinfo(tensor.dtype).min
    quantization = replace(tensor.quantization, zero_point=tensor.quantization.zero_point + shift)
    return replace(tensor, dtype=dtype, quantization=quantization)


def _remove_edge_conversion(rewriter: _Rewriter, index: int, is_input: bool) -> None:
    """Merge an input or output with the quantized tensor that it is converted to or from."""
    users = [op for op in rewriter.operations if index in (*op.inputs, *op.outputs)]
    if len(users) != 1 or get_op_def(users[0]).effect not in (
        ValueEffect.ENCODE,
        ValueEffect.DECODE,
    ):
        return
    inner = users[0].outputs[0] if is_input else users[0].inputs[0]
    is_edge = inner in (*rewriter.graph.inputs, *rewriter.graph.outputs)
    if rewriter.tensors[inner].quantization and not is_edge:
        rewriter.operations.remove(users[0])
        rewriter.rename(inner, index)
        rewriter.tensors[index] = _with_type_of(rewriter.tensors[index], rewriter.tensors[inner])
