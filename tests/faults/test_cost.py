"""A budget is held or refused at once, and cost grows no faster than the job."""

import mmap
import os
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Observer, Settings
from onert_train.data import columns
from onert_train.data.given import contents_of
from onert_train.training import checkpoints
from tests.support import COMMAND, Recorder, blobs, cnn, dense, mlp, needs_linux, normal, require


def held_or_refused(folder, budget, *arguments):
    """Runs under the budget, and then under the minimum if it names one. Returns the last."""
    command = [*COMMAND, "m.tflite", *arguments, "--epochs", "1", "--memory-budget", f"{budget}MB"]
    # A child's peak starts at its parent's, so a small shell stands between.
    timed = [
        "sh",
        "-c",
        '"$@" & while grep VmHWM /proc/$!/status; do sleep 0.05; done; wait $!',
        "sh",
    ]
    done = subprocess.run(
        [*timed, *command], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        assert "Chosen" not in done.stdout
        return held_or_refused(
            folder, int(re.search(r"minimum for this run is (\d+)", done.stderr)[1]), *arguments
        )
    assert max(map(int, re.findall(r"VmHWM:\s+(\d+)", done.stdout))) <= budget * 1024
    return budget


@pytest.mark.parametrize(("suffix", "most"), [("png", 300), ("jpg", 200)])
@needs_linux
def test_a_budget_counts_the_decoding_of_large_pictures(tmp_path, suffix, most):
    cnn(classes=2).save(tmp_path / "m.tflite")
    require("PIL.Image").new("RGB", (8000, 6000)).save(large := tmp_path / f"1.{suffix}")
    for part, name in ("train", "a"), ("train", "b"), ("val", "a"):
        (folder := tmp_path / "photos" / part / name).mkdir(parents=True)
        require("PIL.Image").new("RGB", (8, 8)).save(folder / "1.png")
    large.rename(folder / f"2.{suffix}")
    assert held_or_refused(tmp_path, 200, "--data", "photos") <= most


@needs_linux
def test_a_budget_counts_the_rows(tmp_path):
    mlp().save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=np.zeros((2_000_000, 6), np.uint8), y=np.arange(2_000_000) % 3)
    options = "--data", "d.npz", "--batch-size", "4096", "--validation-split", "0.1"
    assert held_or_refused(tmp_path, 80, *options) < 200


@needs_linux
def test_a_budget_counts_the_classes(tmp_path):
    b = GraphBuilder()
    b.build(b.op("SOFTMAX", dense(b, b.input((1, 16)), 100_000))).save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=normal(128, 16), y=np.arange(128) * 700)
    assert held_or_refused(tmp_path, 150, "--data", "d.npz") == 150


@needs_linux
def test_a_batch_reads_its_own_bytes_of_a_large_file_and_no_more(tmp_path, monkeypatch):
    x, rows, sizes = normal(300_000, 8), np.array([299_999, 7, 150_000]), []
    np.savez(tmp_path / "d.npz", x=x, y=x[:, 0])
    column, preadv = contents_of(Data.open(tmp_path / "d.npz")).inputs[0].column, os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(preadv(*call)) or sizes[-1])
    assert (column.read(rows) == x[rows]).all() and sum(sizes) == x[rows].nbytes


def test_a_batch_releases_only_its_own_part_of_a_mapped_array(tmp_path, monkeypatch):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (20_000_000, 1))
    x[-1], spans = 5, []
    column = columns.ArrayColumn(np.load(tmp_path / "x.npy", mmap_mode="r"), "x")
    monkeypatch.setattr(columns, "release_pages", lambda mapping, *span: spans.append(span))
    assert column.read(np.array([len(x) - 1, 3])).tolist() == [[5], [0]]
    assert len(spans) == 2 and all(size < 5 << 20 and not at % mmap.PAGESIZE for at, size in spans)


def test_checkpoints_of_many_epochs_take_a_bounded_share_of_the_time(tmp_path, monkeypatch):
    """On this clock, an epoch takes one tick, and a checkpoint one for each epoch that it holds."""
    clock, write = {"epochs": 0, "saving": 0}, checkpoints.write_checkpoint

    def slowly(path, header, *rest):
        clock["saving"] += (held := len(header["progress"]["history"])) * (held > 100)
        write(path, header, *rest)

    class Ticking(Observer):
        def on_epoch(self, epoch):
            clock["epochs"] += 1

    monkeypatch.setattr(checkpoints, "write_checkpoint", slowly)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: sum(clock.values())))
    settings = Settings(
        epochs=3000, learning_rate=0.01, checkpoint_dir=tmp_path, checkpoint_every=1e9
    )
    mlp().fit(Data(*blobs(3)), settings, Ticking())
    assert clock["saving"] < 2 * 3000
    mlp().fit(Data(*blobs(3)), settings, notes := Recorder())
    assert notes.said("after 3000 epochs")
