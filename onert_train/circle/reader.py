"""Reading of a circle or TFLite file into graphs. The file is treated as untrusted input.

A *signature* is a named entry point: a subgraph, with names for its inputs and outputs. A `Table`
is a parsed FlatBuffers table, whose `get` takes a field and a `struct` format.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import ModelError
from ..graph.inlining import InlinedGraph, inline_subgraphs
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..kernels.arrays import Array
from . import schema
from .custom_options import decode_custom_options
from .flatbuffer import LimitError, Table, Vector, parse
from .options import read_options
from .runtime_quirks import apply_runtime_quirks
from .schema import (
    BufferField,
    EntryField,
    ModelField,
    OperatorCodeField,
    OperatorField,
    SignatureField,
    SubgraphField,
    TensorField,
)
from .tensors import attach_blockwise_scales, get_buffer, read_tensor


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A parsed model file. Its weights and metadata are views of `data`, the file's bytes."""

    data: memoryview
    linked: InlinedGraph  # The subgraphs, and the one graph that they were inlined into.
    metadata: dict[str, Array]  # The bytes of each metadata entry, by name.
    warnings: Sequence[str] = ()

    @property
    def identifier(self) -> bytes:
        """The file's format: `schema.CIRCLE` or `schema.TFLITE`."""
        return schema.read_identifier(self.data)

    @property
    def graph(self) -> Graph:
        """All subgraphs joined into one graph, with the default signature's inputs and outputs."""
        return self.linked.graph

    @property
    def subgraphs(self) -> Sequence[Graph]:
        """The subgraphs with the file's indices. The first keeps its indices in `graph` too."""
        return self.linked.subgraphs


def read_model(data: memoryview) -> ModelFile:
    """Parse a model file. Raise `ModelError` if it is damaged or exceeds a limit."""
    identifier = schema.read_identifier(data)
    if identifier not in (schema.CIRCLE, schema.TFLITE):
        raise ModelError("it is not a circle or TFLite model (bytes 4 to 7 are not CIR0 or TFL3)")
    try:
        root = parse(data, schema.MODEL_SPEC)
        buffers = [read_buffer(data, table) for table in root.tables(ModelField.BUFFERS)]
    except LimitError:
        raise
    except ModelError as error:
        raise ModelError(f"it is damaged or cut short: {error}") from None
    subgraph_tables = root.tables(ModelField.SUBGRAPHS)
    if not subgraph_tables:
        raise ModelError("it has no graph")

    metadata = {}
    for entry in root.tables(ModelField.METADATA):
        buffer_index = entry.get(EntryField.INDEX, "I")
        metadata[entry.text(EntryField.NAME)] = get_buffer(buffers, buffer_index, "metadata")
    signatures, aliases = _read_signatures(root)

    opcodes = root.tables(ModelField.OPERATOR_CODES)
    block_scale_cache: dict[int, Array] = {}
    graphs = []
    warnings = []
    for index, table in enumerate(subgraph_tables):
        try:
            graph = _read_subgraph(data, table, opcodes, buffers, block_scale_cache)
        except ModelError as error:
            location = f"in subgraph {index}, " if index else ""
            raise ModelError(f"{location}{error}") from None
        graph, messages = apply_runtime_quirks(replace(graph, aliases=aliases[index]), identifier)
        graphs.append(graph)
        location = f" That is in subgraph {index}." if index else ""
        warnings += [message + location for message in messages]
    return ModelFile(data, inline_subgraphs(graphs, signatures), metadata, warnings)


def _read_signatures(root: Table) -> tuple[dict[str, int], defaultdict[int, dict[int, str]]]:
    """Return each signature's subgraph, and by subgraph the names that signatures give tensors."""
    signatures = {}
    aliases: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for table in root.tables(ModelField.SIGNATURES):
        subgraph = table.get(SignatureField.SUBGRAPH, "I")
        signatures[table.text(SignatureField.NAME)] = subgraph
        for entry in table.tables(SignatureField.INPUTS) + table.tables(SignatureField.OUTPUTS):
            aliases[subgraph][entry.get(EntryField.INDEX, "I")] = entry.text(EntryField.NAME)
    return signatures, aliases


def read_buffer(data: memoryview, buffer: Table) -> Vector:
    """Return the bytes of a Buffer table. In a model over 2 GB they come after the flatbuffer."""
    offset = buffer.get(BufferField.OFFSET, "Q")
    size = buffer.get(BufferField.SIZE, "Q")
    if offset <= schema.PLACEHOLDER_OFFSET:
        return buffer.vector(BufferField.DATA) or Vector(np.zeros(0, np.uint8))
    if offset + size > len(data):
        raise ModelError("a buffer lies outside the file")
    return Vector(np.frombuffer(data, np.uint8, size, offset), offset)


def _read_subgraph(
    data: memoryview,
    subgraph: Table,
    opcodes: list[Table],
    buffers: list[Vector],
    block_scale_cache: dict[int, Array],
) -> Graph:
    """Return a SubGraph table as a graph. Its tensor indices are not validated yet."""
    inputs = subgraph.numbers(SubgraphField.INPUTS)
    outputs = subgraph.numbers(SubgraphField.OUTPUTS)
    operations = tuple(
        _read_operation(data, index, table, opcodes)
        for index, table in enumerate(subgraph.tables(SubgraphField.OPERATORS))
    )
    # The first of a layer's slots is its input; the others are its weights and bias.
    layer_parameters = {
        op.input(slot) for op in operations for slot in get_op_def(op).layer_slots[1:]
    }
    tensor_tables = subgraph.tables(SubgraphField.TENSORS)
    tensors = []
    for index, table in enumerate(tensor_tables):
        try:
            tensors.append(read_tensor(table, buffers, index in layer_parameters))
        except ModelError as error:
            raise ModelError(f"tensor %{index} '{table.text(TensorField.NAME)}' {error}") from None
    for index in inputs:  # An input is never a constant, even if it has a buffer.
        if 0 <= index < len(tensors):
            tensors[index] = replace(tensors[index], data=None, positions=None)
    identifier = schema.read_identifier(data)
    tensors = attach_blockwise_scales(tensor_tables, tensors, identifier, block_scale_cache)
    return Graph(tuple(tensors), operations, inputs, outputs)


def read_builtin_code(opcode: Table) -> int:
    """Return the BuiltinOperator value of an OperatorCode table, from either of its two fields."""
    code = int(opcode.get(OperatorCodeField.CODE, "i"))
    if code >= schema.MAX_DEPRECATED_CODE:
        return code
    return int(opcode.get(OperatorCodeField.DEPRECATED_CODE, "b")) or code


def read_operator_kind(opcode: Table) -> str:
    """Return the operator's name, such as "CONV_2D", for an OperatorCode table."""
    code = read_builtin_code(opcode)
    return schema.OPERATOR_NAMES.get(code, f"OPERATOR_{code}")


def read_large_options(data: memoryview, operator: Table) -> memoryview | None:
    """Return an operator's custom options if they are stored after the flatbuffer."""
    start = operator.get(OperatorField.LARGE_OPTIONS_OFFSET, "Q")
    if start <= schema.PLACEHOLDER_OFFSET:
        return None
    return data[start : start + operator.get(OperatorField.LARGE_OPTIONS_SIZE, "Q")]


def _read_operation(data: memoryview, index: int, table: Table, opcodes: list[Table]) -> Operation:
    opcode_index = table.get(OperatorField.OPCODE_INDEX, "I")
    if opcode_index >= len(opcodes):
        raise ModelError(f"operator {index} has code {opcode_index}, but there are {len(opcodes)}")
    opcode = opcodes[opcode_index]
    kind = read_operator_kind(opcode)
    options = read_options(data, kind, table)
    if kind == "CUSTOM":
        content = read_large_options(data, table) or table.array(OperatorField.CUSTOM_OPTIONS).data
        options = decode_custom_options(opcode.text(OperatorCodeField.CUSTOM_CODE), content)
    inputs = table.numbers(OperatorField.INPUTS)
    outputs = table.numbers(OperatorField.OUTPUTS)
    return Operation(index, kind, inputs, outputs, options)
