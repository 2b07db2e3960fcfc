"""A process stays within `--memory-budget`, or refuses the run and names the minimum."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from onert_train import GraphBuilder
from tests.builders.task_models import make_recurrent_model, make_segmenter
from tests.support import COMMAND, ROOT, assert_close, cnn, dense, mlp, needs_linux, normal, require

pytestmark = needs_linux  # The peak memory is read from /proc.

# A child's peak memory starts at its parent's, so a small shell starts the run and polls it.
POLL_PEAK_MEMORY = '"$@" & while grep VmHWM /proc/$!/status; do sleep 0.05; done; wait $!'


def train_within_budget(folder, budget_mb, *arguments):
    """Train m.tflite, check its peak memory, and return the budget that it ran under.

    If the run refuses the budget, it is repeated with the minimum that it named.
    """
    command = [
        *COMMAND,
        "m.tflite",
        *arguments,
        "--epochs",
        "1",
        "--memory-budget",
        f"{budget_mb}MB",
    ]
    polled = ["sh", "-c", POLL_PEAK_MEMORY, "sh", *command]
    process = subprocess.run(polled, cwd=folder, capture_output=True, text=True, check=False)
    if process.returncode:
        assert "Chosen" not in process.stdout  # It refused before it searched for a recipe.
        minimum_mb = int(re.search(r"minimum for this run is (\d+)", process.stderr)[1])
        return train_within_budget(folder, minimum_mb, *arguments)
    peak_kb = max(map(int, re.findall(r"VmHWM:\s+(\d+)", process.stdout)))
    assert peak_kb <= budget_mb * 1024
    return budget_mb


def measure_peak_mb(folder, *arguments):
    """Run a command that must succeed, and return its peak memory."""
    polled = ["sh", "-c", POLL_PEAK_MEMORY, "sh", *COMMAND, *arguments]
    process = subprocess.run(polled, cwd=folder, capture_output=True, text=True, check=True)
    return max(map(int, re.findall(r"VmHWM:\s+(\d+)", process.stdout))) / 1024


@pytest.mark.parametrize(("suffix", "max_budget_mb"), [("png", 300), ("jpg", 200)])
def test_the_budget_covers_decoding_a_large_image(tmp_path, suffix, max_budget_mb):
    image = require("PIL.Image")
    cnn(classes=2).save(tmp_path / "m.tflite")
    for name in "train/a", "train/b", "val/a":
        folder = tmp_path / "photos" / name
        folder.mkdir(parents=True)
        image.new("RGB", (8, 8)).save(folder / "1.png")
    image.new("RGB", (8000, 6000)).save(tmp_path / f"photos/val/a/2.{suffix}")
    options = ["--data", "photos", "--input-range", "0..1", "--allow-worse"]
    assert train_within_budget(tmp_path, 200, *options) <= max_budget_mb


def test_the_budget_covers_millions_of_samples(tmp_path):
    mlp().save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=np.zeros((2_000_000, 6), np.uint8), y=np.arange(2_000_000) % 3)
    options = ["--data", "d.npz", "--batch-size", "4096", "--validation-split", "0.1"]
    assert train_within_budget(tmp_path, 80, *options) < 200


def test_the_budget_covers_many_classes(tmp_path):
    b = GraphBuilder()
    b.build(b.op("SOFTMAX", dense(b, b.input((1, 16)), 100_000))).save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=normal(128, 16), y=np.arange(128) * 700)
    assert train_within_budget(tmp_path, 150, "--data", "d.npz") == 150


def test_the_budget_covers_a_long_sequence(tmp_path):
    make_recurrent_model().save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=normal(8, 1000, 4), y=normal(8, 1000, 2))
    options = ["--data", "d.npz", "--state", "h=next", "--validation-split", "0.25"]
    assert train_within_budget(tmp_path, 100, *options, "--allow-worse") < 150


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_the_budget_covers_writing_predictions(tmp_path, suffix):
    make_segmenter().save(tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", np.zeros((3000, 48, 48, 3), np.uint8))  # The masks take 138 MB.
    arguments = ["predict", "m.tflite", "x.npy", "-o", f"y.{suffix}", "--memory-budget", "100MB"]
    assert measure_peak_mb(tmp_path, *arguments) <= 100


def test_the_budget_covers_a_progressive_jpeg(tmp_path):
    image = require("PIL.Image").new("RGB", (4000, 3000), "red")
    for name in "abc":
        (tmp_path / "data" / name).mkdir(parents=True)
        image.save(tmp_path / "data" / name / "1.jpg", progressive=True)
    cnn().save(tmp_path / "m.tflite")
    options = "--data", "data", "--input-range", "0..1", "--num-classes", "auto"
    assert train_within_budget(tmp_path, 80, *options) < 200


def measure_smoke_run(model_path, *options):
    """Train for one epoch in a new process. Return its report and its peak memory in MB."""
    script = (
        "import sys; from onert_train.cli import run; status = run(sys.argv[1:]); "
        "print(open('/proc/self/status').read()); sys.exit(status)"
    )
    report = model_path.with_name("report.json")
    arguments = [model_path, "--epochs", 1, "--batch-size", 4, "--threads", 2, "--report", report]
    arguments += ["--allow-worse", "-o", model_path.with_name("out.circle"), *options]
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", process.stdout)[1])
    return json.loads(report.read_text()), peak_kb / 1024


def test_mobilenet_keeps_to_its_plan_and_its_budget(mobilenet, backend, cli):
    unlimited, peak_mb = measure_smoke_run(mobilenet, "--backend", backend)
    assert abs(unlimited["run"]["planned_bytes"] / 2**20 / peak_mb - 1) < 0.15
    assert peak_mb < 220
    options = ["--backend", backend, "--batch-size", 4, "--threads", 2]
    refusal = cli(mobilenet, "--memory-budget", "60MB", *options, status=1).err
    minimum_mb = int(re.search(r"the minimum for this run is (\d+)MB", refusal)[1])
    for budget_mb in max(140, minimum_mb + 10), minimum_mb:
        limited, peak_mb = measure_smoke_run(
            mobilenet, "--backend", backend, "--memory-budget", f"{budget_mb}MB"
        )
        assert peak_mb <= budget_mb
        assert_close(limited["epochs"][0]["loss"], unlimited["epochs"][0]["loss"], 1e-4)
    assert limited["run"]["recomputes"]
