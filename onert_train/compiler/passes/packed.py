"""Lets lookups and layers read weights as the file packs them, in place of a decoded copy."""

from collections.abc import Sequence
from dataclasses import replace

from ...graph.ir import Tensor
from ...graph.ops.decoding import Decode, DecodingLookup, PackedDense
from ...graph.ops.linear import FullyConnected, TimesMatrix
from ...graph.ops.lookup import Lookup
from ...graph.ops.next_tokens import Projection
from ...graph.storage import as_packed
from ...graph.value import Value
from ..program import Node, origin_of
from .rewriting import Context


def _decoded_from(value: Value | None, context: Context) -> Tensor | None:
    node = None if value is None else origin_of(value, context.producers)
    return node.op.tensor if node and isinstance(node.op, Decode) else None


def decode_picked_rows(node: Node, context: Context) -> Sequence[Node] | None:
    if not isinstance(op := node.op, Lookup) or len(op.limits) > 1:
        return None
    table = _decoded_from(node.operand(op.table_slot), context)
    if not table or op.table[:3] != (1, 1, table.shape[0]):
        return None
    return [replace(node, op=DecodingLookup(op, table), inputs=[node.operand(op.index_slot)])]


def multiply_packed(node: Node, context: Context) -> Sequence[Node] | None:
    layer = node.op.layer if isinstance(node.op, Projection) else node.op
    if not isinstance(layer, FullyConnected) or not (held := _decoded_from(node.input(1), context)):
        return None
    if held.shape != node.operand(1).shape[-2:] or not (weights := as_packed(held)):
        return None
    packed = PackedDense(layer, weights, not isinstance(layer, TimesMatrix))
    op = node.op.through(packed) if isinstance(node.op, Projection) else packed
    return [replace(node, op=op, inputs=[node.operand(), None, *node.inputs[2:]])]
