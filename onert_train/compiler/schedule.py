"""Program to Schedule: the forward steps, then the backward steps that the parameters need.

Every step writes new values, apart from sums into a gradient that is its own. Whether one may
take another's memory is left to the memory plan, which knows what is still needed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from ..graph.ops.activations import Bounds
from ..graph.ops.base import OUTPUT
from ..graph.ops.linear import Layer
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Shape
from . import steps
from .passes import Passes
from .program import Node, Program
from .steps import Phase, Schedule, Step


def build_schedule(
    program: Program, passes: Passes, seeds: Mapping[Value, Value] | None = None, segments: int = 1
) -> Schedule:
    """`seeds` maps gradients that the forward pass computes, in a loss, to their values.

    With several `segments`, what stays inside one is dropped and computed again for its backward
    pass. That costs up to one more forward pass and saves most of the memory.
    """
    builder = _Builder(program, passes)
    for node in program.nodes:
        builder.forward(node, "forward")
    outputs = [builder.available(value) for value in program.outputs]
    if seeds:
        for seed, value in seeds.items():
            builder.contribute(builder.producers[seed], value, builder.available(seed))
        for value in _local_values(program, segments):
            del builder.computed[value]
        for node in reversed(program.nodes):
            builder.backward(node)
    return Schedule(builder.steps, program.inputs, outputs, builder.shared, builder.flow)


def trained_dependents(program: Program) -> set[Value]:
    """The trained parameters and the values that are differentiable functions of them."""
    found = {value for node in program.nodes for value in node.present_inputs if value.trained}
    for node in program.nodes:
        if node.has_gradient and found.intersection(node.inputs):
            found.update(v for v in node.outputs if v.dtype.kind == "f")
    return found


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
        return Step(run, node, phase, flops=node.op.flops, lane_by_lane=by_lane)

    def forward(self, node: Node, phase: Phase) -> None:
        inputs = [value and self.computed.get(value, value) for value in node.inputs]
        outputs = [replace(value) for value in node.outputs]
        if self._is_shared_view(node):
            outputs[0].base = self.available(node.operand()).owner
            self.shared += outputs if phase == "forward" else []
        else:
            reusable = inputs if node.op.in_place else ()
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
        if isinstance(op, Layer) and dy:
            dys = [self._finish_backward(node, op, dy, op.bias_slot in slots)]
            slots = [slot for slot in slots if slot != op.bias_slot]
        # Weights come first, so that a layer's input is free before its gradient needs room.
        for group in [slots] if op.joint else [[slot] for slot in reversed(slots)]:
            source = node.operand(group[0])
            if dy and self._is_shared_view(node):
                self.contribute(node, source, _view(dy, source.shape))
            elif dy and group[0] in op.passes_gradient:
                self.contribute(node, source, dy)
            else:
                self._differentiate(node, group, dys)

    def _differentiate(self, node: Node, slots: Sequence[int], dys: Sequence[Value | None]) -> None:
        op = node.op
        reads = {read for slot in slots for read in op.reads(slot)}
        kept = [value if slot in reads else None for slot, value in enumerate(node.inputs)]
        inputs = [value and self.available(value) for value in kept]
        outputs = [self.available(value) if OUTPUT in reads else None for value in node.outputs]
        dxs = [self._target(node, i) if i in slots else None for i in range(len(node.inputs))]
        step = self._step(node, "backward")
        step = replace(step, inputs=inputs, outputs=outputs, dys=dys, dxs=dxs)
        flops = step.flops * (2 if op.joint else 1)
        self.steps.append(replace(step, overwritable=dys if op.in_place else (), flops=flops))
        for value, dx in zip(node.inputs, dxs, strict=True):
            if value and dx:
                self.contribute(node, value, dx)

    def _finish_backward(self, node: Node, op: Layer, dy: Value, wants_bias: bool) -> Value:
        """Takes the gradient through the fused clamp, and sums the bias's in the same pass."""
        clamps = op.bounds != Bounds()
        if not clamps and not wants_bias:
            return dy
        y = self.available(node.outputs[0]) if clamps else None
        dproduct = Value(dy.shape, dy.dtype, dy.varies) if clamps else None
        dbias = self._target(node, op.bias_slot) if wants_bias else None
        step = replace(
            self._step(node, "backward"),
            run=partial(op.finish_backward, op.bounds),
            outputs=[y],
            dys=[dy],
            dxs=[dproduct, dbias],
            overwritable=[dy] if clamps else (),
            flops=0,
        )
        self.steps.append(step)
        if dbias:
            self.contribute(node, node.operand(op.bias_slot), dbias)
        return dproduct or dy

    def _target(self, node: Node, slot: int) -> Value:
        """Where an operator puts the gradient of that input."""
        value = node.operand(slot)
        if slot not in node.op.accumulates:
            shape = node.op.gradient_shape(slot, value.shape)
            return Value(shape, value.dtype, node.outputs[0].varies)
        if value.trained:
            return self._parameter_gradient(value)
        target = Value(value.shape, value.dtype, value.varies)
        self.steps.append(Step(steps.clear, node, "backward", dxs=[target]))
        return target

    @staticmethod
    def _parameter_gradient(value: Value) -> Value:
        shape, dtype = value.shape, value.dtype
        return Value(shape, dtype, False, tensor=value.tensor, is_parameter_gradient=True)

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
            self.steps.append(Step(steps.add_into, node, "backward", dys=[part], dxs=[total]))
        elif earlier := self.gradients.get(value):
            total = self.gradients[value] = Value(value.shape, value.dtype, value.varies)
            step = Step(steps.add, node, "backward", [earlier], dys=[part], dxs=[total])
            self.steps.append(replace(step, overwritable=[earlier, part]))
        else:
            self.gradients[value] = part
