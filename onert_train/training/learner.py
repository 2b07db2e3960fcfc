"""Weights, an optimizer and one executable: one update at a time."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, cast

import numpy as np

from ..compiler.bindings import Bindings
from ..compiler.gauges import Gauge
from ..compiler.passes import Passes
from ..data.columns import Notify
from ..data.source import Source
from ..edits.merging import merging_bytes
from ..edits.named_weights import names_by_tensor
from ..edits.requantize import Grids, regridded
from ..errors import DivergedError
from ..graph.ops import label
from ..graph.ops.adapters import Factors
from ..kernels.arrays import Array, blocks
from ..kernels.backend import load_backend
from ..runtime.executable import Executable
from ..runtime.gauging import readings
from ..runtime.inspection import OperatorTime, Profiler
from ..runtime.memory import conversion_bytes, tidy
from ..settings import Settings
from ..state import ModelState
from ..tasks.figures import Evaluation
from ..tasks.scoring import Scoring
from .cluster import get_cluster
from .draft import Draft
from .evaluation import Tick, allowance_for, check_range, measure, summed
from .optimizers import Optimizer
from .problem import Problem
from .recipe import Recipe
from .results import RunInfo
from .sketching import sketches
from .snapshot import Snapshot
from .weights import Weights

_CALIBRATION_SAMPLES = 1024
_STAGE_BYTES = 2 << 20  # The probe's samples, and the plans of a head stage.
_QUANTIZER_BYTES = 48 << 20  # Its libraries stay loaded.
_LARGEST_STEP = 1e30  # Leaves float32 room, so that an update cannot overflow a weight.

Visits = Literal["once", "again", "streamed"]
"""How often samples come. Streamed ones differ from step to step, and are not kept."""


class Line(NamedTuple):
    """The loss as a function of the rate."""

    start: float
    slope: float  # How fast it falls at first.
    loss_at: Callable[[float], float]


class Learner:
    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        visits: Visits = "once",
        *,
        passes: Passes = Passes(),  # noqa: B008 - frozen
        float_type: type[np.floating] = np.float32,
    ) -> None:
        """It starts with the plain recipe. In float64, nothing is rounded."""
        state = problem.state
        task = problem.task
        trainable = problem.trainable
        source = problem.training
        self._state, self._task, self._trainable, self._source = state, task, trainable, source
        self._settings, self._cluster = settings, get_cluster(settings.distributed)
        self._is_streamed = visits == "streamed"
        rounds = float_type is np.float32
        dtype, backend = np.dtype(float_type), load_backend(settings.backend) if rounds else None
        self._weights = weights = Weights(trainable, state.masters, settings.seed, dtype, backend)
        state.release_file()
        self._draft = Draft(task.remembered_by(state), trainable, weights, task.outputs)
        self._scoring = task.for_training(source, settings).scoring(passes_on=self._is_streamed)
        self._plain_scoring = task.judging.scoring(evaluates=True)
        self._full_scoring = task.judging.scoring(top_k=5)
        self.graph = trainable.graph  # With the `grids`, but not with the weights.
        self.grids: Grids = {}
        self._is_calibrated = True

        is_open = settings.learning_rate is None and settings.step_scale is None
        # The scales take as much memory as the weights, which a budget is not spent on unasked.
        self.may_scale = settings.step_scale == "rms" or (is_open and not settings.memory_budget)
        varies = settings.flip or settings.crop or settings.augment
        copies = Recipe.plain(settings).state_count + self.may_scale
        self._allowance = replace(
            allowance_for(settings, self._cluster),
            reserved_bytes=weights.nbytes
            + copies * weights.flat.nbytes
            + conversion_bytes(trainable.graph, weights.whole)
            + weights.merged_bytes * self._draft.is_lossy
            + (_QUANTIZER_BYTES + 2 * len(problem.origin.file.data) if problem.origin else 0)
            + _STAGE_BYTES * (settings.learning_rate is None and not task.is_synthetic),
            closing_bytes=weights.merged_bytes + merging_bytes(trainable.graph, trainable.late),
            comes_again=visits == "again",
            may_cache=visits == "again" and not (varies or source.fetch),
            further_sources=[problem.validation] if problem.validation else (),
            passes=passes,
        )
        bindings = Bindings(weights.live, adapters=weights.adapters, float_type=dtype)
        bindings = replace(bindings, open_ranges=self._draft.open_ranges, rounds=rounds)
        self._executable = Executable(
            trainable.graph, task.ports, source, self._allowance, bindings, weights.slices
        )
        self.plan = self._executable.plan_gradient(self._scoring)
        self.begin(Recipe.plain(settings))

    def begin(self, recipe: Recipe) -> None:
        """Starts this recipe from the weights as they are, with a fresh optimizer."""
        vars(self).pop("_optimizer", None)  # Frees the old one's arrays first.
        scale = self._weights.rms_scale() if recipe.step_scale == "rms" else None
        self._optimizer = Optimizer(recipe, self._executable.backend, self._weights.flat, scale)
        self.recipe, self.updates, self.forgotten = recipe, 0, 0
        if recipe.weight_decay or self._cluster.size > 1:
            self._executable.mark_all()
        self._profiler = Profiler() if self._settings.profile else None

    def forget_moments(self) -> None:
        """The optimizer goes on as a fresh one would."""
        for array in self._optimizer.state:
            array.fill(0)
        self.forgotten = self.updates

    def gradient(self, source: Source, rows: Array) -> tuple[Array | None, Array]:
        """The flat gradient, and the scoring's sums, over all ranks. None if no row counts."""
        pick, scoring = source.pick(self._cluster.share(rows)), self._scoring
        own, sums = source.weights(pick.rows), scoring.zeros()
        counts = [len(rows)] * len(scoring.loss_weights)
        if scoring.is_selective or source.sample_weights is not None:
            self._cluster.sum(totals := np.array([s.sum() for s in scoring.shares(source, pick)]))
            counts = totals.tolist()
        if not any(counts):
            return None, sums
        is_mean = self._settings.reduction == "mean"
        factors = [
            own * (w / n if is_mean and n else w)
            for w, n in zip(scoring.loss_weights, counts, strict=True)
        ]
        with self._executable.limited():
            gradient, results = self._executable.gradient(
                source, pick, scoring, factors, self._profiler
            )
            self._weights.keep_sparse(gradient)
            scoring.add(sums, results, own)
        if self._is_streamed and results:
            self._reached_further = self._draft.observe(results[len(factors) :])
        self._cluster.sum(gradient)
        self._cluster.sum(sums)
        return gradient, sums

    def step(self, source: Source, rows: Array, rate: float) -> Array:
        """One update. Returns the sums from before it, which `figures` reads."""
        self._reached_further = False
        with self._executable.limited():
            gradient, sums = self.gradient(source, rows)
            if gradient is None:
                return sums
            started, norm = time.perf_counter(), self._norm(gradient)
            gain = self.recipe.gain(norm)
            is_finite = math.isfinite(sum(sums.tolist())) and norm < math.inf
            if not (is_finite and rate * max(1, norm * gain) < _LARGEST_STEP):
                raise self._divergence(replace(source, rows=rows), gradient)
            self.updates += 1
            update = partial(
                self._optimizer.apply, gradient, self.updates - self.forgotten, rate, gain
            )
            self._executable.each_slice(update)
            self._changed()
        if self._reached_further:  # A range that is on the move must hold this update too.
            self._observe(source, rows)
        if self._profiler:
            self._profiler.add(
                "optimizer", True, (time.perf_counter() - started) * self.plan.workers
            )
        return sums

    @contextmanager
    def first_update(self, source: Source) -> Iterator[Line]:
        """The loss on these rows along the update that they would give. Nothing stays changed.

        Weights are not rounded here, or the short steps would all be none.
        """
        start, flat = self.snapshot(), self._weights.flat
        with self.limited():
            self._weights.refresh(rounds=False)
            gradient, sums = self.gradient(source, source.rows)
            step = np.zeros_like(flat) if gradient is None else gradient

            def loss_at(rate: float) -> float:
                start.restore(flat)
                for block in blocks(len(flat), 1 << 16):
                    flat[block] -= rate * step[block]
                self._weights.refresh(rounds=False)
                return self.loss_on(source)

            try:
                is_mean = self._settings.reduction == "mean"
                step *= 1 if is_mean else self._settings.batch_size / len(source)
                slope = self._optimizer.to_first_step(step, self.recipe.gain(self._norm(step)))
                slope /= 1 if is_mean else self._settings.batch_size
                yield Line(self.loss(sums), slope, loss_at)
            finally:
                step.fill(0)
                self.restore(start)

    def _norm(self, gradient: Array) -> float:
        """Infinite if a square overflows, as it then would in Adam too."""
        squares, backend = list[float](), self._executable.backend

        def add(part: slice, marks: Array) -> None:
            backend.sum_squares(gradient[part], marks, total := np.zeros(1, gradient.dtype))
            squares.append(total.item())

        self._executable.each_slice(add)
        return math.sqrt(math.fsum(squares))

    def _divergence(self, batch: Source, gradient: Array) -> DivergedError:
        by_tensor = self._weights.by_tensor(gradient)
        sizes = {
            p: np.abs(by_tensor[p.tensor]).max()
            for p in self._trainable.parameters
            if p.tensor in by_tensor
        }
        factors = [weight / len(batch) for weight in self._scoring.loss_weights]
        where = self._executable.locate_fault(batch, self._scoring, factors, True)
        if sizes and not where:
            operation, _ = max(sizes, key=sizes.__getitem__).uses[0]
            where = f"first in the update of {label(operation)}"
        return DivergedError(
            f"in step {self.updates + 1} the loss or a gradient is not finite, "
            f"{where or 'in its sum'}. Try a lower --learning-rate or --clip-norm, and check the "
            "scale of the inputs"
        )

    def loss(self, sums: Array) -> float:
        return self._scoring.loss(sums)

    def figures(self, sums: Array) -> Evaluation:
        figures = self._scoring.evaluation(sums, len(self._source))
        return replace(figures, outputs=figures.outputs[: len(self._task.leading.objectives)])

    def evaluate(self, source: Source, tick: Tick | None = None) -> Evaluation:
        return measure(self._executable, self._plain_scoring, source, self._cluster, tick)

    def loss_on(self, source: Source) -> float:
        """As a step would see it; infinite if it is not finite."""
        sums = self.sums_by(self._scoring, source)
        return self.loss(sums) if np.isfinite(sums).all() else math.inf

    def sums_by(self, scoring: Scoring, source: Source) -> Array:
        return summed(self._executable, scoring, source, self._cluster)

    def evaluate_as_written(
        self, source: Source, tick: Tick | None = None, is_untrained: bool = False
    ) -> Evaluation:
        executable, state = self._executable, self._state
        if self.is_lossy:
            tidy(self._state)
            state = self._state if is_untrained else self.export(shared=True)
            executable = executable.sibling(state.graph)
        try:
            return measure(executable, self._full_scoring, source, self._cluster, tick)
        finally:
            state.release_file()

    def check_range(self, figures: Evaluation, notify: Notify) -> None:
        """`figures` are those of the starting model."""
        task, source = self._task.leading, self._source
        check_range(self._state, task, source, figures, self._executable, self._cluster, notify)

    def readings(self, source: Source, gauges: Mapping[int, Gauge]) -> dict[int, Array]:
        """They are those of the first rank, so that all decide alike."""
        return self._cluster.agree(readings(self._executable, source, gauges))

    def regrid(self, grids: Grids) -> None:
        """Goes on with these quantizations. The masters stay as they are."""
        if grids != self.grids:
            self.grids, self.graph = grids, regridded(self._trainable.graph, grids)
            for part in self._weights, self._draft, self._executable:
                part.follow(self.graph)
            self.plan = self._executable.plan_gradient(self._scoring)
            self._changed()

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """With the masters themselves, for as long as they do not change."""
        with self.limited():
            self._weights.refresh(rounds=False)
            try:
                yield
            finally:
                self._weights.refresh()

    def values_at(self, tensor: int, source: Source) -> Array:
        """What the starting model computes there, as (rows, elements)."""
        executable = self._executable.sibling(self._state.graph, tensor)
        return np.concatenate(
            [executable.run(source, p)[0] for p in executable.picks(source, source.rows)]
        )

    @property
    def is_lossy(self) -> bool:
        return self._draft.is_lossy

    def rest(self) -> None:
        """Makes room for another learner."""
        self._executable.rest()
        tidy(self._state)

    def limited(self) -> AbstractContextManager[None]:
        """Around many steps, it saves setting the threads' limits for each."""
        return self._executable.limited()

    def _changed(self) -> None:
        if self._weights.has_derived:
            with self.limited():
                self._weights.refresh()
        self._is_calibrated = self._is_streamed
        self._draft.forget_merged()

    def snapshot(self) -> Snapshot:
        return Snapshot(self._weights.flat, self.grids)

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.restore(self._weights.flat)
        self.regrid(snapshot.grids)
        self._changed()

    @contextmanager
    def visiting(self, snapshot: Snapshot | None) -> Iterator[None]:
        """With these weights for a while, if there are any."""
        with ExitStack() as stack:
            if snapshot:
                stack.callback(self.restore, self.snapshot())
                self.restore(snapshot)
            yield

    def tensors(self, flat: Array | None = None) -> dict[int, Array]:
        """Copies of the weights, or of a gradient, as `Weights.by_tensor` has them."""
        views = self._weights.by_tensor(self._weights.flat if flat is None else flat)
        return {index: view.copy() for index, view in views.items()}

    def assign(self, tensors: Mapping[int, Array]) -> None:
        views = self._weights.by_tensor(self._weights.flat)
        for index, values in tensors.items():
            views[index][...] = values
        self._changed()

    @contextmanager
    def named(self) -> Iterator[dict[str, Array]]:
        """Views of all that trains, which may be written."""
        yield self._weights.named(names_by_tensor(self._trainable.graph))
        self._changed()

    def arrays(self) -> dict[str, Array]:
        """All that it has learned, by the names in a checkpoint. They are for reading."""
        moments = {f"state{i}": array for i, array in enumerate(self._optimizer.state)}
        return {"weights": self._weights.flat, **moments}

    def load(self, fill: Callable[[str, Array], None], updates: int, forgotten: int = 0) -> None:
        """Lets `fill` write each of `arrays`."""
        for name, array in self.arrays().items():
            fill(name, array)
        self.updates, self.forgotten = updates, forgotten
        self._executable.mark_all()
        self._changed()

    def moments(self) -> Sequence[dict[int, Array]]:
        """The optimizer's state by tensor, to read or to write."""
        self._executable.mark_all()
        return [self._weights.by_tensor(array) for array in self._optimizer.state]

    def export(self, shared: bool = False) -> ModelState:
        """The model as it is now, with output ranges that fit its training samples."""
        if self._draft.open_ranges and not self._is_calibrated:
            self._draft.forget_reach()
            self._observe(
                self._source,
                self._source.rows[:: math.ceil(len(self._source) / _CALIBRATION_SAMPLES)],
            )
            self._is_calibrated = True
        if (self._weights.merged_bytes or self._trainable.late) and not self._is_streamed:
            self._executable.rest()
            self._draft.merge(self._sketches)
        return self._draft.state(shared)

    def _sketches(self, factors: Mapping[int, Factors]) -> dict[int, Array | None]:
        try:
            return sketches(self._executable, self._source, factors)
        finally:
            self.rest()

    def uncalibrated(self) -> Callable[[], ModelState]:
        """Gives the model with the ranges seen so far, and holds neither learner nor data."""
        return self._draft.state

    def _observe(self, source: Source, rows: Array) -> None:
        for pick in self._executable.picks(source, rows):
            self._draft.observe(self._executable.run(source, pick)[len(self._task.outputs) :])

    @property
    def caches_front(self) -> bool:
        return self._executable.front_plan is not None

    @property
    def cache_seconds(self) -> float:
        return self._executable.cache_seconds

    def profile(self) -> Sequence[OperatorTime]:
        return self._profiler.results() if self._profiler else ()

    def info(self, validation_samples: int = 0) -> RunInfo:
        plan, front, task = self.plan, self._executable.front_plan, self._task
        backend, settings = self._executable.backend, self.recipe.filling(self._settings)
        return RunInfo(
            settings=replace(
                settings,
                task=task.job,
                augment=bool(settings.augment),
                loss=task.loss_choice,
                num_classes=settings.num_classes
                and cast(int, self._state.edits.get("num_classes")),
                threads=self._allowance.threads,
                backend=backend.name,
            ),
            losses=task.loss_names,
            samples=len(self._source),
            validation_samples=validation_samples,
            steps_per_epoch=math.ceil(len(self._source) / settings.batch_size),
            trained_parameters=self._weights.count,
            backend=backend.description,
            workers=plan.workers,
            micro_batch=plan.lanes * task.batch,
            recomputes=plan.segments > 1,
            caches_front=self.caches_front,
            planned_bytes=max(plan.total_bytes, front.total_bytes if front else 0),
            ranks=self._cluster.size,
        )
