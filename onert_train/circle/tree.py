"""Any flatbuffer as a tree of tables, read with bounds checks and written again whole.

The generated bindings check no offset and drop the fields that they do not know. Here a table keeps
its bytes as they are, and only the fields that point elsewhere need describing (`Layout`).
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

Chunk = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Layout:
    """`children` says what each pointing slot holds: a vector of that NumPy type, a table, (as a
    list) a vector of tables, or (as a tuple) a vector of vectors. For a union it is a function of
    the type in the slot before.
    """

    name: str
    slots: int  # How many are known to be either scalars or in `children`.
    children: Mapping[int, "Kind | Callable[[int], Layout | None]"] = field(default_factory=dict)
    most: float = math.inf  # Of such tables in all lists together.
    is_viewed: bool = False  # Its vectors are never copied, so many tables may share one.


Kind = str | tuple[str] | Layout | list[Layout]


class LimitError(ModelError):
    """The flatbuffer may be sound, but it holds too much."""


@dataclass(eq=False)
class Vector:
    array: Array
    position: int = -1  # Of its first element in the source.
    alignment: int = 4

    @classmethod
    def of(cls, values: ArrayLike, dtype: DTypeLike) -> "Vector":
        return cls(np.ascontiguousarray(values, dtype).reshape(-1))

    @classmethod
    def text(cls, text: str) -> "Vector":
        return cls(np.frombuffer(text.encode(), np.uint8))


@dataclass(eq=False)
class Table:
    scalars: dict[int, bytes] = field(default_factory=dict)  # Each with any padding behind it.
    children: dict[int, "Table | Vector | list[Table]"] = field(default_factory=dict)
    position: int = -1
    doubt: str | None = None  # Names a field of a newer schema that may be a pointer.

    def get(self, slot: int, code: str, default: Any = 0) -> Any:
        """A scalar, by its `struct` code."""
        if slot not in self.scalars:
            return default
        if len(self.scalars[slot]) < struct.calcsize(code):
            raise ModelError("a field overlaps its neighbour")
        return struct.unpack_from("<" + code, self.scalars[slot])[0]

    def set(self, slot: int, code: str, value: float) -> "Table":
        self.scalars[slot] = struct.pack("<" + code, value)
        return self

    def table(self, slot: int) -> "Table | None":
        child = self.children.get(slot)
        return child if isinstance(child, Table) else None

    def tables(self, slot: int) -> list["Table"]:
        child = self.children.get(slot)
        return child if isinstance(child, list) else []

    def editable_tables(self, slot: int) -> list["Table"]:
        """The list itself, which is made if there is none."""
        tables = self.children[slot] = self.tables(slot)
        return tables

    def vector(self, slot: int) -> Vector | None:
        child = self.children.get(slot)
        return child if isinstance(child, Vector) else None

    def array(self, slot: int) -> Array:
        vector = self.vector(slot)
        return vector.array if vector else np.zeros(0, np.uint8)

    def numbers(self, slot: int) -> tuple[Any, ...]:
        return tuple(self.array(slot).tolist())

    def text(self, slot: int) -> str:
        return self.array(slot).tobytes().decode(errors="replace")


class _Parser:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Pointers may share a target, so a small file could otherwise describe a huge tree.
        # A table of its own takes at least a pointer and the offset of its list of fields.
        self.budget = len(data) // 8 + 16
        self.bytes_left = 16 * len(data)  # For vectors. Converters share only short ones.
        self.counts: Counter[str] = Counter()
        self.end = 0  # Of what has been read.
        self.vtables: dict[int, list[tuple[int, int, int]]] = {}

    def require(self, position: int, size: int, what: str) -> None:
        if position < 0 or position + size > len(self.data):
            raise ModelError(f"{what} lies outside the file")
        if position + size > self.end:
            self.end = position + size

    def admit(self, layout: Layout, count: int) -> None:
        """Called for a whole list, before any of it is read."""
        self.budget -= count
        self.counts[layout.name] += count
        if (total := self.counts[layout.name]) > layout.most:
            raise LimitError(
                f"it has {total:,} {layout.name.lower()}s; the limit is {layout.most:,}"
            )
        if self.budget < 0:
            raise ModelError("it describes more tables than it has room for")

    def number(self, code: str, position: int, what: str) -> int:
        self.require(position, struct.calcsize(code), what)
        return int(struct.unpack_from(code, self.data, position)[0])

    def follow(self, position: int, what: str) -> int:
        return position + self.number("<I", position, what)

    def fields(self, vtable: int, what: str) -> list[tuple[int, int, int]]:
        """The slot, start and stop of each field that a table has."""
        if vtable not in self.vtables:
            size, table_size = self.number("<H", vtable, what), self.number("<H", vtable + 2, what)
            if size < 4 or size % 2 or size > 512:
                raise ModelError(f"{what} has no valid list of fields")
            self.require(vtable, size, what)
            starts = struct.unpack_from(f"<{size // 2 - 2}H", self.data, vtable + 4)
            # Writers share one list between tables whose padding, and so whose size, differs.
            edges = sorted({*starts, max(table_size, max(starts, default=0) + 1)})
            stops = dict(pairwise(edges))
            self.vtables[vtable] = [
                (slot, start, min(stops[start], start + 8))
                for slot, start in enumerate(starts)
                if start
            ]
        return self.vtables[vtable]

    def table(self, position: int, layout: Layout) -> Table:
        what = f"a {layout.name} table"
        table = Table(position=position)
        for slot, start, stop in self.fields(position - self.number("<i", position, what), what):
            kind = layout.children.get(slot)
            if kind is None:
                self.require(position + start, 1, what)
                table.scalars[slot] = bytes(self.data[position + start : position + stop])
                if slot >= layout.slots and self.may_point(position + start, stop - start):
                    table.doubt = f"field {slot} of {what}"
                continue
            if callable(kind):
                kind = kind(table.get(slot - 1, "B"))
            if kind is None:
                table.doubt = f"field {slot} of {what}"
                continue
            child = self.child(self.follow(position + start, what), kind, what)
            if isinstance(child, Vector) and not layout.is_viewed:
                self.bytes_left -= child.array.nbytes
                if self.bytes_left < 0:
                    raise ModelError("it describes more lists than it has room for")
            table.children[slot] = child
        return table

    def may_point(self, position: int, size: int) -> bool:
        if size < 4 or position % 4 or position + 4 > len(self.data):
            return False
        target = self.follow(position, "")
        return target % 4 == 0 and position < target < len(self.data)

    def child(self, position: int, kind: Kind, owner: str) -> Table | Vector | list[Any]:
        if isinstance(kind, Layout):
            self.admit(kind, 1)
            return self.table(position, kind)
        what = f"a list in {owner}"
        count = self.number("<I", position, what)
        dtype = np.dtype(kind if isinstance(kind, str) else "<u4")
        self.require(position + 4, count * dtype.itemsize, what)
        if isinstance(kind, str):
            return Vector(np.frombuffer(self.data, dtype, count, position + 4), position + 4)
        entries = range(position + 4, position + 4 + 4 * count, 4)
        if isinstance(kind, tuple):
            self.admit(Layout("String", 0), count)
            return [self.child(self.follow(entry, what), kind[0], owner) for entry in entries]
        self.admit(kind[0], count)
        return [self.table(self.follow(entry, what), kind[0]) for entry in entries]


def parse(data: Chunk, layout: Layout) -> Table:
    return parse_with_end(data, layout)[0]


def parse_with_end(data: Chunk, layout: Layout) -> tuple[Table, int]:
    """Also how far into `data` the tree reaches."""
    parser = _Parser(memoryview(data))
    return parser.table(parser.follow(0, "the root"), layout), parser.end


def serialize(root: Table, identifier: bytes) -> list[Chunk]:
    """Lays the tree out parents first, since pointers only lead forward. Copies no vector."""
    header = bytearray(4) + identifier
    chunks: list[Chunk] = [header]
    end = len(header)
    vtables: dict[bytes, int] = {}
    # What is still to be written, with the chunk, offset and position of the pointer to it.
    pending: deque[tuple[Table | Vector | list[Table], bytearray, int, int]]
    pending = deque([(root, header, 0, 0)])

    def append(chunk: Chunk, alignment: int, lead: int = 0) -> int:
        """Pads so that the byte `lead` bytes into the chunk is aligned."""
        nonlocal end
        padding = -(end + lead) % alignment
        chunks.extend([bytes(padding), chunk])
        end += padding + len(chunk)
        return end - len(chunk)

    while pending:
        item, parent, offset, pointer = pending.popleft()
        if isinstance(item, Vector):
            count = struct.pack("<I", item.array.size)
            position = append(count, max(item.alignment, item.array.itemsize), lead=4)
            append(item.array.view(np.uint8).data, 1)
            append(b"\0", 1)  # Ends a string, and harms no other vector.
        elif isinstance(item, list):
            body = bytearray(struct.pack("<I", len(item)) + bytes(4 * len(item)))
            position = append(body, 4)
            pending += [(t, body, 4 * i, position + 4 * i) for i, t in enumerate(item, start=1)]
        else:
            body, starts, vtable = _lay_out(item)
            if vtable not in vtables:
                vtables[vtable] = append(vtable, 2)
            position = append(body, 8)
            struct.pack_into("<i", body, 0, position - vtables[vtable])
            pending += [
                (c, body, starts[s], position + starts[s]) for s, c in item.children.items()
            ]
        struct.pack_into("<I", parent, offset, position - pointer)
    return chunks


def _lay_out(table: Table) -> tuple[bytearray, dict[int, int], bytes]:
    if table.doubt:
        raise ModelError(
            f"it needs new tensors or shapes, but {table.doubt} comes from a newer schema and "
            "would not survive rewriting"
        )
    body, starts = bytearray(4), {}
    fields = table.scalars | dict.fromkeys(table.children, bytes(4))
    for slot, content in sorted(fields.items()):
        body += bytes(-len(body) % (1 << len(content).bit_length() - 1))
        starts[slot] = len(body)
        body += content
    entries = [starts.get(slot, 0) for slot in range(max(starts, default=-1) + 1)]
    return (
        body,
        starts,
        struct.pack(f"<{len(entries) + 2}H", 2 * len(entries) + 4, len(body), *entries),
    )
