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
from onert_train import GraphBuilder
from onert_train.graph import limits
from scripts.operator_table import PAGE, current_page
from tests.deployed.subgraphs import cell, streaming, two_signatures
from tests.jobs import models
from tests.jobs.material import review_files, sound_folder
from tests.language.models import write_bundle, write_chats
from tests.support import ROOT, blobs, cnn, dense, mlp, needs_posix, normal, require

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
ENVIRONMENT = os.environ | {
    "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
}
NOT_RUN_HERE = {  # By how a command starts.
    "python scripts/": "run by .ci/run",
    "pip install": "scripts/test-install covers installing",
    "python -m benchmarks": "too slow, and needs PyTorch and TensorFlow",
}


def page_name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Each fenced block's language, which may be empty, and its text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.M | re.S)


def is_excused(block):
    return all(line.startswith(tuple(NOT_RUN_HERE)) for line in block.splitlines())


def programs(page):
    """In the page's order. Its Python blocks build on each other, so they are one last program."""
    commands, code = [], ""
    for language, block in blocks(page):
        if language == "sh" and not is_excused(block):
            commands.append(block)
        elif language == "yaml":
            commands += re.findall(r"run: (onert-train .*)", block)
        elif language == "python":
            code += block
    if "added = row(" in code:
        code += "\nfrom tests.graph import test_ops"
        code += "\ntest_ops.test_gradient_matches_finite_differences(added)"
        code += "\ntest_ops.test_forward_matches_the_judge(added, 'numpy', None)"
    shell = [["bash", "-ec", command] for command in commands]
    return [*shell, [sys.executable, "-c", code]] if code else shell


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
    np.savetxt(project / "weights.txt", 1 + y)
    x.tofile(project / "x.bin")
    np.eye(3, dtype=np.float32)[y].tofile(project / "y.bin")
    for i in range(15):
        (project / "photos" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        image.new("RGB", (9, 9), (80 * (i % 3), i, 0)).save(
            project / "photos" / "abc"[i % 3] / f"{i}.png"
        )
    (project / "new_photos" / "d").mkdir(parents=True)
    image.new("RGB", (9, 9), "blue").save(project / "new_photos" / "d" / "1.png")
    shutil.copytree(project / "photos" / "a", project / "unlabelled")
    streaming().save(project / "wake_word.tflite")
    two_signatures().save(project / "two_ways.tflite")
    b = GraphBuilder()
    memory = cell(b, b.input((1, 3)), b.input((1, 4), name="memory"))
    outputs = b.op("SOFTMAX", dense(b, memory, 2)), b.op("NEG", memory, name="next_memory")
    b.build(*outputs, format="tflite").save(project / "denoiser.tflite")
    np.save(project / "frames.npy", normal(8, 5, 3))
    np.save(project / "heard.npy", np.arange(8) % 2)
    models.ssd().save(project / "ssd.tflite")
    models.segmenter().save(project / "deeplab.tflite")
    models.listener().save(project / "yamnet.tflite")
    models.reader().save(project / "minilm.circle")
    mlp((6, 3, 6), None).save(project / "autoencoder.tflite")
    np.save(project / "faulty.npy", y == 2)
    sound_folder(project / "sounds")
    review_files(project)
    write_bundle(project / "smollm2.litertlm")
    write_chats(project / "chats.jsonl")
    (project / "labels.txt").write_text("a\nb\nc\n")
    return project


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=page_name)
def test_a_page_with_code_runs_some_or_has_a_reason(page):
    assert programs(page) or all(is_excused(block) for _, block in blocks(page)), (
        "no block runs: mark one as sh or python, or give the reason in NOT_RUN_HERE"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=page_name)
@needs_posix
def test_the_commands_and_code_run(page, folder):
    for program in programs(page):
        if "fashion" in program[-1] and not FASHION_MNIST.is_dir():
            pytest.skip("the rest of the page needs Debian's dataset-fashion-mnist")
        if "mpiexec" in program[-1]:
            require("mpiexec", program=True)
        if "--plot" in program[-1]:
            require("matplotlib")
        done = subprocess.run(
            program, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"{program[-1]}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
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
        limits.MAX_UNROLLED,
        limits.MAX_RUN_BY_SAMPLE,
        limits.MAX_CALL_DEPTH,
        limits.MAX_ITERATIONS,
    ):
        assert f"| {limit:,} |" in text
