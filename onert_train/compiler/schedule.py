"""Program to Schedule: the forward steps, then the backward steps that the parameters need.

Every step writes new values, apart from sums into a gradient that is its own. Whether one may
take another's memory is left to the memory plan, which knows what is still needed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from ..graph.ops.activations import Bounds, Clamp
from ..graph.ops.base import OUTPUT
from ..graph.ops.decoding import Decode
from ..graph.ops.linear import Layer
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Shape
from . import steps
from .passes import Passes
from .program import Node, Program, origin_of, trained_dependents
from .steps import Phase, Schedule, Step


def build_schedule(
    program: Program,
    passes: Passes,
    seeds: Mapping[Value, Value] | None = None,
    segments: int = 1,
    is_thrifty: bool = False,
) -> Schedule:
    """`seeds` maps gradients that the forward pass computes, in a loss, to their values.

    With several `segments`, what stays inside one is dropped and computed again for its backward
    pass. That costs up to one more forward pass and saves most of the memory. A thrifty schedule
    does the same for what takes a single pass over values that stay anyway.
    """
    builder, decoded = _Builder(program, passes), _decoded_values(program)
    for node in program.nodes:
        if decoded.isdisjoint(node.outputs):
            builder.forward(node, "forward")
    outputs = [builder.available(value) for value in program.outputs]
    if seeds:
        for seed, value in seeds.items():
            builder.contribute(builder.producers[seed], value, builder.available(seed))
        cheap = _cheap_values(program, builder.wanted) if is_thrifty else set()
        for value in _local_values(program, segments) | decoded | cheap:
            builder.computed.pop(value, None)
        for node in reversed(program.nodes):
            builder.backward(node)
    return Schedule(builder.steps, program.inputs, outputs, builder.shared, builder.flow)


def _decoded_values(program: Program) -> set[Value]:
    """They are made only when a step reads them."""
    found = set[Value]()
    for node in program.nodes:
        if isinstance(node.op, Decode) or (isinstance(node.op, View) and node.operand() in found):
            found.update(node.outputs)
    return found


def _cheap_values(program: Program, wanted: set[Value]) -> set[Value]:
    read, cheap = set[Value | None](), set[Value]()
    for node in reversed(program.nodes):
        slots = (
            slot for slot, value in enumerate(node.inputs) if value in wanted and node.has_gradient
        )
        for slot in set[int]().union(*map(node.op.reads, slots)):
            read.update(node.outputs if slot == OUTPUT else [node.input(slot)])
        if isinstance(node.op, View) and node.outputs[0] in read:
            read.add(node.operand())
    for node in program.nodes:
        sources = [value for value in node.present_inputs if value.varies]
        if isinstance(node.op, View):
            cheap.update(node.outputs if node.operand() in cheap else ())
        elif node.op.binds and not node.op.flops and sources and read.issuperset(sources):
            cheap.update(node.outputs)
    return cheap.difference(program.outputs)


def _local_values(program: Program, segments: int) -> set[Value]:
    """Values that are made and read within one segment, other than the last."""
    sizes = [0, *accumulate(sum(value.nbytes(1) for value in n.outputs) for n in program.nodes)]
    home: dict[Value, int] = {}
    local: set[Value] = set()
    for node, before in zip(program.nodes, sizes, strict=False):
        segment = before * segments // max(1, sizes[-1])
        local.difference_update(v for v in node.present_inputs if home.get(v) != segment)
        home.update(dict.fromkeys(node.outputs, segment))
        if segment < segments - 1:
            local.update(node.outputs)
    return local.difference(program.outputs)


def _view(source: Value, shape: Shape) -> Value:
    return Value(shape, source.dtype, source.varies, base=source.owner)


def _bounds(node: Node) -> Bounds:
    return node.op.bounds if isinstance(node.op, Layer | Clamp) else Bounds()


def _donors(addend: Value | None, others: Iterable[Value | None]) -> list[Value]:
    """A sum may take its addend's memory, unless the step also reads that in another role."""
    return [addend] if addend and all(v.owner is not addend.owner for v in others if v) else []


class _Builder:
    def __init__(self, program: Program, passes: Passes) -> None:
        self.passes = passes
        self.producers = program.producers()
        self.wanted = trained_dependents(program)
        self.steps: list[Step] = []
        self.shared: list[Value] = []
        self.flow: list[tuple[Node, Sequence[int]]] = []
        self.computed: dict[Value, Value] = {}  # From the program's values to the schedule's.
        self.gradients: dict[Value, Value] = {}
        self.gated: dict[Value, Node] = {}  # Gradients that have passed that node's clamp.
        self.first_readers = {v: node for node in program.nodes[::-1] for v in node.present_inputs}

    def _is_missing(self, value: Value) -> bool:
        return value in self.producers and value not in self.computed

    def available(self, value: Value) -> Value:
        """The schedule's value, computed again first if it was dropped."""
        pending = [value]
        while pending:
            if not self._is_missing(pending[-1]):
                pending.pop()
                continue
            node = self.producers[pending[-1]]
            missing = [source for source in node.present_inputs if self._is_missing(source)]
            pending += missing
            if not missing:
                self.forward(node, "recompute")
        return self.computed.get(value, value)

    def _is_shared_view(self, node: Node) -> bool:
        return isinstance(node.op, View) and self.passes.share_views

    @staticmethod
    def _step(node: Node, phase: Phase) -> Step:
        by_lane = any(value and value.varies for value in map(node.input, node.op.shared))
        run = node.op.backward if phase == "backward" else node.op.forward
        return Step(
            run, node, phase, flops=node.op.flops, lane_by_lane=by_lane, binds=node.op.binds
        )

    def forward(self, node: Node, phase: Phase) -> None:
        inputs = [value and self.available(value) for value in node.inputs]
        outputs = [replace(value) for value in node.outputs]
        if self._is_shared_view(node):
            outputs[0].base = self.available(node.operand()).owner
            self.shared += outputs if phase == "forward" else []
        else:
            reusable: Sequence[Value | None] = inputs if node.op.in_place else ()
            if isinstance(node.op, Layer) and node.input(slot := node.op.addend_slot):
                reusable = _donors(inputs[slot], inputs[:slot])
            step = self._step(node, phase)
            self.steps.append(replace(step, inputs=inputs, outputs=outputs, overwritable=reusable))
        self.computed.update(zip(node.outputs, outputs, strict=True))

    def backward(self, node: Node) -> None:
        dys = [self.gradients.pop(value, None) for value in node.outputs]
        slots = [slot for slot, value in enumerate(node.inputs) if value in self.wanted]
        if not node.has_gradient or not slots or not any(dys):
            return
        self.flow.append((node, slots))
        op, dy = node.op, dys[0]
        if dy and _bounds(node) != Bounds() and self.gated.get(dy.owner) is not node:
            dys = [dy := self._through_clamp(node, dy)]
        passed = [s for s in slots if s in op.passes_gradient or self._is_shared_view(node)]
        for source in map(node.operand, reversed(passed)):
            assert dy is not None
            self.contribute(node, source, _view(dy, source.shape) if isinstance(op, View) else dy)
        rest = [slot for slot in slots if slot not in passed]
        for group in [rest] * bool(rest) if op.joint else [[slot] for slot in reversed(rest)]:
            self._differentiate(node, group, dys)

    def _differentiate(self, node: Node, slots: Sequence[int], dys: Sequence[Value | None]) -> None:
        op = node.op
        reads = {read for slot in slots for read in op.reads(slot)}
        kept = [value if slot in reads else None for slot, value in enumerate(node.inputs)]
        inputs = [value and self.available(value) for value in kept]
        outputs = [self.available(value) if OUTPUT in reads else None for value in node.outputs]
        dxs = [self._target(node, i) if i in slots else None for i in range(len(node.inputs))]
        step = replace(
            self._step(node, "backward"), inputs=inputs, outputs=outputs, dys=dys, dxs=dxs
        )
        step = replace(
            step, overwritable=dys if op.in_place else (), flops=op.backward_flops(slots)
        )
        if op.finishes in slots and op.finishes is not None and self.passes.fuse_gradients:
            step = self._finishing(step, op.finishes)
        self.steps.append(step)
        for value, dx in zip(node.inputs, dxs, strict=True):
            if value and dx:
                self.contribute(node, value, dx)

    def _finishing(self, step: Step, slot: int) -> Step:
        """Lets it add what the input's gradient has so far, and pass the sum through a clamp."""
        node, dx = step.node, step.dxs[slot]
        source = node.operand(slot)
        if not dx or dx.varies != source.varies or node.inputs.count(source) > 1:
            return step
        if node.op.takes_addend and (earlier := self.gradients.pop(source, None)):
            step = replace(step, addend=earlier, overwritable=_donors(earlier, step.touched))
        origin = origin_of(source, self.producers)
        is_last = self.first_readers[source] is node and source not in self.gradients
        if not origin or _bounds(origin) == Bounds() or not is_last:
            return step
        self.gated[dx] = origin
        return replace(step, gate=self.available(source), bounds=_bounds(origin))

    def _through_clamp(self, node: Node, dy: Value) -> Value:
        passed, y = Value(dy.shape, dy.dtype, dy.varies), self.available(node.outputs[0])
        step = Step(steps.finish, node, "backward", dys=[dy], dxs=[passed], overwritable=[dy])
        self.steps.append(replace(step, gate=y, bounds=_bounds(node), binds=True))
        return passed

    def _target(self, node: Node, slot: int) -> Value:
        """Where an operator puts the gradient of that input."""
        value = node.operand(slot)
        if slot not in node.op.accumulates:
            shape = node.op.gradient_shape(slot, value.shape)
            return Value(shape, value.dtype, node.outputs[0].varies)
        if value.trained:
            return self._parameter_gradient(value)
        target = Value(value.shape, value.dtype, value.varies)
        self.steps.append(Step(steps.clear, node, "backward", dxs=[target], binds=True))
        return target

    @staticmethod
    def _parameter_gradient(value: Value) -> Value:
        return replace(value, data=None, trained=False, is_parameter_gradient=True)

    def contribute(self, node: Node, value: Value, part: Value) -> None:
        """Adds `part` to the gradient of `value`: the one place that sums and un-broadcasts."""
        if part.is_parameter_gradient:
            return
        if (part.size, part.varies) != (value.size, value.varies):
            summed = Value(value.shape, value.dtype, value.varies)
            step = Step(steps.undo_broadcast, node, "backward", dys=[part], dxs=[summed])
            self.steps.append(step)
            part = summed
        elif part.shape != value.shape:
            part = _view(part, value.shape)
        if value.trained:
            total = self._parameter_gradient(value)
            self.steps.append(
                Step(steps.add_into, node, "backward", dys=[part], dxs=[total], binds=True)
            )
        elif earlier := self.gradients.get(value):
            total = self.gradients[value] = Value(value.shape, value.dtype, value.varies)
            step = Step(steps.add, node, "backward", [earlier], dys=[part], dxs=[total])
            self.steps.append(replace(step, overwritable=[earlier, part], binds=True))
        else:
            self.gradients[value] = part
