"""A model's parameters as float32 arrays by name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DataError
from ..graph.ir import Graph, Tensor, show
from ..graph.storage import real_values
from ..kernels.arrays import Array, Shape
from ..state import ModelState
from .editor import split_merged
from .parameters import Census, Parameter, take_census
from .requantize import store

_SPLIT = "/split_"


def _by_name(graph: Graph, census: Census) -> dict[str, Parameter]:
    """A constant that layers share by accident has a name per layer, before and after its split."""
    sources = {
        tensor.name.rpartition(_SPLIT)[0] for tensor in graph.tensors if _SPLIT in tensor.name
    }
    names = {}
    for parameter in census.parameters:
        name, (operation, slot) = graph.tensors[parameter.tensor].name, parameter.uses[0]
        is_shared = parameter.merged or name in sources
        names[parameter] = f"{name}{_SPLIT}{operation.index}_{slot}" if is_shared else name
    counts = Counter(names.values())
    return {n if n and counts[n] == 1 else f"{n}%{p.tensor}": p for p, n in names.items()}


def _values(state: ModelState, index: int) -> Array:
    return (
        state.masters[index] if index in state.masters else real_values(state.graph.tensors[index])
    )


def names_by_tensor(graph: Graph) -> dict[int, str]:
    return {p.tensor: name for name, p in _by_name(graph, take_census(graph)).items()}


def named_weights(state: ModelState) -> dict[str, Array]:
    parameters = _by_name(state.graph, take_census(state.graph))
    return {name: np.array(_values(state, p.tensor), np.float32) for name, p in parameters.items()}


def with_weights(state: ModelState, weights: Mapping[str, ArrayLike]) -> ModelState:
    if not isinstance(weights, Mapping):
        raise DataError("weights are a dictionary by name, as `Model.weights` gives them")
    census = take_census(state.graph)
    known, changes = _by_name(state.graph, census), {}
    for name, given in weights.items():
        if name not in known:
            raise DataError(f"{state.name} has no weights '{name}'; `Model.weights` lists them")
        values = _fitting(name, given, state.graph.tensors[known[name].tensor])
        if not np.array_equal(values, _values(state, known[name].tensor)):
            changes[known[name]] = values
    if not changes:
        return state
    chosen = [parameter for parameter in census.parameters if parameter in changes]
    graph, apart = split_merged(state.graph, census, chosen)
    masters = {new.tensor: changes[old] for old, new in zip(chosen, apart, strict=True)}
    # Biases need their real values if a scale grows. Others stay as they have been rounded.
    quantized = {i: values for i, values in state.masters.items() if graph.tensors[i].quantization}
    graph = store(graph, quantized | masters, {})
    return replace(state, graph=graph, masters={**state.masters, **masters})


def as_weights(name: str, given: ArrayLike, shape: Shape, limits: str = "float32") -> Array:
    values = np.asarray(given)
    if values.dtype.kind not in "fiub" or values.shape != shape:
        raise DataError(
            f"the weights '{name}' are numbers of shape {show(shape)}, not {values.dtype} "
            f"{show(values.shape)}"
        )
    if not (np.abs(values.astype(np.float64)) <= np.finfo(limits).max).all():
        raise DataError(f"the weights '{name}' hold values that are not finite in {limits}")
    return values.astype(np.float32)


def _fitting(name: str, given: ArrayLike, tensor: Tensor) -> Array:
    limits = "float16" if tensor.dtype == np.float16 else "float32"
    values = as_weights(name, given, tensor.shape, limits)
    if tensor.positions is not None and np.delete(values, tensor.positions).any():
        raise DataError(f"the weights '{name}' are sparse, and cannot hold values at other places")
    return values
