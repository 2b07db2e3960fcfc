"""A better start for a quantized model whose float twin teaches it, ahead of any step.

The twin still has the weights that the file has rounded. Where a tensor has one scale, a few large
ones can leave the others a code or two. They often belong to channels that hardly ever fire, so
clipping them costs less.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.gauges import Gauge
from ..edits.requantize import may_rescale
from ..edits.twins import Layer, layers_of, twin_layers
from ..graph.ir import Graph, Quantization, Tensor
from ..graph.storage import real_values, rounded, spanning, stored_range
from ..kernels.arrays import Array
from ..state import ModelState
from .learner import Learner
from .problem import Problem
from .ranging import Ranging

_SAMPLES, _MOST_ROUNDS = 32, 4
_SHRINKING = 2 ** -np.arange(0.25, 12, 0.25)
_CLEAR_GAIN, _HOPELESS = 0.7, 4


def refit(problem: Problem, learner: Learner, ranging: Ranging, seed: int) -> None:
    """The learner stays as it is unless this lowers its loss."""
    graph, trained = learner.graph, {p.tensor for p in problem.trainable.parameters}
    trained.difference_update(problem.trainable.ranks)
    if not (problem.teacher and problem.task.recovers):
        return
    finer = {i: own for i, own in _finer(problem.state, problem.teacher.state) if i in trained}
    layers = [own for own in layers_of(graph) if own.weights in finer and _is_plain(graph, own)]
    samples, start = problem.training.drawn(_SAMPLES, seed + 3), learner.snapshot()
    loss, masters, grids = learner.loss_on(samples), learner.tensors() | finer, {}
    learner.assign(masters)
    with learner.unrounded():
        moments = learner.readings(samples, {own.data: _gauge(graph, own) for own in layers})
    for layer in (own for own in layers if own.data in moments):
        tensor, values = graph.tensors[layer.weights], masters[layer.weights]
        means, squares = moments[layer.data].mean(0).reshape(2, -1)
        grid = tensor.quantization
        assert grid is not None
        if _has_one_scale(tensor) and (finest := _best_grid(tensor, values, squares)) is not grid:
            grid, grids[layer.weights] = finest, (finest.scale.item(), finest.zero_point.item())
            ends = (np.array(stored_range(tensor)) - grid.zero_point) * grid.scale
            masters[layer.weights] = values.clip(*ends)
        if layer.bias in masters:  # It makes up for what rounding does to the mean result.
            lost = layer.per_filter((values - rounded(tensor, values, grid)) * means)
            masters[layer.bias] += lost.reshape(masters[layer.bias].shape)
    learner.assign(masters)
    learner.regrid(grids)
    for _ in range(_MOST_ROUNDS):
        if not ranging.follow():
            break
    if not learner.loss_on(samples) < loss:
        learner.restore(start)


def _finer(state: ModelState, teacher: ModelState) -> Iterator[tuple[int, Array]]:
    """The twin's weights and biases, for the layers whose own are those, rounded."""
    tensors, theirs = state.graph.tensors, teacher.graph.tensors
    for own, twin in twin_layers(state, teacher, state.new_head):
        tensor, values = tensors[own.weights], real_values(theirs[twin.weights])
        if not tensor.quantization or theirs[twin.weights].quantization:
            continue
        step = tensor.quantization.scale.max()
        if (np.abs(real_values(tensor) - values) <= step).all():
            yield own.weights, values
            if own.bias is not None and twin.bias is not None:
                yield own.bias, real_values(theirs[twin.bias]).copy()


def _is_plain(graph: Graph, layer: Layer) -> bool:
    """Its quantized weights serve it alone, and have its data's channels on their last axis."""
    tensor = graph.tensors[layer.weights]
    is_own = len(graph.consumers[layer.weights]) == 1 and may_rescale(graph, layer.weights)
    fits = tensor.shape[-1:] == graph.tensors[layer.data].shape[-1:] and tensor.positions is None
    return bool(tensor.quantization and is_own and fits)


def _has_one_scale(tensor: Tensor) -> bool:
    return bool(
        tensor.quantization and tensor.quantization.scale.size == tensor.dtype.itemsize == 1
    )


def _gauge(graph: Graph, layer: Layer) -> Gauge:
    """Each channel's mean, and its mean square."""
    channels = graph.tensors[layer.weights].shape[-1]

    def read(runs: Array) -> Sequence[Array]:
        x = runs.reshape(len(runs), -1, channels)
        return x.mean(1), np.einsum("lpc,lpc->lc", x, x) / x.shape[1]

    return Gauge(2 * channels, read)


def _best_grid(tensor: Tensor, values: Array, squares: Array) -> Quantization:
    """The one under which the layer's results change least, if its inputs are independent."""
    best = filed = tensor.quantization
    assert filed is not None and best is not None

    def error(grid: Quantization) -> float:
        return float((np.square(values - rounded(tensor, values, grid)) * squares).sum())

    least = _CLEAR_GAIN * (first := error(filed))
    for factor in _SHRINKING:
        grid = replace(filed, scale=filed.scale * np.float32(factor))
        if tensor.dtype.kind == "u":  # Its zero point is free, and each end may be clipped.
            most = factor * np.abs(values).max()
            low, high = np.clip([values.min(initial=0), values.max(initial=0)], -most, most)
            scale, zero_point = spanning(tensor, low, high)
            grid = Quantization(np.array([scale], np.float32), np.array([zero_point]))
        if (own := error(grid)) < least:
            best, least = grid, own
        elif own > _HOPELESS * first:
            break
    return best
