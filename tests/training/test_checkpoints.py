import contextlib
import hashlib
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onert_train import CheckpointError, Data, DivergedError, Settings, load
from onert_train.training.checkpoint_file import read_checkpoint
from tests.circle.test_untrusted import damaged
from tests.graph import test_quantized
from tests.support import COMMAND, IS_POSIX, Recorder, assert_close, blobs, cnn, mlp, needs_posix

X, Y = blobs()
IMAGES = blobs(40, (12, 12, 3))
RUNS = {
    "adam": (mlp, (X, Y), {"learning_rate": 0.05, "schedule": "cosine", "warmup": 3}),
    "best": (
        mlp,
        (X, Y),
        {
            "learning_rate": 3,
            "optimizer": "sgd",
            "momentum": 0.5,
            "keep_best": True,
            "validation_split": 0.3,
        },
    ),
    "recipe": (cnn, IMAGES, {}),
    "stages": (cnn, IMAGES, {"learning_rate": 0.01, "head_first": 2, "step_scale": "rms"}),
    "cached": (cnn, IMAGES, {"learning_rate": 0.01, "train_last": 1, "lora_rank": 2}),
    "quantized": (
        lambda: test_quantized.build("int8"),
        (test_quantized.X[:40], test_quantized.Y[:40]),
        {"learning_rate": 0.05},
    ),
}


def run(name="adam", folder=None, observer=None, data=None, model=None, **changes):
    make, arrays, settings = RUNS[name]
    model = model or make()
    settings = Settings(
        **{
            "epochs": 3,
            "batch_size": 8,
            "checkpoint_dir": folder and str(folder),
            **settings,
            **changes,
        }
    )
    history = model.fit(Data(*data or arrays), settings, observer)
    return model.to_bytes(), [(epoch.loss, epoch.val_loss) for epoch in history.epochs]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_in_pieces_equals_one_left_alone(name, tmp_path, backend):
    for steps in 1, 3, 2:
        with pytest.raises(KeyboardInterrupt):
            run(name, tmp_path, Recorder(stop_after=steps), backend=backend)
    rest = Recorder()
    assert (
        run(name, tmp_path, rest, backend=backend)
        == run(name, backend=backend)
        == run(name, tmp_path, backend=backend)
    )
    assert rest.said("Resuming")
    assert len(list(tmp_path.iterdir())) == 2


def test_more_epochs_continue_the_run(tmp_path):
    run(folder=tmp_path, schedule=None)
    more = Recorder()
    assert run(folder=tmp_path, observer=more, epochs=5, schedule=None) == run(
        epochs=5, schedule=None
    )
    assert more.steps == 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 4}, "--batch-size was 8 and is 4"),
        ({"data": (X + 1e-3, Y)}, "the data differs"),
        ({"model": mlp((6, 9, 3))}, "the model differs"),
        ({"epochs": 2}, "beyond --epochs 2"),
    ],
)
def test_another_runs_checkpoint_is_refused(tmp_path, changes, message):
    run(folder=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        run(folder=tmp_path, **changes)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    expected, notes = run(folder=tmp_path), Recorder()
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-100] + bytes(100))
    assert run(folder=tmp_path, observer=notes) == expected
    assert notes.said("falling back") and notes.steps == 8
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="every checkpoint is damaged"):
        run(folder=tmp_path)


def test_damage_behind_a_valid_checksum_and_a_newer_format(tmp_path):
    run(folder=tmp_path)
    path, rng, read = max(tmp_path.iterdir()), np.random.default_rng(0), 0
    body = path.read_bytes()[:-32]

    def reread(content):
        path.write_bytes(content + hashlib.sha256(content).digest())
        return read_checkpoint(path)

    for _ in range(500):
        with contextlib.suppress(CheckpointError):
            read += bool(reread(damaged(body, rng)))
    assert 0 < read < 500
    with pytest.raises(CheckpointError, match="has format 3"):
        reread(body[:8] + b"\3" + body[9:])


@pytest.mark.parametrize(
    ("name", "model", "data", "more", "steps_left"),
    [
        ("checkpoint-000001", "model", "data", {"keep_best": True, "shuffle": False}, 4),
        ("lora", "model", "data", {"lora_rank": 2}, 3),
        ("int8", "int8", "pictures", {}, 3),
        ("int8-lora", "int8", "pictures", {"lora_rank": 2}, 3),
    ],
)
def test_format_1_still_resumes(tmp_path, name, model, data, more, steps_left):
    """The files in `format1/` are as release 0.1 stored them, the last three within an epoch."""
    stored, notes = Path(__file__).with_name("format1"), Recorder()
    shutil.copy(stored / f"{name}.otc", tmp_path / "checkpoint-000001.otc")
    data = Data.open(stored / f"{data}.npz")
    resumed, alone = (load(stored / f"{model}.tflite") for _ in range(2))
    settings = Settings(epochs=3, batch_size=8, learning_rate=0.05, **more)
    history = resumed.fit(data, replace(settings, checkpoint_dir=str(tmp_path)), notes)
    for ours, theirs in zip(history.epochs, alone.fit(data, settings).epochs, strict=True):
        assert_close([ours.loss, ours.accuracy], [theirs.loss, theirs.accuracy])
    assert notes.steps == steps_left
    assert_close(resumed.weights(), alone.weights())


def test_divergence_leaves_a_checkpoint_of_the_last_good_state(tmp_path):
    with pytest.raises(DivergedError):
        run(folder=tmp_path, optimizer="sgd", learning_rate=1e15, loss="cce", schedule=None)
    assert read_checkpoint(max(tmp_path.iterdir())).header["updates"] >= 1


def test_killed_at_twenty_moments_a_run_writes_the_same_bytes(project):
    np.savez(project / "d.npz", **dict(zip("xy", blobs(3000), strict=True)))
    command = [
        *COMMAND,
        "m.tflite",
        "--data",
        "d.npz",
        "--epochs",
        "8",
        "--batch-size",
        "2",
        "--learning-rate",
        "0.01",
    ]
    subprocess.run([*command, "-o", "alone.tflite"], cwd=project, check=True, capture_output=True)
    command += ["-o", "killed.tflite", "--checkpoint-dir", "saved", "--checkpoint-every", "0.005"]
    rng, stopped = np.random.default_rng(0), 0
    # On Windows, a process can only be killed from outside, and SIGTERM does that.
    kill = getattr(signal, "SIGKILL", signal.SIGTERM)
    for number in [kill, signal.SIGINT, kill, signal.SIGTERM] * 5 if IS_POSIX else [kill] * 20:
        with subprocess.Popen(
            command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            next(line for line in process.stdout if line.startswith(b"Memory"))
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        stopped += process.returncode == (130 if number != kill else -9 if IS_POSIX else 1)
    assert stopped >= 10
    subprocess.run(command[:-2], cwd=project, check=True, capture_output=True)
    assert (project / "killed.tflite").read_bytes() == (project / "alone.tflite").read_bytes()


@needs_posix
def test_ctrl_c_without_a_checkpoint_folder_keeps_the_weights(project):
    command = [
        *COMMAND,
        "m.tflite",
        "--data",
        "d.npz",
        "--epochs",
        "999999",
        "--learning-rate",
        "0.01",
        "-o",
        "out.tflite",
    ]
    with subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stdout if line.startswith(b"    5 "))
        process.send_signal(signal.SIGINT)
        assert b"out.interrupted.tflite" in process.communicate()[1]
    assert process.returncode == 130
    assert not (project / "out.tflite").exists()
    assert (
        load(project / "out.interrupted.tflite").evaluate(Data(X, Y)).loss
        < mlp().evaluate(Data(X, Y)).loss
    )
