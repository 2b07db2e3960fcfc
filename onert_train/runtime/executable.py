"""A compiled model that runs rows, or gives their gradient. It knows no loss and no optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from ..compiler.bindings import Bindings
from ..compiler.gauges import EXTENT, with_gauges
from ..compiler.lowering import lower
from ..compiler.passes import Passes, optimize
from ..compiler.program import Program, split_frozen_front
from ..compiler.schedule import build_schedule
from ..data.ports import Ports, make_port
from ..data.sequences import Sequences, sequences_in
from ..data.source import Feed, Field, Group, Pick, Source, round_length
from ..errors import DataError, ModelError
from ..graph.ir import Graph, show
from ..graph.value import Value
from ..kernels.arrays import Array, blocks
from ..kernels.backend import NUMPY, load_backend
from . import cache
from .engine import Engine, SliceWork
from .inspection import FaultFinder
from .layout import Plan, Resources, Span, choose_plan
from .memory import constant_bytes, process_bytes
from .packing import pack
from .worker import BoundStep, Work

_MOST_PLANS = 32
Seeds = Mapping[Value, Value]


class Tail(Protocol):
    """Nodes behind the model's outputs, which turn them into figures and their gradients."""

    @property
    def fields(self) -> Sequence[Field]:
        """What it reads of the samples."""

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        """The program's new inputs are the fields, then any factors with one number per row."""


@dataclass(frozen=True)
class Allowance:
    """What an executable may use of the machine."""

    batch_size: int  # Rows at a time.
    threads: int
    backend: str = "auto"
    memory_budget: int | None = None
    most_workers: int | None = None
    reserved_bytes: int = 0  # Of the budget, for what its owner keeps.
    closing_bytes: int = 0  # And for what that makes in place of the arenas, after `rest`.
    comes_again: bool = False  # Rows come more than once.
    may_cache: bool = False  # And they are the same each time.
    further_sources: Sequence[Source] = ()  # Whose reading must fit into the memory too.
    passes: Passes = Passes()  # noqa: RUF009 - frozen


def lower_between(model: str, graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
    """With the inputs that `bindings` gives shapes, in the order of a source's feeds."""
    try:
        program = lower(graph, outputs, bindings)
    except ModelError as error:
        if bindings.fixed_inputs:
            raise DataError(f"the inputs that decide shapes do not fit: {error}") from None
        raise ModelError(f"{model}: {error}") from None
    return replace(program, inputs=[v for v in program.inputs if v.tensor in bindings.input_shapes])


class Executable:
    def __init__(
        self,
        graph: Graph,
        ports: Ports,
        source: Source,
        allowance: Allowance,
        bindings: Bindings | None = None,
        gradient_slices: Mapping[int, slice] | None = None,
    ) -> None:
        """`source` is what it is planned for; any other with the same fields runs too."""
        self._graph, self._ports, self._source, self._allowance = graph, ports, source, allowance
        shapes = {port.index: port.shape for port in ports.inputs}
        bindings = replace(
            bindings or Bindings(), input_shapes=shapes, timing=ports.timing, decoder=ports.decoder
        )
        self._bindings = bindings
        backend = load_backend(allowance.backend) if bindings.float_type == np.float32 else NUMPY
        self._engine = Engine(
            backend, allowance.threads, gradient_slices or {}, bindings.float_type
        )
        self.backend, self._first_group = backend, source.first_group()
        self._programs: dict[bytes, Program] = {}
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._gradient_plan: Plan | None = None
        self._caches: dict[tuple[Feed, ...], cache.FrontCache] = {}
        self._front: tuple[Program, Plan] | None = None
        self._reserved = allowance.reserved_bytes
        if allowance.may_cache and ports.batch == 1 and not (source.shapes or sequences_in(source)):
            self._consider_cache()

    def sibling(self, graph: Graph, tensor: int | None = None) -> "Executable":
        """For forward passes of another graph or up to a tensor, in the same threads and memory."""
        ports = self._ports
        if tensor is not None:
            ports = replace(ports, timing=ports.timing and ports.timing._replace(stacked=()))
            bindings = ports.bindings(self._first_group.fixed_inputs)
            (value,) = lower_between(ports.model, graph, [tensor], bindings).outputs
            ports = replace(ports, outputs=[make_port(graph, tensor, value.shape, ports.batch)])
        allowance = replace(
            self._allowance,
            most_workers=self._most_workers,
            reserved_bytes=0,
            closing_bytes=0,
            may_cache=False,
        )
        other = Executable(graph, ports, self._source, allowance)
        other._engine = self._engine
        return other

    def follow(self, graph: Graph) -> None:
        """Goes on with a graph that differs in its quantizations, but not in the frozen front's."""
        self._graph = graph
        self._programs.clear()
        self._plans.clear()

    @property
    def batch(self) -> int:
        return self._ports.batch

    def bytes_with(self, tail: Tail | None) -> int:
        """What its forward passes add to the memory of a run."""
        feeds = [self._source.feeds[field] for field in tail.fields] if tail else []
        return _own_bytes(self._plan(self._source, self._first_group, tail, feeds, False))

    @property
    def front_plan(self) -> Plan | None:
        """That of the frozen front, if its results are cached."""
        return self._front[1] if self._front else None

    @property
    def cache_seconds(self) -> float:
        """Spent on the frozen front so far, for the source that it was planned for."""
        front = self._caches.get(self._source.inputs)
        return front.seconds if front else 0.0

    @property
    def _most_workers(self) -> int | None:
        """Under a budget, later plans make do with the arenas of the gradient's."""
        plan, allowance = self._gradient_plan, self._allowance
        return plan.workers if plan and allowance.memory_budget else allowance.most_workers

    def program(self, group: Group | None = None) -> Program:
        """Its outputs are the ports', then the extents of the tensors with open ranges."""
        group, ports = group or self._first_group, self._ports
        if group.key not in self._programs:
            bindings = replace(self._bindings, fixed_inputs=group.fixed_inputs)
            if group.length:
                shapes = {port.index: (*port.shape[:-1], group.length) for port in ports.inputs}
                bindings = replace(bindings, input_shapes=shapes)
            outputs = [port.index for port in ports.outputs]
            program = lower_between(ports.model, self._graph, outputs, bindings)
            extents = [(value, EXTENT) for value in program.outputs[len(outputs) :]]
            program = with_gauges(program, len(outputs), extents, ports.batch)
            for port, value in zip(ports.outputs, program.outputs, strict=False):
                if value.shape != port.shape and not group.length:
                    raise DataError(
                        f"the inputs that decide shapes make the output '{port.name}' "
                        f"{show(value.shape)} for some samples and {show(port.shape)} for others"
                    )
            if self._front:
                program = split_frozen_front(program, program.inputs)[1]
            _remember(self._programs, group.key, program)
        return self._programs[group.key]

    def _consider_cache(self) -> None:
        program, samples = self.program(), max(len(feed.column) for feed in self._source.inputs)
        front, rest = split_frozen_front(program, program.inputs)
        if cache.is_worth_caching(front, rest, samples):
            self._programs[self._first_group.key] = rest
            self._reserved += cache.resident_bytes(front, samples)
            plan = self._choose(front, {}, Span())
            self._reserved += _own_bytes(plan)
            self._front = front, plan

    def plan_gradient(self, tail: Tail) -> Plan:
        feeds = [self._source.feeds[field] for field in tail.fields]
        self._gradient_plan = self._plan(self._source, self._first_group, tail, feeds, True)
        return self._gradient_plan

    def _packed(self, source: Source) -> Sequences | None:
        """Its sequences, if they are to be packed. Generating gives positions of its own."""
        decoder = self._ports.decoder
        return sequences_in(source) if decoder and not decoder.remembers else None

    def _plan(
        self, source: Source, group: Group, tail: Tail | None, feeds: Sequence[Feed], backward: bool
    ) -> Plan:
        sequences = self._packed(source)
        sizes = (sequences.mean_length, sequences.longest) if sequences else ()
        span = Span(*(int(round_length(size)) for size in sizes))
        key = group.key, span, tail, backward, *[(feed.shape, feed.dtype) for feed in feeds]
        if key not in self._plans:
            program = self.program(group)
            program, seeds = tail.attach(program, feeds) if tail else (program, {})
            _remember(self._plans, key, self._choose(program, seeds if backward else {}, span))
        return self._plans[key]

    def _choose(self, program: Program, seeds: Seeds, span: Span) -> Plan:
        allowance, sources = self._allowance, [self._source, *self._allowance.further_sources]
        feeds = {feed for source in sources for feed in source.feeds.values()}
        gradient, passes = self._engine.gradient_bytes, allowance.passes
        resources = Resources(
            allowance.threads,
            self.backend,
            allowance.memory_budget,
            feeds,
            fixed_bytes=self._reserved
            + process_bytes(allowance.threads, feeds, sum(map(len, sources)))
            + gradient * (not seeds),
            gradient_bytes=gradient * bool(seeds),
            closing_bytes=allowance.closing_bytes,
            most_workers=self._most_workers,
            span=span,
        )
        schedule = partial(
            build_schedule,
            optimize(program, passes, self.backend),
            passes,
            seeds,
            is_thrifty=span.most > 1,
        )
        return choose_plan(
            schedule, -(-allowance.batch_size // self._ports.batch), resources, passes
        )

    def _input_feeds(self, source: Source, rows: Array) -> Sequence[Feed]:
        if self._front is None:
            return source.inputs
        (front, plan), feeds, engine = self._front, source.inputs, self._engine
        if feeds not in self._caches:
            again = self._allowance.comes_again
            self._caches[feeds] = cache.FrontCache(
                [(value.size, value.dtype) for value in front.outputs],
                max(len(feed.column) for feed in feeds),
                plan.lanes * plan.threads,
                lambda run: engine.run(Work(plan, feeds, Pick(run), 1, comes_again=again)),
            )
        self._caches[feeds].fill(rows)
        return self._caches[feeds].feeds

    def picks(self, source: Source, rows: Array) -> Iterator[Pick]:
        """The rows, as many at a time as it was planned for."""
        size = -(-self._allowance.batch_size // self._ports.batch) * self._ports.batch
        return (source.pick(rows[block]) for block in blocks(len(rows), size))

    def run(
        self,
        source: Source,
        pick: Pick,
        tail: Tail | None = None,
        factors: Sequence[Array] = (),
        around: Callable[[BoundStep], None] | None = None,
        backward: bool = False,
    ) -> list[Array]:
        """The outputs of the program, or of its tail, each as (rows, elements)."""
        targets = [source.feeds[field] for field in tail.fields] if tail else []
        feeds, count = [*self._input_feeds(source, pick.rows), *targets], len(pick.rows)
        results, again = list[Array](), self._allowance.comes_again
        for group in source.groups(pick):
            plan, members = self._plan(source, group, tail, targets, backward), group.positions
            work = Work(plan, feeds, pick, self._ports.batch, factors, around, again)
            if sequences := self._packed(source):
                return self._run_packed(work, sequences)
            if members is None:
                return self._engine.run(work)
            chosen, own = pick._replace(rows=pick.rows[members]), [f[members] for f in factors]
            parts = self._engine.run(work._replace(pick=chosen, factors=own))
            results = results or [np.empty((count, part.shape[1]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[members] = part
        return results

    def _run_packed(self, work: Work, sequences: Sequences) -> list[Array]:
        """A sequence's results are the sums over its positions."""
        rows = work.pick.rows
        pick, owners, parts = pack(sequences, rows, work.plan.lanes, work.plan.workers)
        factors = [np.append(factor, 0)[owners] for factor in work.factors]
        totals = []
        for result in self._engine.run(work._replace(pick=pick, factors=factors, parts=parts)):
            np.add.at(total := np.zeros((len(rows) + 1, result.shape[1])), owners, result)
            totals.append(total[:-1])
        return totals

    def run_in_parts(self, source: Source, tail: Tail | None = None) -> list[Array]:
        """As `run`, with a row for each part of the source's samples."""
        parts = source.in_parts()
        results = [self.run(parts, pick, tail) for pick in self.picks(parts, parts.rows)]
        return list(map(np.concatenate, zip(*results, strict=True)))

    def gradient(
        self,
        source: Source,
        pick: Pick,
        tail: Tail,
        factors: Sequence[Array],
        around: Callable[[BoundStep], None] | None = None,
    ) -> tuple[Array, list[Array]]:
        """The flat gradient, and the tail's outputs. The next call adds to what is left in it."""
        assert self._gradient_plan is not None
        try:
            results = self.run(source, pick, tail, factors, around, True) if len(pick.rows) else []
        except BaseException:
            self._engine.clear_gradients()
            raise
        return self._engine.sum_gradients(self._gradient_plan), results

    def locate_fault(
        self, source: Source, tail: Tail, factors: Sequence[float], backward: bool
    ) -> str:
        """Runs the rows again one by one, to say where a number first is not finite."""
        finder, each = FaultFinder(), [np.array([factor]) for factor in factors]
        try:
            for row in source.rows.reshape(-1, 1):
                self.run(source, source.pick(row), tail, each, finder, backward)
                if finder.found:
                    return f"first in {finder.found}, on {source.locate(row[0])}"
            return ""
        finally:
            self._engine.clear_gradients()

    def rest(self) -> None:
        """Gives its arenas back until it next runs."""
        self._engine.free_arenas()

    def limited(self) -> AbstractContextManager[None]:
        """For other arithmetic of a step, which must keep to the same threads."""
        return self._engine

    def each_slice(self, work: SliceWork) -> None:
        """Shares the pieces of the flat weights among the gradient's threads."""
        assert self._gradient_plan is not None
        self._engine.each_slice(self._gradient_plan, work)

    def mark_all(self) -> None:
        """Weights may move that its own gradients have not reached."""
        self._engine.marks.add_all()


def _own_bytes(plan: Plan) -> int:
    arenas = plan.workers * plan.arena.size
    return constant_bytes(plan.schedule) + arenas + 4 * plan.prepared_elements


_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def _remember(recent: dict[_Key, _Item], key: _Key, item: _Item) -> None:
    if len(recent) >= _MOST_PLANS:
        del recent[next(iter(recent))]
    recent[key] = item
