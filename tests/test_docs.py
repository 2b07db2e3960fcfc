"""Runs the commands and the code that the manual shows, on small stand-ins for its files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from examples.mobilenetv2.prepare_data import SOURCE as FASHION_MNIST
from onert_train.graph import limits
from scripts.operator_table import PAGE, current_page
from tests.support import ROOT, blobs, cnn, mlp, require

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
ENVIRONMENT = os.environ | {
    "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
}
RUN_BY_CI = ("scripts/", "pip install", "python -m benchmarks")  # Or too slow for it.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def folder(project):
    image, (x, y) = require("PIL.Image"), blobs()
    shutil.copytree(ROOT / "examples", project / "examples")
    (project / "m.tflite").rename(project / "model.tflite")
    (project / "d.npz").rename(project / "data.npz")
    mlp(format="circle").save(project / "model.circle")
    for name in "mobilenet.tflite", "mobilenet_v2_1.0_224_quant.tflite":
        cnn(classes=7).save(project / name)
    np.savetxt(
        project / "table.csv", np.c_[x, y], delimiter=",", header="a,b,c,d,e,f,label", comments=""
    )
    x.tofile(project / "x.bin")
    np.eye(3, dtype=np.float32)[y].tofile(project / "y.bin")
    for i in range(15):
        (project / "photos" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        image.new("RGB", (9, 9), (80 * (i % 3), i, 0)).save(
            project / "photos" / "abc"[i % 3] / f"{i}.png"
        )
    return project


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_and_code_run(page, folder):
    commands = [block for block in blocks(page, "sh") if not block.startswith(RUN_BY_CI)]
    commands += [
        line for job in blocks(page, "yaml") for line in re.findall(r"run: (onert-train .*)", job)
    ]
    programs = [
        ["bash", "-ec", block]
        for block in commands
        if "fashion" not in block or FASHION_MNIST.is_dir()
    ]
    code = "\n".join(blocks(page, "python"))
    if "added = row(" in code:
        code += "\nfrom tests.graph import test_ops"
        code += "\ntest_ops.test_gradient_matches_finite_differences(added)"
        code += "\ntest_ops.test_forward_matches_the_judge(added, 'numpy', None)"
    for program in [*programs, [sys.executable, "-c", code]]:
        done = subprocess.run(
            program, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"{program[-1]}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_the_operator_table_is_current():
    assert PAGE.read_text() == current_page(), "run scripts/operator_table.py"


def test_the_limits_are_the_documented_ones():
    text = Path(ROOT, "docs/formats.md").read_text()
    for limit in (
        limits.MAX_TENSORS,
        limits.MAX_OPERATORS,
        limits.MAX_RANK,
        limits.MAX_ELEMENTS,
        limits.MAX_WINDOW_CELLS,
    ):
        assert f"| {limit:,} |" in text
