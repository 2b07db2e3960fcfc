"""Finds the tensors that a gradient reaches, and the non-differentiable operators that stop it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import ModelError
from ..graph.ir import Graph
from ..graph.ops import get_op_def, op_label
from ..graph.ops.base import Decision, ValueEffect
from ..graph.traversal import downstream_of, upstream_of
from .parameters import Parameter

_MAX_LISTED_NAMES = 4


def find_tensors_with_gradient(
    graph: Graph, tensors: Iterable[int], through_time: bool = True
) -> set[int]:
    """Return the tensors that backpropagation from `tensors` reaches.

    With `through_time`, the gradient also flows through recurrent state to earlier time steps.
    """
    non_differentiable = {
        index for index, tensor in enumerate(graph.tensors) if not tensor.is_differentiable
    }
    return upstream_of(
        graph, tensors, lambda op: get_op_def(op).gradient, through_time, non_differentiable
    )


def find_last_differentiable(
    graph: Graph, outputs: Sequence[int], parameters: Iterable[Parameter]
) -> list[int]:
    """Return the last activations up to `outputs` that are differentiable in some parameter.

    A loss can be attached to these when an output itself has no gradient, as after an ArgMax.
    """
    parameter_tensors = [parameter.tensor for parameter in parameters]
    differentiable = downstream_of(graph, parameter_tensors, with_gradient=True)
    candidates = differentiable & downstream_of(graph, graph.inputs)
    return sorted(upstream_of(graph, outputs, ends=candidates) & candidates)


def explain_blocked_gradient(
    graph: Graph, outputs: Sequence[int], blocked: Sequence[Parameter], nothing_trains: bool
) -> str:
    """Return a message that explains why the `blocked` parameters get no gradient.

    If no other parameter is left to train (`nothing_trains`), raise `ModelError` instead.
    """
    last_tensors = find_last_differentiable(graph, outputs, blocked)
    blockers = dict.fromkeys(
        operation
        for index in last_tensors
        if index not in outputs
        for operation, _ in graph.consumers[index]
    )
    if blockers:
        cause = f"passes {_join_names([op_label(operation) for operation in blockers])}"
        advice = f"attach the loss earlier (--loss-at {last_tensors[-1]})"
    else:  # The parameters reach the outputs only through recurrent state.
        cause = "arrives in a single time step"
        advice = "give the data a time axis"
    if nothing_trains:
        raise ModelError(f"no gradient {cause}, so none of the chosen layers can train; {advice}")
    layers = dict.fromkeys(op_label(parameter.uses[0].operation) for parameter in blocked)
    return f"No gradient {cause}, so the weights of {_join_names(list(layers))} stay frozen."


def _join_names(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text


def find_output_decision(graph: Graph, output: int) -> Decision | None:
    """Return the kind of discrete step, such as an ArgMax or a threshold, that produces `output`.

    Returns None if the output does not come from such a step.
    """
    tensor = output
    while operation := graph.producers.get(tensor):
        op_def = get_op_def(operation)
        if op_def.effect is ValueEffect.COMPUTE:
            return op_def.decision
        tensor = operation.inputs[0]
        # A cast is a decision only where it turns real numbers into integers.
        gives_integers = not graph.tensors[operation.outputs[0]].is_real
        if op_def.decision and gives_integers and graph.tensors[tensor].is_real:
            return op_def.decision
    return None
