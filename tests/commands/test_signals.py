"""A signal ends a run early, and its weights are saved."""

import signal
import subprocess
import time

import pytest

from onert_train import Data, load
from tests.support import COMMAND, blobs, changed, constants, mlp, needs_posix

pytestmark = needs_posix

TRAIN = [*COMMAND, "m.tflite", "--data", "d.npz", "--learning-rate", "0.01", "-o", "out.tflite"]


def test_ctrl_c_without_a_checkpoint_folder_saves_the_weights(project):
    command = [*TRAIN, "--epochs", "999999"]
    with subprocess.Popen(
        command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stdout if line.startswith(b"    5 "))  # The fifth epoch.
        process.send_signal(signal.SIGINT)
        assert b"out.interrupted.tflite" in process.communicate()[1]
    assert process.returncode == 130
    assert not (project / "out.tflite").exists()
    data = Data(*blobs())
    assert load(project / "out.interrupted.tflite").evaluate(data).loss < mlp().evaluate(data).loss


@pytest.mark.parametrize(
    ("launcher", "status", "written_file"),
    [([], 130, "out.interrupted.tflite"), (["nohup"], 0, "out.tflite")],
)
def test_a_hang_up_interrupts_the_run_unless_it_is_under_nohup(
    project, launcher, status, written_file
):
    command = [*launcher, *TRAIN, "--log", "log", "--epochs", "300"]
    process = subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL)
    while not (project / "log").exists() and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == status
    assert changed(constants(mlp()), load(project / written_file))
