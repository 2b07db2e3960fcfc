"""Decides which weights can take a LoRA adapter, and when the adapter is merged into them."""

import math

from ...graph.ir import Graph
from ...graph.ops.base import ParameterRole
from ...graph.storage import can_slice_rows
from ...kernels.arrays import Shape


def adapter_shape(shape: Shape, role: ParameterRole) -> tuple[int, int] | None:
    """Return the (rows, columns) of weights seen as a matrix, or None if LoRA does not apply."""
    if role is ParameterRole.FILTER:
        rows = shape[0]
    elif role is ParameterRole.MATRIX and math.prod(shape[:-2]) == 1:
        rows = shape[-2]
    else:
        return None
    return rows, math.prod(shape) // rows


def can_defer_merge(graph: Graph, index: int) -> bool:
    """Return whether the weights can stay as the file stores them until training ends.

    The adapter then runs beside the weights, and is merged once at the end. This needs a dense
    matrix whose layers have float outputs: between quantized activations, the weights' scale is
    tied to the scales of other tensors.
    """
    tensor = graph.tensors[index]
    if not can_slice_rows(tensor) or len(tensor.shape) != 2:
        return False
    return not any(graph.tensors[op.outputs[0]].quantization for op, _ in graph.consumers[index])
