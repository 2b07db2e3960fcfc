"""The `eval` command."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_close, blobs, mlp

ARRAYS = ["--input", "x.npy", "--target", "y.npy"]


def test_train_eval_and_predict_agree(cli, project):
    data = ["--input", "x=x.npy", "--target", "y.npy", "--validation-data", "d.npz"]
    cli("train", "m.tflite", *data, "--learning-rate", 0.05, "-o", "m.tflite", "--report", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert report["format"] == 1
    epoch_keys = ["epoch", "loss", "accuracy", "val_loss", "val_accuracy", "ms_per_step"]
    assert list(report["epochs"][0]) == [*epoch_keys, "val_metrics"]

    cli("predict", "m.tflite", "--input", "x.npy", "-o", "p.npy")
    probabilities = np.load("p.npy")
    y = np.load("y.npy")
    assert_close(report["epochs"][-1]["val_loss"], -np.log(probabilities[range(60), y]).mean())

    y[:7] = (y[:7] + 1) % 3  # So that there are mistakes to count.
    np.save("y.npy", y)
    out = cli("eval", "m.tflite", *ARRAYS, "--top-k", 2, "--report", "e.json").out
    (metrics,) = json.loads(Path("e.json").read_text())["final"]["outputs"]
    predicted = probabilities.argmax(1)
    assert metrics["confusion"] == np.histogram2d(y, predicted, [range(4)] * 2)[0].tolist()
    assert metrics["top_k_accuracy"] == np.mean(probabilities.argmin(1) != y)
    assert metrics["classes"][1]["precision"] == np.mean(y[predicted == 1] == 1)
    assert "Confusion matrix" in out
    assert f"top-2 accuracy {metrics['top_k_accuracy']:.2%}" in out


@pytest.mark.parametrize(("activation", "loss"), [(None, "mse"), ("LOGISTIC", "bce")])
def test_the_mistakes_of_a_regression_show_outputs_and_skip_ignored_targets(cli, activation, loss):
    model = mlp((6, 3), activation)
    model.save("r.tflite")
    x = blobs()[0][:8]
    (outputs,) = model.predict(x)
    targets = np.c_[outputs[:, :2], np.full(8, -999)].astype(np.float32)
    targets[5, 1] = 0.987
    np.savez("r.npz", x=x, y=targets)
    options = ["--task", "regress", "--loss", loss, "--ignore-label", -999, "--mistakes", "m.csv"]
    cli("eval", "r.tflite", "--data", "r.npz", *options)
    table = Path("m.csv").read_text(encoding="utf-8")
    assert f"0.987,{outputs[5, 1]:.5g}" in table.replace("'", "")
    assert "999," not in table
