"""Writes the edits of an inlined graph back to the file's separate subgraphs.

`linked` is the graph as it was read, with the location in the file of each tensor and operator.
`graph` is its edited copy. A *slot* is a position in an operator's inputs.
"""

from collections import defaultdict
from dataclasses import replace

from ..errors import ModelError
from .inlining import FileSlot, InlinedGraph
from .ir import Graph, Operation, Tensor
from .ops import op_label


def write_back_edits(linked: InlinedGraph, graph: Graph) -> list[Graph]:
    """Return the file's subgraphs, with the differences between `linked.graph` and `graph`.

    A tensor that represents several equal constants gives all of them the same arrays.
    """
    if not linked.tensors:  # Nothing was inlined, so the indices are the file's.
        return [replace(linked.subgraphs[0], tensors=graph.tensors, operations=graph.operations)]
    old = linked.graph
    originals = linked.subgraphs
    tensors: list[dict[int, Tensor]] = [{} for _ in originals]
    operations: list[dict[int, Operation]] = [{} for _ in originals]
    for index, places in linked.tensors.items():
        if graph.tensors[index] is old.tensors[index]:
            continue
        for subgraph, number in places:
            name = originals[subgraph].tensors[number].name
            tensors[subgraph][number] = replace(graph.tensors[index], name=name)
    for index, (subgraph, number) in linked.operators.items():
        if (options := graph.operations[index].options) is not old.operations[index].options:
            operations[subgraph][number] = replace(
                originals[subgraph].operations[number], options=options
            )
    added: list[dict[int, int]] = [{} for _ in originals]  # From a new tensor to its local index.
    for ((subgraph, number), slot), index in _new_inputs(linked, graph).items():
        next_free = len(originals[subgraph].tensors) + len(added[subgraph])
        local = added[subgraph].setdefault(index, next_free)
        tensors[subgraph][local] = graph.tensors[index]
        operation = operations[subgraph].get(number) or originals[subgraph].operations[number]
        operations[subgraph][number] = operation.with_input(slot, local)
    return [
        original.with_edits(changed, list(rewired.values())) if changed or rewired else original
        for original, changed, rewired in zip(originals, tensors, operations, strict=True)
    ]


def _new_inputs(linked: InlinedGraph, graph: Graph) -> dict[FileSlot, int]:
    """Return the input slots in the file that must read a new tensor, and that tensor.

    Raises ModelError if the inlined copies of one operator need different tensors.
    """
    old = linked.graph
    wanted = defaultdict[FileSlot, set[int | None]](set)  # None means that the slot is unchanged.
    for before, operation in zip(old.operations, graph.operations, strict=True):
        place = linked.operators.get(operation.index)
        # Also visit the slot after the last input, where an edit may append a bias. An inlined copy
        # without that bias then records None there, which conflicts with a copy that gained one.
        for slot in range(len(operation.inputs) + 1):
            file_slot = linked.slots.get((operation.index, slot)) or (
                place and FileSlot(place, slot)
            )
            if not file_slot:
                continue
            index = operation.input(slot)
            is_edited_copy = (
                index in linked.copies and graph.tensors[index] is not old.tensors[index]
            )
            is_changed = is_edited_copy or index != before.input(slot)
            wanted[file_slot].add(index if is_changed else None)
    for ((subgraph, number), _), indices in wanted.items():
        if len(indices) > 1:
            raise ModelError(
                f"{op_label(linked.subgraphs[subgraph].operations[number])} in subgraph {subgraph} "
                "serves several layers, which would need constants of their own; --freeze them"
            )
    return {slot: index for slot, (index,) in wanted.items() if index is not None}
