"""The teacher's results as targets: computed ahead of each step, and kept where they repeat."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...data import spill
from ...data.album import ROWS_AHEAD
from ...data.columns import MOST_IN_MEMORY
from ...data.source import Feed, Field, Pick, Source
from ...errors import DivergedError
from ...kernels.arrays import Array, Shape
from ...runtime.cache import FrontCache
from ...runtime.executable import Executable, Tail
from ...state import ModelState

_UNIT = 8  # Neighbouring rows that are computed together, so that no result depends on the order.
_FLOAT = np.dtype(np.float32)


class Subject(NamedTuple):
    """One result of the teacher's."""

    field: Field
    given: Shape  # Of a sample.
    shape: Shape  # As the loss takes it. A map of another size is sampled at the nearest points.

    def fitted(self, rows: Array) -> Array:
        if math.prod(self.given) == math.prod(self.shape):
            return rows
        sizes = zip(self.given, self.shape, strict=True)
        cells = np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sizes))
        return rows[:, np.ravel_multi_index(cells, self.given).ravel()]


class Lessons:
    def __init__(
        self,
        teacher: ModelState,
        executable: Executable,
        tail: Tail,
        subjects: Sequence[Subject],
        source: Source,
        batch_size: int,
    ) -> None:
        """`source` has all rows of the data, as the teacher takes them."""
        self.teacher, self.source, self._subjects = teacher, source, subjects
        self._executable, self._tail = executable, tail
        forms = [(math.prod(subject.shape), _FLOAT) for subject in subjects]
        row_bytes, count = 4 * sum(size for size, _ in forms), len(source)
        self._cache: FrontCache | None = None
        if not source.fetch and spill.has_room(row_bytes * count):
            self._cache = FrontCache(forms, count, _UNIT, lambda rows: self._computed(Pick(rows)))
        self._recent: tuple[Pick, Mapping[tuple[int, ...], int], Sequence[Array]] | None = None
        self.resident_bytes = (
            executable.bytes_with(tail)
            + 2 * row_bytes * min(count, max(_UNIT, min(batch_size, 2 * ROWS_AHEAD)))
            + min(MOST_IN_MEMORY, row_bytes * count)
        )

    def feeds(self) -> dict[Field, Feed]:
        return {own.field: _LessonFeed(self, n, own.shape) for n, own in enumerate(self._subjects)}

    def _computed(self, pick: Pick) -> list[Array]:
        results = self._executable.run(self.source, pick, self._tail)
        for result in (result for result in results if not np.isfinite(result).all()):
            row = pick.rows[np.isfinite(result).all(1).argmin()]
            raise DivergedError(f"the teacher's result for {self.source.locate(row)} is not finite")
        return [own.fitted(result) for own, result in zip(self._subjects, results, strict=True)]

    def _cache_for(self, pick: Pick) -> FrontCache | None:
        return None if pick.augmentation or pick.parts is not None else self._cache

    def prepare(self, pick: Pick) -> None:
        if cache := self._cache_for(pick):
            cache.fill(pick.rows)
            return
        last, places, _ = self._recent or (None, {}, ())
        is_same = last and last.augmentation == pick.augmentation and last.fetched is pick.fetched
        if not (is_same and all(key in places for key in _keys(pick))):
            self._recent = pick, {key: n for n, key in enumerate(_keys(pick))}, self._computed(pick)

    def fill(self, position: int, pick: Pick, out: Array) -> None:
        flat = out.reshape(len(out), -1)
        if cache := self._cache_for(pick):
            cache.feeds[position].fill(pick, flat)
        else:
            assert self._recent is not None
            _, places, results = self._recent
            flat[...] = results[position][[places[key] for key in _keys(pick)]]


def _keys(pick: Pick) -> list[tuple[int, ...]]:
    parts = np.full(len(pick.rows), -1) if pick.parts is None else pick.parts
    return list(zip(pick.rows.tolist(), parts.tolist(), strict=True))


class _LessonFeed(Feed):
    dtype, reads_ahead = _FLOAT, True

    def __init__(self, lessons: Lessons, position: int, shape: Shape) -> None:
        self._lessons, self._position, self.shape = lessons, position, shape
        self.column = next(iter(lessons.source.feeds.values())).column
        self.resident_bytes = 0 if position else lessons.resident_bytes

    def ahead(self, pick: Pick, keeps: bool) -> Sequence[Callable[[], None]]:
        self._lessons.prepare(pick)  # The teacher has threads of its own.
        return ()

    def fill(self, pick: Pick, out: Array) -> None:
        self._lessons.fill(self._position, pick, out)

    def read(self, pick: Pick) -> Array:
        self._lessons.prepare(pick)
        return super().read(pick)

    def digest(self) -> str:
        return self._lessons.teacher.digest()
