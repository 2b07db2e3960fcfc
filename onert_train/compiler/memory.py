"""Places a schedule's values in one arena, reusing the memory of those that are dead."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from ..graph.value import Value
from .passes import Passes
from .steps import Schedule

_ALIGNMENT = 64


@dataclass(frozen=True)
class Arena:
    offsets: dict[Value, int]  # They also hold for fewer lanes than planned.
    size: int


class _Gaps:
    """Best-fit allocation in a space that grows at its end."""

    def __init__(self) -> None:
        self.gaps: list[tuple[int, int]] = []  # Sorted (start, stop).
        self.end = 0

    def take(self, size: int) -> int:
        rooms = (stop - start for start, stop in self.gaps)
        fitting = [(room, i) for i, room in enumerate(rooms) if room >= size]
        if fitting:
            room, i = min(fitting)
            start, stop = self.gaps[i]
            self.gaps[i : i + 1] = [(start + size, stop)] if room > size else []
            return start
        at_end = self.gaps and self.gaps[-1][1] == self.end
        start = self.gaps.pop()[0] if at_end else self.end
        self.end = start + size
        return start

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, stop))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            stop = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, stop)]


def plan_arena(schedule: Schedule, lanes: int, passes: Passes) -> Arena:
    def room(value: Value) -> int:
        return -(-max(1, value.nbytes(lanes)) // _ALIGNMENT) * _ALIGNMENT

    last_use = dict.fromkeys(schedule.inputs, 0)
    for time, step in enumerate(schedule.steps):
        last_use.update((value.owner, time) for value in step.touched)
    last_use.update((value.owner, len(schedule.steps)) for value in schedule.outputs)
    dying: defaultdict[int, list[Value]] = defaultdict(list)
    for value, time in last_use.items():
        if value.data is None and not value.is_parameter_gradient:
            dying[time].append(value)

    gaps = _Gaps()
    offsets = {value: gaps.take(room(value)) for value in schedule.inputs}
    for time, step in enumerate(schedule.steps):
        dead = dying[time]
        candidates = [v.owner for v in step.overwritable if v] if passes.in_place else []
        for result in step.results:
            if result in offsets or result.is_parameter_gradient:
                continue
            layout = (result.size, result.dtype, result.varies)
            alike = (v for v in candidates if (v.size, v.dtype, v.varies) == layout)
            donor = next((value for value in alike if value in dead), None)
            offsets[result] = offsets[donor] if donor else gaps.take(room(result))
            if donor:
                dead.remove(donor)
            candidates = []
        for value in dead if passes.reuse_memory else ():
            gaps.give_back(offsets[value], offsets[value] + room(value))
    return Arena(offsets, gaps.end)
