"""Sets a model's weights from a dictionary of arrays, as `Model.set_weights` does.

The *master* weights are exact float32 values, kept beside tensors that may store them rounded.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.parameters import classify_constants
from ..analysis.weight_names import current_values, parameters_by_name
from ..errors import DataError
from ..graph.ir import Tensor, format_shape
from ..kernels.arrays import Array, Shape
from ..state import ModelState
from .quantization.requantize import requantize
from .shared_constants import split_shared_constants


def with_weights(state: ModelState, weights: Mapping[str, ArrayLike]) -> ModelState:
    """Return the model with the named parameters set to these values. The others are unchanged."""
    if not isinstance(weights, Mapping):
        raise DataError("weights are a dictionary by name, as `Model.weights` gives them")
    constants = classify_constants(state.graph)
    parameters = parameters_by_name(state.graph, constants)
    new_values = {}
    for name, array in weights.items():
        if name not in parameters:
            raise DataError(f"{state.name} has no weights '{name}'; `Model.weights` lists them")
        parameter = parameters[name]
        values = _validate_for_tensor(name, array, state.graph.tensors[parameter.tensor])
        if not np.array_equal(values, current_values(state, parameter.tensor)):
            new_values[parameter] = values
    if not new_values:
        return state
    changed = [parameter for parameter in constants.parameters if parameter in new_values]
    graph, split = split_shared_constants(state.graph, constants, changed)
    masters = {new.tensor: new_values[old] for old, new in zip(changed, split, strict=True)}
    # Quantized tensors are stored again from their master weights, because a bias needs its exact
    # values if a scale grows. Float tensors keep the rounding that they have.
    quantized = {
        i: values for i, values in state.master_weights.items() if graph.tensors[i].quantization
    }
    graph = requantize(graph, quantized | masters, {})
    return replace(state, graph=graph, master_weights={**state.master_weights, **masters})


def validate_weights(
    name: str, array: ArrayLike, shape: Shape, float_type: str = "float32"
) -> Array:
    """Return `array` as float32, after checking its shape and that it is finite in `float_type`."""
    values = np.asarray(array)
    if values.dtype.kind not in "fiub" or values.shape != shape:
        raise DataError(
            f"the weights '{name}' are numbers of shape {format_shape(shape)}, not {values.dtype} "
            f"{format_shape(values.shape)}"
        )
    if not (np.abs(values.astype(np.float64)) <= np.finfo(float_type).max).all():
        raise DataError(f"the weights '{name}' hold values that are not finite in {float_type}")
    return values.astype(np.float32)


def _validate_for_tensor(name: str, array: ArrayLike, tensor: Tensor) -> Array:
    """Return `array` as float32, after checking that the tensor can store it."""
    float_type = "float16" if tensor.dtype == np.float16 else "float32"
    values = validate_weights(name, array, tensor.shape, float_type)
    if tensor.positions is not None and np.delete(values, tensor.positions).any():
        raise DataError(f"the weights '{name}' are sparse, and must be 0 outside their pattern")
    return values
