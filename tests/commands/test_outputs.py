"""No command overwrites its inputs, and a failed run still saves what it has learned."""

import errno
import os
import re
from pathlib import Path

import numpy as np
import pytest

from onert_train import WriteError, load
from onert_train.console.run_view import RunView
from tests.builders.trained_classifiers import FLOWER_CLASSES, blob_model, write_flower_folders
from tests.support import blobs, changed, cnn, constants, mlp

TRAIN = ["m.tflite", "--data", "d.npz", "--learning-rate", "0.01"]
ARRAYS = ["m.tflite", "--input", "x.npy", "--target", "y.npy"]
RAW_FILES = ["m.tflite", "--load_input:raw", "x.bin", "--load_expected:raw", "y.bin"]


def read_all_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        [*TRAIN, "-o", "d.npz"],
        [*TRAIN, "-o", "link"],
        [*TRAIN, "--log", "./d.npz"],
        [*TRAIN, "--sample-weights", "w.txt", "--report", "w.txt"],
        [*TRAIN, "--labels", "names.txt", "--log", "names.txt"],
        [*ARRAYS, "--validation-data", "d.npz", "-o", "d.npz"],
        ["m.tflite", "--data", ".", "-o", "y.npy"],
        ["c.tflite", "--data", "photos", "--plot", "photos/daisy/0.png"],
        [*RAW_FILES, "--export_circle", "x.bin"],
        ["eval", *ARRAYS, "--report", "y.npy"],
        ["eval", *ARRAYS, "--report", "m.tflite"],
        ["predict", "m.tflite", "--input", "x.npy", "-o", "x.npy"],
        ["predict", "m.tflite", "--input", "x.npy", "-o", "m.tflite"],
    ],
    ids=" ".join,
)
def test_an_output_that_is_an_input_is_refused(cli, project, arguments):
    x, y = blobs()
    os.link("d.npz", "link")
    np.savetxt("w.txt", np.ones(60))
    Path("names.txt").write_text("a\nb\nc")
    x.tofile("x.bin")
    np.eye(3, dtype=np.float32)[y].tofile("y.bin")
    cnn().save("c.tflite")
    write_flower_folders(project / "photos", FLOWER_CLASSES[:3], 1)
    before = read_all_files(project)
    assert "the run reads that file" in cli(*arguments, status=1).err
    assert read_all_files(project) == before


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_report_may_not_overwrite_the_teacher(cli, project, command):
    mlp((6, 4, 3)).save("t.tflite")
    arguments = ["m.tflite", "--data", "d.npz", "--teacher", "t.tflite", "--report", "t.tflite"]
    assert "would be lost" in cli(command, *arguments, status=1).err


def test_an_earlier_output_in_the_data_folder_may_be_overwritten(cli, project):
    for _ in range(2):
        cli("predict", "m.tflite", "--data", ".", "-o", "p.npy")
    assert np.load("p.npy").shape == (60, 3)


def test_a_read_only_output_is_refused(cli, project):
    path = project / "read_only.tflite"
    path.write_text("original")
    path.chmod(0o444)
    assert "it is read-only" in cli(*TRAIN, "-o", path, status=1).err
    with pytest.raises(WriteError, match="read-only"):
        mlp().save(path)
    assert path.read_text() == "original"


def test_a_full_disk_leaves_the_old_file_intact(cli, project, monkeypatch):
    def fail_with_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = Path("m.tflite").read_bytes()
    files_before = set(project.iterdir())
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    error = cli("m.tflite", "--data", "d.npz", "-o", "m.tflite", status=1).err
    assert "cannot write m.tflite: No space left" in error
    assert Path("m.tflite").read_bytes() == before
    assert set(project.iterdir()) == files_before


def test_a_worse_model_gets_a_warning_and_the_overwritten_source_a_backup(cli, project):
    blob_model().save("good.tflite")
    source = Path("good.tflite").read_bytes()
    diverging = ["--learning-rate", 3, "--epochs", 2]
    out = cli("good.tflite", "--data", "d.npz", *diverging, "-o", "good.tflite").out
    assert "Warning: the trained model is worse" in out
    assert Path("good.before.tflite").read_bytes() == source != Path("good.tflite").read_bytes()


def test_a_smoke_run_that_overwrites_its_source_makes_a_backup(cli, project):
    path = project / "good.tflite"
    blob_model().save(path)
    source = path.read_bytes()
    cli(path, "-o", path)
    assert path.with_name("good.before.tflite").read_bytes() == source


@pytest.mark.parametrize("error", [MemoryError(), OSError("gone")])
@pytest.mark.parametrize("options", [[], ["--checkpoint-dir", "saved"]])
def test_any_error_during_training_saves_the_weights(cli, project, monkeypatch, error, options):
    def fail_at_step_3(self, step, loss):
        if step == 3:
            raise error

    monkeypatch.setattr(RunView, "on_step", fail_at_step_3)
    assert "after 3 steps" in cli(*TRAIN, "-o", "out.tflite", *options, status=1).err
    assert changed(constants(mlp()), load("out.last-good.tflite"))


def test_a_diverged_run_saves_its_last_good_weights_under_another_name(cli, project):
    diverging = ["--optimizer", "sgd", "--learning-rate", 1e15]
    error = cli("m.tflite", "--data", "d.npz", *diverging, "-o", "out.tflite", status=1).err
    assert re.search(r"in step \d+ .* not finite, first in the .* of @\d_FullyConnected", error)
    assert not Path("out.tflite").exists()
    for values in constants(load("out.last-good.tflite")).values():
        assert np.isfinite(values).all()
