"""The lowest and the highest value that an output can take, whatever the weights are."""

from functools import cache

from ..graph.intervals import UNBOUNDED, Interval
from ..graph.ir import Graph
from ..graph.ops import OP_DEFS, get_op_def
from ..graph.ops.activations import FUSED_ACTIVATIONS
from ..graph.storage import real_values

_MAX_DEPTH = 16


def find_output_bounds(graph: Graph, output: int) -> Interval:
    """Follow a tensor back through activations, clipping and scaling by single constants."""

    @cache
    def find_interval(index: int, depth: int) -> Interval:
        tensor = graph.tensors[index]
        if tensor.data is not None and tensor.is_real and tensor.size == 1:
            value = float(real_values(tensor).item())
            return value, value
        operation = graph.producers.get(index)
        if operation is None or depth > _MAX_DEPTH:
            return UNBOUNDED
        interval = UNBOUNDED
        if rule := get_op_def(operation).interval_rule:
            interval = rule(*(find_interval(source, depth + 1) for source in operation.inputs))
        activation = operation.options.get("activation")
        if activation in FUSED_ACTIVATIONS and (rule := OP_DEFS[activation].interval_rule):
            interval = rule(interval)
        return interval

    return find_interval(output, 0)
