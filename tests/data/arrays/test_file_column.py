"""Reading batches from an array file that is too large to load."""

import os

import numpy as np
import pytest

from onert_train import Data
from onert_train.console.run_view import RunView
from onert_train.data.arrays import file_column
from tests.support import needs_linux, normal


@needs_linux
def test_a_batch_reads_only_the_bytes_of_its_rows(tmp_path, monkeypatch):
    x = normal(300_000, 8)
    rows = np.array([299_999, 7, 150_000])
    np.savez(tmp_path / "d.npz", x=x, y=x[:, 0])
    column = Data.open(tmp_path / "d.npz").load().inputs[0].column
    read_sizes = []
    preadv = os.preadv

    def recording_preadv(*arguments):
        size = preadv(*arguments)
        read_sizes.append(size)
        return size

    monkeypatch.setattr(os, "preadv", recording_preadv)
    assert (column.read(rows) == x[rows]).all()
    assert sum(read_sizes) == x[rows].nbytes


@pytest.mark.parametrize("new_rows", [5, 60])
def test_a_file_that_changes_during_training_ends_the_run(cli, project, monkeypatch, new_rows):
    def overwrite_inputs(self, step, loss):
        if step == 3:
            np.save("x.npy", np.zeros((new_rows, 6), np.float32))

    os.utime("x.npy", (0, 0))
    monkeypatch.setattr(file_column, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(RunView, "on_step", overwrite_inputs)
    arguments = ["m.tflite", "--input", "x.npy", "--target", "y.npy", "--learning-rate", 0.01]
    error = cli(*arguments, "-o", "out.tflite", status=1).err
    assert "x.npy was changed" in error
    assert "after 3 steps are in out.last-good.tflite" in error
