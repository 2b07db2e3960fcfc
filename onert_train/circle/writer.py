"""Writes subgraphs into the file that they came from, changing only what differs.

If only numbers differ, they are overwritten where they lie. Otherwise the file's own tables are
edited and laid out again.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ModelError
from ..graph.ir import Graph, Operation, Quantization, Tensor
from ..graph.ops.base import Version
from ..kernels.arrays import Array
from . import schema
from .attachments import append_zip, read_attachments
from .custom_options import custom_options_bytes
from .indexed import following
from .options import options_slot, options_table, table_code
from .reader import ModelFile, buffer_content, large_options, operator_kind
from .tree import Chunk, Table, Vector, parse, serialize
from .versions import needed_versions, release_entry

_LARGEST_FLATBUFFER = 2**31 - 2**24
_EMPTY = Graph((), (), (), ())
_CODES = {name: code for code, name in schema.OPERATOR_NAMES.items()}
_TYPE_CODES = {name.lower(): code for code, name in schema.TYPE_NAMES.items()}


def write_model(
    source: ModelFile,
    graphs: Sequence[Graph],
    metadata: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
) -> list[Chunk]:
    """`metadata` and `attachments` replace or add entries; others stay, or follow the graphs."""
    editor = _Editor(source.data, parse(source.data, schema.MODEL))
    versions = editor.apply(source.subgraphs, graphs)
    given = {**release_entry(source, versions), **(metadata or {})}
    for name, content in following(source, graphs, given).items():
        if content is None:
            editor.drop_metadata(name)
        else:
            editor.set_metadata(name, content)
    if not editor.restructured and not attachments:
        return editor.patched()
    chunks = editor.rewritten(source.identifier)
    return append_zip(chunks, read_attachments(source.data) | dict(attachments or {}))


def laid_out(data: memoryview, root: Table) -> list[Chunk]:
    """That file with these tables. Its buffers go inside, where tflite-micro needs them."""
    editor = _Editor(data, root)
    for buffer in editor.buffers:
        buffer.scalars.pop(schema.Buffer.OFFSET, None)
    return editor.rewritten(bytes(data[4:8]))


def new_model(
    graph: Graph, identifier: bytes, *others: Graph, signatures: Mapping[str, int] | None = None
) -> list[Chunk]:
    """`signatures` has the subgraph of each."""
    graphs, root = [graph, *others], Table(children={schema.Model.BUFFERS: [Table()]})
    root.children[schema.Model.SUBGRAPHS] = [
        Table(children={schema.Subgraph.NAME: Vector.text(f"subgraph_{n}" if n else "main")})
        for n in range(len(graphs))
    ]
    for name, number in (signatures or {}).items():
        root.editable_tables(schema.Model.SIGNATURES).append(
            _signature(name, number, graphs[number])
        )
    editor = _Editor(memoryview(b""), root.set(schema.Model.VERSION, "I", 3))
    editor.apply([_EMPTY] * len(graphs), graphs)
    return editor.rewritten(identifier)


def _signature(name: str, number: int, graph: Graph) -> Table:
    table = Table(children={schema.Signature.NAME: Vector.text(name)})
    for slot, side in (
        (schema.Signature.INPUTS, graph.inputs),
        (schema.Signature.OUTPUTS, graph.outputs),
    ):
        names = {index: Vector.text(graph.names(index)[0]) for index in side}
        table.children[slot] = [
            Table(children={schema.Entry.NAME: text}).set(schema.Entry.INDEX, "I", index)
            for index, text in names.items()
        ]
    return table.set(schema.Signature.SUBGRAPH, "I", number)


class _Editor:
    def __init__(self, data: memoryview, root: Table) -> None:
        self.data, self.root = data, root
        self.buffers = root.editable_tables(schema.Model.BUFFERS)
        self.contents = [buffer_content(data, buffer) for buffer in self.buffers]
        self.restructured = False
        self.patches: dict[int, Array] = {}
        tensors = [
            t
            for s in root.tables(schema.Model.SUBGRAPHS)
            for t in s.tables(schema.Subgraph.TENSORS)
        ]
        self.owners = Counter(table.get(schema.Tensor.BUFFER, "I") for table in tensors)
        self.owners.update(
            e.get(schema.Entry.INDEX, "I") for e in root.tables(schema.Model.METADATA)
        )
        self.at_position = Counter(vector.position for vector in self.contents if vector.array.size)
        grids = filter(None, (table.table(schema.Tensor.QUANTIZATION) for table in tensors))
        scales = filter(None, (grid.vector(schema.Quantization.SCALE) for grid in grids))
        self.scales_at = Counter(vector.position for vector in scales)
        self.rescaled = defaultdict[int, list[Array]](list)  # The new scales, by the old place.
        # By old buffer and new array: the tensors that change alike, and so still share a buffer.
        self.moves: dict[tuple[int, int], tuple[Array, list[Table]]] = {}

    def apply(self, old: Sequence[Graph], new: Sequence[Graph]) -> list[Version]:
        """Returns the versions that operators now need."""
        needed: list[Version] = []
        for subgraph, *pair in zip(self.root.tables(schema.Model.SUBGRAPHS), old, new, strict=True):
            if pair[0] is not pair[1]:
                self._set_subgraph(subgraph, *pair)
                self._raise_versions(subgraph, versions := needed_versions(*pair))
                needed += versions.values()
        for (index, _), (content, tables) in self.moves.items():
            index = self._replace_buffer(index, content.view(np.uint8), len(tables))
            for table in tables:
                table.set(schema.Tensor.BUFFER, "I", index)
        for position, (scales, *others) in self.rescaled.items():
            self.patches[position] = scales.view(np.uint8)
            if 1 + sum(np.array_equal(scales, own) for own in others) < self.scales_at[position]:
                self.restructured = True
        return needed

    def _set_subgraph(self, subgraph: Table, old: Graph, new: Graph) -> None:
        tables = subgraph.editable_tables(schema.Subgraph.TENSORS)
        for index, tensor in enumerate(new.tensors):
            before = old.tensors[index] if index < len(old.tensors) else None
            if before is None:
                tables.append(Table(children={schema.Tensor.NAME: Vector.text(tensor.name)}))
            if tensor is not before:
                self._set_tensor(tables[index], before, tensor, tables)
        if new.operations != old.operations:
            existing = subgraph.tables(schema.Subgraph.OPERATORS)
            subgraph.children[schema.Subgraph.OPERATORS] = [
                self._operator(existing[op.index], old.operations[op.index], op)
                if op.index < len(existing)
                else self._operator(self._new_operator(op), None, op)
                for op in new.operations
            ]
            self.restructured = True
        self._set_numbers(subgraph, schema.Subgraph.INPUTS, new.inputs, schema.INTS)
        self._set_numbers(subgraph, schema.Subgraph.OUTPUTS, new.outputs, schema.INTS)

    def _set_numbers(self, table: Table, slot: int, values: object, dtype: str) -> None:
        vector = Vector.of(np.asarray(values), dtype)
        if slot not in table.children or not np.array_equal(table.array(slot), vector.array):
            table.children[slot] = vector
            self.restructured = True

    def _set_tensor(
        self, table: Table, before: Tensor | None, tensor: Tensor, tables: Sequence[Table]
    ) -> None:
        if not before or (before.shape, before.signature) != (tensor.shape, tensor.signature):
            self._set_numbers(table, schema.Tensor.SHAPE, tensor.shape, schema.INTS)
            table.children.pop(schema.Tensor.SIGNATURE, None)
            if tensor.signature:
                self._set_numbers(table, schema.Tensor.SIGNATURE, tensor.signature, schema.INTS)
        if not before or before.type_name != tensor.type_name:
            table.set(schema.Tensor.TYPE, "b", _TYPE_CODES[tensor.type_name])
            self.restructured = True
        if not before and tensor.variable:
            table.set(schema.Tensor.IS_VARIABLE, "B", 1)
        if tensor.positions is None and schema.Tensor.SPARSITY in table.children:
            del table.children[schema.Tensor.SPARSITY]
            self.restructured = True
        if tensor.quantization is not (before and before.quantization):
            if tensor.quantization and tensor.quantization.block:
                self._set_block_scales(table, tensor, tables)
            else:
                self._note_scales(table, before, tensor)
                self._set_quantization(table, tensor.quantization)
        if tensor.data is not None and tensor.data is not (before and before.data):
            self._set_data(table, before, tensor)

    def _note_scales(self, table: Table, before: Tensor | None, tensor: Tensor) -> None:
        """If they are all that differs in a quantization, they may be changed where they lie."""
        old, new = before and before.quantization, tensor.quantization
        parameters = table.table(schema.Tensor.QUANTIZATION) or Table()
        scales = parameters.vector(schema.Quantization.SCALE)
        if (
            (old and new and scales)
            and (old.axis, scales.array.size) == (new.axis, new.scale.size)
            and np.array_equal(old.zero_point, new.zero_point)
            and not parameters.array(schema.Quantization.MIN).size
        ):
            self.rescaled[scales.position].append(Vector.of(new.scale, schema.FLOATS).array)
        else:
            self.restructured = True

    def _set_quantization(self, table: Table, quantization: Quantization | None) -> None:
        """Starts a new table, since a recorded minimum and maximum would be stale."""
        table.children.pop(schema.Tensor.QUANTIZATION, None)
        if quantization:
            parameters = Table().set(schema.Quantization.DIMENSION, "i", quantization.axis)
            parameters.children[schema.Quantization.SCALE] = Vector.of(
                quantization.scale, schema.FLOATS
            )
            parameters.children[schema.Quantization.ZERO_POINT] = Vector.of(
                quantization.zero_point, "<i8"
            )
            table.children[schema.Tensor.QUANTIZATION] = parameters

    def _set_block_scales(self, table: Table, tensor: Tensor, tables: Sequence[Table]) -> None:
        parameters = table.table(schema.Tensor.QUANTIZATION) or Table()
        details = parameters.table(schema.Quantization.DETAILS)
        if not details or not tensor.quantization:
            raise ModelError(f"'{tensor.name}' would be a new tensor with blockwise scales")
        scales = tensor.quantization.scale
        self._move(tables[details.get(schema.Blockwise.SCALES, "i")], scales, np.float16)

    def _set_data(self, table: Table, before: Tensor | None, tensor: Tensor) -> None:
        assert tensor.data is not None
        old = before.data if before else None
        if old is not None and not np.isfinite(tensor.data).all() and np.isfinite(old).all():
            raise ModelError(f"'{tensor.name}' holds values that are not finite in {tensor.dtype}")
        self._move(table, tensor.data, tensor.data.dtype if tensor.stored_as else tensor.dtype)

    def _move(self, table: Table, data: Array, dtype: DTypeLike) -> None:
        index = table.get(schema.Tensor.BUFFER, "I")
        # In one subgraph, a new tensor with an old one's array is on its way to values of its own.
        key = index, id(data if index else table)
        self.moves.setdefault(key, (Vector.of(data, dtype).array, []))[1].append(table)

    def _replace_buffer(self, index: int, content: Array, movers: int = 1) -> int:
        """Returns the buffer that holds `content`: a new one if others still need the old."""
        old = self.contents[index]
        if index and self.owners[index] <= movers:
            self.contents[index] = Vector(content)
            if content.size == old.array.size and self.at_position[old.position] == 1:
                self.patches[old.position] = content
            else:
                self.restructured = True
            return index
        if index and np.array_equal(old.array, content):
            return index
        self.owners[index] -= movers
        self.buffers.append(Table())
        self.contents.append(Vector(content))
        self.restructured = True
        return len(self.buffers) - 1

    def _new_operator(self, operation: Operation) -> Table:
        codes = self.root.editable_tables(schema.Model.OPERATOR_CODES)
        kinds = [
            (operator_kind(code), code.text(schema.OperatorCode.CUSTOM_CODE)) for code in codes
        ]
        if (kind := (operation.kind, operation.options.get("code", ""))) not in kinds:
            # onert reads the narrow field and LiteRT the larger of the two, so both are filled.
            number = _CODES[operation.kind]
            code = Table().set(schema.OperatorCode.DEPRECATED_CODE, "b", min(number, 127))
            if kind[1]:
                code.children[schema.OperatorCode.CUSTOM_CODE] = Vector.text(kind[1])
            code.set(schema.OperatorCode.VERSION, "i", 1)
            codes.append(code.set(schema.OperatorCode.CODE, "i", number))
            kinds.append(kind)
        return Table().set(schema.Operator.OPCODE_INDEX, "I", kinds.index(kind))

    def _operator(self, table: Table, before: Operation | None, operation: Operation) -> Table:
        self._set_numbers(table, schema.Operator.INPUTS, operation.inputs, schema.INTS)
        self._set_numbers(table, schema.Operator.OUTPUTS, operation.outputs, schema.INTS)
        changed = not before or before.options != operation.options
        if changed and operation.kind == "CUSTOM":
            content = np.frombuffer(custom_options_bytes(operation.options), np.uint8)
            table.children[schema.Operator.CUSTOM_OPTIONS] = Vector(content)
        elif changed and (options := options_table(operation.kind, operation.options)):
            slot = options_slot(operation.kind)
            table.set(slot - 1, "B", table_code(operation.kind) % schema.SECOND_UNION)
            table.children[slot] = options
        return table

    def _raise_versions(self, subgraph: Table, versions: Mapping[int, Version]) -> None:
        """Operators of one kind share an entry, which converters give the highest version."""
        codes = self.root.tables(schema.Model.OPERATOR_CODES)
        operators = subgraph.tables(schema.Subgraph.OPERATORS)
        for position, version in versions.items():
            code = codes[operators[position].get(schema.Operator.OPCODE_INDEX, "I")]
            if code.get(schema.OperatorCode.VERSION, "i", 1) < version.number:
                code.set(schema.OperatorCode.VERSION, "i", version.number)
                self.restructured = True

    def drop_metadata(self, name: str) -> None:
        entries = self.root.editable_tables(schema.Model.METADATA)
        entries[:] = [entry for entry in entries if entry.text(schema.Entry.NAME) != name]
        self.restructured = True

    def set_metadata(self, name: str, content: bytes) -> None:
        entries = self.root.editable_tables(schema.Model.METADATA)
        entry = next((e for e in entries if e.text(schema.Entry.NAME) == name), None)
        if entry is None:
            entries.append(entry := Table(children={schema.Entry.NAME: Vector.text(name)}))
        old = entry.get(schema.Entry.INDEX, "I")
        entry.set(
            schema.Entry.INDEX, "I", self._replace_buffer(old, np.frombuffer(content, np.uint8))
        )

    def patched(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        done = 0
        for position, content in sorted(self.patches.items()):
            if position < done:
                raise ModelError("its buffers overlap")
            chunks += [self.data[done:position], content.data]
            done = position + content.size
        return [*chunks, self.data[done:]]

    def rewritten(self, identifier: bytes) -> list[Chunk]:
        """Buffers that lay behind the flatbuffer stay there, and all go there if they must."""
        too_large = sum(vector.array.size for vector in self.contents) > _LARGEST_FLATBUFFER
        outside: list[tuple[Table, int, Array]] = []
        for buffer, vector in zip(self.buffers, self.contents, strict=True):
            if buffer.get(schema.Buffer.OFFSET, "Q") > 1 or (too_large and vector.array.size):
                buffer.children.clear()
                buffer.set(schema.Buffer.SIZE, "Q", vector.array.size)
                outside.append((buffer, schema.Buffer.OFFSET, vector.array))
            elif vector.array.size:
                buffer.children[schema.Buffer.DATA] = Vector(
                    vector.array, -1, schema.BUFFER_ALIGNMENT
                )
                buffer.scalars.pop(schema.Buffer.SIZE, None)
        for subgraph in self.root.tables(schema.Model.SUBGRAPHS):
            for table in subgraph.tables(schema.Subgraph.OPERATORS):
                if (options := large_options(self.data, table)) is not None:
                    content = np.frombuffer(options, np.uint8)
                    outside.append((table, schema.Operator.LARGE_OPTIONS_OFFSET, content))
        return _with_outside_data(self.root, identifier, outside)


def _with_outside_data(
    root: Table, identifier: bytes, outside: list[tuple[Table, int, Array]]
) -> list[Chunk]:
    """The offsets depend on the flatbuffer's size, but its size not on their values."""
    for table, slot, _ in outside:
        table.set(slot, "Q", 1)
    end = sum(map(len, serialize(root, identifier))) if outside else 0
    tail: list[Chunk] = []
    for table, slot, content in outside:
        padding = -end % schema.BUFFER_ALIGNMENT
        table.set(slot, "Q", end + padding)
        tail += [bytes(padding), content.data]
        end += padding + content.size
    return serialize(root, identifier) + tail
