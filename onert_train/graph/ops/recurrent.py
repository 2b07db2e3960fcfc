"""The fused LSTM and GRU layers, which have their own kernels.

Axis 0 of each array in a `Call` is the lane: one inference of the model. A *slot* is a position in
an operator's inputs. `site.ranges` has the value range of each quantized input, by slot.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from ...kernels import recurrent
from ...kernels.arrays import Array, Shape
from ...kernels.recurrent import Activation, GruWeights, Lstm, LstmWeights
from ..ir import format_shape
from .base import (
    OUTPUT,
    ActivationFusion,
    Call,
    LayerSlots,
    Op,
    ParameterRole,
    ScaleConstraint,
    TensorSpec,
    op,
)
from .site import Site

# Each function, and its derivative in terms of its output.
_ACTIVATIONS = {
    "NONE": Activation(lambda x: x, np.ones_like),
    "TANH": Activation(np.tanh, lambda y: 1 - y * y),
    "RELU": Activation(lambda x: np.maximum(x, 0), lambda y: y > 0),
    "RELU6": Activation(lambda x: x.clip(0, 6), lambda y: (y > 0) & (y < 6)),
    "RELU_N1_TO_1": Activation(lambda x: x.clip(-1, 1), lambda y: np.abs(y) < 1),
}


class Recurrent(Op):
    """A base class for recurrent layers. Kernels see lanes and the file's batch as one batch axis.

    The second output is the *tape*: the activations of each time step, saved for the backward pass.
    """

    joint_backward = True
    time_major: bool

    def configure(
        self, site: Site, weights: Sequence[int], tape_shape: Shape, output: Shape
    ) -> None:
        """Set the outputs. `weights` lists the parameter slots, and `tape_shape` is per step."""
        x = site.float_input(0, rank=3)
        if self.time_major:
            self.num_steps, self.batch = x.shape[:2]
        else:
            self.batch, self.num_steps = x.shape[:2]
        self.shared = self.accumulates = weights
        self.tape_shape = tape_shape
        self.outputs = [
            TensorSpec(output, x.dtype),
            TensorSpec((self.num_steps, self.batch, *tape_shape), x.dtype),
        ]
        present = [site.float_input(slot).size for slot in weights if site.has(slot)]
        self.flops = 2 * self.num_steps * self.batch * sum(present)

    def time_major_view(self, array: Array) -> Array:
        """Return a view of shape (time, lanes, batch, features)."""
        return array.transpose(1, 0, 2, 3) if self.time_major else array.transpose(2, 0, 1, 3)

    def as_sequence(self, array: Array, lanes: int) -> Array:
        """Return a sequence as (time, lanes * batch, features)."""
        full = np.broadcast_to(array, (lanes, *array.shape[1:]))
        return self.time_major_view(full).reshape(self.num_steps, lanes * self.batch, -1)

    def store_sequence(self, sequence: Array, array: Array) -> None:
        """Write a (time, lanes * batch, features) sequence into an array in the file's layout."""
        view = self.time_major_view(array)
        view[...] = sequence.reshape(view.shape)

    def as_state(self, array: Array, lanes: int) -> Array:
        """Return a state as (lanes * batch, features)."""
        full = np.broadcast_to(array, (lanes, *array.shape[1:]))
        return full.reshape(lanes * self.batch, -1)

    def tape_view(self, call: Call) -> Array:
        """Return the tape as (time, lanes * batch, rows, units)."""
        return call.outputs[1].reshape(self.num_steps, -1, *self.tape_shape)

    @staticmethod
    def add_gradient(call: Call, slot: int, gradient: Array | None) -> None:
        """Add to the gradient of input `slot`, if that is needed."""
        dx = call.gradient(slot)
        if dx is not None and gradient is not None:
            dx += gradient.reshape(dx.shape)


# The LSTM's input slots. Gates are in the order input, forget, cell, output.
_INPUT = (1, 2, 3, 4)
_RECURRENT = (5, 6, 7, 8)
_PEEPHOLE = (9, 10, 11)  # The cell gate has none.
_BIAS = (12, 13, 14, 15)
_PROJECTION, _PROJECTION_BIAS = 16, 17
_HIDDEN, _CELL = 18, 19
_NORM_SCALES = (20, 21, 22, 23)  # The scales of layer normalization.
_LSTM_ROLES = (
    dict.fromkeys((*_INPUT, *_RECURRENT, _PROJECTION), ParameterRole.FILTER)
    | dict.fromkeys(_PEEPHOLE, ParameterRole.SLOPE)
    | dict.fromkeys(_NORM_SCALES, ParameterRole.SCALE)
    | dict.fromkeys((*_BIAS, _PROJECTION_BIAS), ParameterRole.BIAS)
)


_GATE_RANGE = 8.0  # Integer kernels hold a gate's input in 16 bits, with 12 fractional bits.


def _as_integer_cell(cell: Lstm, site: Site) -> Lstm:
    """Return the cell as integer kernels run it: saturating in each step, and always with tanh."""
    highest = site.ranges[_CELL].high
    return replace(
        cell,
        activation=_ACTIVATIONS["TANH"],
        cell_clip=min(cell.cell_clip, highest) if cell.cell_clip > 0 else highest,
        input_clip=_GATE_RANGE,
        hidden_range=site.ranges[_HIDDEN][:3],  # Low, high and step.
    )


@op(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "LSTM",
    roles=_LSTM_ROLES,
    fusing=ActivationFusion.WITHIN,
    scale=ScaleConstraint.FIXED_OUTPUT,
    gates=[LayerSlots(0, weights, bias) for weights, bias in zip(_INPUT, _BIAS, strict=True)],
    free_weights=(*_INPUT, *_RECURRENT),
)
class SequenceLstm(Recurrent):
    """A unidirectional LSTM, with optional peepholes, projection, clipping and layer normalization.

    Without input-gate weights, the input and forget gates are coupled (CIFG). The outputs are the
    sequence, the tape, and the final hidden and cell states.
    """

    updates = MappingProxyType({_HIDDEN: 2, _CELL: 3})  # The output with each state's next value.

    def __init__(self, site: Site) -> None:
        input_shape = site.float_input(0, rank=3).shape
        units, output_size = site.float_input(_RECURRENT[-1], "recurrent weights", rank=2).shape
        self.time_major = site.bool_option("time_major")
        site.require_supported(
            not site.bool_option("diagonal_recurrent_tensors"), "a diagonal matrix"
        )
        coupled = not site.has(_INPUT[0])
        batch = input_shape[1 if self.time_major else 0]
        input_gate = _RECURRENT[0], _PEEPHOLE[0], _BIAS[0], _NORM_SCALES[0]
        is_partial = coupled and any(map(site.has, input_gate))
        site.require(not is_partial, "its input gate has only some of its parameters")
        first_gate = 1 if coupled else 0
        for slots, size in (
            (_INPUT, units * input_shape[2]),
            (_RECURRENT, units * output_size),
            (_BIAS, units),
        ):
            for slot in slots[first_gate:]:
                site.sized_input(slot, "gate parameter", size)
        if any(map(site.has, _PEEPHOLE)):
            for slot in _PEEPHOLE[first_gate:]:
                site.sized_input(slot, "peephole weights", units)
        if any(map(site.has, _NORM_SCALES)):
            site.require_supported(_CELL not in site.ranges, "layer normalization in integers")
            for slot in _NORM_SCALES[first_gate:]:
                site.sized_input(slot, "normalization weights", units)
        if site.has(_PROJECTION) or output_size != units:
            site.sized_input(_PROJECTION, "projection", output_size * units)
        if site.has(_PROJECTION_BIAS):
            site.sized_input(_PROJECTION_BIAS, "projection bias", output_size)
        states = [
            site.sized_input(_HIDDEN, "state", batch * output_size),
            site.sized_input(_CELL, "state", batch * units),
        ]
        activation = _ACTIVATIONS[site.enum_option("activation", *_ACTIVATIONS)]
        self.cell = Lstm(
            activation, coupled, site.float_option("cell_clip"), site.float_option("proj_clip")
        )
        if _CELL in site.ranges and _HIDDEN in site.ranges:
            self.cell = _as_integer_cell(self.cell, site)
        weights = (*range(1, _HIDDEN), *_NORM_SCALES)
        self.configure(
            site, weights, (recurrent.LSTM_TAPE_ROWS, units), (*input_shape[:2], output_size)
        )
        self.outputs = [*self.outputs, *(TensorSpec(state.shape, state.dtype) for state in states)]

    def _kernel_arguments(self, call: Call) -> tuple[Array, LstmWeights, Array, Array]:
        """Return the input sequence, stacked weights, and initial hidden and cell states."""
        units = self.tape_shape[1]
        lanes = len(call.y)

        def stack_gates(slots: Sequence[int]) -> Array:
            """Stack one parameter of all gates. Zeros replace a coupled cell's input gate."""
            last = call.inputs[slots[-1]]
            gates = [
                0 * last if call.optional(slot) is None else call.inputs[slot] for slot in slots
            ]
            return np.concatenate([gate.reshape(units, -1) for gate in gates])

        w = LstmWeights(
            stack_gates(_INPUT), stack_gates(_RECURRENT), stack_gates(_BIAS)[:, 0], None, None, None
        )
        if call.optional(_PEEPHOLE[-1]) is not None:
            w.peephole = stack_gates(_PEEPHOLE).reshape(3, units)
        if call.optional(_NORM_SCALES[-1]) is not None:
            w.norm_scales = stack_gates(_NORM_SCALES).reshape(4, units)
        if (projection := call.optional(_PROJECTION)) is not None:
            bias = call.optional(_PROJECTION_BIAS)
            w.projection = projection.reshape(-1, units)
            w.projection_bias = 0 * w.projection[:, 0] if bias is None else bias.reshape(-1)
        hidden, cell = (self.as_state(call.inputs[slot], lanes) for slot in (_HIDDEN, _CELL))
        return self.as_sequence(call.x, lanes), w, hidden, cell

    def forward(self, call: Call) -> None:
        x, w, hidden, cell = self._kernel_arguments(call)
        y = np.empty((self.num_steps, *hidden.shape), x.dtype)
        self.cell.forward(x, w, hidden, cell, y, self.tape_view(call))
        self.store_sequence(y, call.y)
        last_cell = self.tape_view(call)[-1, :, -1]  # The tape's last row is the cell state.
        for state, last in zip(call.outputs[2:], (y[-1], last_cell), strict=True):
            state[...] = last.reshape(state.shape)

    def reads(self, slot: int) -> Collection[int]:
        """Keep all inputs and outputs, including the tape, for `backward`."""
        return (*range(_NORM_SCALES[-1] + 1), OUTPUT)

    def backward(self, call: Call) -> None:
        lanes = len(call.y)
        dy, dhidden, dcell = (
            np.zeros_like(call.outputs[i]) if (d := call.dys[i]) is None else d for i in (0, 2, 3)
        )
        y = self.as_sequence(call.y, lanes)
        dys = [
            self.as_sequence(dy, lanes),
            self.as_state(dhidden, lanes),
            self.as_state(dcell, lanes),
        ]
        dx, dh, dc, dw = self.cell.backward(
            *self._kernel_arguments(call), y, self.tape_view(call), dys
        )
        for dstate, gradient in (call.gradient(_HIDDEN), dh), (call.gradient(_CELL), dc):
            if dstate is not None:
                dstate[...] = gradient.reshape(dstate.shape)
        if call.dxs[0] is not None:
            self.store_sequence(dx, call.dxs[0])
        stacks = zip(
            (_INPUT, _RECURRENT, _BIAS, _PEEPHOLE, _NORM_SCALES),
            (dw.input, dw.recurrent, dw.bias, dw.peephole, dw.norm_scales),
            strict=True,
        )
        for slots, stack in stacks:
            if stack is not None:
                for slot, gate in zip(slots, stack.reshape(len(slots), -1), strict=True):
                    self.add_gradient(call, slot, gate)
        self.add_gradient(call, _PROJECTION, dw.projection)
        self.add_gradient(call, _PROJECTION_BIAS, dw.projection_bias)


_GRU_ROLES = {
    1: ParameterRole.FILTER,
    2: ParameterRole.BIAS,
    3: ParameterRole.FILTER,
    4: ParameterRole.BIAS,
}


@op("GRU", "GRU", roles=_GRU_ROLES, fusing=ActivationFusion.WITHIN)
class Gru(Recurrent):
    """A GRU as Samsung ONE's interpreter runs it: time comes first; input 1 multiplies the data.

    Inputs 1 to 4 are two pairs of weights and bias, and input 5 is the initial state.
    """

    def __init__(self, site: Site) -> None:
        input_shape = site.float_input(0, rank=3).shape
        state = site.nonscalar_input(5, "state")
        units = state.shape[-1]
        batch = state.size // max(1, units)
        site.enum_option("activation", "NONE", "TANH")
        # The interpreter ignores `time_major`. So time comes first if axis 1 can be the batch.
        self.time_major = site.bool_option("time_major") or input_shape[1] == batch
        site.require(
            input_shape[1 if self.time_major else 0] == batch,
            f"the input {format_shape(input_shape)} does not fit a state of "
            f"{format_shape(state.shape)}",
        )
        # If input 1 is not as wide as the data, inputs 1 and 2 are the recurrent weights and bias.
        swapped = site.float_input(1, "weights", rank=2).shape[1] != input_shape[2]
        self.slots = (3, 4, 1, 2) if swapped else (1, 2, 3, 4)
        for slot, size in zip(self.slots, (input_shape[2], 1, units, 1), strict=True):
            if _GRU_ROLES[slot] is ParameterRole.FILTER or site.has(slot):  # Biases are optional.
                site.sized_input(slot, "gate parameter", 3 * units * size)
        self.returns_sequence = site.bool_option("return_sequences")
        last_state_shape = (1, batch, units) if len(state.shape) == 2 else state.shape
        output = (*input_shape[:2], units) if self.returns_sequence else last_state_shape
        self.configure(site, self.slots, (recurrent.GRU_TAPE_ROWS, units), output)

    def _kernel_arguments(self, call: Call) -> tuple[Array, GruWeights, Array]:
        """Return the kernel's input sequence, weights and initial state."""
        gates = 3 * self.tape_shape[1]
        lanes = len(call.y)
        arrays = [call.optional(slot) for slot in self.slots]
        w_input, b_input, w_state, b_state = (
            np.zeros(gates, call.x.dtype) if array is None else array for array in arrays
        )
        weights = GruWeights(
            w_input.reshape(gates, -1),
            b_input.reshape(-1),
            w_state.reshape(gates, -1),
            b_state.reshape(-1),
        )
        return self.as_sequence(call.x, lanes), weights, self.as_state(call.inputs[5], lanes)

    def forward(self, call: Call) -> None:
        states = recurrent.gru(*self._kernel_arguments(call), self.tape_view(call))
        if self.returns_sequence:
            self.store_sequence(states, call.y)
        else:
            call.y[...] = states[-1].reshape(call.y.shape)

    def reads(self, slot: int) -> Collection[int]:
        """Keep all six inputs and the outputs, including the tape, for `backward`."""
        return (*range(6), OUTPUT)

    def backward(self, call: Call) -> None:
        tape = self.tape_view(call)
        if self.returns_sequence:
            dstates = self.as_sequence(call.dy, len(call.y))
        else:
            dstates = np.zeros_like(tape[:, :, 0])
            dstates[-1] = call.dy.reshape(dstates.shape[1:])
        dx, dstate, dw = recurrent.gru_backward(*self._kernel_arguments(call), tape, dstates)
        if call.dxs[0] is not None:
            self.store_sequence(dx, call.dxs[0])
        if call.dxs[5] is not None:
            call.dxs[5][...] = dstate.reshape(call.dxs[5].shape)
        for slot, gradient in zip(self.slots, dw, strict=True):
            self.add_gradient(call, slot, gradient)
