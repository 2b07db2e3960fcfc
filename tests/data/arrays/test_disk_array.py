"""A full temporary folder is reported with the way to choose another."""

import errno
import tempfile

import numpy as np
import pytest

from onert_train import Data, WriteError
from onert_train.data.arrays.disk_array import DiskArray


@pytest.mark.parametrize("function", ["TemporaryFile", "gettempdir"])
def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch, function):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((3, 4)), y=np.zeros(3))
    monkeypatch.setattr(tempfile, function, fail)
    with pytest.raises(WriteError, match="TMPDIR"):
        DiskArray((3, 4), np.dtype(np.float32), max_memory_bytes=0)
    with pytest.raises(WriteError, match="TMPDIR"):
        Data.open(tmp_path / "d.npz").load().contents.get()
