"""The trained numbers, as one flat array of float32 masters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..edits.requantize import may_rescale
from ..edits.trainable import Trainable, adapter_shape
from ..graph.ops.base import Role
from ..graph.storage import fitted, real_values, rounded
from ..kernels.arrays import Array, aligned_zeros

_ALIGNMENT = 16


@dataclass
class _Adapter:
    """`weights = base + up @ down`. Only the two factors train."""

    base: Array
    up: slice
    down: slice
    rank: int

    def factors(self, flat: Array) -> tuple[Array, Array]:
        return flat[self.up].reshape(-1, self.rank), flat[self.down].reshape(self.rank, -1)


class Weights:
    """Programs read `live`. That is the masters themselves, unless they are rounded or adapted.

    A worker's gradient has the layout of `flat`, followed by room for each adapted matrix.
    """

    def __init__(
        self,
        trainable: Trainable,
        earlier: Mapping[int, Array],
        seed: int,
        dtype: np.dtype[Any],
        rounds: bool = True,
    ) -> None:
        graph, parameters, ranks = self._trainable = trainable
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
                self._adapters[index] = _Adapter(start(index), up, down, ranks[index])
            else:
                self.slices[index] = self._reserve(tensors[index].size)
        self.flat = aligned_zeros(self._end, dtype)
        self.count = sum(s.stop - s.start for s in self.slices.values())
        self.direct = {i: self.flat[s].reshape(tensors[i].shape) for i, s in self.slices.items()}
        for index, view in self.direct.items():
            view[...] = start(index)
        for index, adapter in self._adapters.items():
            up_factor, down_factor = adapter.factors(self.flat)
            spread = down_factor.shape[1] ** -0.5
            down_factor[...] = np.random.default_rng([seed, 5, index]).normal(
                0, spread, down_factor.shape
            )
            self.count += up_factor.size + down_factor.size
            self.slices[index] = self._reserve(tensors[index].size)

        # Biases in int32 are fine enough to train as they are.
        coarse = [
            i for i in self.slices if tensors[i].quantization and tensors[i].dtype.itemsize < 4
        ]
        self._rounded = {i: may_rescale(graph, i) for i in coarse} if rounds else {}
        derived = {*self._rounded, *self._adapters}
        self.has_derived = bool(derived)
        self.live = self.direct | {i: np.empty(tensors[i].shape, dtype) for i in derived}
        self.nbytes = self.flat.nbytes + sum(self.live[i].nbytes for i in derived)
        self.nbytes += sum(adapter.base.nbytes for adapter in self._adapters.values())
        self._masks: dict[int, Array] = {}  # Which values a sparse tensor stores.
        for index in self.slices:
            if (positions := tensors[index].positions) is not None:
                self._masks[index] = np.zeros(tensors[index].size, bool)
                self._masks[index][positions] = True
        self.refresh()

    def _reserve(self, size: int) -> slice:
        start = -(-self._end // _ALIGNMENT) * _ALIGNMENT
        self._end = start + size
        return slice(start, self._end)

    def master(self, index: int) -> Array:
        if index in self.direct:
            return self.direct[index]
        adapter = self._adapters[index]
        up, down = adapter.factors(self.flat)
        change = (up @ down).reshape(-1) * self._masks.get(index, True)
        merged: Array = adapter.base + change.reshape(adapter.base.shape)
        return merged

    def masters(self, shared: bool) -> dict[int, Array]:
        """If they are `shared`, the next update changes them."""
        views = {index: self.master(index) for index in self.slices}
        return (
            views if shared else {i: a.copy() if i in self.direct else a for i, a in views.items()}
        )

    def by_tensor(self, flat: Array) -> dict[int, Array]:
        """Views of an array like `flat`, for the tensors that train without an adapter."""
        return {i: flat[self.slices[i]].reshape(view.shape) for i, view in self.direct.items()}

    def refresh(self, rounds: bool = True) -> None:
        """After a change of `flat`: rounds as writing would, so that training sees the result."""
        coarse = self._rounded if rounds else {}
        for index in {*self._adapters, *self._rounded} - coarse.keys():
            self.live[index][...] = self.master(index)
        for index, rescales in coarse.items():
            tensor, values = self._trainable.graph.tensors[index], self.master(index)
            assert tensor.quantization is not None
            quantization = fitted(tensor, values) if rescales else tensor.quantization
            self.live[index][...] = rounded(tensor, values, quantization)

    def pull_back(self, gradient: Array) -> Array:
        """From the gradient of `live` to that of `flat`. It passes straight through rounding."""
        for index, mask in self._masks.items():
            gradient[self.slices[index]] *= mask
        for index, adapter in self._adapters.items():
            (up, down), (dup, ddown) = adapter.factors(self.flat), adapter.factors(gradient)
            whole = gradient[self.slices[index]].reshape(len(up), -1)
            np.matmul(whole, down.T, out=dup)
            np.matmul(up.T, whole, out=ddown)
            whole.fill(0)
        return gradient[: len(self.flat)]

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
