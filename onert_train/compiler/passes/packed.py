"""Passes that let lookups and layers read compressed weights directly, without a float copy.

Each pass returns the nodes that replace `node`, or None to keep it. Packed weights are the file's
int8 or int4 bytes with their scales.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...graph.ir import Tensor
from ...graph.ops.linear import FullyConnected, MatMulWeights
from ...graph.ops.lm_head import LMHead
from ...graph.ops.lookup import Lookup
from ...graph.ops.quantized_weights import DequantizeConstant, PackedDense, QuantizedLookup
from ...graph.storage import as_packed
from ...graph.value import Value
from ..program import Node, find_producer
from .rewriting import RewriteContext


def _find_compressed_tensor(value: Value | None, context: RewriteContext) -> Tensor | None:
    """Return the file's tensor that `value` is decoded from at every step, if there is one."""
    node = None if value is None else find_producer(value, context.producers)
    return node.op.tensor if node and isinstance(node.op, DequantizeConstant) else None


def decode_selected_rows(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Make an embedding lookup decode only the rows that it selects, not the whole table."""
    op = node.op
    if not isinstance(op, Lookup) or len(op.limits) > 1:
        return None
    table = _find_compressed_tensor(node.operand(op.table_slot), context)
    # `op.table` is the table's shape as (batch, outer, indexed, inner). The lookup must index its
    # first axis.
    if not table or op.table[:3] != (1, 1, table.shape[0]):
        return None
    return [replace(node, op=QuantizedLookup(op, table), inputs=[node.operand(op.index_slot)])]


def multiply_packed(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Make a dense layer, or a language model's output projection, multiply by packed weights."""
    layer = node.op.layer if isinstance(node.op, LMHead) else node.op
    if not isinstance(layer, FullyConnected):
        return None
    tensor = _find_compressed_tensor(node.input(1), context)
    if not tensor or tensor.shape != node.operand(1).shape[-2:]:
        return None
    weights = as_packed(tensor)
    if not weights:
        return None
    packed_layer = PackedDense(layer, weights, not isinstance(layer, MatMulWeights))
    op = node.op.with_layer(packed_layer) if isinstance(node.op, LMHead) else packed_layer
    return [replace(node, op=op, inputs=[node.operand(), None, *node.inputs[2:]])]
