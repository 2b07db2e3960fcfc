"""Data-parallel training with real MPI ranks on this machine."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, Settings, load
from tests.support import COMMAND, ROOT, assert_close, constants, require

MPIEXEC = require("mpiexec", program=True)
AUTO_RECIPE = ["m.tflite", "--data", "d.npz", "--report", "r.json"]
AUTO_RECIPE += ["--optimizer", "sgd", "--batch-size", "7", "--validation-split", "0.17"]
FIXED_RECIPE = [*AUTO_RECIPE, "--learning-rate", "0.1", "--momentum", "0.9"]


def run_ranks(num_ranks, *arguments, status=0):
    """Run the command line under mpiexec, check its exit status, and return the process."""
    command = [MPIEXEC, "-n", str(num_ranks), *COMMAND, *arguments, "--distributed"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == status, process.stderr
    return process


def run_failing_pair(*second_rank_options):
    """Run two ranks, of which the second has more options. Return their error output."""
    second_rank = ["-n", "1", *COMMAND, *FIXED_RECIPE, *second_rank_options]
    return run_ranks(1, *FIXED_RECIPE, "--distributed", ":", *second_rank, status=1).stderr


def read_epoch_metrics():
    epochs = json.loads(Path("r.json").read_text())["epochs"]
    return [[epoch["loss"], epoch["val_loss"], epoch["accuracy"]] for epoch in epochs]


@pytest.mark.parametrize(
    ("num_ranks", "arguments"), [(2, FIXED_RECIPE), (3, FIXED_RECIPE), (2, AUTO_RECIPE)]
)
def test_ranks_equal_one_process_with_uneven_and_empty_shards(cli, project, num_ranks, arguments):
    cli(*arguments, "-o", "one.tflite")
    expected = read_epoch_metrics()
    out = run_ranks(num_ranks, *arguments, "-o", "many.tflite").stdout
    assert out.count("Wrote many.tflite") == 1
    np.testing.assert_allclose(read_epoch_metrics(), expected, atol=1e-5)
    assert_close(constants(load("many.tflite")), constants(load("one.tflite")))


def test_a_checkpoint_resumes_with_another_number_of_ranks(cli, project):
    cli(*FIXED_RECIPE, "--epochs", 4)
    expected = read_epoch_metrics()
    arguments = [*FIXED_RECIPE, "--checkpoint-dir", "saved"]
    run_ranks(2, *arguments, "--epochs", "1")
    cli(*arguments, "--epochs", 2)
    assert "Resuming" in run_ranks(3, *arguments, "--epochs", "4").stdout
    np.testing.assert_allclose(read_epoch_metrics(), expected, atol=1e-5)


def test_a_failing_rank_ends_all_ranks_with_its_message(cli, project):
    assert "Rank 1: Error: cannot read absent.npz" in run_failing_pair("--data", "absent.npz")


def test_ranks_with_different_data_are_refused(cli, project):
    np.savez("other.npz", x=np.load("x.npy")[:30], y=np.load("y.npy")[:30])
    assert "differ from rank 0's" in run_failing_pair("--data", "other.npz")


def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(cli, project):
    script = "import os, sys; print(os.getpid(), flush=True); os.execv(sys.argv[1], sys.argv[1:])"
    rank = [
        *COMMAND,
        *FIXED_RECIPE,
        "--distributed",
        "--epochs",
        "99999",
        "--checkpoint-dir",
        "saved",
    ]
    command = [MPIEXEC, "-n", "1", *rank, ":", "-n", "1", sys.executable, "-c", script, *rank]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        second_rank_pid = int(next(line for line in process.stdout if line.strip().isdigit()))
        next(line for line in process.stdout if line.startswith(b"    2 "))  # The second epoch.
        os.kill(second_rank_pid, signal.SIGTERM)
        assert b"the same command continues it" in process.communicate(timeout=60)[1]
    assert process.returncode == 130


def test_an_ignored_label_and_a_custom_loss_work_across_ranks(cli, project):
    script = """
import numpy as np
from onert_train import Data, Settings, load

def squared_error(outputs, targets):
    error = outputs[0] - targets[0]
    return (error**2).mean(axis=1), [2 * error / error.shape[1]]

def train(name, targets, **options):
    options |= dict(optimizer="sgd", learning_rate=0.1, batch_size=7, distributed=True)
    model = load("m.tflite")
    model.fit(Data(np.load("x.npy"), targets), Settings(**options))
    model.save(name)

y = np.load("y.npy")
train("ignored_label.tflite", y, ignore_label=1)
train("custom_loss.tflite", np.eye(3)[y], loss=squared_error)
"""
    command = [MPIEXEC, "-n", "3", sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120, check=True)
    x, y = np.load("x.npy"), np.load("y.npy")
    equivalent_runs = [
        ("ignored_label.tflite", Data(x[y != 1], y[y != 1]), None),
        ("custom_loss.tflite", Data(x, y), "mse"),
    ]
    for name, data, loss in equivalent_runs:
        model = load("m.tflite")
        model.fit(data, Settings(optimizer="sgd", learning_rate=0.1, batch_size=7, loss=loss))
        assert_close(constants(load(name)), constants(model))
