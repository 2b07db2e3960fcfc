"""One operator to nodes: checks it, infers shapes, folds constants, simulates rounding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, Tensor, show
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.ops import RULES, label, rule_of
from ..graph.ops.activations import FUSED_ACTIVATIONS, RELU_BOUNDS, Bounds, Clamp
from ..graph.ops.adapters import Adapted, Adapter
from ..graph.ops.base import Call, Fusing, Op, Rule
from ..graph.ops.composed import Composed
from ..graph.ops.decoding import Decode
from ..graph.ops.site import Codes, Site
from ..graph.ops.slicing import Selection
from ..graph.ops.views import Densify, View
from ..graph.ranges import implied_activations, quantized_bounds, same_quantization
from ..graph.storage import has_whole_rows, real_values, steps_by_filter
from ..graph.value import Value, constant
from ..kernels.arrays import Array
from ..kernels.backend import NUMPY
from .bindings import Bindings
from .program import Node, outputs_of
from .rows import Rows

_FOLDING_BUDGET = 1 << 26  # Elements and FLOPs; what lies beyond is computed in each step instead.
_LARGE = 1 << 14  # Elements of a constant that decides no shape.
MOST_DECODED = 1 << 25
"""Frozen weights in fewer bits that a model keeps in float32. With more, each step decodes them."""


def _is_encoded(tensor: Tensor) -> bool:
    is_large = tensor.data is not None and tensor.size > _LARGE and not tensor.variable
    return is_large and tensor.is_real and tensor.type_name != "float32"


def _trained(array: Array, index: int, place: int = 0) -> Value:
    return Value(array.shape, array.dtype, False, array[None], index, trained=True, place=place)


class Emitter:
    def __init__(self, graph: Graph, bindings: Bindings) -> None:
        self.graph, self.bindings = graph, bindings
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.values: dict[int, Value] = {}
        self.rows = Rows(self._emit_bare)
        self._folded = 0
        trained = {
            *bindings.weights,
            *(i for i, a in bindings.adapters.items() if a.base is not None),
        }
        frozen = (t for i, t in enumerate(graph.tensors) if i not in trained and _is_encoded(t))
        self._decodes = sum(tensor.size for tensor in frozen) > MOST_DECODED
        self._implied = implied_activations(graph) if bindings.open_ranges else {}
        for index in graph.inputs:
            if index in bindings.fixed_inputs:
                self.values[index] = self._constant(bindings.fixed_inputs[index], index)
            else:
                self.inputs.append(self.declared(index))
                self._publish(index, self.inputs[-1], None, Bounds())

    def compute_type(self, tensor: Tensor) -> np.dtype[Any]:
        if tensor.dtype.kind == "c":
            return np.promote_types(self.bindings.float_type, np.complex64)
        return self.bindings.float_type if tensor.is_real else tensor.dtype

    def declared(self, index: int) -> Value:
        tensor = self.graph.tensors[index]
        shape = self.bindings.input_shapes.get(index, tensor.shape)
        return Value(shape, self.compute_type(tensor), tensor=index)

    def value(self, index: int) -> Value:
        return self.rows.whole(self.held(index))

    def held(self, index: int) -> Value:
        """It may be a stack of rows, which no node computes."""
        if index in self.values:
            return self.values[index]
        if index in self.bindings.adapters:
            value = self._adapted(self.bindings.adapters[index], index)
        elif index in self.bindings.weights:
            value = _trained(self.bindings.weights[index], index)
        else:
            value = self._frozen(index)
        self.values[index] = value
        return value

    def _frozen(self, index: int) -> Value:
        tensor = self.graph.tensors[index]
        if self.bindings.shapes_only and tensor.is_real and tensor.size > _LARGE:
            value = Value(tensor.shape, self.compute_type(tensor), False, tensor=index)
        elif self._decodes and _is_encoded(tensor) and has_whole_rows(tensor):
            op = Decode(tensor, self.compute_type(tensor))
            self.nodes.append(node := Node(op, [None], outputs_of(op, []), f"decoding %{index}"))
            (value,) = node.outputs
        else:
            value = self._constant(real_values(tensor), index)
            value.steps = steps_by_filter(tensor)
        return value

    def _adapted(self, adapter: Adapter, index: int) -> Value:
        base = self._frozen(index) if adapter.base is None else self._constant(adapter.base, index)
        base.is_live = adapter.is_merged
        inputs = [base, _trained(adapter.up, index), _trained(adapter.down, index, adapter.down_at)]
        op = Adapted(adapter, base.shape)
        self.nodes.append(node := Node(op, inputs, outputs_of(op, inputs), f"adapter of %{index}"))
        node.outputs[0].tensor = index
        return node.outputs[0]

    def _constant(self, array: Array, index: int) -> Value:
        return constant(np.asarray(array, self.compute_type(self.graph.tensors[index])), index)

    def add(self, operation: Operation) -> None:
        rule, tensors = rule_of(operation), self.graph.tensors
        inputs = [None if index == OMITTED else self.held(index) for index in operation.inputs]
        types = [self.compute_type(tensors[index]) for index in operation.outputs]
        first, result = (
            tensors[side[0]].quantization if side else None
            for side in (operation.inputs, operation.outputs)
        )
        site = Site(
            label(operation),
            inputs,
            operation.options,
            types,
            self._ranges(operation),
            grids=(first, result),
            emit=partial(self._add_part, operation),
        )
        op, results = self._apply(site, rule, operation)
        for slot in set(filter(site.has, range(len(inputs)))) - site.checked - set(rule.static):
            site.fail(f"it takes no input {slot}")
        site.require(len(results) >= len(types), f"it cannot have {len(types)} outputs")
        for slot, position in op.updates.items():
            if operation.keeps_state and tensors[operation.inputs[slot]].variable:
                self.values[operation.inputs[slot]] = results[position]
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
                fused = Site(site.label, [self.rows.whole(value)], {}, types)
                (value,) = self._emit(fused, RULES[activation].build(fused), operation)
            bounds = RELU_BOUNDS.get(activation, Bounds())
            self._publish(index, value, operation, bounds, self._moves_codes(op, operation, index))

    def _add_part(self, operation: Operation, site: Site, kind: str) -> Sequence[Value]:
        return self._apply(site, RULES[kind], operation)[1]

    def _apply(self, site: Site, rule: Rule, operation: Operation) -> tuple[Op, Sequence[Value]]:
        op = rule.build(site)
        if isinstance(op, Composed):
            return op, op.results
        if op.row_axis is not None and (
            picked := self.rows.picked(op, site.inputs, self._is_indexed(operation), operation)
        ):
            return op, [picked]
        return op, self._emit(site, op, operation, rule.gradient, rule.reads_values)

    def _is_indexed(self, operation: Operation) -> bool:
        """Whether it reads whole numbers that change from round to round."""
        graph = self.graph
        whole = (i for i in operation.inputs if i != OMITTED and not graph.tensors[i].is_real)
        return any(
            graph.producers[i].within is not None if i in graph.producers else i in graph.links
            for i in whole
        )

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
            name = label(operation) if operation else f"input %{index}"
            site = Site(name, [self.rows.whole(value)], {}, [])
            (value,) = self._emit(site, Clamp(site, bounds), operation)
        value.tensor = index
        self.values[index] = value

    def _emit_bare(
        self, op: Op, inputs: Sequence[Value], operation: Operation | None
    ) -> Sequence[Value]:
        site = Site(label(operation) if operation else "time steps", inputs, {}, [])
        return self._emit(site, op, operation)

    def _emit(
        self,
        site: Site,
        op: Op,
        operation: Operation | None,
        has_gradient: bool = True,
        reads_values: bool = True,
    ) -> Sequence[Value]:
        inputs = [x and self.rows.whole(x) for x in site.inputs] if reads_values else [None]
        node = Node(op, inputs, outputs_of(op, inputs), site.label, operation, has_gradient)
        for value in node.outputs:
            site.require(
                len(value.shape) <= MAX_RANK and value.size <= MAX_ELEMENTS,
                f"its output {show(value.shape)} is beyond the limits of rank {MAX_RANK} and "
                f"{MAX_ELEMENTS:,} elements",
            )
        if all(value.is_constant for value in node.present_inputs) and self._fold(node):
            return node.outputs
        is_in_loop = operation is not None and operation.within is not None
        if is_in_loop and not any(value.size for value in node.outputs):  # The ends of a list.
            return [constant(np.zeros(value.shape, value.dtype)) for value in node.outputs]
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
