"""Tests of the manual: its commands and code run, its links resolve, and its reference is complete.

The commands run on tiny models and data sets that have the file names used in the manual.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from examples.mobilenetv2.prepare_data import DATASET_FOLDER as FASHION_MNIST
from onert_train import GraphBuilder, Settings
from onert_train.graph import limits
from scripts.operator_table import PAGE, current_page
from tests.builders import task_models
from tests.builders.keypoint_models import (
    make_landmark_model,
    make_yolo_pose,
    write_keypoint_dataset,
)
from tests.builders.language_models import write_bundle, write_chats
from tests.builders.task_datasets import (
    write_audio_dataset,
    write_recordings,
    write_stream,
    write_text_dataset,
    write_words,
)
from tests.builders.task_models import add_conv
from tests.builders.trained_classifiers import with_normalization
from tests.builders.wake_word_models import make_keyword_spotter, make_streaming_spotter
from tests.graph.subgraph_models import rnn_cell, streaming_model, two_signatures
from tests.support import ROOT, blobs, cnn, dense, mlp, needs_posix, normal, require

README = ROOT / "README.md"
REFERENCE = ROOT / "docs/reference"
PAGES = sorted(
    [README, ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]
)
ENVIRONMENT = os.environ | {
    "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
}
NOT_RUN_HERE = {  # Command prefixes, each with the reason.
    "python scripts/": "run by .ci/run",
    "pip install": "scripts/test-install covers installing",
    "python -m benchmarks": "too slow, and needs PyTorch and TensorFlow",
}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
LIMITS_BY_ROW = {  # The first cell of a row in limits.md, and what its second cell must say.
    "Tensors": f"{limits.MAX_TENSORS:,}",
    "Operators": f"{limits.MAX_OPERATORS:,}",
    "Buffers": f"{limits.MAX_BUFFERS:,}",
    "Axes of a tensor": f"{limits.MAX_RANK:,}",
    "Elements of a tensor": f"{limits.MAX_ELEMENTS:,}",
    "Elements of a convolution or pooling window": f"{limits.MAX_WINDOW_ELEMENTS:,}",
    "Iterations of a loop, or time steps of a sample": f"{limits.MAX_ITERATIONS:,}",
    "Operators after unrolling all loops and time steps": f"{limits.MAX_UNROLLED_OPERATORS:,}",
    "Operator runs per sample in loops whose length depends on the input": (
        f"{limits.MAX_DYNAMIC_LOOP_OPERATORS:,}"
    ),
    "Depth of calls between subgraphs": f"{limits.MAX_CALL_DEPTH:,}",
    "Memory that a run is estimated to need, which must also fit the machine or container": (
        f"{limits.MAX_PLANNED_BYTES / 2**30:g} GB"
    ),
}


def page_name(page):
    return str(page.relative_to(ROOT))


def read_page(page):
    return page.read_text(encoding="utf-8")


def code_blocks(page):
    """Return the language (possibly empty) and the text of each fenced code block."""
    return CODE_BLOCK.findall(read_page(page))


def is_not_run_here(block):
    return all(line.startswith(tuple(NOT_RUN_HERE)) for line in block.splitlines())


def programs(page):
    """Return the command lines that run a page's examples.

    Shell blocks run in page order. Python blocks build on each other, so they are joined into one
    program, which runs last.
    """
    commands = []
    code = ""
    for language, block in code_blocks(page):
        if language == "sh" and not is_not_run_here(block):
            commands.append(block)
        elif language == "yaml":
            commands += re.findall(r"run: (onert-train .*)", block)
        elif language == "python":
            code += block
    if "added = row(" in code:  # The example operator in architecture.md must pass the real tests.
        code += "\nfrom tests.graph import test_ops"
        code += "\ntest_ops.test_gradient_matches_finite_differences(added)"
        code += "\ntest_ops.test_forward_matches_the_reference(added, 'numpy', None)"
    shell = [["bash", "-ec", command] for command in commands]
    return [*shell, [sys.executable, "-c", code]] if code else shell


def local_links(page):
    """Return the target file and the anchor (possibly empty) of each link into the repository."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors(page):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read_page(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def long_options(text):
    return set(re.findall(r"--[a-z][\w-]*(?::raw)?", text))


@pytest.fixture
def folder(project):
    """A working directory with every model and data file that the manual's examples name."""
    image = require("PIL.Image")
    x, y = blobs()
    shutil.copytree(ROOT / "examples", project / "examples")
    (project / "m.tflite").rename(project / "model.tflite")
    (project / "d.npz").rename(project / "data.npz")
    shutil.copy(project / "model.tflite", project / "released.tflite")
    mlp(format="circle").save(project / "model.circle")
    for name in "mobilenet.tflite", "mobilenet_v2_1.0_224_quant.tflite":
        with_normalization(cnn(classes=7), [127.5], [127.5]).save(project / name)
    with_normalization(cnn(classes=4), [0], [255]).save(project / "student.tflite")
    b = GraphBuilder()
    features = add_conv(b, add_conv(b, b.input((1, 24, 24, 3)), 16, stride=2), 64, stride=2)
    scores = b.op("SOFTMAX", dense(b, b.op("MEAN", features, [1, 2]), 3))
    classifier = with_normalization(b.build(scores, format="tflite"), [127.5], [127.5])
    classifier.save(project / "classifier.tflite")
    mlp((6, 8, 1), None).save(project / "regressor.tflite")
    csv_options = {"delimiter": ",", "comments": ""}
    houses = np.c_[x, x.mean(axis=1)]
    np.savetxt(project / "houses.csv", houses, header="a,b,c,d,e,f,price", **csv_options)
    np.savetxt(project / "new_houses.csv", x, header="a,b,c,d,e,f", **csv_options)
    np.savetxt(project / "table.csv", np.c_[x, y], header="a,b,c,d,e,f,label", **csv_options)
    np.savetxt(project / "weights.txt", 1 + y)
    x.tofile(project / "x.bin")
    np.eye(3, dtype=np.float32)[y].tofile(project / "y.bin")
    for i in range(15):
        (project / "photos" / "abc"[i % 3]).mkdir(parents=True, exist_ok=True)
        image.new("RGB", (9, 9), (80 * (i % 3), i, 0)).save(
            project / "photos" / "abc"[i % 3] / f"{i}.png"
        )
    # The tiny model cannot tell a new class from the old ones without ten samples of each of those.
    for path in sorted(project.glob("photos/*/*.png")):
        folder = project / "new_photos" / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        for prefix in "xy":
            shutil.copy(path, folder / f"{prefix}{path.name}")
    (project / "new_photos" / "d").mkdir()
    image.new("RGB", (9, 9), "blue").save(project / "new_photos" / "d" / "1.png")
    shutil.copytree(project / "photos" / "a", project / "unlabelled")
    streaming_model().save(project / "wake_word.tflite")
    two_signatures().save(project / "two_ways.tflite")
    b = GraphBuilder()
    memory = rnn_cell(b, b.input((1, 3)), b.input((1, 4), name="memory"))
    outputs = b.op("SOFTMAX", dense(b, memory, 2)), b.op("NEG", memory, name="next_memory")
    b.build(*outputs, format="tflite").save(project / "denoiser.tflite")
    np.save(project / "frames.npy", normal(8, 5, 3))
    np.save(project / "heard.npy", np.arange(8) % 2)
    task_models.make_ssd().save(project / "ssd.tflite")
    task_models.make_segmenter().save(project / "deeplab.tflite")
    make_yolo_pose().save(project / "yolo11n-pose.tflite")
    make_landmark_model().save(project / "hand_landmark.tflite")
    write_keypoint_dataset(project / "poses", counts=(8, 4))
    task_models.make_audio_classifier().save(project / "yamnet.tflite")
    task_models.make_text_classifier().save(project / "minilm.circle")
    mlp((6, 3, 6), None).save(project / "autoencoder.tflite")
    np.save(project / "faulty.npy", y == 2)
    write_audio_dataset(project / "sounds")
    make_keyword_spotter().save(project / "kws.tflite")
    make_streaming_spotter().save(project / "microwakeword.tflite")
    write_words(project / "words", 2)
    write_stream(project / "recording.wav", [2000])
    write_stream(project / "backgrounds/room.wav", [])
    write_stream(project / "radio/talk.wav", [300])
    mlp((60, 8, 3)).save(project / "gesture.tflite")
    write_recordings(project / "recordings")
    b = GraphBuilder()
    vector = b.op("MEAN", add_conv(b, b.input((1, 8, 8, 3)), 16), [1, 2])
    embedder = b.build(b.op("L2_NORMALIZATION", vector), format="tflite")
    with_normalization(embedder, [127.5], [127.5]).save(project / "embedder.tflite")
    for i in range(24):
        path = project / f"people/{'abcdef'[i % 6]}/{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.new("RGB", (9, 9), (50 * (i % 6), i, 100)).save(path)
    (project / "pairs.csv").write_text("anchor,positive\ngood film,very good\nbad film,very bad\n")
    write_text_dataset(project)
    write_bundle(project / "smollm2.litertlm")
    write_chats(project / "chats.jsonl")
    (project / "labels.txt").write_text("a\nb\nc\n")
    return project


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=page_name)
def test_page_with_code_has_a_runnable_block_or_a_reason(page):
    assert programs(page) or all(is_not_run_here(block) for _, block in code_blocks(page)), (
        "no block runs: mark one as sh or python, or give the reason in NOT_RUN_HERE"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=page_name)
@needs_posix
def test_commands_and_code_run(page, folder):
    for program in programs(page):
        if "fashion" in program[-1] and not FASHION_MNIST.is_dir():
            pytest.skip("the rest of the page needs Debian's dataset-fashion-mnist")
        if "mpiexec" in program[-1]:
            require("mpiexec", program=True)
        if "--target tflite-micro" in program[-1]:
            require("tflite_micro")
        if "--plot" in program[-1]:
            require("matplotlib")
        result = subprocess.run(
            program, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, f"{program[-1]}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_resolve(page):
    for target, anchor in local_links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{page_name(target)} has no #{anchor}"


def test_readme_links_to_every_guide_and_reference_page():
    linked = {target for target, _ in local_links(README)}
    assert set(ROOT.glob("docs/*/*.md")) <= linked


def test_operator_table_is_current():
    assert PAGE.read_text() == current_page(), "run scripts/operator_table.py"


@pytest.mark.parametrize("quantity", LIMITS_BY_ROW)
def test_documented_limit_matches_the_code(quantity):
    rows = re.findall(r"^\| (.*) \| (.*) \|$", read_page(REFERENCE / "limits.md"), re.M)
    assert [limit for name, limit in rows if name == quantity] == [LIMITS_BY_ROW[quantity]]


@pytest.mark.parametrize(
    "command",
    ["train", "new", "audit", "compare", "eval", "predict", "check", "dump", "generate", "merge"],
)
def test_reference_lists_every_option(command):
    help_text = subprocess.check_output(
        [sys.executable, "-m", "onert_train", command, "--help"], env=ENVIRONMENT, text=True
    )
    reference = read_page(REFERENCE / "cli.md") + read_page(REFERENCE / "upstream.md")
    assert long_options(help_text) <= long_options(reference)


def test_reference_lists_every_setting():
    section = read_page(REFERENCE / "python-api.md").split("\n## Settings\n")[1].split("\n## ")[0]
    documented = set(re.findall(r"`(\w+)`", section))
    assert {field.name for field in dataclasses.fields(Settings)} <= documented


def test_the_architecture_page_names_existing_files():
    text = read_page(ROOT / "docs/architecture.md")
    paths = set(re.findall(r"`([\w/]+(?:\.py|\.h|/))`", text)) - {
        "tests/a/test_b.py",
        "onert_train/a/b.py",
    }
    folders = ROOT, ROOT / "onert_train"
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
