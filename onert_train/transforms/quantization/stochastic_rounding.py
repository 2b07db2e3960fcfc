"""Stochastic rounding to float16 or bfloat16, which preserves small weight updates on average.

Training moves many weights by less than half the gap between two 16-bit floats, and rounding to
nearest would undo those updates. Here a weight goes to its farther neighbour with a probability
proportional to how far it has moved towards it. The thresholds come from a low-discrepancy
sequence instead of a random generator, so the result is deterministic. The *master* weights are the
float32 values that training produced.

Gupta et al., 2015, "Deep Learning with Limited Numerical Precision".
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...graph.bit_packing import BFLOAT16, pack_values, unpack_values
from ...graph.ir import Graph, Tensor
from ...graph.storage import real_values
from ...kernels.arrays import Array, blocks

# The multiples of this number, modulo 1, spread evenly, so the errors of adjacent weights cancel.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MIN_TENSOR_SIZE = 32  # Fewer weights cannot cancel each other's errors.
_MIN_PRESERVED_FRACTION = 0.98  # Rounding to nearest is used if it keeps this much of the update.
_MIN_MAGNITUDE = np.full(1, 1e-2, np.float32)  # Smaller weights count as having this one's gap.
_CHUNK_SIZE = 1 << 16  # Bounds the size of temporary arrays.


def round_master_weights(
    masters: Mapping[int, Array], graph: Graph, original: Graph
) -> dict[int, Array]:
    """Return the master weights, stochastically rounded where that preserves more of the update.

    The update is the difference from the weights in `original`, the graph as the file has it.
    """
    values = dict(masters)
    for index, master in masters.items():
        if index >= len(original.tensors):
            continue
        tensor = graph.tensors[index]
        initial = original.tensors[index]
        if _is_16_bit_float(tensor) and initial.shape == master.shape:
            values[index] = round_preserving_update(tensor, master, real_values(initial))
    return values


def round_preserving_update(tensor: Tensor, master: Array, initial: Array) -> Array:
    """Return the values to store in `tensor` so that the update `master - initial` survives.

    This is `master` itself if the tensor is not a 16-bit float, is very small, or would lose
    little by rounding to nearest.
    """
    if not _is_16_bit_float(tensor) or master.size < _MIN_TENSOR_SIZE:
        return master
    with np.errstate(all="ignore"):  # The file writer rejects values that overflow.
        bits = _to_bits(tensor, master)
        if not _nearest_loses_update(tensor, bits, master, initial):
            return master
        return _round_stochastically(tensor, bits, master)


def _nearest_loses_update(tensor: Tensor, bits: Array, master: Array, initial: Array) -> bool:
    """Return whether `bits`, the nearest 16-bit floats to `master`, lose too much of the update."""
    # Updates are measured in units of each weight's gap, or a few large weights would dominate.
    gap = _gap(tensor, bits).clip(min=_gap(tensor, _to_bits(tensor, _MIN_MAGNITUDE)))
    update = (master - initial) / gap
    rounded_update = (_from_bits(tensor, bits) - initial) / gap
    return bool(np.vdot(rounded_update, update) < _MIN_PRESERVED_FRACTION * np.vdot(update, update))


def _round_stochastically(tensor: Tensor, bits: Array, master: Array) -> Array:
    """Round each weight to its nearest 16-bit float, given as `bits`, or to its other neighbour."""
    rounded = _from_bits(tensor, bits)
    flat_rounded = rounded.reshape(-1)
    flat_master = master.reshape(-1)
    flat_bits = bits.reshape(-1)
    for chunk in blocks(flat_rounded.size, _CHUNK_SIZE):
        exact = flat_master[chunk]
        nearest = flat_rounded[chunk]
        is_larger = np.abs(exact) > np.abs(nearest)
        farther_bits = np.where(is_larger, flat_bits[chunk] + 1, flat_bits[chunk] - 1)
        farther = _from_bits(tensor, farther_bits)
        probability = (exact - nearest) / (farther - nearest)
        thresholds = np.arange(chunk.start, chunk.stop) * _INVERSE_GOLDEN_RATIO % 1
        np.copyto(nearest, farther, where=thresholds < probability)  # Writes into `rounded`.
    return rounded


def _is_16_bit_float(tensor: Tensor) -> bool:
    return tensor.type_name in ("float16", BFLOAT16)


def _to_bits(tensor: Tensor, values: Array) -> Array:
    """Return the bit patterns of the nearest 16-bit floats. Adding 1 steps away from zero."""
    return pack_values(tensor, values.astype(tensor.dtype, copy=False)).view(np.uint16)


def _from_bits(tensor: Tensor, bits: Array) -> Array:
    """Return the float32 values of bit patterns in the tensor's 16-bit type."""
    return (
        unpack_values(tensor, bits)
        if tensor.stored_as
        else bits.view(np.float16).astype(np.float32)
    )


def _gap(tensor: Tensor, bits: Array) -> Array:
    """Return the distance from each 16-bit float to the next one away from zero (one ULP)."""
    return np.asarray(np.abs(_from_bits(tensor, bits + 1) - _from_bits(tensor, bits)))
