"""Decides which of a graph's constants are trainable parameters.

A model file stores weights, attention masks, position tables and input normalization alike, as
constants. They are told apart by the operators that read them and by their values.
docs/reference/model-support.md states the rule for users.

Tensors are given by index, and a *slot* is a position among an operator's inputs. An operator's
definition (`op_def`) gives the *role* of a constant at each slot. BIAS is a layer's own bias input;
OFFSET and SCALE are operands of a separate element-wise sum or product (`is_arithmetic`).
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.ir import Graph, Operation, Tensor
from ..graph.ops import find_op_def, get_op_def
from ..graph.ops.activations import Softmax, computes_log_magnitude
from ..graph.ops.base import ParameterRole, ValueEffect, find_stored_tensor
from ..graph.storage import can_slice_rows, real_values, slice_rows
from ..graph.traversal import execution_order
from ..kernels.arrays import Array

WEIGHT_ROLES = (
    ParameterRole.FILTER,
    ParameterRole.DEPTHWISE_FILTER,
    ParameterRole.MATRIX,
    ParameterRole.EMBEDDING,
)
"""The roles of a layer's main weights, as opposed to biases, scales and slopes."""

_VALUE_PRESERVING_EFFECTS = (
    ValueEffect.COPY,
    ValueEffect.RESHAPE,
    ValueEffect.ENCODE,
    ValueEffect.DECODE,
)
_MASK_THRESHOLD = -1e4  # A constant with a value this low is an additive mask.
# Of a larger embedding table only the first rows are decoded, to save time and memory.
_MAX_INSPECTED_ELEMENTS = 1 << 22
_NUM_INSPECTED_ROWS = 1024


class ConstantUse(NamedTuple):
    """An operator input at which a constant is read."""

    operation: Operation
    slot: int


@dataclass(frozen=True, eq=False)
class Parameter:
    """A trainable array: the tensor that stores it, its role and the inputs that read it.

    Converters deduplicate equal constants, such as the all-zero biases of two layers, so several
    independent parameters may share one tensor.
    """

    tensor: int
    role: ParameterRole
    uses: tuple[ConstantUse, ...]
    needs_split: bool = False  # The tensor has unrelated uses, so it must be copied to train.

    @property
    def is_tied(self) -> bool:
        """Whether several operator inputs share this parameter, as with tied embeddings."""
        return len(self.uses) > 1


@dataclass(frozen=True)
class ClassifiedConstants:
    """A graph's real-valued constants, divided into parameters and non-trainable constants."""

    parameters: list[Parameter]  # In the order of their first use.
    non_trainable: dict[int, str]  # The constants that never train, each with the reason.
    escaping: set[int]  # The constants that go to an output, a variable or an unknown operator.


def classify_constants(graph: Graph) -> ClassifiedConstants:
    """Classify each real-valued constant of the graph as a parameter or as non-trainable."""
    dataflow = _Dataflow(graph)
    uses_by_constant: defaultdict[int, dict[Hashable, list[tuple[ConstantUse, ParameterRole]]]] = (
        defaultdict(dict)
    )
    reasons = {}
    for use, constant in dataflow.constant_uses():
        role_or_reason = dataflow.classify_use(use, constant)
        if isinstance(role_or_reason, str):
            reasons[constant] = role_or_reason
        else:
            key = dataflow.sharing_key(use, constant, role_or_reason)
            uses_by_constant[constant].setdefault(key, []).append((use, role_or_reason))
    escaping = dataflow.escaping_constants()
    reasons = dict.fromkeys(escaping, "passed on as it is") | reasons

    parameters = []
    for constant, uses_by_key in uses_by_constant.items():
        has_unrelated_uses = len(uses_by_key) > 1 or constant in reasons
        for key, uses_and_roles in uses_by_key.items():
            uses, roles = zip(*uses_and_roles, strict=True)
            # The uses with the key None keep the original tensor, so they never need a copy.
            needs_split = key is not None and has_unrelated_uses
            parameters.append(Parameter(constant, roles[0], uses, needs_split))
    parameters.sort(key=lambda p: (dataflow.position[p.uses[0].operation], p.uses[0].slot))
    non_trainable = {i: reason for i, reason in reasons.items() if i not in uses_by_constant}
    return ClassifiedConstants(parameters, non_trainable, escaping)


class _LayerPosition(NamedTuple):
    """A layer's place in the execution order, and its weights. Later layers compare greater."""

    position: int
    weights: int


class _Dataflow:
    """A dataflow analysis that records what each tensor is computed from."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        order = list(filter(find_op_def, execution_order(graph)))  # Without unknown operators.
        # A file may have several entry points (signatures), of which one is selected to train.
        active_signature_first = sorted(order, key=graph.entry_contains, reverse=True)
        self.position = {operation: i for i, operation in enumerate(active_signature_first)}
        # Maps each constant, and each copied, reshaped or converted form of it, to that constant.
        self._source_constant = {
            index: index
            for index, tensor in enumerate(graph.tensors)
            if tensor.data is not None and tensor.is_real and tensor.size and not tensor.variable
        }
        # Tensors that depend on the samples. They start as the inputs, the values that enter or
        # leave a loop or branch (`links`), and the recurrent state from the previous time step.
        self._activations = {*graph.inputs, *graph.links}
        for entry in graph.entries:
            self._activations.update(entry.inputs, (state.before for state in entry.states))
        self._spectra: set[int] = set()  # Tensors from a Fourier transform up to the first layer.
        self._filter_banks: set[Operation] = set()
        self._latest_layer: dict[int, _LayerPosition] = {}  # The last layer before each tensor.
        # Products of two activations, and what follows from them up to the next layer.
        self._attention_scores: set[int] = set()
        for operation in order:
            self._propagate(operation)
        self._before_softmax = _tensors_before_softmax(order)

    def constant_uses(self) -> Iterator[tuple[ConstantUse, int]]:
        """Yield each operator input that computes with a constant, and that constant."""
        for operation in self.position:
            if get_op_def(operation).reads_values and not self._forwards_constant(operation):
                for slot, index in enumerate(operation.inputs):
                    if index in self._source_constant:
                        yield ConstantUse(operation, slot), self._source_constant[index]

    def escaping_constants(self) -> set[int]:
        """Return the constants that go to an output, a variable or an unknown operator."""
        sinks: set[int] = set()
        for entry in self._graph.entries:
            sinks.update(entry.outputs, (state.after for state in entry.states))
        for operation in self._graph.operations:
            if not find_op_def(operation):
                sinks.update(operation.inputs)
        return {self._source_constant[index] for index in sinks.intersection(self._source_constant)}

    def classify_use(self, use: ConstantUse, constant: int) -> ParameterRole | str:
        """Return the constant's role at this use or, if it must not train, the reason as text."""
        tensor = self._graph.tensors[constant]
        op_def = get_op_def(use.operation)
        role = op_def.roles.get(use.slot)
        if use.operation in self._filter_banks:
            return "filter bank"
        if tensor.size == 1 and (role is None or op_def.is_arithmetic or not tensor.shape):
            return role if role is ParameterRole.BIAS else "scalar"
        if role is None:
            return f"operand of {op_def.name}"
        if not op_def.is_arithmetic and role is not ParameterRole.EMBEDDING:
            return role
        values = _values_to_inspect(tensor, role)
        if _is_mask(values, role):
            return "mask"
        if _is_sinusoidal_table(values) or (
            role is ParameterRole.SCALE and _is_rotary_table(values)
        ):
            return "position table"
        if not op_def.is_arithmetic:
            return role
        output = use.operation.outputs[0]
        if output not in self._latest_layer:  # No layer comes before this operator.
            return "input normalisation" if output in self._activations else "constant expression"
        if output in self._attention_scores and output in self._before_softmax:
            return "attention mask"
        return role

    def sharing_key(self, use: ConstantUse, constant: int, role: ParameterRole) -> Hashable:
        """Return a key that is equal for those uses of a constant that form one parameter.

        Converters store equal constants once, so the untrained biases of unrelated layers may be
        one tensor. A constant looks untrained if all its values are equal, or are 0 and 1 as in an
        LSTM's bias. Its uses then share a key only if they have the same operator type and slot,
        and belong to or follow a layer with the same weights.

        All other uses get None, and stay tied: those of main weights, of constants with other
        values, and of constants that are read through a reshape or a copy.
        """
        operation, slot = use
        if (
            role in WEIGHT_ROLES
            or find_stored_tensor(self._graph, operation.inputs[slot]) != constant
        ):
            return None
        values = real_values(self._graph.tensors[constant])
        if values.min() != values.max() and not np.isin(values, (0, 1)).all():
            return None
        layer = self._latest_layer.get(operation.outputs[0])
        return operation.kind, slot, layer.weights if layer else operation

    def _propagate(self, operation: Operation) -> None:
        """Record the facts about an operator's outputs that follow from those about its inputs."""
        inputs, outputs = operation.inputs, operation.outputs
        if self._forwards_constant(operation):
            if inputs[0] in self._source_constant:
                constant = self._source_constant[inputs[0]]
                self._source_constant.update(dict.fromkeys(outputs, constant))
            return
        if not get_op_def(operation).reads_values or self._activations.isdisjoint(inputs):
            return
        self._activations.update(outputs)
        weights = self._constant_weights(operation)
        layers = self._layers_before(operation)
        is_complex = any(self._graph.tensors[index].dtype.kind == "c" for index in outputs)
        if not layers and weights is not None and self._feeds_log_magnitude(operation):
            self._filter_banks.add(operation)
            return
        if not layers and (is_complex or self._spectra.intersection(inputs)):
            self._spectra.update(outputs)
            if weights is not None and _is_filter_bank(real_values(self._graph.tensors[weights])):
                self._filter_banks.add(operation)
                return
        if weights is not None:
            layers.append(_LayerPosition(self.position[operation], weights))
        elif _is_matmul(operation) or self._attention_scores.intersection(inputs):
            self._attention_scores.update(outputs)
        if layers:
            self._latest_layer.update(dict.fromkeys(outputs, max(layers)))

    def _feeds_log_magnitude(self, layer: Operation) -> bool:
        """Return whether a layer's results reach the next layer through an Abs and a Log."""
        between: list[Operation] = []
        consumers = self._graph.consumers[layer.outputs[0]]
        while len(consumers) == 1:
            ((operation, _),) = consumers
            if get_op_def(operation).has_weights:
                return computes_log_magnitude(between)
            if not operation.outputs or operation.within is not None:
                break
            between.append(operation)
            consumers = self._graph.consumers[operation.outputs[0]]
        return False

    def _forwards_constant(self, operation: Operation) -> bool:
        """Return whether the operator only copies, reshapes or converts constants."""
        preserves_values = get_op_def(operation).effect in _VALUE_PRESERVING_EFFECTS
        return preserves_values and self._activations.isdisjoint(operation.inputs)

    def _constant_weights(self, operation: Operation) -> int | None:
        """Return the constant that the operator reads as its weights, if there is one."""
        for slot, role in get_op_def(operation).roles.items():
            if role in WEIGHT_ROLES and operation.input(slot) in self._source_constant:
                return self._source_constant[operation.input(slot)]
        return None

    def _layers_before(self, operation: Operation) -> list[_LayerPosition]:
        """Return the last layer before each of the operator's inputs."""
        sources = list(operation.inputs)
        for index in operation.inputs:  # Also look across the boundary of a loop or branch.
            sources += self._graph.links.get(index, ())[:1]
        return [self._latest_layer[index] for index in sources if index in self._latest_layer]


def _tensors_before_softmax(order: list[Operation]) -> set[int]:
    """Return the tensors that reach a Softmax without passing through a matrix product."""
    tensors: set[int] = set()
    for operation in reversed(order):
        feeds_softmax = tensors.intersection(operation.outputs)
        if get_op_def(operation).build is Softmax or (feeds_softmax and not _is_matmul(operation)):
            tensors.update(operation.inputs)
    return tensors


def _values_to_inspect(tensor: Tensor, role: ParameterRole) -> Array:
    """Return the tensor's values, or only the first rows of a large embedding table."""
    if (
        role is ParameterRole.EMBEDDING
        and tensor.size > _MAX_INSPECTED_ELEMENTS
        and can_slice_rows(tensor)
    ):
        tensor = slice_rows(tensor, slice(_NUM_INSPECTED_ROWS))
    return real_values(tensor)


def _is_matmul(operation: Operation) -> bool:
    return ParameterRole.MATRIX in get_op_def(operation).roles.values()


def _is_mask(values: Array, role: ParameterRole) -> bool:
    """Return whether the values are an additive mask, or a multiplicative one of zeros and ones."""
    if not values.min() > _MASK_THRESHOLD:  # Also true for NaN.
        return True
    is_binary = values.min() == 0 and values.max() == 1 and np.isin(values, (0, 1)).all()
    return bool(is_binary) and role is not ParameterRole.OFFSET


def _is_filter_bank(values: Array) -> bool:
    """Return whether the values are non-negative and mostly zero, as a mel filter bank is.

    If a filter bank trained, the logarithm after it would receive negative sums.
    """
    return bool(values.min() >= 0 and np.count_nonzero(values) < values.size / 2)


def _is_sinusoidal_table(values: Array) -> bool:
    """Return whether the values look like a sinusoidal position encoding.

    In such a table position 0 has only zeros and ones, and position 1 starts with sin(1) or cos(1).
    """
    rows = np.abs(values.reshape(-1, values.shape[-1])[:2])
    if len(rows) < 2 or not np.isin(rows[0], (0, 1)).all():
        return False
    return bool(np.isclose(rows[1, 0], [math.sin(1), math.cos(1)], atol=1e-3).any())


def _is_rotary_table(values: Array) -> bool:
    """Return whether the values look like the factors of a rotary position embedding.

    Such a table spans several axes, stays within [-1, 1] and contains an exact 0 or 1.
    """
    if sum(size > 1 for size in values.shape) < 2 or values.min() == values.max():
        return False
    return bool(np.abs(values).max() <= 1 and np.isin(values, (0, 1)).any())
