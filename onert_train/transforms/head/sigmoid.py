"""Makes a classifier end in a sigmoid, so that a sample can have several classes."""

from dataclasses import replace

import numpy as np

from ...analysis.heads import find_head
from ...circle.writer import write_model
from ...errors import SettingsError
from ...graph.ir import Graph, Operation, Quantization
from ...graph.ops import get_op_def, op_label
from ...graph.ops.activations import LogSoftmax, Softmax, make_logistic_operation
from ...graph.ops.base import ValueEffect
from ...state import ModelState
from ..export import reload_as_saved, reload_model


def with_sigmoid_output(state: ModelState) -> ModelState:
    """Return the model with a sigmoid in place of its final softmax, or after its logits."""
    if len(state.graph.outputs) != 1 or len(state.file.subgraphs) > 1:
        return state
    _, tail = find_head(state.graph, state.graph.outputs[0])
    for operation in tail:
        if get_op_def(operation).decision or get_op_def(operation).is_a(LogSoftmax):
            raise SettingsError(
                f"some samples have several classes, but the model ends in {op_label(operation)}, "
                "which is for one. Export it without that operator"
            )
    activation = _find_final_activation(state.graph)
    if activation and not get_op_def(activation).is_a(Softmax):
        return state
    # Operators can only be added to a file's own graph, so the edits so far are written first.
    state = reload_as_saved(state)
    graph = state.file.subgraphs[0]
    (output,) = graph.outputs
    operations = list(graph.operations)
    tensors = list(graph.tensors)
    if softmax := _find_final_activation(graph):
        # An index past the file's own operators marks the operator as new.
        sigmoid = make_logistic_operation(len(operations), softmax.inputs[0], softmax.outputs[0])
        operations[softmax.index] = sigmoid
    else:
        # The output tensor keeps its index and name, since signatures and metadata refer to it.
        logits = len(tensors)
        tensors.append(replace(tensors[output], name="head/logits"))
        operations = [
            replace(op, outputs=tuple(logits if i == output else i for i in op.outputs))
            for op in operations
        ]
        operations.append(make_logistic_operation(len(operations), logits, output))
        if tensors[output].quantization:
            tensors[output] = replace(tensors[output], quantization=_fit_probabilities(graph))
    edited = replace(graph, tensors=tuple(tensors), operations=tuple(operations))
    return reload_model(state, write_model(state.file, [edited]))


def _find_final_activation(graph: Graph) -> Operation | None:
    """Return the operator after the head that turns logits into probabilities, if there is one."""
    _, tail = find_head(graph, graph.outputs[0])
    return next((op for op in tail if get_op_def(op).effect is ValueEffect.TO_PROBABILITIES), None)


def _fit_probabilities(graph: Graph) -> Quantization:
    """Return the quantization that an integer sigmoid requires of the graph's output."""
    limits = np.iinfo(graph.tensors[graph.outputs[0]].dtype)
    zero_point = limits.min if limits.bits == 8 else 0
    scale = 1 / (limits.max + 1 - zero_point)
    return Quantization(np.full(1, scale, np.float32), np.full(1, zero_point, np.int64))
