"""Recognizes a language model's `decode` signature, which takes one token and a KV cache.

A signature is a named entry point of a TFLite file. Tensors are given by their indices.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import ModelError
from .ir import Graph, format_shape
from .ops import get_op_def
from .ops.indexing import UpdateSlice
from .traversal import upstream_of


class DecodeSignature(NamedTuple):
    """The roles of a `decode` signature's inputs and outputs, as tensor indices."""

    tokens: Sequence[int]  # The token id, or the embeddings that are computed from it.
    position: int
    mask: int | None
    caches: Sequence[int]  # The inputs that hold the KV cache.
    logits: int
    context_length: int  # The number of positions that the KV cache holds.
    embedders: Mapping[int, Graph]  # The model that fills each embedding input in `tokens`.
    keeps_kv_cache: bool = False  # Whether a run continues from the positions of earlier runs.


def _cache_updates(graph: Graph) -> dict[int, Sequence[int]]:
    """Map each KV cache input to the update tensor and the start tensor that write into it."""
    return {
        index: operation.inputs[1:]
        for index in graph.inputs
        for operation, slot in graph.consumers[index]
        if slot == 0 and get_op_def(operation).is_a(UpdateSlice)
    }


def has_kv_cache(graph: Graph) -> bool:
    """Return whether the graph is a `decode` signature that writes to a KV cache."""
    return bool(graph.entry and "decode" in graph.entry.names and _cache_updates(graph))


def find_decode_signature(graph: Graph, embedders: Mapping[str, Graph]) -> DecodeSignature:
    """Identify the inputs and the logits of a `decode` signature, or raise ModelError.

    `embedders` maps the name of an input to the embedding model that fills it.
    """
    tensors = graph.tensors
    updates = _cache_updates(graph)
    context = _context_length(graph, updates)
    logits = _find_logits(graph, updates)
    names = {index: graph.names(index)[0] for index in graph.inputs if index not in updates}

    # The position is the integer scalar that decides where the cache is written.
    start_sources = upstream_of(graph, [start for _, start in updates.values()])
    scalars = [i for i in names if tensors[i].dtype.kind == "i" and tensors[i].size == 1]
    positions = [index for index in scalars if index in start_sources]
    embedded = {index: embedders[name] for index, name in names.items() if name in embedders}
    tokens = [*embedded] or [index for index in scalars if index not in start_sources][:1]
    masks = [i for i, name in names.items() if "mask" in name and tensors[i].size >= context][:1]

    unknown = [index for index in names if index not in (*tokens, *positions[:1], *masks)]
    if unknown or not (tokens and positions):
        listed = ", ".join(f"'{names[i]}' {format_shape(tensors[i].shape)}" for i in unknown[:3])
        problem = f"it also takes {listed}" if unknown else "it lacks the token or the position"
        raise ModelError(
            "its signature 'decode' may take a token, its position, a mask, and caches of keys "
            f"and values, but {problem}"
        )
    mask = masks[0] if masks else None
    return DecodeSignature(tokens, positions[0], mask, [*updates], logits, context, embedded)


def _context_length(graph: Graph, updates: Mapping[int, Sequence[int]]) -> int:
    """Return the positions that the shortest cache holds.

    The position axis is the one on which a cache and its one-token update differ in size.
    """
    lengths = []
    for cache, (update, _) in updates.items():
        sizes = zip(graph.tensors[cache].shape, graph.tensors[update].shape, strict=False)
        lengths += [size for size, update_size in sizes if size != update_size]
    return min(lengths, default=1)


def _find_logits(graph: Graph, caches: Iterable[int]) -> int:
    """Return the widest output that is not an updated cache. It must be a single row."""
    tensors = graph.tensors
    updated_caches = {op.outputs[0] for cache in caches for op, _ in graph.consumers[cache]}
    candidates = [i for i in graph.outputs if i not in updated_caches and tensors[i].shape]
    logits = max(candidates, key=lambda index: tensors[index].shape[-1], default=None)
    if logits is None or tensors[logits].size != tensors[logits].shape[-1]:
        raise ModelError("its signature 'decode' does not give the logits of one token")
    return logits
