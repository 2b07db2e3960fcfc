"""LSTM and GRU over sequences (T, N, F), with backpropagation through time.

A forward pass saves the activations that the backward pass needs in `tape`, an array of
(T, N, rows, U). P is the width of an LSTM's hidden state: its projection's, or else U.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arrays import Array, as_rows
from .special import logistic

LSTM_TAPE_ROWS = 5  # The input, forget, cell and output gates, then the cell state.
GRU_TAPE_ROWS = 5  # Update and reset gates, candidate, its recurrent term, and the state.
_NORM_EPSILON = 1e-8


class Activation(NamedTuple):
    """An activation function, and its derivative as a function of its output."""

    apply: Callable[[Array], Array]
    derivative: Callable[[Array], Array]


@dataclass
class LstmWeights:
    """An LSTM's weights, or their gradients. Gates are stacked: input, forget, cell, output."""

    input: Array  # (4U, F)
    recurrent: Array  # (4U, P)
    bias: Array  # (4U,)
    peephole: Array | None  # (3, U): input, forget, output
    projection: Array | None  # (P, U)
    projection_bias: Array | None
    norm_scales: Array | None = None  # (4, U). If set, gates are layer-normalized before the bias.


def _layer_norm(sums: Array) -> tuple[Array, Array]:
    """Return `sums` normalized along the last axis, and the inverse standard deviation."""
    inverse_std = 1 / np.sqrt(sums.var(axis=-1, keepdims=True) + _NORM_EPSILON)
    return (sums - sums.mean(axis=-1, keepdims=True)) * inverse_std, inverse_std


class _GateNormBackward:
    """The backward pass of the gates' layer normalization.

    It recomputes the normalized gates of all time steps, and accumulates the gradients of the
    normalization's scales and of the gate biases.
    """

    def __init__(self, x: Array, w: LstmWeights, previous_h: Array, cell_states: Array) -> None:
        assert w.norm_scales is not None
        sums = (x @ w.input.T + previous_h @ w.recurrent.T).reshape(
            *x.shape[:2], *w.norm_scales.shape
        )
        if w.peephole is not None:
            sums[:, :, [0, 1, 3]] += w.peephole * _peephole_inputs(cell_states)
        self.scales = w.norm_scales
        self.normalized, self.inverse_stds = _layer_norm(sums)
        self.dscales = np.zeros_like(w.norm_scales)
        self.dbias = np.zeros_like(w.norm_scales)

    def backward(self, dz: Array, t: int, gates: slice) -> None:
        """Take the gradients of `gates` at step `t` back through the normalization, in place."""
        gradient = dz[t, :, gates]
        normalized = self.normalized[t, :, gates]
        self.dbias[gates] += gradient.sum(axis=0)
        self.dscales[gates] += (gradient * normalized).sum(axis=0)
        gradient *= self.scales[gates]
        projection = (gradient * normalized).mean(-1, keepdims=True)
        gradient -= gradient.mean(-1, keepdims=True) + normalized * projection
        gradient *= self.inverse_stds[t, :, gates]


def _peephole_inputs(cell_states: Array) -> Array:
    """Return the cell states that the input, forget and output gates see: old, old and new."""
    return np.stack([cell_states[:-1], cell_states[:-1], cell_states[1:]], axis=2)


@dataclass(frozen=True)
class Lstm:
    """The options of a TFLite LSTM cell, with its forward and backward pass.

    A clip of 0 means no clipping. The last two fields simulate an integer LSTM.
    """

    activation: Activation
    coupled: bool  # The input gate is one minus the forget gate.
    cell_clip: float
    projection_clip: float
    input_clip: float = 0.0  # Clips each gate's term from the input, bias included.
    hidden_range: tuple[float, float, float] | None = None  # Low, high, rounding step or 0.

    def forward(self, x: Array, w: LstmWeights, h: Array, c: Array, y: Array, tape: Array) -> None:
        """Run from the hidden state `h` and the cell state `c`, and fill `y` and `tape`."""

        def normalize_gates(sums: Array, gates: int | slice) -> Array:
            """Apply layer normalization and then the bias, if the cell has normalization."""
            if w.norm_scales is None:
                return sums
            return np.asarray(
                _layer_norm(sums)[0] * w.norm_scales[gates] + w.bias.reshape(4, -1)[gates]
            )

        input_bias = w.bias if w.norm_scales is None else 0
        input_terms = (as_rows(x) @ w.input.T + input_bias).reshape(*x.shape[:2], 4, -1)
        input_terms = _clip(input_terms, self.input_clip)
        for t in range(len(x)):
            z = input_terms[t] + (h @ w.recurrent.T).reshape(input_terms.shape[1:])
            if w.peephole is not None:
                z[:, :2] += w.peephole[:2] * c[:, None]
            i, f, g, o, cell = tape[t].swapaxes(0, 1)
            # The output gate comes last, because its peephole sees the new cell state.
            first_gates = normalize_gates(z[:, :3], slice(3))
            f[...] = logistic(first_gates[:, 1])
            i[...] = 1 - f if self.coupled else logistic(first_gates[:, 0])
            g[...] = self.activation.apply(first_gates[:, 2])
            c = cell[...] = _clip(f * c + i * g, self.cell_clip)
            output_sums = z[:, 3] if w.peephole is None else z[:, 3] + w.peephole[2] * c
            o[...] = logistic(normalize_gates(output_sums, 3))
            h = o * self.activation.apply(c)
            if w.projection is not None:
                h = _clip(h @ w.projection.T + w.projection_bias, self.projection_clip)
            if self.hidden_range:
                low, high, step = self.hidden_range
                h = (np.rint(h / step) * step if step else h).clip(low, high)
            y[t] = h

    def backward(
        self,
        x: Array,
        w: LstmWeights,
        h0: Array,
        c0: Array,
        y: Array,
        tape: Array,
        dys: Sequence[Array],
    ) -> tuple[Array, Array, Array, LstmWeights]:
        """Return the gradients of `x`, `h0`, `c0` and `w`.

        `dys` holds the gradients of `y`, of the last hidden state and of the last cell state.
        """
        cell_states = np.concatenate([c0[None], tape[:, :, 4]])
        activated_cells = self.activation.apply(cell_states[1:])
        dz = np.zeros_like(tape[:, :, :4], order="C")  # For the gates' pre-activations.
        dprojected = np.zeros_like(y, order="C")
        dy, dh, dc = dys
        previous_h = np.concatenate([h0[None], y[:-1]])
        norms = None if w.norm_scales is None else _GateNormBackward(x, w, previous_h, cell_states)
        for t in reversed(range(len(x))):
            i, f, g, o, c = tape[t].swapaxes(0, 1)
            dh = dh + dy[t]
            if self.hidden_range:
                dh *= (y[t] > self.hidden_range[0]) & (y[t] < self.hidden_range[1])
            if w.projection is not None:
                dprojected[t] = _clip_gradient(dh, y[t], self.projection_clip)
                dh = dprojected[t] @ w.projection
            dz[t, :, 3] = dh * activated_cells[t] * o * (1 - o)
            if norms:
                norms.backward(dz, t, slice(3, 4))
            dc = dc + dh * o * self.activation.derivative(activated_cells[t])
            if w.peephole is not None:
                dc += dz[t, :, 3] * w.peephole[2]
            dc = _clip_gradient(dc, c, self.cell_clip)
            dz[t, :, 0] = 0 if self.coupled else dc * g * i * (1 - i)
            dz[t, :, 1] = (
                dc * (cell_states[t] - g if self.coupled else cell_states[t]) * f * (1 - f)
            )
            dz[t, :, 2] = dc * i * self.activation.derivative(g)
            if norms:
                norms.backward(dz, t, slice(3))
            dc = dc * f
            if w.peephole is not None:
                dc += (dz[t, :, :2] * w.peephole[:2]).sum(axis=1)
            dh = dz[t].reshape(len(dh), -1) @ w.recurrent

        gates = dz.reshape(-1, len(w.bias))
        drecurrent = gates.T @ as_rows(previous_h)
        if self.input_clip:
            gates = _clip_gradient(gates, as_rows(x) @ w.input.T + w.bias, self.input_clip)
        dw = LstmWeights(gates.T @ as_rows(x), drecurrent, gates.sum(axis=0), None, None, None)
        if norms:
            dw.bias, dw.norm_scales = norms.dbias, norms.dscales
        if w.peephole is not None:
            dw.peephole = (dz[:, :, [0, 1, 3]] * _peephole_inputs(cell_states)).sum(axis=(0, 1))
        if w.projection is not None:
            dw.projection = as_rows(dprojected).T @ as_rows(tape[:, :, 3] * activated_cells)
            dw.projection_bias = dprojected.sum(axis=(0, 1))
        return (gates @ w.input).reshape(x.shape), dh, dc, dw


def _clip(x: Array, limit: float) -> Array:
    """Return `x` clipped to [-limit, limit], or unchanged if `limit` is 0."""
    return x.clip(-limit, limit) if limit > 0 else x


def _clip_gradient(dy: Array, y: Array, limit: float) -> Array:
    """Return the input gradient of `_clip`, from its output `y`."""
    return dy * (np.abs(y) < limit) if limit > 0 else dy


class GruWeights(NamedTuple):
    """A GRU's weights, or their gradients. Gates are stacked: update, reset, candidate.

    The reset gate applies after the recurrent product, as with Keras's `reset_after=True`.
    """

    input: Array  # (3U, F)
    input_bias: Array
    recurrent: Array  # (3U, U)
    recurrent_bias: Array


def gru(x: Array, w: GruWeights, h: Array, tape: Array) -> Array:
    """Run a GRU from the state `h`, fill `tape`, and return the state after each step."""
    input_terms = (as_rows(x) @ w.input.T + w.input_bias).reshape(*x.shape[:2], 3, -1)
    for t in range(len(x)):
        recurrent_terms = (h @ w.recurrent.T + w.recurrent_bias).reshape(input_terms.shape[1:])
        tape[t, :, :2] = logistic(input_terms[t, :, :2] + recurrent_terms[:, :2])
        z, r, n, recurrent_term, state = tape[t].swapaxes(0, 1)
        recurrent_term[...] = recurrent_terms[:, 2]
        n[...] = np.tanh(input_terms[t, :, 2] + r * recurrent_term)
        h = state[...] = z * h + (1 - z) * n
    return tape[:, :, 4]


def gru_backward(
    x: Array, w: GruWeights, h0: Array, tape: Array, dstates: Array
) -> tuple[Array, Array, GruWeights]:
    """Return the gradients of `x`, `h0` and `w`, given those of the state after each step."""
    previous_h = np.concatenate([h0[None], tape[:-1, :, 4]])
    dinput_terms = np.empty_like(tape[:, :, :3], order="C")
    drecurrent_terms = np.empty_like(dinput_terms)
    dh = np.zeros_like(h0)
    for t in reversed(range(len(x))):
        z, r, n, recurrent_term, _ = tape[t].swapaxes(0, 1)
        dh = dh + dstates[t]
        dn = dh * (1 - z) * (1 - n * n)
        dinput_terms[t, :, 0] = drecurrent_terms[t, :, 0] = dh * (previous_h[t] - n) * z * (1 - z)
        dinput_terms[t, :, 1] = drecurrent_terms[t, :, 1] = dn * recurrent_term * r * (1 - r)
        dinput_terms[t, :, 2] = dn
        drecurrent_terms[t, :, 2] = dn * r
        dh = dh * z + drecurrent_terms[t].reshape(len(dh), -1) @ w.recurrent
    dinput_terms = dinput_terms.reshape(-1, len(w.input))
    drecurrent_terms = drecurrent_terms.reshape(-1, len(w.input))
    dw = GruWeights(
        dinput_terms.T @ as_rows(x),
        dinput_terms.sum(axis=0),
        drecurrent_terms.T @ as_rows(previous_h),
        drecurrent_terms.sum(axis=0),
    )
    return (dinput_terms @ w.input).reshape(x.shape), dh, dw
