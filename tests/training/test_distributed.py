"""With real ranks on this machine."""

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
RUN = [
    "m.tflite",
    "--data",
    "d.npz",
    "--optimizer",
    "sgd",
    "--batch-size",
    "7",
    "--validation-split",
    "0.17",
    "--report",
    "r.json",
]
PLAIN = [*RUN, "--learning-rate", "0.1", "--momentum", "0.9"]


def ranks(count, *arguments, status=0):
    done = subprocess.run(
        [MPIEXEC, "-n", str(count), *COMMAND, *arguments, "--distributed"],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done


def figures():
    return [
        [e["loss"], e["val_loss"], e["accuracy"]]
        for e in json.loads(Path("r.json").read_text())["epochs"]
    ]


@pytest.mark.parametrize(("count", "arguments"), [(2, PLAIN), (3, PLAIN), (2, RUN)])
def test_ranks_equal_one_process_with_uneven_and_empty_shares(cli, project, count, arguments):
    cli(*arguments, "-o", "one.tflite")
    expected = figures()
    assert ranks(count, *arguments, "-o", "many.tflite").stdout.count("Wrote many.tflite") == 1
    np.testing.assert_allclose(figures(), expected, atol=1e-5)
    assert_close(constants(load("many.tflite")), constants(load("one.tflite")))


def test_a_checkpoint_resumes_with_another_number_of_ranks(cli, project):
    cli(*PLAIN, "--epochs", 4)
    expected, saved = figures(), [*PLAIN, "--checkpoint-dir", "saved"]
    ranks(2, *saved, "--epochs", "1")
    cli(*saved, "--epochs", 2)
    assert "Resuming" in ranks(3, *saved, "--epochs", "4").stdout
    np.testing.assert_allclose(figures(), expected, atol=1e-5)


def test_a_failing_rank_ends_the_job_with_its_message(cli, project):
    broken = [*COMMAND, *PLAIN, "--distributed", "--data", "absent.npz"]
    done = ranks(1, *PLAIN, "--distributed", ":", "-n", "1", *broken, status=1)
    assert "Rank 1: Error: cannot read absent.npz" in done.stderr


def test_ranks_with_different_data_are_refused(cli, project):
    np.savez("other.npz", x=np.load("x.npy")[:30], y=np.load("y.npy")[:30])
    done = ranks(
        1,
        *PLAIN,
        "--distributed",
        ":",
        "-n",
        "1",
        *COMMAND,
        *PLAIN,
        "--data",
        "other.npz",
        status=1,
    )
    assert "differ from rank 0's" in done.stderr


def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(cli, project):
    script = "import os, sys; print(os.getpid(), flush=True); os.execv(sys.argv[1], sys.argv[1:])"
    run = [*COMMAND, *PLAIN, "--distributed", "--epochs", "99999", "--checkpoint-dir", "saved"]
    command = [MPIEXEC, "-n", "1", *run, ":", "-n", "1", sys.executable, "-c", script, *run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        second = int(next(line for line in job.stdout if line.strip().isdigit()))
        next(line for line in job.stdout if line.startswith(b"    2 "))
        os.kill(second, signal.SIGTERM)
        assert b"the same command continues it" in job.communicate(timeout=60)[1]
    assert job.returncode == 130


def test_an_ignored_label_and_a_users_loss_across_ranks(cli, project):
    script = """
import numpy as np
from onert_train import Data, Settings, load
from tests.tasks.test_losses import squared_error
x, y = np.load("x.npy"), np.load("y.npy")
common = dict(optimizer="sgd", learning_rate=0.1, batch_size=7, distributed=True)
runs = ("a", y, {"ignore_label": 1}), ("b", np.eye(3)[y], {"loss": squared_error})
for name, targets, more in runs:
    model = load("m.tflite")
    model.fit(Data(x, targets), Settings(**common, **more))
    model.save(f"{name}.tflite")
"""
    command = [MPIEXEC, "-n", "3", sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120, check=True)
    x, y = np.load("x.npy"), np.load("y.npy")
    for name, data, loss in ("a", Data(x[y != 1], y[y != 1]), None), ("b", Data(x, y), "mse"):
        model = load("m.tflite")
        model.fit(data, Settings(optimizer="sgd", learning_rate=0.1, batch_size=7, loss=loss))
        assert_close(constants(load(f"{name}.tflite")), constants(model))
