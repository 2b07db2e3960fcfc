"""Recurrent layers that are decomposed into other operators: SVDF, RNNs and LSTM variants.

Each layer reads its state from a variable tensor, and has the next state as an extra output.

`updates` maps the *slot* (input position) of each state to that output. `self.apply("MUL", a, b)`
adds an inner operator and returns its symbolic result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from ..ir import format_shape
from ..limits import MAX_ITERATIONS
from ..value import Value, constant
from . import recurrent  # noqa: F401 - it registers the LSTM
from .base import OP_DEFS, ActivationFusion, LayerSlots, ParameterRole, ScaleConstraint, op
from .decomposition import DecomposedOp
from .site import Site

_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_RNN_ROLES = {1: ParameterRole.FILTER, 2: ParameterRole.FILTER, 3: ParameterRole.BIAS}


def _bidirectional_roles(
    roles: Mapping[int, ParameterRole], slots_per_direction: int
) -> dict[int, ParameterRole]:
    """Return a bidirectional layer's roles: those of one direction, and the same again shifted."""
    forward = {slot: role for slot, role in roles.items() if slot <= slots_per_direction}
    backward = {slot + slots_per_direction: role for slot, role in forward.items()}
    return forward | backward


@op(
    "SVDF",
    "Svdf",
    roles=_RNN_ROLES,
    fusing=ActivationFusion.WITHIN,
    scale=ScaleConstraint.FIXED_OUTPUT,
    gates=[LayerSlots(4, 2, 3)],
    free_weights=(1, 2),
)
class Svdf(DecomposedOp):
    """A low-rank streaming layer: each filter keeps its recent outputs and weights them over time.

    Its inputs are the data, feature weights, time weights, bias and state. Nakkiran et al., 2015,
    "Compressing Deep Neural Networks using a Rank-Constrained Topology".
    """

    updates = MappingProxyType({4: 1})

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        x, weights = site.float_input(0, rank=2), site.float_input(2, "time weights", rank=2)
        filters, memory = weights.shape
        rank = site.positive_option("rank")
        batch = x.shape[0]
        site.require(
            memory and not filters % rank, f"{format_shape(weights.shape)} does not fit rank {rank}"
        )
        state = site.sized_input(4, "state", batch * weights.size)
        latest = self.apply("FULLY_CONNECTED", x, site.float_input(1, "weights", rank=2))
        if state_range := site.ranges.get(4):  # A quantized state saturates at its range.
            low, high = (constant(np.array(bound, x.dtype)) for bound in state_range[:2])
            latest = self.apply("MINIMUM", self.apply("MAXIMUM", latest, low), high)
        parts = (
            self.reshape(state, batch, filters, memory),
            self.reshape(latest, batch, filters, 1),
        )
        history = self.apply(
            "SLICE", self.apply("CONCATENATION", *parts, axis=2), [0, 0, 1], [-1] * 3
        )
        terms = self.reshape(self.apply("MUL", history, weights), batch, -1, rank * memory)
        y = self.apply("SUM", terms, [2])
        if site.has(3):
            y = self.apply("ADD", y, site.sized_input(3, "bias", filters // rank))
        # The integer kernel only clamps to the output's range.
        self.set_results(
            y if state_range else self.apply_activation(y), self.reshape(history, *state.shape)
        )


class _RecurrentLayer(DecomposedOp):
    """A base class with the building blocks of RNNs, LSTMs and their bidirectional forms."""

    def time_axis(self) -> int:
        return 0 if self.site.bool_option("time_major") else 1

    def apply_rnn(self, x: Value, first_slot: int) -> tuple[Value, Value]:
        """Unroll a simple RNN, and return its outputs and final state.

        The input weights, recurrent weights, bias and initial state start at `first_slot`.
        """
        site = self.site
        axis = self.time_axis()
        input_weights, recurrent_weights, bias, initial = (
            site.float_input(first_slot + i, "parameter") for i in range(4)
        )
        site.require(0 < x.shape[axis] <= MAX_ITERATIONS, f"its input is {format_shape(x.shape)}")
        projected = self.apply("FULLY_CONNECTED", x, input_weights, bias, keep_num_dims=True)
        states = [initial]
        for step in self.apply_multi_output("UNPACK", x.shape[axis], projected, axis=axis):
            feedback = self.apply("FULLY_CONNECTED", states[-1], recurrent_weights)
            site.require(
                feedback.shape == step.shape, f"its state is {format_shape(initial.shape)}"
            )
            states.append(self.apply_activation(self.apply("ADD", step, feedback)))
        return self.apply("PACK", *states[1:], axis=axis), self.reshape(states[-1], *initial.shape)

    def apply_lstm(self, inputs: Sequence[Value | None], is_time_major: bool) -> Sequence[Value]:
        """Apply the fused LSTM, and return its outputs and its final hidden and cell states."""
        options = {**self.site.options, "time_major": is_time_major}
        y, _, *states = self.apply_at(replace(self.site, inputs=inputs, options=options), _LSTM)
        return y, *states

    def reverse_time(self, x: Value) -> Value:
        return self.apply("REVERSE_V2", x, [self.time_axis()])

    def set_bidirectional_results(
        self, forward: Sequence[Value], backward: Sequence[Value], slots: Sequence[int]
    ) -> None:
        """Set a bidirectional layer's results from each direction's outputs and final states.

        `slots` are the inputs that those states update.
        """
        outputs = [forward[0], self.reverse_time(backward[0])]
        if self.site.bool_option("merge_outputs"):
            outputs = [self.apply("CONCATENATION", *outputs, axis=-1)]
        self.updates = {slot: len(outputs) + position for position, slot in enumerate(slots)}
        self.set_results(*outputs, *forward[1:], *backward[1:])

    def bidirectional_inputs(self, auxiliary: int, end: int) -> tuple[Value, Value]:
        """Return the input of each direction, with the backward one reversed in time.

        In stacked layers, the backward direction reads slot `auxiliary`. The slots between that and
        `end` hold auxiliary weights, which are not supported.
        """
        site = self.site
        site.require_supported(
            not any(map(site.has, range(auxiliary + 1, end))), "an auxiliary weight"
        )
        second = site.float_input(auxiliary if site.has(auxiliary) else 0, rank=3)
        return site.float_input(0, rank=3), self.reverse_time(second)


@op("RNN", "RNN", roles=_RNN_ROLES, fusing=ActivationFusion.WITHIN)
class Rnn(_RecurrentLayer):
    """One time step of a simple RNN."""

    updates = MappingProxyType({4: 1})

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        batch, width = site.float_input(0, rank=2).shape
        y, state = self.apply_rnn(self.reshape(site.float_input(0), batch, 1, width), 1)
        self.set_results(self.reshape(y, batch, -1), state)


@op("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN", roles=_RNN_ROLES, fusing=ActivationFusion.WITHIN)
class SequenceRnn(_RecurrentLayer):
    """A simple RNN over a sequence."""

    updates = MappingProxyType({4: 1})

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.set_results(*self.apply_rnn(site.float_input(0, rank=3), 1))


@op(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    "BidirectionalRNN",
    roles=_bidirectional_roles(_RNN_ROLES, 4),
    fusing=ActivationFusion.WITHIN,
)
class BidirectionalRnn(_RecurrentLayer):
    """Two simple RNNs, one of which runs backward in time."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        forward, backward = self.bidirectional_inputs(auxiliary=9, end=12)
        self.set_bidirectional_results(
            self.apply_rnn(forward, 1), self.apply_rnn(backward, 5), slots=(4, 8)
        )


@op("LSTM", "LSTM", roles=OP_DEFS[_LSTM].roles, fusing=ActivationFusion.WITHIN)
class LstmStep(_RecurrentLayer):
    """One time step of an LSTM."""

    updates = MappingProxyType({18: 1, 19: 2})

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        site.require_supported(not site.bool_option("kernel_type"), "the basic kernel")
        x = site.float_input(0, rank=2)
        y, *states = self.apply_lstm(
            [self.reshape(x, 1, *x.shape), *site.inputs[1:]], is_time_major=True
        )
        self.set_results(self.reshape(y, *y.shape[1:]), *states)


@op(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    "BidirectionalLSTM",
    roles=_bidirectional_roles(OP_DEFS[_LSTM].roles, 17),
    fusing=ActivationFusion.WITHIN,
)
class BidirectionalLstm(_RecurrentLayer):
    """Two LSTMs, one of which runs backward in time."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        forward_x, backward_x = self.bidirectional_inputs(auxiliary=39, end=48)
        inputs = site.inputs
        is_time_major = site.bool_option("time_major")
        # Each direction has 17 parameters. The four states follow, in slots 35 to 38.
        forward = self.apply_lstm([forward_x, *inputs[1:18], *inputs[35:37]], is_time_major)
        backward = self.apply_lstm([backward_x, *inputs[18:35], *inputs[37:39]], is_time_major)
        self.set_bidirectional_results(forward, backward, slots=range(35, 39))
