"""Writing of model files: edited graphs into the file that they came from, or a new file.

A file is returned as a list of byte chunks, so that weights are not copied. Attachments are the
files, such as labels, in a zip that is appended to the model.
"""

from collections.abc import Mapping, Sequence

from ..graph.ir import Graph
from . import schema
from .attachments import append_zip, read_attachments
from .editor import FileEditor
from .flatbuffer import Chunk, Table, Vector, parse
from .positional_metadata import update_positional_metadata
from .reader import ModelFile
from .schema import BufferField, EntryField, ModelField, SignatureField, SubgraphField
from .versions import update_min_runtime

_SCHEMA_VERSION = 3
_EMPTY_GRAPH = Graph((), (), (), ())


def write_model(
    source: ModelFile,
    graphs: Sequence[Graph],
    metadata: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes | None] | None = None,
) -> list[Chunk]:
    """Return the bytes of `source` with `graphs` as its subgraphs, changing only what differs.

    If only values differ, they are overwritten in place; otherwise the file is serialized again.
    `metadata` and `attachments` add or replace entries by name, and None removes an attachment.
    Other entries are kept, and those that hold tensor or operator indices are updated.
    """
    editor = FileEditor(source.data, parse(source.data, schema.MODEL_SPEC))
    versions = editor.update_subgraphs(source.subgraphs, graphs)
    new_entries = {**update_min_runtime(source, versions), **(metadata or {})}
    for name, content in update_positional_metadata(source, graphs, new_entries).items():
        if content is None:
            editor.remove_metadata(name)
        else:
            editor.set_metadata(name, content)
    if not editor.needs_rewrite and not attachments:
        return editor.patch()
    chunks = editor.rewrite(source.identifier)
    files = {**read_attachments(source.data), **(attachments or {})}
    return append_zip(chunks, {name: data for name, data in files.items() if data is not None})


def write_with_required_versions(source: ModelFile) -> list[Chunk]:
    """Return the bytes of `source` with the operator and runtime versions that its tensors need."""
    editor = FileEditor(source.data, parse(source.data, schema.MODEL_SPEC))
    versions = editor.raise_all_versions(source.subgraphs)
    for name, content in update_min_runtime(source, versions).items():
        editor.set_metadata(name, content)
    return append_zip(editor.rewrite(source.identifier), read_attachments(source.data))


def serialize_with_inline_buffers(data: memoryview, root: Table) -> list[Chunk]:
    """Serialize `root`, which was parsed from `data`, with its buffers inside the flatbuffer.

    tflite-micro cannot read buffers that come after the flatbuffer.
    """
    editor = FileEditor(data, root)
    for buffer in root.tables(ModelField.BUFFERS):
        buffer.scalars.pop(BufferField.OFFSET, None)
    return editor.rewrite(schema.read_identifier(data))


def write_new_model(
    graph: Graph, identifier: bytes, *others: Graph, signatures: Mapping[str, int] | None = None
) -> list[Chunk]:
    """Return the bytes of a new file with the main subgraph `graph` and further subgraphs `others`.

    `signatures` maps the name of each signature to the index of its subgraph.
    """
    graphs = [graph, *others]
    root = Table(children={ModelField.BUFFERS: [Table()]})  # Buffer 0 is always empty.
    root.set(ModelField.VERSION, "I", _SCHEMA_VERSION)
    for index in range(len(graphs)):
        name = f"subgraph_{index}" if index else "main"
        subgraph = Table(children={SubgraphField.NAME: Vector.from_text(name)})
        root.editable_tables(ModelField.SUBGRAPHS).append(subgraph)
    for name, index in (signatures or {}).items():
        signature = _make_signature(name, index, graphs[index])
        root.editable_tables(ModelField.SIGNATURES).append(signature)
    editor = FileEditor(memoryview(b""), root)
    editor.update_subgraphs([_EMPTY_GRAPH] * len(graphs), graphs)
    return editor.rewrite(identifier)


def _make_signature(name: str, subgraph_index: int, graph: Graph) -> Table:
    """Return a SignatureDef table that exposes a subgraph's inputs and outputs by their names."""
    signature = Table(children={SignatureField.NAME: Vector.from_text(name)})
    sides = {SignatureField.INPUTS: graph.inputs, SignatureField.OUTPUTS: graph.outputs}
    for slot, indices in sides.items():
        entries = signature.editable_tables(slot)
        for index in dict.fromkeys(indices):  # A tensor that is listed twice gets one entry.
            entry = Table(children={EntryField.NAME: Vector.from_text(graph.names(index)[0])})
            entries.append(entry.set(EntryField.INDEX, "I", index))
    return signature.set(SignatureField.SUBGRAPH, "I", subgraph_index)
