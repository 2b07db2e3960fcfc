"""Static memory allocation: places a schedule's values in one block of memory, the arena.

A value's memory is reused after the last step that touches it (liveness analysis).

A schedule is the list of forward and backward steps, and a value is one of its tensors. A view
shares the memory of its `owner`. `lanes` is the micro-batch size, in runs of the model file.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph.value import Value
from .passes import Passes
from .steps import Schedule, Step

_ALIGNMENT = 64  # Bytes.


@dataclass(frozen=True)
class Arena:
    """The byte offset of each value, and the total size. Both also hold for fewer lanes."""

    offsets: dict[Value, int]
    size: int


class _BestFitAllocator:
    """Allocates the smallest free block that fits, in an address space that grows at its end."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # The size and start of each free block, sorted.
        self._stops: dict[int, int] = {}  # Where each free block ends, by its start.
        self._starts: dict[int, int] = {}  # Where each free block starts, by its end.
        self.size = 0

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset."""
        position = bisect.bisect_left(self._by_size, (size, 0))
        if position < len(self._by_size):
            block_size, start = self._by_size[position]
            self._remove_block(start)
            if block_size > size:
                self._add_block(start + size, start + block_size)
            return start
        start = self._starts.get(self.size, self.size)
        if start < self.size:  # Extend the free block at the end.
            self._remove_block(start)
        self.size = start + size
        return start

    def free(self, start: int, stop: int) -> None:
        """Release a block, and merge it with its free neighbours."""
        if start in self._starts:
            start = self._starts[start]
            self._remove_block(start)
        if stop in self._stops:
            stop = self._remove_block(stop)
        self._add_block(start, stop)

    def _add_block(self, start: int, stop: int) -> None:
        bisect.insort(self._by_size, (stop - start, start))
        self._stops[start] = stop
        self._starts[stop] = start

    def _remove_block(self, start: int) -> int:
        """Take the free block at `start` off the lists, and return where it ends."""
        stop = self._stops.pop(start)
        del self._starts[stop]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop


def plan_arena(schedule: Schedule, lanes: int, passes: Passes) -> Arena:
    """Assign an offset to each input and intermediate value, for up to `lanes` lanes.

    Constants, weights and the weights' gradients live outside the arena.
    """

    def aligned_size(value: Value) -> int:
        return -(-max(1, value.nbytes(lanes)) // _ALIGNMENT) * _ALIGNMENT

    values_by_last_use = _group_by_last_use(schedule)
    allocator = _BestFitAllocator()
    offsets = {value: allocator.allocate(aligned_size(value)) for value in schedule.inputs}
    for position, step in enumerate(schedule.steps):
        dead = values_by_last_use[position]
        may_overwrite = passes.in_place
        for result in step.results:
            if result in offsets or result.is_parameter_gradient:
                continue
            overwritten = _find_overwritable(step, result, dead) if may_overwrite else None
            if overwritten:
                offsets[result] = offsets[overwritten]
                dead.remove(overwritten)
            else:
                offsets[result] = allocator.allocate(aligned_size(result))
            may_overwrite = False  # Only a step's first new result may be computed in place.
        if passes.reuse_memory:
            for value in dead:
                allocator.free(offsets[value], offsets[value] + aligned_size(value))
    return Arena(offsets, allocator.size)


def _group_by_last_use(schedule: Schedule) -> defaultdict[int, list[Value]]:
    """Group the arena's values by the position of the last step that touches them."""
    last_use = dict.fromkeys(schedule.inputs, 0)
    for position, step in enumerate(schedule.steps):
        last_use.update((value.owner, position) for value in step.touched)
    last_use.update((value.owner, len(schedule.steps)) for value in schedule.outputs)
    groups: defaultdict[int, list[Value]] = defaultdict(list)
    for value, position in last_use.items():
        if value.data is None and not value.is_parameter_gradient:
            groups[position].append(value)
    return groups


def _find_overwritable(step: Step, result: Value, dead: Sequence[Value]) -> Value | None:
    """Return a value that dies in this step and whose memory `result` may take, if there is one."""
    layout = (result.size, result.dtype, result.varies)
    for value in filter(None, step.overwritable):
        owner = value.owner
        if (owner.size, owner.dtype, owner.varies) == layout and owner in dead:
            return owner
    return None
