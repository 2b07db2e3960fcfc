"""Reverse-mode automatic differentiation: turns a `Program` into a `Schedule`.

The schedule has the forward steps, then only the backward steps that the trainable parameters need.
Every step writes new values, except where it accumulates into a gradient. `arena.plan_arena`, which
knows when each value dies, decides later which steps run in place.

As in the operators, `dy` is the gradient of a node's output and `dx` that of an input. A slot is
an input's position. A lane is one inference of the model; a value `varies` by lane if it depends on
the samples, and shares the memory of its `owner` if it is a view.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..graph.ops.activations import Bounds, Clamp
from ..graph.ops.base import OUTPUT
from ..graph.ops.linear import WeightedLayer
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Shape
from . import steps
from .passes import Passes
from .program import Node, Program, find_producer, find_values_requiring_grad
from .recomputation import find_cheap_values, find_decoded_weights, find_segment_local_values
from .steps import Phase, Schedule, Step


def build_schedule(
    program: Program,
    passes: Passes,
    seeds: Mapping[Value, Value] | None = None,
    num_segments: int = 1,
    recomputes_cheap_ops: bool = False,
) -> Schedule:
    """Return the program's forward steps and, if there are `seeds`, its backward steps.

    A loss node computes the gradient of its inputs during the forward pass. `seeds` maps each such
    gradient to the value that it is the gradient of; backpropagation starts there.

    With several segments, the values inside each are dropped and recomputed for its backward pass
    (gradient checkpointing). That costs up to one more forward pass and saves most of the memory.
    `recomputes_cheap_ops` does the same for elementwise results of values that are kept anyway.
    """
    builder = _ScheduleBuilder(program, passes)
    decoded_weights = find_decoded_weights(program)
    for node in program.nodes:
        if decoded_weights.isdisjoint(node.outputs):
            builder.add_forward(node, "forward")
    outputs = [builder.ensure_computed(value) for value in program.outputs]
    if seeds:
        for seed, value in seeds.items():
            builder.accumulate_gradient(
                builder.producers[seed], value, builder.ensure_computed(seed)
            )
        builder.drop(decoded_weights)
        builder.drop(find_segment_local_values(program, num_segments))
        if recomputes_cheap_ops:
            builder.drop(find_cheap_values(program, builder.requires_grad))
        for node in reversed(program.nodes):
            builder.add_backward(node)
    return Schedule(builder.steps, program.inputs, outputs, builder.views, builder.gradient_flow)


def _make_view(source: Value, shape: Shape) -> Value:
    return Value(shape, source.dtype, source.varies, base=source.owner)


def _make_like(value: Value) -> Value:
    """Return a new value with the shape, dtype and lanes of `value`."""
    return Value(value.shape, value.dtype, value.varies)


def _make_parameter_gradient(parameter: Value) -> Value:
    """Return the value that stands for the parameter's part of the flat gradient array."""
    return replace(parameter, data=None, trained=False, is_parameter_gradient=True)


def _make_operator_step(node: Node, phase: Phase) -> Step:
    """Return a step that calls the node's operator. The caller fills in its values."""
    op = node.op
    run = op.backward if phase == "backward" else op.forward
    # `op.shared` lists the inputs, such as weights, that the operator assumes all lanes to share.
    # If one of them depends on the samples after all, the operator is called once per lane.
    lane_by_lane = any(value and value.varies for value in map(node.input, op.shared))
    return Step(run, node, phase, flops=op.flops, lane_by_lane=lane_by_lane, binds=op.recordable)


def _get_clamp_bounds(node: Node) -> Bounds:
    """Return the bounds that the node clamps its output to. `Bounds()` means no clamp."""
    return node.op.bounds if isinstance(node.op, WeightedLayer | Clamp) else Bounds()


def _list_overwritable_addend(addend: Value | None, others: Iterable[Value | None]) -> list[Value]:
    """Return `[addend]` if a sum may overwrite it: the step must not use it as one of `others`."""
    if addend and all(value.owner is not addend.owner for value in others if value):
        return [addend]
    return []


class _ScheduleBuilder:
    """Appends steps, and tracks which values and gradients they have computed so far."""

    def __init__(self, program: Program, passes: Passes) -> None:
        self.producers = program.producers()
        self.requires_grad = find_values_requiring_grad(program)
        self.steps: list[Step] = []
        self.views: list[Value] = []
        self.gradient_flow: list[tuple[Node, Sequence[int]]] = []
        self._passes = passes
        # The schedule's latest copy of each program value. Recomputation makes a new copy.
        self._computed: dict[Value, Value] = {}
        # The sum so far of each program value's gradient.
        self._gradients: dict[Value, Value] = {}
        # Gradients that are already backpropagated through the clamp of this node.
        self._clamp_applied: dict[Value, Node] = {}
        self._first_consumers = {
            value: node for node in reversed(program.nodes) for value in node.present_inputs
        }

    def _is_missing(self, value: Value) -> bool:
        return value in self.producers and value not in self._computed

    def _is_zero_copy_view(self, node: Node) -> bool:
        return isinstance(node.op, View) and self._passes.share_views

    def drop(self, values: Iterable[Value]) -> None:
        """Forget these values, so that a later step that reads one recomputes it."""
        for value in values:
            self._computed.pop(value, None)

    def ensure_computed(self, value: Value) -> Value:
        """Return the schedule's copy of a program value. If it was dropped, recompute it first."""
        pending = [value]  # An explicit stack: a graph can be deeper than Python's recursion limit.
        while pending:
            if not self._is_missing(pending[-1]):
                pending.pop()
                continue
            node = self.producers[pending[-1]]
            missing = [source for source in node.present_inputs if self._is_missing(source)]
            pending += missing
            if not missing:
                self.add_forward(node, "recompute")
        return self._computed.get(value, value)

    def add_forward(self, node: Node, phase: Phase) -> None:
        """Add the node's forward step. A view that shares its input's memory needs none."""
        inputs = [value and self.ensure_computed(value) for value in node.inputs]
        outputs = [replace(value) for value in node.outputs]
        if self._is_zero_copy_view(node):
            outputs[0].base = self.ensure_computed(node.operand()).owner
            if phase == "forward":
                self.views += outputs
        else:
            overwritable: Sequence[Value | None] = inputs if node.op.in_place else ()
            if isinstance(node.op, WeightedLayer) and node.input(node.op.addend_slot):
                slot = node.op.addend_slot
                overwritable = _list_overwritable_addend(inputs[slot], inputs[:slot])
            step = _make_operator_step(node, phase)
            step = replace(step, inputs=inputs, outputs=outputs, overwritable=overwritable)
            self.steps.append(step)
        self._computed.update(zip(node.outputs, outputs, strict=True))

    def add_backward(self, node: Node) -> None:
        """Add the steps that backpropagate from the node's outputs to its inputs."""
        dys = [self._gradients.pop(value, None) for value in node.outputs]
        slots = [slot for slot, value in enumerate(node.inputs) if value in self.requires_grad]
        if not node.has_gradient or not slots or not any(dys):
            return
        self.gradient_flow.append((node, slots))
        op = node.op
        dy = dys[0]
        has_clamp = _get_clamp_bounds(node) != Bounds()
        if dy and has_clamp and self._clamp_applied.get(dy.owner) is not node:
            dy = self._add_clamp_gradient(node, dy)
            dys = [dy]
        # The gradient of an addend or of a view's input is `dy` itself, which takes no step.
        identity_slots = [
            slot for slot in slots if slot in op.passes_gradient or self._is_zero_copy_view(node)
        ]
        for slot in reversed(identity_slots):
            assert dy is not None
            source = node.operand(slot)
            gradient = _make_view(dy, source.shape) if isinstance(op, View) else dy
            self.accumulate_gradient(node, source, gradient)
        computed_slots = [slot for slot in slots if slot not in identity_slots]
        if not op.joint_backward:
            for slot in reversed(computed_slots):
                self._add_operator_gradient(node, [slot], dys)
        elif computed_slots:
            self._add_operator_gradient(node, computed_slots, dys)

    def _add_operator_gradient(
        self, node: Node, slots: Sequence[int], dys: Sequence[Value | None]
    ) -> None:
        """Add one call of the operator's `backward`, for the gradients of the inputs at `slots`."""
        op = node.op
        read_slots = {read_slot for slot in slots for read_slot in op.reads(slot)}
        inputs = [
            self.ensure_computed(value) if value and slot in read_slots else None
            for slot, value in enumerate(node.inputs)
        ]
        outputs = [
            self.ensure_computed(value) if OUTPUT in read_slots else None for value in node.outputs
        ]
        dxs: list[Value | None] = [None] * len(node.inputs)
        for slot in slots:
            dxs[slot] = self._make_gradient_buffer(node, slot)
        step = replace(
            _make_operator_step(node, "backward"),
            inputs=inputs,
            outputs=outputs,
            dys=dys,
            dxs=dxs,
            overwritable=dys if op.in_place else (),
            flops=op.backward_flops(slots),
        )
        if (
            self._passes.fuse_gradients
            and op.epilogue_slot is not None
            and op.epilogue_slot in slots
        ):
            step = self._fuse_gradient_epilogue(step, op.epilogue_slot)
        self.steps.append(step)
        for value, dx in zip(node.inputs, dxs, strict=True):
            if value and dx:
                self.accumulate_gradient(node, value, dx)

    def _fuse_gradient_epilogue(self, step: Step, slot: int) -> Step:
        """Fuse the steps that would follow into the kernel that writes an input's gradient.

        The kernel can add the gradient that the input has so far. If the sum is then complete, it
        can also backpropagate it through the clamp (such as a ReLU) of the input's producer.
        """
        node = step.node
        dx = step.dxs[slot]
        source = node.operand(slot)
        if not dx or dx.varies != source.varies or node.inputs.count(source) > 1:
            return step
        if node.op.takes_addend and (previous := self._gradients.pop(source, None)):
            overwritable = _list_overwritable_addend(previous, step.touched)
            step = replace(step, addend=previous, overwritable=overwritable)
        producer = find_producer(source, self.producers)
        is_complete = self._first_consumers[source] is node and source not in self._gradients
        if not producer or _get_clamp_bounds(producer) == Bounds() or not is_complete:
            return step
        self._clamp_applied[dx] = producer
        clamped = self.ensure_computed(source)
        return replace(step, clamp_output=clamped, bounds=_get_clamp_bounds(producer))

    def _add_clamp_gradient(self, node: Node, dy: Value) -> Value:
        """Add a step that zeroes `dy` where the node's output was clamped; return its result."""
        masked = _make_like(dy)
        step = Step(
            steps.apply_epilogue,
            node,
            "backward",
            dys=[dy],
            dxs=[masked],
            overwritable=[dy],
            binds=True,
            clamp_output=self.ensure_computed(node.outputs[0]),
            bounds=_get_clamp_bounds(node),
        )
        self.steps.append(step)
        return masked

    def _make_gradient_buffer(self, node: Node, slot: int) -> Value:
        """Return the value that the operator writes an input's gradient to, or adds it to."""
        value = node.operand(slot)
        if slot not in node.op.accumulates:
            shape = node.op.gradient_shape(slot, value.shape)
            return Value(shape, value.dtype, node.outputs[0].varies)
        if value.trained:
            return _make_parameter_gradient(value)
        buffer = _make_like(value)
        self.steps.append(Step(steps.zero_gradient, node, "backward", dxs=[buffer], binds=True))
        return buffer

    def accumulate_gradient(self, node: Node, value: Value, term: Value) -> None:
        """Add `term`, which comes from `node`, to the gradient of `value`.

        This is the only place that sums the gradients of several consumers, or over broadcast axes.
        """
        if term.is_parameter_gradient:  # The operator has added it to the flat gradient itself.
            return
        if (term.size, term.varies) != (value.size, value.varies):
            reduced = _make_like(value)
            step = Step(steps.sum_broadcast_axes, node, "backward", dys=[term], dxs=[reduced])
            self.steps.append(step)
            term = reduced
        elif term.shape != value.shape:
            term = _make_view(term, value.shape)
        if value.trained:
            total = _make_parameter_gradient(value)
            step = Step(steps.add_in_place, node, "backward", dys=[term], dxs=[total], binds=True)
            self.steps.append(step)
        elif previous := self._gradients.get(value):
            total = _make_like(value)
            step = Step(steps.add_gradients, node, "backward", [previous], dys=[term], dxs=[total])
            self.steps.append(replace(step, overwritable=[previous, term], binds=True))
            self._gradients[value] = total
        else:
            self._gradients[value] = term
