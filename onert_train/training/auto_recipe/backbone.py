"""Tells whether a model's backbone is pretrained, and where to end its frozen part."""

import math

import numpy as np

from ...analysis.layers import iter_layers
from ...graph.ops import get_op_def
from ...graph.ops.base import ParameterRole
from ...graph.storage import real_values
from ...graph.traversal import downstream_of, operations_for
from ..setup import TrainingSetup
from ..step_scaling import measure_depths
from . import constants

# These only limit the time of `is_pretrained`.
_INSPECTED_LAYERS = 9
_MAX_INSPECTED_WEIGHTS = 1 << 22  # Per layer.


def is_pretrained(setup: TrainingSetup) -> bool:
    """Return whether the filters of a typical layer differ in size more than random ones would.

    Every initializer draws all of a layer's weights from one distribution. Training, and folding
    BatchNorm most of all, makes some filters much larger than others.
    """
    graph = setup.state.graph
    tensors = [
        graph.tensors[layer.weights]
        for layer in iter_layers(graph)
        if ParameterRole.FILTER in get_op_def(layer.operation).roles.values()
        and layer.weights not in setup.state.new_head
        and graph.tensors[layer.weights].size <= _MAX_INSPECTED_WEIGHTS
    ]
    spreads = []
    for tensor in tensors[:: len(tensors) // _INSPECTED_LAYERS + 1]:
        filters = real_values(tensor).reshape(tensor.shape[0], -1)
        norms = np.linalg.norm(filters, axis=1)
        random_spread = norms.mean() / math.sqrt(2 * filters.shape[1])
        spreads.append(norms.std() / random_spread if random_spread else 0)
    setup.state.release_mapped_pages()
    return bool(spreads) and bool(np.median(spreads) > constants.MIN_PRETRAINED_SPREAD)


def count_layers(setup: TrainingSetup) -> int:
    """Return the number of layers that train. All heads count as one."""
    return 1 + max(measure_depths(setup).values(), default=0)


def choose_trained_layers(setup: TrainingSetup, fewest: int, most: int) -> int:
    """Return the value of `--train-last` in this range that leaves the smallest features to cache.

    That is the end of a block, where no shortcut passes by.
    """
    graph, shapes = setup.trainable.graph, setup.state.report.shapes
    order = operations_for(graph, setup.task.outputs)
    activations = downstream_of(graph, graph.inputs)
    depths = measure_depths(setup)

    def count_features(num_layers: int) -> int:
        trained = [p for p in setup.trainable.parameters if depths[p.tensor] < num_layers]
        outputs = (index for p in trained for use in p.uses for index in use.operation.outputs)
        changing = downstream_of(graph, outputs)
        inputs = {i for op in order if changing.intersection(op.outputs) for i in op.inputs}
        return sum(math.prod(shapes.get(index, ())) for index in inputs & activations - changing)

    return min(range(fewest, most + 1), key=count_features)
