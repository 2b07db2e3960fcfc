"""`Executable`: a model compiled for a `Sampler`, which computes outputs and gradients.

A `Sampler` holds the data: some rows (sample indices) of a dataset, and a `Feed` that reads each
input and target. `Ports` are the model's inputs and outputs. A program is the compiled model, a
tail is what is appended to it (such as a loss), and a plan adds the micro-batch size and threads.
Each worker thread has an arena: its memory for activations.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np

from ..compiler.backbone import split_frozen_backbone
from ..compiler.bindings import Bindings
from ..compiler.passes import optimize
from ..compiler.program import Program
from ..compiler.schedule import build_schedule
from ..data.feed import BatchIndex, Feed
from ..data.ports import Ports, make_port
from ..data.sampler import Sampler, ShapeGroup
from ..graph.ir import Graph
from ..kernels.arrays import Array, blocks
from ..kernels.backend import NUMPY, load_backend
from .batching import choose_batching, has_uniform_rows
from .engine import Engine, WeightSliceFunction
from .feature_cache import CachedBackbone, estimate_cache_bytes, is_worth_caching
from .limits import ResourceLimits
from .memory import estimate_process_bytes
from .planning import LaneSpan, Plan, PlanConstraints, choose_plan
from .programs import ProgramCache, add_with_eviction, lower_model
from .step_hooks import NonFiniteDetector
from .tail import GradientSeeds, ProgramTail
from .worker import BatchJob, StepHook


class Executable:
    """A compiled model with its threads and memory. It knows no loss and no optimizer.

    `run` computes a forward pass. For training, pass the loss as a `ProgramTail`: call
    `plan_gradient` once, then `compute_gradient` for each batch. Programs and plans are compiled on
    first use and cached.

    The memory is planned for `sampler`, but any other with the same inputs and targets can be run.
    `bindings` supplies the trainable weights, and `gradient_slices` maps each one's tensor index to
    its place in the flat gradient. An `engine` shares another executable's threads and memory.
    """

    def __init__(
        self,
        graph: Graph,
        ports: Ports,
        sampler: Sampler,
        limits: ResourceLimits,
        bindings: Bindings | None = None,
        gradient_slices: Mapping[int, slice] | None = None,
        engine: Engine | None = None,
    ) -> None:
        bindings = self._bindings = bindings or Bindings()
        float_type = bindings.float_type
        self.backend = load_backend(limits.backend) if float_type == np.float32 else NUMPY
        self._ports = ports
        self._sampler = sampler
        self._limits = limits
        self._engine = engine or Engine(
            self.backend,
            limits.threads,
            gradient_slices or {},
            float_type,
            bool(limits.memory_budget),
        )
        self._first_group = sampler.get_planning_group()
        self._programs = ProgramCache(graph, ports, bindings)
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._gradient_plan: Plan | None = None
        self._reserved_bytes = limits.reserved_bytes
        self._backbone: CachedBackbone | None = None
        if limits.may_cache_features and ports.batch_size == 1 and has_uniform_rows(sampler):
            self._set_up_feature_cache()

    def _set_up_feature_cache(self) -> None:
        """Split off the frozen backbone and cache its features, if that saves enough time."""
        backbone, remainder = split_frozen_backbone(self._programs.get(self._first_group))
        num_samples = max(len(feed.column) for feed in self._sampler.inputs)
        num_views = self._limits.num_views
        if not is_worth_caching(backbone, remainder, num_samples * (1 + num_views)):
            return
        self._programs.omit_backbone(self._first_group, remainder)
        self._reserved_bytes += estimate_cache_bytes(backbone, num_samples, num_views)
        plan = self._compile(backbone, {}, LaneSpan())  # No gradient seeds: forward only.
        self._reserved_bytes += plan.buffer_bytes
        self._backbone = CachedBackbone(backbone, plan, self._engine, self._limits.revisits_rows)

    def make_forward_executable(self, graph: Graph, tensor: int | None = None) -> "Executable":
        """Return an executable for forward passes of `graph`, in this one's threads and arenas.

        If `tensor` is given, that tensor is its only output.
        """
        ports = self._ports
        if tensor is not None:
            if ports.timing:
                ports = replace(ports, timing=ports.timing._replace(stacked=()))
            bindings = ports.make_bindings(self._first_group.fixed_inputs)
            (value,) = lower_model(ports.model_name, graph, [tensor], bindings).outputs
            ports = replace(
                ports, outputs=[make_port(graph, tensor, value.shape, ports.batch_size)]
            )
        limits = replace(
            self._limits,
            max_workers=self._max_workers,
            reserved_bytes=0,
            export_bytes=0,
            may_cache_features=False,
        )
        return Executable(graph, ports, self._sampler, limits, engine=self._engine)

    def make_variant(self, graph: Graph, ports: Ports, sampler: Sampler) -> "Executable":
        """Return an executable for this model at another input size, with the same gradient."""
        limits = replace(self._limits, max_workers=self._max_workers)
        return Executable(graph, ports, sampler, limits, self._bindings, engine=self._engine)

    def set_graph(self, graph: Graph) -> None:
        """Continue with a graph that differs only in quantization, outside the cached backbone."""
        self._programs.set_graph(graph)
        self._plans.clear()

    @property
    def model_batch_size(self) -> int:
        """The batch size that is fixed in the model file."""
        return self._ports.batch_size

    @property
    def backbone_plan(self) -> Plan | None:
        """The plan of the frozen backbone, or None if its features are not cached."""
        return self._backbone.plan if self._backbone else None

    @property
    def cache_seconds(self) -> float:
        """The time spent so far on filling the feature cache for the constructor's sampler."""
        return self._backbone.get_compute_seconds(self._sampler.inputs) if self._backbone else 0.0

    @property
    def _max_workers(self) -> int | None:
        """The limit on workers. Under a memory budget it is training's, to add no arenas."""
        if self._gradient_plan and self._limits.memory_budget:
            return self._gradient_plan.workers
        return self._limits.max_workers

    @property
    def _invocations_per_batch(self) -> int:
        """The runs of the model file, at its own batch size, that one batch takes."""
        return -(-self._limits.batch_size // self._ports.batch_size)

    def estimate_forward_bytes(self, tail: ProgramTail | None) -> int:
        """Return the memory that forward passes with this tail add to the process."""
        return self._get_initial_plan(tail, backward=False).buffer_bytes

    def plan_gradient(self, tail: ProgramTail) -> Plan:
        """Compile and return the plan of a training step. Call it before `compute_gradient`."""
        self._gradient_plan = self._get_initial_plan(tail, backward=True)
        return self._gradient_plan

    def _get_initial_plan(self, tail: ProgramTail | None, backward: bool) -> Plan:
        """Return the plan for the constructor's sampler, at the shapes of its longest sample."""
        span = choose_batching(self._ports, self._sampler).span
        tail_feeds = _get_tail_feeds(self._sampler, tail)
        return self._get_plan(self._first_group, span, tail, tail_feeds, backward)

    def _get_plan(
        self,
        group: ShapeGroup,
        span: LaneSpan,
        tail: ProgramTail | None,
        tail_feeds: Sequence[Feed],
        backward: bool,
    ) -> Plan:
        key = group.key, span, tail, backward, *[(feed.shape, feed.dtype) for feed in tail_feeds]
        if key not in self._plans:
            program = self._programs.get(group)
            seeds: GradientSeeds = {}
            if tail:
                program, seeds = tail.attach(program, tail_feeds)
            plan = self._compile(program, seeds if backward else {}, span)
            add_with_eviction(self._plans, key, plan)
        return self._plans[key]

    def _compile(self, program: Program, seeds: GradientSeeds, span: LaneSpan) -> Plan:
        """Optimize and schedule the program, and choose the fastest plan that fits into memory."""
        limits = self._limits
        samplers = [self._sampler, *limits.other_samplers]
        feeds = {feed for sampler in samplers for feed in sampler.feeds.values()}
        num_rows = sum(len(sampler) for sampler in samplers)
        fixed_bytes = self._reserved_bytes + estimate_process_bytes(limits.threads, feeds, num_rows)
        if seeds:
            gradient_bytes_per_worker = self._engine.gradient_bytes
        else:  # A forward pass writes no gradient, but the summed one stays in memory.
            gradient_bytes_per_worker = 0
            fixed_bytes += self._engine.gradient_bytes
        is_mixed = limits.is_mixed_precision and seeds
        constraints = PlanConstraints(
            threads=limits.threads,
            backend=self.backend.with_mixed_precision() if is_mixed else self.backend,
            memory_budget=limits.memory_budget,
            feeds=feeds,
            fixed_bytes=fixed_bytes,
            gradient_bytes_per_worker=gradient_bytes_per_worker,
            export_bytes=limits.export_bytes,
            max_workers=self._max_workers,
            span=span,
        )
        make_schedule = partial(
            build_schedule,
            optimize(program, limits.passes, self.backend),
            limits.passes,
            seeds,
            recomputes_cheap_ops=span.has_many_lanes,
        )
        return choose_plan(make_schedule, self._invocations_per_batch, constraints, limits.passes)

    def iterate_batches(self, sampler: Sampler, rows: Array) -> Iterator[BatchIndex]:
        """Split the rows into batches of the planned size."""
        batch_size = self._invocations_per_batch * self._ports.batch_size
        return (sampler.make_batch(rows[block]) for block in blocks(len(rows), batch_size))

    def run(
        self,
        sampler: Sampler,
        batch_index: BatchIndex,
        tail: ProgramTail | None = None,
        row_weights: Sequence[Array] = (),
        step_hook: StepHook | None = None,
        backward: bool = False,
    ) -> list[Array]:
        """Run a batch, and return the outputs of the model or of `tail`, each as (rows, elements).

        `row_weights` are the tail's last inputs, by row. With `backward`, the gradients
        are added to the workers' gradient arrays.
        """
        input_feeds: Sequence[Feed] = sampler.inputs
        if self._backbone:
            input_feeds = self._backbone.get_feature_feeds(sampler.inputs, batch_index)
        tail_feeds = _get_tail_feeds(sampler, tail)
        batching = choose_batching(self._ports, sampler)
        results: list[Array] = []
        # Rows of different shapes need different plans, so each group of equal shapes runs alone.
        for group in sampler.group_by_shape(batch_index):
            job = BatchJob(
                self._get_plan(group, batching.span, tail, tail_feeds, backward),
                [*input_feeds, *tail_feeds],
                batch_index,
                self._ports.batch_size,
                row_weights,
                step_hook,
                self._limits.revisits_rows,
            )
            if group.positions is None:  # The group is the whole batch.
                return batching.run(self._engine, job)
            group_results = batching.run(self._engine, job.select_rows(group.positions))
            if not results:
                num_rows = len(batch_index.rows)
                results = [np.empty((num_rows, r.shape[1]), r.dtype) for r in group_results]
            for result, group_result in zip(results, group_results, strict=True):
                result[group.positions] = group_result
        return results

    def run_in_parts(self, sampler: Sampler, tail: ProgramTail | None = None) -> list[Array]:
        """Run every part of every sample, such as a recording's windows: a result row per part."""
        parts = sampler.split_into_parts()
        batches = [
            self.run(parts, batch, tail) for batch in self.iterate_batches(parts, parts.rows)
        ]
        return [np.concatenate(outputs) for outputs in zip(*batches, strict=True)]

    def compute_gradient(
        self,
        sampler: Sampler,
        batch_index: BatchIndex,
        tail: ProgramTail,
        row_weights: Sequence[Array],
        step_hook: StepHook | None = None,
    ) -> tuple[Array, list[Array]]:
        """Run the forward and backward pass, and return the flat gradient and the tail's outputs.

        The next call adds to the same gradient array, so the caller must zero it in between.
        """
        assert self._gradient_plan is not None
        results: list[Array] = []
        try:
            if len(batch_index.rows):
                results = self.run(
                    sampler, batch_index, tail, row_weights, step_hook, backward=True
                )
        except BaseException:
            self._engine.clear_gradients()
            raise
        return self._engine.sum_gradients(self._gradient_plan), results

    def locate_non_finite(
        self, sampler: Sampler, tail: ProgramTail, loss_weights: Sequence[float], backward: bool
    ) -> str:
        """Run the rows one at a time, and describe the first step and sample with NaN or infinity.

        Return "" if all numbers are finite.
        """
        detector = NonFiniteDetector()
        row_weights = [np.array([weight]) for weight in loss_weights]
        try:
            for row in sampler.rows.reshape(-1, 1):
                self.run(sampler, sampler.make_batch(row), tail, row_weights, detector, backward)
                if detector.location:
                    return f"first in {detector.location}, on {sampler.locate(row[0])}"
            return ""
        finally:
            self._engine.clear_gradients()

    def free_arenas(self) -> None:
        """Free the arenas. The next run allocates them again."""
        self._engine.free_arenas()

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return a context in which the caller's own arithmetic keeps to the same thread limit."""
        return self._engine

    def for_each_weight_slice(self, function: WeightSliceFunction) -> None:
        """Call `function` on slices that cover the flat weights, on the training step's threads."""
        assert self._gradient_plan is not None
        self._engine.for_each_weight_slice(self._gradient_plan, function)

    def mark_all_weights_touched(self) -> None:
        """Stop updates from skipping weights without a gradient so far, such as embedding rows."""
        self._engine.touched_weights.mark_all()


def _get_tail_feeds(sampler: Sampler, tail: ProgramTail | None) -> list[Feed]:
    return [sampler.feeds[field] for field in tail.fields] if tail else []
