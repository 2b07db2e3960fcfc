"""From a model's state back to its file."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..circle import schema
from ..circle.bundles import SUFFIX, bundled
from ..circle.indexed import following
from ..circle.packages import check_package_writable, new_package, wants_package, write_package
from ..circle.tree import Chunk
from ..circle.writer import write_model
from ..errors import ModelError, WriteError
from ..files import PathLike, check_writable, write_file
from ..graph.ir import Graph
from ..graph.ops import label
from ..graph.ranges import doubtful_activations
from ..graph.unlinking import unlink
from ..state import ModelState
from .dequantize import without_conversions
from .onert_biases import refused_by_onert, with_biases_apart
from .parameters import WEIGHT_ROLES, take_census
from .remembering import Additions, additions, updated_label_files

_MOST_HELD = 16 << 20


def _as_written(state: ModelState) -> list[Graph]:
    file, graphs = state.file, unlink(state.file.linked, state.graph)
    if "dequantize" in state.edits:
        graphs = list(map(without_conversions, graphs))
    if file.identifier == schema.CIRCLE:
        graphs = list(map(with_biases_apart, file.subgraphs, graphs))
    return graphs


def serialized(state: ModelState, metadata: Mapping[str, bytes] | None = None) -> list[Chunk]:
    with suppress(ModelError):
        return _written(state, additions(state), metadata)
    try:  # Names and scaling are not worth losing the weights for; `caveats` has warned.
        return _written(state, Additions({}, {}), metadata)
    except ModelError as error:
        raise ModelError(f"{state.name} cannot be written back: {error}") from None


def _written(
    state: ModelState, more: Additions, metadata: Mapping[str, bytes] | None = None
) -> list[Chunk]:
    entries, files = more.metadata | dict(metadata or {}), updated_label_files(state)
    return write_model(state.file, _as_written(state), entries, files | more.attachments)


def as_read(state: ModelState) -> list[Chunk]:
    """The model, in its bundle if it came in one."""
    return bundled(state.bundle, serialized(state)) if state.bundle else serialized(state)


def _require_fitting_name(state: ModelState, path: PathLike) -> None:
    if Path(path).suffix.lower() == SUFFIX and not state.bundle:
        raise WriteError(f"cannot write {path}: {state.name} is no bundle, so it gives none")
    if Path(path).suffix.lower() == ".safetensors":
        raise WriteError(f"cannot write a model to {path}; --save-adapter writes the adapter alone")


def save(state: ModelState, path: PathLike) -> None:
    _require_fitting_name(state, path)
    if wants_package(os.fspath(path), state.package):
        package = state.package or new_package(state.file.identifier)
        write_package(Path(path), package, serialized(state))
    else:
        is_bare = Path(path).suffix.lower() == ".tflite"
        write_file(path, _released(state, serialized(state) if is_bare else as_read(state)))
    state.release_file()


def _released(state: ModelState, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The mapped pages that have been written leave the memory as it goes."""
    held = 0
    for chunk in chunks:
        yield chunk
        if (held := held + len(chunk)) > _MOST_HELD:
            state.release_file()
            held = 0


def check_savable(state: ModelState, path: str) -> None:
    _require_fitting_name(state, path)
    check = check_package_writable if wants_package(path, state.package) else check_writable
    check(Path(path), len((state.bundle or state.file).data))


def caveats(state: ModelState, trained: Collection[int]) -> Iterator[str]:
    """What in the file will no longer match once these tensors are trained."""
    description = state.description
    yield from _runtime_caveats(state)
    try:
        if any(more := additions(state)):
            _written(state, more)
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
    for name, content in following(file, _as_written(state), {}).items():
        if content is None:
            yield f"Warning: the metadata {name} no longer fits the graph, and is left out."
    for layer in refused_by_onert(file.graph, state.graph)[:1]:
        if file.identifier == schema.TFLITE:
            yield f"Warning: LiteRT takes the bias added to {label(layer)}, but onert does not."
