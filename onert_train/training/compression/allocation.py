"""Shares the pruning among the groups of channels: each step takes the least error per saving."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from ...analysis.channel_groups import ChannelGroups, get_layer_input
from ...analysis.costs import BYTES_PER_FILTER, find_lifetimes
from ...analysis.layers import iter_layers
from ...kernels.arrays import Array
from ...state import ModelState

CHANNEL_MULTIPLE = 8  # Vector units and NPUs work on blocks of channels.
MIN_KEPT_SHARE = 1 / 8

# An activation takes about as long to write and read again as this many multiply-accumulates.
_MACS_PER_ACTIVATION = 64
_PEAK_EXPONENT = 12  # This norm is near the maximum, but also falls with the next largest values.
# A bias, and the scales and zero points of the bias and the filter.
_FILE_BYTES_PER_QUANTIZED_FILTER = 28

CostFunction = Callable[[Array], Array]
"""Takes rows of each group's number of kept channels, and returns a cost for each row."""


class CostModel:
    """Quick estimates of a model's costs for any numbers of kept channels."""

    def __init__(self, state: ModelState, groups: ChannelGroups) -> None:
        graph, shapes = state.graph, state.report.shapes
        lifetimes = find_lifetimes(graph)
        columns = {index: column for column, index in enumerate(lifetimes)}
        self._group_sizes = np.array([len(ids) for ids in groups.groups])
        # The share of each activation that one channel of each group makes up.
        self._shares = np.zeros((len(groups.groups), len(columns)))
        first_ids = [ids[0] for ids in groups.groups]
        for index, (_, ids) in groups.channels.items():
            counts = np.bincount(ids, minlength=groups.num_ids)
            self._shares[:, columns[index]] = counts[first_ids] / len(ids)
        self._elements = np.array([math.prod(shapes[index]) for index in columns], float)
        self._is_live = np.zeros((len(columns), len(graph.operations)), np.float32)
        for column, lifetime in enumerate(lifetimes.values()):
            self._is_live[column, lifetime.start : lifetime.stop] = 1

        layers = [layer for layer in iter_layers(graph) if layer.input in columns]
        self._inputs = [columns[get_layer_input(layer.operation)] for layer in layers]
        self._outputs = [columns[layer.output] for layer in layers]
        self._mixes_inputs = np.array([layer.operation in groups.readers for layer in layers])
        self._macs = np.array([state.report.flops[layer.operation] / 2 for layer in layers])
        self._other_macs = sum(state.report.flops.values()) / 2 - self._macs.sum()
        self._weights = np.array([graph.tensors[layer.weights].size for layer in layers])
        self._filters = np.array([shapes[layer.output][-1] for layer in layers])

    def _keep_tensors(self, kept: Array) -> Array:
        """Return the share of each activation that is left."""
        return np.asarray(1 - (self._group_sizes - kept) @ self._shares)

    def _keep_layers(self, kept: Array) -> Array:
        """Return the share of each layer's weights that is left."""
        tensors = self._keep_tensors(kept)
        inputs = np.where(self._mixes_inputs, tensors[..., self._inputs], 1)
        return np.asarray(inputs * tensors[..., self._outputs])

    def _count_filters(self, kept: Array) -> Array:
        return np.asarray(self._keep_tensors(kept)[..., self._outputs] @ self._filters)

    def count_macs(self, kept: Array) -> Array:
        return np.asarray(self._keep_layers(kept) @ self._macs + self._other_macs)

    def estimate_time(self, kept: Array) -> Array:
        activations = self._keep_tensors(kept)[..., self._outputs] @ self._elements[self._outputs]
        return np.asarray(self.count_macs(kept) + _MACS_PER_ACTIVATION * activations)

    def estimate_size(self, kept: Array) -> Array:
        weights = self._keep_layers(kept) @ self._weights
        return np.asarray(weights + _FILE_BYTES_PER_QUANTIZED_FILTER * self._count_filters(kept))

    def estimate_arena(self, kept: Array) -> Array:
        live = (self._keep_tensors(kept) * self._elements) @ self._is_live
        peak = np.linalg.norm(live, _PEAK_EXPONENT, axis=-1)
        return np.asarray(peak + BYTES_PER_FILTER * self._count_filters(kept))


def count_min_kept(group_sizes: Array) -> Array:
    """Return the fewest channels that each group may keep."""
    blocks = np.ceil(MIN_KEPT_SHARE * group_sizes / CHANNEL_MULTIPLE).astype(int)
    return np.asarray(np.minimum(group_sizes, CHANNEL_MULTIPLE * blocks))


def plan_steps(
    kept: Array, errors: Sequence[Array], cost: CostFunction, block: int = CHANNEL_MULTIPLE
) -> list[Array]:
    """Return ever smaller numbers of kept channels, from `kept` to the fewest.

    `errors[group][n]` is the error that removing n of a group's channels causes. A group steps
    down by multiples of `block`, and is then halved.
    """
    sizes = np.array([len(curve) - 1 for curve in errors])
    floors = count_min_kept(sizes)
    steps = [kept]
    while len(open_groups := np.flatnonzero(kept > floors)):
        most = kept[open_groups] - 1
        step = np.minimum(block, 2 ** np.log2(most).astype(int))
        smaller = np.maximum(most // step * step, floors[open_groups])
        candidates = np.tile(kept, (len(open_groups), 1))
        candidates[np.arange(len(open_groups)), open_groups] = smaller
        savings = cost(kept) - cost(candidates)
        added_errors = [
            errors[group][sizes[group] - count] - errors[group][sizes[group] - kept[group]]
            for group, count in zip(open_groups.tolist(), smaller, strict=True)
        ]
        ratios = np.array(added_errors) / np.maximum(savings, np.finfo(np.float32).tiny)
        kept = candidates[ratios.argmin()]
        steps.append(kept)
    return steps


def find_first_sufficient(steps: Sequence[Array], is_enough: Callable[[Array], bool]) -> Array:
    """Return the first of `plan_steps`' results that is enough, or else the last.

    A large last step, such as one that halves the largest tensor, may make earlier ones needless.
    Those are then taken back.
    """
    required = steps[0]
    last = len(steps) - 1
    is_first_pass = True
    while True:
        candidates = [np.minimum(step, required) for step in steps[: last + 1]]
        first = bisect_left(candidates, True, hi=last, key=is_enough)
        if first == 0 or (first == last and not is_first_pass):
            return candidates[first]
        required = np.where(steps[first] < steps[first - 1], steps[first], required)
        last = first - 1
        is_first_pass = False
