"""Metadata that refers to tensors or operators by their position, and so must follow edits."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ..errors import ModelError
from ..graph.ir import Graph
from . import training_info
from .reader import ModelFile

_PLAN_HEADER = 3  # Its version, a subgraph and the number of offsets.
_UNPLANNED = -1


class _Change:
    def __init__(self, old: Sequence[Graph], new: Sequence[Graph]) -> None:
        self.old, self.new = old[0], new[0]
        self.pairs = list(zip(old, new, strict=True))

    @cached_property
    def positions(self) -> dict[int, int]:
        """Where each operator that is left in the first subgraph now stands."""
        return {operation.index: i for i, operation in enumerate(self.new.operations)}

    @cached_property
    def keeps_operators(self) -> bool:
        return all(
            [operation.index for operation in new.operations] == list(range(len(old.operations)))
            for old, new in self.pairs
        )

    @cached_property
    def keeps_activations(self) -> bool:
        """Whether all that a runtime allocates has the size and the lifetime that it had."""
        return self.keeps_operators and all(
            (old.shape, old.dtype) == (new.shape, new.dtype)
            for before, after in self.pairs
            for old, new in zip(before.tensors, after.tensors, strict=False)
            if old.data is None
        )


def _words(content: bytes) -> list[int]:
    words: list[int] = np.frombuffer(content, "<i4", len(content) // 4).tolist()
    return words


def _offline_plan(content: bytes, change: _Change) -> bytes | None:
    """tflite-micro's: an offset into its arena for each tensor, the first subgraph's first."""
    if not change.keeps_activations:
        return None
    words, end = _words(content), _PLAN_HEADER
    if all(len(old.tensors) == len(new.tensors) for old, new in change.pairs):
        return content
    if len(words) < end + len(change.old.tensors):
        return None
    for old, new in change.pairs:
        added, end = len(new.tensors) - len(old.tensors), end + len(old.tensors)
        if end <= len(words):
            words[_PLAN_HEADER - 1] = (words[_PLAN_HEADER - 1] + added) % 2**31
            words[end:end] = [_UNPLANNED] * added
            end += added
    return np.array(words, "<i4").tobytes()


def _execution_plan(content: bytes, change: _Change) -> bytes | None:
    """ONE's: the order and the offsets of its nodes, among which are the constants."""
    old, new = change.old.tensors, change.new.tensors
    is_same = [(t.shape, t.dtype) for t in old] == [(t.shape, t.dtype) for t in new]
    return content if is_same and change.keeps_operators else None


def _origins(content: bytes, change: _Change) -> bytes | None:
    """ONE's: a count, then for each operator its position and a counted list of its origins."""
    if change.keeps_operators:
        return content
    words, start, entries = _words(content), 1, []
    while start < len(words):
        stop = start + 2 + (words[start + 1] if start + 1 < len(words) else 0)
        if not start + 2 <= stop <= len(words):
            return None
        if words[start] in change.positions:
            entries.append([change.positions[words[start]], *words[start + 1 : stop]])
        start = stop
    return np.array([len(entries), *(word for entry in entries for word in entry)], "<i4").tobytes()


def _trainable_operators(content: bytes, change: _Change) -> bytes | None:
    if change.keeps_operators:
        return content
    try:
        return training_info.renumbered(content, change.positions)
    except ModelError:
        return None


def _control_edges(content: bytes, change: _Change) -> bytes | None:
    """LiteRT's. Without them, it keeps all operators with side effects in their order."""
    return content if change.keeps_operators else None


BY_POSITION: dict[str, Callable[[bytes, _Change], bytes | None]] = {
    "OfflineMemoryAllocation": _offline_plan,
    "ONE_execution_plan_table": _execution_plan,
    "ONE_op_table": _origins,
    training_info.METADATA_NAME: _trainable_operators,
    "model_control_dependencies": _control_edges,
}


def following(
    source: ModelFile, graphs: Sequence[Graph], given: Mapping[str, bytes]
) -> dict[str, bytes | None]:
    """The entries to write along with these subgraphs, and None for those to drop.

    `given` replaces or adds entries, and counts as `source` does.
    """
    entries, change = dict[str, bytes | None](given), _Change(source.subgraphs, graphs)
    for name, follow in BY_POSITION.items():
        if name in given or name in source.metadata:
            content = given[name] if name in given else source.metadata[name].tobytes()
            if (followed := follow(content, change)) != content:
                entries[name] = followed
    return entries
