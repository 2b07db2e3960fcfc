"""Runs the teacher before each training step, and caches its outputs for samples that repeat.

The loss gets them through feeds, which write one target for a batch. A row is a sample's index in
the dataset, and a part is one window of a long recording.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...data.arrays import disk_array
from ...data.columns import MAX_IN_MEMORY_BYTES
from ...data.feed import BatchIndex, Feed
from ...data.image.cache import PREFETCH_ROWS
from ...data.sampler import Field, Sampler
from ...errors import DivergedError
from ...kernels.arrays import Array, Shape
from ...runtime.executable import Executable
from ...runtime.feature_cache import FeatureCache
from ...runtime.tail import ProgramTail
from ...state import ModelState

# The cache computes fixed blocks of neighbouring rows, so that no output depends on the order in
# which the rows are requested.
_CACHE_BLOCK_ROWS = 8
_TARGET_DTYPE = np.dtype(np.float32)

_SampleKey = tuple[int, int | None]
"""A row of the dataset, and which part of it if long samples are read in parts."""


class TeacherTarget(NamedTuple):
    """One of the teacher's outputs, as the target of a loss. The shapes are those of one sample."""

    field: Field
    output_shape: Shape  # As the teacher computes it.
    target_shape: Shape  # As the loss takes it.
    order: Array | None = None  # The flat indices that give it the student's order of classes.

    def convert(self, rows: Array) -> Array:
        """Return the teacher's flattened outputs as the loss takes them."""
        rows = self.resize(rows)
        return rows if self.order is None else rows[:, self.order]

    def resize(self, rows: Array) -> Array:
        """Resize flattened feature maps to the target's shape, by nearest-neighbour sampling."""
        if math.prod(self.output_shape) == math.prod(self.target_shape):
            return rows
        sizes = zip(self.output_shape, self.target_shape, strict=True)
        nearest = np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sizes))
        return rows[:, np.ravel_multi_index(nearest, self.output_shape).ravel()]


class _ComputedBatch(NamedTuple):
    """The teacher's targets for one batch that cannot be cached."""

    batch: BatchIndex
    positions: Mapping[_SampleKey, int]  # Each sample's row in the arrays.
    arrays: Sequence[Array]  # One per target.

    def contains(self, batch: BatchIndex) -> bool:
        """Return whether all samples of `batch` are here, with the same augmentation."""
        return (
            self.batch.augmentation == batch.augmentation
            and self.batch.fetched is batch.fetched
            and all(key in self.positions for key in _list_sample_keys(batch))
        )


class TeacherOutputCache:
    """Provides the teacher's outputs for one dataset.

    A sample that is the same in every epoch goes through the teacher once, if there is room for
    the cache. For other samples, such as augmented ones, only the latest batch is kept.
    """

    def __init__(
        self,
        teacher: ModelState,
        executable: Executable,
        tail: ProgramTail,
        targets: Sequence[TeacherTarget],
        sampler: Sampler,
        batch_size: int,
    ) -> None:
        """`sampler` has the teacher's inputs for all rows of the dataset.

        `executable` is the compiled teacher, and `tail` makes it return the tensors to distill.
        """
        self.teacher = teacher
        self.sampler = sampler
        self._executable = executable
        self._tail = tail
        self._targets = targets
        self._latest: _ComputedBatch | None = None

        sizes = [math.prod(target.target_shape) for target in targets]
        row_bytes = _TARGET_DTYPE.itemsize * sum(sizes)
        num_rows = len(sampler)
        self._cache: FeatureCache | None = None
        # With `fetch`, samples may differ on each read, so nothing can be cached.
        if not sampler.fetch and disk_array.has_room(row_bytes * num_rows):
            self._cache = FeatureCache(
                [(size, _TARGET_DTYPE) for size in sizes],
                num_rows,
                _CACHE_BLOCK_ROWS,
                lambda rows: self._run_teacher(BatchIndex(rows)),
            )
        rows_at_once = min(num_rows, max(_CACHE_BLOCK_ROWS, min(batch_size, 2 * PREFETCH_ROWS)))
        self.resident_bytes = (
            executable.estimate_forward_bytes(tail)
            + 2 * row_bytes * rows_at_once
            + min(MAX_IN_MEMORY_BYTES, row_bytes * num_rows)
        )

    def make_feeds(self) -> dict[Field, Feed]:
        """Return one feed per target."""
        return {
            target.field: _TeacherOutputFeed(self, index, target.target_shape)
            for index, target in enumerate(self._targets)
        }

    def prepare(self, batch: BatchIndex) -> None:
        """Run the teacher on the batch, unless its outputs are stored already."""
        if cache := self._get_cache(batch):
            cache.fill(batch.rows)
        elif not (self._latest and self._latest.contains(batch)):
            positions = {key: position for position, key in enumerate(_list_sample_keys(batch))}
            self._latest = _ComputedBatch(batch, positions, self._run_teacher(batch))

    def fill(self, target_index: int, batch: BatchIndex, out: Array) -> None:
        """Write one target to `out`, for a batch that was prepared or for a part of one."""
        flat_out = out.reshape(len(out), -1)
        if cache := self._get_cache(batch):
            cache.feeds[target_index].fill(batch, flat_out)
        else:
            assert self._latest is not None
            positions = [self._latest.positions[key] for key in _list_sample_keys(batch)]
            flat_out[...] = self._latest.arrays[target_index][positions]

    def _get_cache(self, batch: BatchIndex) -> FeatureCache | None:
        """Return the cache if it applies: it holds only whole samples without augmentation."""
        return None if batch.augmentation or batch.parts is not None else self._cache

    def _run_teacher(self, batch: BatchIndex) -> list[Array]:
        """Run the teacher, and return an array for each target with one flat row per sample."""
        outputs = self._executable.run(self.sampler, batch, self._tail)
        for output in outputs:
            if not np.isfinite(output).all():
                sample = self.sampler.locate(batch.rows[np.isfinite(output).all(1).argmin()])
                raise DivergedError(f"the teacher's result for {sample} is not finite")
        return [
            target.convert(output) for target, output in zip(self._targets, outputs, strict=True)
        ]


def _list_sample_keys(batch: BatchIndex) -> list[_SampleKey]:
    if batch.parts is None:
        return [(row, None) for row in batch.rows.tolist()]
    return list(zip(batch.rows.tolist(), batch.parts.tolist(), strict=True))


class _TeacherOutputFeed(Feed):
    """Feeds one target of a `TeacherOutputCache` to its loss."""

    dtype = _TARGET_DTYPE
    prefetches = True

    def __init__(self, outputs: TeacherOutputCache, target_index: int, shape: Shape) -> None:
        self._outputs = outputs
        self._target_index = target_index
        self.shape = shape
        self.column = next(iter(outputs.sampler.feeds.values())).column
        # The feeds share the cache, so only the first one reports its memory.
        self.resident_bytes = outputs.resident_bytes if target_index == 0 else 0

    def plan_prefetch(self, batch: BatchIndex, cache: bool) -> Sequence[Callable[[], None]]:
        """Run the teacher now and return no jobs, because the teacher has threads of its own."""
        self._outputs.prepare(batch)
        return ()

    def fill(self, batch: BatchIndex, out: Array) -> None:
        self._outputs.fill(self._target_index, batch, out)

    def read(self, batch: BatchIndex) -> Array:
        self._outputs.prepare(batch)
        return super().read(batch)

    def digest(self) -> str:
        return self._outputs.teacher.digest()
