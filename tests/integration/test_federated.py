"""The Flower example, with a real server and two clients on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np

from onert_train import Data, Settings, load
from tests.support import ROOT, assert_close, blobs, mlp, require

X, Y = blobs()
DATA_OPTIONS = {"labels": ["c", "a", "b"], "input_mean": 0.5, "input_std": 2}
SETTINGS = {"loss": "cce", "optimizer": "sgd", "learning_rate": 0.5, "lora_rank": 2}


def run_two_rounds(folder, second_model):
    """Return the exit status of the server and, if it succeeded, those of the clients.

    The first client has class 0 and the second has the others. Each overwrites its model file.
    """
    require("flwr")
    recipe = {"data": DATA_OPTIONS, "steps": 1, "batch_size": None, "settings": SETTINGS}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    for name, rows, model in ("first", Y == 0, mlp()), ("second", Y > 0, second_model):
        model.save(folder / f"{name}.tflite")
        np.savez(folder / f"{name}.npz", x=X[rows], y=np.array(DATA_OPTIONS["labels"])[Y[rows]])
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        address = f"127.0.0.1:{free_port.getsockname()[1]}"
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_HOME": str(folder)}

    def start(script, *arguments):
        command = [sys.executable, ROOT / "examples/federated" / script, *arguments]
        return subprocess.Popen(command, cwd=folder, env=environment)

    server = start("server.py", "recipe.json", "--rounds=2", f"--address={address}")
    clients = [
        start("client.py", f"{name}.tflite", f"{name}.npz", f"{name}.tflite", f"--server={address}")
        for name in ("first", "second")
    ]
    try:
        statuses = [server.wait(120)]
        if server.returncode == 0:
            statuses += [client.wait(120) for client in clients]
        return statuses
    finally:
        for process in server, *clients:
            process.kill()


def get_matrix_updates(model):
    """Return how far each weight matrix has moved from the untrained model's."""
    initial = mlp().weights()
    return {
        name: array - initial[name] for name, array in model.weights().items() if array.ndim == 2
    }


def test_the_server_refuses_clients_with_different_models(tmp_path, capfd):
    trained = mlp()
    trained.fit(Data(X, Y), Settings(epochs=1))
    assert run_two_rounds(tmp_path, trained) == [1]
    assert "different files" in capfd.readouterr().err


def test_a_round_of_one_full_batch_step_equals_that_step_on_the_pooled_data(tmp_path):
    """The clients have different numbers of samples, and each lacks some classes."""
    assert run_two_rounds(tmp_path, mlp()) == [0, 0, 0]
    assert list(load(tmp_path / "first.tflite").labels) == DATA_OPTIONS["labels"]
    centralized = mlp()
    stepper = centralized.stepper(Settings(**SETTINGS))
    for _ in range(2):
        stepper.step((X - 0.5) / 2, Y)
    for name in "first.tflite", "second.tflite":
        assert_close(
            get_matrix_updates(load(tmp_path / name)), get_matrix_updates(centralized), 1e-4
        )
