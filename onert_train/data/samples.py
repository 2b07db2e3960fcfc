"""Samples that an object of the user's makes on request, such as a PyTorch dataset.

They may be drawn at random, so each step fetches its own, once for all their parts. One pass ahead
of the run checks them and keeps the targets, from which the task and the split are decided.
"""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..errors import DataError
from ..graph.ir import show
from ..kernels.arrays import Array
from .columns import FINITE, ArrayColumn, Column, Demand, Entry, Fetched, require_usable
from .spill import Store


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def _parts(given: Any) -> dict[str | int, Array]:
    """By name or position. A list of plain numbers is one array, not several."""
    is_several = isinstance(given, tuple) or (
        isinstance(given, list) and any(getattr(part, "ndim", 0) for part in given)
    )
    if not isinstance(given, Mapping):
        given = dict(enumerate(given if is_several else [] if given is None else [given]))
    return {key: np.asarray(part).copy() for key, part in given.items()}


class Samples:
    def __init__(self, owner: Indexable) -> None:
        if not isinstance(owner, Indexable):
            raise DataError(f"samples need a length and an index; try list({type(owner).__name__})")
        self._owner, self.count = owner, len(owner)
        if not self.count:
            raise DataError("there are no samples")
        self._first = self._read(0)

    def _read(self, row: int) -> dict[tuple[str, str | int], Array]:
        sample = self._owner[row]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise DataError(f"sample {row} is not a pair (inputs, targets)")
        try:
            sides = zip(("input", "target"), map(_parts, sample), strict=True)
            return {(side, key): part for side, parts in sides for key, part in parts.items()}
        except ValueError as error:
            raise DataError(f"sample {row} does not consist of arrays ({error})") from None

    def sample(self, row: int) -> list[Array]:
        parts = self._read(row)
        if parts.keys() != self._first.keys():
            raise DataError(f"sample {row} has other inputs or targets than sample 0")
        for (side, key), first in self._first.items():
            part = parts[side, key]
            if part.shape != first.shape or (part.dtype.kind in "fiub") != (
                first.dtype.kind in "fiub"
            ):
                raise DataError(
                    f"the {side} {key} of sample {row} is {part.dtype} {show(part.shape)}, but "
                    f"it was {first.dtype} {show(first.shape)} when sample 0 was first read"
                )
        return [parts[key] for key in self._first]

    def fetch(self, rows: Array) -> Fetched:
        return {row: self.sample(row) for row in rows.tolist()}

    def target_names(self) -> list[str | None]:
        return [_name(key) for side, key in self._first if side == "target"]

    def open(self) -> tuple[list[Entry], list[Entry]]:
        """The inputs and the targets."""
        columns = [
            _Part(self, position, f"the samples' {side} {key}", first, side == "target")
            for position, ((side, key), first) in enumerate(self._first.items())
        ]
        for row in range(self.count):
            for column, part in zip(columns, self.sample(row), strict=True):
                column.note(row, part)
        sides: dict[str, list[Entry]] = {"input": [], "target": []}
        for (side, key), column in zip(self._first, columns, strict=True):
            sides[side].append(Entry(_name(key), column.finished()))
        return sides["input"], sides["target"]

    @cached_property
    def second_digests(self) -> list[str]:
        digests = [hashlib.sha256() for _ in self._first]
        for row in range(self.count):
            for digest, part in zip(digests, self.sample(row), strict=True):
                digest.update(part.tobytes())
        return [digest.hexdigest() for digest in digests]


def _name(key: str | int) -> str | None:
    return key if isinstance(key, str) else None


class _Part(Column):
    """One input or target of all samples."""

    is_drawn = True

    def __init__(
        self, samples: Samples, position: int, origin: str, first: Array, keeps: bool
    ) -> None:
        require_usable(first.dtype, origin)
        self._samples, self._position, self.origin = samples, position, origin
        self.shape, self.dtype = (samples.count, *first.shape), first.dtype
        self._demands: Sequence[Demand] = ()
        self._digest, self._texts = hashlib.sha256(), list[Array]()
        is_number = first.dtype.kind in "fiub"
        self._kept = Store(self.shape, first.dtype) if keeps and is_number else None

    def note(self, row: int, part: Array) -> None:
        self._digest.update(part.tobytes())
        if part.dtype.kind in "US":
            self._texts.append(part)
            return
        self.check(FINITE, np.array([row]), part[None])
        if not np.can_cast(part.dtype, self.dtype, "same_kind"):  # Such as 1, and then 0.5.
            self.dtype = np.result_type(part.dtype, self.dtype)
            if (narrow := self._kept) is not None:
                self._kept = Store(self.shape, self.dtype)
                for rows, chunk in narrow.column.chunks():
                    self._kept.write(int(rows[0]), chunk)
        if self._kept is not None:
            self._kept.write(row, part[None])

    def finished(self) -> Column:
        return ArrayColumn(np.stack(self._texts), self.origin) if self._texts else self

    def read(self, rows: Array) -> Array:
        if self._kept is None:
            return self.take(rows, self._samples.fetch(rows))
        return self._kept.column.read(rows)

    def take(self, rows: Array, fetched: Fetched | None) -> Array:
        if fetched is None:
            return self.read(rows)
        chunk = np.stack([fetched[row][self._position] for row in rows.tolist()])
        for demand in self._demands:
            self.check(demand, rows, chunk)
        return chunk

    def locate(self, row: int) -> str:
        return f"{self.origin}, sample {row}"

    def checked(self, demand: Demand) -> Column:
        if self._kept is not None:
            super().checked(demand)
        watchful = copy(self)
        watchful._demands = (*self._demands, demand)
        return watchful

    def digest(self) -> str:
        """Samples that differ from pass to pass can only be known by their form."""
        first, second = self._digest.hexdigest(), self._samples.second_digests[self._position]
        return f"{self.shape} {self.dtype} {first if first == second else 'random'}"
