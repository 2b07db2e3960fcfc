"""Gives each parameter a unique, stable name, and reads the weights by those names."""

from collections import Counter

import numpy as np

from ..graph.ir import Graph
from ..graph.storage import real_values
from ..kernels.arrays import Array
from ..state import ModelState
from .parameters import ClassifiedConstants, Parameter, classify_constants

_SPLIT_MARKER = "/split_"


def split_tensor_name(tensor_name: str, parameter: Parameter) -> str:
    """Return the name of a layer's own copy of a constant that a converter shared by value."""
    operation, slot = parameter.uses[0]
    return f"{tensor_name}{_SPLIT_MARKER}{operation.index}_{slot}"


def parameters_by_name(graph: Graph, constants: ClassifiedConstants) -> dict[str, Parameter]:
    """Return the parameters by name, which is usually the name of their tensor.

    A constant that a converter deduplicated gets one name per layer, and those names are the same
    before and after it is split. An empty or ambiguous name gets `%` and the tensor index appended.
    """
    already_split = {
        tensor.name.rpartition(_SPLIT_MARKER)[0]
        for tensor in graph.tensors
        if _SPLIT_MARKER in tensor.name
    }
    names = {}
    for parameter in constants.parameters:
        name = graph.tensors[parameter.tensor].name
        if parameter.needs_split or name in already_split:
            name = split_tensor_name(name, parameter)
        names[parameter] = name
    counts = Counter(names.values())
    parameters = {}
    for parameter, name in names.items():
        unique_name = name if name and counts[name] == 1 else f"{name}%{parameter.tensor}"
        parameters[unique_name] = parameter
    return parameters


def names_by_tensor(graph: Graph) -> dict[int, str]:
    """Return the name of each parameter, by the index of its tensor."""
    parameters = parameters_by_name(graph, classify_constants(graph))
    return {parameter.tensor: name for name, parameter in parameters.items()}


def current_values(state: ModelState, index: int) -> Array:
    """Return a parameter's unrounded values from training, or else its dequantized stored ones."""
    if index in state.master_weights:
        return state.master_weights[index]
    return real_values(state.graph.tensors[index])


def get_named_weights(state: ModelState) -> dict[str, Array]:
    """Return a float32 copy of every parameter, by name."""
    parameters = parameters_by_name(state.graph, classify_constants(state.graph))
    return {
        name: np.array(current_values(state, parameter.tensor), np.float32)
        for name, parameter in parameters.items()
    }
