"""Chooses threads, micro-batch width and recomputation, and predicts the memory they take."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache

from ..compiler.memory import Arena, plan_arena
from ..compiler.passes import Passes
from ..compiler.steps import Schedule
from ..data.source import Feed
from ..errors import ModelError, SettingsError
from ..graph.limits import MAX_PLANNED_BYTES
from ..kernels.backend import Backend
from ..machine import MB, megabytes, usable_memory
from .memory import constant_bytes, worker_bytes

_BUDGET_MARGIN = 1.04  # The plan is an estimate, and a budget a promise.
_CACHE_BYTES = 8 * MB
_SEGMENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# A step shorter than this spends more time passing the interpreter lock than it saves.
_SHORTEST_PARALLEL_STEP = 20e-6
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 70e9, 20e9


@dataclass(frozen=True, eq=False)
class Plan:
    schedule: Schedule
    arena: Arena
    lanes: int  # Of a micro-batch.
    workers: int  # Threads that each run their own micro-batches.
    team: int  # Threads that share each loop of one worker.
    segments: int
    total_bytes: int


@dataclass(frozen=True)
class Resources:
    threads: int
    backend: Backend
    budget: int | None
    feeds: Collection[Feed]
    fixed_bytes: int  # Beyond the constants.
    gradient_bytes: int  # For each worker.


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
    schedule, threads = schedule_for(1), resources.threads
    fixed = resources.fixed_bytes + constant_bytes(schedule)
    lane_bytes = max(1, plan_arena(schedule, 1, passes).size)
    # Wide enough to make passing over the weights worthwhile, else small enough for the cache.
    weights = {
        v.owner for step in schedule.steps for v in step.inputs if v and v.owner.data is not None
    }
    widest = max(1, max(_CACHE_BYTES, sum(value.nbytes(1) for value in weights)) // lane_bytes)
    most_workers = min(threads, runs)
    while most_workers > 1 and not _pays_off(schedule, min(widest, runs // most_workers)):
        most_workers //= 2

    def plan(workers: int, lanes: int, segments: int) -> Plan:
        steps = schedule_for(segments)
        arena = plan_arena(steps, lanes, passes)
        each = worker_bytes(steps, lanes, resources.backend, resources.feeds)
        total = fixed + workers * (arena.size + resources.gradient_bytes + each)
        return Plan(steps, arena, lanes, workers, threads // workers, segments, total)

    for workers in range(most_workers, 0, -1):
        share = math.ceil(runs / workers)
        lanes = math.ceil(share / math.ceil(share / widest))
        while lanes:
            yield plan(workers, lanes, 1)
            lanes //= 2
    for segments in _SEGMENTS[1:] if schedule.gradient_flow else ():
        yield plan(1, 1, segments)


def _pays_off(schedule: Schedule, lanes: int) -> bool:
    seconds = sum(
        step.flops * lanes / _FLOPS_PER_SECOND
        + sum(value.nbytes(lanes) for value in step.touched if value.varies) / _BYTES_PER_SECOND
        for step in schedule.steps
    )
    return seconds >= _SHORTEST_PARALLEL_STEP * len(schedule.steps)
