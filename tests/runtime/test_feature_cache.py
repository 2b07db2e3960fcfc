"""Caching the features of a frozen backbone."""

import numpy as np
import pytest

from onert_train import Data, Settings
from onert_train.data.arrays import disk_array
from onert_train.runtime import feature_cache
from onert_train.runtime.worker import Worker
from tests.support import assert_close, blobs, cnn, constants


@pytest.mark.parametrize("max_in_memory_bytes", [1 << 20, 100])
def test_a_frozen_backbone_runs_once_per_sample(monkeypatch, max_in_memory_bytes):
    monkeypatch.setattr(disk_array, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    backbone_rows = []
    run = Worker.run

    def recording_run(self, job, micro_batch, results):
        if any("Conv2D" in step.node.label for step in job.plan.schedule.steps):
            backbone_rows.extend(job.batch_index.rows[micro_batch].tolist())
        run(self, job, micro_batch, results)

    monkeypatch.setattr(Worker, "run", recording_run)
    images = blobs(40, (12, 12, 3))
    cached, uncached = cnn(), cnn()
    settings = Settings(
        train_last=1, learning_rate=0.01, batch_size=8, epochs=4, validation_split=0.2
    )
    assert cached.fit(Data(*images), settings).info.caches_front
    assert sorted(backbone_rows) == list(range(40))

    monkeypatch.setattr(feature_cache, "_FLOPS_PER_BYTE", 10**9)  # Caching is never worth it.
    assert not uncached.fit(Data(*images), settings).info.caches_front
    assert_close(constants(cached), constants(uncached))


def test_the_cached_tensors_share_one_memory_limit():
    """Each of the five tensors would fit in memory alone."""
    num_samples = 100
    size = disk_array.MAX_IN_MEMORY_BYTES // 4 // num_samples
    features = feature_cache.FeatureCache([(size, np.dtype(np.float32))] * 5, num_samples, 1, list)
    assert sum(feed.column.resident_bytes for feed in features.feeds) == 0
