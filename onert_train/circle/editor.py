"""`FileEditor`, which applies the differences between two sets of graphs to a file's tables.

A `Table` is a parsed FlatBuffers table. A *slot* is the index of one of its fields, and codes such
as "I" are `struct` formats. A *buffer* holds the bytes of a constant or of a metadata entry.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ModelError
from ..graph.ir import Graph, Operation, Quantization, Tensor
from ..graph.ops.base import OpVersion
from ..kernels.arrays import Array
from . import schema
from .custom_options import encode_custom_options
from .flatbuffer import Chunk, Table, Vector, serialize
from .options import write_options
from .reader import read_buffer, read_large_options, read_operator_kind
from .schema import (
    BlockwiseField,
    BufferField,
    EntryField,
    ModelField,
    OperatorCodeField,
    OperatorField,
    QuantizationField,
    SubgraphField,
    TensorField,
)
from .versions import find_required_versions, find_version_increases

_MAX_INLINE_BYTES = 2**31 - 2**24  # A flatbuffer holds 2 GB, and the tables need some of that.
_BUILTIN_CODES = {name: code for code, name in schema.OPERATOR_NAMES.items()}
_TYPE_CODES = {name.lower(): code for code, name in schema.TYPE_NAMES.items()}


class _BufferUpdate(NamedTuple):
    """New data for tensors that shared a buffer and got the same values, so they still share."""

    content: Array
    tensor_tables: list[Table]


class _TrailingData(NamedTuple):
    """Bytes to store after the flatbuffer, and the field that must hold their file offset."""

    table: Table
    offset_slot: int
    content: Array


class FileEditor:
    """Edits the parsed tables of a model file, and produces the new file.

    Every edit is made in the tables. An edit that keeps the file's layout is also recorded as a
    patch of the original bytes; any other sets `needs_rewrite`. After editing, call `rewrite` if
    that is set, and otherwise `patch`.
    """

    def __init__(self, data: memoryview, root: Table) -> None:
        """Start editing `root`, the tables that were parsed from the file `data`."""
        self.needs_rewrite = False
        self._data = data
        self._root = root
        self._buffer_tables = root.editable_tables(ModelField.BUFFERS)
        self._buffers = [read_buffer(data, table) for table in self._buffer_tables]
        self._patches: dict[int, Array] = {}  # New bytes, by file offset.
        # Updates wait until all tensors are seen, because tensors may share a buffer or scales.
        self._buffer_updates: dict[tuple[int, int], _BufferUpdate] = {}
        self._scale_updates: defaultdict[int, list[Array]] = defaultdict(list)  # By file offset.

        # Count what is shared. It can be overwritten in place only if all users get equal data.
        self._buffer_users: Counter[int] = Counter()  # Tensors and metadata, by buffer index.
        self._scale_users: Counter[int] = Counter()  # Tensors, by the file offset of their scales.
        self._buffers_at_offset = Counter(
            buffer.position for buffer in self._buffers if buffer.array.size
        )
        for subgraph in root.tables(ModelField.SUBGRAPHS):
            for table in subgraph.tables(SubgraphField.TENSORS):
                self._buffer_users[table.get(TensorField.BUFFER, "I")] += 1
                parameters = table.table(TensorField.QUANTIZATION)
                if parameters and (scales := parameters.vector(QuantizationField.SCALE)):
                    self._scale_users[scales.position] += 1
        for entry in root.tables(ModelField.METADATA):
            self._buffer_users[entry.get(EntryField.INDEX, "I")] += 1

    def update_subgraphs(self, old: Sequence[Graph], new: Sequence[Graph]) -> list[OpVersion]:
        """Change the file's subgraphs from `old` to `new`; return the raised operator versions."""
        versions: list[OpVersion] = []
        subgraphs = self._root.tables(ModelField.SUBGRAPHS)
        for subgraph, old_graph, new_graph in zip(subgraphs, old, new, strict=True):
            if new_graph is not old_graph:
                self._update_subgraph(subgraph, old_graph, new_graph)
                increases = find_version_increases(old_graph, new_graph)
                self._raise_versions(subgraph, increases)
                versions += increases.values()
        self._apply_buffer_updates()
        self._apply_scale_updates()
        return versions

    def raise_all_versions(self, graphs: Sequence[Graph]) -> list[OpVersion]:
        """Raise each operator of the file's own `graphs` to the version it needs; return those."""
        versions: list[OpVersion] = []
        for subgraph, graph in zip(self._root.tables(ModelField.SUBGRAPHS), graphs, strict=True):
            required = find_required_versions(graph)
            self._raise_versions(subgraph, required)
            versions += required.values()
        return versions

    def _update_subgraph(self, subgraph: Table, old: Graph, new: Graph) -> None:
        tables = subgraph.editable_tables(SubgraphField.TENSORS)
        for index, tensor in enumerate(new.tensors):
            old_tensor = old.tensors[index] if index < len(old.tensors) else None
            if old_tensor is None:
                tables.append(Table(children={TensorField.NAME: Vector.from_text(tensor.name)}))
            if tensor is not old_tensor:
                self._update_tensor(tables[index], old_tensor, tensor, tables)
        if new.operations != old.operations:
            self._update_operators(subgraph, old, new)
        self._set_ints(subgraph, SubgraphField.INPUTS, new.inputs)
        self._set_ints(subgraph, SubgraphField.OUTPUTS, new.outputs)

    def _set_ints(self, table: Table, slot: int, values: Sequence[int]) -> None:
        """Set a vector of int32, unless it has these values already."""
        vector = Vector.from_values(np.asarray(values), schema.INTS)
        if slot not in table.children or not np.array_equal(table.array(slot), vector.array):
            table.children[slot] = vector
            self.needs_rewrite = True

    # Tensors.

    def _update_tensor(
        self, table: Table, old: Tensor | None, new: Tensor, tensor_tables: Sequence[Table]
    ) -> None:
        """Change a Tensor table from `old` to `new`. For an added tensor, `old` is None."""
        # `signature` is the shape with -1 on dynamic axes.
        if not old or (old.shape, old.signature) != (new.shape, new.signature):
            self._set_ints(table, TensorField.SHAPE, new.shape)
            self.needs_rewrite = True
            table.children.pop(TensorField.SHAPE_SIGNATURE, None)
            if new.signature:
                self._set_ints(table, TensorField.SHAPE_SIGNATURE, new.signature)
        if not old or old.type_name != new.type_name:
            table.set(TensorField.TYPE, "b", _TYPE_CODES[new.type_name])
            self.needs_rewrite = True
        if not old and new.variable:
            table.set(TensorField.IS_VARIABLE, "B", 1)
        if new.positions is None and TensorField.SPARSITY in table.children:
            del table.children[TensorField.SPARSITY]
            self.needs_rewrite = True

        old_quantization = old.quantization if old else None
        if new.quantization is not old_quantization:
            if new.quantization and new.quantization.block:
                self._queue_block_scales(table, new, tensor_tables)
            else:
                self._queue_scales(table, old_quantization, new.quantization)
                _set_quantization(table, new.quantization)

        old_data = old.data if old else None
        if new.data is not None and new.data is not old_data:
            if old_data is not None and not _is_finite(new.data) and _is_finite(old_data):
                raise ModelError(f"'{new.name}' holds values that are not finite in {new.dtype}")
            self._queue_data(table, new.data, new.data.dtype if new.stored_as else new.dtype)

    def _queue_scales(
        self, table: Table, old: Quantization | None, new: Quantization | None
    ) -> None:
        """Queue a patch if only a tensor's scale values change, or else require a rewrite."""
        parameters = table.table_or_empty(TensorField.QUANTIZATION)
        scales = parameters.vector(QuantizationField.SCALE)
        if (
            (old and new and scales)
            and (old.axis, scales.array.size) == (new.axis, new.scale.size)
            and np.array_equal(old.zero_point, new.zero_point)
            and not parameters.array(QuantizationField.MIN).size  # A stale min must be removed.
        ):
            self._scale_updates[scales.position].append(
                Vector.from_values(new.scale, schema.FLOATS).array
            )
        else:
            self.needs_rewrite = True

    def _apply_scale_updates(self) -> None:
        """Patch each scale vector, or require a rewrite if the tensors that share it now differ."""
        for position, (scales, *others) in self._scale_updates.items():
            self._patches[position] = scales.view(np.uint8)
            num_alike = 1 + sum(np.array_equal(scales, other) for other in others)
            if num_alike < self._scale_users[position]:
                self.needs_rewrite = True

    def _queue_block_scales(
        self, table: Table, tensor: Tensor, tensor_tables: Sequence[Table]
    ) -> None:
        """Queue new data for the tensor that holds the scales of blockwise-quantized `tensor`."""
        details = table.table_or_empty(TensorField.QUANTIZATION).table(QuantizationField.DETAILS)
        if not details or not tensor.quantization:
            raise ModelError(f"'{tensor.name}' would be a new tensor with blockwise scales")
        scales_table = tensor_tables[details.get(BlockwiseField.SCALES, "i")]
        self._queue_data(scales_table, tensor.quantization.scale, np.float16)

    def _queue_data(self, table: Table, data: Array, dtype: DTypeLike) -> None:
        """Queue new data for a tensor, grouped by its old buffer and the identity of `data`."""
        buffer_index = table.get(TensorField.BUFFER, "I")
        # A tensor without a buffer gets one to itself, even if it starts from another tensor's
        # array: it was added in order to be trained separately.
        key = (buffer_index, id(data if buffer_index else table))
        if key not in self._buffer_updates:
            self._buffer_updates[key] = _BufferUpdate(Vector.from_values(data, dtype).array, [])
        self._buffer_updates[key].tensor_tables.append(table)

    def _apply_buffer_updates(self) -> None:
        for (old_index, _), (content, tables) in self._buffer_updates.items():
            new_index = self._replace_buffer(old_index, content.view(np.uint8), len(tables))
            for table in tables:
                table.set(TensorField.BUFFER, "I", new_index)

    def _replace_buffer(self, index: int, content: Array, num_users: int = 1) -> int:
        """Store `content` for `num_users` of the users of buffer `index`; return its buffer index.

        A new buffer is added if others still need the old content, or if `index` is 0 (no data).
        """
        old = self._buffers[index]
        if index and self._buffer_users[index] <= num_users:
            self._buffers[index] = Vector(content)
            if content.size == old.array.size and self._buffers_at_offset[old.position] == 1:
                self._patches[old.position] = content
            else:
                self.needs_rewrite = True
            return index
        if index and np.array_equal(old.array, content):
            return index
        self._buffer_users[index] -= num_users
        self._buffer_tables.append(Table())
        self._buffers.append(Vector(content))
        self.needs_rewrite = True
        return len(self._buffers) - 1

    # Operators.

    def _update_operators(self, subgraph: Table, old: Graph, new: Graph) -> None:
        """Rebuild a subgraph's operator list, reusing the table of each operator that remains."""
        old_tables = subgraph.tables(SubgraphField.OPERATORS)
        new_tables = []
        for operation in new.operations:
            if operation.index < len(old_tables):
                table = old_tables[operation.index]
                has_new_options = old.operations[operation.index].options != operation.options
            else:
                table = Table().set(OperatorField.OPCODE_INDEX, "I", self._ensure_opcode(operation))
                has_new_options = True
            self._set_ints(table, OperatorField.INPUTS, operation.inputs)
            self._set_ints(table, OperatorField.OUTPUTS, operation.outputs)
            if has_new_options and operation.kind == "CUSTOM":
                content = encode_custom_options(operation.options)
                table.children[OperatorField.CUSTOM_OPTIONS] = Vector.from_bytes(content)
            elif has_new_options:
                write_options(table, operation.kind, operation.options)
            new_tables.append(table)
        subgraph.children[SubgraphField.OPERATORS] = new_tables
        self.needs_rewrite = True

    def _ensure_opcode(self, operation: Operation) -> int:
        """Return the index of the OperatorCode table for `operation`, adding one if needed."""
        opcodes = self._root.editable_tables(ModelField.OPERATOR_CODES)
        custom_code = operation.options.get("code", "")
        for index, opcode in enumerate(opcodes):
            is_same_kind = read_operator_kind(opcode) == operation.kind
            if is_same_kind and opcode.text(OperatorCodeField.CUSTOM_CODE) == custom_code:
                return index
        code = _BUILTIN_CODES[operation.kind]
        opcode = Table().set(OperatorCodeField.VERSION, "i", 1)
        # onert reads the deprecated field and LiteRT the larger of the two, so both are filled.
        opcode.set(OperatorCodeField.DEPRECATED_CODE, "b", min(code, schema.MAX_DEPRECATED_CODE))
        opcode.set(OperatorCodeField.CODE, "i", code)
        if custom_code:
            opcode.children[OperatorCodeField.CUSTOM_CODE] = Vector.from_text(custom_code)
        opcodes.append(opcode)
        return len(opcodes) - 1

    def _raise_versions(self, subgraph: Table, versions: Mapping[int, OpVersion]) -> None:
        """Raise the versions of the operators at the given positions.

        Operators of one kind share an OperatorCode, which gets the highest of their versions.
        """
        opcodes = self._root.tables(ModelField.OPERATOR_CODES)
        operators = subgraph.tables(SubgraphField.OPERATORS)
        for position, version in versions.items():
            opcode = opcodes[operators[position].get(OperatorField.OPCODE_INDEX, "I")]
            if opcode.get(OperatorCodeField.VERSION, "i", default=1) < version.number:
                opcode.set(OperatorCodeField.VERSION, "i", version.number)
                self.needs_rewrite = True

    # Metadata.

    def remove_metadata(self, name: str) -> None:
        entries = self._root.editable_tables(ModelField.METADATA)
        entries[:] = [entry for entry in entries if entry.text(EntryField.NAME) != name]
        self.needs_rewrite = True

    def set_metadata(self, name: str, content: bytes) -> None:
        """Add or replace a metadata entry."""
        entries = self._root.editable_tables(ModelField.METADATA)
        entry = next((entry for entry in entries if entry.text(EntryField.NAME) == name), None)
        if entry is None:
            entry = Table(children={EntryField.NAME: Vector.from_text(name)})
            entries.append(entry)
        old_index = entry.get(EntryField.INDEX, "I")
        new_index = self._replace_buffer(old_index, np.frombuffer(content, np.uint8))
        entry.set(EntryField.INDEX, "I", new_index)

    # Output.

    def patch(self) -> list[Chunk]:
        """Return the original bytes with the patches applied. Invalid if `needs_rewrite` is set."""
        chunks: list[Chunk] = []
        end = 0
        for position, content in sorted(self._patches.items()):
            if position < end:
                raise ModelError("its buffers overlap")
            chunks += [self._data[end:position], content.data]
            end = position + content.size
        return [*chunks, self._data[end:]]

    def rewrite(self, identifier: bytes) -> list[Chunk]:
        """Serialize the edited tables as a new file.

        Buffers that came after the flatbuffer stay there, and all move there if they exceed 2 GB.
        """
        is_too_large = sum(buffer.array.size for buffer in self._buffers) > _MAX_INLINE_BYTES
        trailing = []
        for table, buffer in zip(self._buffer_tables, self._buffers, strict=True):
            was_trailing = table.get(BufferField.OFFSET, "Q") > schema.PLACEHOLDER_OFFSET
            if was_trailing or (is_too_large and buffer.array.size):
                table.children.clear()
                table.set(BufferField.SIZE, "Q", buffer.array.size)
                trailing.append(_TrailingData(table, BufferField.OFFSET, buffer.array))
            elif buffer.array.size:
                aligned = Vector(buffer.array, alignment=schema.BUFFER_ALIGNMENT)
                table.children[BufferField.DATA] = aligned
                table.scalars.pop(BufferField.SIZE, None)
        for subgraph in self._root.tables(ModelField.SUBGRAPHS):
            for table in subgraph.tables(SubgraphField.OPERATORS):
                options = read_large_options(self._data, table)
                if options is not None:
                    content = np.frombuffer(options, np.uint8)
                    slot = OperatorField.LARGE_OPTIONS_OFFSET
                    trailing.append(_TrailingData(table, slot, content))
        return _serialize_with_trailing_data(self._root, identifier, trailing)


def _is_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def _set_quantization(tensor_table: Table, quantization: Quantization | None) -> None:
    """Replace a tensor's whole quantization table, since a recorded min and max would be stale."""
    tensor_table.children.pop(TensorField.QUANTIZATION, None)
    if quantization:
        parameters = Table(
            children={
                QuantizationField.SCALE: Vector.from_values(quantization.scale, schema.FLOATS),
                QuantizationField.ZERO_POINT: Vector.from_values(
                    quantization.zero_point, schema.LONGS
                ),
            }
        )
        parameters.set(QuantizationField.AXIS, "i", quantization.axis)
        tensor_table.children[TensorField.QUANTIZATION] = parameters


def _serialize_with_trailing_data(
    root: Table, identifier: bytes, trailing: list[_TrailingData]
) -> list[Chunk]:
    """Return the flatbuffer followed by the `trailing` data, whose offsets are filled in."""
    if not trailing:
        return serialize(root, identifier)
    # The offsets depend on the flatbuffer's size, so a first pass with placeholders measures it.
    for table, slot, _ in trailing:
        table.set(slot, "Q", schema.PLACEHOLDER_OFFSET)
    end = sum(map(len, serialize(root, identifier)))
    tail: list[Chunk] = []
    for table, slot, content in trailing:
        padding = -end % schema.BUFFER_ALIGNMENT
        table.set(slot, "Q", end + padding)
        tail += [bytes(padding), content.data]
        end += padding + content.size
    return serialize(root, identifier) + tail
