"""Finds a language model's token inputs, its logits and its context length.

Two kinds of model are supported. A decoder with a KV cache takes one token per call. A
whole-sequence model takes all tokens at once, at a fixed or a dynamic length.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...analysis.embeddings import find_embedding_tables
from ...analysis.model_info import ModelInfo
from ...data.feed import Feed
from ...data.ports import Port, Ports, make_port
from ...data.sampler import Field, round_to_bucket
from ...data.text.sequences import SequenceColumn, TokenFeed, TokenRole
from ...errors import DataError
from ...graph.decoder import DecodeSignature
from ...graph.ir import Graph
from ...graph.traversal import upstream_of
from ...state import ModelState
from ..inputs.text import assign_token_roles

_DEFAULT_CONTEXT_LENGTH = 2048  # For a model with a dynamic length and no position embeddings.
_MAX_SEGMENT_TABLE_ROWS = 2  # An embedding table this small holds segments, not positions.


class LanguageSignature(NamedTuple):
    """The inputs, output and limits of a language model."""

    ports: Ports  # The input and output tensors, with their shapes.
    input_roles: Mapping[int, TokenRole]  # What each input tensor takes, such as ids or positions.
    vocab_size: int
    context_length: int  # The most tokens that a sequence may have.
    has_dynamic_length: bool = False  # Whether it is a whole-sequence model that takes any length.

    @property
    def logits(self) -> Port:
        return self.ports.outputs[0]

    def make_ports(self, max_length: int) -> Ports:
        """Return the ports, with any dynamic length set to hold `max_length` tokens.

        Shorter sequences still run at shorter lengths.
        """
        if not self.has_dynamic_length:
            return self.ports
        length = min(self.context_length, int(round_to_bucket(max_length)))
        inputs = [replace(port, shape=(*port.shape[:-1], length)) for port in self.ports.inputs]
        logits = replace(self.logits, shape=(*self.logits.shape[:-2], length, self.vocab_size))
        return replace(self.ports, inputs=inputs, outputs=[logits])

    def make_feeds(self, sequences: SequenceColumn) -> dict[Field, Feed]:
        """Return the feeds of the model's inputs, followed by that of the next-token targets."""
        ports = self.make_ports(sequences.max_length)
        feeds: dict[Field, Feed] = {}
        for port in ports.inputs:
            role = self.input_roles[port.index]
            feeds[Field("input", port.index)] = TokenFeed(
                sequences, role, port.sample_shape, port.dtype, self.has_dynamic_length
            )
        target_shape = ports.outputs[0].sample_shape[:-1]
        feeds[Field("target", self.logits.index)] = TokenFeed(
            sequences, "targets", target_shape, np.dtype(np.int64)
        )
        return feeds


def find_language_signature(model: ModelInfo) -> LanguageSignature:
    """Return the model's signature. Raise an error if it is not a language model."""
    state = model.state
    if decoder := state.decoder():
        return _make_decoder_signature(state, decoder)
    if model.sequence_logits is None:
        raise DataError(
            f"{state.name} is no language model: that takes token ids [batch, length] and gives "
            "logits [batch, length, vocabulary], or has a signature 'decode' with caches"
        )
    return _make_whole_sequence_signature(state, model.sequence_logits)


def _make_whole_sequence_signature(state: ModelState, logits: int) -> LanguageSignature:
    """Return the signature of a model that takes all tokens at once.

    With a dynamic length, the context length is the size of its table of position embeddings.
    """
    state.require_runnable([logits])
    graph = state.graph
    logits_shape = state.report.shapes[logits]
    vocab_size = logits_shape[-1]
    batch_size = logits_shape[0] if len(logits_shape) == 3 else 1
    used_tensors = upstream_of(graph, [logits])
    inputs = {
        index: make_port(graph, index, graph.tensors[index].shape, batch_size)
        for index in graph.inputs
        if index in used_tensors
    }
    if any(math.prod(port.shape) != math.prod(logits_shape[:-1]) for port in inputs.values()):
        names = ", ".join(f"'{port.name}'" for port in inputs.values())
        raise DataError(
            f"{state.name} takes {names}, but each input may only have a number per token"
        )
    logits_port = make_port(graph, logits, logits_shape, batch_size)
    ports = Ports(state.name, batch_size, list(inputs.values()), [logits_port])

    tables = find_embedding_tables(graph)  # The inputs that index a table, by its number of rows.
    table_rows = {
        index: max((rows for rows in tables if index in tables[rows]), default=0)
        for index in inputs
    }
    roles = assign_token_roles(state, inputs, lambda: table_rows)
    if not graph.tensors[graph.inputs[0]].dynamic_axes:
        return LanguageSignature(ports, roles, vocab_size, context_length=logits_shape[-2])
    position_rows = [n for n in tables if n != vocab_size and n > _MAX_SEGMENT_TABLE_ROWS]
    context_length = min(position_rows, default=_DEFAULT_CONTEXT_LENGTH)
    return LanguageSignature(ports, roles, vocab_size, context_length, has_dynamic_length=True)


def _make_decoder_signature(state: ModelState, decoder: DecodeSignature) -> LanguageSignature:
    graph = state.graph
    logits_shape = state.report.shapes[decoder.logits]
    state.require_runnable([decoder.logits])
    roles: dict[int, TokenRole] = {}
    for index in graph.inputs:
        if index == decoder.position:
            roles[index] = "positions"
        elif index in decoder.tokens:
            roles[index] = "ids"
    inputs = [_make_decoder_port(graph, decoder, index) for index in roles]
    logits = make_port(graph, decoder.logits, logits_shape, 1)
    ports = Ports(state.name, 1, inputs, [logits], decoder=decoder)
    return LanguageSignature(ports, roles, logits_shape[-1], decoder.context_length)


def _make_decoder_port(graph: Graph, decoder: DecodeSignature, index: int) -> Port:
    """Return the port of an input. If a separate embedder computes it, the port takes token ids."""
    embedder = decoder.embedders.get(index)
    tensor = embedder.tensors[embedder.inputs[0]] if embedder else graph.tensors[index]
    return replace(make_port(graph, index, tensor.shape, 1), tensor=tensor)
