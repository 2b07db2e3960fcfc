"""Rounds to float16 or bfloat16 in a way that keeps small updates.

Training moves many weights by less than half a step of those. Rounding to the nearest takes all of
that back. Here each goes to its farther neighbour in proportion to how near it has come.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..graph.ir import Graph, Tensor
from ..graph.packing import BFLOAT16, packed, unpacked
from ..graph.storage import real_values
from ..kernels.arrays import Array, blocks

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, so neighbours' errors cancel.
_FEWEST = 32  # Weights whose errors can cancel.
_ENOUGH = 0.98  # Of an update, that plain rounding must keep.
_SMALL = np.full(1, 1e-2, np.float32)


def dithered(masters: Mapping[int, Array], graph: Graph, filed: Graph) -> dict[int, Array]:
    """The masters, with those replaced whose change since `filed` rounding would shrink."""
    values = dict(masters)
    for index, master in masters.items():
        start = filed.tensors[index] if index < len(filed.tensors) else None
        if _is_half(graph.tensors[index]) and start and start.shape == master.shape:
            values[index] = with_update(graph.tensors[index], master, real_values(start))
    return values


def with_update(tensor: Tensor, master: Array, start: Array) -> Array:
    """Values that keep the master's change since `start`, once they are in this tensor's type."""
    if not _is_half(tensor) or master.size < _FEWEST:
        return master
    with np.errstate(all="ignore"):  # The writer refuses what overflows.
        return _rounded(tensor, master, start)


def _is_half(tensor: Tensor) -> bool:
    return tensor.type_name in ("float16", BFLOAT16)


def _bits(tensor: Tensor, values: Array) -> Array:
    """Of the nearest numbers. One more is the next number away from zero."""
    return packed(tensor, values.astype(tensor.dtype, copy=False)).view(np.uint16)


def _number(tensor: Tensor, bits: Array) -> Array:
    return unpacked(tensor, bits) if tensor.stored_as else bits.view(np.float16).astype(np.float32)


def _spacing(tensor: Tensor, bits: Array) -> Array:
    return np.asarray(np.abs(_number(tensor, bits + 1) - _number(tensor, bits)))


def _rounded(tensor: Tensor, master: Array, start: Array) -> Array:
    bits, update = _bits(tensor, master), master - start
    # Relative to each weight, or the few large ones would speak for all.
    step = _spacing(tensor, bits).clip(min=_spacing(tensor, _bits(tensor, _SMALL)))
    nearest = _number(tensor, bits)
    update /= step
    if not np.vdot((nearest - start) / step, update) < _ENOUGH * np.vdot(update, update):
        return master
    flat, wanted, bits = nearest.reshape(-1), master.reshape(-1), bits.reshape(-1)
    for block in blocks(flat.size, 1 << 16):
        is_beyond = np.abs(wanted[block]) > np.abs(flat[block])
        farther = _number(tensor, np.where(is_beyond, bits[block] + 1, bits[block] - 1))
        share = (wanted[block] - flat[block]) / (farther - flat[block])
        moves = np.arange(block.start, block.stop) * _GOLDEN % 1 < share
        flat[block][moves] = farther[moves]
    return nearest
