"""Removes from a file the tensors, buffers and operator codes that an edit has left unused.

On a microcontroller each of them costs flash, and each tensor costs RAM too.
"""

from collections.abc import Mapping

from ..graph.ir import Graph
from . import schema
from .attachments import append_zip, read_attachments
from .flatbuffer import Chunk, Table, Vector, parse
from .reader import ModelFile
from .schema import (
    EntryField,
    ModelField,
    OperatorField,
    QuantizationField,
    SignatureField,
    SubgraphField,
    TensorField,
)
from .writer import serialize_with_inline_buffers, write_model

_OPERATOR_TENSOR_SLOTS = (OperatorField.INPUTS, OperatorField.OUTPUTS, OperatorField.INTERMEDIATES)
_SUBGRAPH_TENSOR_SLOTS = (SubgraphField.INPUTS, SubgraphField.OUTPUTS)
_ENTRIES_BY_TENSOR = ("OfflineMemoryAllocation", "ONE_execution_plan_table")


def compact(data: bytes) -> bytes:
    """Return the file without what it does not use. Tensors get new indices."""
    view = memoryview(data)
    chunks = _serialize_compacted(view, parse(view, schema.MODEL_SPEC))
    return b"".join(append_zip(chunks, read_attachments(view)))


def write_excerpt(source: ModelFile, subgraph: Graph) -> bytes:
    """Return a file with a part of the only subgraph, and without signatures or metadata."""
    view = memoryview(b"".join(write_model(source, [subgraph])))
    root = parse(view, schema.MODEL_SPEC)
    for slot in ModelField.SIGNATURES, ModelField.METADATA, ModelField.METADATA_BUFFER:
        root.children.pop(slot, None)
    return b"".join(_serialize_compacted(view, root))


def _serialize_compacted(data: memoryview, root: Table) -> list[Chunk]:
    for position, subgraph in enumerate(root.tables(ModelField.SUBGRAPHS)):
        new_indices = _remove_unused_tensors(subgraph)
        for signature in root.tables(ModelField.SIGNATURES):
            if signature.get(SignatureField.SUBGRAPH, "I") == position:
                _renumber_signature(signature, new_indices)
    entries = root.editable_tables(ModelField.METADATA)
    entries[:] = [e for e in entries if e.text(EntryField.NAME) not in _ENTRIES_BY_TENSOR]
    _empty_unused_buffers(root)
    _remove_unused_opcodes(root)
    return serialize_with_inline_buffers(data, root)


def _remove_unused_tensors(subgraph: Table) -> dict[int, int]:
    """Remove a subgraph's unused tensors, and return the new index of each of the others."""
    tensors = subgraph.tables(SubgraphField.TENSORS)
    references = [(subgraph, int(slot)) for slot in _SUBGRAPH_TENSOR_SLOTS]
    for operator in subgraph.tables(SubgraphField.OPERATORS):
        references += [(operator, slot) for slot in _OPERATOR_TENSOR_SLOTS]
    used = {index for table, slot in references for index in table.numbers(slot) if index >= 0}
    # Blockwise quantization refers to further tensors by index.
    if any(
        t.table_or_empty(TensorField.QUANTIZATION).table(QuantizationField.DETAILS) for t in tensors
    ):
        used = set(range(len(tensors)))
    new_indices = {old: new for new, old in enumerate(sorted(used))}
    subgraph.children[SubgraphField.TENSORS] = [tensors[index] for index in new_indices]
    for table, slot in references:
        if indices := table.numbers(slot):
            renumbered = [new_indices.get(index, index) for index in indices]
            table.children[slot] = Vector.from_values(renumbered, schema.INTS)
    return new_indices


def _renumber_signature(signature: Table, new_indices: Mapping[int, int]) -> None:
    for slot in SignatureField.INPUTS, SignatureField.OUTPUTS:
        for entry in signature.tables(slot):
            entry.set(EntryField.INDEX, "I", new_indices[entry.get(EntryField.INDEX, "I")])


def _empty_unused_buffers(root: Table) -> None:
    used = set(root.numbers(ModelField.METADATA_BUFFER))
    used.update(entry.get(EntryField.INDEX, "I") for entry in root.tables(ModelField.METADATA))
    for subgraph in root.tables(ModelField.SUBGRAPHS):
        used.update(t.get(TensorField.BUFFER, "I") for t in subgraph.tables(SubgraphField.TENSORS))
    buffers = root.editable_tables(ModelField.BUFFERS)
    buffers[:] = [buffer if index in used else Table() for index, buffer in enumerate(buffers)]


def _remove_unused_opcodes(root: Table) -> None:
    operators = [
        operator
        for subgraph in root.tables(ModelField.SUBGRAPHS)
        for operator in subgraph.tables(SubgraphField.OPERATORS)
    ]
    old_indices = [operator.get(OperatorField.OPCODE_INDEX, "I") for operator in operators]
    used = sorted(set(old_indices))
    opcodes = root.editable_tables(ModelField.OPERATOR_CODES)
    opcodes[:] = [opcodes[index] for index in used]
    for operator, index in zip(operators, old_indices, strict=True):
        operator.set(OperatorField.OPCODE_INDEX, "I", used.index(index))
