"""From a model's state back to its file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..circle import schema
from ..circle.bundles import SUFFIX, bundled
from ..circle.packages import check_package_writable, new_package, wants_package, write_package
from ..circle.tree import Chunk
from ..circle.writer import write_model
from ..errors import ModelError, WriteError
from ..files import PathLike, check_writable, write_file
from ..graph.ir import Graph
from ..graph.unlinking import unlink
from ..state import ModelState
from .dequantize import without_conversions
from .onert_biases import with_biases_apart
from .remembering import Additions, additions, updated_label_files

_MOST_HELD = 16 << 20


def as_written(state: ModelState) -> list[Graph]:
    file, graphs = state.file, unlink(state.file.linked, state.graph)
    if "dequantize" in state.edits:
        graphs = list(map(without_conversions, graphs))
    if file.identifier == schema.CIRCLE:
        graphs = list(map(with_biases_apart, file.subgraphs, graphs))
    return graphs


def serialized(state: ModelState, metadata: Mapping[str, bytes] | None = None) -> list[Chunk]:
    with suppress(ModelError):
        return written(state, additions(state), metadata)
    try:  # Names and scaling are not worth losing the weights for; `caveats` has warned.
        return written(state, Additions({}, {}), metadata)
    except ModelError as error:
        raise ModelError(f"{state.name} cannot be written back: {error}") from None


def written(
    state: ModelState, more: Additions, metadata: Mapping[str, bytes] | None = None
) -> list[Chunk]:
    entries, files = more.metadata | dict(metadata or {}), updated_label_files(state)
    return write_model(state.file, as_written(state), entries, files | more.attachments)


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
