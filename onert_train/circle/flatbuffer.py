"""A generic FlatBuffers parser and serializer, with bounds checks and without loss of fields.

Generated bindings check no offsets and drop the fields that they do not know. Here a flatbuffer
becomes a tree of `Table`s and `Vector`s in which scalar fields stay raw bytes, so only the fields
that point to other objects need a description (`TableSpec`). A *slot* is the index of a field in
its table, and a *vtable* lists where each of a table's fields starts.
"""

import math
import struct
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import ModelError
from ..kernels.arrays import Array

# Files are produced as lists of chunks, so that large weights are never copied.
Chunk = bytes | bytearray | memoryview

_MAX_VTABLE_BYTES = 512
_MAX_SCALAR_BYTES = 8


@dataclass(frozen=True)
class TableSpec:
    """What the parser must know about one type of table.

    `children` gives the `FieldType` of each slot that holds a pointer. For a union, it gives a
    function from the type code, which is in the preceding slot, to the `TableSpec`.
    """

    name: str
    num_slots: int  # Slots below this are scalars unless in `children`; the others are unknown.
    children: Mapping[int, "FieldType | Callable[[int], TableSpec | None]"] = field(
        default_factory=dict
    )
    max_count: float = math.inf  # The limit on tables of this type in the whole file.
    may_share_vectors: bool = False  # Whether its vectors are exempt from the parser's size limit.


# "<i4": a vector of that NumPy dtype. ("u1",): a vector of such vectors (strings).
# TableSpec: one table. [TableSpec]: a vector of tables.
FieldType = str | tuple[str] | TableSpec | list[TableSpec]


class LimitError(ModelError):
    """The flatbuffer may be valid, but it has more tables than `TableSpec.max_count` allows."""


@dataclass(eq=False)
class Vector:
    """A vector of scalars or a string. After parsing, `array` is a view of the file."""

    array: Array
    position: int = -1  # The file offset of its first element, or -1 if it is new.
    alignment: int = 4

    @classmethod
    def from_values(cls, values: ArrayLike, dtype: DTypeLike) -> "Vector":
        """Return a vector of `values`, flattened and converted to `dtype`."""
        return cls(np.ascontiguousarray(values, dtype).reshape(-1))

    @classmethod
    def from_bytes(cls, content: Chunk) -> "Vector":
        return cls(np.frombuffer(content, np.uint8))

    @classmethod
    def from_text(cls, text: str) -> "Vector":
        """Return a UTF-8 string."""
        return cls.from_bytes(text.encode())


@dataclass(eq=False)
class Table:
    """A mutable FlatBuffers table. Its accessors return an empty value for an absent field."""

    scalars: dict[int, bytes] = field(default_factory=dict)  # Raw, with any trailing padding.
    children: dict[int, "Table | Vector | list[Table]"] = field(default_factory=dict)
    position: int = -1  # Its file offset, or -1 if it is new.
    # Names a field of a newer schema that may be a pointer. Such a table cannot be serialized.
    unknown_pointer: str | None = None

    def get(self, slot: int, code: str, default: Any = 0) -> Any:
        """Return a scalar field, decoded with the `struct` format character `code`."""
        if slot not in self.scalars:
            return default
        if len(self.scalars[slot]) < struct.calcsize(code):
            raise ModelError("a field overlaps its neighbour")
        return struct.unpack_from("<" + code, self.scalars[slot])[0]

    def set(self, slot: int, code: str, value: float) -> "Table":
        """Set a scalar field, encoded with the `struct` format character `code`; return self."""
        self.scalars[slot] = struct.pack("<" + code, value)
        return self

    def table(self, slot: int) -> "Table | None":
        child = self.children.get(slot)
        return child if isinstance(child, Table) else None

    def table_or_empty(self, slot: int) -> "Table":
        return self.table(slot) or Table()

    def tables(self, slot: int) -> list["Table"]:
        child = self.children.get(slot)
        return child if isinstance(child, list) else []

    def editable_tables(self, slot: int) -> list["Table"]:
        """Return the list of tables in `slot` for editing in place; create it if it is absent."""
        tables = self.children[slot] = self.tables(slot)
        return tables

    def vector(self, slot: int) -> Vector | None:
        child = self.children.get(slot)
        return child if isinstance(child, Vector) else None

    def array(self, slot: int) -> Array:
        vector = self.vector(slot)
        return vector.array if vector else np.zeros(0, np.uint8)

    def numbers(self, slot: int) -> tuple[Any, ...]:
        """Return a vector field as Python numbers."""
        return tuple(self.array(slot).tolist())

    def text(self, slot: int) -> str:
        return self.array(slot).tobytes().decode(errors="replace")


class _Parser:
    """Parses one untrusted flatbuffer. Each `subject` argument names an object for error messages.

    Many pointers may share one target, so a small file could describe a huge tree. The parser
    therefore limits the number of tables and the total size of vectors by the size of the file.
    """

    def __init__(self, data: memoryview) -> None:
        self.data = data
        # An unshared table takes at least 8 bytes: a pointer to it, and its vtable offset.
        self.tables_left = len(data) // 8 + 16
        self.vector_bytes_left = 16 * len(data)  # Converters share only short vectors.
        self.table_counts: Counter[str] = Counter()
        self.end = 0  # The offset after the last byte that was read.
        self.vtables: dict[int, list[tuple[int, int, int]]] = {}

    def check_bounds(self, position: int, size: int, subject: str) -> None:
        if position < 0 or position + size > len(self.data):
            raise ModelError(f"{subject} lies outside the file")
        if position + size > self.end:
            self.end = position + size

    def count_tables(self, spec: TableSpec, count: int) -> None:
        """Check `count` more tables against the limits, before any of them is read."""
        self.tables_left -= count
        self.table_counts[spec.name] += count
        total = self.table_counts[spec.name]
        if total > spec.max_count:
            raise LimitError(
                f"it has {total:,} {spec.name.lower()}s; the limit is {spec.max_count:,}"
            )
        if self.tables_left < 0:
            raise ModelError("it describes more tables than it has room for")

    def read_int(self, code: str, position: int, subject: str) -> int:
        self.check_bounds(position, struct.calcsize(code), subject)
        return int(struct.unpack_from(code, self.data, position)[0])

    def follow_pointer(self, position: int, subject: str) -> int:
        return position + self.read_int("<I", position, subject)

    def read_vtable(self, position: int, subject: str) -> list[tuple[int, int, int]]:
        """Return the slot, start and stop of each present field, relative to its table."""
        if position not in self.vtables:
            size = self.read_int("<H", position, subject)
            table_size = self.read_int("<H", position + 2, subject)
            if size < 4 or size % 2 or size > _MAX_VTABLE_BYTES:
                raise ModelError(f"{subject} has no valid list of fields")
            self.check_bounds(position, size, subject)
            starts = struct.unpack_from(f"<{size // 2 - 2}H", self.data, position + 4)
            # Writers share a vtable between tables whose padding, and so whose size, differs.
            table_end = max(table_size, max(starts, default=0) + 1)
            stops = dict(pairwise(sorted({*starts, table_end})))
            self.vtables[position] = [
                (slot, start, min(stops[start], start + _MAX_SCALAR_BYTES))
                for slot, start in enumerate(starts)
                if start
            ]
        return self.vtables[position]

    def read_table(self, position: int, spec: TableSpec) -> Table:
        subject = f"a {spec.name} table"
        table = Table(position=position)
        vtable_position = position - self.read_int("<i", position, subject)
        for slot, start, stop in self.read_vtable(vtable_position, subject):
            field_type = spec.children.get(slot)
            if field_type is None:  # A scalar, or a field of a newer schema.
                self.check_bounds(position + start, 1, subject)
                table.scalars[slot] = bytes(self.data[position + start : position + stop])
                if slot >= spec.num_slots and self.may_be_pointer(position + start, stop - start):
                    table.unknown_pointer = f"field {slot} of {subject}"
                continue
            if callable(field_type):  # A union.
                field_type = field_type(table.get(slot - 1, "B"))
            if field_type is None:  # A union member of a newer schema.
                table.unknown_pointer = f"field {slot} of {subject}"
                continue
            target = self.follow_pointer(position + start, subject)
            child = self.read_child(target, field_type, subject)
            if isinstance(child, Vector) and not spec.may_share_vectors:
                self.vector_bytes_left -= child.array.nbytes
                if self.vector_bytes_left < 0:
                    raise ModelError("it describes more lists than it has room for")
            table.children[slot] = child
        return table

    def may_be_pointer(self, position: int, size: int) -> bool:
        """Return whether a field, if read as a pointer, leads to an aligned offset in the file."""
        if size < 4 or position % 4 or position + 4 > len(self.data):
            return False
        target = self.follow_pointer(position, "")
        return target % 4 == 0 and position < target < len(self.data)

    def read_child(
        self, position: int, field_type: FieldType, parent: str
    ) -> Table | Vector | list[Any]:
        """Read the object that a field of the table named `parent` points to."""
        if isinstance(field_type, TableSpec):
            self.count_tables(field_type, 1)
            return self.read_table(position, field_type)
        subject = f"a list in {parent}"
        count = self.read_int("<I", position, subject)
        start = position + 4
        dtype = np.dtype(field_type if isinstance(field_type, str) else "<u4")
        self.check_bounds(start, count * dtype.itemsize, subject)
        if isinstance(field_type, str):
            return Vector(np.frombuffer(self.data, dtype, count, start), start)
        pointers = range(start, start + 4 * count, 4)
        targets = (self.follow_pointer(pointer, subject) for pointer in pointers)
        if isinstance(field_type, tuple):
            self.count_tables(TableSpec("String", 0), count)
            return [self.read_child(target, field_type[0], parent) for target in targets]
        self.count_tables(field_type[0], count)
        return [self.read_table(target, field_type[0]) for target in targets]


def parse(data: Chunk, spec: TableSpec) -> Table:
    """Return the root table of a flatbuffer. Raise `ModelError` if the data is damaged."""
    root, _ = parse_with_end(data, spec)
    return root


def parse_with_end(data: Chunk, spec: TableSpec) -> tuple[Table, int]:
    """Return the root table, and the offset in `data` at which the flatbuffer ends."""
    parser = _Parser(memoryview(data))
    root = parser.read_table(parser.follow_pointer(0, "the root"), spec)
    return root, parser.end


def serialize(root: Table, identifier: bytes) -> list[Chunk]:
    """Return a flatbuffer with the given file identifier, without copying any vector.

    Parents are written before their children, because pointers can only lead forward.
    """
    header = bytearray(4) + identifier
    chunks: list[Chunk] = [header]
    end = len(header)
    vtable_positions: dict[bytes, int] = {}
    # Objects still to be written. Each comes with the chunk that holds the pointer to it, that
    # chunk's position in the file, and the pointer's offset in the chunk.
    pending: deque[tuple[Table | Vector | list[Table], bytearray, int, int]]
    pending = deque([(root, header, 0, 0)])

    def append(chunk: Chunk, alignment: int, aligned_offset: int = 0) -> int:
        """Append `chunk` so that its byte at `aligned_offset` is aligned; return its position."""
        nonlocal end
        padding = -(end + aligned_offset) % alignment
        chunks.extend([bytes(padding), chunk])
        end += padding + len(chunk)
        return end - len(chunk)

    while pending:
        node, parent, parent_position, offset = pending.popleft()
        if isinstance(node, Vector):
            length = struct.pack("<I", node.array.size)
            position = append(length, max(node.alignment, node.array.itemsize), aligned_offset=4)
            append(node.array.view(np.uint8).data, 1)
            append(b"\0", 1)  # A string needs this terminator, and it harms no other vector.
        elif isinstance(node, list):
            body = bytearray(struct.pack("<I", len(node)) + bytes(4 * len(node)))
            position = append(body, 4)
            for index, child in enumerate(node):
                pending.append((child, body, position, 4 + 4 * index))
        else:
            body, field_offsets, vtable = _encode_table(node)
            if vtable not in vtable_positions:
                vtable_positions[vtable] = append(vtable, 2)
            position = append(body, 8)
            struct.pack_into("<i", body, 0, position - vtable_positions[vtable])
            for slot, member in node.children.items():
                pending.append((member, body, position, field_offsets[slot]))
        struct.pack_into("<I", parent, offset, position - (parent_position + offset))
    return chunks


def _encode_table(table: Table) -> tuple[bytearray, dict[int, int], bytes]:
    """Return a table's bytes with all pointers zero, each field's offset, and its vtable."""
    if table.unknown_pointer:
        raise ModelError(
            f"it needs new tensors or shapes, but {table.unknown_pointer} comes from a newer "
            "schema and would not survive rewriting"
        )
    body = bytearray(4)  # Room for the offset of the vtable.
    field_offsets = {}
    fields = table.scalars | dict.fromkeys(table.children, bytes(4))
    for slot, content in sorted(fields.items()):
        alignment = 1 << (len(content).bit_length() - 1)  # Its size, rounded down to a power of 2.
        body += bytes(-len(body) % alignment)
        field_offsets[slot] = len(body)
        body += content
    entries = [field_offsets.get(slot, 0) for slot in range(max(field_offsets, default=-1) + 1)]
    vtable = struct.pack(f"<{len(entries) + 2}H", 2 * len(entries) + 4, len(body), *entries)
    return body, field_offsets, vtable
