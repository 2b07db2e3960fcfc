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
        self._free_blocks: list[tuple[int, int]] = []  # Sorted (start, stop).
        self.size = 0

    def allocate(self, size: int) -> int:
        """Reserve `size` bytes and return their offset."""
        blocks = self._free_blocks
        fitting = [
            (stop - start, i) for i, (start, stop) in enumerate(blocks) if stop - start >= size
        ]
        if fitting:
            block_size, position = min(fitting)
            start, stop = blocks[position]
            if block_size > size:
                blocks[position] = (start + size, stop)
            else:
                blocks.pop(position)
            return start
        start = self.size
        if blocks and blocks[-1][1] == self.size:  # Extend the free block at the end.
            start, _ = blocks.pop()
        self.size = start + size
        return start

    def free(self, start: int, stop: int) -> None:
        """Release a block, and merge it with its free neighbours."""
        blocks = self._free_blocks
        first = last = bisect.bisect(blocks, (start, stop))
        if first and blocks[first - 1][1] == start:
            first -= 1
            start = blocks[first][0]
        if last < len(blocks) and blocks[last][0] == stop:
            stop = blocks[last][1]
            last += 1
        blocks[first:last] = [(start, stop)]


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
