"""Reading batches from a memory-mapped array."""

import mmap

import numpy as np

from onert_train.data import columns


def test_a_batch_releases_only_the_pages_that_it_read(tmp_path, monkeypatch):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (20_000_000, 1))
    x[-1] = 5
    released = []
    column = columns.ArrayColumn(np.load(tmp_path / "x.npy", mmap_mode="r"), "x")
    monkeypatch.setattr(columns, "release_pages", lambda mapping, *span: released.append(span))
    assert column.read(np.array([len(x) - 1, 3])).tolist() == [[5], [0]]
    assert len(released) == 2
    for offset, size in released:
        assert size < 5 << 20
        assert offset % mmap.PAGESIZE == 0
