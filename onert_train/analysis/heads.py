"""Finds a model's head: the last layer, or a detector's several, that computes class scores.

The "tail" is the operators after the head, such as a Reshape and a Softmax. Tensors are given by
index. `layer_slots` has the positions of a layer's data, weights and bias among its inputs, and is
empty for other operators.
"""

import math
from collections.abc import Sequence

from ..compiler.graph_check import check_graph
from ..errors import SettingsError
from ..graph.ir import OMITTED, Graph, Operation
from ..graph.ops import get_op_def, op_label
from ..graph.ops.base import ParameterRole, ValueEffect, find_stored_tensor, is_stored_constant
from ..graph.traversal import execution_order, upstream_of
from ..state import ModelState
from .class_axis import ClassAxisTracker
from .detectors import Detector, find_last_computation, find_last_layers

_IMAGENET_CLASS_COUNTS = (1000, 1001)


def find_class_output(state: ModelState, loss_at: str | None) -> int:
    """Return the tensor with the class scores: the one named by `loss_at`, or the only output."""
    outputs = state.find_loss_tensors([loss_at] if loss_at else ())
    if len(outputs) > 1:
        raise SettingsError("the model has several outputs; name the classes' one with --loss-at")
    state.require_runnable(outputs)
    return outputs[0]


def find_output_and_num_classes(state: ModelState, loss_at: str | None) -> tuple[int, int]:
    """Return the tensor with the class scores, and the number of classes of the head before it."""
    output = find_class_output(state, loss_at)
    head, _ = find_head(state.graph, output)
    return output, state.report.shapes[head.outputs[0]][-1]


def find_head(graph: Graph, output: int) -> tuple[Operation, list[Operation]]:
    """Return the last layer before `output`, and the chain of operators from there to `output`."""
    reversed_tail: list[Operation] = []
    tensor = output
    while operation := graph.producers.get(tensor):
        if _can_be_head(graph, operation):
            return operation, reversed_tail[::-1]
        inputs = _activation_inputs(graph, operation)
        if len(inputs) != 1 or get_op_def(operation).layer_slots:
            break
        reversed_tail.append(operation)
        tensor = inputs[0]
    location = op_label(operation) if operation else "the model's input"
    raise SettingsError(
        "--num-classes needs a FullyConnected or a convolution as the model's last layer, "
        f"but the search backwards from the output ends at {location}"
    )


def ends_in_features(state: ModelState, output: int) -> bool:
    """Return whether an output is evidently not class scores, so that the model has no head.

    Scores have class names, or come from a softmax or a sigmoid, or are a linear layer's results.
    """
    graph = state.graph
    if state.labels(output) or not graph.tensors[output].is_real:
        return False
    try:
        head, tail = find_head(graph, output)
    except SettingsError:
        last = find_last_computation(graph, output)
        return last is not None and not (_gives_probabilities(last) or get_op_def(last).decision)
    if any(_gives_probabilities(operation) or get_op_def(operation).decision for operation in tail):
        return False
    return any(map(_is_nonlinear, [head, *tail]))


def find_classifier_features(state: ModelState) -> int | None:
    """Return the input of the head, if the model evidently classifies whole samples.

    An embedder may end in a linear layer too. So that needs class names, probabilities or
    ImageNet's number of classes.
    """
    graph = state.graph
    output, *others = graph.outputs
    if others or state.report.list_unsupported(graph, [output]):
        return None
    try:
        head, tail = find_head(graph, output)
    except SettingsError:
        return None
    shape = state.report.shapes[head.outputs[0]]
    has_decision = any(_gives_probabilities(op) or get_op_def(op).decision for op in tail)
    is_classifier = has_decision or state.labels(output) or shape[-1] in _IMAGENET_CLASS_COUNTS
    features = head.inputs[0]
    if is_classifier and math.prod(shape[1:-1]) == 1 and features in graph.producers:
        return features
    return None


def _gives_probabilities(operation: Operation) -> bool:
    return get_op_def(operation).effect is ValueEffect.TO_PROBABILITIES


def _is_nonlinear(operation: Operation) -> bool:
    """Return whether an operator is, or ends in, an activation or a normalization."""
    if operation.options.get("activation", "NONE") != "NONE":
        return True
    return get_op_def(operation).is_activation


def find_class_heads(graph: Graph, detector: Detector) -> tuple[list[Operation], list[Operation]]:
    """Return the layers that compute a detector's class scores, and the detector's tail."""
    shapes = check_graph(graph).shapes
    num_scores = detector.num_background + detector.num_classes
    layers = find_last_layers(graph, detector)
    score_tail = list_operations_between(graph, layers, [detector.scores])
    heads = []
    for layer in layers:
        if _can_be_head(graph, layer) and shapes[layer.outputs[0]][-1] % num_scores == 0:
            tracker = ClassAxisTracker(graph, shapes, num_scores, [layer], score_tail)
            if detector.scores in tracker.layouts:
                heads.append(layer)
    if not heads:
        raise SettingsError("--num-classes finds no layers that give the detector's scores alone")
    # An end-to-end model's selection of the best boxes is no part of the tail.
    ends = [detector.boxes] if detector.is_end_to_end else graph.outputs
    return heads, list_operations_between(graph, layers, ends)


def _can_be_head(graph: Graph, operation: Operation) -> bool:
    """Return whether the operator is a layer with one constant filter per output channel."""
    op_def = get_op_def(operation)
    if not op_def.layer_slots:
        return False
    _, weights_slot, _ = op_def.layer_slots
    if op_def.roles[weights_slot] is not ParameterRole.FILTER:
        return False
    weights = find_stored_tensor(graph, operation.inputs[weights_slot])
    return graph.tensors[weights].data is not None


def _activation_inputs(graph: Graph, operation: Operation) -> list[int]:
    """Return the operator's inputs that are neither constants nor shape arguments."""
    return [
        index
        for slot, index in enumerate(operation.inputs)
        if slot not in get_op_def(operation).static
        and index != OMITTED
        and not is_stored_constant(graph, index)
    ]


def list_operations_between(
    graph: Graph, layers: Sequence[Operation], tensors: Sequence[int]
) -> list[Operation]:
    """Return the operators after `layers` that `tensors` depend on, in execution order."""
    upstream = upstream_of(graph, tensors, lambda operation: operation not in layers)
    return [
        operation
        for operation in execution_order(graph)
        if upstream.intersection(operation.outputs) and operation not in layers
    ]
