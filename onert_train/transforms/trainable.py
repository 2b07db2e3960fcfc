"""Prepares a graph for training: selects its parameters, adds biases and assigns LoRA ranks."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..analysis.parameters import WEIGHT_ROLES, Parameter, classify_constants
from ..errors import ModelError, SettingsError
from ..graph.ir import Graph
from ..state import ModelState
from .biases import add_biases, filter_bias_candidates
from .freezing import LayerSelection, select_operations, select_parameters
from .lora.targets import adapter_shape, can_defer_merge
from .shared_constants import split_shared_constants


class TrainableGraph(NamedTuple):
    """A graph that is ready for training, and the parameters that train."""

    graph: Graph  # With added biases, and with a separate tensor for each trained parameter.
    parameters: list[Parameter]
    lora_ranks: dict[int, int]  # The LoRA rank of each tensor that trains through an adapter.
    without_gradient: Sequence[Parameter] = ()  # Parameters that were selected but get no gradient.
    new_head: Collection[int] = ()  # The tensors of a replaced or extended head.
    # The tensors in `lora_ranks` whose adapters are merged into the weights only after training.
    deferred_merges: Collection[int] = ()

    def restrict_to_head(self) -> "TrainableGraph":
        """Return a copy in which only the head trains.

        The head is the last weights and all parameters after them. If a new head has several
        layers, as in a detector, it is the parameters of those layers.
        """
        new_layers = {
            use.operation
            for parameter in self.parameters
            if parameter.tensor in self.new_head and parameter.role in WEIGHT_ROLES
            for use in parameter.uses
        }
        if len(new_layers) > 1:
            head = [p for p in self.parameters if p.uses[0].operation in new_layers]
        else:
            weight_positions = [i for i, p in enumerate(self.parameters) if p.role in WEIGHT_ROLES]
            head = self.parameters[weight_positions[-1] :] if weight_positions else []
        ranks = {p.tensor: self.lora_ranks[p.tensor] for p in head if p.tensor in self.lora_ranks}
        return TrainableGraph(self.graph, head, ranks, new_head=self.new_head)


def make_trainable(
    state: ModelState,
    outputs: Sequence[int],
    selection: LayerSelection,
    tensors_with_gradient: Collection[int] | None = None,
) -> TrainableGraph:
    """Apply `selection` to the model, for a loss on `outputs`.

    If `tensors_with_gradient` is given, parameters that affect none of those tensors do not train.
    """
    graph = state.graph
    constants = classify_constants(graph)
    if selection.add_bias:
        layers = select_operations(graph, constants.parameters, outputs, selection)
        graph = add_biases(graph, filter_bias_candidates(state.file, graph, layers))
        constants = classify_constants(graph)
    parameters = select_parameters(graph, constants.parameters, outputs, selection)
    unreached = []
    if tensors_with_gradient is not None:
        unreached = [p for p in parameters if not _affects_any(p, tensors_with_gradient)]
        parameters = [p for p in parameters if p not in unreached]
    if selection.lora_rank:  # Only matrices and a new head train.
        parameters = [
            p
            for p in parameters
            if adapter_shape(graph.tensors[p.tensor].shape, p.role) or p.tensor in state.new_head
        ]
    graph, parameters = split_shared_constants(graph, constants, parameters)
    ranks = {}
    if selection.lora_rank:
        ranks = _assign_lora_ranks(graph, parameters, selection.lora_rank, state.new_head)
    return TrainableGraph(graph, parameters, ranks, unreached, state.new_head)


def with_deferred_merging(trainable: TrainableGraph) -> TrainableGraph:
    """Return a copy that merges its adapters only at the end of training, wherever it can."""
    deferred = frozenset(i for i in trainable.lora_ranks if can_defer_merge(trainable.graph, i))
    return trainable._replace(deferred_merges=deferred)


def require_parameters(trainable: TrainableGraph, model_name: str, bias_only: bool) -> None:
    """Raise an error with advice if no parameter would train."""
    if trainable.parameters:
        return
    if not classify_constants(trainable.graph).parameters:
        raise ModelError(f"{model_name} has no weights to train")
    message = (
        "nothing would train: the chosen operators have no such weights before the loss. "
        "`onert-train dump --format table` shows which have"
    )
    if bias_only:
        message += "; --add-bias gives layers a bias"
    if len(trainable.graph.entries) > 1:
        message += "; --signature chooses another entry point"
    raise SettingsError(message)


def _assign_lora_ranks(
    graph: Graph, parameters: Sequence[Parameter], rank: int, new_head: Collection[int]
) -> dict[int, int]:
    """Return the rank by tensor. A new head, and a matrix no larger than `rank`, train directly."""
    ranks = {}
    for parameter in parameters:
        matrix_shape = adapter_shape(graph.tensors[parameter.tensor].shape, parameter.role)
        if matrix_shape and min(matrix_shape) > rank and parameter.tensor not in new_head:
            ranks[parameter.tensor] = rank
    return ranks


def _affects_any(parameter: Parameter, tensors: Collection[int]) -> bool:
    """Return whether an operator that reads the parameter writes one of `tensors`."""
    return any(index in tensors for use in parameter.uses for index in use.operation.outputs)
