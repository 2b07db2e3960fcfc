"""No command overwrites its inputs, and a failed run still saves what it has learned."""

import errno
import json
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
        ["m.tflite", "--data", ".", "--exclude", "*.npz", "--exclude", "photos", "-o", "y.npy"],
        ["c.tflite", "--data", "photos", "--input-range", "0..1", "--plot", "photos/daisy/0.png"],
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
        cli("predict", "m.tflite", "--data", ".", "--exclude", "[dp].np?", "-o", "p.npy")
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


DIVERGING = ["good.tflite", "--data", "d.npz", "--learning-rate", 3, "--epochs", 2]


def test_a_worse_model_exits_3_and_is_saved_under_another_name(cli, project):
    blob_model().save("good.tflite")
    Path("out.tflite").write_text("the last good result")
    result = cli(*DIVERGING, "-o", "out.tflite", "--report", "r.json", status=3)
    assert Path("out.tflite").read_text() == "the last good result"
    assert "out.rejected.tflite" in result.err
    assert changed(constants(blob_model()), load("out.rejected.tflite"))
    assert json.loads(Path("r.json").read_text())["is_worse"]


def test_a_worse_model_exits_3_without_an_output_too(cli, project):
    blob_model().save("good.tflite")
    cli(*DIVERGING, status=3)


def test_allow_worse_writes_the_model_and_backs_up_an_overwritten_source(cli, project):
    blob_model().save("good.tflite")
    source = Path("good.tflite").read_bytes()
    out = cli(*DIVERGING, "--allow-worse", "-o", "good.tflite").out
    assert "Warning: the trained model is worse" in out
    assert Path("good.before.tflite").read_bytes() == source != Path("good.tflite").read_bytes()


def test_a_model_is_not_written_if_the_data_was_forgotten(cli, project):
    assert "--data" in cli("m.tflite", "-o", "out.tflite", status=1).err
    assert not Path("out.tflite").exists()
    assert "smoke run" in cli("m.tflite").out


def test_a_smoke_run_that_overwrites_its_source_makes_a_backup(cli, project):
    path = project / "good.tflite"
    blob_model().save(path)
    source = path.read_bytes()
    cli(path, "--allow-worse", "-o", path)
    assert path.with_name("good.before.tflite").read_bytes() == source


def test_warnings_stand_again_at_the_end_and_the_closing_figures_once(cli, project):
    x, y = blobs()
    np.savez("sorted.npz", x=x[np.argsort(y)], y=np.sort(y))
    split = ["--validation-split", 0.2, "--no-shuffle", "--allow-worse", "--report", "r.json"]
    out = cli("m.tflite", "--data", "sorted.npz", *split).out
    assert out.count("misses the classes") == 2
    assert "misses the classes" in out.partition("Wrote r.json")[2]
    assert "Final model" not in out  # The table of before and after has those figures.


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
