"""Chooses where samples enter a model: the signature, and the outputs that are fed back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..compiler.survey import survey
from ..errors import ModelError, SettingsError
from ..graph.ir import Entry, Graph, State, bearers, show
from ..state import ModelState


class View(NamedTuple):
    """The fields of a graph that depend on where it is entered."""

    entry: Entry | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[State, ...]
    pinned: frozenset[int]


def signatures_of(graph: Graph) -> list[str]:
    return [name for entry in graph.entries for name in entry.names]


def entered(state: ModelState, signature: str | None, feedback: Sequence[str]) -> ModelState:
    """`feedback` has `INPUT=OUTPUT`. Those are then no inputs and outputs for the data."""
    graph = state.graph
    assert graph.entry is not None
    entry = graph.entry if signature is None else _entry_named(state, signature)
    graph = replace(graph.entered(entry), pinned=state.file.graph.pinned)
    if fed := [_fed_back(graph, pair) for pair in feedback]:
        before, after = zip(*fed, strict=True)
        if len(set(before)) < len(before) or len(before) == len(graph.inputs):
            raise SettingsError("--state must name an input only once, and leave one for the data")
        graph = replace(
            graph,
            inputs=tuple(i for i in graph.inputs if i not in before),
            outputs=tuple(i for i in graph.outputs if i not in after) or graph.outputs,
            states=(*graph.states, *fed),
            pinned=graph.pinned.union(after),
        )
    return seen_as(state, view_of(replace(state, graph=graph)))


def view_of(state: ModelState) -> View:
    return View(*(getattr(state.graph, name) for name in View._fields))


def seen_as(state: ModelState, view: View) -> ModelState:
    if view_of(state) == view:
        return state
    graph = replace(state.graph, **view._asdict())
    try:
        return replace(state, graph=graph, survey=survey(graph))
    except ModelError as error:
        raise ModelError(f"{state.name}: {error}") from None


def _entry_named(state: ModelState, signature: str) -> Entry:
    entries, names = state.graph.entries, signatures_of(state.graph)
    found = [entries[i] for i in bearers(signature, dict(enumerate(e.names for e in entries)))]
    if len(found) != 1:
        own = f"its signatures are {', '.join(map(repr, names))}" if names else "it has none"
        raise SettingsError(f"--signature: {state.name} has no signature '{signature}'; {own}")
    if not (found[0].inputs and found[0].outputs):
        raise SettingsError(f"--signature: '{signature}' has no input or no output")
    return found[0]


def _fed_back(graph: Graph, pair: str) -> State:
    source, _, result = (part.strip() for part in pair.partition("="))
    if not (source and result):
        raise SettingsError(f"--state must be INPUT=OUTPUT, with the names of those, not {pair}")
    state = State(
        _named(graph, graph.inputs, source, "input"), _named(graph, graph.outputs, result, "output")
    )
    old, new = (graph.tensors[index] for index in state)
    is_open = old.open_axes or new.open_axes
    if old.dtype != new.dtype or (old.size != new.size and not is_open):
        raise SettingsError(
            f"--state {pair}: the input is {old.type_name} {show(old.shape)}, but the output "
            f"{new.type_name} {show(new.shape)}"
        )
    return state


def _named(graph: Graph, indices: Sequence[int], name: str, side: str) -> int:
    if len(found := bearers(name, {index: graph.names(index) for index in indices})) != 1:
        own = ", ".join(f"'{graph.names(i)[0]}' {show(graph.tensors[i].shape)}" for i in indices)
        raise SettingsError(
            f"--state INPUT=OUTPUT: the model has no single {side} '{name}'; its {side}s are {own}"
        )
    return found[0]
