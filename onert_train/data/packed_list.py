"""A compact list for the rows, texts and chats of a large dataset."""

import copy
import mmap
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar, cast, overload

from ..files import map_temporary_file
from ..machine import MB, release_pages

_Item = TypeVar("_Item")
_Mapped = TypeVar("_Mapped")

_ITEM_COPIES = 4  # Of one item, while it is parsed and packed, or unpacked and tokenized.


class PackedList(Sequence[_Item]):
    """A list that stores its items serialized, end to end, and rebuilds each on request.

    As Python objects, short strings and dictionaries take five to ten times their size in a file.
    A slice and the result of `map` share the list's memory, and are not to be appended to.
    """

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._buffer: bytearray | mmap.mmap = bytearray()
        self._offsets = array("q", [0])
        self._max_item_bytes = 0
        self._functions: tuple[Callable[[Any], Any], ...] = ()
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        assert isinstance(self._buffer, bytearray)
        packed = pickle.dumps(item)
        self._buffer += packed
        self._offsets.append(len(self._buffer))
        self._max_item_bytes = max(self._max_item_bytes, len(packed))

    def move_to_disk(self) -> None:
        """Keep a large list in a temporary file from now on. It is then best read in order."""
        if len(self._buffer) > MB:
            self._buffer = map_temporary_file(lambda file: file.write(self._buffer))

    def map(self, function: Callable[[_Item], _Mapped]) -> "PackedList[_Mapped]":
        """Return a view that passes each item through `function` when it is read."""
        return self._make_view(self._offsets, (*self._functions, function))

    @property
    def resident_bytes(self) -> int:
        offset_bytes = self._offsets.itemsize * len(self._offsets)
        buffer_bytes = MB if isinstance(self._buffer, mmap.mmap) else len(self._buffer)
        return buffer_bytes + offset_bytes + _ITEM_COPIES * self._max_item_bytes

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[_Item]:
        for start, stop in pairwise(self._offsets):
            yield self._unpack(start, stop)
            if start // MB < stop // MB and isinstance(self._buffer, mmap.mmap):
                release_pages(self._buffer)

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> "PackedList[_Item]": ...
    def __getitem__(self, index: int | slice) -> "_Item | PackedList[_Item]":
        selected = range(len(self))[index]
        if isinstance(selected, int):
            return self._unpack(self._offsets[selected], self._offsets[selected + 1])
        if selected.step != 1:
            return PackedList(self[position] for position in selected)
        offsets = self._offsets[selected.start : selected.start + len(selected) + 1]
        return self._make_view(offsets, self._functions)

    def _make_view(
        self, offsets: "array[int]", functions: tuple[Callable[[Any], Any], ...]
    ) -> "PackedList[Any]":
        view = copy.copy(self)
        view._offsets = offsets
        view._functions = functions
        return view

    def _unpack(self, start: int, stop: int) -> _Item:
        item = pickle.loads(self._buffer[start:stop])
        for function in self._functions:
            item = function(item)
        return cast(_Item, item)
