"""Fix-ups to a TFLite file before and after it goes through Google's LiteRT quantizer."""

from collections.abc import Sequence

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
from .writer import serialize_with_inline_buffers

_FLOAT32 = 0  # The schema's code for that tensor type.


def prepare_for_quantizer(data: memoryview) -> tuple[bytes, list[list[str]]]:
    """Return the file in the form that the quantizer needs, and each subgraph's tensor names.

    The quantizer identifies tensors by name, so names are made unique. It also reads only the
    newer of an operator's two code fields, so that one is filled in. And it leaves a result that
    nothing reads in float, which an integer operator cannot write, so those become outputs.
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
        _set_outputs(subgraph, [*subgraph.numbers(SubgraphField.OUTPUTS), *_find_unread(subgraph)])
    return b"".join(serialize_with_inline_buffers(data, root)), names_by_subgraph


def _find_unread(subgraph: Table) -> list[int]:
    """Return the float32 results of operators that are neither read nor outputs."""
    tensors = subgraph.tables(SubgraphField.TENSORS)
    operators = subgraph.tables(SubgraphField.OPERATORS)
    read = {index for operator in operators for index in operator.numbers(OperatorField.INPUTS)}
    read.update(subgraph.numbers(SubgraphField.OUTPUTS))
    return [
        index
        for operator in operators
        for index in operator.numbers(OperatorField.OUTPUTS)
        if index not in read and tensors[index].get(TensorField.TYPE, "b") == _FLOAT32
    ]


def _set_outputs(subgraph: Table, outputs: Sequence[int]) -> None:
    subgraph.children[SubgraphField.OUTPUTS] = Vector.from_values(outputs, schema.INTS)


def restore_after_quantizer(quantized: memoryview, original: memoryview) -> bytes:
    """Return the quantizer's result with what it lost of the original file.

    That is the names of inputs and outputs, dynamic dimensions and attachments. Metadata that
    quantization has made wrong is removed.
    """
    root = parse(quantized, schema.MODEL_SPEC)
    originals = parse(original, schema.MODEL_SPEC).tables(ModelField.SUBGRAPHS)
    for new, old in zip(root.tables(ModelField.SUBGRAPHS), originals, strict=True):
        output_count = len(old.numbers(SubgraphField.OUTPUTS))
        _set_outputs(new, new.numbers(SubgraphField.OUTPUTS)[:output_count])
        _restore_io_names(new, old)
        _restore_dynamic_dimensions(new, len(old.tables(SubgraphField.TENSORS)))
    stale_names = POSITIONAL_ENTRY_NAMES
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
