"""Merges adapters into weights of few bits.

An adapter moves most weights by a small part of a step, so the nearest code is the old one, and
plain rounding takes back all that was learned. So each weight goes to its farther neighbour with a
chance in proportion to how near it has come. With 4 bits the noise of that is large, so the
weights that follow make up for each error, as far as the layer's inputs let them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from tempfile import gettempdir
from typing import BinaryIO

import numpy as np

from ..files import mapped_temporary, writing
from ..graph.ir import Graph, Quantization, Tensor
from ..graph.ops.adapters import Factors
from ..graph.packing import stored_bits
from ..graph.storage import divisor, fitted, holding, real_values, stored_range
from ..kernels.arrays import Array, blocks
from ..state import Merged, ModelState
from .dithering import with_update

_ALIGNMENT = 64
_BLOCK = 32  # Columns whose errors reach the later ones in one product.


def needs_sketch(tensor: Tensor) -> bool:
    return tensor.quantization is not None and stored_bits(tensor) < 8


def merging_bytes(graph: Graph, late: Collection[int]) -> int:
    return 32 * max((graph.tensors[index].size for index in late), default=0)


def merge(state: ModelState, factors: Mapping[int, Factors]) -> dict[int, Merged]:
    """The tensors are mapped from a temporary file, so they take the memory of the old ones."""
    found, places = dict[int, Merged](), []

    def write(file: BinaryIO) -> None:
        for index, own in factors.items():
            start, whole = _start_of(state, index, own)
            tensor = _merged(start, whole or own, np.random.default_rng(index))
            assert tensor.data is not None
            places.append((tensor.data.shape, tensor.data.dtype, file.tell()))
            file.write(tensor.data.tobytes() + bytes(-tensor.data.nbytes % _ALIGNMENT))
            found[index] = Merged(replace(tensor, data=None), whole)
            state.release_file()

    with writing(f"to {gettempdir()}"):
        mapping = mapped_temporary(write)
    return {
        index: Merged(replace(tensor, data=np.ndarray(shape, dtype, mapping, at)), whole)
        for (index, (tensor, whole)), (shape, dtype, at) in zip(found.items(), places, strict=True)
    }


def _start_of(state: ModelState, index: int, new: Factors) -> tuple[Tensor, Factors | None]:
    """The file's tensor with all adapters so far, if those are all that has changed it.

    Rounding once for each would pile up the noise.
    """
    tensor, filed = state.graph.tensors[index], state.file.graph.tensors[index : index + 1]
    if tensor in filed:
        return tensor, new
    last, earlier = state.merged.get(index, (None, None))
    return (filed[0], earlier.followed_by(new)) if earlier and last is tensor else (tensor, None)


def with_merged(state: ModelState, merged: Mapping[int, Merged]) -> ModelState:
    graph = state.graph.edited({index: own.tensor for index, own in merged.items()})
    masters = {index: values for index, values in state.masters.items() if index not in merged}
    return replace(state, graph=graph, masters=masters, merged={**state.merged, **merged})


def _merged(tensor: Tensor, factors: Factors, rng: np.random.Generator) -> Tensor:
    start = real_values(tensor)
    values = factors.up @ factors.down + start
    if not tensor.quantization:
        return holding(tensor, with_update(tensor, values, start))
    grid = _grid_for(tensor, values)
    steps, low, high = _limits(tensor, grid)
    noisy = (rng.random(values.shape, np.float32) - 0.5) * steps + values
    if factors.sketch is not None:
        _feed_errors_forward(noisy, values, (steps, low, high), factors.sketch)
    return holding(tensor, noisy, grid)


def _limits(tensor: Tensor, grid: Quantization) -> tuple[Array, Array, Array]:
    """Each weight's step, and the least and the most that it can be."""
    layout, (least, most) = grid.layout(tensor.shape), stored_range(tensor)
    scale, zero_point = grid.broadcast(2)
    own = divisor(scale), (least - zero_point) * scale, (most - zero_point) * scale
    steps, low, high = (
        np.broadcast_to(array.astype(np.float32), layout).reshape(tensor.shape) for array in own
    )
    return steps, low, high


def _grid_for(tensor: Tensor, values: Array) -> Quantization:
    """A new scale rounds all its weights again, so it comes only where clipping would cost more."""
    old, wide = tensor.quantization, fitted(tensor, values)
    assert old is not None
    steps, low, high = _limits(tensor, old)
    with np.errstate(over="ignore"):
        lost = np.square((values - values.clip(low, high)) / steps).reshape(old.layout(low.shape))
        grows = lost.mean(1 - old.axis if old.scale.size > 1 else None) > 1 / 12
    if not grows.any():
        return old
    scale = np.where(grows, wide.scale, old.scale)
    return replace(old, scale=scale, zero_point=np.where(grows, wide.zero_point, old.zero_point))


def _gains(variances: Array, directions: Array) -> Array:
    """For each column, how it best answers the error that those ahead have left on each direction.

    That allows for what the later columns will make up for, by a rank-one update of an inverse.
    """
    inverse, gains = np.eye(directions.shape[1]), np.empty_like(directions)
    for column in reversed(range(len(directions))):
        pull = inverse @ directions[column]
        gains[column] = gain = pull / (variances[column] + directions[column] @ pull)
        inverse -= np.outer(gain, pull)
    return gains


def _feed_errors_forward(
    noisy: Array, values: Array, limits: Sequence[Array], sketch: Array
) -> None:
    """Rounds `noisy` by columns, the loudest first, to keep its products near those of `values`."""
    sketch = sketch.astype(np.float64)
    order = np.argsort(-np.square(sketch).sum(0), kind="stable")
    variances, directions = np.square(sketch[0, order]), sketch[1:, order].T
    gains = _gains(variances, directions)
    left = np.zeros((directions.shape[1], len(values)))
    for block in blocks(len(order), _BLOCK):
        aims, wanted, steps, low, high = (a.T[order[block]] for a in (noisy, values, *limits))
        aims, within = aims - gains[block] @ left, gains[block] @ directions[block].T
        errors = np.zeros_like(aims)
        for at, aim in enumerate(aims):
            aim -= within[at, :at] @ errors[:at]
            aim[...] = np.rint(np.minimum(np.maximum(aim, low[at]), high[at]) / steps[at])
            aim *= steps[at]
            errors[at] = aim - wanted[at]
        left += directions[block].T @ errors
        noisy[:, order[block]] = aims.T
