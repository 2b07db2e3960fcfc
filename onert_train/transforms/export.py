"""Serializes a `ModelState` and saves it as a model file, a package or a LiteRT-LM bundle.

A package (nnpackage) is Samsung ONE's folder or zip with a manifest and models. A bundle is a
.litertlm file with a language model, its tokenizer and its chat template.

A serialized model is a list of byte chunks, so unchanged weights need not be copied out of the
memory-mapped source file.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..circle import c_arrays
from ..circle.bundles import BUNDLE_SUFFIX, replace_bundle_model
from ..circle.flatbuffer import Chunk
from ..circle.packages import (
    check_package_writable,
    create_package,
    should_write_package,
    write_package,
)
from ..circle.writer import write_model
from ..errors import ModelError, SettingsError, WriteError
from ..files import PathLike, check_writable, write_file
from ..graph.ir import Graph
from ..graph.write_back import write_back_edits
from ..state import ModelState
from .biases import unfuse_rejected_biases
from .export_metadata import ExtraMetadata, build_extra_metadata, update_label_files
from .quantization.dequantize import remove_conversions

_MAX_RESIDENT_BYTES = 16 << 20  # Of the source file, while it is copied to the output.

_C_CHARACTERS_PER_BYTE = 7

_FOREIGN_SUFFIXES = (".onnx", ".keras", ".h5", ".pt", ".pth", ".pb", ".gguf")


def build_subgraphs(state: ModelState) -> list[Graph]:
    """Split the graph, into which all subgraphs were inlined, into those of the file to write."""
    graphs = write_back_edits(state.file.linked, state.graph)
    if "dequantize" in state.edits:
        graphs = list(map(remove_conversions, graphs))
    return list(map(unfuse_rejected_biases, state.file.subgraphs, graphs))


def serialize_model(state: ModelState, metadata: Mapping[str, bytes] | None = None) -> list[Chunk]:
    """Serialize the model, without any bundle around it. `metadata` adds or replaces entries.

    If the file cannot take the class names and input scaling, it is written without them rather
    than losing the weights. `report_export_problems` warns of that before training.
    """
    with suppress(ModelError):
        return serialize_with_extras(state, build_extra_metadata(state), metadata)
    try:
        return serialize_with_extras(state, ExtraMetadata({}, {}), metadata)
    except ModelError as error:
        raise ModelError(f"{state.name} cannot be written back: {error}") from None


def serialize_with_extras(
    state: ModelState, extras: ExtraMetadata, metadata: Mapping[str, bytes] | None = None
) -> list[Chunk]:
    """Serialize the model with exactly these extras, or raise `ModelError`."""
    entries = extras.entries | dict(metadata or {})
    attachments = update_label_files(state) | extras.attachments
    return write_model(state.file, build_subgraphs(state), entries, attachments)


def serialize_with_bundle(state: ModelState) -> list[Chunk]:
    """Serialize the model, inside its bundle if it was loaded from one."""
    chunks = serialize_model(state)
    return replace_bundle_model(state.bundle, chunks) if state.bundle else chunks


def reload_model(state: ModelState, chunks: list[Chunk]) -> ModelState:
    """Read serialized model bytes as a model with the name, bundle and package of `state`."""
    data = b"".join(replace_bundle_model(state.bundle, chunks) if state.bundle else chunks)
    # The new file is the result of dequantizing, so that edit must not be applied again on writing.
    edits = {option: value for option, value in state.edits.items() if option != "dequantize"}
    return replace(ModelState.read(state.name, memoryview(data), state.package), edits=edits)


def reload_with_operators(state: ModelState, graph: Graph) -> ModelState:
    """Return the model with the tensors and operators of `graph`, read back from a new file."""
    if len(state.file.subgraphs) > 1:
        raise SettingsError(f"{state.name} has several subgraphs, so its heads cannot change")
    subgraph = replace(state.file.subgraphs[0], tensors=graph.tensors, operations=graph.operations)
    return reload_model(state, write_model(state.file, [subgraph]))


def reload_as_saved(state: ModelState) -> ModelState:
    """Return the model as it would be read back after `save`."""
    return reload_model(state, serialize_model(state))


def save(state: ModelState, path: PathLike) -> None:
    """Write the model to `path`. A `.tflite` path gets the bare model, without its bundle."""
    _check_suffix(state, path)
    if c_arrays.is_c_source(Path(path)):
        name = c_arrays.choose_array_name(Path(path))
        is_header = Path(path).suffix.lower() in c_arrays.HEADER_SUFFIXES
        content = b"".join(serialize_model(state))
        write_file(path, [c_arrays.format_c_array(content, name, is_header)])
    elif should_write_package(os.fspath(path), state.package):
        package = state.package or create_package(state.file.identifier)
        write_package(Path(path), package, serialize_model(state))
    else:
        is_bare = Path(path).suffix.lower() == ".tflite"
        chunks = serialize_model(state) if is_bare else serialize_with_bundle(state)
        write_file(path, _stream_releasing_pages(state, chunks))
    state.release_mapped_pages()


def check_savable(state: ModelState, path: str) -> None:
    """Raise `WriteError` if saving to `path` would fail, so that a run can stop before training."""
    _check_suffix(state, path)
    size = len((state.bundle or state.file).data)
    if c_arrays.is_c_source(Path(path)):
        check_writable(Path(path), _C_CHARACTERS_PER_BYTE * size)
    elif should_write_package(path, state.package):
        check_package_writable(Path(path), size)
    else:
        check_writable(Path(path), size)


def _check_suffix(state: ModelState, path: PathLike) -> None:
    """Raise `WriteError` if the path's suffix names a format that the model cannot be saved in."""
    suffix = Path(path).suffix.lower()
    if suffix == BUNDLE_SUFFIX and not state.bundle:
        raise WriteError(f"cannot write {path}: {state.name} is no bundle, only a bare model")
    if suffix in c_arrays.C_SUFFIXES and state.bundle:
        raise WriteError(f"cannot write {path}: a LiteRT-LM bundle does not run from a C array")
    if suffix in _FOREIGN_SUFFIXES:
        raise WriteError(
            f"cannot write {path}: a model is saved in the format that it was read in, such as "
            ".tflite or .circle"
        )
    if suffix == ".safetensors":
        raise WriteError(f"cannot write a model to {path}; --save-adapter writes the adapter alone")


def _stream_releasing_pages(state: ModelState, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks, and regularly release the source file's mapped pages to bound memory."""
    resident_bytes = 0
    for chunk in chunks:
        yield chunk
        resident_bytes += len(chunk)
        if resident_bytes > _MAX_RESIDENT_BYTES:
            state.release_mapped_pages()
            resident_bytes = 0
