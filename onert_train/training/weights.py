"""`Weights`: all trainable values in one flat array, and the views that the model reads.

The flat array holds float master weights, which the optimizer updates. For a quantized tensor the
forward pass reads a rounded copy instead; see `qat.fake_quant`. For a tensor with a LoRA adapter,
the flat array holds only the adapter's two factors. A *deferred* adapter runs beside the file's
weights and is merged only at export, so its tensor is not *materialized* in float during training.

LoRA: Hu et al. 2021, "LoRA: Low-Rank Adaptation of Large Language Models".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph.ir import Graph, Tensor
from ..graph.ops.lora import LoRAAdapter, LoRAFactors
from ..graph.storage import real_values
from ..kernels.arrays import Array, aligned_zeros
from ..kernels.backend import NUMPY, Backend
from ..random_streams import Stream
from ..transforms.lora.targets import adapter_shape
from ..transforms.quantization.requantize import can_rescale
from ..transforms.trainable import TrainableGraph
from .qat.fake_quant import FakeQuantizer

_ALIGNMENT = 16  # Each tensor starts at a multiple of this many elements.


@dataclass
class _AdapterLayout:
    """The places of a LoRA adapter's factors in the flat array. `weights = base + up @ down`."""

    base: Array | None  # The frozen weights, or None if merging is deferred until export.
    up: slice
    down: slice
    rank: int

    def get_factors(self, flat: Array) -> tuple[Array, Array]:
        """Return views of the matrices `up` and `down`."""
        return flat[self.up].reshape(-1, self.rank), flat[self.down].reshape(self.rank, -1)


class Weights:
    """The trainable values of a model. All dictionaries are keyed by tensor index.

    The optimizer writes to `flat`, and gradients have the same layout. The compiled model reads
    `forward_weights` and `adapters`. Those are views of `flat` where possible. Quantized tensors,
    and sparse tensors with an adapter, are derived copies that `refresh` must update.
    """

    def __init__(
        self,
        trainable: TrainableGraph,
        saved_masters: Mapping[int, Array],
        seed: int,
        dtype: np.dtype[Any],
        backend: Backend | None = NUMPY,
    ) -> None:
        """Start from the master weights of an earlier run, or else from the graph's values.

        `backend` does the fake quantization. If it is None, no tensor is rounded.
        """
        tensors = trainable.graph.tensors
        self._trainable = trainable
        self._backend = backend
        self._size = 0
        self.slices: dict[int, slice] = {}  # Each tensor's part of `flat`.
        self._adapter_layouts: dict[int, _AdapterLayout] = {}
        self._plan_layout(saved_masters)

        self.flat = aligned_zeros(self._size, dtype)
        self._views = {  # The tensors that train in full, without an adapter.
            index: self.flat[part].reshape(tensors[index].shape)
            for index, part in self.slices.items()
            if index not in self._adapter_layouts
        }
        self._initialize(saved_masters, seed)

        # The tensors whose full values are available during training.
        self.materialized = [i for i in self.slices if i not in trainable.deferred_merges]
        self.set_graph(trainable.graph)
        self._sparsity_masks = {
            index: _make_sparsity_mask(tensors[index])
            for index in self.slices
            if tensors[index].positions is not None
        }
        sparse_with_adapter = self._adapter_layouts.keys() & self._sparsity_masks.keys()
        self._derived = {
            index: np.empty(tensors[index].shape, dtype)
            for index in sorted(self._quantizers.keys() | sparse_with_adapter)
        }
        self.forward_weights = {i: self._derived.get(i, view) for i, view in self._views.items()}
        self.adapters = {index: self._make_adapter(index) for index in self._adapter_layouts}
        self.refresh()

    def _plan_layout(self, saved_masters: Mapping[int, Array]) -> None:
        """Assign a slice of the flat array to each tensor, or to its adapter's factors."""
        trainable = self._trainable
        for parameter in trainable.parameters:
            index = parameter.tensor
            tensor = trainable.graph.tensors[index]
            matrix_shape = adapter_shape(tensor.shape, parameter.role)
            if index not in trainable.lora_ranks or not matrix_shape:
                self.slices[index] = self._reserve(tensor.size)
                continue
            rank = trainable.lora_ranks[index]
            rows, columns = matrix_shape
            up = self._reserve(rows * rank)
            down = self._reserve(columns * rank)
            base = None
            if index not in trainable.deferred_merges:
                base = self._read_initial_values(index, saved_masters)
            self._adapter_layouts[index] = _AdapterLayout(base, up, down, rank)
            self.slices[index] = slice(up.start, down.stop)

    def _reserve(self, size: int) -> slice:
        """Return the next aligned slice of the flat array."""
        start = (self._size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        self._size = start + size
        return slice(start, self._size)

    def _read_initial_values(self, index: int, saved_masters: Mapping[int, Array]) -> Array:
        if index in saved_masters:
            return saved_masters[index]
        return real_values(self._trainable.graph.tensors[index])

    def _initialize(self, saved_masters: Mapping[int, Array], seed: int) -> None:
        """Fill the flat array. An adapter's `up` stays zero, so at first it changes nothing."""
        for index, view in self._views.items():
            view[...] = self._read_initial_values(index, saved_masters)
        for index, layout in self._adapter_layouts.items():
            _, down = layout.get_factors(self.flat)
            rng = np.random.default_rng([seed, Stream.LORA_INIT, index])
            down[...] = rng.normal(0, down.shape[1] ** -0.5, down.shape)

    def _make_adapter(self, index: int) -> LoRAAdapter:
        """Return an adapter's arrays in the form that the compiled model reads."""
        layout = self._adapter_layouts[index]
        up, down = layout.get_factors(self.flat)
        return LoRAAdapter(
            base=self._derived.get(index, layout.base),
            up=up,
            down=down,
            down_offset=layout.down.start - layout.up.start,
            is_merged=index in self._derived,
            mask=self._sparsity_masks.get(index),
        )

    @property
    def parameter_count(self) -> int:
        """The number of values that train."""
        count = sum(view.size for view in self._views.values())
        return count + sum(lora.up.size + lora.down.size for lora in self.adapters.values())

    @property
    def has_derived(self) -> bool:
        """Whether `refresh` has any copies to update."""
        return bool(self._derived)

    @property
    def nbytes(self) -> int:
        """The size of the flat array, the derived copies and the frozen weights that those need."""
        total = self.flat.nbytes + sum(array.nbytes for array in self._derived.values())
        for index, layout in self._adapter_layouts.items():
            if layout.base is not None and index in self._derived:
                total += layout.base.nbytes
        return total

    @property
    def merged_bytes(self) -> int:
        """The memory that `get_master_weights` needs to merge the adapters."""
        layouts = self._adapter_layouts.values()
        return sum(layout.base.nbytes for layout in layouts if layout.base is not None)

    def set_graph(self, graph: Graph) -> None:
        """Use this graph's scales and zero points for fake quantization from now on."""
        self._quantizers: dict[int, FakeQuantizer] = {}
        if self._backend is None:
            return
        for index in self.materialized:
            tensor = graph.tensors[index]
            # Biases in int32 have such fine steps that they need no rounding.
            if tensor.quantization and tensor.dtype.itemsize < 4:
                may_rescale = can_rescale(graph, index)
                self._quantizers[index] = FakeQuantizer(tensor, may_rescale, self._backend)

    def refresh(self, quantize: bool = True) -> None:
        """Update the derived copies after `flat` has changed, rounding them if `quantize`."""
        for index, derived in self._derived.items():
            if quantize and index in self._quantizers:
                self._quantizers[index].round(self._get_master(index), derived)
            else:
                derived[...] = self._get_master(index)

    def _get_master(self, index: int) -> Array:
        """Return a tensor's float values: a view, or a new array with its adapter merged in."""
        if index in self._views:
            return self._views[index]
        layout = self._adapter_layouts[index]
        assert layout.base is not None
        up, down = layout.get_factors(self.flat)
        merged: Array = (up @ down).reshape(layout.base.shape)
        if index in self._sparsity_masks:
            merged *= self._sparsity_masks[index].reshape(merged.shape)
        merged += layout.base
        return merged

    def get_master_weights(self, share_weights: bool) -> dict[int, Array]:
        """Return the float values of the materialized tensors.

        With `share_weights` they may be views of `flat`, which the next update changes.
        """
        masters = {}
        for index in self.materialized:
            values = self._get_master(index)
            needs_copy = index in self._views and not share_weights
            masters[index] = values.copy() if needs_copy else values
        return masters

    def copy_deferred_factors(self) -> dict[int, LoRAFactors]:
        """Return copies of the factors of the adapters that are merged only at export."""
        factors = {}
        for index, layout in self._adapter_layouts.items():
            if layout.base is None:
                up, down = layout.get_factors(self.flat)
                factors[index] = LoRAFactors(up.copy(), down.copy())
        return factors

    def split_by_tensor(self, flat: Array) -> dict[int, Array]:
        """Return each tensor's view of an array with the flat layout, such as a gradient.

        A deferred adapter gives one vector that holds both factors. Other adapters are left out.
        """
        views = {i: flat[self.slices[i]].reshape(view.shape) for i, view in self._views.items()}
        for index in sorted(self._trainable.deferred_merges):
            views[index] = flat[self.slices[index]]
        return views

    def get_named_views(self, names: Mapping[int, str]) -> dict[str, Array]:
        """Return views of all trainable values by name. An adapter has NAME.up and NAME.down."""
        views = {names[index]: view for index, view in self._views.items()}
        for index, layout in self._adapter_layouts.items():
            up, down = layout.get_factors(self.flat)
            views[f"{names[index]}.up"] = up
            views[f"{names[index]}.down"] = down
        return views

    def mask_sparse_gradient(self, gradient: Array) -> None:
        """Zero the gradient of the elements that a sparse tensor does not store."""
        for index, mask in self._sparsity_masks.items():
            if index in self._views:
                gradient[self.slices[index]] *= mask


def _make_sparsity_mask(tensor: Tensor) -> Array:
    """Return a flat mask of the elements that a sparse tensor stores."""
    mask = np.zeros(tensor.size, bool)
    mask[tensor.positions] = True
    return mask
