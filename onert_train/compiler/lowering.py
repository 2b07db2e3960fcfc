"""Graph to Program. Time steps, and loops whose rounds can be counted ahead, are unrolled."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, show
from ..graph.limits import MAX_ITERATIONS, MAX_UNROLLED
from ..graph.ops import label, rule_of
from ..graph.ops.control import Control, Loop, wiring_of
from ..graph.ops.site import Site
from ..graph.structure import downstream_of, execution_order, upstream_of
from ..graph.value import Value, constant
from ..kernels.arrays import Array
from .bindings import Bindings, Timing
from .emitting import Emitter
from .per_sample import Compile, PerSampleBranches, PerSampleLoop, chosen_bodies
from .program import Node, Program, outputs_of
from .side_by_side import side_by_side


def lower(graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
    """Its inputs are the graph's, less the fixed ones. The open ranges follow its outputs."""
    lowering, wanted = Lowering(graph, bindings), [*outputs, *bindings.open_ranges]
    needed = upstream_of(graph, wanted)
    operations, decoder = lowering.operations(None, needed), bindings.decoder
    for index, embedder in decoder.embedders.items() if decoder else ():
        lowering.fill(
            index, lower(embedder, embedder.outputs, Bindings(float_type=bindings.float_type))
        )
    if timing := bindings.timing:
        are_stacked = [i in timing.stacked for i in outputs] + [True] * len(bindings.open_ranges)
        steps = [list(map(lowering.value, wanted)) for _ in lowering.steps(needed, timing)]
        results = [
            lowering.stacked(values, timing.batch) if is_stacked else values[-1]
            for is_stacked, *values in zip(are_stacked, *steps, strict=True)
        ]
    else:
        lowering.run(operations, needed)
        results = list(map(lowering.value, wanted))
    program = Program(lowering.nodes, lowering.inputs, results).pruned()
    return side_by_side(program, decoder) if decoder else program


class Lowering(Emitter):
    def __init__(self, graph: Graph, bindings: Bindings, order: Sequence[Operation] = ()) -> None:
        super().__init__(graph, bindings)
        self._order = order or execution_order(graph)
        self._within = defaultdict[int | None, list[Operation]](list)
        for operation in self._order:
            self._within[operation.within].append(operation)
        self._unrolled = 0
        self._repeats = 1  # How often the enclosing loops will still come to this point.

    def fill(self, index: int, front: Program) -> None:
        """Lets another program compute that input, and takes the other's input in its place."""
        (given,), (result,), shape = front.inputs, front.outputs, self.graph.tensors[index].shape
        self.nodes += front.nodes
        self.inputs[[value.tensor for value in self.inputs].index(index)] = given
        given.tensor, self.values[index] = index, self.rows.viewed(result, shape)

    def operations(self, control: Operation | None, needed: Collection[int]) -> list[Operation]:
        """Those that stand right in this loop or branch, or in none."""
        own = self._within[control.index if control else None]
        return [operation for operation in own if any(i in needed for i in operation.outputs)]

    def run(self, operations: Sequence[Operation], needed: Collection[int]) -> None:
        """Of a loop's values, only the `needed` tensors are computed."""
        for operation in operations:
            if not (rule := rule_of(operation)).is_a(Control):
                self.add(operation)
            elif rule.is_a(Loop):
                self._loop(operation, needed)
            else:
                self._branch(operation, needed)

    def _rounds(self, count: int, size: int, what: str) -> Iterator[int]:
        """The first one shows what all will take, with the loops in and around them."""
        outer = self._repeats
        for done in range(count):
            before, self._repeats = self._unrolled, outer * (count - done)
            self._unrolled += size
            yield done
            if before + (self._unrolled - before) * outer * (count - done) > MAX_UNROLLED:
                raise ModelError(f"{what} take more than the limit of {MAX_UNROLLED:,} operators")
        self._repeats = outer

    def steps(self, needed: Collection[int], timing: Timing) -> Iterator[None]:
        """Yields with the values of each time step."""
        graph, rows, frames = self.graph, self.rows, {}
        for index, shape in timing.frames.items():
            whole, lead = self.value(index), timing.batch if shape[:1] == (timing.batch,) else 1
            by_time = lead, timing.steps, whole.size // (lead * timing.steps)
            frames[index] = [
                rows.viewed(x, shape) for x in rows.apart(rows.viewed(whole, by_time), 1)
            ]
        states = [state for state in graph.states if state.before in needed]
        variables = (index for index in needed if graph.tensors[index].variable)
        starts = [*frames, *(state.before for state in states)]
        operations = self.operations(None, needed)
        again = self.operations(
            None, downstream_of(graph, [*starts, *variables]).intersection(needed)
        )
        again = [op for op in again if not set(op.outputs).intersection(starts)]
        for step in self._rounds(timing.steps, len(again), f"{timing.steps:,} time steps"):
            self.values.update({index: own[step] for index, own in frames.items()})
            self.run(again if step else operations, needed)
            yield
            self.values.update({before: self._fed_back(before, after) for before, after in states})

    def _fed_back(self, before: int, after: int) -> Value:
        old, new = self.held(before), self.value(after)
        if (old.size, old.dtype) != (new.size, new.dtype):
            raise ModelError(
                f"the state {self.graph.describe(before)} is {old.dtype} {show(old.shape)}, but "
                f"becomes {new.dtype} {show(new.shape)}"
            )
        return self.rows.viewed(new, old.shape)

    def stacked(self, steps: Sequence[Value], batch: int) -> Value:
        """With the time axis behind that of the samples."""
        shape = steps[0].shape
        axis = int(shape[:1] == (batch,))
        return self.rows.joined(steps, (*shape[:axis], len(steps), *shape[axis:]), axis)

    def _encloses(self, control: Operation, operation: Operation) -> bool:
        while operation.within not in (None, control.index):
            operation = self.graph.operations[operation.within or 0]
        return operation.within is not None

    def _part(
        self, control: Operation, results: Sequence[int], one_round: bool = True
    ) -> tuple[list[Operation], set[int]]:
        """What these tensors need of its bodies, as `run` takes it."""
        ends = wiring_of(control).inside if one_round else ()
        needed = upstream_of(self.graph, results, partial(self._encloses, control), False, ends)
        return self.operations(control, needed), needed

    def _loop(self, loop: Operation, needed: Collection[int]) -> None:
        condition, operands, inside, (results,) = wiring_of(loop)
        deciding = self._part(loop, [condition], one_round=False)[1]
        slots = [slot for slot, i in enumerate(inside) if i in needed or i in deciding]
        first = {inside[slot]: self.held(operands[slot]) for slot in slots}
        after = {inside[slot]: results[slot] for slot in slots}
        # The states of its layers last from round to round, and no longer.
        fresh = {index: self.held(index) for index in self._states(self._within[loop.index])}
        count = self._count(loop, first, {i: after[i] for i in after if i in deciding})
        self.values.update(fresh)
        if count is None:
            last = self._loop_per_sample(loop, first, after)
        else:
            body, last, outer = self._part(loop, list(after.values())), first, self.rows.rounds
            for _ in self._rounds(count, len(body[0]), f"{label(loop)}: its {count:,} rounds"):
                self.values.update(last)
                self.rows.rounds = count
                self.run(*body)
                last = {index: self.held(after[index]) for index in after}
            self.rows.rounds = outer
            self.values.update(fresh)
        for slot in slots:
            self._name(loop, loop.outputs[slot], last[inside[slot]])

    def _states(self, operations: Sequence[Operation]) -> set[int]:
        """The variable tensors that these may change."""
        inputs = (index for op in operations if op.keeps_state for index in op.inputs[1:])
        return {i for i in inputs if i != OMITTED and self.graph.tensors[i].variable}

    def _name(self, control: Operation, index: int, value: Value) -> None:
        declared = self.compute_type(self.graph.tensors[index])
        Site(label(control), [], {}, []).require(
            value.dtype == declared,
            f"it computes {value.dtype}, but {self.graph.describe(index)} is declared {declared}",
        )
        self.values[index] = self.rows.viewed(self.rows.whole(value), value.shape, control)
        self.values[index].tensor = index

    def _condition(self, control: Operation) -> Value:
        value = self.value(control.inputs[0])
        if value.size != 1 or value.dtype.kind not in (
            "b" if rule_of(control).is_a(Loop) else "bi"
        ):
            raise ModelError(
                f"{label(control)}: its condition is {value.dtype} {show(value.shape)}, and no "
                "single truth value"
            )
        return value

    def _count(
        self, loop: Operation, first: Mapping[int, Value], after: Mapping[int, int]
    ) -> int | None:
        """Its rounds, unless they depend on the samples. `after` has what the condition needs."""
        test, step = self._part(loop, loop.inputs[:1]), self._part(loop, list(after.values()))
        now = {index: first[index] for index in after}
        for count in range(MAX_ITERATIONS + 1):
            self.values.update(now)
            self.run(*test)
            if not (going := self._condition(loop)).is_constant:
                return None
            if not going.array.item():
                return count
            self.run(*step)
            earlier, now = now, {index: self.held(after[index]) for index in after}
            if all(_is_unchanged(earlier[index], now[index]) for index in now):
                raise ModelError(f"{label(loop)}: its condition always holds, so it never ends")
            self._unrolled += len(test[0]) + len(step[0])
            if self._unrolled > MAX_UNROLLED:
                break
        raise ModelError(
            f"{label(loop)}: it has not ended after {count:,} rounds; the limits are "
            f"{MAX_ITERATIONS:,} rounds and {MAX_UNROLLED:,} operators"
        )

    def _branch(self, branch: Operation, needed: Collection[int]) -> None:
        _, operands, inside, bodies = wiring_of(branch)
        slots = [slot for slot, index in enumerate(branch.outputs) if index in needed]
        if not slots:
            return
        bodies, condition = (
            [[body[slot] for slot in slots] for body in bodies],
            self._condition(branch),
        )
        given = {
            new: self.value(old) for new, old in zip(inside, operands, strict=True) if new in needed
        }
        if condition.is_constant:
            self.values.update(given)
            results = bodies[chosen_bodies(condition.array, len(bodies)).item()]
            self.run(*self._part(branch, results))
            values: Sequence[Value] = list(map(self.held, results))
        else:
            inputs, compile_part = self._compiler(branch, {}, given, [i for b in bodies for i in b])
            op = PerSampleBranches(label(branch), [compile_part(body, {}) for body in bodies])
            values = self._add_node(op, [*inputs, condition], branch)
        for slot, value in zip(slots, values, strict=True):
            self._name(branch, branch.outputs[slot], value)

    def _loop_per_sample(
        self, loop: Operation, first: Mapping[int, Value], after: Mapping[int, int]
    ) -> dict[int, Value]:
        first, results = {i: self.rows.whole(first[i]) for i in first}, list(after.values())
        inputs, compile_part = self._compiler(loop, first, {}, [loop.inputs[0], *results])
        within = partial(self._encloses, loop)
        static = [op.input(s) for op in self._order if within(op) for s in rule_of(op).static]
        shaping = upstream_of(
            self.graph, static, lambda op: within(op) and rule_of(op).reads_values
        )
        known = {
            slot: value.array
            for slot, (index, value) in enumerate(first.items())
            if index in shaping and value.is_constant and value.dtype.kind != "f"
        }
        test, body = partial(compile_part, loop.inputs[:1]), partial(compile_part, results)
        op = PerSampleLoop(label(loop), list(first.values()), known, test, body)
        return dict(zip(first, self._add_node(op, inputs, loop), strict=True))

    def _add_node(
        self, op: PerSampleLoop | PerSampleBranches, inputs: Sequence[Value], control: Operation
    ) -> Sequence[Value]:
        op.accumulates = range(len(inputs))
        self.nodes.append(Node(op, inputs, outputs_of(op, inputs), label(control), control))
        return self.nodes[-1].outputs

    def _compiler(
        self,
        control: Operation,
        carried: Mapping[int, Value],
        given: Mapping[int, Value],
        results: Sequence[int],
    ) -> tuple[list[Value], Compile]:
        """The values that its bodies read, `carried` first, and a maker of programs on them."""
        graph, bindings = self.graph, replace(self.bindings, open_ranges=())
        own = [op for op in self._order if self._encloses(control, op)]
        made = {i for op in (control, *own) for i in (*op.outputs, *op.options.get("inside", ()))}
        needed = sorted(self._part(control, results)[1] - made)
        if self._states(own).intersection(needed):
            site = Site(label(control), [], {}, [])
            site.support(False, "a layer with a state in a body that depends on the samples")
        outer = {**given, **{index: self.value(index) for index in needed}}
        inputs = {**carried, **{i: value for i, value in outer.items() if not value.is_constant}}
        order = self._order

        def compile_part(wanted: Sequence[int], known: Mapping[int, Array]) -> Program:
            """`known` has the contents of some inputs, by position."""
            part = Lowering(replace(graph, inputs=()), bindings, order)
            places = [
                Value(value.shape, value.dtype, value.varies or i in carried, place=position)
                for position, (i, value) in enumerate(inputs.items())
            ]
            values = [constant(known[p.place][0, ...]) if p.place in known else p for p in places]
            part.values = outer | dict(zip(inputs, values, strict=True))
            part.run(*part._part(control, wanted))
            outputs = list(map(part.value, wanted))
            return Program(part.nodes, places, outputs).pruned()

        return list(inputs.values()), compile_part


def _is_unchanged(old: Value, new: Value) -> bool:
    return old is new or (
        old.is_constant and new.is_constant and np.array_equal(old.array, new.array)
    )
