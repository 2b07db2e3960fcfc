"""Files from converters and from the public."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, Settings, load
from onert_train.training.fit import make_task
from tests.support import (
    SHARED,
    Recorder,
    assert_close,
    model_bytes,
    needs_shared,
    require,
    run_litert,
    run_onert,
    shared_model,
)

pytestmark = needs_shared
REFUSED = {"person_detect_vela": "compiled for an NPU", "while_000": "control flow"}
REDUCED = [
    "face_detection_short_range",
    "palm_detection_lite",
    "kws_ref_model",
    "str_ww_ref_model",
    "model_ToyCar_quant",
    "pretrainedResnet_quant",
    "mobilenet_v2_1.0_224_quant",
]
NAMES = sorted(
    path.stem for path in SHARED.glob("models/*/*.*") if path.suffix in (".tflite", ".circle")
)


def samples(model, count):
    task = make_task(model._network, None, Settings(batch_size=count), Recorder())
    return [feed.column.read(np.arange(count)) for feed in task.dataset.inputs]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*REFUSED, *REDUCED)])
def test_float32_files_train_check_and_run(cli, name):
    path = shared_model(name)
    assert "Passed" in cli("check", path).out
    out = f"out{path.suffix}"
    for batch in 1, 3, 32:
        cli(path, "--epochs", 1, "--batch-size", batch, "-o", out)
    assert Path(out).read_bytes() != path.read_bytes()
    if name == "tico_style":  # Neither runtime has InstanceNorm on the CPU; the table has its rows.
        return
    model = load(out)
    inputs = samples(model, 2)
    expected = (
        run_onert(out, inputs)
        if path.suffix == ".circle"
        else [y[:, 0] for y in run_litert(model_bytes(model), inputs)]
    )
    for ours, theirs in zip(model.predict(inputs), expected, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("name", REDUCED)
def test_reduced_precision_files_learn_in_their_own_types(name, tmp_path):
    model = load(shared_model(name))
    source, inputs = model._network.source, samples(model, 8)
    before = run_litert(model_bytes(model), inputs, accelerated=True)
    is_classifier = source.graph.operations[-1].kind == "SOFTMAX"
    targets = [
        np.eye(y.shape[-1])[np.arange(8) % 2] if is_classifier else y[:, 0] / 2 for y in before
    ]
    model.fit(
        Data(inputs, targets),
        Settings(
            epochs=12,
            batch_size=8,
            learning_rate=1e-4 if "mobilenet" in name or not is_classifier else 1e-3,
        ),
    )
    model.save(tmp_path / "out.tflite")
    written = load(tmp_path / "out.tflite")._network.source
    assert all(
        a.dtype == b.dtype
        for a, b in zip(source.graph.tensors, written.graph.tensors, strict=False)
    )
    assert {k: v.tobytes() for k, v in written.metadata.items()} == {
        k: v.tobytes() for k, v in source.metadata.items()
    }

    def error(outputs):
        return sum(np.mean((y[:, 0] - t) ** 2) for y, t in zip(outputs, targets, strict=True))

    assert error(run_litert(model_bytes(model), inputs, accelerated=True)) < error(before)


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(cli, name):
    assert REFUSED[name] in cli(shared_model(name), status=1).err


@pytest.mark.parametrize("name", NAMES)
def test_load_and_save_gives_the_same_bytes(name):
    assert model_bytes(load(shared_model(name))) == shared_model(name).read_bytes()


def test_the_keypoint_classifier_trains_on_its_csv(cli):
    arguments = [
        shared_model("keypoint_classifier"),
        "--data",
        shared_model("keypoint"),
        "--label-column",
        0,
    ]
    cli(*arguments, "-o", "out.tflite", "--report", "r.json")
    assert json.loads(Path("r.json").read_text())["epochs"][-1]["accuracy"] > 0.97


def test_the_quantized_mobilenet_learns_a_folder_of_pictures(cli):
    image = require("PIL.Image")
    pictures = np.random.default_rng(0).integers(0, 60, (15, 224, 224, 3), dtype=np.uint8)
    for i, pixels in enumerate(pictures):
        pixels[:: 2 + 6 * (i // 3)] += 190
        Path(f"photos/stripes{i // 3}").mkdir(parents=True, exist_ok=True)
        image.fromarray(pixels).save(f"photos/stripes{i // 3}/{i}.png")
    cli(
        shared_model("mobilenet_v2_1.0_224_quant"),
        "--data",
        "photos/",
        "--num-classes",
        5,
        "-o",
        "mine.tflite",
    )
    assert zipfile.ZipFile("mine.tflite").read("imagenet_labels.txt").split() == [
        b"stripes%d" % i for i in range(5)
    ]
    (p,) = run_litert(
        Path("mine.tflite").read_bytes(), [(pictures - 128.0) / 128], accelerated=True
    )
    assert p.argmax(-1).ravel().tolist() == [i // 3 for i in range(15)]
