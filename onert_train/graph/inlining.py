"""Inlines a file's subgraphs into one graph, in which a shared parameter is one tensor.

Tensors and operators keep their order, one subgraph after another. A called subgraph reads its
caller's tensors directly, and is copied for each further call. Resource variables are converted to
static single assignment (SSA) form: each assignment creates a new tensor.

A subgraph `number` is its index in the file, and a `local` index counts within one subgraph. An
*entry* (point) is a subgraph that applications run, and a *slot* is a position in an operator's
inputs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from .ir import OMITTED, EntryPoint, Graph, Operation, RecurrentState, Tensor
from .ops import get_op_def
from .ops.base import ValueEffect
from .ops.control_flow import (
    ASSIGN,
    COPY,
    INLINED_KINDS,
    READ,
    STATE,
    Branches,
    Loop,
    Subroutine,
    callees,
)
from .ops.indexing import SCATTER
from .sharing import Access, FileLocation, Variable, equal_constants, find_accesses, variable_of
from .traversal import execution_order
from .validation import check_subgraphs


class FileSlot(NamedTuple):
    """An input slot of an operator in the file."""

    operator: FileLocation
    slot: int


@dataclass(frozen=True, eq=False)
class InlinedGraph:
    """An inlined graph, with the location in the file of each of its parts.

    The mappings are empty if there was nothing to inline, so that the indices are the file's.
    """

    graph: Graph
    subgraphs: Sequence[Graph]
    # A tensor has several locations if it replaces equal constants of several subgraphs.
    tensors: Mapping[int, Sequence[FileLocation]] = field(default_factory=dict)
    # The operations that have the same input slots as in the file.
    operators: Mapping[int, FileLocation] = field(default_factory=dict)
    # By (operation, slot), the inputs that the file lists elsewhere, such as at a call.
    slots: Mapping[tuple[int, int], FileSlot] = field(default_factory=dict)
    # Copies of shared constants. One is added to the file only if it changes.
    copies: frozenset[int] = frozenset()


def inline_subgraphs(subgraphs: Sequence[Graph], signatures: Mapping[str, int]) -> InlinedGraph:
    """Validate the subgraphs and inline them. `signatures` maps a name to its subgraph."""
    for name, number in signatures.items():
        if number >= len(subgraphs):
            raise ModelError(
                f"the signature '{name}' refers to subgraph {number}, but there are "
                f"{len(subgraphs)}"
            )
    # The signature names of each entry point. Subgraph 0 is one even without a signature.
    names: dict[int, tuple[str, ...]] = {0: ()}
    for name, number in sorted(signatures.items(), key=lambda pair: pair[1]):
        names[number] = (*names.get(number, ()), name)
    initializers = {
        callees(op)[0] for graph in subgraphs for op in graph.operations if op.kind == "CALL_ONCE"
    }
    check_subgraphs(subgraphs, sorted({*names, *initializers.intersection(range(len(subgraphs)))}))
    first, *others = subgraphs
    if others or any(operation.kind in INLINED_KINDS for operation in first.operations):
        inlined = _Inliner(subgraphs).inline(names, sorted(initializers))
    else:
        indices = frozenset(range(len(first.operations)))
        entry = EntryPoint(names[0], first.inputs, first.outputs, (), indices)
        inlined = InlinedGraph(replace(first, entry=entry, entries=(entry,)), subgraphs)
    if not inlined.graph.inputs or not inlined.graph.outputs:
        raise ModelError("the graph has no input or no output")
    return inlined


def _scatter_combiner(subgraphs: Sequence[Graph], scatter: Operation) -> str | None:
    """Return how a scatter's subgraph combines an old value with an update, such as "ADD".

    Return None unless the subgraph is one StableHLO operator, or just returns the update.
    """
    number: int = scatter.options.get("update_computation_subgraph_index", 0)
    if not 0 <= number < len(subgraphs) or len(subgraphs[number].inputs) != 2:
        return None
    graph = subgraphs[number]
    if not graph.operations:
        return "REPLACE" if graph.outputs == graph.inputs[1:] else None
    combiner = graph.operations[0]
    if len(graph.operations) > 1 or not combiner.kind.startswith("STABLEHLO_"):
        return None
    if sorted(combiner.inputs) != sorted(graph.inputs) or combiner.outputs != graph.outputs:
        return None
    return combiner.kind.removeprefix("STABLEHLO_")


class _Scope(NamedTuple):
    """The innermost loop or branch around an operation, and its nesting depth."""

    depth: int
    control: int | None  # The index of the loop or branch operation.


@dataclass
class _Frame:
    """The state of one call of a subgraph while it is inlined."""

    subgraph: int
    scope: _Scope
    is_first_call: bool  # The first call uses the subgraph's own indices; later ones get copies.
    # From local indices to those of the inlined graph.
    tensors: dict[int, int] = field(default_factory=dict)
    # For each input of a called subgraph, the caller's slot.
    slots: Mapping[int, FileSlot] = field(default_factory=dict)
    # LiteRT clears a called subgraph's state tensors at each call, but not between iterations.
    keeps_state: bool = True


_TOP_LEVEL = _Scope(0, None)


def _written_variables(uses: Iterable[Access]) -> list[Variable]:
    return list(dict.fromkeys(use.variable for use in uses if use.writes))


class _Inliner:
    """Builds the inlined graph by walking each entry point's operations in execution order."""

    def __init__(self, subgraphs: Sequence[Graph]) -> None:
        self.subgraphs = subgraphs
        self.tensors = [tensor for graph in subgraphs for tensor in graph.tensors]
        # The index in the inlined graph of each subgraph's first tensor and first operator.
        self.first_tensor = [0, *accumulate(len(graph.tensors) for graph in subgraphs)]
        self.first_operator = [0, *accumulate(len(graph.operations) for graph in subgraphs)]
        self.operations: dict[int, Operation] = {}
        self.operator_count = self.first_operator[-1]
        self.called: set[int] = set()  # Subgraphs that have been inlined at least once.
        self.merged: dict[int, int] = {}  # From a constant to the equal one that replaces it.
        self.scopes: dict[int, _Scope] = {}  # By tensor.
        self.varying: set[int] = set()  # Tensors that depend on an input, a state or an iteration.
        self.handles: dict[int, Variable] = {}  # The variable behind each resource handle tensor.
        self.templates: dict[Variable, Tensor] = {}  # Each variable's type, shape and quantization.
        self.values: dict[Variable, int] = {}  # The tensor with each variable's current value.
        # These three become the fields of the same names in `InlinedGraph`.
        self.operators: dict[int, FileLocation] = {}
        self.slots: dict[tuple[int, int], FileSlot] = {}
        self.copies: set[int] = set()
        # For each tensor that enters or leaves a loop or branch, the tensors that it depends on.
        self.links: dict[int, tuple[int, ...]] = {}
        self.aliases: dict[int, str] = {}  # The names that the signatures give to tensors.
        # Tensors whose shape and quantization must not change, because a subgraph relies on them.
        self.pinned: set[int] = set()

    def inline(
        self, names: Mapping[int, tuple[str, ...]], initializers: Sequence[int]
    ) -> InlinedGraph:
        """Inline the CALL_ONCE `initializers`, and then each entry point.

        `names` maps the subgraph of each entry point to the names of its signatures.
        """
        self._merge_constants(initializers)
        uses = {n: list(find_accesses(self.subgraphs, n)) for n in (*names, *initializers)}
        # Take each template from a read if there is one: reads sort before writes.
        for variable, value, _ in sorted(chain(*uses.values()), key=lambda use: use.writes):
            if value and variable not in self.templates:
                # Drop the values: `data` and, for a sparse tensor, their `positions`.
                self.templates[variable] = replace(value, data=None, positions=None)
        self.called.update(names)
        for number in initializers:
            self._inline_call(number, [], _TOP_LEVEL)
        self._unshare_initial_values()

        initial_values = self.values
        initializer_ops = frozenset(self.operations)
        entries = {}
        for number in names:
            self.values = dict(initial_values)
            written = _written_variables(uses[number])
            entries[number] = self._inline_entry(number, names[number], written, initializer_ops)
        for number in set(range(len(self.subgraphs))) - self.called:
            self._add_unused(number)

        graph = Graph(
            tuple(self.tensors),
            tuple(self.operations[index] for index in range(self.operator_count)),
            inputs=(),
            outputs=(),
            aliases=self.aliases,
            entries=tuple(entries.values()),
            links=self.links,
            pinned=frozenset(self.pinned),
        )
        return InlinedGraph(
            graph.with_entry(self._default_entry(entries, uses)),
            self.subgraphs,
            self._tensor_locations(),
            self.operators,
            self.slots,
            frozenset(self.copies),
        )

    def _default_entry(
        self, entries: Mapping[int, EntryPoint], uses: Mapping[int, Sequence[Access]]
    ) -> EntryPoint:
        """Return the entry point to use if the user names no signature."""
        usable = [number for number, entry in entries.items() if self._is_usable(entry)] or [0]
        written = {number: set(_written_variables(uses[number])) for number in usable}
        weights: set[Variable] = set()
        for number in usable:
            weights |= {use.variable for use in uses[number]} - written[number]
        # An entry point that assigns what another only reads is the file's own training step.
        default = next((n for n in usable if weights.isdisjoint(written[n])), usable[0])
        # A language model's prefill signatures only fill its KV cache.
        if any(name.startswith("prefill") for name in entries[default].names):
            default = next((n for n in usable if "decode" in entries[n].names), default)
        return entries[default]

    def _is_usable(self, entry: EntryPoint) -> bool:
        """Return whether the entry point has inputs and outputs, and its inputs can be fed."""
        is_readable = not any(self.tensors[index].unreadable for index in entry.inputs)
        return bool(entry.inputs and entry.outputs) and is_readable

    def _merge_constants(self, initializers: Sequence[int]) -> None:
        """Replace constants that are equal across subgraphs by one tensor.

        Initial values of variables are left out, because the variables diverge later.
        """
        graphs = {n: graph for n, graph in enumerate(self.subgraphs) if n not in initializers}
        for places in equal_constants(graphs):
            first, *others = (self.first_tensor[subgraph] + local for subgraph, local in places)
            for index in others:
                self.merged[index] = first
                self.tensors[index] = replace(self.tensors[index], data=None, positions=None)

    def _unshare_initial_values(self) -> None:
        """Give each variable its own initial value. Converters share equal ones, such as zeros."""
        readers = Counter(index for op in self.operations.values() for index in op.inputs)
        for operation in list(self.operations.values()):
            index = operation.input(0)
            is_shared = operation.kind == ASSIGN and readers[index] > 1
            if is_shared and (tensor := self.tensors[index]).data is not None:
                copy = len(self.tensors)
                self.copies.add(copy)
                self.tensors.append(replace(tensor, name=f"{tensor.name}/{operation.index}"))
                self.operations[operation.index] = operation.with_input(0, copy)

    def _tensor_locations(self) -> dict[int, list[FileLocation]]:
        """Map each tensor to the tensors of the file that it represents."""
        places: dict[int, list[FileLocation]] = {}
        for subgraph, graph in enumerate(self.subgraphs):
            for local in range(len(graph.tensors)):
                index = self.first_tensor[subgraph] + local
                places.setdefault(self.merged.get(index, index), []).append(
                    FileLocation(subgraph, local)
                )
        return places

    def _inline_entry(
        self,
        number: int,
        names: tuple[str, ...],
        written: Iterable[Variable],
        initializer_ops: frozenset[int],
    ) -> EntryPoint:
        """Inline one entry point. The variables that it writes become its recurrent states.

        A recurrent state is a pair of tensors: the variable's value before a run, and after it.
        """
        graph = self.subgraphs[number]
        start = self.first_tensor[number]
        num_earlier = len(self.operations)
        inputs = tuple(start + index for index in graph.inputs)
        self.aliases.update({start + index: name for index, name in graph.aliases.items()})
        before = {
            variable: self._add_tensor_like(self._current_value(variable)) for variable in written
        }
        for variable, index in before.items():
            # STATE gives the initial value in the first run; later runs get the previous result.
            self._add_unary(STATE, self._current_value(variable), index, _TOP_LEVEL)
        self.values.update(before)
        self.varying.update(inputs, before.values())
        outputs = self._inline_body(_Frame(number, _TOP_LEVEL, is_first_call=True), inputs)
        states = tuple(
            RecurrentState(index, self.values[variable]) for variable, index in before.items()
        )
        operations = initializer_ops.union(list(self.operations)[num_earlier:])
        return EntryPoint(names, inputs, tuple(outputs), states, operations)

    def _add_unused(self, number: int) -> None:
        """Add the operations of a subgraph that nothing calls, so that no index is missing."""
        frame = _Frame(number, _TOP_LEVEL, is_first_call=True)
        for operation in self.subgraphs[number].operations:
            inlined = self._map_operation(frame, operation)
            self.operations[inlined.index] = inlined
            self.operators[inlined.index] = FileLocation(number, operation.index)

    def _add_tensor_like(self, index: int, scope: _Scope = _TOP_LEVEL) -> int:
        """Add a tensor with the type and shape of tensor `index` but no data. Return its index."""
        self.tensors.append(replace(self.tensors[index], data=None, positions=None, variable=False))
        self.scopes[len(self.tensors) - 1] = scope
        return len(self.tensors) - 1

    def _current_value(self, variable: Variable) -> int:
        """Return the tensor with the variable's current value. An unassigned one is all zeros."""
        if variable not in self.values:
            template = self.templates.get(variable) or Tensor("", (), np.dtype(np.float32))
            self.values[variable] = len(self.tensors)
            self.tensors.append(replace(template, variable=True))
        return self.values[variable]

    def _map_tensor(self, frame: _Frame, local: int) -> int:
        """Return the index in the inlined graph of a subgraph's tensor, for this call."""
        if local != OMITTED and local not in frame.tensors:
            index = self.first_tensor[frame.subgraph] + local
            tensor = self.subgraphs[frame.subgraph].tensors[local]
            keeps_index = frame.is_first_call or tensor.data is not None or tensor.variable
            frame.tensors[local] = (
                self.merged.get(index, index) if keeps_index else self._add_tensor_like(index)
            )
        return frame.tensors.get(local, OMITTED)

    def _map_operation(self, frame: _Frame, operation: Operation) -> Operation:
        """Return a subgraph's operation with the indices of the inlined graph."""
        index = self.first_operator[frame.subgraph] + operation.index
        if not frame.is_first_call:
            index = self.operator_count
            self.operator_count += 1
        inputs = tuple(self._map_tensor(frame, local) for local in operation.inputs)
        outputs = tuple(self._map_tensor(frame, local) for local in operation.outputs)
        if operation.kind == SCATTER:
            combines = _scatter_combiner(self.subgraphs, operation)
            operation = replace(operation, options={**operation.options, "combines": combines})
        return replace(operation, index=index, inputs=inputs, outputs=outputs)

    def _add(self, operation: Operation, scope: _Scope | None = None) -> None:
        """Add an operation to `scope`.

        The default is the innermost scope of its inputs, which hoists loop-invariant operations.
        """
        scopes = (self.scopes.get(index, _TOP_LEVEL) for index in operation.inputs)
        scope = scope or max(scopes, key=lambda scope: scope.depth, default=_TOP_LEVEL)
        self.operations[operation.index] = replace(operation, within=scope.control)
        self.scopes.update(dict.fromkeys(operation.outputs, scope))
        if self.varying.intersection(operation.inputs):
            self.varying.update(operation.outputs)

    def _add_unary(self, kind: str, source: int, result: int, scope: _Scope | None = None) -> None:
        """Add a new operation with one input and one output."""
        self._add(Operation(self.operator_count, kind, (source,), (result,)), scope)
        self.operator_count += 1
        if source in self.handles:
            self.handles[result] = self.handles[source]

    def _inline_call(
        self,
        number: int,
        operands: Sequence[int],
        scope: _Scope,
        slots: Sequence[FileSlot] = (),
        in_loop: bool = False,
    ) -> list[int]:
        """Inline one call of a subgraph, and return its output tensors."""
        caller_slots = dict(zip(self.subgraphs[number].inputs, slots, strict=False))
        frame = _Frame(
            number,
            scope,
            is_first_call=number not in self.called,
            slots=caller_slots,
            keeps_state=in_loop,
        )
        self.called.add(number)
        results = self._inline_body(frame, operands)
        self.pinned.update(operands)
        self.pinned.update(i for i in frame.tensors.values() if self.tensors[i].data is None)
        return results

    def _inline_body(self, frame: _Frame, operands: Sequence[int]) -> list[int]:
        """Add the operations of the frame's subgraph, and return its output tensors."""
        graph = self.subgraphs[frame.subgraph]
        frame.tensors.update(zip(graph.inputs, operands, strict=True))
        for original in execution_order(graph):
            operation = self._map_operation(frame, original)
            op_def = get_op_def(original)
            place = FileLocation(frame.subgraph, original.index)
            slots = [
                frame.slots.get(local) or FileSlot(place, i)
                for i, local in enumerate(original.inputs)
            ]
            if op_def.is_a(Loop):
                self._inline_loop(operation, frame.scope)
            elif op_def.is_a(Branches):
                self._inline_branches(operation, frame.scope)
            elif op_def.is_a(Subroutine):
                self._inline_subroutine(operation, frame.scope, slots)
            elif original.kind in (READ, ASSIGN):
                self._add_variable_access(operation, slots)
            else:
                self.operators[operation.index] = place
                from_caller = (i for i, local in enumerate(original.inputs) if local in frame.slots)
                self.slots.update({(operation.index, i): slots[i] for i in from_caller})
                self._add_plain(replace(operation, keeps_state=frame.keeps_state), frame.scope)
        return [self._map_tensor(frame, local) for local in graph.outputs]

    def _add_plain(self, operation: Operation, scope: _Scope) -> None:
        """Add an operation that calls no subgraph.

        If it takes a variable's handle, as a custom operator may, nothing tells what it does to the
        variable. So it counts as a write, and gets an extra output for the variable's new value.
        """
        if operation.kind == "VAR_HANDLE":
            self.handles[operation.outputs[0]] = variable_of(operation)
        for variable in filter(None, map(self.handles.get, operation.inputs)):
            self.values[variable] = self._add_tensor_like(self._current_value(variable))
            operation = replace(operation, outputs=(*operation.outputs, self.values[variable]))
        self._add(operation, None if self._can_hoist(operation) else scope)

    def _can_hoist(self, operation: Operation) -> bool:
        """Return whether the operation may run before its enclosing loop or branch.

        A sample that never enters the body may have values on which the operation would fail.
        """
        op_def = get_op_def(operation)
        others = operation.inputs[1:]
        # An operation that updates a state tensor, such as an LSTM, must run in each iteration.
        if operation.keeps_state and any(self.tensors[i].variable for i in others if i != OMITTED):
            return False
        only_moves_data = op_def.effect is not ValueEffect.COMPUTE and self.varying.isdisjoint(
            others
        )
        # A convolution or matrix product accepts any values, unlike a lookup with a bad index.
        cannot_fail = only_moves_data or op_def.has_weights or not op_def.reads_values
        return cannot_fail or self.varying.isdisjoint(operation.inputs)

    def _add_variable_access(self, operation: Operation, slots: Sequence[FileSlot]) -> None:
        """Add a read or an assignment of a variable, with the handle replaced by a value."""
        if (variable := self.handles.get(operation.inputs[0])) not in self.templates:
            raise ModelError("a variable's handle changes in a loop")
        assert variable is not None
        if operation.kind == READ:
            self._add(replace(operation, inputs=(self._current_value(variable),)))
            return
        self.values[variable] = len(self.tensors)
        self.tensors.append(self.templates[variable])
        # Without the handle, the assigned value moves from the file's slot 1 to slot 0.
        self.slots[operation.index, 0] = slots[1]
        self._add(replace(operation, inputs=operation.inputs[1:], outputs=(self.values[variable],)))

    def _inline_subroutine(
        self, operation: Operation, scope: _Scope, slots: Sequence[FileSlot]
    ) -> None:
        """Inline a CALL or a composite. Its outputs become copies of the subgraph's outputs."""
        results = self._inline_call(callees(operation)[0], operation.inputs, scope, slots)
        self._add(replace(operation, inputs=(results[0],), outputs=operation.outputs[:1]))
        for result, output in zip(results[1:], operation.outputs[1:], strict=True):
            self._add_unary(COPY, result, output)

    def _variables_written_by(
        self, bodies: Sequence[int], operands: Sequence[int]
    ) -> list[Variable]:
        """Return the variables that these subgraphs assign when called with these operands."""
        handles = [self.handles.get(index) for index in operands]
        uses = (use for number in bodies for use in find_accesses(self.subgraphs, number, handles))
        return _written_variables(uses)

    def _add_body_arguments(self, operands: Sequence[int], scope: _Scope) -> list[int]:
        """Add and return the tensors through which a loop or branch body reads its operands."""
        arguments = [self._add_tensor_like(index, scope) for index in operands]
        self.varying.update(arguments)
        self.pinned.update(operands)
        for argument, operand in zip(arguments, operands, strict=True):
            if operand in self.handles:
                self.handles[argument] = self.handles[operand]
        return arguments

    def _inline_loop(self, operation: Operation, outer: _Scope) -> None:
        """Inline a WHILE. It carries the operands and the variables that its body changes."""
        scope = _Scope(outer.depth + 1, operation.index)
        test, body = callees(operation)
        ends = zip(self.subgraphs[body].inputs, self.subgraphs[body].outputs, strict=True)
        # The slots that the body changes, which are carried from one iteration to the next. If
        # there are none, slot 0 is carried anyway, so that the loop operation has an output.
        carried = [slot for slot, (start, end) in enumerate(ends) if start != end] or [0]
        variables = self._variables_written_by([body], operation.inputs)
        if self._variables_written_by([test], operation.inputs):
            raise ModelError("the condition of a loop assigns a variable, which is not supported")

        initial = [
            *(operation.inputs[slot] for slot in carried),
            *map(self._current_value, variables),
        ]
        arguments = self._add_body_arguments(initial, scope)
        body_inputs = list(operation.inputs)
        for slot, argument in zip(carried, arguments, strict=False):
            body_inputs[slot] = argument
        self.values.update(zip(variables, arguments[len(carried) :], strict=True))
        (condition,) = self._inline_call(test, body_inputs, scope, in_loop=True)
        results = self._inline_call(body, body_inputs, scope, in_loop=True)
        updated = [*(results[slot] for slot in carried), *map(self._current_value, variables)]

        outputs = self._add_control_op(
            operation, carried, variables, outer, arguments, condition, initial, updated
        )
        for output, argument, *sources in zip(outputs, arguments, initial, updated, strict=True):
            self.links[output] = (condition, argument)
            self.links[argument] = tuple(sources)
            if argument in self.handles:
                self.handles[output] = self.handles[argument]
        for slot, operand in enumerate(operation.inputs):
            if slot not in carried:
                self._add_unary(COPY, operand, operation.outputs[slot])

    def _inline_branches(self, operation: Operation, outer: _Scope) -> None:
        """Inline an IF or a CASE. Bodies read constants directly, so those stay parameters."""
        scope = _Scope(outer.depth + 1, operation.index)
        condition, *operands = operation.inputs
        variables = self._variables_written_by(callees(operation), operands)
        for variable in variables:
            self._current_value(variable)  # A branch that does not assign it passes this value on.
        before = self.values
        varying = [i for i in dict.fromkeys((*operands, *before.values())) if i in self.varying]
        arguments = self._add_body_arguments(varying, scope)
        argument_of = dict(zip(varying, arguments, strict=True))

        results: list[int] = []
        for body in callees(operation):
            self.values = {variable: argument_of.get(i, i) for variable, i in before.items()}
            results += self._inline_call(body, [argument_of.get(i, i) for i in operands], scope)
            results += map(self._current_value, variables)
        self.values = before

        slots = range(len(operation.outputs))
        outputs = self._add_control_op(
            operation, slots, variables, outer, arguments, condition, varying, results
        )
        self.links.update({argument: (operand,) for operand, argument in argument_of.items()})
        for position, output in enumerate(outputs):
            # `results` lists one body after another, so this takes the same output of each body.
            self.links[output] = (condition, *results[position :: len(outputs)])

    def _add_control_op(
        self,
        operation: Operation,
        slots: Iterable[int],
        variables: Sequence[Variable],
        scope: _Scope,
        arguments: Sequence[int],
        condition: int,
        operands: Sequence[int],
        results: Sequence[int],
    ) -> Sequence[int]:
        """Add the loop or branch operation itself, after the operations of its bodies.

        Its inputs are the condition, the `operands` from outside, and the bodies' `results`. The
        results are inputs because it makes its outputs from them: from those of the chosen branch
        or of the last iteration. Its option `inside` lists the `arguments`: for each operand, the
        tensor that stands for it in the bodies.

        Return its outputs: the original ones at `slots`, and then the variables' new values.
        """
        self.values.update(
            {
                variable: self._add_tensor_like(self._current_value(variable))
                for variable in variables
            }
        )
        outputs = (
            *(operation.outputs[slot] for slot in slots),
            *map(self._current_value, variables),
        )
        inputs = (condition, *operands, *results)
        options = {"inside": tuple(arguments), **operation.options}
        self._add(replace(operation, inputs=inputs, outputs=outputs, options=options), scope)
        return outputs
