"""From the settings to the graph that trains and its parameters."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..compiler.program import Program
from ..compiler.schedule import trained_dependents
from ..compiler.steps import Schedule
from ..edits.editor import add_biases, split_merged
from ..edits.parameters import WEIGHT_ROLES, Parameter, take_census
from ..edits.selection import select_parameters, selected_operations
from ..errors import ModelError, SettingsError
from ..graph.ir import Graph
from ..settings import Settings
from .weights import adapter_shape


class Prepared(NamedTuple):
    graph: Graph
    parameters: list[Parameter]
    ranks: dict[int, int]  # The tensors that train through a low-rank adapter.


def prepare(
    graph: Graph, outputs: Sequence[int], settings: Settings, new_head: Collection[int] = ()
) -> Prepared:
    census = take_census(graph)
    if settings.add_bias:
        graph = add_biases(graph, selected_operations(graph, census.parameters, outputs, settings))
        census = take_census(graph)
    chosen = select_parameters(graph, census.parameters, outputs, settings)
    graph, chosen = split_merged(graph, census, chosen)
    if not settings.lora_rank:
        return Prepared(graph, chosen, {})
    # Matrices no larger than the rank, and a new head, train as they are.
    matrices = {p.tensor: adapter_shape(graph.tensors[p.tensor].shape, p.role) for p in chosen}
    kept = [p for p in chosen if matrices[p.tensor] or p.tensor in new_head]
    large = [i for i, matrix in matrices.items() if matrix and min(matrix) > settings.lora_rank]
    return Prepared(graph, kept, {i: settings.lora_rank for i in large if i not in new_head})


def require_parameters(prepared: Prepared, name: str, settings: Settings) -> None:
    if prepared.parameters:
        return
    if not take_census(prepared.graph).parameters:
        raise ModelError(f"{name} has no weights to train")
    hint = "; --add-bias gives layers a bias" if settings.train_bias_only else ""
    raise SettingsError(
        "nothing would train: the chosen operators have no such weights ahead of the loss. "
        f"`onert-train dump --format table` shows which have{hint}"
    )


def last_layer(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The last weights, and the biases and offsets from there on."""
    starts = [i for i, parameter in enumerate(parameters) if parameter.role in WEIGHT_ROLES]
    return list(parameters[starts[-1] :]) if starts else []


def require_gradients(program: Program, schedule: Schedule, graph: Graph) -> None:
    """Refuses weights that act on the loss only through operators without a gradient."""
    reached = {
        v.tensor for step in schedule.steps for v in step.dxs if v and v.is_parameter_gradient
    }
    used = {value for node in program.nodes for value in node.present_inputs if value.trained}
    tainted = {value for value in used if value.tensor not in reached}
    if not tainted:
        return
    first = min(value.tensor or 0 for value in tainted)
    flowing, blockers = trained_dependents(program), []
    for node in program.nodes:
        if tainted.intersection(node.inputs):
            tainted.update(flowing.intersection(node.outputs))
            if node.operation and not flowing.intersection(node.outputs):
                blockers.append(node)
    where = blockers[0].operation.index if blockers and blockers[0].operation else 0
    raise ModelError(
        f"no gradient passes {', '.join(node.label for node in blockers)}, so "
        f"{graph.describe(first)} "
        f"cannot train. Freeze the layers ahead (--freeze 0-{where}), or attach the loss earlier "
        "(--loss-at TENSOR)"
    )
