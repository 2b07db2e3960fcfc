"""The trained numbers, as one flat array of float32 masters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..edits.requantize import may_rescale
from ..edits.trainable import Trainable, adapter_shape
from ..graph.ir import Graph, Tensor
from ..graph.ops.adapters import Adapter, Factors
from ..graph.ops.base import Role
from ..graph.storage import real_values
from ..kernels.arrays import Array, aligned_zeros
from ..kernels.backend import NUMPY, Backend
from .grid import Grid

_ALIGNMENT = 16


@dataclass
class _Adapter:
    """`weights = base + up @ down`. Only the two factors train."""

    base: Array | None  # None if it is merged late.
    up: slice
    down: slice
    rank: int

    def factors(self, flat: Array) -> tuple[Array, Array]:
        return flat[self.up].reshape(-1, self.rank), flat[self.down].reshape(self.rank, -1)


class Weights:
    """Programs read `live` and `adapters`: the masters themselves, unless the file rounds them.

    A worker's gradient has the layout of `flat`.
    """

    def __init__(
        self,
        trainable: Trainable,
        earlier: Mapping[int, Array],
        seed: int,
        dtype: np.dtype[Any],
        backend: Backend | None = NUMPY,
    ) -> None:
        """The `backend` rounds. Without one, nothing is rounded."""
        self._trainable = trainable
        graph, parameters, ranks = trainable.graph, trainable.parameters, trainable.ranks
        self.slices: dict[int, slice] = {}
        self._adapters: dict[int, _Adapter] = {}
        self._end = 0
        tensors = graph.tensors

        def start(index: int) -> Array:
            return earlier[index] if index in earlier else real_values(tensors[index])

        for parameter in parameters:
            index = parameter.tensor
            matrix = adapter_shape(tensors[index].shape, parameter.role)
            if index in ranks and matrix:
                up, down = (self._reserve(size * ranks[index]) for size in matrix)
                base = None if index in trainable.late else start(index)
                self._adapters[index] = _Adapter(base, up, down, ranks[index])
                self.slices[index] = slice(up.start, down.stop)
            else:
                self.slices[index] = self._reserve(tensors[index].size)
        self.flat = aligned_zeros(self._end, dtype)
        direct = [index for index in self.slices if index not in self._adapters]
        self.direct = {i: self.flat[self.slices[i]].reshape(tensors[i].shape) for i in direct}
        self.count = sum(view.size for view in self.direct.values())
        for index, view in self.direct.items():
            view[...] = start(index)
        for index, adapter in self._adapters.items():
            up_factor, down_factor = adapter.factors(self.flat)
            rng, spread = np.random.default_rng([seed, 5, index]), down_factor.shape[1] ** -0.5
            down_factor[...] = rng.normal(0, spread, down_factor.shape)
            self.count += up_factor.size + down_factor.size

        self.whole = [index for index in self.slices if index not in trainable.late]
        self._backend = backend
        self.follow(graph)
        self._masks = {
            i: _stored(tensors[i]) for i in self.slices if tensors[i].positions is not None
        }
        derived = self._grids.keys() | (self._adapters.keys() & self._masks)
        self._derived = {i: np.empty(tensors[i].shape, dtype) for i in sorted(derived)}
        self.has_derived = bool(derived)
        self.live = {i: self._derived.get(i, view) for i, view in self.direct.items()}
        self.adapters = {i: self._as_read(i) for i in self._adapters}
        self.nbytes = self.flat.nbytes + sum(array.nbytes for array in self._derived.values())
        bases = {i: own.base.nbytes for i, own in self._adapters.items() if own.base is not None}
        self.nbytes += sum(size for index, size in bases.items() if index in derived)
        self.merged_bytes = sum(bases.values())
        self.refresh()

    def follow(self, graph: Graph) -> None:
        """It rounds as this graph stores. Biases in int32 are fine enough to train as they are."""
        tensors = graph.tensors
        self._grids = {
            i: Grid(tensors[i], may_rescale(graph, i), self._backend)
            for i in self.whole
            if self._backend and tensors[i].quantization and tensors[i].dtype.itemsize < 4
        }

    def _as_read(self, index: int) -> Adapter:
        own, is_merged = self._adapters[index], index in self._derived
        base, down_at = self._derived.get(index, own.base), own.down.start - own.up.start
        return Adapter(base, *own.factors(self.flat), down_at, is_merged, self._masks.get(index))

    def _reserve(self, size: int) -> slice:
        start = -(-self._end // _ALIGNMENT) * _ALIGNMENT
        self._end = start + size
        return slice(start, self._end)

    def master(self, index: int) -> Array:
        if index in self.direct:
            return self.direct[index]
        adapter = self._adapters[index]
        assert adapter.base is not None
        up, down = adapter.factors(self.flat)
        merged: Array = (up @ down).reshape(adapter.base.shape)
        if index in self._masks:
            merged *= self._masks[index].reshape(merged.shape)
        merged += adapter.base
        return merged

    def masters(self, shared: bool) -> dict[int, Array]:
        """If they are `shared`, the next update changes them."""
        views = {index: self.master(index) for index in self.whole}
        return (
            views if shared else {i: a.copy() if i in self.direct else a for i, a in views.items()}
        )

    def late_factors(self) -> dict[int, Factors]:
        """Copies."""
        late = ((i, own) for i, own in self._adapters.items() if own.base is None)
        return {index: Factors(*map(np.array, own.factors(self.flat))) for index, own in late}

    def by_tensor(self, flat: Array) -> dict[int, Array]:
        """Views of an array like `flat`. Of adapters it has the late ones, each as one row."""
        views = {i: flat[self.slices[i]].reshape(view.shape) for i, view in self.direct.items()}
        return views | {index: flat[self.slices[index]] for index in sorted(self._trainable.late)}

    def named(self, names: Mapping[int, str]) -> dict[str, Array]:
        """Views of all that trains, by the tensors' names."""
        views = {names[index]: view for index, view in self.direct.items()}
        for index, adapter in self._adapters.items():
            views[f"{names[index]}.up"], views[f"{names[index]}.down"] = adapter.factors(self.flat)
        return views

    def refresh(self, rounds: bool = True) -> None:
        """After a change of `flat`: rounds as writing would, so that training sees the result."""
        for index, live in self._derived.items():
            if rounds and index in self._grids:
                self._grids[index].round(self.master(index), live)
            else:
                live[...] = self.master(index)

    def keep_sparse(self, gradient: Array) -> None:
        """Takes away the gradient of what a sparse tensor does not store."""
        for index, mask in self._masks.items():
            if index in self.direct:
                gradient[self.slices[index]] *= mask

    def rms_scale(self) -> Array:
        """Each filter's root mean square. Folded BatchNorm spreads those over many decades."""
        scale = np.ones_like(self.flat)
        head = {parameter.tensor for parameter in self._trainable.last_layer().parameters}
        for parameter in self._trainable.parameters:
            index, is_depthwise = parameter.tensor, parameter.role is Role.DEPTHWISE_FILTER
            is_filter = is_depthwise or parameter.role is Role.FILTER
            if is_filter and index in self.direct and index not in head:
                values = self.direct[index]
                axes = tuple(range(values.ndim - 1) if is_depthwise else range(1, values.ndim))
                rms = np.sqrt(np.mean(values * values, axis=axes, keepdims=True))
                scale[self.slices[index]].reshape(values.shape)[...] = rms if rms.any() else 1
        return scale


def _stored(tensor: Tensor) -> Array:
    """Which values a sparse tensor stores."""
    mask = np.zeros(tensor.size, bool)
    mask[tensor.positions] = True
    return mask
