"""Graph to Program: checks each operator, infers shapes, folds constants, simulates rounding."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, Tensor, show
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.ops import RULES, label
from ..graph.ops.activations import FUSED_ACTIVATIONS, RELU_BOUNDS, Bounds, Clamp
from ..graph.ops.adapters import Adapted, Adapter
from ..graph.ops.base import Call, Fusing, Op
from ..graph.ops.site import Codes, Site
from ..graph.ops.slicing import Selection
from ..graph.ops.views import Densify, View
from ..graph.ranges import implied_activations, quantized_bounds, same_quantization
from ..graph.storage import real_values, steps_by_filter
from ..graph.structure import operations_for
from ..graph.value import Value, constant
from ..kernels.arrays import Array, Shape
from ..kernels.backend import NUMPY
from .program import Node, Program, outputs_of

_FOLDING_BUDGET = 1 << 26  # Elements and FLOPs; what lies beyond is computed in each step instead.


@dataclass(frozen=True)
class Bindings:
    """What a program computes with, where that is not simply the file's contents."""

    weights: Mapping[int, Array] = field(default_factory=dict)  # Trained; read at every step.
    fixed_inputs: Mapping[int, Array] = field(default_factory=dict)  # Inputs that decide shapes.
    input_shapes: Mapping[int, Shape] = field(default_factory=dict)  # Where sizes are left open.
    open_ranges: Collection[int] = ()  # Quantized tensors whose range will be measured again.
    rounds: bool = True
    float_type: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))
    adapters: Mapping[int, Adapter] = field(default_factory=dict)


def lower(graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
    """The program's inputs are the graph's, less the fixed ones."""
    lowering = Lowering(graph, bindings)
    for operation in operations_for(graph, outputs):
        lowering.add(operation)
    results = [lowering.value(index) for index in outputs]
    return Program(lowering.nodes, lowering.inputs, results).pruned()


def _trained(array: Array, index: int, place: int = 0) -> Value:
    return Value(array.shape, array.dtype, False, array[None], index, trained=True, place=place)


class Lowering:
    def __init__(self, graph: Graph, bindings: Bindings) -> None:
        self.graph, self.bindings = graph, bindings
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.values: dict[int, Value] = {}
        self._folded = 0
        self._implied = implied_activations(graph) if bindings.open_ranges else {}
        for index in graph.inputs:
            if index in bindings.fixed_inputs:
                self.values[index] = self._constant(bindings.fixed_inputs[index], index)
            else:
                self.inputs.append(self.declared(index))
                self._publish(index, self.inputs[-1], None, Bounds())

    def compute_type(self, tensor: Tensor) -> np.dtype[Any]:
        return self.bindings.float_type if tensor.is_real else tensor.dtype

    def declared(self, index: int) -> Value:
        tensor = self.graph.tensors[index]
        shape = self.bindings.input_shapes.get(index, tensor.shape)
        return Value(shape, self.compute_type(tensor), tensor=index)

    def value(self, index: int) -> Value:
        if index in self.values:
            return self.values[index]
        if index in self.bindings.adapters:
            value = self._adapted(self.bindings.adapters[index], index)
        elif index in self.bindings.weights:
            value = _trained(self.bindings.weights[index], index)
        else:
            value = self._constant(real_values(self.graph.tensors[index]), index)
            value.steps = steps_by_filter(self.graph.tensors[index])
        self.values[index] = value
        return value

    def _adapted(self, adapter: Adapter, index: int) -> Value:
        base = self._constant(adapter.base, index)
        base.is_live = adapter.is_merged
        inputs = [base, _trained(adapter.up, index), _trained(adapter.down, index, adapter.down_at)]
        op = Adapted(adapter)
        self.nodes.append(node := Node(op, inputs, outputs_of(op, inputs), f"adapter of %{index}"))
        node.outputs[0].tensor = index
        return node.outputs[0]

    def _constant(self, array: Array, index: int) -> Value:
        return constant(np.asarray(array, self.compute_type(self.graph.tensors[index])), index)

    def add(self, operation: Operation) -> None:
        rule = RULES[operation.kind]
        inputs = [None if index == OMITTED else self.value(index) for index in operation.inputs]
        types = [self.compute_type(self.graph.tensors[index]) for index in operation.outputs]
        site = Site(label(operation), inputs, operation.options, types, self._ranges(operation))
        op = rule.build(site)
        for slot in set(filter(site.has, range(len(inputs)))) - site.checked - set(rule.static):
            site.fail(f"it takes no input {slot}")
        site.require(len(op.outputs) >= len(types), f"it cannot have {len(types)} outputs")
        results = self._emit(site, op, operation, rule.gradient, rule.reads_values)

        activation = "NONE"
        if rule.fusing in (Fusing.AFTER, Fusing.ALWAYS):
            activation = site.choice("activation", "NONE", *FUSED_ACTIVATIONS)
        for index, value, declared in zip(operation.outputs, results, types, strict=False):
            site.require(
                value.dtype == declared,
                f"it computes {value.dtype}, but {self.graph.describe(index)} is declared "
                f"{declared}",
            )
            if activation not in ("NONE", *RELU_BOUNDS):
                fused = Site(site.label, [value], {}, types)
                (value,) = self._emit(fused, RULES[activation].build(fused), operation)
            bounds = RELU_BOUNDS.get(activation, Bounds())
            self._publish(index, value, operation, bounds, self._moves_codes(op, operation, index))

    def _ranges(self, operation: Operation) -> dict[int, Codes]:
        ranges = {}
        for slot, index in enumerate(operation.inputs):
            tensor = self.graph.tensors[index]
            if (
                index != OMITTED
                and tensor.quantization
                and (tensor.data is None or tensor.variable)
            ):
                low, high, step = quantized_bounds(tensor)
                origin = -step * int(tensor.quantization.zero_point[0])
                is_rounded = self.bindings.rounds and index not in self.bindings.open_ranges
                ranges[slot] = Codes(low, high, step * is_rounded, origin)
        return ranges

    def _moves_codes(self, op: Op, operation: Operation, output: int) -> bool:
        """Whether the output holds an input's codes, which need no second rounding."""
        tensors = self.graph.tensors
        alike = (same_quantization(tensors[i], tensors[output]) for i in operation.inputs[:2])
        return isinstance(op, Densify) or (isinstance(op, View | Selection) and any(alike))

    def _publish(
        self,
        index: int,
        value: Value,
        operation: Operation | None,
        bounds: Bounds,
        is_rounded: bool = False,
    ) -> None:
        """Names `value` as the tensor, after the activation and the tensor's own rounding."""
        tensor = self.graph.tensors[index]
        if index in self.bindings.open_ranges:
            bounds = RELU_BOUNDS[self._implied[index]] if index in self._implied else bounds
        elif tensor.quantization and not is_rounded:
            low, high, step = quantized_bounds(tensor)
            codes = np.rint(np.array(bounds[:2], np.float32) / np.float32(step))
            bounds = Bounds(*(codes * np.float32(step)).tolist())
            step *= self.bindings.rounds
            bounds = Bounds(max(low, bounds.low), min(high, bounds.high), step)
        if bounds != Bounds():
            site = Site(label(operation) if operation else f"input %{index}", [value], {}, [])
            (value,) = self._emit(site, Clamp(site, bounds), operation)
        value.tensor = index
        self.values[index] = value

    def _emit(
        self,
        site: Site,
        op: Op,
        operation: Operation | None,
        has_gradient: bool = True,
        reads_values: bool = True,
    ) -> Sequence[Value]:
        inputs = site.inputs if reads_values else [None]
        node = Node(op, inputs, outputs_of(op, inputs), site.label, operation, has_gradient)
        for value in node.outputs:
            site.require(
                len(value.shape) <= MAX_RANK and value.size <= MAX_ELEMENTS,
                f"its output {show(value.shape)} is beyond the limits of rank {MAX_RANK} and "
                f"{MAX_ELEMENTS:,} elements",
            )
        if all(value.is_constant for value in node.present_inputs) and self._fold(node):
            return node.outputs
        if any(value.varies and not value.size for value in (*node.present_inputs, *node.outputs)):
            site.fail("tensors without elements are not supported")
        self.nodes.append(node)
        return node.outputs

    def _fold(self, node: Node) -> bool:
        arrays = [None if value is None else value.data for value in node.inputs]
        if isinstance(node.op, View):
            node.outputs[0].data = node.operand().array.reshape(node.outputs[0].array_shape(1))
            return True
        cost = node.op.flops // 16 + sum(value.size for value in node.outputs)
        if cost > 64 and self._folded + cost > _FOLDING_BUDGET:
            return False
        self._folded += cost
        results = [np.zeros(value.array_shape(1), value.dtype) for value in node.outputs]
        if any(result.size for result in results):
            try:
                with np.errstate(all="ignore"):
                    node.op.forward(Call(NUMPY, arrays, results))
            except ValueError as error:  # Empty operands, which NumPy refuses in many ways.
                message = f"{node.label}: its constant inputs do not fit ({error})"
                raise ModelError(message) from None
        for value, result in zip(node.outputs, results, strict=True):
            value.data = result
        return True
