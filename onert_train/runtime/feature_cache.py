"""The feature cache: stores the frozen backbone's outputs, so that it runs once per sample.

`backbone` and `remainder` are the compiled model's frozen part and the rest. A row is a sample's
index in the dataset. A feed reads one input or target of the dataset into arrays.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compiler.program import Program
from ..data.arrays import disk_array
from ..data.arrays.feed import ArrayFeed
from ..data.augmentation import Augmentation
from ..data.columns import MAX_IN_MEMORY_BYTES
from ..data.feed import BatchIndex, Feed
from ..kernels.arrays import Array
from .engine import Engine
from .planning import Plan
from .worker import BatchJob

_FLOPS_PER_BYTE = 8  # Reading one cached byte back costs about this many FLOPs.
# A model that is unrolled in time has features for every time step. Each cached tensor may keep a
# file open, and macOS allows 256 open files.
_MAX_CACHED_TENSORS = 100


def _count_feature_bytes(backbone: Program) -> int:
    """Return the size of one sample's features."""
    return sum(value.nbytes(1) for value in backbone.outputs)


def is_worth_caching(backbone: Program, remainder: Program, num_samples: int) -> bool:
    """Return whether caching saves much of each step's time, and the features can be stored."""
    feature_bytes = _count_feature_bytes(backbone)
    return (
        backbone.flops() > max(_FLOPS_PER_BYTE * feature_bytes, remainder.flops() // 4)
        and len(backbone.outputs) <= _MAX_CACHED_TENSORS
        and disk_array.has_room(feature_bytes * num_samples)
    )


def estimate_cache_bytes(backbone: Program, num_samples: int, num_views: int) -> int:
    """Return the memory of the caches for training, validation and each augmented view.

    Large ones go to the disk.
    """
    return (2 + num_views) * min(MAX_IN_MEMORY_BYTES, _count_feature_bytes(backbone) * num_samples)


class FeatureCache:
    """Arrays with one row per sample, computed on first use and kept in memory or on the disk.

    `specs` has each array's elements per sample and its dtype, and `compute` returns the arrays for
    some rows. Rows are always computed in the same chunks of `chunk_size`, so that no result
    depends on the order of the requests. `feeds` read the cached arrays.
    """

    def __init__(
        self,
        specs: Sequence[tuple[int, np.dtype[Any]]],
        num_samples: int,
        chunk_size: int,
        compute: Callable[[Array], Sequence[Array]],
    ) -> None:
        total_bytes = num_samples * sum(size * dtype.itemsize for size, dtype in specs)
        # The arrays share one memory limit: either all stay in memory, or none does.
        memory_limit = MAX_IN_MEMORY_BYTES if total_bytes <= MAX_IN_MEMORY_BYTES else 0
        self._stores = [
            disk_array.DiskArray((num_samples, size), dtype, max_memory_bytes=memory_limit)
            for size, dtype in specs
        ]
        columns = [store.column for store in self._stores]
        self.feeds = [ArrayFeed(column, column.shape[1:], column.dtype) for column in columns]
        self.compute_seconds = 0.0
        self._num_samples = num_samples
        self._chunk_size = chunk_size
        self._compute = compute
        self._is_chunk_missing = np.ones(-(-num_samples // chunk_size), bool)
        self._is_complete = False

    def fill(self, rows: Array) -> None:
        """Compute and store those of the rows that are not cached yet."""
        if self._is_complete:
            return
        chunks = np.unique(rows // self._chunk_size)
        for chunk in chunks[self._is_chunk_missing[chunks]].tolist():
            start_time = time.perf_counter()
            start = chunk * self._chunk_size
            stop = min(self._num_samples, start + self._chunk_size)
            results = self._compute(np.arange(start, stop))
            for store, result in zip(self._stores, results, strict=True):
                store.write(start, result)
            self._is_chunk_missing[chunk] = False
            self.compute_seconds += time.perf_counter() - start_time
        self._is_complete = not self._is_chunk_missing.any()


class CachedBackbone:
    """Runs a frozen backbone's plan, and caches its features for each dataset and augmentation.

    A dataset is identified by the feeds of the model's inputs. `revisits_rows` tells those feeds
    that rows will be read again, so that they keep what they decode, such as images.
    """

    def __init__(self, backbone: Program, plan: Plan, engine: Engine, revisits_rows: bool) -> None:
        self.plan = plan
        self._specs = [(value.size, value.dtype) for value in backbone.outputs]
        self._engine = engine
        self._revisits_rows = revisits_rows
        self._caches: dict[tuple[tuple[Feed, ...], Augmentation | None], FeatureCache] = {}

    def get_feature_feeds(self, inputs: tuple[Feed, ...], batch: BatchIndex) -> Sequence[Feed]:
        """Make sure that the batch's features are cached, and return the feeds for them."""
        key = inputs, batch.augmentation
        if key not in self._caches:
            self._caches[key] = self._make_cache(*key)
        self._caches[key].fill(batch.rows)
        return self._caches[key].feeds

    def get_compute_seconds(self, inputs: tuple[Feed, ...]) -> float:
        """Return the time that the backbone has run on this dataset, without augmentation."""
        cache = self._caches.get((inputs, None))
        return cache.compute_seconds if cache else 0.0

    def _make_cache(
        self, inputs: tuple[Feed, ...], augmentation: Augmentation | None
    ) -> FeatureCache:
        # The closure avoids `self`: a reference cycle would keep the features alive after the run.
        plan = self.plan
        engine = self._engine
        revisits_rows = self._revisits_rows

        def compute(rows: Array) -> list[Array]:
            batch = BatchIndex(rows, augmentation)
            job = BatchJob(plan, inputs, batch, model_batch_size=1, revisits_rows=revisits_rows)
            return engine.run(job)

        num_samples = max(len(feed.column) for feed in inputs)
        # A chunk is one micro-batch, of `plan.lanes` samples, for each thread.
        return FeatureCache(self._specs, num_samples, plan.lanes * plan.threads, compute)
