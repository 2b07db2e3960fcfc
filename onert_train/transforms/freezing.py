"""Decides which parameters train and which are frozen, from `--train`, `--freeze` and the like."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..analysis.parameters import WEIGHT_ROLES, Parameter
from ..errors import SettingsError
from ..graph.ir import OMITTED, Graph, Operation
from ..graph.ops import op_display_name, op_label
from ..graph.ops.base import ParameterRole, find_stored_tensor
from ..graph.traversal import operations_for

_INDEX_RANGE = re.compile(r"@?(\d+)(?:(-|\.\.)@?(\d+)?)?")  # Such as 3, @3, 3-7, 3..7 or 3-.


class LayerSelection(NamedTuple):
    """The options that select what trains.

    The first six are the `Settings` fields of the same names. The task supplies the last two.
    """

    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    train_last: int | None = None
    train_bias_only: bool = False
    add_bias: bool = False
    lora_rank: int | None = None
    # Indices of operators that together count as the last layer, such as a detector's heads.
    head_operators: Collection[int] = ()
    non_trainable_operators: Collection[int] = ()  # Indices of operators that never train.


def match_operations(graph: Graph, patterns: Sequence[str]) -> set[Operation]:
    """Return the operators that the patterns select.

    A pattern is a comma-separated list of operator indices, inclusive ranges and names or globs.
    """
    operations: set[Operation] = set()
    for pattern in patterns:
        for term in map(str.strip, pattern.split(",")):
            if index_range := _INDEX_RANGE.fullmatch(term):
                operations.update(_match_index_range(graph, index_range))
            else:
                operations.update(_match_name(graph, term))
    return operations


def translate_patterns(source: Graph, converted: Graph, patterns: Sequence[str]) -> Sequence[str]:
    """Return patterns that select in `converted` the operators that they select in `source`.

    A conversion may add and remove Quantize and Dequantize operators, which shifts the indices.
    """
    indices = []
    for operation in match_operations(source, patterns):
        position = [op for op in source.operations if op.kind == operation.kind].index(operation)
        same_kind = [op for op in converted.operations if op.kind == operation.kind]
        if position < len(same_kind):
            indices.append(same_kind[position].index)
    return [",".join(map(str, sorted(indices)))] if indices else patterns


def select_operations(
    graph: Graph, parameters: Sequence[Parameter], outputs: Sequence[int], selection: LayerSelection
) -> set[Operation]:
    """Return the operators to train, among those that `outputs` depend on.

    They are the union of `train` and `train_last`, or all if neither is set, minus `freeze`.
    """
    order = operations_for(graph, outputs)
    selected = match_operations(graph, selection.train)
    if selection.train_last is None and not selection.train:
        selected.update(order)
    elif selection.train_last:
        selected.update(_last_layers(order, parameters, selection, selection.train_last))
    trainable = {
        operation for operation in order if operation.index not in selection.non_trainable_operators
    }
    return (selected & trainable) - match_operations(graph, selection.freeze)


def select_parameters(
    graph: Graph, parameters: Sequence[Parameter], outputs: Sequence[int], selection: LayerSelection
) -> list[Parameter]:
    """Return the parameters to train.

    A parameter that several operators share trains if at least one is selected and none is frozen.
    """
    selected = select_operations(graph, parameters, outputs, selection)
    frozen = match_operations(graph, selection.freeze)
    if frozen and not any(use.operation in frozen for p in parameters for use in p.uses):
        raise SettingsError(
            f"--freeze selects only operators without weights, such as "
            f"{op_label(min(frozen, key=lambda operation: operation.index))}. It takes operators "
            "and not a count: to freeze the first ten, give --freeze 0-9"
        )
    return [
        parameter
        for parameter in parameters
        if any(use.operation in selected for use in parameter.uses)
        and not any(use.operation in frozen for use in parameter.uses)
        and (
            not selection.train_bias_only
            or parameter.role in (ParameterRole.BIAS, ParameterRole.OFFSET)
        )
    ]


def _last_layers(
    order: Sequence[Operation],
    parameters: Sequence[Parameter],
    selection: LayerSelection,
    num_layers: int,
) -> list[Operation]:
    """Return the last `num_layers` layers of `order`, with the operators between and after them."""
    layers = {use.operation for p in parameters if p.role in WEIGHT_ROLES for use in p.uses}
    heads = [op for op in order if op.index in selection.head_operators]
    backbone = [
        op for op in order if op not in heads and op.index not in selection.non_trainable_operators
    ]
    operations = backbone + heads
    starts = [position for position, operation in enumerate(operations) if operation in layers]
    starts = starts[: len(starts) - len(heads) + 1]  # All heads count as one layer.
    if num_layers >= len(starts):
        return operations
    return operations[starts[-num_layers] :]


def _match_index_range(graph: Graph, index_range: re.Match[str]) -> Sequence[Operation]:
    """Return the operators in an inclusive range. A range without an end runs to the last one."""
    first_text, separator, last_text = index_range.groups()
    max_index = len(graph.operations) - 1
    first = int(first_text)
    last = int(last_text or max_index) if separator else first
    if not first <= last <= max_index:
        raise SettingsError(
            f"'{index_range.string}' is not within the model's operators 0-{max_index}"
        )
    return graph.operations[first : last + 1]


def _match_name(graph: Graph, term: str) -> set[Operation]:
    """Return the operators with a name that matches `term` or, if none does, that contains it."""
    names = {operation: _operation_names(graph, operation) for operation in graph.operations}

    def match(glob: str) -> set[Operation]:
        # Names may contain brackets, which are special in a glob, so equality counts as well.
        return {op for op in names if any(n == glob or fnmatchcase(n, glob) for n in names[op])}

    if term and (matches := match(term) or match(f"*{term}*")):
        return matches
    raise SettingsError(
        f"'{term}' matches no operator or tensor name; `onert-train dump --format table` lists them"
    )


def _operation_names(graph: Graph, operation: Operation) -> list[str]:
    """Return the names that select an operator: its label, its type and its tensors' names."""
    inputs = (find_stored_tensor(graph, index) for index in operation.inputs if index != OMITTED)
    constants = [index for index in inputs if graph.tensors[index].data is not None]
    tensor_names = [graph.tensors[index].name for index in (*operation.outputs, *constants)]
    return [op_label(operation), op_display_name(operation), operation.kind, *tensor_names]
