"""The Flower example, with a real server and two clients on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError, load
from tests.support import ROOT, assert_close, blobs, mlp, require

X, Y = blobs()
DATA = {"labels": ["c", "a", "b"], "input_mean": 0.5, "input_std": 2}
SGD = {"loss": "cce", "optimizer": "sgd", "learning_rate": 0.5, "lora_rank": 2}


def run_rounds(tmp_path, other_model):
    """Returns the exit statuses of the server and the clients."""
    require("flwr")
    recipe = {"data": DATA, "steps": 1, "batch_size": None, "settings": SGD}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    for name, rows, model in ("one", Y == 0, mlp()), ("other", Y > 0, other_model):
        model.save(tmp_path / f"{name}.tflite")
        np.savez(tmp_path / f"{name}.npz", x=X[rows], y=np.array(DATA["labels"])[Y[rows]])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    programs = [["server.py", "recipe.json", "--rounds=2", f"--address={address}"]]
    programs += [
        ["client.py", f"{name}.tflite", f"{name}.npz", f"{name}.tflite", f"--server={address}"]
        for name in ("one", "other")
    ]
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_HOME": str(tmp_path)}
    running = [
        subprocess.Popen(
            [sys.executable, ROOT / "examples/federated" / script, *arguments],
            cwd=tmp_path,
            env=environment,
        )
        for script, *arguments in programs
    ]
    try:
        return [
            server := running[0].wait(120),
            *(own.wait(120) for own in running[1:] if not server),
        ]
    finally:
        for process in running:
            process.kill()


def test_clients_with_different_files_end_the_rounds(tmp_path, capfd):
    (other := mlp()).fit(Data(X, Y), Settings(epochs=1))
    assert run_rounds(tmp_path, other) == [1]
    assert "different files" in capfd.readouterr().err


def test_a_round_of_one_full_step_is_that_step_on_the_joined_data(tmp_path):
    """The clients' data is unequal, and each lacks classes."""
    assert run_rounds(tmp_path, mlp()) == [0, 0, 0]
    assert list(load(tmp_path / "one.tflite").labels) == DATA["labels"]
    stepper = (joined := mlp()).stepper(Settings(**SGD))
    for _ in range(2):
        stepper.step((X - 0.5) / 2, Y)
    changes = [
        {
            name: own - mlp().weights()[name]
            for name, own in model.weights().items()
            if own.ndim == 2
        }
        for model in (joined, load(tmp_path / "one.tflite"), load(tmp_path / "other.tflite"))
    ]
    assert_close(changes[1], changes[0], 1e-4)
    assert_close(changes[2], changes[0], 1e-4)


@pytest.mark.parametrize(
    ("choice", "shapes"),
    [({"lora_rank": 2}, [(8, 2), (2, 6), (3, 2), (2, 8)]), ({"train_last": 1}, [(3, 8), (3,)])],
)
def test_a_stepper_gives_and_takes_only_what_trains(choice, shapes):
    one, other = models = mlp(), mlp()
    first, second = (model.stepper(Settings(learning_rate=0.1, **choice)) for model in models)
    with pytest.raises(SettingsError, match="the first step decides"):
        first.weights()
    first.step(X, Y)
    second.step(X, Y, learning_rate=0)
    assert other.to_bytes() == mlp().to_bytes() != one.to_bytes()
    assert [array.shape for array in first.weights().values()] == shapes
    second.set_weights(first.weights())
    assert other.to_bytes() == one.to_bytes()
    name, array = next(iter(first.weights().items()))
    for wrong in {name: array[1:]}, {name: array * np.nan}, {name: 0 * array, "other": array}:
        with pytest.raises(DataError):
            second.set_weights(wrong)
    assert other.to_bytes() == one.to_bytes()


def test_a_step_takes_targets_from_one_place():
    with pytest.raises(DataError, match="its own targets"):
        mlp().stepper().step(Data(X, Y), Y)
