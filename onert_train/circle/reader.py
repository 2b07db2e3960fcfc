"""Reads a circle or TFLite file, trusting nothing in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ..errors import ModelError
from ..graph.ir import Graph, Operation
from ..graph.linking import Linked, link
from ..graph.ops import rule_of
from ..kernels.arrays import Array
from . import schema
from .custom_options import read_custom_options
from .options import read_options
from .readings import as_run
from .tensors import buffer_at, read_tensor, with_blocks
from .tree import LimitError, Table, Vector, parse


@dataclass(frozen=True, eq=False)
class ModelFile:
    data: memoryview
    linked: Linked
    metadata: dict[str, Array]  # The bytes of each entry.
    warnings: Sequence[str] = ()

    @property
    def identifier(self) -> bytes:
        return bytes(self.data[4:8])

    @property
    def graph(self) -> Graph:
        """All subgraphs, from the usual entry."""
        return self.linked.graph

    @property
    def subgraphs(self) -> Sequence[Graph]:
        """Each with its own indices, which in the first are the graph's."""
        return self.linked.subgraphs


def read_model(data: memoryview) -> ModelFile:
    if bytes(data[4:8]) not in (schema.CIRCLE, schema.TFLITE):
        raise ModelError("it is not a circle or TFLite model (bytes 4 to 7 are not CIR0 or TFL3)")
    try:
        root = parse(data, schema.MODEL)
        buffers = [buffer_content(data, table) for table in root.tables(schema.Model.BUFFERS)]
    except LimitError:
        raise
    except ModelError as error:
        raise ModelError(f"it is damaged or cut short: {error}") from None
    subgraphs = root.tables(schema.Model.SUBGRAPHS)
    if not subgraphs:
        raise ModelError("it has no graph")
    metadata = {
        entry.text(schema.Entry.NAME): buffer_at(
            buffers, entry.get(schema.Entry.INDEX, "I"), "metadata"
        )
        for entry in root.tables(schema.Model.METADATA)
    }
    signatures = root.tables(schema.Model.SIGNATURES)
    entries = {
        table.text(schema.Signature.NAME): table.get(schema.Signature.SUBGRAPH, "I")
        for table in signatures
    }
    aliases = defaultdict[int, dict[int, str]](dict)
    for signature, side in product(signatures, (schema.Signature.INPUTS, schema.Signature.OUTPUTS)):
        aliases[signature.get(schema.Signature.SUBGRAPH, "I")].update(
            (entry.get(schema.Entry.INDEX, "I"), entry.text(schema.Entry.NAME))
            for entry in signature.tables(side)
        )
    graphs, warnings, codes = [], list[str](), root.tables(schema.Model.OPERATOR_CODES)
    scales = dict[int, Array]()
    for number, table in enumerate(subgraphs):
        try:
            graph = _read_graph(data, table, codes, buffers, scales)
        except ModelError as error:
            raise ModelError(f"in subgraph {number}, " * bool(number) + str(error)) from None
        graph, own = as_run(replace(graph, aliases=aliases[number]), bytes(data[4:8]))
        graphs.append(graph)
        warnings += (text + f" That is in subgraph {number}." * bool(number) for text in own)
    return ModelFile(data, link(graphs, entries), metadata, warnings)


def buffer_content(data: memoryview, buffer: Table) -> Vector:
    """Its bytes, which in a model over 2 GB lie behind the flatbuffer."""
    offset, size = buffer.get(schema.Buffer.OFFSET, "Q"), buffer.get(schema.Buffer.SIZE, "Q")
    if offset <= 1:
        return buffer.vector(schema.Buffer.DATA) or Vector(np.zeros(0, np.uint8))
    if offset + size > len(data):
        raise ModelError("a buffer lies outside the file")
    return Vector(np.frombuffer(data, np.uint8, size, offset), offset)


def _read_graph(
    data: memoryview,
    subgraph: Table,
    codes: list[Table],
    buffers: list[Vector],
    scales: dict[int, Array],
) -> Graph:
    tables = subgraph.tables(schema.Subgraph.TENSORS)
    operators = subgraph.tables(schema.Subgraph.OPERATORS)
    inputs = subgraph.numbers(schema.Subgraph.INPUTS)
    outputs = subgraph.numbers(schema.Subgraph.OUTPUTS)
    operations = tuple(_read_operation(data, i, table, codes) for i, table in enumerate(operators))
    of_layers = {op.input(slot) for op in operations for slot in rule_of(op).layer_slots[1:]}
    tensors = []
    for index, table in enumerate(tables):
        try:
            tensors.append(read_tensor(table, buffers, index in of_layers))
        except ModelError as error:
            raise ModelError(
                f"tensor %{index} '{table.text(schema.Tensor.NAME)}' {error}"
            ) from None
    for index in set(inputs).intersection(range(len(tensors))):
        tensors[index] = replace(tensors[index], data=None, positions=None)
    tensors = with_blocks(tables, tensors, bytes(data[4:8]), scales)
    return Graph(tuple(tensors), operations, inputs, outputs)


def operator_number(code: Table) -> int:
    wide = code.get(schema.OperatorCode.CODE, "i")
    return int(wide if wide >= 127 else code.get(schema.OperatorCode.DEPRECATED_CODE, "b") or wide)


def operator_kind(code: Table) -> str:
    number = operator_number(code)
    return schema.OPERATOR_NAMES.get(number, f"OPERATOR_{number}")


def large_options(data: memoryview, operator: Table) -> memoryview | None:
    """Custom options that lie behind the flatbuffer."""
    if (start := operator.get(schema.Operator.LARGE_OPTIONS_OFFSET, "Q")) <= 1:
        return None
    return data[start : start + operator.get(schema.Operator.LARGE_OPTIONS_SIZE, "Q")]


def _read_operation(data: memoryview, index: int, table: Table, codes: list[Table]) -> Operation:
    position = table.get(schema.Operator.OPCODE_INDEX, "I")
    if position >= len(codes):
        raise ModelError(f"operator {index} has code {position}, but there are {len(codes)}")
    kind = operator_kind(codes[position])
    options = read_options(data, kind, table)
    if kind == "CUSTOM":
        code = codes[position].text(schema.OperatorCode.CUSTOM_CODE)
        content = large_options(data, table) or table.array(schema.Operator.CUSTOM_OPTIONS).data
        options = read_custom_options(code, content)
    inputs, outputs = table.numbers(schema.Operator.INPUTS), table.numbers(schema.Operator.OUTPUTS)
    return Operation(index, kind, inputs, outputs, options)
