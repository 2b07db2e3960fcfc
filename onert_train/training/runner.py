"""Builds the plans for a task and runs rows of a dataset through them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import TypeVar

import numpy as np

from ..compiler.lowering import Bindings
from ..compiler.passes import Passes, optimize
from ..compiler.program import Node, Program, outputs_of, split_frozen_front
from ..compiler.schedule import build_schedule
from ..data.dataset import Augmentation, Dataset, Feed, Group
from ..errors import DataError
from ..graph.ir import Graph, show
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.backend import NUMPY, load_backend
from ..machine import usable_cores
from ..settings import Settings
from .cache import MOST_IN_MEMORY, FrontCache, is_worth_caching, row_bytes
from .engine import BoundStep, Engine, Job
from .layout import Plan, Resources, choose_plan, constant_bytes
from .logits import find_ending
from .losses import LOSSES, Loss, Objective
from .task import Task

_MOST_PLANS = 32


class Mode(Enum):
    """What a plan's outputs are."""

    TRAIN = "each output's loss and share correct; the gradient goes to the workers"
    MEASURE = "the same, then each prediction and target as the loss saw them"
    PREDICT = "the model's outputs, then the open ranges' tensors"


@dataclass(frozen=True)
class Setup:
    """What differs between a forward-only runner and a trainer's."""

    bindings: Bindings = field(default_factory=Bindings)
    gradient_slices: Mapping[int, slice] | None = None
    training_objectives: Sequence[Objective] = ()
    fixed_bytes: int = 0
    may_cache: bool = False
    passes: Passes = field(default_factory=Passes)


class Runner:
    def __init__(
        self,
        task: Task,
        graph: Graph,
        settings: Settings,
        setup: Setup,
        engine: Engine | None = None,
    ) -> None:
        """With another runner's `engine`, the two share threads and memory."""
        self.task, self.graph, self.settings, self.setup = task, graph, settings, setup
        float_type = setup.bindings.float_type
        backend = load_backend(settings.backend) if float_type == np.float32 else NUMPY
        self.threads = settings.threads or usable_cores()
        self.engine = engine or Engine(
            backend, self.threads, setup.gradient_slices or {}, float_type
        )
        self.open_ranges = list(setup.bindings.open_ranges)
        self._programs: dict[bytes, Program] = {}
        self._plans: dict[tuple[bytes, Mode], Plan] = {}
        self._caches: dict[tuple[Feed, ...], FrontCache] = {}
        self._front: tuple[Program, Plan] | None = None
        self._cache_bytes = 0
        self.first_group = next(task.dataset.groups(task.dataset.rows[:1]))
        if setup.may_cache and task.batch == 1 and not task.dataset.shape_inputs:
            self._consider_cache()

    @property
    def caches_front(self) -> bool:
        return self._front is not None

    @property
    def front_bytes(self) -> int:
        return self._front[1].total_bytes if self._front else 0

    @property
    def cache_seconds(self) -> float:
        return sum(cache.seconds for cache in self._caches.values())

    def share_cache(self, other: "Runner") -> None:
        """For a runner with the same frozen front."""
        self._caches = other._caches

    def program(self, group: Group) -> Program:
        """The outputs, then the open ranges' tensors."""
        if group.key not in self._programs:
            task = self.task
            bindings = replace(
                self.setup.bindings,
                input_shapes=task.bindings.input_shapes,
                fixed_inputs=group.fixed_inputs,
            )
            program = task.lower(self.graph, [*task.outputs, *self.open_ranges], bindings)
            for port, value in zip(task.output_ports, program.outputs, strict=False):
                if value.shape != port.shape:
                    raise DataError(
                        f"the inputs that decide shapes make the output '{port.name}' "
                        f"{show(value.shape)} for some samples and {show(port.shape)} for others"
                    )
            _remember(self._programs, group.key, program)
        return self._programs[group.key]

    def _consider_cache(self) -> None:
        program = self.program(self.first_group)
        front, rest = split_frozen_front(program, program.inputs)
        samples = len(self.task.dataset)
        if is_worth_caching(front, rest, samples):
            self._programs[self.first_group.key] = rest
            self._cache_bytes = 2 * min(MOST_IN_MEMORY, row_bytes(front) * samples)
            plan = self._choose(optimize(front, self.setup.passes), {})
            self._cache_bytes += constant_bytes(plan.schedule) + plan.workers * plan.arena.size
            self._front = front, plan

    def with_losses(self, group: Group, mode: Mode) -> tuple[Program, dict[Value, Value]]:
        """The program of that mode, and each prediction's gradient."""
        program = self.program(group)
        if mode is Mode.PREDICT:
            return program, {}
        producers, nodes, seeds = program.producers(), list(program.nodes), {}
        weights = Value((self.task.batch,), self.setup.bindings.float_type)
        objectives = self.setup.training_objectives if mode is Mode.TRAIN else self.task.objectives
        targets, figures, compared = [], [], []
        for objective, output in zip(objectives, program.outputs, strict=False):
            if objective.loss in ("cce", "bce"):
                output, extra = find_ending(producers, output).logits_for(objective.loss, output)
                nodes += extra
            targets.append(Value(output.shape, output.dtype))
            op, inputs = Loss(objective, output, self.task.batch), [output, targets[-1], weights]
            nodes.append(
                Node(op, inputs, outputs_of(op, inputs), LOSSES[objective.loss][0], None, False)
            )
            figures.append(nodes[-1].outputs[0])
            seeds[nodes[-1].outputs[1]] = output
            compared += [output, targets[-1]] if mode is Mode.MEASURE else []
        whole = Program(nodes, [*program.inputs, *targets, weights], [*figures, *compared])
        return whole.pruned(), seeds if mode is Mode.TRAIN else {}

    def plan(self, mode: Mode, group: Group | None = None) -> Plan:
        group = group or self.first_group
        if (group.key, mode) not in self._plans:
            program, seeds = self.with_losses(group, mode)
            plan = self._choose(optimize(program, self.setup.passes), seeds)
            _remember(self._plans, (group.key, mode), plan)
        return self._plans[group.key, mode]

    def _choose(self, program: Program, seeds: Mapping[Value, Value]) -> Plan:
        feeds, gradient = self.task.dataset.feeds, self.engine.workers[0].gradient.nbytes
        data_bytes = sum(feed.column.resident_bytes for feed in feeds)
        training = self._plans.get((self.first_group.key, Mode.TRAIN))
        # Under a budget, later plans make do with the arenas of the training plan.
        resources = Resources(
            training.workers if training and self.settings.memory_budget else self.threads,
            self.engine.backend,
            self.settings.memory_budget,
            self.setup.fixed_bytes + self._cache_bytes + data_bytes + gradient * (not seeds),
            sum(feed.bytes_per_worker for feed in feeds) + gradient * bool(seeds),
        )
        runs = -(-self.settings.batch_size // self.task.batch)
        schedule = partial(build_schedule, program, self.setup.passes, seeds)
        return choose_plan(schedule, runs, resources, self.setup.passes)

    def _input_feeds(self, dataset: Dataset, rows: Array) -> Sequence[Feed]:
        if self._front is None:
            return dataset.inputs
        front, plan = self._front
        if dataset.inputs not in self._caches:
            count = max(len(feed.column) for feed in dataset.inputs)
            self._caches[dataset.inputs] = FrontCache(
                front,
                count,
                plan.lanes * plan.workers,
                lambda run: self.engine.run(Job(plan, dataset.inputs, run, 1)),
            )
        self._caches[dataset.inputs].fill(rows)
        return self._caches[dataset.inputs].feeds

    def run(
        self,
        mode: Mode,
        dataset: Dataset,
        rows: Array,
        sample_weight: float = 0.0,
        augmentation: Augmentation | None = None,
        around: Callable[[BoundStep], None] | None = None,
    ) -> list[Array]:
        """Each of the mode's outputs as (rows, elements). Call it inside `engine.active()`."""
        feeds = [
            *self._input_feeds(dataset, rows),
            *(dataset.targets if mode is not Mode.PREDICT else ()),
        ]
        results: list[Array] = []
        for group in dataset.groups(rows):
            plan, members = self.plan(mode, group), rows[group.positions]
            parts = self.engine.run(
                Job(plan, feeds, members, self.task.batch, sample_weight, augmentation, around)
            )
            if len(members) == len(rows):
                return parts
            results = results or [np.empty((len(rows), p.shape[1]), p.dtype) for p in parts]
            for result, part in zip(results, parts, strict=True):
                result[group.positions] = part
        return results


_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def _remember(recent: dict[_Key, _Item], key: _Key, item: _Item) -> None:
    if len(recent) >= _MOST_PLANS:
        del recent[next(iter(recent))]
    recent[key] = item
