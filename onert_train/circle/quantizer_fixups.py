"""Fix-ups to a TFLite file before and after it goes through Google's LiteRT quantizer."""

from . import schema
from .attachments import append_zip, read_attachments
from .flatbuffer import Table, Vector, parse
from .positional_metadata import POSITIONAL_ENTRY_NAMES
from .reader import read_builtin_code
from .schema import (
    EntryField,
    ModelField,
    OperatorCodeField,
    OperatorField,
    SubgraphField,
    TensorField,
)
from .versions import MIN_RUNTIME_ENTRY
from .writer import serialize_with_inline_buffers


def prepare_for_quantizer(data: memoryview) -> tuple[bytes, list[list[str]]]:
    """Return the file in the form that the quantizer needs, and each subgraph's tensor names.

    The quantizer identifies tensors by name, so names are made unique. It also reads only the
    newer of an operator's two code fields, so that one is filled in.
    """
    root = parse(data, schema.MODEL_SPEC)
    for opcode in root.tables(ModelField.OPERATOR_CODES):
        opcode.set(OperatorCodeField.CODE, "i", read_builtin_code(opcode))
    used_names: set[str] = set()
    names_by_subgraph = []
    for subgraph in root.tables(ModelField.SUBGRAPHS):
        names = []
        for tensor in subgraph.tables(SubgraphField.TENSORS):
            name = tensor.text(TensorField.NAME) or "tensor"
            while name in used_names:
                name = f"{name}/{len(used_names)}"
            used_names.add(name)
            names.append(name)
            tensor.children[TensorField.NAME] = Vector.from_text(name)
        names_by_subgraph.append(names)
    return b"".join(serialize_with_inline_buffers(data, root)), names_by_subgraph


def restore_after_quantizer(quantized: memoryview, original: memoryview) -> bytes:
    """Return the quantizer's result with what it lost of the original file.

    That is the names of inputs and outputs, dynamic dimensions and attachments. Metadata that
    quantization has made wrong is removed.
    """
    root = parse(quantized, schema.MODEL_SPEC)
    originals = parse(original, schema.MODEL_SPEC).tables(ModelField.SUBGRAPHS)
    for new, old in zip(root.tables(ModelField.SUBGRAPHS), originals, strict=True):
        _restore_io_names(new, old)
        _restore_dynamic_dimensions(new, len(old.tables(SubgraphField.TENSORS)))
    stale_names = {*POSITIONAL_ENTRY_NAMES, MIN_RUNTIME_ENTRY}
    entries = root.editable_tables(ModelField.METADATA)
    entries[:] = [entry for entry in entries if entry.text(EntryField.NAME) not in stale_names]
    chunks = serialize_with_inline_buffers(quantized, root)
    return b"".join(append_zip(chunks, read_attachments(original)))


def _restore_io_names(subgraph: Table, original: Table) -> None:
    """Give each input and output its original name; the tensor that had it gets a suffix.

    The quantizer may add a float input or output beside the original, which keeps its index.
    """
    tensors = subgraph.tables(SubgraphField.TENSORS)
    original_tensors = original.tables(SubgraphField.TENSORS)
    for slot in SubgraphField.INPUTS, SubgraphField.OUTPUTS:
        pairs = zip(subgraph.numbers(slot), original.numbers(slot), strict=True)
        for new_index, old_index in pairs:
            name = original_tensors[old_index].text(TensorField.NAME)
            tensors[old_index].children[TensorField.NAME] = Vector.from_text(f"{name}/quantized")
            tensors[new_index].children[TensorField.NAME] = Vector.from_text(name)


def _restore_dynamic_dimensions(subgraph: Table, num_original_tensors: int) -> None:
    """Give the output of each inserted (de)quantize operator the shape signature of its input."""
    tensors = subgraph.tables(SubgraphField.TENSORS)
    for operator in subgraph.tables(SubgraphField.OPERATORS):
        inputs = operator.numbers(OperatorField.INPUTS)
        for output in operator.numbers(OperatorField.OUTPUTS):
            if output < num_original_tensors:
                continue
            if signature := tensors[inputs[0]].vector(TensorField.SHAPE_SIGNATURE):
                tensors[output].children[TensorField.SHAPE_SIGNATURE] = signature
