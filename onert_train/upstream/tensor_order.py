"""The order of the tensors in upstream's checkpoints, which the files do not state.

Upstream writes tensors in the iteration order of a C++ `std::unordered_map`. That order depends on
every copy and insertion that its runtime, onert, makes while it prepares a graph for training. This
module replays those steps on a model of libstdc++'s implementation. *Operand* is onert's word for
a tensor.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ..errors import CheckpointError
from ..graph.ir import OMITTED, Graph

# The sizes through which libstdc++ grows its table, as far as they have been observed.
_BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357)


class _UnorderedMap:
    """The key order of libstdc++'s `std::unordered_map` with integer keys.

    Iteration goes from the newest bucket to the oldest, and likewise through each bucket's keys.
    """

    def __init__(self, keys: Iterable[int]) -> None:
        self._larger_bucket_counts = iter(_BUCKET_COUNTS)
        self._num_buckets = next(self._larger_bucket_counts)
        self._num_keys = 0
        self._buckets: dict[int, list[int]] = {}
        for key in keys:
            self.insert(key)

    def list_keys(self) -> list[int]:
        """Return the keys in iteration order."""
        return [key for bucket in reversed(self._buckets.values()) for key in reversed(bucket)]

    def insert(self, key: int) -> None:
        if self._num_keys == self._num_buckets:
            self._rehash()
        self._add_to_bucket(key)
        self._num_keys += 1

    def _add_to_bucket(self, key: int) -> None:
        self._buckets.setdefault(key % self._num_buckets, []).append(key)

    def _rehash(self) -> None:
        """Move all keys to a table of the next size."""
        num_buckets = next(self._larger_bucket_counts, None)
        if num_buckets is None:
            raise CheckpointError(
                f"upstream's tensor order is known for up to {_BUCKET_COUNTS[-1]} tensors only"
            )
        keys = self.list_keys()
        self._num_buckets = num_buckets
        self._buckets = {}
        for key in keys:
            self._add_to_bucket(key)


def _copy_into_map(keys: Iterable[int]) -> list[int]:
    """Return the iteration order of a new map into which `keys` are inserted one by one."""
    return _UnorderedMap(keys).list_keys()


def compute_checkpoint_order(graph: Graph) -> list[int]:
    """Return the indices of the graph's constants in the order in which upstream stores them.

    A constant that several operators read appears once for each of them.
    """
    if len(graph.outputs) != 1 or graph.pinned or graph.states or len(graph.entries) > 1:
        raise CheckpointError("upstream's checkpoints are for models with one output and subgraph")
    num_tensors = len(graph.tensors)
    target = num_tensors
    loss_value = num_tensors + 1
    unused_keys = itertools.count(num_tensors + 2)

    # onert loads the tensors, drops the unused ones, and adds the loss's target and value.
    used = {*graph.inputs, *graph.outputs}
    for operation in graph.operations:
        used.update(operation.inputs, operation.outputs)
    loaded = [key for key in _copy_into_map(range(num_tensors)) if key in used]
    operands = _UnorderedMap(_copy_into_map([*loaded, target, loss_value]))

    # For each constant operand, the tensor whose values it holds.
    constants = {key: key for key in loaded if graph.tensors[key].data is not None}
    for index in _list_constant_copies(graph, set(constants)):
        key = next(unused_keys)
        operands.insert(key)
        constants[key] = index

    # Each input, the target and the output gets a duplicate. Of each pair, the operand that faces
    # the caller is then dropped.
    duplicates = {}
    for key in operands.list_keys():
        if key in (*graph.inputs, *graph.outputs, target):
            duplicates[key] = next(unused_keys)
            operands.insert(duplicates[key])
    dropped = {*graph.inputs, target, duplicates[graph.outputs[0]]}
    keys = [key for key in operands.list_keys() if key not in dropped]

    # The operands are copied twice more, and then the constants go into a map of their own.
    keys = _copy_into_map(_copy_into_map(keys))
    return [constants[key] for key in _copy_into_map(key for key in keys if key in constants)]


def _list_constant_copies(graph: Graph, constants: set[int]) -> Iterator[int]:
    """Yield a constant's index for each copy that onert makes, to give every reader its own."""
    num_readers = Counter(
        index for op in graph.operations for index in set(op.inputs) if index != OMITTED
    )
    # Operators are kept in such a map too. It is copied twice after the loss is added.
    loss_position = len(graph.operations)
    positions = [*_copy_into_map(range(len(graph.operations))), loss_position]
    for position in _copy_into_map(_copy_into_map(positions)):
        if position == loss_position:
            continue
        for index in graph.operations[position].inputs:
            if index in constants and index in num_readers:  # The first reader makes all copies.
                yield from [index] * (num_readers.pop(index) - 1)
