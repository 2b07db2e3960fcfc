"""`--prune`, `--max-size` and `--max-arena`: chooses the channels to remove, and removes them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...analysis.channel_groups import find_channel_groups, get_layer_input
from ...analysis.costs import Costs
from ...analysis.layers import iter_layers
from ...analysis.model_info import ModelInfo
from ...data.sampler import Sampler
from ...errors import SettingsError
from ...graph.ir import Graph
from ...graph.traversal import upstream_of
from ...kernels.arrays import Array
from ...messages import SILENT
from ...random_streams import Subsample
from ...runtime.executable import Executable
from ...settings import Settings
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.bound_task import make_sampler
from ...tasks.inputs.binding import bind_inputs
from ...tasks.selection import count_synthetic_samples
from ...transforms.structure.editing import reload_with_graph
from ...transforms.structure.pruning import remove_channels
from ..config import Hardware
from .allocation import (
    CHANNEL_MULTIPLE,
    CostFunction,
    CostModel,
    count_min_kept,
    find_first_sufficient,
    plan_steps,
)
from .input_moments import make_unit_moments, measure_input_moments
from .ranking import rank_channels, refit_layers

_MOMENT_SAMPLES = 384
_PROBE_SAMPLES = 16
_BATCH_SIZE = 8
_KERNEL_CHANNELS = 32  # A CPU kernel computes up to this many at once, and fewer are no faster.
_BUDGET_SLACK = 0.005  # Training may change the number of conversions and the metadata a little.

MeasureCosts = Callable[[ModelState], Costs]
"""Returns the costs of the file that the run would write for a model."""


class Pruner:
    """A model's groups of channels, ranked on the data if there is any."""

    def __init__(self, context: TaskContext) -> None:
        """`context.state` must come from `fold_shape_operators`."""
        self._context = context
        self._state = state = context.state
        self._groups = groups = find_channel_groups(state.graph, state.report.shapes)
        self._sizes = np.array([len(ids) for ids in groups.groups], int)
        self._costs = CostModel(state, groups)
        self._orders = list(groups.groups)
        self._moments = {
            index: make_unit_moments(state.report.shapes[index][-1])
            for index in map(get_layer_input, groups.readers)
        }

    def make_smallest(self) -> ModelState:
        """Return the model with the fewest channels, whose weights mean nothing."""
        return self._make_unfitted(count_min_kept(self._sizes))

    def require_reachable(self, share: float) -> None:
        """Refuse a share of the multiply-accumulates that the model cannot lose."""
        total = self._costs.count_macs(self._sizes)
        removable = 1 - self._costs.count_macs(count_min_kept(self._sizes)) / max(total, 1)
        if share > removable or not total:
            raise SettingsError(
                f"--prune {share:g} is out of reach: {self._state.name} can lose at most "
                f"{removable if total else 0:.0%} of its multiply-accumulates, since every "
                f"layer keeps at least {CHANNEL_MULTIPLE} channels and the outputs keep all theirs"
            )

    def prune(self, settings: Settings, measure: MeasureCosts) -> ModelState:
        """Return the model with as few channels removed as the settings allow."""
        errors = self._rank()
        kept = self._sizes

        def continue_until(
            cost: CostFunction, is_enough: Callable[[Array], bool], block: int = CHANNEL_MULTIPLE
        ) -> Array:
            if is_enough(kept):
                return kept
            return find_first_sufficient(plan_steps(kept, errors, cost, block), is_enough)

        def fits(name: str, budget: int, counts: Array) -> bool:
            costs = measure(self._make_unfitted(counts))
            return bool(getattr(costs, name) <= (1 - _BUDGET_SLACK) * budget)

        # The arena comes first, since only a few groups can lower it.
        if settings.max_arena:
            kept = continue_until(
                self._costs.estimate_arena, partial(fits, "arena", settings.max_arena)
            )
        if settings.max_size:
            kept = continue_until(
                self._costs.estimate_size, partial(fits, "size", settings.max_size)
            )
        if settings.prune:
            max_macs = (1 - settings.prune) * self._costs.count_macs(self._sizes)
            kept = continue_until(
                self._costs.estimate_time,
                lambda counts: bool(self._costs.count_macs(counts) <= max_macs),
                _KERNEL_CHANNELS,
            )
        return reload_with_graph(self._state, self._make_graph(kept))

    def _mark_kept(self, counts: Array) -> Array:
        is_kept = np.ones(self._groups.num_ids, bool)
        for ids, count in zip(self._orders, counts, strict=True):
            is_kept[ids[: len(ids) - count]] = False
        return is_kept

    def _make_unfitted(self, counts: Array) -> ModelState:
        state = self._state
        graph = remove_channels(
            state.graph, state.report.shapes, self._groups, self._mark_kept(counts)
        )
        return reload_with_graph(state, graph)

    def _make_graph(self, counts: Array) -> Graph:
        """Return the graph with this many channels in each group, and with refitted layers."""
        is_kept = self._mark_kept(counts)
        graph = refit_layers(self._state.graph, self._groups, self._moments, is_kept)
        return remove_channels(graph, self._state.report.shapes, self._groups, is_kept)

    def _rank(self) -> Sequence[Array]:
        """Order each group's channels, and return its error by the number of removed ones."""
        context, state = self._context, self._state
        probe = None
        if not count_synthetic_samples(context):
            probe = _OutputProbe(context)
            self._moments = measure_input_moments(
                state.graph, state.report.shapes, self._groups, probe.executable, probe.sampler
            )
        rankings = rank_channels(state.graph, self._groups, self._moments)
        self._orders = [ranking.ids for ranking in rankings]
        errors = [ranking.errors for ranking in rankings]
        if probe:
            # Layers differ widely in how much of their error reaches the outputs.
            for group in np.flatnonzero(self._sizes > CHANNEL_MULTIPLE):
                counts = self._sizes.copy()
                counts[group] //= 2
                if local_error := errors[group][self._sizes[group] - counts[group]]:
                    output_error = probe.measure_error(self._make_graph(counts))
                    errors[group] = errors[group] * output_error / local_error
        return errors


class _OutputProbe:
    """Measures how far a changed graph's last layers are from the original's, on a few samples."""

    def __init__(self, context: TaskContext) -> None:
        settings = context.settings
        graph = context.state.graph
        inputs = bind_inputs(
            context.model, _find_last_layer_outputs(context.model), context.dataset, SILENT
        )
        self._ports = inputs.ports
        self._limits = Hardware.from_settings(settings).make_limits(_BATCH_SIZE)
        # Each window of a long recording counts as a sample.
        sampler = make_sampler(inputs.feeds, context.dataset).split_into_parts()
        self.sampler = sampler.random_subset(_MOMENT_SAMPLES, settings.seed + Subsample.CALIBRATION)
        self.executable = Executable(graph, self._ports, self.sampler, self._limits)
        self._expected = self._run(self.executable)

    def _run(self, executable: Executable) -> list[Array]:
        sampler: Sampler = self.sampler
        with executable.limit_threads():
            batches = executable.iterate_batches(sampler, sampler.rows[:_PROBE_SAMPLES])
            results = [executable.run(sampler, batch) for batch in batches]
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    def measure_error(self, graph: Graph) -> float:
        """Return the squared error of the outputs, each relative to its variance."""
        actual = self._run(Executable(graph, self._ports, self.sampler, self._limits))
        error = 0.0
        for port, old, new in zip(self._ports.outputs, self._expected, actual, strict=True):
            channels = old.reshape(-1, port.sample_shape[-1] if port.sample_shape else 1)
            error += np.square(new - old).mean() / (channels.var(axis=0).mean() or 1)
        return float(error)


def _find_last_layer_outputs(model: ModelInfo) -> list[int]:
    """Return the results of the layers that the outputs come from, such as logits."""
    graph = model.state.graph
    layers = {layer.operation: layer.output for layer in iter_layers(graph)}
    if model.detector:
        for operation in model.detector.decode_operations:
            layers.pop(operation, None)
    reached = upstream_of(graph, graph.outputs, lambda operation: operation not in layers)
    return [output for output in layers.values() if output in reached]
