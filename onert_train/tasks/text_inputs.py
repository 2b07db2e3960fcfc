"""Which of a model's inputs get a text's token ids, its mask and its segments."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from ..compiler.bindings import Bindings
from ..data.columns import ArrayColumn, Column, Notify
from ..data.given import Request
from ..data.ports import Port, squeezed
from ..data.sequences import Part
from ..data.texts import TextColumn
from ..data.tokenizing import Tokenizer, read_tokenizer, tokenizer_in
from ..errors import DataError
from ..graph.ir import show
from ..kernels.arrays import Array
from ..runtime.executable import lower_between
from ..state import ModelState
from .tables import table_sizes

_ROLES: dict[Part, re.Pattern[str]] = {
    "mask": re.compile("mask"),
    "segments": re.compile("segment|type"),
    "positions": re.compile("pos"),
    "ids": re.compile("ids|token|word"),
}
_LONGEST_OPEN, _MOST_SEGMENTS, _SPARE_ROWS = 256, 16, 0.1


class _Tokens(ArrayColumn):
    def __init__(self, ids: Array, texts: TextColumn, lengths: Array, most: int) -> None:
        super().__init__(ids, texts.origin, texts.lines or None)
        self.texts, self.paths, self._lengths, self._most = texts.texts, texts.paths, lengths, most

    def inspect(self, notify: Notify) -> None:
        cut, longest = np.count_nonzero(self._lengths > self._most), self._lengths.max()
        notify(
            f"{'Warning: ' * bool(cut > len(self) / 4)}{cut:,} of {len(self):,} texts in "
            f"{self.origin} are cut to {self._most} tokens; the longest has {longest:,}."
        )


def roles_of(
    state: ModelState, ports: Mapping[int, Port], tables: Callable[[], Mapping[int, int]]
) -> dict[int, Part]:
    """By their usual names, or else by the sizes of the tables that they index."""
    if len(ports) == 1:
        return dict.fromkeys(ports, "ids")
    stated, roles = state.description.names, dict[int, Part]()
    for index, port in ports.items():
        name = f"{stated.get(index, '')} {port.name}".casefold()
        if role := next((role for role in _ROLES if _ROLES[role].search(name)), None):
            roles[index] = role
    if len(roles) < len(ports):
        sizes = {index: tables().get(index, 0) for index in ports}
        roles = {
            i: "ids" if n > _MOST_SEGMENTS else "segments" if n else "mask"
            for i, n in sizes.items()
        }
    if len(set(roles.values())) < len(roles) or "ids" not in roles.values():
        raise DataError(
            "texts need inputs for ids and perhaps a mask and segments, but the model has "
            + ", ".join(f"'{port.name}'" for port in ports.values())
        )
    return roles


class TextInputs:
    """It looks at the model only once there are texts. The first ones decide an open length."""

    def __init__(self, state: ModelState, ports: Mapping[int, Port], request: Request) -> None:
        self._state, self._ports = state, ports
        self._file, self._wanted = request.tokenizer, request.sequence_length
        self._length: int | None = None

    @cached_property
    def _tables(self) -> dict[int, int]:
        graph, shapes = self._state.graph, {i: port.shape for i, port in self._ports.items()}
        return table_sizes(
            lower_between(self._state.name, graph, graph.outputs, Bindings(input_shapes=shapes))
        )

    @cached_property
    def _roles(self) -> dict[int, Part]:
        return roles_of(self._state, self._ports, lambda: self._tables)

    @property
    def _ids(self) -> Port:
        return next(self._ports[index] for index, role in self._roles.items() if role == "ids")

    def _tokenizer(self, origin: str) -> Tokenizer:
        if self._file:
            return read_tokenizer(self._file)
        if vocabulary := self._state.description.vocabulary:
            return tokenizer_in(vocabulary)
        raise DataError(f"{origin} holds texts, and the model has no vocabulary; give --tokenizer")

    def columns(self, texts: TextColumn, notify: Notify) -> dict[int, Column]:
        port, is_first = self._ids, self._length is None
        if len(squeezed(port.shape[1:] or port.shape)) > 1 or port.tensor.quantization:
            raise DataError(f"{texts.origin} holds texts, but '{port.name}' is {show(port.shape)}")
        tokenizer, is_open = self._tokenizer(texts.origin), bool(port.tensor.open_axes)
        if is_first:
            self._vet(tokenizer, notify)
        room = self._length or (
            self._wanted or _LONGEST_OPEN if is_open else max(port.shape[1:] or port.shape)
        )
        if (most := self._wanted or room) > room:
            raise DataError(f"--sequence-length is {most}, but '{port.name}' takes {room} tokens")
        ids, lengths = tokenizer.rows(texts.texts, most)
        if is_first and is_open and not self._wanted:
            most = room = max(2, min(room, int(lengths.max())))
        self._length, positions = room, np.arange(room, dtype=np.int32)
        ids = np.pad(ids[:, :most], [(0, 0), (0, room - most)], constant_values=tokenizer.padding)
        others = {
            "mask": positions < np.minimum(lengths, most)[:, None],
            "segments": np.broadcast_to(np.int8(0), ids.shape),
            "positions": np.broadcast_to(positions, ids.shape),
        }
        return {
            index: _Tokens(ids, texts, lengths, most)
            if role == "ids"
            else ArrayColumn(others[role], texts.origin)
            for index, role in self._roles.items()
        }

    def _vet(self, tokenizer: Tokenizer, notify: Notify) -> None:
        rows = self._tables.get(self._ids.index) if self._file else None
        sizes = f"{self._file} has {tokenizer.size:,} tokens, but the model knows {rows or 0:,}"
        if rows and tokenizer.size > rows:
            raise DataError(f"{sizes}; give the tokenizer that it was trained with")
        if rows and tokenizer.size < (1 - _SPARE_ROWS) * rows:
            notify(f"Warning: {sizes}. Check that it was trained with this tokenizer.")
