"""From a choice of what trains to the graph that trains and its parameters."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import ModelError, SettingsError
from ..graph.ir import Graph
from ..graph.ops.base import Role
from ..graph.storage import has_whole_rows
from ..kernels.arrays import Shape
from ..state import ModelState
from .editor import add_biases, split_merged
from .onert_biases import may_gain_bias
from .parameters import WEIGHT_ROLES, Parameter, take_census
from .selection import Choice, select_parameters, selected_operations


class Trainable(NamedTuple):
    graph: Graph  # With the biases that were added or split off.
    parameters: list[Parameter]
    ranks: dict[int, int]  # The tensors that train through a low-rank adapter.
    unreached: Sequence[Parameter] = ()  # Chosen, but without a gradient.
    new_head: Collection[int] = ()
    late: Collection[int] = ()  # Of `ranks`, those that stay as the file has them until the end.

    def last_layer(self) -> "Trainable":
        """The last weights, and the biases and offsets from there on; or a new head of several."""
        starts = [i for i, p in enumerate(self.parameters) if p.role in WEIGHT_ROLES]
        head = self.parameters[starts[-1] :] if starts else []
        new = [p for p in self.parameters if p.tensor in self.new_head and p.role in WEIGHT_ROLES]
        if len(layers := {use.operation for p in new for use in p.uses}) > 1:
            head = [p for p in self.parameters if p.uses[0].operation in layers]
        ranks = {p.tensor: self.ranks[p.tensor] for p in head if p.tensor in self.ranks}
        return Trainable(self.graph, head, ranks, new_head=self.new_head)


def adapter_shape(shape: Shape, role: Role) -> tuple[int, int] | None:
    """The matrix that a low-rank adapter would stand beside."""
    if role is Role.FILTER or (role is Role.MATRIX and math.prod(shape[:-2]) == 1):
        rows = shape[0] if role is Role.FILTER else shape[-2]
        return rows, math.prod(shape) // rows
    return None


def make_trainable(
    state: ModelState,
    outputs: Sequence[int],
    choice: Choice,
    reached: Collection[int] | None = None,
) -> Trainable:
    """`reached` are the tensors that get a gradient."""
    graph, census, rank = state.graph, take_census(state.graph), choice.lora_rank
    if choice.add_bias:
        layers = selected_operations(graph, census.parameters, outputs, choice)
        graph = add_biases(graph, may_gain_bias(state.file, graph, layers))
        census = take_census(graph)
    chosen = select_parameters(graph, census.parameters, outputs, choice)
    unreached = [p for p in chosen if reached is not None and not _is_reached(p, reached)]
    chosen = [p for p in chosen if p not in unreached]

    def matrix_of(p: Parameter) -> tuple[int, int] | None:
        return adapter_shape(graph.tensors[p.tensor].shape, p.role)

    if rank:
        chosen = [p for p in chosen if matrix_of(p) or p.tensor in state.new_head]
    graph, chosen = split_merged(graph, census, chosen)
    # Matrices no larger than the rank, and a new head, train as they are.
    large = (p.tensor for p in chosen if rank and min(matrix_of(p) or [0]) > rank)
    ranks = {index: rank for index in large if rank and index not in state.new_head}
    return Trainable(graph, chosen, ranks, unreached, state.new_head)


def with_late_merging(trainable: Trainable) -> Trainable:
    """Not where a weight's scale is bound to others, as among quantized activations."""
    graph = trainable.graph

    def is_free(index: int) -> bool:
        results = (graph.tensors[op.outputs[0]] for op, _ in graph.consumers[index])
        tensor = graph.tensors[index]
        return (
            has_whole_rows(tensor)
            and len(tensor.shape) == 2
            and not any(r.quantization for r in results)
        )

    return trainable._replace(late=frozenset(filter(is_free, trainable.ranks)))


def _is_reached(parameter: Parameter, reached: Collection[int]) -> bool:
    return any(index in reached for use in parameter.uses for index in use.operation.outputs)


def require_parameters(trainable: Trainable, name: str, bias_only: bool) -> None:
    if trainable.parameters:
        return
    if not take_census(trainable.graph).parameters:
        raise ModelError(f"{name} has no weights to train")
    raise SettingsError(
        "nothing would train: the chosen operators have no such weights ahead of the loss. "
        "`onert-train dump --format table` shows which have"
        + "; --add-bias gives layers a bias" * bias_only
        + "; --signature chooses another entry point" * bool(trainable.graph.entries[1:])
    )
