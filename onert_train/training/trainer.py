"""One update at a time: gradients over micro-batches, their sum, the optimizer."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ..compiler.lowering import Bindings
from ..compiler.passes import Passes
from ..data.dataset import Augmentation, Dataset
from ..edits.requantize import output_groups, store, widened
from ..errors import DivergedError
from ..graph.ir import Graph, Quantization
from ..graph.ops import label
from ..kernels.arrays import Array, blocks
from ..machine import usable_cores
from ..settings import Settings
from .cluster import get_cluster
from .inspection import Profiler, locate_fault
from .objectives import for_training
from .optimizers import Optimizer, state_count
from .preparation import Prepared, last_layer, require_gradients
from .runner import Mode, Runner, Setup
from .task import Task
from .weights import Weights

_CALIBRATION_SAMPLES = 1024
_LARGEST_STEP = 1e30  # Leaves float32 room, so that an update cannot overflow a weight.


def _conversion_bytes(graph: Graph) -> int:
    """The final figures need the file's constants encoded and decoded again, with temporaries."""
    stored = [
        t for t in graph.tensors if t.data is not None and t.is_real and t.dtype != np.float32
    ]
    copies = sum(tensor.size * (4 + 2 * tensor.dtype.itemsize) for tensor in stored)
    return copies + 12 * max((tensor.size for tensor in stored), default=0)


class Trainer:
    def __init__(
        self,
        task: Task,
        prepared: Prepared,
        training: Dataset,
        settings: Settings,
        *,
        repeats: bool = False,
        passes: Passes | None = None,
        float_type: type[np.floating] = np.float32,
    ) -> None:
        """`repeats` says that samples come more than once, so that caching may pay."""
        self.task, self.graph, self.settings = task, prepared.graph, settings
        self.cluster = get_cluster(settings.distributed)
        exact, dtype = float_type is np.float64, np.dtype(float_type)
        earlier, seed = task.network.masters(), settings.seed
        self.weights = Weights(
            self.graph, prepared.parameters, earlier, prepared.ranks, seed, dtype, not exact
        )
        task.network.release_source()
        self.optimizer = Optimizer(settings, self.weights.flat)
        self.profiler = Profiler() if settings.profile else None
        self._groups = output_groups(self.graph, task.outputs) if prepared.parameters else []
        self._seen, self._ranges_are_stale = training, False
        self._ranges: dict[int, Quantization] = {}

        is_open = settings.learning_rate is None and settings.step_scale is None
        # The scales take as much memory as the weights, which a budget is not spent on unasked.
        self.may_scale = settings.step_scale == "rms" or (is_open and not settings.memory_budget)
        open_ranges = [index for group in self._groups for index in group]
        setup = Setup(
            Bindings(
                self.weights.live, open_ranges=open_ranges, rounds=not exact, float_type=dtype
            ),
            self.weights.slices,
            for_training(task.objectives, training, settings),
            self.weights.nbytes
            + _conversion_bytes(self.graph)
            + self.weights.flat.nbytes * (state_count(settings) + self.may_scale),
            may_cache=repeats and not (settings.flip or settings.crop),
            passes=passes or Passes(),
        )
        on_this_rank = replace(
            settings,
            batch_size=math.ceil(settings.batch_size / self.cluster.size),
            threads=settings.threads or max(1, usable_cores() // self.cluster.on_this_host),
        )
        self.runner = Runner(task, self.graph, on_this_rank, setup)
        self.plan = self.runner.plan(Mode.TRAIN)
        require_gradients(
            self.runner.program(self.runner.first_group), self.plan.schedule, self.graph
        )
        self._workers_used = self.plan.workers if not training.shape_inputs else self.runner.threads
        self.use_step_scale(settings.step_scale == "rms")

    @property
    def is_lossy(self) -> bool:
        """Whether the written model can differ from the one that the steps compute with."""
        types = {self.graph.tensors[index].dtype for index in self.weights.slices}
        return bool(self._groups or types - {np.dtype(np.float32)})

    def use_step_scale(self, wanted: bool) -> None:
        head = [parameter.tensor for parameter in last_layer(self.weights.parameters)]
        self.optimizer.scale = None  # Frees the old one first.
        self.optimizer.scale = self.weights.rms_scale(head) if wanted else None

    def restart(self) -> None:
        """Forgets the steps of a trial, after its weights have been put back."""
        self.optimizer.reset()
        self.weights.refresh()
        self._ranges_are_stale = False
        self.profiler = self.profiler and Profiler()

    def changed(self) -> None:
        """Call this after writing to the flat weights."""
        self.weights.refresh()
        self._ranges_are_stale = True

    def gradient(
        self,
        dataset: Dataset,
        rows: Array,
        augmentation: Augmentation | None = None,
        stops: bool = False,
    ) -> tuple[Array, Array]:
        """The gradient of `flat`, and the tally, both summed over all ranks.

        The tally has a row per output: the sums of the samples' losses and shares correct. Its last
        row counts the samples, and the ranks that want to stop.
        """
        engine, mine = self.runner.engine, self.cluster.share(rows)
        weight = 1 / len(rows) if self.settings.reduction == "mean" else 1.0
        tally = np.zeros((len(self.task.objectives) + 1, 2))
        tally[-1] = len(mine), stops
        total, *others = (worker.gradient for worker in engine.workers[: self._workers_used])
        try:
            results = (
                self.runner.run(Mode.TRAIN, dataset, mine, weight, augmentation, self.profiler)
                if len(mine)
                else []
            )
        except BaseException:
            for partial_sum in (total, *others):
                partial_sum.fill(0)
            raise
        for sums, figures in zip(tally, results, strict=False):
            np.add.reduce(figures, axis=0, dtype=np.float64, out=sums)

        def drain(part: slice) -> None:
            for other in others:
                engine.backend.drain(total[part], other[part])

        if others:
            engine.each_slice(self.plan, len(total), drain)
        gradient = self.weights.pull_back(total)
        self.cluster.sum(gradient)
        self.cluster.sum(tally.reshape(-1))
        return gradient, tally

    def step(
        self,
        dataset: Dataset,
        rows: Array,
        rate: float,
        augmentation: Augmentation | None = None,
        stops: bool = False,
    ) -> Array:
        """One update. Returns the tally from before it. Call it inside `runner.engine.active()`."""
        gradient, tally = self.gradient(dataset, rows, augmentation, stops)
        started, engine = time.perf_counter(), self.runner.engine
        norm, limit = self._norm(gradient), self.settings.clip_norm
        gain = limit / norm if limit and limit < norm < math.inf else 1.0
        if not (
            math.isfinite(tally.sum())
            and rate * max(1, norm * gain) < _LARGEST_STEP
            and norm < math.inf
        ):
            where = self._locate_fault(replace(dataset, rows=rows), augmentation)
            raise DivergedError(
                f"in step {self.optimizer.updates + 1} the loss or a gradient is not finite, "
                f"{where}. "
                "Try a lower --learning-rate or --clip-norm, and check the scale of the inputs"
            )
        self.optimizer.updates += 1
        update = partial(self.optimizer.apply, engine.backend, gradient, rate, gain)
        engine.each_slice(self.plan, len(gradient), update)
        self._seen = dataset
        self.changed()
        if self.profiler:
            self.profiler.add(
                "optimizer", True, (time.perf_counter() - started) * self.plan.workers
            )
        return tally

    def _norm(self, gradient: Array) -> float:
        """Infinite if a square overflows, as it then would in Adam too."""
        squares: dict[int, float] = {}

        def add(part: slice) -> None:
            squares[part.start] = float(gradient[part] @ gradient[part])

        self.runner.engine.each_slice(self.plan, len(gradient), add)
        return math.sqrt(math.fsum(squares.values()))

    def _locate_fault(self, batch: Dataset, changes: Augmentation | None) -> str:
        gradient = self.runner.engine.workers[0].gradient
        gradient.fill(0)
        where = locate_fault(self.runner, batch, Mode.TRAIN, changes)
        sizes = {
            p: np.abs(gradient[self.weights.slices[p.tensor]]).max()
            for p in self.weights.parameters
        }
        gradient.fill(0)
        if where or not sizes:
            return where or "in its sum"
        return (
            f"first in the update of {label(max(sizes, key=sizes.__getitem__).uses[0].operation)}"
        )

    def masters(self) -> Mapping[int, Array]:
        return self.weights.masters()

    def stored(self) -> Graph:
        if self._groups and self._ranges_are_stale:
            self._ranges, self._ranges_are_stale = self._measure_ranges(), False
        return store(self.graph, self.masters(), self._ranges)

    def _measure_ranges(self) -> dict[int, Quantization]:
        rows = self._seen.rows[:: math.ceil(len(self._seen) / _CALIBRATION_SAMPLES)]
        extremes = {index: [0.0, 0.0] for index in self.runner.open_ranges}
        with self.runner.engine.active():
            for block in blocks(len(rows), self.settings.batch_size):
                results = self.runner.run(Mode.PREDICT, self._seen, rows[block])
                for seen, result in zip(
                    extremes.values(), results[len(self.task.outputs) :], strict=True
                ):
                    finite = result[np.isfinite(result)]
                    seen[:] = finite.min(initial=seen[0]), finite.max(initial=seen[1])
        ranges = {}
        for group in self._groups:
            tensor, values = self.graph.tensors[group[0]], [v for i in group for v in extremes[i]]
            quantization = widened(tensor, min(values), max(values))
            if quantization is not tensor.quantization:
                ranges.update(dict.fromkeys(group, quantization))
        return ranges
