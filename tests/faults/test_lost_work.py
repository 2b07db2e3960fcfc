"""No run destroys its inputs, or loses what it has learned."""

import csv
import json
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from onert_train import CheckpointError, Data, DataError, Observer, Settings, WriteError, load
from onert_train.console.run_view import RunView
from onert_train.data import stored
from onert_train.files import staging
from tests.faults.material import FIVE, write_folders
from tests.support import COMMAND, Recorder, blobs, changed, cnn, constants, mlp, needs_posix

TRAIN = ["m.tflite", "--data", "d.npz", "--learning-rate", "0.01"]
ARRAYS = ["m.tflite", "--input", "x.npy", "--target", "y.npy"]


def contents(folder):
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
        [
            "m.tflite",
            "--load_input:raw",
            "x.bin",
            "--load_expected:raw",
            "y.bin",
            "--export_circle",
            "x.bin",
        ],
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
    write_folders(project / "photos", FIVE[:3], each=1)
    before = contents(project)
    assert "the run reads that file" in cli(*arguments, status=1).err
    assert contents(project) == before


def test_a_new_file_beside_the_data_may_be_written_twice(cli, project):
    for _ in range(2):
        cli("predict", "m.tflite", "--data", ".", "-o", "p.npy")
    assert np.load("p.npy").shape == (60, 3)


def test_a_read_only_output_is_refused(cli, project):
    (kept := project / "kept.tflite").write_text("kept")
    kept.chmod(0o444)
    assert "it is read-only" in cli(*TRAIN, "-o", kept, status=1).err
    with pytest.raises(WriteError, match="read-only"):
        mlp().save(kept)
    assert kept.read_text() == "kept"


def test_the_librarys_log_spares_the_data_too(project):
    with pytest.raises(WriteError, match="reads that file"):
        mlp().fit(project / "d.npz", Settings(log=project / "d.npz"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_run_whose_output_goes_to_a_full_disk_still_writes_its_model(project):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*COMMAND, *TRAIN, "-o", "out.tflite"],
            cwd=project,
            stdout=full,
            stderr=subprocess.PIPE,
            check=True,
        )
    assert done.stderr.count(b"No space left") == 1
    assert changed(constants(mlp()), load(project / "out.tflite"))


@pytest.mark.parametrize("is_ignored", [False, True])
@needs_posix
def test_a_hang_up_saves_the_weights_unless_under_nohup(project, is_ignored):
    command = [*COMMAND, *TRAIN, "-o", "out.tflite", "--log", "log", "--epochs", "300"]
    process = subprocess.Popen(
        ["nohup"] * is_ignored + command, cwd=project, stdout=subprocess.DEVNULL
    )
    while not (project / "log").exists() and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == (0 if is_ignored else 130)
    assert changed(
        constants(mlp()), load(project / ("out.tflite" if is_ignored else "out.interrupted.tflite"))
    )


@pytest.mark.parametrize("error", [MemoryError(), OSError("gone")])
@pytest.mark.parametrize("more", [[], ["--checkpoint-dir", "saved"]])
def test_any_failure_in_a_run_saves_the_weights(cli, project, monkeypatch, error, more):
    def fail(self, step, loss):
        if step == 3:
            raise error

    monkeypatch.setattr(RunView, "on_step", fail)
    assert "after 3 steps" in cli(*TRAIN, "-o", "out.tflite", *more, status=1).err
    assert changed(constants(mlp()), load("out.last-good.tflite"))


@pytest.mark.parametrize("rows", [5, 60])
def test_an_array_that_is_saved_again_ends_the_run(cli, project, monkeypatch, rows):
    def save_again(self, step, loss):
        if step == 3:
            np.save("x.npy", np.zeros((rows, 6), np.float32))

    os.utime("x.npy", (0, 0))
    monkeypatch.setattr(stored, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(RunView, "on_step", save_again)
    error = cli(*ARRAYS, "--learning-rate", 0.01, "-o", "out.tflite", status=1).err
    assert "x.npy was changed" in error and "after 3 steps are in out.last-good.tflite" in error


def test_an_array_that_is_saved_again_between_runs_is_read_again(project):
    data, model, (x, y) = Data(project / "x.npy", project / "y.npy"), mlp(), blobs(9, seed=1)
    model.evaluate(data)
    np.save(project / "x.npy", x)
    with pytest.raises(DataError, match="9 samples"):
        model.evaluate(data)
    np.save(project / "y.npy", y)
    assert model.evaluate(data).loss == model.evaluate(Data(x, y)).loss


def test_a_second_run_on_a_checkpoint_folder_is_refused_at_once(tmp_path):
    data, settings, refusals = Data(*blobs()), Settings(epochs=1, checkpoint_dir=tmp_path), []

    class Rival(Observer):
        def on_start(self, info):
            with pytest.raises(CheckpointError, match="another run is using") as caught:
                mlp().fit(data, settings)
            refusals.append(caught)

    mlp().fit(data, settings, Rival())
    assert refusals and len(mlp().fit(data, settings).epochs) == 1


class StopsInTheHeadStage(Recorder):
    def on_progress(self, stage, done, total):
        self.steps += stage == "Training the head"


@pytest.mark.parametrize(
    "more", [{}, {"train_last": 1, "optimizer": "sgd"}, {"learning_rate": 0.01, "head_first": 9}]
)
@pytest.mark.parametrize("stop_after", [0, 7])
def test_a_stop_in_the_trials_or_the_head_stage_resumes_to_the_same_bytes(
    tmp_path, stop_after, more
):
    data, whole, stopped, resumed = Data(*blobs()), mlp(), mlp(), mlp()
    expected = whole.fit(data, Settings(num_classes=3, **more))
    settings = Settings(num_classes=3, checkpoint_dir=tmp_path, **more)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(data, settings, StopsInTheHeadStage(stop_after))
    assert changed(constants(mlp()), stopped)
    history = resumed.fit(data, settings, notes := StopsInTheHeadStage())
    assert (
        notes.said("of the head stage") and notes.steps == 2 * history.head.epoch - stop_after - 1
    )
    assert resumed.to_bytes() == whole.to_bytes() and history.head.loss == expected.head.loss


def test_a_checkpoint_knows_a_model_whose_body_was_trained_before_its_new_head(tmp_path):
    def fit_with_body_trained_at(rate):
        model, data = mlp(), Data(*blobs())
        model.fit(data, Settings(learning_rate=rate))
        model.replace_head(4)
        model.fit(data, Settings(learning_rate=0.01, checkpoint_dir=tmp_path))

    fit_with_body_trained_at(0.01)
    with pytest.raises(CheckpointError, match="the model differs"):
        fit_with_body_trained_at(0.02)


@pytest.mark.parametrize("name", ["out.tflite", "package/"])
def test_what_a_killed_write_has_left_is_cleared(tmp_path, name):
    left = tmp_path / f".{name.rstrip('/')}.0123abcd.partial"
    left.mkdir() if name.endswith("/") else left.write_text("half a model")
    with staging(tmp_path / name) as in_use:
        mlp().save(f"{tmp_path}/{name}")
        assert in_use.exists()
    assert [path.name for path in tmp_path.iterdir()] == [name.rstrip("/")]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("rows", [1, 16])
@needs_posix
def test_a_used_stepper_works_in_a_forked_child(rows):
    x, y = blobs(rows, (96, 96, 3))
    stepper, context = cnn(96).stepper(Settings(threads=2)), multiprocessing.get_context("fork")
    stepper.step(x, y)
    loss = context.Value("d")
    child = context.Process(target=lambda: setattr(loss, "value", stepper.step(x, y)), daemon=True)
    child.start()
    child.join(60)
    assert loss.value == stepper.step(x, y)


def test_overlapping_fits_give_blas_its_threads_back():
    second_is_in, first_is_out = threading.Event(), threading.Event()

    class Second(Observer):
        def on_step(self, step, loss):
            second_is_in.set()
            first_is_out.wait(60)

    class First(Observer):
        def on_step(self, step, loss):
            if step == 1:
                other.start()
                second_is_in.wait(60)

    data, settings = Data(*blobs()), Settings(learning_rate=0.01)
    other = threading.Thread(target=mlp().fit, args=(data, settings, Second()))
    with threadpool_limits(2, "blas"):
        mlp().fit(data, settings, First())
        first_is_out.set()
        other.join()
        assert {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"} == {2}


def test_predictions_are_written_as_their_name_says(cli, project):
    Path("names.txt").write_text("=SUM(A1)\nb, c\nd")
    run = ["predict", "m.tflite", "--input", "x.npy", "--labels", "names.txt", "-o"]
    for suffix in "npy", "CSV", "tsv", "json":
        cli(*run, f"p.{suffix}")
    expected = np.load("p.npy")
    for name, delimiter in ("p.CSV", ","), ("p.tsv", "\t"):
        header, *rows = csv.reader(Path(name).read_text().splitlines(), delimiter=delimiter)
        assert header == ["'=SUM(A1)", "b, c", "d"] and (np.float32(rows) == expected).all()
    assert (np.float32(json.loads(Path("p.json").read_text())["y"]) == expected).all()
    assert "but not p.xlsx" in cli(*run, "p.xlsx", status=1).err


def test_two_losses_for_one_output_are_an_error(cli, project):
    assert "both huber and bce" in cli(*TRAIN, "--loss", "huber", "--loss", "bce", status=2).err
