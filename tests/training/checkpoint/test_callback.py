"""Saving checkpoints during a run, and resuming from them."""

import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest

from onert_train import CheckpointError, Data, DivergedError, Observer, Settings
from onert_train.training.checkpoint import callback as checkpoint_callback
from onert_train.training.checkpoint.file import read_checkpoint
from tests.support import COMMAND, IS_POSIX, Recorder, blobs, mlp
from tests.training.checkpoint.runs import RUNS, train

X, Y = blobs()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_is_interrupted_three_times_equals_an_uninterrupted_one(name, tmp_path, backend):
    for steps in 1, 3, 2:
        with pytest.raises(KeyboardInterrupt):
            train(name, tmp_path, Recorder(stop_after=steps), backend=backend)
    recorder = Recorder()
    expected = train(name, backend=backend)
    assert train(name, tmp_path, recorder, backend=backend) == expected
    assert recorder.said("Resuming")
    assert train(name, tmp_path, backend=backend) == expected  # From the final checkpoint.
    assert len(list(tmp_path.iterdir())) == 2


def test_more_epochs_continue_a_finished_run(tmp_path):
    train(folder=tmp_path, schedule=None)
    recorder = Recorder()
    continued = train(folder=tmp_path, observer=recorder, epochs=5, schedule=None)
    assert continued == train(epochs=5, schedule=None)
    assert recorder.steps == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch_size": 4}, "--batch-size was 8 and is 4"),
        ({"arrays": (X + 1e-3, Y)}, "the data differs"),
        ({"model": mlp((6, 9, 3))}, "the model differs"),
        ({"epochs": 2}, "beyond --epochs 2"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(tmp_path, overrides, message):
    train(folder=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        train(folder=tmp_path, **overrides)


def test_the_checkpoint_of_another_backbone_is_refused_after_replace_head(tmp_path):
    def pretrain_and_fine_tune(pretraining_learning_rate):
        model = mlp()
        data = Data(X, Y)
        model.fit(data, Settings(learning_rate=pretraining_learning_rate))
        model.replace_head(4)
        model.fit(data, Settings(learning_rate=0.01, checkpoint_dir=tmp_path))

    pretrain_and_fine_tune(0.01)
    with pytest.raises(CheckpointError, match="the model differs"):
        pretrain_and_fine_tune(0.02)


def test_a_damaged_checkpoint_falls_back_to_the_previous_one(tmp_path):
    expected = train(folder=tmp_path)
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-100] + bytes(100))
    recorder = Recorder()
    assert train(folder=tmp_path, observer=recorder) == expected
    assert recorder.said("falling back")
    assert recorder.steps == 8
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="every checkpoint is damaged"):
        train(folder=tmp_path)


def test_divergence_leaves_a_checkpoint_of_the_last_good_state(tmp_path):
    with pytest.raises(DivergedError):
        train(folder=tmp_path, optimizer="sgd", learning_rate=1e15, loss="cce", schedule=None)
    assert read_checkpoint(max(tmp_path.iterdir())).header["updates"] >= 1


def test_a_second_run_is_refused_while_the_folder_is_in_use(tmp_path):
    data = Data(X, Y)
    settings = Settings(epochs=1, checkpoint_dir=tmp_path)
    refusals = []

    class StartsSecondRun(Observer):
        def on_start(self, info):
            with pytest.raises(CheckpointError, match="another run is using") as refusal:
                mlp().fit(data, settings)
            refusals.append(refusal)

    mlp().fit(data, settings, StartsSecondRun())
    assert refusals
    assert len(mlp().fit(data, settings).epochs) == 1


def test_saving_takes_a_bounded_share_of_a_run_with_many_epochs(tmp_path, monkeypatch):
    """On a fake clock, an epoch takes one tick, and a large checkpoint one per epoch in it."""
    ticks = {"training": 0, "saving": 0}
    write_checkpoint = checkpoint_callback.write_checkpoint

    def write_slowly(path, header, *arguments):
        num_epochs = len(header["progress"]["history"])
        if num_epochs > 100:
            ticks["saving"] += num_epochs
        write_checkpoint(path, header, *arguments)

    class EpochClock(Observer):
        def on_epoch(self, epoch):
            ticks["training"] += 1

    fake_time = SimpleNamespace(monotonic=lambda: sum(ticks.values()))
    monkeypatch.setattr(checkpoint_callback, "write_checkpoint", write_slowly)
    monkeypatch.setattr(checkpoint_callback, "time", fake_time)
    settings = Settings(
        epochs=3000, learning_rate=0.01, checkpoint_dir=tmp_path, checkpoint_every=1e9
    )
    mlp().fit(Data(*blobs(3)), settings, EpochClock())
    assert ticks["saving"] < 2 * 3000
    recorder = Recorder()
    mlp().fit(Data(*blobs(3)), settings, recorder)
    assert recorder.said("after 3000 epochs")


def test_a_process_that_is_killed_twenty_times_writes_the_same_bytes(project):
    x, y = blobs(3000)
    np.savez(project / "d.npz", x=x, y=y)
    command = [*COMMAND, "m.tflite", "--data", "d.npz"]
    command += ["--epochs", "8", "--batch-size", "2", "--learning-rate", "0.01"]
    subprocess.run(
        [*command, "-o", "expected.tflite"], cwd=project, check=True, capture_output=True
    )

    # Each signal is paired with the exit status of a process that it stopped.
    if IS_POSIX:
        kill = (signal.SIGKILL, -9)
        signals = [kill, (signal.SIGINT, 130), kill, (signal.SIGTERM, 130)] * 5
    else:
        # On Windows, another process can only be killed, and SIGTERM does that.
        signals = [(signal.SIGTERM, 1)] * 20
    command += ["-o", "killed.tflite", "--checkpoint-dir", "saved"]
    saving_often = [*command, "--checkpoint-every", "0.005"]
    rng = np.random.default_rng(0)
    num_stopped = 0
    for signal_number, stopped_status in signals:
        with subprocess.Popen(
            saving_often, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            next(line for line in process.stdout if line.startswith(b"Memory"))
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(signal_number)
            assert b"Traceback" not in process.communicate()[1]
        if process.returncode == stopped_status:
            num_stopped += 1
    assert num_stopped >= 10
    subprocess.run(command, cwd=project, check=True, capture_output=True)
    assert (project / "killed.tflite").read_bytes() == (project / "expected.tflite").read_bytes()
