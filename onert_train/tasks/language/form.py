"""Where tokens enter a language model, and where its logits leave."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.ports import Port, Ports, make_port
from ...data.sequences import Part, Sequences, TokenFeed
from ...data.source import Feed, Field, round_length
from ...errors import DataError
from ...graph.decoder import Decoder, has_caches
from ...graph.ir import Graph, Tensor
from ...graph.ops import rule_of
from ...graph.ops.lookup import Lookup
from ...graph.structure import upstream_of
from ...state import ModelState
from ..text_inputs import roles_of

_LONGEST_OPEN = 2048  # Where a file leaves the length open, and has no table of positions.


class Form(NamedTuple):
    ports: Ports
    parts: Mapping[int, Part]  # What each input gets.
    vocabulary: int
    context: int  # The most tokens of a sequence.
    is_open: bool = False  # A whole-sequence file that takes any length.

    @property
    def logits(self) -> Port:
        return self.ports.outputs[0]

    def fitted_to(self, longest: int) -> "Form":
        """With an open length settled. Shorter sequences still run at lengths of their own."""
        if not self.is_open:
            return self
        length, (logits,) = min(self.context, int(round_length(longest))), self.ports.outputs
        inputs = [replace(port, shape=(*port.shape[:-1], length)) for port in self.ports.inputs]
        logits = replace(logits, shape=(*logits.shape[:-2], length, self.vocabulary))
        return self._replace(ports=replace(self.ports, inputs=inputs, outputs=[logits]))

    def feeds(self, sequences: Sequences) -> dict[Field, Feed]:
        """For the inputs, and then the targets."""
        ports, is_open = self.fitted_to(sequences.longest).ports, self.is_open
        feeds: dict[Field, Feed] = {
            Field("input", p.index): TokenFeed(
                sequences, self.parts[p.index], p.sample_shape, p.dtype, is_open
            )
            for p in ports.inputs
        }
        shape, whole = ports.outputs[0].sample_shape[:-1], np.dtype(np.int64)
        return feeds | {
            Field("target", self.logits.index): TokenFeed(sequences, "targets", shape, whole)
        }


def _table_lengths(graph: Graph) -> dict[int, set[int]]:
    """The rows of each table, with all that its indices follow from."""
    found = dict[int, set[int]]()
    for operation in graph.operations:
        if rule_of(operation).is_a(Lookup) and graph.runs(operation):
            table, indices = (graph.tensors[i] for i in operation.inputs[:2])
            slot = int(table.is_real or not indices.is_real)
            if shape := (table if slot else indices).shape:
                found.setdefault(shape[0], set()).update(
                    upstream_of(graph, [operation.inputs[slot]])
                )
    return found


def whole_sequence_logits(state: ModelState) -> int | None:
    """The output that has, for each token of the input, a score for each row of the embedding."""
    graph, shapes = state.graph, state.survey.shapes
    if any(graph.tensors[index].dtype.kind not in "iu" for index in graph.inputs[:1]):
        return None
    tokens = graph.tensors[graph.inputs[0]].shape
    fitting = [i for i in graph.outputs if shapes[i][:-1] == tokens and 1 <= len(tokens) <= 2]
    tables = _table_lengths(graph) if fitting else {}
    # A tagger may have as many labels as a table of segments has rows.
    words = max((rows for rows in tables if graph.inputs[0] in tables[rows]), default=0)
    return next((index for index in fitting if shapes[index][-1] == words), None)


def is_language_model(state: ModelState) -> bool:
    return has_caches(state.graph) or whole_sequence_logits(state) is not None


def form_of(state: ModelState) -> Form:
    if decoder := state.decoder():
        return _of_decoder(state, decoder)
    graph, logits = state.graph, whole_sequence_logits(state)
    if logits is None:
        raise DataError(
            f"{state.name} is no language model: that takes token ids [batch, length] and gives "
            "logits [batch, length, vocabulary], or has a signature 'decode' with caches"
        )
    state.require_runnable([logits])
    needed, shape = upstream_of(graph, [logits]), state.survey.shapes[logits]
    batch, tables = shape[0] if len(shape) == 3 else 1, _table_lengths(graph)
    inputs = {
        i: make_port(graph, i, graph.tensors[i].shape, batch) for i in graph.inputs if i in needed
    }
    sizes = {i: max((n for n in tables if i in tables[n]), default=0) for i in inputs}
    if any(math.prod(port.shape) != math.prod(shape[:-1]) for port in inputs.values()):
        names = ", ".join(f"'{port.name}'" for port in inputs.values())
        raise DataError(
            f"{state.name} takes {names}, but each input may only have a number per token"
        )
    ports = Ports(state.name, batch, [*inputs.values()], [make_port(graph, logits, shape, batch)])
    is_open = bool(graph.tensors[graph.inputs[0]].open_axes)
    of_positions = min((n for n in tables if n != shape[-1] and n > 2), default=_LONGEST_OPEN)
    context = of_positions if is_open else shape[-2]
    return Form(ports, roles_of(state, inputs, lambda: sizes), shape[-1], context, is_open)


def _of_decoder(state: ModelState, decoder: Decoder) -> Form:
    graph, shape = state.graph, state.survey.shapes[decoder.logits]
    state.require_runnable([decoder.logits])
    parts: dict[int, Part] = {
        i: "positions" if i == decoder.position else "ids"
        for i in graph.inputs
        if i in (*decoder.tokens, decoder.position)
    }

    def port(index: int) -> Port:
        embedder = decoder.embedders.get(index)
        tensor: Tensor = embedder.tensors[embedder.inputs[0]] if embedder else graph.tensors[index]
        return replace(make_port(graph, index, tensor.shape, 1), tensor=tensor)

    logits = make_port(graph, decoder.logits, shape, 1)
    ports = Ports(state.name, 1, list(map(port, parts)), [logits], decoder=decoder)
    return Form(ports, parts, shape[-1], decoder.context)
