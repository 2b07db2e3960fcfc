"""What a user should know of the file that a run will write."""

from collections.abc import Collection, Iterator

from ..circle import schema
from ..circle.indexed import following
from ..errors import ModelError
from ..graph.ir import Graph
from ..graph.ops import label
from ..graph.ranges import doubtful_activations
from ..state import ModelState
from .export import as_written, written
from .onert_biases import refused_by_onert
from .parameters import WEIGHT_ROLES, take_census
from .remembering import additions


def caveats(state: ModelState, trained: Collection[int]) -> Iterator[str]:
    """What in the file will no longer match once these tensors are trained."""
    description = state.description
    yield from _runtime_caveats(state)
    try:
        if any(more := additions(state)):
            written(state, more)
    except ModelError as error:
        yield f"Warning: the file cannot remember its class names and input scaling: {error}."
    if state.new_head and state.graph.entries[1:]:
        yield "Warning: only this signature gets the new head; the others keep theirs."
    if state.new_head and state.new_head.isdisjoint(trained):
        yield "Warning: the new head is not among the trained operators."
    yield from _stale_signatures(state.graph, trained)
    for name in description.calibration_files:
        yield f"Warning: the score calibration in the appended {name} is now stale."
    if state.edits and description.has_metadata:
        yield "The descriptions and statistics in TFLITE_METADATA stay as they were written."
    relabelled = {name for i in state.class_names for name in description.label_files.get(i, {})}
    relabelled.update(description.name_tables)
    for name in description.attachments if state.new_head else ():
        if name in relabelled:
            yield f"The appended {name} will list the new classes."
        elif not description.vocabulary:
            yield f"Warning: the appended {name} stays as it is; check that it still applies."


def _stale_signatures(graph: Graph, trained: Collection[int]) -> Iterator[str]:
    """A converter may also have folded a factor or a transposition into its copy of a weight."""
    parameters = take_census(graph).parameters if graph.entries[1:] else ()
    for entry in (entry for entry in graph.entries if entry is not graph.entry and entry.names):
        read = [p for p in parameters if any(u.operation.index in entry.operations for u in p.uses)]
        own = (p for p in read if not any(graph.runs(use.operation) for use in p.uses))
        layers = [label(p.uses[0].operation) for p in own if p.role in WEIGHT_ROLES]
        if layers and any(p.tensor in trained for p in read):
            yield (
                f"Warning: the signature {entry.names[0]} shares layers that train, but also has "
                f"weights of its own, as in {layers[0]}. Those stay, and may then no longer fit; "
                f"check it with `eval --signature {entry.names[0]}`."
            )


def _runtime_caveats(state: ModelState) -> Iterator[str]:
    file = state.file
    yield from file.warnings
    doubts = {} if state.new_head else doubtful_activations(file.graph)
    for layer, guess in list(doubts.items())[:1]:
        yield f"Warning: the range of {label(layer)} starts at 0. That is " + (
            "not taken as a ReLU, so its results may become negative."
            if guess == "NONE"
            else f"taken as a {guess} that the converter left out, so it stays."
        )
    for name, content in following(file, as_written(state), {}).items():
        if content is None:
            yield f"Warning: the metadata {name} no longer fits the graph, and is left out."
    for layer in refused_by_onert(file.graph, state.graph)[:1]:
        if file.identifier == schema.TFLITE:
            yield f"Warning: LiteRT takes the bias added to {label(layer)}, but onert does not."
