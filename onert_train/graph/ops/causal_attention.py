"""Causal self-attention for language models, in which each lane holds one token position.

Axis 0 of each array is the lane: one run of the model file, which takes one token. This is the only
operator that mixes lanes. Lanes with consecutive positions form a *segment*, which is one sequence.
A segment that starts at position `p` also attends to the first `p` lanes, so sequences can share a
prefix.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...kernels import attention
from ...kernels.arrays import Array, Shape
from .base import Call, Op, TensorSpec

MaskFunction = Callable[[int, int], Array]
"""Returns the attention mask for the positions from `start` to `stop`.

Its shape is (key-value heads, query heads per group, positions, keys up to `stop`).
"""

_KEY, _VALUE, _POSITION = 1, 2, 3  # Input slots. The queries are input 0.


class AttentionHeads(NamedTuple):
    """The head sizes of grouped-query attention."""

    num_kv_heads: int  # The number of key-value heads.
    group_size: int  # The query heads that share one key-value head.
    key_dim: int
    value_dim: int


class _Segment(NamedTuple):
    """The lanes that hold consecutive positions of one sequence."""

    lanes: slice
    start: int  # The position of its first lane.

    @property
    def stop(self) -> int:
        """The position after its last lane."""
        return int(self.start + self.lanes.stop - self.lanes.start)


def _find_segments(positions: Array) -> Iterator[_Segment]:
    """Yield the segments: a new one starts wherever a position does not follow the previous one."""
    flat = positions.reshape(-1)
    edges = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), len(flat)]
    return (_Segment(slice(start, stop), int(flat[start])) for start, stop in pairwise(edges))


class CausalAttention(Op):
    """Causal grouped-query attention. Its inputs are each lane's queries, key, value and position.

    Scores are multiplied by `scale`. If `soft_cap` is not 0, they then become
    `soft_cap * tanh(score / soft_cap)`.
    """

    joint_backward = True

    def __init__(
        self,
        heads: AttentionHeads,
        mask: MaskFunction,
        scale: float,
        soft_cap: float,
        shape: Shape,
        dtype: np.dtype[Any],
    ) -> None:
        self.heads = heads
        self.mask = mask
        self.scale = scale
        self.soft_cap = soft_cap
        self.outputs = [TensorSpec(shape, dtype)]
        features = heads.key_dim + heads.value_dim
        self.scratch_per_lane = (
            heads.num_kv_heads * (heads.group_size + 1) * features + 3 * features
        )

    def _query_view(self, array: Array, segment: _Segment) -> Array:
        """Return a segment's queries or outputs as (key-value heads, group, positions, dim)."""
        by_lane = array.reshape(len(array), self.heads.num_kv_heads, self.heads.group_size, -1)
        return by_lane[segment.lanes].transpose(1, 2, 0, 3)

    def _keys_or_values(self, call: Call, slot: int, segment: _Segment) -> Array:
        """Return input `slot` for a segment and its prefix, as (kv heads, 1, positions, dim)."""
        by_lane = call.inputs[slot].reshape(len(call.x), self.heads.num_kv_heads, 1, -1)
        visible = by_lane[segment.lanes]
        if segment.start:
            visible = np.concatenate([by_lane[: segment.start], visible])
        return visible.transpose(1, 2, 0, 3)

    def _operands(self, call: Call, segment: _Segment) -> tuple[Array, Array, Array, Array]:
        """Return a segment's queries, keys, values and mask."""
        keys = self._keys_or_values(call, _KEY, segment)
        values = self._keys_or_values(call, _VALUE, segment)
        return (
            self._query_view(call.x, segment),
            keys,
            values,
            self.mask(segment.start, segment.stop),
        )

    def forward(self, call: Call) -> None:
        for segment in _find_segments(call.inputs[_POSITION]):
            arguments = (
                *self._operands(call, segment),
                self._query_view(call.y, segment),
                self.scale,
            )
            if self.soft_cap:  # Only the NumPy kernel has soft capping.
                attention.attend(*arguments, self.soft_cap)
            else:
                call.backend.attend(*arguments)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the queries, keys, values and positions for `backward`."""
        return (0, _KEY, _VALUE, _POSITION)

    def backward(self, call: Call) -> None:
        dqueries, *kv_gradients = call.dxs[:_POSITION]
        kv_heads, group_size, *dims = self.heads
        for segment in _find_segments(call.inputs[_POSITION]):
            # The kernel writes key and value gradients for each query head. They are summed below.
            parts = [
                None
                if total is None
                else np.empty((group_size, segment.stop, kv_heads, dim), total.dtype)
                for total, dim in zip(kv_gradients, dims, strict=True)
            ]
            dk, dv = (None if part is None else part.transpose(2, 0, 1, 3) for part in parts)
            dq = None if dqueries is None else self._query_view(dqueries, segment)
            dy = self._query_view(call.dy, segment)
            arguments = *self._operands(call, segment), dy, dq, dk, dv, self.scale
            if self.soft_cap:
                attention.attend_gradients(*arguments, self.soft_cap)
            else:
                call.backend.attend_gradients(*arguments)
            for total, part in zip(kv_gradients, parts, strict=True):
                if total is not None and part is not None:
                    by_lane = total.reshape(len(total), kv_heads, -1)
                    part[:, segment.start :].sum(0, out=by_lane[segment.lanes])
                    by_lane[: segment.start] += part[:, : segment.start].sum(0)


class KVCacheAttention(CausalAttention):
    """Causal attention with a KV cache, for generation: the prefix comes from earlier calls."""

    def __init__(self, uncached: CausalAttention) -> None:
        super().__init__(
            uncached.heads, uncached.mask, uncached.scale, uncached.soft_cap, *uncached.outputs[0]
        )
        self._kv_cache: dict[int, Array] = {}  # By input slot.

    def _keys_or_values(self, call: Call, slot: int, segment: _Segment) -> Array:
        """Store the segment's keys or values in the cache, and return all up to its end."""
        new = call.inputs[slot].reshape(len(call.x), self.heads.num_kv_heads, 1, -1)[segment.lanes]
        cache = self._kv_cache.get(slot, new[:0])
        if len(cache) < segment.stop:
            capacity = segment.stop + segment.stop // 4
            cache = self._kv_cache[slot] = np.resize(cache, (capacity, *new.shape[1:]))
        cache[segment.start : segment.stop] = new
        return cache[: segment.stop].transpose(1, 2, 0, 3)
