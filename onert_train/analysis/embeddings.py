"""Finds a model's embedding tables, and the logits of a language model without a KV cache."""

from ..graph.ir import Graph
from ..graph.ops.base import get_op_def
from ..graph.ops.lookup import Lookup
from ..graph.traversal import upstream_of
from ..state import ModelState


def find_embedding_tables(graph: Graph) -> dict[int, set[int]]:
    """Map each table's number of rows to the tensors that its indices are computed from."""
    tables: dict[int, set[int]] = {}
    for operation in graph.operations:
        if not (get_op_def(operation).is_a(Lookup) and graph.entry_contains(operation)):
            continue
        # GATHER takes the table first, and EMBEDDING_LOOKUP takes the indices first.
        table, indices = operation.inputs[:2]
        if graph.tensors[indices].is_real and not graph.tensors[table].is_real:
            table, indices = indices, table
        if shape := graph.tensors[table].shape:
            tables.setdefault(shape[0], set()).update(upstream_of(graph, [indices]))
    return tables


def find_sequence_logits(state: ModelState) -> int | None:
    """Return the output that has, for each input token, a score for each row of the embedding."""
    graph = state.graph
    shapes = state.report.shapes
    if not graph.inputs:
        return None
    tokens = graph.tensors[graph.inputs[0]]
    if tokens.dtype.kind not in "iu" or len(tokens.shape) not in (1, 2):
        return None
    candidates = [index for index in graph.outputs if shapes[index][:-1] == tokens.shape]
    if not candidates:
        return None
    # Only the largest table counts. Otherwise a token classifier with 2 labels could match BERT's
    # table of 2 segment ids.
    tables = find_embedding_tables(graph)
    vocabulary = max((rows for rows in tables if graph.inputs[0] in tables[rows]), default=0)
    return next((index for index in candidates if shapes[index][-1] == vocabulary), None)
