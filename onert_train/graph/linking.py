"""Joins a file's subgraphs into one graph, in which a shared parameter is one tensor.

Tensors and operators keep their order, a subgraph after the other. A called subgraph reads its
caller's tensors, and is copied for each further call. A variable becomes a chain of values.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from .ir import OMITTED, Entry, Graph, Operation, State, Tensor
from .ops import rule_of
from .ops.base import Effect
from .ops.control import ASSIGN, COPY, LINKED, READ, STATE, Branches, Loop, Subroutine, callees
from .ops.indexing import SCATTER
from .sharing import Place, Variable, accesses, equal_constants, variable_of
from .structure import execution_order
from .wiring import check_subgraphs


class Slot(NamedTuple):
    """An input of an operator in the file."""

    operator: Place
    slot: int


@dataclass(frozen=True, eq=False)
class Linked:
    """The graph, and where the file has its parts. Without such places, the two are the same."""

    graph: Graph
    subgraphs: Sequence[Graph]
    tensors: Mapping[int, Sequence[Place]] = field(default_factory=dict)
    operators: Mapping[int, Place] = field(default_factory=dict)  # Those with the file's inputs.
    slots: Mapping[tuple[int, int], Slot] = field(default_factory=dict)  # Inputs named elsewhere.
    copies: frozenset[int] = frozenset()  # Constants that the file gets once they change.


def link(subgraphs: Sequence[Graph], signatures: Mapping[str, int]) -> Linked:
    """`signatures` has each one's subgraph."""
    for name, number in signatures.items():
        if number >= len(subgraphs):
            raise ModelError(
                f"the signature '{name}' refers to subgraph {number}, but there are "
                f"{len(subgraphs)}"
            )
    names: dict[int, tuple[str, ...]] = {0: ()}
    for name, number in sorted(signatures.items(), key=lambda pair: pair[1]):
        names[number] = (*names.get(number, ()), name)
    starts = {callees(op)[0] for g in subgraphs for op in g.operations if op.kind == "CALL_ONCE"}
    check_subgraphs(subgraphs, sorted({*names, *starts.intersection(range(len(subgraphs)))}))
    first, *others = subgraphs
    if others or any(operation.kind in LINKED for operation in first.operations):
        linked = _Linker(subgraphs).link(names, sorted(starts))
    else:
        indices = frozenset(range(len(first.operations)))
        entry = Entry(names[0], first.inputs, first.outputs, (), indices)
        linked = Linked(replace(first, entry=entry, entries=(entry,)), subgraphs)
    if not linked.graph.inputs or not linked.graph.outputs:
        raise ModelError("the graph has no input or no output")
    return linked


def _combination(subgraphs: Sequence[Graph], scatter: Operation) -> str | None:
    """What its subgraph does with an old value and an update, if that is one step at most."""
    number = scatter.options.get("update_computation_subgraph_index", 0)
    if not 0 <= number < len(subgraphs) or len((graph := subgraphs[number]).inputs) != 2:
        return None
    if not graph.operations:
        return "REPLACE" if graph.outputs == graph.inputs[1:] else None
    step, *others = graph.operations
    is_all = not others and sorted(step.inputs) == sorted(graph.inputs)
    is_plain = step.kind.startswith("STABLEHLO_") and step.outputs == graph.outputs
    return step.kind.removeprefix("STABLEHLO_") if is_all and is_plain else None


class _Scope(NamedTuple):
    depth: int
    control: int | None  # The index of the loop or branch.


@dataclass
class _Frame:
    """One call of a subgraph."""

    subgraph: int
    scope: _Scope
    is_first: bool
    tensors: dict[int, int]  # From the file's indices to the graph's.
    slots: Mapping[int, Slot]  # For a composite's inputs, where its operands are named.
    # LiteRT clears a called subgraph's state tensors at each call, but not between a loop's rounds.
    keeps_state: bool = True


_OUTSIDE = _Scope(0, None)


class _Linker:
    def __init__(self, subgraphs: Sequence[Graph]) -> None:
        self.subgraphs = subgraphs
        self.tensors = [tensor for graph in subgraphs for tensor in graph.tensors]
        self.first_tensor = [0, *accumulate(len(graph.tensors) for graph in subgraphs)]
        self.first_operator = [0, *accumulate(len(graph.operations) for graph in subgraphs)]
        self.operations: dict[int, Operation] = {}
        self.operator_count = self.first_operator[-1]
        self.called: set[int] = set()
        self.merged: dict[int, int] = {}  # From a constant to the equal one that stands for it.
        self.operators: dict[int, Place] = {}
        self.slots: dict[tuple[int, int], Slot] = {}
        self.links: dict[int, tuple[int, ...]] = {}
        self.scopes: dict[int, _Scope] = {}
        self.aliases: dict[int, str] = {}
        self.copies, self.pinned, self.varying = set[int](), set[int](), set[int]()
        self.handles: dict[int, Variable] = {}
        self.forms: dict[Variable, Tensor] = {}  # Each variable's type, shape and scale.
        self.values: dict[Variable, int] = {}  # And its value at this point.

    def link(self, names: Mapping[int, tuple[str, ...]], starts: Sequence[int]) -> Linked:
        self._merge_constants(starts)
        uses = {n: list(accesses(self.subgraphs, n)) for n in (*names, *starts)}
        for variable, value, _ in sorted(chain(*uses.values()), key=lambda use: use.writes):
            if value and variable not in self.forms:
                self.forms[variable] = replace(value, data=None, positions=None)
        self.called.update(names)
        for number in starts:
            self._call(number, [], _OUTSIDE)
        self._part_first_values()
        written = {n: dict.fromkeys(u.variable for u in uses[n] if u.writes) for n in names}
        first_values, common, entries = self.values, frozenset(self.operations), {}
        for number in names:
            self.values = dict(first_values)
            entries[number] = self._entry(number, names[number], written[number], common)
        for number in set(range(len(self.subgraphs))) - self.called:
            self._add_unused(number)
        graph = Graph(
            tuple(self.tensors),
            tuple(self.operations[index] for index in range(self.operator_count)),
            (),
            (),
            self.aliases,
            entries=tuple(entries.values()),
            links=self.links,
            pinned=frozenset(self.pinned),
        )
        usable = [n for n, entry in entries.items() if self._is_usable(entry)] or [0]
        # An entry that assigns what another only reads is the file's own training step.
        weights = {u.variable for n in usable for u in uses[n] if u.variable not in written[n]}
        usual = next((n for n in usable if weights.isdisjoint(written[n])), usable[0])
        # A language model's prefill signatures only fill its caches.
        if any(name.startswith("prefill") for name in names[usual]):
            usual = next((n for n in usable if "decode" in names[n]), usual)
        parts = self._places(), self.operators, self.slots, frozenset(self.copies)
        return Linked(graph.entered(entries[usual]), self.subgraphs, *parts)

    def _is_usable(self, entry: Entry) -> bool:
        is_readable = not any(self.tensors[index].unreadable for index in entry.inputs)
        return bool(entry.inputs and entry.outputs) and is_readable

    def _merge_constants(self, starts: Sequence[int]) -> None:
        """The first values of variables are nobody's twins, since the variables part ways."""
        graphs = {n: graph for n, graph in enumerate(self.subgraphs) if n not in starts}
        for places in equal_constants(graphs):
            first, *others = (self.first_tensor[subgraph] + number for subgraph, number in places)
            for index in others:
                self.merged[index] = first
                self.tensors[index] = replace(self.tensors[index], data=None, positions=None)

    def _part_first_values(self) -> None:
        """Converters give equal ones, such as zero biases, one tensor."""
        readers = Counter(index for op in self.operations.values() for index in op.inputs)
        for operation in list(self.operations.values()):
            index = operation.input(0)
            is_shared = operation.kind == ASSIGN and readers[index] > 1
            if is_shared and (tensor := self.tensors[index]).data is not None:
                self.copies.add(own := len(self.tensors))
                self.tensors.append(replace(tensor, name=f"{tensor.name}/{operation.index}"))
                self.operations[operation.index] = operation.with_input(0, own)

    def _places(self) -> dict[int, list[Place]]:
        places: dict[int, list[Place]] = {}
        for subgraph, graph in enumerate(self.subgraphs):
            for number in range(len(graph.tensors)):
                index = self.first_tensor[subgraph] + number
                places.setdefault(self.merged.get(index, index), []).append(Place(subgraph, number))
        return places

    def _entry(
        self,
        number: int,
        names: tuple[str, ...],
        written: Iterable[Variable],
        common: frozenset[int],
    ) -> Entry:
        graph, start, known = (
            self.subgraphs[number],
            self.first_tensor[number],
            len(self.operations),
        )
        inputs = tuple(start + index for index in graph.inputs)
        self.aliases.update({start + index: name for index, name in graph.aliases.items()})
        before = {variable: self._like(self._value(variable)) for variable in written}
        for variable, index in before.items():
            self._append(STATE, self._value(variable), index, _OUTSIDE)
        self.values.update(before)
        self.varying.update(inputs, before.values())
        outputs = self._run(_Frame(number, _OUTSIDE, True, {}, {}), inputs)
        states = tuple(State(index, self.values[variable]) for variable, index in before.items())
        own = common.union(list(self.operations)[known:])
        return Entry(names, inputs, tuple(outputs), states, own)

    def _add_unused(self, number: int) -> None:
        frame = _Frame(number, _OUTSIDE, True, {}, {})
        for operation in self.subgraphs[number].operations:
            linked = self._translated(frame, operation)
            self.operations[linked.index] = linked
            self.operators[linked.index] = Place(number, operation.index)

    def _like(self, index: int, scope: _Scope = _OUTSIDE) -> int:
        """A new tensor of that one's form, without a value."""
        self.tensors.append(replace(self.tensors[index], data=None, positions=None, variable=False))
        self.scopes[len(self.tensors) - 1] = scope
        return len(self.tensors) - 1

    def _value(self, variable: Variable) -> int:
        if variable not in self.values:  # It starts with zeros.
            form = self.forms.get(variable) or Tensor("", (), np.dtype(np.float32))
            self.values[variable] = len(self.tensors)
            self.tensors.append(replace(form, variable=True))
        return self.values[variable]

    def _tensor(self, frame: _Frame, number: int) -> int:
        if number != OMITTED and number not in frame.tensors:
            index = self.first_tensor[frame.subgraph] + number
            tensor = self.subgraphs[frame.subgraph].tensors[number]
            is_common = frame.is_first or tensor.data is not None or tensor.variable
            frame.tensors[number] = (
                self.merged.get(index, index) if is_common else self._like(index)
            )
        return frame.tensors.get(number, OMITTED)

    def _translated(self, frame: _Frame, operation: Operation) -> Operation:
        index = self.first_operator[frame.subgraph] + operation.index
        if not frame.is_first:
            index, self.operator_count = self.operator_count, self.operator_count + 1
        inputs, outputs = (
            tuple(self._tensor(frame, number) for number in side)
            for side in (operation.inputs, operation.outputs)
        )
        if operation.kind == SCATTER:
            combines = _combination(self.subgraphs, operation)
            operation = replace(operation, options={**operation.options, "combines": combines})
        return replace(operation, index=index, inputs=inputs, outputs=outputs)

    def _add(self, operation: Operation, scope: _Scope | None = None) -> None:
        """What is the same in each round of a loop stands outside it."""
        scopes = (self.scopes.get(index, _OUTSIDE) for index in operation.inputs)
        scope = scope or max(scopes, key=lambda scope: scope.depth, default=_OUTSIDE)
        self.operations[operation.index] = replace(operation, within=scope.control)
        self.scopes.update(dict.fromkeys(operation.outputs, scope))
        if self.varying.intersection(operation.inputs):
            self.varying.update(operation.outputs)

    def _append(self, kind: str, source: int, result: int, scope: _Scope | None = None) -> None:
        self._add(Operation(self.operator_count, kind, (source,), (result,)), scope)
        self.operator_count += 1
        if source in self.handles:
            self.handles[result] = self.handles[source]

    def _call(
        self,
        number: int,
        operands: Sequence[int],
        scope: _Scope,
        slots: Sequence[Slot] = (),
        repeats: bool = False,
    ) -> list[int]:
        named = dict(zip(self.subgraphs[number].inputs, slots, strict=False))
        frame = _Frame(number, scope, number not in self.called, {}, named, repeats)
        self.called.add(number)
        results = self._run(frame, operands)
        self.pinned.update(operands)
        self.pinned.update(i for i in frame.tensors.values() if self.tensors[i].data is None)
        return results

    def _run(self, frame: _Frame, operands: Sequence[int]) -> list[int]:
        graph = self.subgraphs[frame.subgraph]
        frame.tensors.update(zip(graph.inputs, operands, strict=True))
        for filed in execution_order(graph):
            operation, rule = self._translated(frame, filed), rule_of(filed)
            place = Place(frame.subgraph, filed.index)
            slots = [frame.slots.get(n) or Slot(place, i) for i, n in enumerate(filed.inputs)]
            if rule.is_a(Loop):
                self._loop(operation, frame.scope)
            elif rule.is_a(Branches):
                self._branches(operation, frame.scope)
            elif rule.is_a(Subroutine):
                self._subroutine(operation, frame.scope, slots)
            elif filed.kind in (READ, ASSIGN):
                self._access(operation, slots)
            else:
                self.operators[operation.index] = place
                passed = (i for i, number in enumerate(filed.inputs) if number in frame.slots)
                self.slots.update({(operation.index, i): slots[i] for i in passed})
                self._plain(replace(operation, keeps_state=frame.keeps_state), frame.scope)
        return [self._tensor(frame, number) for number in graph.outputs]

    def _plain(self, operation: Operation, scope: _Scope) -> None:
        if operation.kind == "VAR_HANDLE":
            self.handles[operation.outputs[0]] = variable_of(operation)
        for variable in filter(None, map(self.handles.get, operation.inputs)):  # It may write it.
            self.values[variable] = self._like(self._value(variable))
            operation = replace(operation, outputs=(*operation.outputs, self.values[variable]))
        self._add(operation, None if self._may_run_ahead(operation) else scope)

    def _may_run_ahead(self, operation: Operation) -> bool:
        """Of its loop. A sample that takes no round may have values on which it would fail."""
        rule, (_, *others) = rule_of(operation), operation.inputs or (OMITTED,)
        if operation.keeps_state and any(self.tensors[i].variable for i in others if i != OMITTED):
            return False
        only_moves = rule.effect is not Effect.COMPUTE and self.varying.isdisjoint(others)
        is_safe = only_moves or rule.has_weights or not rule.reads_values
        return is_safe or self.varying.isdisjoint(operation.inputs)

    def _access(self, operation: Operation, slots: Sequence[Slot]) -> None:
        if (variable := self.handles.get(operation.inputs[0])) not in self.forms:
            raise ModelError("a variable's handle changes in a loop")
        assert variable is not None
        if operation.kind == READ:
            self._add(replace(operation, inputs=(self._value(variable),)))
            return
        self.values[variable] = len(self.tensors)
        self.tensors.append(self.forms[variable])
        self.slots[operation.index, 0] = slots[1]
        self._add(replace(operation, inputs=operation.inputs[1:], outputs=(self.values[variable],)))

    def _subroutine(self, operation: Operation, scope: _Scope, slots: Sequence[Slot]) -> None:
        results = self._call(callees(operation)[0], operation.inputs, scope, slots)
        self._add(replace(operation, inputs=(results[0],), outputs=operation.outputs[:1]))
        for result, output in zip(results[1:], operation.outputs[1:], strict=True):
            self._append(COPY, result, output)

    def _written_in(self, bodies: Sequence[int], operands: Sequence[int]) -> list[Variable]:
        handles = [self.handles.get(index) for index in operands]
        uses = (use for number in bodies for use in accesses(self.subgraphs, number, handles))
        return list(dict.fromkeys(use.variable for use in uses if use.writes))

    def _inside(self, operands: Sequence[int], scope: _Scope) -> list[int]:
        inside = [self._like(index, scope) for index in operands]
        self.varying.update(inside)
        self.pinned.update(operands)
        self.handles.update(
            {
                new: self.handles[old]
                for new, old in zip(inside, operands, strict=True)
                if old in self.handles
            }
        )
        return inside

    def _loop(self, operation: Operation, outer: _Scope) -> None:
        scope, (test, body) = _Scope(outer.depth + 1, operation.index), callees(operation)
        ends = zip(self.subgraphs[body].inputs, self.subgraphs[body].outputs, strict=True)
        changing = [slot for slot, (start, end) in enumerate(ends) if start != end] or [0]
        variables = self._written_in([body], operation.inputs)
        if self._written_in([test], operation.inputs):
            raise ModelError("the condition of a loop assigns a variable, which is not supported")
        first = [*(operation.inputs[slot] for slot in changing), *map(self._value, variables)]
        inside = self._inside(first, scope)
        seen = dict(enumerate(operation.inputs)) | dict(zip(changing, inside, strict=False))
        self.values.update(zip(variables, inside[len(changing) :], strict=True))
        (condition,) = self._call(test, list(seen.values()), scope, repeats=True)
        results = self._call(body, list(seen.values()), scope, repeats=True)
        after = [*(results[slot] for slot in changing), *map(self._value, variables)]
        outputs = self._close(
            operation, changing, variables, outer, inside, condition, first, after
        )
        for output, within, *sources in zip(outputs, inside, first, after, strict=True):
            self.links[output], self.links[within] = (condition, within), tuple(sources)
            if within in self.handles:
                self.handles[output] = self.handles[within]
        for slot in (slot for slot in seen if slot not in changing):
            self._append(COPY, operation.inputs[slot], operation.outputs[slot])

    def _branches(self, operation: Operation, outer: _Scope) -> None:
        """Constants are passed as they are, and so stay parameters."""
        scope, (condition, *operands) = _Scope(outer.depth + 1, operation.index), operation.inputs
        variables = self._written_in(callees(operation), operands)
        for variable in variables:
            self._value(variable)
        first = [i for i in dict.fromkeys((*operands, *self.values.values())) if i in self.varying]
        inside, before, results = self._inside(first, scope), self.values, list[int]()
        seen = dict(zip(first, inside, strict=True))
        for body in callees(operation):
            self.values = {variable: seen.get(index, index) for variable, index in before.items()}
            results += self._call(body, [seen.get(index, index) for index in operands], scope)
            results += map(self._value, variables)
        self.values, kept = before, range(len(operation.outputs))
        outputs = self._close(operation, kept, variables, outer, inside, condition, first, results)
        self.links.update({within: (operand,) for operand, within in seen.items()})
        for position, output in enumerate(outputs):
            self.links[output] = (condition, *results[position :: len(outputs)])

    def _close(
        self,
        operation: Operation,
        slots: Iterable[int],
        variables: Sequence[Variable],
        scope: _Scope,
        inside: Sequence[int],
        condition: int,
        operands: Sequence[int],
        results: Sequence[int],
    ) -> Sequence[int]:
        """Adds the loop or branch itself. Returns its outputs at `slots`, and for the variables."""
        self.values.update({variable: self._like(self._value(variable)) for variable in variables})
        outputs = (*(operation.outputs[slot] for slot in slots), *map(self._value, variables))
        inputs, options = (condition, *operands, *results), {"inside": tuple(inside)}
        options |= operation.options
        self._add(replace(operation, inputs=inputs, outputs=outputs, options=options), scope)
        return outputs
