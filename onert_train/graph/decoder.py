"""Recognises an entry that takes one token of a language model, and keeps the others in caches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import ModelError
from .ir import Graph, show
from .ops import rule_of
from .ops.indexing import UpdateSlice
from .structure import upstream_of


class Decoder(NamedTuple):
    tokens: Sequence[int]  # The inputs that follow from the token.
    position: int
    mask: int | None
    caches: Sequence[int]
    logits: int
    context: int  # The positions that the caches hold.
    embedders: Mapping[int, Graph]  # For those of `tokens` that another model fills.
    remembers: bool = False  # Each run goes on from the positions that earlier ones have had.


def _writers(graph: Graph) -> dict[int, Sequence[int]]:
    """The update and start with which each input is written."""
    uses = ((index, op, slot) for index in graph.inputs for op, slot in graph.consumers[index])
    return {i: op.inputs[1:] for i, op, slot in uses if not slot and rule_of(op).is_a(UpdateSlice)}


def has_caches(graph: Graph) -> bool:
    """Whether it gives logits for one token, at a position of its caches."""
    return bool(graph.entry and "decode" in graph.entry.names and _writers(graph))


def find_decoder(graph: Graph, embedders: Mapping[str, Graph]) -> Decoder:
    """`embedders` are by the name of the input that each fills."""
    tensors, writers = graph.tensors, _writers(graph)
    starts = upstream_of(graph, [start for _, start in writers.values()])
    changed = (
        zip(tensors[i].shape, tensors[u].shape, strict=False) for i, (u, _) in writers.items()
    )
    context = min((size for sizes in changed for size, own in sizes if size != own), default=1)
    others = [index for index in graph.inputs if index not in writers]
    whole = [i for i in others if tensors[i].dtype.kind == "i" and tensors[i].size == 1]
    positions = [index for index in whole if index in starts]
    embedded = {i: embedders[n] for i in others if (n := graph.names(i)[0]) in embedders}
    tokens = [*embedded] or [index for index in whole if index not in starts][:1]
    masks = [i for i in others if "mask" in graph.names(i)[0] and tensors[i].size >= context][:1]
    written = {op.outputs[0] for index in writers for op, _ in graph.consumers[index]}
    results = [index for index in graph.outputs if index not in written and tensors[index].shape]
    logits = max(results, key=lambda index: tensors[index].shape[-1], default=None)
    if logits is None or tensors[logits].size != tensors[logits].shape[-1]:
        raise ModelError("its signature 'decode' does not give the logits of one token")
    unknown = [i for i in others if i not in (*tokens, *positions[:1], *masks)]
    if unknown or not (tokens and positions):
        listed = ", ".join(f"'{graph.names(i)[0]}' {show(tensors[i].shape)}" for i in unknown[:3])
        raise ModelError(
            "its signature 'decode' may take a token, its position, a mask, and caches of keys "
            f"and values, but {f'it also takes {listed}' if unknown else 'it lacks some'}"
        )
    mask = masks[0] if masks else None
    return Decoder(tokens, positions[0], mask, [*writers], logits, context, embedded)
