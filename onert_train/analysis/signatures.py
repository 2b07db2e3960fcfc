"""Looks up a model's signatures, and their inputs and outputs, by the names that users give.

A signature is a named entry point of a TFLite file, with its own inputs and outputs.
"""

from collections.abc import Sequence

from ..errors import SettingsError
from ..graph.ir import EntryPoint, Graph, RecurrentState, format_shape, match_name
from ..state import ModelState
from .parameters import WEIGHT_ROLES, classify_constants


def list_signatures(graph: Graph) -> list[str]:
    """Return the names of all of the model's signatures."""
    return [name for entry in graph.entries for name in entry.names]


def find_entry_point(state: ModelState, signature: str) -> EntryPoint:
    """Return the entry point with this signature name, or raise `SettingsError`."""
    entries = state.graph.entries
    matches = match_name(signature, {i: entry.names for i, entry in enumerate(entries)})
    if len(matches) != 1:
        names = list_signatures(state.graph)
        hint = f"its signatures are {', '.join(map(repr, names))}" if names else "it has none"
        raise SettingsError(f"--signature: {state.name} has no signature '{signature}'; {hint}")
    entry = entries[matches[0]]
    if not (entry.inputs and entry.outputs):
        raise SettingsError(f"--signature: '{signature}' has no input or no output")
    return entry


def parse_recurrent_state(graph: Graph, pair: str) -> RecurrentState:
    """Resolve `INPUT=OUTPUT` to a recurrent state: the output feeds the next time step's input."""
    input_name, _, output_name = (part.strip() for part in pair.partition("="))
    if not (input_name and output_name):
        raise SettingsError(f"--state must be INPUT=OUTPUT, with two tensor names, not {pair}")
    input_index = _find_tensor(graph, graph.inputs, input_name, "input")
    output_index = _find_tensor(graph, graph.outputs, output_name, "output")
    input_tensor = graph.tensors[input_index]
    output_tensor = graph.tensors[output_index]
    is_dynamic = input_tensor.dynamic_axes or output_tensor.dynamic_axes
    sizes_match = input_tensor.size == output_tensor.size or is_dynamic
    if input_tensor.dtype != output_tensor.dtype or not sizes_match:
        raise SettingsError(
            f"--state {pair}: the input is {input_tensor.type_name} "
            f"{format_shape(input_tensor.shape)}, "
            f"but the output {output_tensor.type_name} {format_shape(output_tensor.shape)}"
        )
    return RecurrentState(input_index, output_index)


def _find_tensor(graph: Graph, indices: Sequence[int], name: str, kind: str) -> int:
    """Return the one tensor in `indices` with this name. `kind` is "input" or "output"."""
    matches = match_name(name, {index: graph.names(index) for index in indices})
    if len(matches) != 1:
        known = ", ".join(
            f"'{graph.names(i)[0]}' {format_shape(graph.tensors[i].shape)}" for i in indices
        )
        raise SettingsError(
            f"--state INPUT=OUTPUT: the model has no single {kind} '{name}'; "
            f"its {kind}s are {known}"
        )
    return matches[0]


def find_coupled_layers(graph: Graph) -> dict[str, set[int]]:
    """Return the operators that cannot train without harming another signature, by its name.

    That signature shares their weights, but also has weights of its own, which would no longer fit:
    another head, or a copy into which the converter folded a factor or a transpose.
    """
    if len(graph.entries) < 2:
        return {}
    all_parameters = classify_constants(graph).parameters
    coupled = {}
    for entry in graph.entries:
        if entry is graph.entry or not entry.names:
            continue
        shared_layers: set[int] = set()
        has_own_weights = False
        for parameter in all_parameters:
            layers = [use.operation for use in parameter.uses]
            if not any(layer.index in entry.operations for layer in layers):
                continue
            selected = {layer.index for layer in layers if graph.entry_contains(layer)}
            shared_layers |= selected
            if parameter.role in WEIGHT_ROLES and not selected:
                has_own_weights = True
        if shared_layers and has_own_weights:
            coupled[entry.names[0]] = shared_layers
    return coupled
