"""Reading large annotations stays within `--memory-budget`, or is refused before it does not."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.builders.task_datasets import (
    generate_scenes,
    to_coco_json,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter, make_ssd
from tests.support import needs_linux, require

pytestmark = needs_linux  # The peak memory is read from /proc.

RUN_AND_SHOW_PEAK = (
    "import sys; from onert_train.cli import run; status = run(sys.argv[1:]); "
    "print(open('/proc/self/status').read()); sys.exit(status)"
)


def run_within_budget(folder, model, budget_mb):
    """Train on `folder/data` in a new process, check its peak memory, and return the process."""
    model.save(folder / "m.tflite")
    options = f"--num-classes auto --epochs 1 --learning-rate 0.001 --memory-budget {budget_mb}MB"
    command = [sys.executable, "-c", RUN_AND_SHOW_PEAK, "m.tflite", "--data", "data"]
    process = subprocess.run(
        [*command, *options.split()], cwd=folder, capture_output=True, text=True, check=False
    )
    assert int(re.search(r"VmHWM:\s*(\d+)", process.stdout)[1]) <= budget_mb * 1024
    return process


def test_the_budget_covers_a_large_coco_file(tmp_path):
    objects_by_file = {}
    for row, (image, objects) in enumerate(generate_scenes(8)):
        write_file(tmp_path / f"data/{row}.png", image)
        objects_by_file[f"{row}.png"] = objects * 20
    content = json.loads(to_coco_json(objects_by_file))
    for annotation in content["annotations"]:  # As Python objects, these would take 60 MB.
        annotation["segmentation"] = [[1.5] * 8000]
    write_file(tmp_path / "data/labels.json", json.dumps(content))
    process = run_within_budget(tmp_path, make_ssd(), 100)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("mode", "fits"), [("L", True), ("RGB", False)])
def test_the_budget_covers_a_large_mask(tmp_path, mode, fits):
    pillow = require("PIL.Image")
    folder = write_segmentation_dataset(tmp_path / "data", count=4)
    write_file(folder / "images/large.png", np.zeros((40, 60, 3), np.uint8))
    mask = pillow.new(mode, (4800, 3200))
    mask.save(folder / "masks/large.png", compress_level=1)
    process = run_within_budget(tmp_path, make_segmenter(), 115)
    assert process.returncode == (0 if fits else 1), process.stderr
    assert ("reading the largest mask" in process.stderr) != fits
