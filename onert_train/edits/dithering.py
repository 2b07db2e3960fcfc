"""Rounds to float16 in a way that keeps small updates.

Training moves many weights by less than half a float16 step. Rounding to the nearest takes all of
that back. Here each goes to its farther neighbour in proportion to how near it has come.
"""

from collections.abc import Mapping

import numpy as np

from ..graph.ir import Graph
from ..graph.storage import real_values
from ..kernels.arrays import Array, blocks

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, so neighbours' errors cancel.
_FEWEST = 32  # Weights whose errors can cancel.
_ENOUGH = 0.98  # Of an update, that plain rounding must keep.


def dithered(masters: Mapping[int, Array], graph: Graph, filed: Graph) -> dict[int, Array]:
    """The masters, with those replaced whose change since `filed` rounding would shrink."""
    values = dict(masters)
    for index, master in masters.items():
        is_filed = index < len(filed.tensors) and master.size >= _FEWEST
        start = filed.tensors[index] if is_filed else None
        if graph.tensors[index].dtype == np.float16 and start and start.shape == master.shape:
            with np.errstate(all="ignore"):  # The writer refuses what overflows.
                values[index] = _rounded(master, real_values(start))
    return values


def _rounded(master: Array, start: Array) -> Array:
    nearest, update = master.astype(np.float16), master - start
    # Relative to each weight, or the few large ones would speak for all.
    step = np.spacing(np.abs(nearest)).astype(np.float32).clip(min=np.spacing(np.float16(1e-2)))
    update /= step
    if not np.vdot((nearest - start) / step, update) < _ENOUGH * np.vdot(update, update):
        return master
    flat, wanted = nearest.reshape(-1), master.reshape(-1)
    for block in blocks(flat.size, 1 << 16):
        rest = wanted[block] - flat[block]
        farther = np.nextafter(flat[block], np.copysign(np.inf, rest).astype(np.float16))
        share = rest / (farther.astype(np.float32) - flat[block])
        moves = np.arange(block.start, block.stop) * _GOLDEN % 1 < share
        flat[block][moves] = farther[moves]
    return nearest
