"""Adjustments that make a graph compute what the runtimes do, where they ignore part of the file.

Training must optimize the function that will be deployed, so the graph follows the runtimes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..graph.ir import Graph, Operation, Tensor
from ..graph.ops import find_op_def, get_op_def, op_label
from ..graph.ops.activations import Softmax
from ..graph.ops.base import ActivationFusion
from . import schema

_NON_CLAMP_ACTIVATIONS = ("TANH", "SIGN_BIT")


def apply_runtime_quirks(graph: Graph, identifier: bytes) -> tuple[Graph, list[str]]:
    """Return the graph as its runtime computes it, and warnings about likely mistakes in it."""
    affected = [op for op in graph.operations if _is_activation_ignored(op, identifier)]
    operations = [replace(op, options={**op.options, "activation": "NONE"}) for op in affected]
    tensors = _reinterpret_hybrid_weights(graph)
    adjusted = graph.with_edits(tensors, operations) if tensors or operations else graph
    return adjusted, list(_make_warnings(graph, affected))


def _is_activation_ignored(operation: Operation, identifier: bytes) -> bool:
    """Return whether the operator has a fused activation that the file's runtime does not apply."""
    activation = operation.options.get("activation", "NONE")
    if activation == "NONE" or not find_op_def(operation):
        return False
    fusing = get_op_def(operation).fusing  # AFTER: applied to the output. NEVER: not applied.
    # LiteRT's kernels only clamp, while ONE's interpreter also applies a fused tanh.
    only_clamps = fusing is ActivationFusion.AFTER and identifier == schema.TFLITE
    return fusing is ActivationFusion.NEVER or (
        only_clamps and activation in _NON_CLAMP_ACTIVATIONS
    )


def _make_warnings(graph: Graph, with_ignored_activation: list[Operation]) -> Iterator[str]:
    """Yield warnings about ignored activations, and about each softmax whose beta is 0."""
    if with_ignored_activation:
        first, *others = with_ignored_activation
        and_others = f" and {len(others)} more" if others else ""
        yield (
            f"the runtimes ignore the fused {first.options['activation']} of "
            f"{op_label(first)}{and_others}, and so does training."
        )
    for operation in graph.operations:
        if get_op_def(operation).build is Softmax and not operation.options.get("beta"):
            yield (
                f"{op_label(operation)} has no beta, so the runtimes give all classes one "
                "probability, and nothing can be learned through it."
            )


def _reinterpret_hybrid_weights(graph: Graph) -> dict[int, Tensor]:
    """Return replacements, by index, for the asymmetric 8-bit weights of hybrid operators.

    A hybrid operator has quantized weights and float activations. Its kernel treats the weights as
    signed and symmetric, whatever the file declares. A tensor that other operators read too would
    have two meanings, and is marked as unreadable.
    """
    asymmetric = {
        index: tensor for index, tensor in enumerate(graph.tensors) if _is_asymmetric_8bit(tensor)
    }
    if not asymmetric:
        return {}
    # Operators' indices are not validated yet, so they are looked up in sets, not in the graph.
    floats = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype.kind == "f"}
    hybrid_weights = set()
    other_inputs = set()
    for operation in graph.operations:
        has_float_outputs = floats.issuperset(operation.outputs)
        for slot, index in enumerate(operation.inputs):
            # `roles` has the input positions at which the operator takes parameters.
            if has_float_outputs and slot in get_op_def(operation).roles:
                hybrid_weights.add(index)
            else:
                other_inputs.add(index)
    replacements = {}
    for index, tensor in asymmetric.items():
        if index in hybrid_weights and index in other_inputs:
            reason = "has a zero point or sign that only some of its operators heed"
            replacements[index] = replace(tensor, unreadable=reason)
        elif index in hybrid_weights:
            replacements[index] = _view_as_symmetric_int8(tensor)
    return replacements


def _is_asymmetric_8bit(tensor: Tensor) -> bool:
    """Return whether a tensor is a quantized constant of uint8, or of int8 with a zero point."""
    if tensor.data is None or not tensor.quantization or tensor.type_name not in ("int8", "uint8"):
        return False
    return tensor.dtype == np.uint8 or bool(tensor.quantization.zero_point.any())


def _view_as_symmetric_int8(tensor: Tensor) -> Tensor:
    """Return a tensor with the same bytes and scales, but of int8 and with zero points of 0."""
    assert tensor.data is not None and tensor.quantization is not None
    zero_point = np.zeros_like(tensor.quantization.zero_point)
    quantization = replace(tensor.quantization, zero_point=zero_point)
    data = tensor.data.view(np.int8)
    return replace(tensor, dtype=data.dtype, data=data, quantization=quantization)
