"""Converts a quantized, float16 or sparse graph to dense float32.

There are two stages. `convert_to_float32` changes the tensors but keeps every operator, so that
operator indices stay valid during training. `remove_conversions` drops the Quantize and Dequantize
operators, which have nothing left to do, when the file is written.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from ...errors import ModelError
from ...graph.activation_ranges import implied_activations, same_quantization, with_activation
from ...graph.ir import OMITTED, Graph, Operation, Tensor
from ...graph.ops import find_op_def, get_op_def, op_label
from ...graph.ops.activations import FUSED_ACTIVATIONS, RELU_BOUNDS
from ...graph.ops.arithmetic import make_add_operation
from ...graph.ops.base import ActivationFusion, ValueEffect
from ...graph.storage import real_values
from ...graph.traversal import execution_order
from ..graph_editor import float_constant
from .requantize import find_duplicate_biases


def convert_to_float32(graph: Graph) -> Graph:
    """Return the graph with all real-valued tensors in float32. Every index stays the same."""
    for operation in graph.operations:
        _require_dequantizable(graph, operation)
    # In float, the per-signature copies of an integer bias can be one tensor again.
    duplicates = {i: first for i, first in find_duplicate_biases(graph).items() if i != first}
    changed = {
        operation.index: _remap_tensors(operation, inputs=duplicates, outputs={})
        for index in duplicates
        for operation, _ in graph.consumers[index]
    }
    # A quantized range can act as a ReLU. Float tensors have no range, so make it explicit.
    for index, activation in implied_activations(graph).items():
        producer = graph.producers[index]
        changed[producer.index] = with_activation(changed.get(producer.index, producer), activation)
    tensors = {index: _to_float32(tensor) for index, tensor in enumerate(graph.tensors)}
    return graph.with_edits(tensors, list(changed.values()))


def remove_conversions(graph: Graph) -> Graph:
    """Return a float32 graph without its type conversion operators, ready to be written.

    Tensors keep their indices, and some become unused.
    """
    sources: dict[int, int] = {}  # Maps each conversion's output to the tensor that replaces it.
    operations = []
    for operation in execution_order(graph):
        # ENCODE is a Quantize, and DECODE is a Dequantize or Densify.
        if get_op_def(operation).effect in (ValueEffect.ENCODE, ValueEffect.DECODE):
            sources[operation.outputs[0]] = sources.get(operation.inputs[0], operation.inputs[0])
        else:
            operations.append(_remap_tensors(operation, inputs=sources, outputs={}))

    # A model output must keep its index and name, so the operator before a removed conversion
    # writes to the output directly.
    output_sources = {output: sources[output] for output in graph.outputs if output in sources}
    redirected = {
        source: output
        for output, source in output_sources.items()
        if source in graph.producers and source not in graph.outputs
    }
    operations = [_remap_tensors(op, inputs=redirected, outputs=redirected) for op in operations]

    # If there is no such operator, or it already writes another output, adding zero makes a copy.
    tensors = list(graph.tensors)
    new_indices = count(len(graph.operations))
    copied_outputs = [output for output in output_sources if output not in redirected.values()]
    if copied_outputs:
        zero = len(tensors)
        tensors.append(float_constant("dequantize/zero", 0))
        for output in copied_outputs:
            source = redirected.get(sources[output], sources[output])
            operations.append(make_add_operation(next(new_indices), (source, zero), output))
    edited = replace(graph, tensors=tuple(tensors), operations=tuple(operations))
    return _unfuse_tanh(edited, new_indices)


def _require_dequantizable(graph: Graph, operation: Operation) -> None:
    """Raise `ModelError` if the operator might compute something else on float tensors."""
    tensors = [graph.tensors[i] for i in (*operation.inputs, *operation.outputs) if i != OMITTED]
    if not any(tensor.quantization for tensor in tensors):
        return
    op_def = find_op_def(operation)
    if not op_def:
        raise ModelError(f"{op_label(operation)} is not supported, so it cannot be dequantized")
    # Such an operator works on the stored integers. That equals the float result only if its first
    # input and last output have the same quantization.
    if op_def.reads_quantized and not same_quantization(tensors[0], tensors[-1]):
        raise ModelError(
            f"{op_label(operation)} reads the raw quantized values, so it cannot be dequantized"
        )


def _unfuse_tanh(graph: Graph, new_indices: Iterator[int]) -> Graph:
    """Turn each fused tanh into a separate operator, with an index from `new_indices`.

    LiteRT accepts a fused tanh only in hybrid layers: quantized weights with float activations.
    """
    tensors = list(graph.tensors)
    operations = []
    for operation in graph.operations:
        activation = operation.options.get("activation")
        is_tanh = activation in FUSED_ACTIVATIONS and activation not in RELU_BOUNDS
        if not is_tanh or get_op_def(operation).fusing is not ActivationFusion.ALWAYS:
            operations.append(operation)
            continue
        output = tensors[operation.outputs[0]]
        before_tanh = len(tensors)
        tensors.append(replace(output, name=f"{output.name}/before_tanh"))
        operations += [
            with_activation(replace(operation, outputs=(before_tanh,)), "NONE"),
            Operation(next(new_indices), str(activation), (before_tanh,), operation.outputs),
        ]
    return replace(graph, tensors=tuple(tensors), operations=tuple(operations))


def _remap_tensors(
    operation: Operation, inputs: Mapping[int, int], outputs: Mapping[int, int]
) -> Operation:
    """Return the operator with its input and output tensors replaced according to the mappings."""
    return replace(
        operation,
        inputs=tuple(inputs.get(index, index) for index in operation.inputs),
        outputs=tuple(outputs.get(index, index) for index in operation.outputs),
    )


def _to_float32(tensor: Tensor) -> Tensor:
    """Return a real-valued tensor as dense float32, and any other tensor unchanged."""
    needs_no_change = tensor.type_name in ("float32", "variant") and tensor.positions is None
    if needs_no_change or not tensor.is_real or tensor.unreadable:
        return tensor
    if tensor.data is None:
        return replace(tensor, dtype=np.dtype(np.float32), quantization=None, stored_as=None)
    return float_constant(tensor.name, real_values(tensor))
