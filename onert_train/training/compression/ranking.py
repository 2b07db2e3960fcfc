"""Ranks channels by what their removal costs once the next layers are refitted by least squares.

A channel goes first if its outgoing weights are small, or if the other channels predict it well.

Hassibi and Stork 1993, "Optimal Brain Surgeon". He et al. 2017, "Channel Pruning for Accelerating
Very Deep Neural Networks".
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.channel_groups import ChannelGroups, get_layer_input
from ...graph.ir import OMITTED, Graph, Operation
from ...graph.ops import get_op_def
from ...graph.ops.base import find_stored_tensor
from ...graph.ops.convolution import TransposeConv
from ...graph.storage import real_values
from ...kernels.arrays import Array
from ...transforms.graph_editor import GraphEditor
from ...transforms.quantization.requantize import requantize
from ...transforms.structure.editing import get_stored_constant, set_constant
from .input_moments import Moments

_MAX_ROUNDS = 64  # A large group loses several channels in each round.


class Ranking(NamedTuple):
    """A group's ids in the order of removal."""

    ids: Array
    errors: Array  # `errors[n]` is the relative squared error of the next layers, with n removed.


class _Reader:
    """A layer's weights as a matrix with a column per input channel, as channels are removed."""

    def __init__(self, weights: Array, moments: Moments, ids: Array) -> None:
        self.ids = ids
        self._weights = weights.reshape(-1, len(ids)).astype(np.float32)
        self._variance = moments.variance
        if moments.covariance is None:
            self._inverse = None
            self._output_variance = float((self._weights**2 @ moments.variance).sum())
        else:
            self._inverse = np.linalg.inv(moments.covariance.astype(np.float64))
            self._output_variance = float(
                np.vdot(self._weights @ moments.covariance, self._weights)
            )

    def compute_errors(self) -> Array:
        """Return the relative error of the layer's output if each channel were removed alone."""
        unexplained = self._variance
        if self._inverse is not None:
            unexplained = 1 / np.maximum(self._inverse.diagonal(), np.finfo(np.float32).tiny)
        errors: Array = np.square(self._weights).sum(axis=0) * unexplained
        return errors / (self._output_variance or 1)

    def remove(self, ids: Array) -> None:
        """Remove channels, and move their weights onto the channels that predict them."""
        columns = np.flatnonzero(np.isin(self.ids, ids))
        if self._inverse is not None:
            rows = self._inverse[columns]
            shift = np.linalg.solve(rows[:, columns], rows)
            self._weights -= self._weights[:, columns] @ shift.astype(np.float32)
            self._inverse -= rows.T @ shift
        self._weights[:, columns] = 0


def _read_weights(graph: Graph, layer: Operation) -> Array:
    return real_values(get_stored_constant(graph, layer, get_op_def(layer).layer_slots[1]))


def rank_channels(
    graph: Graph, groups: ChannelGroups, moments: Mapping[int, Moments]
) -> list[Ranking]:
    """Return the ranking of each group."""
    rankings = []
    for ids in groups.groups:
        readers = []
        for layer in groups.readers:
            index = get_layer_input(layer)
            if ids[0] in groups.channels[index].ids:
                weights = _read_weights(graph, layer)
                readers.append(_Reader(weights, moments[index], groups.channels[index].ids))
        rankings.append(_rank_group(ids, readers, groups.num_ids))
    return rankings


def _rank_group(ids: Array, readers: Sequence[_Reader], num_ids: int) -> Ranking:
    per_round = -(-len(ids) // _MAX_ROUNDS)
    order: list[int] = []
    errors = [0.0]
    remaining = ids
    while len(remaining):
        by_id = np.zeros(num_ids)
        for reader in readers:
            by_id += np.bincount(reader.ids, reader.compute_errors(), num_ids)
        remaining = remaining[np.argsort(by_id[remaining], kind="stable")]
        removed, remaining = remaining[:per_round], remaining[per_round:]
        order += removed.tolist()
        errors += by_id[removed].tolist()
        for reader in readers:
            reader.remove(removed)
    return Ranking(np.array(order), np.cumsum(errors))


def refit_layers(
    graph: Graph, groups: ChannelGroups, moments: Mapping[int, Moments], is_kept: Array
) -> Graph:
    """Return the graph with layers that do without the channels to remove, as well as they can.

    The channels are still there. Their weights are zero, and the kept ones make up for them.
    """
    editor = GraphEditor(graph)
    new_values: dict[tuple[Operation, int], Array] = {}
    for layer in groups.readers:
        index = get_layer_input(layer)
        mask = is_kept[groups.channels[index].ids]
        if mask.all():
            continue
        _, weights_slot, bias_slot = get_op_def(layer).layer_slots
        old = _read_weights(graph, layer)
        bias = find_stored_tensor(graph, layer.input(bias_slot))
        has_bias = bias != OMITTED and graph.tensors[bias].data is not None
        new = _refit_weights(old, moments[index], mask, has_bias)
        new_values[layer, weights_slot] = new
        if has_bias:
            lost = ((old - new) @ moments[index].mean).reshape(len(old), -1).sum(axis=1)
            tensor = graph.tensors[bias]
            share = _count_taps_per_output(layer, old) / old[0, ..., 0].size
            new_values[layer, bias_slot] = (real_values(tensor) + share * lost).astype(np.float32)
            set_constant(editor, layer, bias_slot, tensor)  # Layers may share a bias of zeros.
    graph = editor.build()
    values = {
        find_stored_tensor(graph, editor.latest_version(layer).inputs[slot]): array
        for (layer, slot), array in new_values.items()
    }
    return requantize(graph, values, {})


def _count_taps_per_output(layer: Operation, weights: Array) -> float:
    """Return how many positions of the filter add to one output, on average."""
    taps = weights[0, ..., 0].size
    if get_op_def(layer).is_a(TransposeConv):
        return float(taps / (layer.options["stride_h"] * layer.options["stride_w"]))
    return float(taps)


def _refit_weights(weights: Array, moments: Moments, mask: Array, has_bias: bool) -> Array:
    """Return weights that read the kept channels' best linear prediction of the removed ones."""
    new = np.where(mask, weights, 0)
    if moments.covariance is not None:
        products = moments.covariance.astype(np.float64)
        if not has_bias:  # The kept channels must then make up for the means too.
            products += np.outer(moments.mean, moments.mean)
        regression = np.linalg.solve(products[np.ix_(mask, mask)], products[np.ix_(mask, ~mask)])
        new[..., mask] += np.tensordot(weights[..., ~mask], regression.T.astype(np.float32), 1)
    return new
