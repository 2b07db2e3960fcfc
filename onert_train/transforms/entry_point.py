"""Selects a model's entry point: the signature to run, and the outputs to feed back as state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..analysis.signatures import find_entry_point, parse_recurrent_state
from ..compiler.graph_check import check_graph
from ..errors import ModelError, SettingsError
from ..graph.ir import EntryPoint, Graph, RecurrentState
from ..state import ModelState


class EntryPointView(NamedTuple):
    """The fields of a `Graph` that depend on the selected entry point, to save and restore it."""

    entry: EntryPoint | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[RecurrentState, ...]
    pinned: frozenset[int]  # The tensors whose shape and quantization must not change.


def select_entry_point(
    state: ModelState, signature: str | None, feedback: Sequence[str]
) -> ModelState:
    """Return the model with `signature` as its entry point. None keeps the current signature.

    Each item of `feedback` is `INPUT=OUTPUT`, and turns those two tensors into recurrent state.
    They then no longer count as an input and an output that the data must provide.
    """
    assert state.graph.entry is not None
    entry = state.graph.entry if signature is None else find_entry_point(state, signature)
    graph = replace(state.graph.with_entry(entry), pinned=state.file.graph.pinned)
    if feedback:
        graph = _add_recurrent_states(graph, [parse_recurrent_state(graph, p) for p in feedback])
    return with_entry_point(state, get_entry_point(replace(state, graph=graph)))


def get_entry_point(state: ModelState) -> EntryPointView:
    """Return the model's current entry point, in a form that `with_entry_point` restores."""
    graph = state.graph
    return EntryPointView(graph.entry, graph.inputs, graph.outputs, graph.states, graph.pinned)


def with_entry_point(state: ModelState, view: EntryPointView) -> ModelState:
    """Return the model with this entry point, and with its shapes inferred again."""
    if get_entry_point(state) == view:
        return state
    graph = replace(
        state.graph,
        entry=view.entry,
        inputs=view.inputs,
        outputs=view.outputs,
        states=view.states,
        pinned=view.pinned,
    )
    try:
        return replace(state, graph=graph, report=check_graph(graph))
    except ModelError as error:
        raise ModelError(f"{state.name}: {error}") from None


def _add_recurrent_states(graph: Graph, states: Sequence[RecurrentState]) -> Graph:
    """Return the graph with these pairs of an input and an output turned into recurrent state."""
    state_inputs, state_outputs = zip(*states, strict=True)
    if len(set(state_inputs)) < len(state_inputs) or len(state_inputs) == len(graph.inputs):
        raise SettingsError("--state must name an input only once, and leave one for the data")
    remaining_outputs = tuple(index for index in graph.outputs if index not in state_outputs)
    return replace(
        graph,
        inputs=tuple(index for index in graph.inputs if index not in state_inputs),
        outputs=remaining_outputs or graph.outputs,
        states=(*graph.states, *states),
        pinned=graph.pinned.union(state_outputs),
    )
