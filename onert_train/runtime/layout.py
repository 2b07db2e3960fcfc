"""Chooses threads, micro-batch width and recomputation, and predicts the memory they take."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ..compiler.memory import Arena, plan_arena
from ..compiler.passes import Passes
from ..compiler.program import Node
from ..compiler.steps import Schedule, Step
from ..data.source import Feed, round_length
from ..errors import ModelError, SettingsError
from ..graph.limits import MAX_PLANNED_BYTES
from ..graph.ops.decoding import Decode
from ..graph.value import Value
from ..kernels.backend import Backend
from ..machine import MB, megabytes, usable_memory
from .memory import constant_bytes, reader_bytes, stored_bytes, worker_bytes

_BUDGET_MARGIN = 1.04  # The plan is an estimate, and a budget a promise.
_CACHE_BYTES = 8 * MB
_SEGMENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# A step shorter than this spends more time passing the interpreter lock than it saves.
_SHORTEST_PARALLEL_STEP = 20e-6
_CALLS_TO_START = 16
_SECONDS_TO_MEET, _MOST_LOST = 3e-6, 0.05
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 70e9, 20e9


@dataclass(frozen=True, eq=False)
class Plan:
    schedule: Schedule
    arena: Arena
    lanes: int  # Of a micro-batch.
    workers: int  # Threads that each run their own micro-batches.
    team: int  # Threads that share each loop of one worker.
    readers: int  # Threads that decode samples ahead of them.
    segments: int
    total_bytes: int
    passes: Passes
    prepared: Mapping[Node, slice]  # Where in the workers' common memory each keeps its weights.

    @cached_property
    def threads(self) -> int:
        return self.workers * self.team

    @cached_property
    def prepared_elements(self) -> int:
        return max((place.stop for place in self.prepared.values()), default=0)

    @cached_property
    def results(self) -> list[tuple[int, np.dtype[Any]]]:
        """Each output's elements in a lane, and its type."""
        return [(value.size, value.dtype) for value in self.schedule.outputs]


class Span(NamedTuple):
    """The lanes that a run takes. They are several if they are the positions of a sequence."""

    usual: int = 1
    most: int = 1

    def lanes(self, runs: int) -> int:
        return runs if self.most == 1 else int(round_length(max(self.most, runs * self.usual)))


@dataclass(frozen=True)
class Resources:
    threads: int
    backend: Backend
    budget: int | None
    feeds: Collection[Feed]
    fixed_bytes: int  # Beyond the constants.
    gradient_bytes: int  # For each worker.
    closing_bytes: int = 0  # Needed once the arenas are gone.
    most_workers: int | None = None
    span: Span = Span()  # noqa: RUF009 - a tuple


def choose_plan(
    schedule_for: Callable[[int], Schedule], runs: int, resources: Resources, passes: Passes
) -> Plan:
    """The fastest plan for `runs` runs of the file at a time that fits into the memory."""
    ceiling = min(usable_memory(), MAX_PLANNED_BYTES)
    smallest = math.inf
    for plan in _candidates(cache(schedule_for), runs, resources, passes):
        needed = plan.total_bytes * _BUDGET_MARGIN
        if needed <= min(resources.budget or ceiling, ceiling):
            return plan
        smallest = min(smallest, needed)
    if smallest > ceiling:
        raise ModelError(
            f"the model needs {megabytes(smallest)} of memory; the limit here is "
            f"{megabytes(ceiling)}"
        )
    raise SettingsError(
        f"--memory-budget {megabytes(resources.budget or 0)} is too small: the minimum for this "
        f"run is {math.ceil(smallest / MB)}MB. Fewer trained layers or --optimizer sgd need less"
    )


def _candidates(
    schedule_for: Callable[[int], Schedule], runs: int, resources: Resources, passes: Passes
) -> Iterator[Plan]:
    """From the fastest to the smallest."""
    schedule, threads, backend = schedule_for(1), resources.threads, resources.backend
    fixed = resources.fixed_bytes + constant_bytes(schedule)
    most_workers, widest = _fastest_layout(schedule, runs, resources, passes)
    may_prepare = backend.name == "native" and passes.prepare_weights

    def plan(workers: int, lanes: int, segments: int, is_roomy: bool = False) -> Plan:
        """A roomy one prepares weights, and reads on all threads."""
        steps, team, lanes = schedule_for(segments), threads // workers, resources.span.lanes(lanes)
        arena, readers = plan_arena(steps, lanes, passes), threads if is_roomy else workers
        prepared = (
            _prepared(steps, lanes, runs * resources.span.usual) if is_roomy and may_prepare else {}
        )
        each = arena.size + resources.gradient_bytes + worker_bytes(steps, lanes, team, backend)
        total = fixed + workers * each + readers * reader_bytes(resources.feeds)
        total += max(0, resources.closing_bytes - workers * arena.size)
        total += 4 * max((place.stop for place in prepared.values()), default=0)
        return Plan(steps, arena, lanes, workers, team, readers, segments, total, passes, prepared)

    for workers in range(most_workers, 0, -1):
        share = math.ceil(runs / workers)
        lanes = math.ceil(share / math.ceil(share / widest))
        while lanes:
            yield plan(workers, lanes, 1, True)
            yield plan(workers, lanes, 1)
            lanes //= 2
    for segments in _SEGMENTS[1:] if schedule.gradient_flow else ():
        yield plan(1, 1, segments)


def _fastest_layout(
    schedule: Schedule, runs: int, resources: Resources, passes: Passes
) -> tuple[int, int]:
    """The workers, and the most lanes for each."""
    is_native, threads = resources.backend.name == "native", resources.threads
    unit = resources.span.usual
    # Wide enough to make passing over the weights worthwhile, else small enough for the cache.
    for_each_thread = max(_CACHE_BYTES, _weight_bytes(schedule))
    decoded = max((value.nbytes(1) for value in _decoded(schedule)), default=0)
    lanes = for_each_thread / max(1, plan_arena(schedule, unit, passes).size - decoded)
    # Two workers are a little faster than a pair, and cost no more where little trains.
    saves_memory = lanes < 1 or 8 * resources.gradient_bytes > _weight_bytes(schedule)
    may_pair = is_native and threads % 2 == 0 and saves_memory and resources.span.most == 1
    team = 2 if may_pair and _suits_pairs(schedule, min(runs, max(1, int(2 * lanes)))) else 1
    workers = min(threads // team, runs, resources.most_workers or runs)
    widest = max(1, int(team * lanes))
    while workers > 1 and not _pays_off(schedule, unit * min(widest, runs // workers), is_native):
        workers //= 2
    return workers, widest


def _weight_bytes(schedule: Schedule) -> int:
    """Those that every micro-batch reads."""
    read = (v for step in schedule.steps if not step.node.op.picks_runs for v in step.inputs)
    stored = {v.owner for v in read if v and v.owner.data is not None}
    packed = (step.node.op for step in schedule.steps if step.node.op.flops)
    return stored_bytes(packed) + sum(value.nbytes(1) for value in (*stored, *_decoded(schedule)))


def _decoded(schedule: Schedule) -> list[Value]:
    return [step.results[0] for step in schedule.steps if isinstance(step.node.op, Decode)]


def _prepared(schedule: Schedule, lanes: int, runs: int) -> dict[Node, slice]:
    # Weights from beyond the cache are no slower to pack than to read packed.
    places, end, are_near = {}, 0, _weight_bytes(schedule) <= _CACHE_BYTES // 2
    known: dict[Hashable, slice] = {}  # The rounds of a loop share theirs.
    for step in schedule.steps:
        weights = step.inputs[1] if step.phase == "forward" and step.inputs[1:] else None
        if weights and weights.owner.data is not None:
            is_reused = are_near and (runs > lanes or weights.owner.is_constant)
            if size := step.node.op.prepared_elements(lanes, is_reused):
                key = weights.owner, weights.shape, size, bool(getattr(step.node.op, "steps", None))
                if key not in known:
                    known[key], end = slice(end, end + size), end + -(-size // 16) * 16
                places[step.node] = known[key]
    return places


def _seconds(step: Step, lanes: int) -> float:
    moved = sum(value.nbytes(lanes) for value in step.touched if value.varies)
    return step.flops * lanes / _FLOPS_PER_SECOND + moved / _BYTES_PER_SECOND


def _suits_pairs(schedule: Schedule, lanes: int) -> bool:
    """Two threads in a team need one arena and one gradient, but share only large C loops."""
    alone = sum(_seconds(step, lanes) for step in schedule.steps if not (step.binds or step.flops))
    lost = alone + _SECONDS_TO_MEET * len(schedule.steps)
    return lost < _MOST_LOST * sum(_seconds(step, lanes) for step in schedule.steps)


def _pays_off(schedule: Schedule, lanes: int, is_native: bool) -> bool:
    calls = sum(not (is_native and step.binds) for step in schedule.steps) + _CALLS_TO_START
    return sum(_seconds(step, lanes) for step in schedule.steps) >= _SHORTEST_PARALLEL_STEP * calls
