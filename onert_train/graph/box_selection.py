"""Builds the operators with which an end-to-end YOLO selects its best boxes."""

import math
from collections.abc import Mapping

import numpy as np

from ..kernels.arrays import Array, Shape
from .ir import Graph
from .storage import real_values
from .tail_builder import TailBuilder
from .traversal import downstream_of

_CORNERS = 4


def rebuild_box_selection(
    graph: Graph, dense: int, num_anchors: int, count: int, factors: Array
) -> Graph:
    """Return the graph with new operators that select the `count` best pairs of box and class.

    `dense` has each anchor's corners and class scores. `factors` scale the output's columns.
    """
    width = math.prod(graph.tensors[dense].shape) // num_anchors
    num_classes = width - _CORNERS
    tail = TailBuilder(graph, [dense])
    rows = tail.reshape(dense, *graph.tensors[dense].shape[1:])
    if graph.tensors[dense].shape[1:] != (num_anchors, width):
        order = tail.add_constant([1, 0], np.int32)
        rows = tail.add("TRANSPOSE", rows, order, shape=(num_anchors, width))

    def take_columns(start: int, size: int) -> int:
        bounds = [tail.add_constant(v, np.int32) for v in ([0, start], [num_anchors, size])]
        return tail.add("SLICE", rows, *bounds, shape=(num_anchors, size))

    scores = tail.reshape(take_columns(_CORNERS, num_classes), num_anchors * num_classes)
    best = tail.add_tensor((count,), np.float32), tail.add_tensor((count,), np.int32)
    tail.add_operation("TOPK_V2", [scores, tail.add_constant(count, np.int32)], best)
    divisor = tail.add_constant([num_classes], np.int32)
    anchors = tail.add("FLOOR_DIV", best[1], divisor, shape=(count,), dtype=np.int32)
    indices = tail.add("FLOOR_MOD", best[1], divisor, shape=(count,), dtype=np.int32)
    parts = [
        tail.gather(take_columns(0, _CORNERS), anchors),
        tail.reshape(best[0], count, 1),
        tail.reshape(tail.add("CAST", indices, shape=(count,)), count, 1),
    ]
    shape = (count, _CORNERS + 2)
    result = tail.add("CONCATENATION", *parts, shape=shape, axis=1)
    if (factors != 1).any():
        result = tail.add("MUL", result, tail.add_constant(factors), shape=shape)
    return tail.finish(result, (1, *shape))


def find_output_factors(graph: Graph, shapes: Mapping[int, Shape], dense: int) -> Array:
    """Return the factor on each output column, by which some models normalize their boxes."""
    factors = np.ones(_CORNERS + 2)
    for index in downstream_of(graph, [dense]):
        operation = graph.producers[index]
        width = shapes[index][-1]
        if operation.kind in ("MUL", "DIV") and width in (_CORNERS, len(factors)):
            constant = graph.tensors[operation.inputs[1]]
            if constant.data is not None and constant.is_real:
                values = np.resize(real_values(constant), width)
                factors[:width] *= values if operation.kind == "MUL" else 1 / values
    return factors
