"""Multi-label data: a table with a column per class, its head, and its metrics."""

import numpy as np
import pytest

from onert_train import Data, load
from tests.builders.lookup_models import make_lookup_model
from tests.builders.trained_classifiers import with_normalization
from tests.support import blobs, cnn, mlp, normal, require, run_litert

COLOURS = ["red", "green", "blue"]


def write_roboflow_export(folder, one_class_each=False):
    """Write images whose classes are the colour channels that are bright."""
    image = require("PIL.Image")
    rng = np.random.default_rng(0)
    for split, count in ("train", 64), ("valid", 24):
        (folder / split).mkdir(parents=True)
        order = [0, 1, 2] if split == "train" else [2, 0, 1]
        lines = [", ".join(["filename", *(COLOURS[i] for i in order)])]
        for number in range(count):
            labels = np.eye(3, dtype=int)[number % 3] if one_class_each else rng.integers(2, size=3)
            pixels = rng.integers(60, size=(12, 12, 3)) + 190 * labels
            image.fromarray(pixels.astype(np.uint8)).save(folder / split / f"{number}.png")
            lines.append(", ".join([f"{number}.png", *map(str, labels[order])]))
        (folder / split / "_classes.csv").write_text("\n".join(lines))


@pytest.mark.parametrize("flags", [(), ("--quantize", "int8")])
def test_a_roboflow_export_gets_a_sigmoid_head_with_its_class_names(cli, tmp_path, flags):
    write_roboflow_export(tmp_path / "data")
    with_normalization(cnn(classes=7), [127.5], [127.5]).save("m.tflite")
    cli("m.tflite", "--data", "data", "--num-classes", "auto", "-o", "out.tflite", *flags)
    model = load("out.tflite")
    assert model.labels == COLOURS
    assert model.evaluate("data/valid").metrics["exact_match"] == 1
    yellow = np.broadcast_to(np.array([0.7, 0.7, -0.8], np.float32), (1, 12, 12, 3))
    assert (run_litert(model.to_bytes(), [yellow])[0].ravel() > 0.5).tolist() == [True, True, False]


def test_a_softmax_is_refused_for_several_classes_and_kept_for_one(cli, tmp_path):
    write_roboflow_export(tmp_path / "several")
    write_roboflow_export(tmp_path / "one", one_class_each=True)
    with_normalization(cnn(), [127.5], [127.5]).save("m.tflite")
    assert "--num-classes auto" in cli("m.tflite", "--data", "several", status=1).err
    cli("m.tflite", "--data", "one", "--num-classes", "auto", "-o", "out.tflite")
    model = load("out.tflite")
    assert model.labels == COLOURS
    assert model.predict("one/valid/0.png")[0].sum() == pytest.approx(1)
    assert model.evaluate("one/valid").accuracy == 1


def test_a_sigmoid_is_added_after_logits():
    x, _ = blobs()
    model = mlp(activation=None)
    model.fit(Data(x, x[:, :4] > 0), num_classes="auto", epochs=30)
    probabilities = run_litert(model.to_bytes(), [x])[0][:, 0]
    assert ((probabilities > 0.5) == (x[:, :4] > 0)).mean() > 0.9
    assert probabilities.min() >= 0


@pytest.mark.parametrize("min_score", [None, 0.7])
def test_the_metrics_follow_their_definitions(min_score):
    logits = normal(50, 3)
    is_true = normal(50, 3, seed=1) + logits > 0
    is_predicted = 1 / (1 + np.exp(-logits)) >= (min_score or 0.5)
    model = make_lookup_model(COLOURS, "LOGISTIC")
    evaluation = model.evaluate(Data(logits, is_true), min_score=min_score, mistakes=True)
    correct = (is_true & is_predicted).sum(axis=0)
    totals = is_true.sum(axis=0) + is_predicted.sum(axis=0)
    is_exact = (is_true == is_predicted).all(axis=1)
    assert evaluation.metrics == pytest.approx(
        {
            "micro_f1": 2 * correct.sum() / totals.sum(),
            "macro_f1": (2 * correct / totals).mean(),
            "exact_match": is_exact.mean(),
        }
    )
    by_class = evaluation.outputs[0].class_metrics
    assert by_class["precision"] == pytest.approx(correct / is_predicted.sum(axis=0))
    assert by_class["support"] == is_true.sum(axis=0).tolist()
    assert sorted(m.row for m in evaluation.mistakes) == np.flatnonzero(~is_exact).tolist()
