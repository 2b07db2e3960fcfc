"""Lowers single operations to program nodes.

For each operation this validates the inputs, infers the output shapes, folds constants, and adds
the fused activation and the fake quantization of the outputs. `lowering` adds control flow.

An operation and a tensor belong to the file's graph; a node and a `Value` are their counterparts in
the compiled program. A `rule` is an operator type's `OpDef`. It builds the operator from a `Site`,
which holds and validates one operation's inputs and options. A slot is an input's position.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.activation_ranges import implied_activations, quantized_bounds, same_quantization
from ..graph.ir import OMITTED, Graph, Operation, Tensor, format_shape
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.ops import OP_DEFS, get_op_def, op_label
from ..graph.ops.activations import FUSED_ACTIVATIONS, RELU_BOUNDS, Bounds, Clamp
from ..graph.ops.base import ActivationFusion, Call, Op, OpDef
from ..graph.ops.decomposition import DecomposedOp
from ..graph.ops.lora import LoRAAdapter, LoRAWeights
from ..graph.ops.quantized_weights import DequantizeConstant
from ..graph.ops.site import QuantizedRange, Site
from ..graph.ops.slicing import Selection
from ..graph.ops.views import Densify, View
from ..graph.storage import can_slice_rows, per_filter_scales, real_values
from ..graph.value import Value, constant
from ..kernels.arrays import Array
from ..kernels.backend import NUMPY
from .bindings import Bindings
from .program import Node, make_outputs
from .row_lists import RowLists

# The total cost of constant folding, in elements and FLOPs. The rest is computed at every step.
_FOLDING_BUDGET = 1 << 26
_MAX_TRIVIAL_FOLDING_COST = 64  # Nodes this cheap are folded even when the budget is spent.
# A constant with more elements is taken to be weights, which decide no shape.
_MAX_SMALL_CONSTANT_SIZE = 1 << 14
MAX_DECODED_WEIGHTS = 1 << 25
"""The number of frozen quantized or float16 weights that a model may keep expanded to float32.

A model with more keeps them compressed, and decodes them at every step.
"""


def _is_compressed_weight(tensor: Tensor) -> bool:
    """Return whether the tensor is a large constant of real numbers not stored as float32."""
    is_large_constant = (
        tensor.data is not None and tensor.size > _MAX_SMALL_CONSTANT_SIZE and not tensor.variable
    )
    return is_large_constant and tensor.is_real and tensor.type_name != "float32"


def _count_frozen_compressed_weights(graph: Graph, bindings: Bindings) -> int:
    overridden = set(bindings.weights)
    overridden.update(i for i, adapter in bindings.adapters.items() if adapter.base is not None)
    return sum(
        tensor.size
        for index, tensor in enumerate(graph.tensors)
        if index not in overridden and _is_compressed_weight(tensor)
    )


def _make_parameter(array: Array, index: int, gradient_offset: int = 0) -> Value:
    """Return a trainable value that shares the memory of `array`."""
    return Value(
        array.shape,
        array.dtype,
        False,  # `varies`: all samples share it.
        array[None],
        index,
        trained=True,
        gradient_offset=gradient_offset,
    )


class Emitter:
    """Builds a program's nodes, one operation at a time.

    `values` maps each tensor index to the value that holds the tensor at this point of the program.
    """

    def __init__(self, graph: Graph, bindings: Bindings) -> None:
        self.graph = graph
        self.bindings = bindings
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.values: dict[int, Value] = {}
        self.row_lists = RowLists(self._emit_helper_op)
        self._folding_cost = 0
        self._decodes_every_step = (
            _count_frozen_compressed_weights(graph, bindings) > MAX_DECODED_WEIGHTS
        )
        self._implied_activations = implied_activations(graph) if bindings.open_ranges else {}
        for index in graph.inputs:
            if index in bindings.fixed_inputs:
                self.values[index] = self._make_constant(bindings.fixed_inputs[index], index)
            else:
                placeholder = self.make_placeholder(index)
                self.inputs.append(placeholder)
                self._define_tensor(index, placeholder, None, Bounds())

    def compute_type(self, tensor: Tensor) -> np.dtype[Any]:
        """Return the dtype in which the tensor is computed. Quantized tensors use floats."""
        if tensor.dtype.kind == "c":
            return np.promote_types(self.bindings.float_type, np.complex64)
        return self.bindings.float_type if tensor.is_real else tensor.dtype

    def make_placeholder(self, index: int) -> Value:
        """Return a value without a producer, shaped as in `bindings`, or else as in the file."""
        tensor = self.graph.tensors[index]
        shape = self.bindings.input_shapes.get(index, tensor.shape)
        return Value(shape, self.compute_type(tensor), tensor=index)

    def get_value(self, index: int) -> Value:
        """Return the tensor's current value, in a form that a node can read."""
        return self.row_lists.materialize(self.get_lazy_value(index))

    def get_lazy_value(self, index: int) -> Value:
        """Return the tensor's current value, which may be a `RowList` that no node computes yet.

        Weights and other constants are loaded on their first use.
        """
        if index in self.values:
            return self.values[index]
        if index in self.bindings.adapters:
            value = self._emit_adapted_weights(self.bindings.adapters[index], index)
        elif index in self.bindings.weights:
            value = _make_parameter(self.bindings.weights[index], index)
        else:
            value = self._load_frozen(index)
        self.values[index] = value
        return value

    def _load_frozen(self, index: int) -> Value:
        """Return a constant of the file, or the output of a node that decodes it at every step."""
        tensor = self.graph.tensors[index]
        if self.bindings.shapes_only and tensor.is_real and tensor.size > _MAX_SMALL_CONSTANT_SIZE:
            return Value(tensor.shape, self.compute_type(tensor), False, tensor=index)
        if self._decodes_every_step and _is_compressed_weight(tensor) and can_slice_rows(tensor):
            op = DequantizeConstant(tensor, self.compute_type(tensor))
            node = Node(op, [None], make_outputs(op, []), f"decoding %{index}")
            self.nodes.append(node)
            return node.outputs[0]
        value = self._make_constant(real_values(tensor), index)
        value.row_scales = per_filter_scales(tensor)
        return value

    def _emit_adapted_weights(self, adapter: LoRAAdapter, index: int) -> Value:
        """Add a node that computes the LoRA weights `base + up @ down`, and return its output."""
        if adapter.base is None:
            base = self._load_frozen(index)
        else:
            base = self._make_constant(adapter.base, index)
        base.is_derived = adapter.is_merged
        up = _make_parameter(adapter.up, index)
        down = _make_parameter(adapter.down, index, adapter.down_offset)
        inputs = [base, up, down]
        op = LoRAWeights(adapter, base.shape)
        node = Node(op, inputs, make_outputs(op, inputs), f"adapter of %{index}")
        self.nodes.append(node)
        node.outputs[0].tensor = index
        return node.outputs[0]

    def _make_constant(self, array: Array, index: int) -> Value:
        return constant(np.asarray(array, self.compute_type(self.graph.tensors[index])), index)

    def emit_operation(self, operation: Operation) -> None:
        """Lower an operation that is not control flow, and record the values of its outputs."""
        rule = get_op_def(operation)
        site = self._make_operation_site(operation)
        output_types = site.output_types
        op, results = self._build_and_emit(site, rule, operation)
        for slot in range(len(site.inputs)):
            if site.has(slot) and slot not in site.checked and slot not in rule.static:
                site.fail(f"it takes no input {slot}")
        site.require(
            len(results) >= len(output_types), f"it cannot have {len(output_types)} outputs"
        )
        # A stateful layer, such as an LSTM, gives its variable tensors their next values.
        for slot, position in op.updates.items():
            if operation.keeps_state and self.graph.tensors[operation.inputs[slot]].variable:
                self.values[operation.inputs[slot]] = results[position]
        activation = "NONE"
        if rule.fusing in (ActivationFusion.AFTER, ActivationFusion.ALWAYS):
            activation = site.enum_option("activation", "NONE", *FUSED_ACTIVATIONS)
        for index, value in zip(operation.outputs, results, strict=False):
            self.check_output_type(site, index, value)
            if activation not in ("NONE", *RELU_BOUNDS):  # A ReLU becomes part of the clamp.
                activation_site = Site(
                    site.label, [self.row_lists.materialize(value)], {}, output_types
                )
                activation_op = OP_DEFS[activation].build(activation_site)
                (value,) = self._emit_node(activation_site, activation_op, operation)
            bounds = RELU_BOUNDS.get(activation, Bounds())
            is_rounded = self._copies_quantized_values(op, operation, index)
            self._define_tensor(index, value, operation, bounds, is_rounded)

    def check_output_type(self, site: Site, index: int, value: Value) -> None:
        """Raise `ModelError` unless `value` has the dtype that the file declares for the tensor."""
        declared = self.compute_type(self.graph.tensors[index])
        site.require(
            value.dtype == declared,
            f"it computes {value.dtype}, but {self.graph.describe(index)} is declared {declared}",
        )

    def _make_operation_site(self, operation: Operation) -> Site:
        """Collect the inputs, options and quantization that the operator is built from."""
        tensors = self.graph.tensors
        inputs = [None if i == OMITTED else self.get_lazy_value(i) for i in operation.inputs]
        output_types = [self.compute_type(tensors[index]) for index in operation.outputs]
        input_quantization, output_quantization = (
            tensors[indices[0]].quantization if indices else None
            for indices in (operation.inputs, operation.outputs)
        )
        return Site(
            op_label(operation),
            inputs,
            operation.options,
            output_types,
            self._get_quantized_input_ranges(operation),
            quantizations=(input_quantization, output_quantization),
            emit=partial(self._emit_sub_operator, operation),
        )

    def _emit_sub_operator(self, operation: Operation, site: Site, kind: str) -> Sequence[Value]:
        """Emit one of the simpler operators that a `DecomposedOp` operator expands to."""
        _, results = self._build_and_emit(site, OP_DEFS[kind], operation)
        return results

    def _build_and_emit(
        self, site: Site, rule: OpDef, operation: Operation
    ) -> tuple[Op, Sequence[Value]]:
        """Build the rule's operator, add a node for it if it needs one, and return its results."""
        op = rule.build(site)
        if isinstance(op, DecomposedOp):
            return op, op.results
        if op.row_axis is not None:
            has_loop_index = self._reads_loop_index(operation)
            result = self.row_lists.select_rows(op, site.inputs, has_loop_index, operation)
            if result is not None:
                return op, [result]
        return op, self._emit_node(site, op, operation, rule.gradient, rule.reads_values)

    def _reads_loop_index(self, operation: Operation) -> bool:
        """Return whether the operation reads integers that change between a loop's iterations."""
        graph = self.graph
        for index in operation.inputs:
            if index == OMITTED or graph.tensors[index].is_real:
                continue
            if index in graph.producers:
                if graph.producers[index].within is not None:
                    return True
            elif index in graph.links:  # It enters a loop or branch, as a loop variable does.
                return True
        return False

    def _get_quantized_input_ranges(self, operation: Operation) -> dict[int, QuantizedRange]:
        """Return, by slot, the real values that each quantized activation or variable can take."""
        ranges = {}
        for slot, index in enumerate(operation.inputs):
            if index == OMITTED:
                continue
            tensor = self.graph.tensors[index]
            if tensor.quantization and (tensor.data is None or tensor.variable):
                low, high, scale = quantized_bounds(tensor)
                origin = -scale * int(tensor.quantization.zero_point[0])
                is_rounded = (
                    self.bindings.rounds_activations and index not in self.bindings.open_ranges
                )
                ranges[slot] = QuantizedRange(low, high, scale if is_rounded else 0.0, origin)
        return ranges

    def _copies_quantized_values(self, op: Op, operation: Operation, output: int) -> bool:
        """Return whether the output only holds an input's quantized values, already rounded."""
        if isinstance(op, Densify):
            return True
        tensors = self.graph.tensors
        inputs = [tensors[index] for index in operation.inputs[:2] if index != OMITTED]
        return isinstance(op, View | Selection) and any(
            same_quantization(tensor, tensors[output]) for tensor in inputs
        )

    def _define_tensor(
        self,
        index: int,
        value: Value,
        operation: Operation | None,
        bounds: Bounds,
        is_rounded: bool = False,
    ) -> None:
        """Record `value` as tensor `index`, after one clamp for activation and fake quantization.

        `bounds` are those of the fused ReLU, if there is one.
        """
        tensor = self.graph.tensors[index]
        # A tensor whose range will be recalibrated is not clamped to its old range. It keeps only
        # the ReLU that the old range may have stood for.
        if index in self.bindings.open_ranges:
            if index in self._implied_activations:
                bounds = RELU_BOUNDS[self._implied_activations[index]]
        elif tensor.quantization and not is_rounded:
            bounds = self._quantize_bounds(bounds, tensor)
        if bounds != Bounds():
            name = op_label(operation) if operation else f"input %{index}"
            site = Site(name, [self.row_lists.materialize(value)], {}, [])
            (value,) = self._emit_node(site, Clamp(site, bounds), operation)
        value.tensor = index
        self.values[index] = value

    def _quantize_bounds(self, bounds: Bounds, tensor: Tensor) -> Bounds:
        """Round an activation's bounds to the tensor's scale, and limit them to its range."""
        low, high, scale = quantized_bounds(tensor)
        quantized = np.rint(np.array(bounds[:2], np.float32) / np.float32(scale))
        rounded_low, rounded_high = (quantized * np.float32(scale)).tolist()
        rounding_step = scale if self.bindings.rounds_activations else 0.0
        return Bounds(max(low, rounded_low), min(high, rounded_high), rounding_step)

    def _emit_helper_op(
        self, op: Op, inputs: Sequence[Value], operation: Operation | None
    ) -> Sequence[Value]:
        """Emit a reshape, split or concatenation that unrolling needs and the file lacks."""
        site = Site(op_label(operation) if operation else "time steps", inputs, {}, [])
        return self._emit_node(site, op, operation)

    def _emit_node(
        self,
        site: Site,
        op: Op,
        operation: Operation | None,
        has_gradient: bool = True,
        reads_values: bool = True,
    ) -> Sequence[Value]:
        """Append a node for `op`, unless it folds to constants, and return its outputs."""
        inputs: list[Value | None] = [None]
        if reads_values:
            inputs = [value and self.row_lists.materialize(value) for value in site.inputs]
        node = Node(op, inputs, make_outputs(op, inputs), site.label, operation, has_gradient)
        for value in node.outputs:
            site.require(
                len(value.shape) <= MAX_RANK and value.size <= MAX_ELEMENTS,
                f"its output {format_shape(value.shape)} is beyond the limits of rank {MAX_RANK} "
                f"and {MAX_ELEMENTS:,} elements",
            )
        if all(value.is_constant for value in node.present_inputs) and self._try_folding(node):
            return node.outputs
        is_in_loop = operation is not None and operation.within is not None
        if is_in_loop and not any(value.size for value in node.outputs):
            # A loop over a tensor list takes empty slices before its first row and after its last.
            return [constant(np.zeros(value.shape, value.dtype)) for value in node.outputs]
        if any(value.varies and not value.size for value in (*node.present_inputs, *node.outputs)):
            site.fail("tensors without elements are not supported")
        self.nodes.append(node)
        return node.outputs

    def _try_folding(self, node: Node) -> bool:
        """Compute a node with constant inputs now. Return False if that exceeds the budget."""
        if isinstance(node.op, View):
            node.outputs[0].data = node.operand().array.reshape(node.outputs[0].array_shape(1))
            return True
        cost = node.op.flops // 16 + sum(value.size for value in node.outputs)
        if cost > _MAX_TRIVIAL_FOLDING_COST and self._folding_cost + cost > _FOLDING_BUDGET:
            return False
        self._folding_cost += cost
        arrays = [None if value is None else value.data for value in node.inputs]
        results = [np.zeros(value.array_shape(1), value.dtype) for value in node.outputs]
        if any(result.size for result in results):
            try:
                with np.errstate(all="ignore"):
                    node.op.forward(Call(NUMPY, arrays, results))
            except ValueError as error:  # NumPy rejects empty operands in many ways.
                message = f"{node.label}: its constant inputs do not fit ({error})"
                raise ModelError(message) from None
        for value, result in zip(node.outputs, results, strict=True):
            value.data = result
        return True
