"""Merges adapters into weights of few bits."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..graph.ir import Graph, Tensor
from ..graph.ops.adapters import Factors
from ..graph.storage import holding, real_values
from ..state import ModelState


def merging_bytes(graph: Graph, late: Collection[int]) -> int:
    tensors = [graph.tensors[index] for index in late]
    return sum(t.data.nbytes for t in tensors if t.data is not None) + 24 * max(
        (t.size for t in tensors), default=0
    )


def merged_tensors(state: ModelState, factors: Mapping[int, Factors]) -> dict[int, Tensor]:
    tensors = {}
    for index, (up, down) in factors.items():
        t = state.graph.tensors[index]
        tensors[index] = holding(t, real_values(t) + up @ down)
        state.release_file()
    return tensors


def with_merged(
    state: ModelState, factors: Mapping[int, Factors], tensors: Mapping[int, Tensor]
) -> ModelState:
    adapters = dict(state.adapters)
    for index, (up, down) in factors.items():
        if index in adapters:
            up, down = np.hstack([adapters[index].up, up]), np.vstack([adapters[index].down, down])
        adapters[index] = Factors(up, down)
    masters = {index: values for index, values in state.masters.items() if index not in tensors}
    return replace(state, graph=state.graph.edited(tensors), masters=masters, adapters=adapters)
