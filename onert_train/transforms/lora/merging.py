"""Merges trained LoRA adapters into weights that are stored in few bits.

An adapter moves most weights by a small fraction of a quantization step, so rounding to nearest
would restore the old weights and lose all that was learned. Stochastic rounding keeps the update on
average. At 4 bits its noise is large, so it is combined with GPTQ-style error compensation. The
modules `stochastic_rounding` and `error_compensation` describe the two techniques.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from ...files import map_temporary_file
from ...graph.bit_packing import stored_bits
from ...graph.ir import Graph, Quantization, Tensor
from ...graph.ops.lora import LoRAFactors
from ...graph.storage import (
    nonzero_scale,
    quantization_for_values,
    real_values,
    stored_range,
    with_values,
)
from ...kernels.arrays import Array
from ...state import MergedWeights, ModelState
from ..quantization.error_compensation import QuantizationGrid, round_with_error_compensation
from ..quantization.stochastic_rounding import round_preserving_update

_ALIGNMENT_BYTES = 64
_WORKING_BYTES_PER_WEIGHT = 32
_ROUNDING_ERROR_VARIANCE = 1 / 12  # Of a uniform rounding error, in squared quantization steps.


def needs_sketch(tensor: Tensor) -> bool:
    """Return whether the tensor has so few bits that merging needs statistics of its inputs."""
    return tensor.quantization is not None and stored_bits(tensor) < 8


def estimate_merge_bytes(graph: Graph, tensors: Collection[int]) -> int:
    """Estimate the peak memory for merging adapters into these tensors, one at a time."""
    largest = max((graph.tensors[index].size for index in tensors), default=0)
    return _WORKING_BYTES_PER_WEIGHT * largest


def merge_adapters(
    state: ModelState, factors: Mapping[int, LoRAFactors]
) -> dict[int, MergedWeights]:
    """Merge each adapter into its tensor, and return the new tensors by index.

    Their data is memory-mapped from a temporary file, so that they need no more memory than the
    tensors that they replace, which are mapped from the model file.
    """
    merged: dict[int, MergedWeights] = {}
    array_layouts = {}

    def write_tensors(file: BinaryIO) -> None:
        for index, adapter in factors.items():
            base, total_adapter = _choose_base(state, index, adapter)
            tensor = _merge_tensor(base, total_adapter or adapter, np.random.default_rng(index))
            assert tensor.data is not None
            array_layouts[index] = tensor.data.shape, tensor.data.dtype, file.tell()
            file.write(tensor.data.tobytes() + bytes(-tensor.data.nbytes % _ALIGNMENT_BYTES))
            merged[index] = MergedWeights(replace(tensor, data=None), total_adapter)
            state.release_mapped_pages()

    buffer = map_temporary_file(write_tensors)
    for index, (shape, dtype, offset) in array_layouts.items():
        tensor = replace(merged[index].tensor, data=np.ndarray(shape, dtype, buffer, offset))
        merged[index] = MergedWeights(tensor, merged[index].factors)
    return merged


def with_merged_weights(state: ModelState, merged: Mapping[int, MergedWeights]) -> ModelState:
    """Return the model with the tensors that `merge_adapters` returned in place of the old ones."""
    graph = state.graph.with_edits({index: result.tensor for index, result in merged.items()})
    masters = {
        index: values for index, values in state.master_weights.items() if index not in merged
    }
    return replace(
        state,
        graph=graph,
        master_weights=masters,
        merged_weights={**state.merged_weights, **merged},
    )


def _choose_base(
    state: ModelState, index: int, adapter: LoRAFactors
) -> tuple[Tensor, LoRAFactors | None]:
    """Return the tensor to merge into, and the combination of all adapters since the file was read.

    Rounding once per adapter would accumulate noise. So if only adapters have changed the tensor,
    all of them are merged into the file's original. Otherwise the result is the current tensor and
    None, and only the new adapter is merged.
    """
    tensor = state.graph.tensors[index]
    originals = state.file.graph.tensors
    if index < len(originals) and tensor is originals[index]:
        return tensor, adapter
    previous = state.merged_weights.get(index)
    if previous and previous.factors and previous.tensor is tensor:
        return originals[index], previous.factors.combined_with(adapter)
    return tensor, None


def _merge_tensor(tensor: Tensor, adapter: LoRAFactors, rng: np.random.Generator) -> Tensor:
    """Return the tensor with `up @ down` added, in its own number type."""
    base = real_values(tensor)
    target = adapter.up @ adapter.down + base
    if not tensor.quantization:
        return with_values(tensor, round_preserving_update(tensor, target, base))
    quantization = _choose_quantization(tensor, target)
    grid = _expand_quantization(tensor, quantization)
    # Adding uniform noise of one step and then rounding to nearest is stochastic rounding.
    weights = (rng.random(target.shape, np.float32) - 0.5) * grid.step + target
    if adapter.input_statistics is not None:
        round_with_error_compensation(weights, target, grid, adapter.input_statistics)
    return with_values(tensor, weights, quantization)


def _expand_quantization(tensor: Tensor, quantization: Quantization) -> QuantizationGrid:
    """Return the step size and the lowest and highest value for each of the tensor's weights."""
    layout = quantization.layout(tensor.shape)
    min_integer, max_integer = stored_range(tensor)
    scale, zero_point = quantization.broadcast(2)

    def expand(array: Array) -> Array:
        return np.broadcast_to(array.astype(np.float32), layout).reshape(tensor.shape)

    return QuantizationGrid(
        step=expand(nonzero_scale(scale)),
        low=expand((min_integer - zero_point) * scale),
        high=expand((max_integer - zero_point) * scale),
    )


def _choose_quantization(tensor: Tensor, values: Array) -> Quantization:
    """Return the tensor's quantization, widened for the channels or blocks that `values` outgrow.

    A new scale rounds all of its weights again, so it is used only where clipping would cost more.
    """
    old = tensor.quantization
    assert old is not None
    wider = quantization_for_values(tensor, values)
    step, low, high = _expand_quantization(tensor, old)
    # The axis of the 2-D layout along which weights share a scale, or None if all share one.
    axis_within_scale = 1 - old.axis if old.scale.size > 1 else None
    with np.errstate(over="ignore"):
        clipping_error = np.square((values - values.clip(low, high)) / step)
        mean_error = clipping_error.reshape(old.layout(tensor.shape)).mean(axis_within_scale)
    needs_wider = mean_error > _ROUNDING_ERROR_VARIANCE
    if not needs_wider.any():
        return old
    return replace(
        old,
        scale=np.where(needs_wider, wider.scale, old.scale),
        zero_point=np.where(needs_wider, wider.zero_point, old.zero_point),
    )
