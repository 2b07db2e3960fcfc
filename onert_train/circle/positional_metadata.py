"""Updates to metadata entries that refer to tensors or operators by position, after a graph edit.

Each known entry has an updater. It takes the entry's bytes and a `_GraphDiff`, and returns the new
bytes, or None if the entry has become wrong and must be dropped.

ONE is Samsung's on-device compiler and runtime. A circle+ file stores settings for its trainer.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ..errors import ModelError
from ..graph.ir import Graph
from . import training_info
from .reader import ModelFile

# tflite-micro's offline memory plan begins with a version, a subgraph and the number of offsets.
_PLAN_NUM_OFFSETS = 2
_PLAN_HEADER_WORDS = 3
_PLAN_AT_RUNTIME = -1  # The offset of a tensor that the plan leaves to the runtime.


class _GraphDiff:
    """A comparison of a file's subgraphs before and after editing."""

    def __init__(self, old: Sequence[Graph], new: Sequence[Graph]) -> None:
        self.old_main = old[0]
        self.new_main = new[0]
        self.pairs = list(zip(old, new, strict=True))

    @cached_property
    def new_positions(self) -> dict[int, int]:
        """The new position of each remaining operator of the first subgraph, by old position."""
        operations = self.new_main.operations
        return {operation.index: position for position, operation in enumerate(operations)}

    @cached_property
    def has_same_operators(self) -> bool:
        """True if no operator was added, removed or moved."""
        return all(
            [operation.index for operation in new.operations] == list(range(len(old.operations)))
            for old, new in self.pairs
        )

    @cached_property
    def has_same_activations(self) -> bool:
        """True if every tensor that a runtime allocates keeps its size and lifetime."""
        return self.has_same_operators and all(
            (before.shape, before.dtype) == (after.shape, after.dtype)
            for old, new in self.pairs
            for before, after in zip(old.tensors, new.tensors, strict=False)
            if before.data is None
        )


def _read_int32s(content: bytes) -> list[int]:
    words: list[int] = np.frombuffer(content, "<i4", len(content) // 4).tolist()
    return words


def _update_offline_memory_plan(content: bytes, diff: _GraphDiff) -> bytes | None:
    """Add new constants to tflite-micro's plan: an arena offset per tensor, in subgraph order."""
    if not diff.has_same_activations:
        return None
    if all(len(old.tensors) == len(new.tensors) for old, new in diff.pairs):
        return content
    words = _read_int32s(content)
    if len(words) < _PLAN_HEADER_WORDS + len(diff.old_main.tensors):
        return None
    end = _PLAN_HEADER_WORDS
    for old, new in diff.pairs:
        num_added = len(new.tensors) - len(old.tensors)
        end += len(old.tensors)
        if end <= len(words):
            words[_PLAN_NUM_OFFSETS] = (words[_PLAN_NUM_OFFSETS] + num_added) % 2**31
            words[end:end] = [_PLAN_AT_RUNTIME] * num_added
            end += num_added
    return np.array(words, "<i4").tobytes()


def _update_execution_plan(content: bytes, diff: _GraphDiff) -> bytes | None:
    """Keep ONE's execution plan only if the operators and all tensor shapes and types stay."""
    old_types = [(tensor.shape, tensor.dtype) for tensor in diff.old_main.tensors]
    new_types = [(tensor.shape, tensor.dtype) for tensor in diff.new_main.tensors]
    return content if old_types == new_types and diff.has_same_operators else None


def _update_operator_origins(content: bytes, diff: _GraphDiff) -> bytes | None:
    """Renumber ONE's table of the source-model nodes from which each operator was converted.

    The table is a record count, then for each operator its position, a count and that many ids.
    """
    if diff.has_same_operators:
        return content
    words = _read_int32s(content)
    records: list[int] = []
    num_records = 0
    start = 1
    while start < len(words):
        num_origins = words[start + 1] if start + 1 < len(words) else 0
        stop = start + 2 + num_origins
        if num_origins < 0 or stop > len(words):
            return None
        if words[start] in diff.new_positions:
            records += [diff.new_positions[words[start]], *words[start + 1 : stop]]
            num_records += 1
        start = stop
    return np.array([num_records, *records], "<i4").tobytes()


def _update_trainable_operators(content: bytes, diff: _GraphDiff) -> bytes | None:
    """Renumber the trainable operators in a circle+ file's training settings."""
    if diff.has_same_operators:
        return content
    try:
        return training_info.renumber_trainable_ops(content, diff.new_positions)
    except ModelError:
        return None


def _update_control_dependencies(content: bytes, diff: _GraphDiff) -> bytes | None:
    """Keep LiteRT's control edges only if the operators are the same.

    Dropping them is safe: LiteRT then runs all operators with side effects in file order.
    """
    return content if diff.has_same_operators else None


_UPDATERS: dict[str, Callable[[bytes, _GraphDiff], bytes | None]] = {
    "OfflineMemoryAllocation": _update_offline_memory_plan,
    "ONE_execution_plan_table": _update_execution_plan,
    "ONE_op_table": _update_operator_origins,
    training_info.METADATA_NAME: _update_trainable_operators,
    "model_control_dependencies": _update_control_dependencies,
}
POSITIONAL_ENTRY_NAMES = frozenset(_UPDATERS)


def update_positional_metadata(
    source: ModelFile, graphs: Sequence[Graph], new_entries: Mapping[str, bytes]
) -> dict[str, bytes | None]:
    """Return the metadata entries to write along with the edited `graphs`; None means drop.

    `new_entries` add to or replace those of `source`. Positions in them refer to the unedited
    graphs, and are updated too.
    """
    diff = _GraphDiff(source.subgraphs, graphs)
    entries: dict[str, bytes | None] = dict(new_entries)
    for name, update in _UPDATERS.items():
        if name in new_entries:
            content = new_entries[name]
        elif name in source.metadata:
            content = source.metadata[name].tobytes()
        else:
            continue
        updated = update(content, diff)
        if updated != content:
            entries[name] = updated
    return entries
