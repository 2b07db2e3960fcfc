"""LoRA as `x @ W + (x @ A) @ B`, so that neither the sum nor its gradient is ever formed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...graph.ops.adapters import Adapted
from ...graph.ops.base import Call, clear
from ...graph.ops.linear import Dense, TimesFilters, TimesMatrix
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.finish import Finish
from ..program import Node, site_of
from .rewriting import Context, new_node, standing_for, viewed


def split_adapter(node: Node, context: Context) -> Sequence[Node] | None:
    if not isinstance(node.op, Dense) or node.operand().varies != node.outputs[0].varies:
        return None
    adapted = adapter_of(node.operand(1), context.producer)
    return _beside_layer(node, node.op, adapted) if adapted else None


def adapter_of(weights: Value, producer: Callable[[Value], Node | None]) -> Node | None:
    node = producer(weights)
    while node and isinstance(node.op, View) and node.operand().shape == weights.shape:
        node = producer(node.operand())
    return node if node and isinstance(node.op, Adapted) and node.op.mask is None else None


class _Silent(TimesFilters):
    """Its product is in the rounded weights already, so it is only there for the gradients."""

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        return 0

    def apply(self, c: Call, finish: Finish) -> None:
        if finish.addend is None:
            clear(c, c.y)
        else:
            c.backend.copy(finish.addend.reshape(c.y.shape), c.y)


class _SilentMatrix(_Silent, TimesMatrix):
    pass


def _beside_layer(node: Node, op: Dense, adapted: Node) -> Sequence[Node]:
    base, up, down = adapted.present_inputs
    x, nodes, is_matrix = node.operand(), [], isinstance(op, TimesMatrix)
    first, second = (up, down) if is_matrix else (down, up)
    family = TimesMatrix if is_matrix else TimesFilters
    if base.is_live:  # It holds the sum, so the input's whole gradient comes through the layer.
        nodes.append(replace(viewed(x, x.shape, node), has_gradient=False))
        x, family = nodes[0].outputs[0], _SilentMatrix if is_matrix else _Silent
    nodes.append(new_node(op.narrowed(up.shape[1]), [x, first], node))
    inputs = [*nodes[-1].outputs, second, None, node.input(op.addend_slot)]
    nodes.append(new_node(family(site_of(*inputs[:2]), node.outputs[0].shape), inputs, node))
    layer = node.with_input(1, base).with_input(op.addend_slot, nodes[-1].outputs[0])
    return standing_for(node, *nodes, layer)
