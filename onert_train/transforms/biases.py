"""Adds biases to layers that have none, for `--add-bias` and for new heads.

The onert runtime rejects a bias input on some layers, such as a transposed convolution. When a
file is written, a bias that was added to such a layer becomes a separate Add operator.

onert is Samsung ONE's runtime, and circle is its variant of the TFLite format. `layer_slots` has
the positions of a layer's data, weights and bias among its inputs.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from itertools import count

import numpy as np

from ..analysis.layers import weights_input
from ..circle.reader import ModelFile
from ..graph.activation_ranges import with_activation
from ..graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ..graph.ops import get_op_def
from ..graph.ops.arithmetic import make_add_operation
from ..graph.ops.base import ParameterRole, find_stored_tensor
from ..graph.ops.linear import integer_bias_type
from ..graph.sharing import FileLocation
from .graph_editor import GraphEditor, float_constant


def bias_quantization(activation: Quantization, weights: Quantization) -> Quantization:
    """Return the quantization of an integer layer's bias: the input scale times the weight scale.

    Integer kernels require this, as they add the bias to sums of quantized inputs times weights.
    """
    scale = (activation.scale.astype(np.float64) * weights.scale).astype(np.float32)
    return Quantization(scale, np.zeros(scale.size, np.int64))


def make_zero_bias(name: str, graph: Graph, layer: Operation, weights: Tensor) -> Tensor:
    """Return an all-zero bias of the size and type that `layer` needs with these weights."""
    op_def = get_op_def(layer)
    input_slot, weights_slot, _ = op_def.layer_slots
    is_depthwise = op_def.roles[weights_slot] is ParameterRole.DEPTHWISE_FILTER
    num_channels = weights.shape[-1] if is_depthwise else weights.shape[0]
    input_quantization = graph.tensors[layer.input(input_slot)].quantization
    if not (input_quantization and weights.quantization):
        return float_constant(name, np.zeros(num_channels))
    zeros = np.zeros(num_channels, integer_bias_type(layer, graph.tensors, op_def.layer_slots))
    quantization = bias_quantization(input_quantization, weights.quantization)
    return Tensor(name, (num_channels,), zeros.dtype, zeros, quantization)


def add_biases(graph: Graph, layers: Collection[Operation]) -> Graph:
    """Give a zero bias to those of `layers` that have none.

    Layers of other signatures that share their weights get a bias too. Float layers with the same
    weights share one bias. Each integer layer gets its own, as its scale depends on the input's.
    """
    editor = GraphEditor(graph)
    new_biases: dict[Hashable, int] = {}
    weights_with_new_bias: set[int] = set()
    active_signature_first = sorted(graph.operations, key=graph.entry_contains, reverse=True)
    for operation in active_signature_first:
        slots = get_op_def(operation).layer_slots
        if not slots:
            continue
        activation, weights, bias = map(operation.input, slots)
        stored_weights = find_stored_tensor(graph, weights)
        if graph.entry_contains(operation):
            is_selected = operation in layers
        else:
            is_selected = stored_weights in weights_with_new_bias
        if not is_selected or bias != OMITTED or graph.tensors[stored_weights].data is None:
            continue
        weights_with_new_bias.add(stored_weights)
        sharing_key = operation if graph.tensors[activation].quantization else stored_weights
        if sharing_key not in new_biases:
            name = f"{graph.tensors[weights].name}/bias_{operation.index}"
            zeros = make_zero_bias(name, graph, operation, graph.tensors[weights])
            new_biases[sharing_key] = editor.add_tensor(zeros)
        editor.set_input(operation, _bias_slot(operation), new_biases[sharing_key])
    return editor.build()


def filter_bias_candidates(
    file: ModelFile, graph: Graph, layers: Collection[Operation]
) -> set[Operation]:
    """Return those of `layers` for which the file could store an added bias.

    Two kinds are left out. An operator in a subgraph that is called with different weights cannot
    have a bias per call. And where onert needs a separate Add, an integer Add would round twice
    and need a range that was never measured.
    """
    # Inlining copies an operator once per call of its subgraph. The copies share one file location.
    locations = file.linked.operators
    weights_by_location = defaultdict[FileLocation, set[int | None]](set)
    for index, location in locations.items():
        weights_by_location[location].add(weights_input(graph.operations[index]))
    candidates = set()
    for layer in layers:
        if layer.index in locations and len(weights_by_location[locations[layer.index]]) > 1:
            continue
        needs_add = not get_op_def(layer).onert_takes_bias
        if not (needs_add and graph.tensors[layer.outputs[0]].quantization):
            candidates.add(layer)
    return candidates


def find_biases_rejected_by_onert(original: Graph, graph: Graph) -> list[Operation]:
    """Return the layers that have gained a bias input since `original`, which onert rejects."""
    return [
        layer
        for layer in graph.operations
        if not get_op_def(layer).onert_takes_bias
        and _has_bias(layer)
        and not _has_bias(original.operations[layer.index])
    ]


def unfuse_rejected_biases(original: Graph, graph: Graph) -> Graph:
    """Move each added bias that onert rejects into an Add operator after its layer."""
    layers = find_biases_rejected_by_onert(original, graph)
    if not layers:
        return graph
    tensors = list(graph.tensors)
    operations = []
    new_indices = count(max(len(original.operations), *(op.index + 1 for op in graph.operations)))
    for operation in graph.operations:
        if operation not in layers:
            operations.append(operation)
            continue
        bias_slot = _bias_slot(operation)
        bias = operation.inputs[bias_slot]
        output = operation.outputs[0]
        activation = operation.options.get("activation", "NONE")
        before_bias = len(tensors)
        tensors.append(replace(tensors[output], name=f"{tensors[output].name}/before_bias"))
        layer = replace(operation, inputs=operation.inputs[:bias_slot], outputs=(before_bias,))
        operations.append(with_activation(layer, "NONE"))
        operations.append(
            make_add_operation(next(new_indices), (before_bias, bias), output, activation)
        )
    return replace(graph, tensors=tuple(tensors), operations=tuple(operations))


def _bias_slot(layer: Operation) -> int:
    _, _, bias_slot = get_op_def(layer).layer_slots
    return bias_slot


def _has_bias(layer: Operation) -> bool:
    return layer.input(_bias_slot(layer)) != OMITTED
