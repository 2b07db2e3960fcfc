"""Choosing the tensors that losses attach to, and describing each for the task that takes it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from ...analysis.gradient_flow import find_last_differentiable, find_output_decision
from ...analysis.model_info import ModelInfo
from ...compiler.program import Node, Program
from ...data.columns import Column
from ...data.dataset import Dataset
from ...data.ports import Port, squeeze_shape
from ...data.sampler import Field
from ...errors import ModelError
from ...graph.ir import Graph, format_shape
from ...graph.ops import get_op_def, op_label
from ...graph.ops.base import Decision, ValueEffect
from ...graph.value import Value
from ...messages import Notifier
from ...settings import LossChoice
from ...state import ModelState
from ..objective import target_field
from .activations import OutputHead, find_output_head
from .discrete import DiscreteOutput, find_discrete_output


class OutputInfo(NamedTuple):
    """What a task needs to know about one output to build its objective."""

    port: Port  # The tensor, with its names and shape.
    head: OutputHead  # Its final softmax or sigmoid, if any, and the logits before that.
    targets: Column | None  # None without targets, as in a smoke run on random samples.
    loss: LossChoice | None  # The loss that the user chose for it, if any.
    class_names: Sequence[str]  # The class names in the model file.
    # Set for a discrete output, such as an ArgMax. `port` and `head` then describe its scores.
    discrete: DiscreteOutput | None = None


def find_trainable_outputs(
    model: ModelInfo,
    loss_at: Sequence[str],
    dataset: Dataset,
    is_smoke_run: bool,
    notifier: Notifier,
) -> list[int]:
    """Return the tensors that losses attach to: those named in `loss_at`, or the model's outputs.

    Without `loss_at`, earlier tensors replace the outputs in two cases. A detector's non-maximum
    suppression is skipped unless the targets are for its outputs. In a smoke run, the last
    differentiable tensors are used if no output has a gradient.
    """
    state = model.state
    graph = state.graph
    outputs = state.find_loss_tensors(loss_at)
    if loss_at:
        return outputs

    detections = [i for i in outputs if find_output_decision(graph, i) is Decision.DETECTIONS]
    if detections and not _has_targets_for(state, detections, dataset):
        postprocessors = dict.fromkeys(graph.producers[index] for index in detections)
        boxes_and_scores = [index for operation in postprocessors for index in operation.inputs[:2]]
        _report_loss_tensors(state, boxes_and_scores, notifier)
        return [*boxes_and_scores, *(index for index in outputs if index not in detections)]

    if is_smoke_run and not any(find_output_decision(graph, index) for index in outputs):
        real_outputs = [index for index in outputs if graph.tensors[index].is_real]
        state.require_runnable(real_outputs or outputs)
        differentiable = find_last_differentiable(graph, outputs, model.parameters)
        if differentiable and set(differentiable).isdisjoint(outputs):
            _report_loss_tensors(state, differentiable, notifier)
            return differentiable
    return outputs


def _report_loss_tensors(state: ModelState, tensors: Sequence[int], notifier: Notifier) -> None:
    """Tell the user that the loss attaches to these tensors instead of the outputs."""
    graph = state.graph
    consumers = dict.fromkeys(op_label(op) for index in tensors for op, _ in graph.consumers[index])
    listing = " and ".join(
        f"{graph.describe(index)} {format_shape(state.report.shapes[index])}" for index in tensors
    )
    notifier.info(f"The loss is taken before {', '.join(consumers)}, at {listing}.")


def _has_targets_for(state: ModelState, outputs: Sequence[int], dataset: Dataset) -> bool:
    """Return whether the dataset has targets for these outputs, by name or else by shape."""
    target_names = dataset.target_names
    if not target_names:
        return False
    if any(target_names):
        output_names = {name.casefold() for index in outputs for name in state.graph.names(index)}
        return any(name and name.casefold() in output_names for name in target_names)
    return _fits_elementwise(dataset.first_target, state.report.shapes[outputs[0]][1:])


def _fits_elementwise(targets: Column | None, sample_shape: Sequence[int]) -> bool:
    """Return whether the targets, if there are any, have a value for each element of a sample."""
    return targets is None or squeeze_shape(targets.shape[1:]) == squeeze_shape(tuple(sample_shape))


def describe_outputs(
    model: ModelInfo, ports: Sequence[Port], program: Program, targets: Mapping[Field, Column]
) -> list[OutputInfo]:
    """Describe each of a program's outputs, and refuse those that cannot be trained.

    The `loss` of each result is None; the caller fills in the user's choice.
    """
    producers = program.producers()
    outputs = []
    for port, value in zip(ports, program.outputs, strict=True):
        if not value.varies:
            raise ModelError(f"the output '{port.name}' does not depend on the samples")
        column = targets.get(target_field(port))
        discrete = find_discrete_output(producers, value)
        is_top_k_values = (
            discrete and discrete.class_axis and _is_top_k_values(model.state.graph, port.index)
        )
        if is_top_k_values and _fits_elementwise(column, port.sample_shape):
            discrete = None  # The values of a top-k have a gradient, and these targets fit them.

        if discrete:
            port = _make_scores_port(port, discrete)
            head = _find_scores_head(producers, discrete)
        elif port.tensor.is_real:
            head = find_output_head(producers, value)
        else:
            _refuse_output_without_gradient(model, port)
        class_names = model.state.labels(port.index)
        outputs.append(OutputInfo(port, head, column, None, class_names, discrete))
    return outputs


def _refuse_output_without_gradient(model: ModelInfo, port: Port) -> NoReturn:
    problem = f"the output '{port.name}' is {port.tensor.type_name} and has no gradient"
    differentiable = find_last_differentiable(model.state.graph, [port.index], model.parameters)
    if not differentiable:
        raise ModelError(f"{problem}, and there are no trainable weights before it")
    raise ModelError(
        f"{problem}; attach the loss before it with --loss-at {differentiable[-1]}, and give "
        "targets for that tensor and not for the output"
    )


def _is_top_k_values(graph: Graph, output: int) -> bool:
    """Return whether an output that comes from a top-k holds its values and not its indices."""
    tensor = output
    # Walk back past the operators that compute nothing new, such as reshapes.
    while get_op_def(graph.producers[tensor]).effect is not ValueEffect.COMPUTE:
        tensor = graph.producers[tensor].inputs[0]
    return graph.tensors[tensor].is_real


def _make_scores_port(port: Port, discrete: DiscreteOutput) -> Port:
    """Return a discrete output's port with the type and shape of its scores."""
    tensor = replace(port.tensor, dtype=np.dtype(np.float32), quantization=None)
    if discrete.kind != "class":
        return replace(port, tensor=tensor)
    shape = discrete.scores.shape
    if port.is_batched and shape[:1] != port.shape[:1]:
        shape = (port.shape[0], *shape)  # The batch axis was added after the ArgMax.
    return replace(port, tensor=tensor, shape=shape)


def _find_scores_head(producers: Mapping[Value, Node], discrete: DiscreteOutput) -> OutputHead:
    """Return the head of a discrete output's scores, with the activation that its kind implies."""
    added_producers = {value: node for node in discrete.nodes for value in node.outputs}
    head = find_output_head(ChainMap(added_producers, dict(producers)), discrete.scores)
    if discrete.kind == "class":
        return OutputHead(
            head.activation or "softmax", discrete.class_axis, head.logits, head.nodes
        )
    if discrete.kind == "boolean":
        return head._replace(activation="logistic")
    return head
