"""Reads a circle or TFLite file, trusting nothing in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import ModelError
from ..graph.ir import Graph, Operation, Quantization, Tensor, show
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.ops import rule_of
from ..kernels.arrays import Array
from . import schema
from .options import read_options
from .readings import as_run
from .sparsity import sparse_positions
from .tree import LimitError, Table, Vector, parse


@dataclass(frozen=True, eq=False)
class ModelFile:
    data: memoryview
    graph: Graph  # The first subgraph.
    metadata: dict[str, Array]  # The bytes of each entry.
    subgraph_count: int
    warnings: Sequence[str] = ()

    @property
    def identifier(self) -> bytes:
        return bytes(self.data[4:8])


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
        entry.text(schema.Entry.NAME): _buffer(
            buffers, entry.get(schema.Entry.INDEX, "I"), "metadata"
        )
        for entry in root.tables(schema.Model.METADATA)
    }
    graph, warnings = as_run(_read_graph(data, root, buffers), bytes(data[4:8]))
    return ModelFile(data, graph, metadata, len(subgraphs), warnings)


def buffer_content(data: memoryview, buffer: Table) -> Vector:
    """Its bytes, which in a model over 2 GB lie behind the flatbuffer."""
    offset, size = buffer.get(schema.Buffer.OFFSET, "Q"), buffer.get(schema.Buffer.SIZE, "Q")
    if offset <= 1:
        return buffer.vector(schema.Buffer.DATA) or Vector(np.zeros(0, np.uint8))
    if offset + size > len(data):
        raise ModelError("a buffer lies outside the file")
    return Vector(np.frombuffer(data, np.uint8, size, offset), offset)


def _buffer(buffers: list[Vector], index: int, owner: str) -> Array:
    if index >= max(1, len(buffers)):
        raise ModelError(f"{owner} refers to buffer {index}, but there are {len(buffers)}")
    return buffers[index].array if buffers else np.zeros(0, np.uint8)


def _read_graph(data: memoryview, root: Table, buffers: list[Vector]) -> Graph:
    subgraph = root.tables(schema.Model.SUBGRAPHS)[0]
    tables = subgraph.tables(schema.Subgraph.TENSORS)
    operators = subgraph.tables(schema.Subgraph.OPERATORS)
    inputs = subgraph.numbers(schema.Subgraph.INPUTS)
    outputs = subgraph.numbers(schema.Subgraph.OUTPUTS)
    codes = root.tables(schema.Model.OPERATOR_CODES)
    operations = tuple(_read_operation(data, i, table, codes) for i, table in enumerate(operators))
    of_layers = {op.input(slot) for op in operations for slot in rule_of(op).layer_slots[1:]}
    tensors = []
    for index, table in enumerate(tables):
        try:
            tensors.append(_read_tensor(table, buffers, index in of_layers))
        except ModelError as error:
            raise ModelError(
                f"tensor %{index} '{table.text(schema.Tensor.NAME)}' {error}"
            ) from None
    for index in set(inputs).intersection(range(len(tensors))):
        tensors[index] = replace(tensors[index], data=None, positions=None)
    aliases = {
        entry.get(schema.Entry.INDEX, "I"): entry.text(schema.Entry.NAME)
        for signature in root.tables(schema.Model.SIGNATURES)
        if signature.get(schema.Signature.SUBGRAPH, "I") == 0
        for side in (schema.Signature.INPUTS, schema.Signature.OUTPUTS)
        for entry in signature.tables(side)
    }
    return Graph(tuple(tensors), operations, inputs, outputs, aliases)


def operator_kind(code: Table) -> str:
    wide = code.get(schema.OperatorCode.CODE, "i")
    number = wide if wide >= 127 else code.get(schema.OperatorCode.DEPRECATED_CODE, "b") or wide
    return schema.OPERATOR_NAMES.get(number, f"OPERATOR_{number}")


def _read_operation(data: memoryview, index: int, table: Table, codes: list[Table]) -> Operation:
    position = table.get(schema.Operator.OPCODE_INDEX, "I")
    if position >= len(codes):
        raise ModelError(f"operator {index} has code {position}, but there are {len(codes)}")
    kind = operator_kind(codes[position])
    options = read_options(data, kind, table)
    if kind == "CUSTOM":
        options = {"code": codes[position].text(schema.OperatorCode.CUSTOM_CODE)}
    inputs, outputs = table.numbers(schema.Operator.INPUTS), table.numbers(schema.Operator.OUTPUTS)
    return Operation(index, kind, inputs, outputs, options)


def _read_tensor(table: Table, buffers: list[Vector], is_of_layer: bool) -> Tensor:
    if len(table.array(schema.Tensor.SHAPE)) > MAX_RANK:
        raise ModelError(
            f"has rank {len(table.array(schema.Tensor.SHAPE))}; the limit is {MAX_RANK}"
        )
    content = _buffer(buffers, table.get(schema.Tensor.BUFFER, "I"), "it")
    shape = table.numbers(schema.Tensor.SHAPE)
    signature = table.numbers(schema.Tensor.SIGNATURE)[: MAX_RANK + 1] or None
    if -1 in shape and not content.size:  # Some writers leave open sizes in the shape itself.
        shape, signature = tuple(abs(n) if n == -1 else n for n in shape), signature or shape
    if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ModelError(f"has the shape {show(shape)}; the limit is {MAX_ELEMENTS:,} elements")
    code = table.get(schema.Tensor.TYPE, "b")
    tensor = Tensor(
        table.text(schema.Tensor.NAME),
        shape,
        schema.DTYPES.get(code, np.dtype(np.uint8)),
        signature=signature,
        variable=bool(table.get(schema.Tensor.IS_VARIABLE, "B")),
    )
    parameters = table.table(schema.Tensor.QUANTIZATION) or Table()
    if code not in schema.DTYPES:
        name = schema.TYPE_NAMES.get(code, code)
        return replace(tensor, unreadable=f"has the type {name}, which is not supported")
    if any(table.scalars.get(schema.Tensor.ELSEWHERE, b"")[:4]):
        return replace(tensor, unreadable="is compressed or stored in another file")
    if parameters.get(schema.Quantization.DETAILS_TYPE, "B"):
        return replace(tensor, unreadable="has a blockwise or custom quantization")
    grid = _read_quantization(parameters, tensor, is_of_layer and bool(content.size))
    tensor = replace(tensor, quantization=grid)
    sparsity = table.table(schema.Tensor.SPARSITY)
    if not content.size and not sparsity:
        return tensor
    positions = sparse_positions(sparsity, shape) if sparsity else None
    count = tensor.size if positions is None else len(positions)
    if content.size != count * tensor.dtype.itemsize:
        raise ModelError(
            f"needs {count * tensor.dtype.itemsize} bytes for {tensor.dtype} {show(shape)}, "
            f"but its buffer has {content.size}"
        )
    values = content.view(tensor.dtype)
    return replace(tensor, data=values if sparsity else values.reshape(shape), positions=positions)


def _read_quantization(table: Table, tensor: Tensor, is_weights: bool) -> Quantization | None:
    """Converters give a filter of zeros the scale 0. Elsewhere, that stands for no scale at all."""
    scale = np.array(table.array(schema.Quantization.SCALE), np.float32)
    may_vanish = scale.size > 1 or is_weights
    if tensor.dtype.kind not in "iu" or not (scale.size if is_weights else scale.any()):
        return None
    zero_point = np.array(table.array(schema.Quantization.ZERO_POINT), np.int64)
    if zero_point.size <= 1:
        zero_point = np.resize(zero_point, scale.size)
    axis = 0 if len(tensor.shape) == 1 else table.get(schema.Quantization.DIMENSION, "i")
    if scale.size > 1 and not (0 <= axis < len(tensor.shape) and tensor.shape[axis] == scale.size):
        raise ModelError(f"has {scale.size} scales for axis {axis} of {show(tensor.shape)}")
    least = 0 if may_vanish else np.finfo(np.float32).tiny
    if not (usable := (scale >= least) & (scale < 1e30)).all():
        raise ModelError(f"has the quantization scale {scale[~usable][0]}")
    limits = np.iinfo(tensor.dtype)
    if (
        zero_point.size != scale.size
        or zero_point.min() < limits.min
        or zero_point.max() > limits.max
    ):
        raise ModelError(f"has zero points that do not fit its scales or the type {tensor.dtype}")
    return Quantization(scale, zero_point, axis)
