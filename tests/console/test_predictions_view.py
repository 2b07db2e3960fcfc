"""How the command line prints, writes and plots each task's predictions and mistakes."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.builders.task_datasets import (
    write_audio_dataset,
    write_detection_dataset,
    write_segmentation_dataset,
    write_text_dataset,
)
from tests.builders.task_models import (
    make_audio_classifier,
    make_segmenter,
    make_ssd,
    make_text_classifier,
)
from tests.builders.trained_classifiers import write_flower_folders
from tests.support import blobs, cnn, mlp, require

TRAIN_FLAGS = "--num-classes", "auto", "--epochs", 2, "--learning-rate", 0.01, "-o", "new.tflite"


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_detections_are_printed_written_and_plotted(cli, tmp_path):
    require("matplotlib")
    make_ssd().save("m.tflite")
    write_detection_dataset(tmp_path / "d")
    flags = "--data", tmp_path / "d", "--plot", "run.png", "--report", "r.json"
    out = cli("m.tflite", *flags, *TRAIN_FLAGS).out
    assert "Val AP50" in out
    assert "ccuracy" not in out
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["after"]["outputs"][0]["classes"][1]["name"] == "red"

    image = str(Path("d/JPEGImages/v00.png"))
    predict = "predict", "new.tflite", image, "d/JPEGImages"
    assert "nothing found" in cli(*predict, "--min-score", 1).out
    assert "Bottom" in cli(*predict, "--min-score", 0).out

    for name in "p.csv", "p.json", "p.npz":
        cli(*predict, "--min-score", 0, "-o", name, "--plot", "p.svg")
    first = json.loads((tmp_path / "p.json").read_text())["samples"][0]
    rows = read_csv(tmp_path / "p.csv")
    assert first["sample"] == rows[0]["sample"] == np.load("p.npz")["samples"][0] == image
    assert float(rows[0]["right"]) == pytest.approx(first["answers"][0]["box"][2])
    assert len(rows) == 33 * 10  # Ten detections for the file and each of the folder's images.
    assert "<image" in (tmp_path / "p.svg").read_text()
    assert "missed" in cli("eval", "new.tflite", "--data", "d", "--mistakes").out


def test_segmenter_shows_its_classes_and_its_worst_images(cli, tmp_path):
    require("matplotlib")
    make_segmenter().save("m.tflite")
    assert (
        "Mean IoU"
        in cli("m.tflite", "--data", write_segmentation_dataset(tmp_path / "d"), *TRAIN_FLAGS).out
    )
    assert "class 0" in cli("predict", "new.tflite", "d/images", "--plot", "p.png").out
    cli("eval", "new.tflite", "--data", "d", "--mistakes", "m.csv", "--plot", "e.png")
    assert "IoU" in read_csv(tmp_path / "m.csv")[0]["found"]


def test_classifier_mistakes_are_its_wrong_predictions_sorted_by_loss(cli, tmp_path):
    write_flower_folders(tmp_path / "d", ["daisy", "rose"], 4)
    # A spreadsheet would run this name as a formula, so CSV files put an apostrophe before it.
    (tmp_path / "d/rose").rename(tmp_path / "d/=rose")
    cnn().save("m.tflite")
    cli("m.tflite", "--data", "d", *TRAIN_FLAGS, "--epochs", 0, "--input-range", "0..255")
    cli("predict", "new.tflite", "d", "-o", "p.csv")
    predictions = read_csv(tmp_path / "p.csv")
    wrong = {row["sample"] for row in predictions if row["label"].lstrip("'") not in row["sample"]}
    assert wrong

    cli("eval", "new.tflite", "--data", "d", "--mistakes", "m.csv")
    mistakes = read_csv(tmp_path / "m.csv")
    assert {row["sample"] for row in mistakes} == wrong
    assert {mistakes[0]["expected"], mistakes[0]["found"]} == {"daisy", "'=rose"}
    losses = [float(row["loss"]) for row in mistakes]
    assert losses == sorted(losses, reverse=True)
    assert "no such file" in cli("predict", "new.tflite", "gone.jpg", status=1).err


def test_predict_takes_unlabelled_text_and_audio(cli, tmp_path):
    make_text_classifier().save("m.tflite")
    tokenizer = "--tokenizer", "vocab.txt"
    cli("m.tflite", "--data", write_text_dataset(tmp_path), *TRAIN_FLAGS, *tokenizer)
    assert "[bold]good" in cli("predict", "new.tflite", "[bold]good", "bad. very", *tokenizer).out
    (tmp_path / "new.txt").write_text("a good film, very\nbad\n")
    cli("predict", "new.tflite", "new.txt", *tokenizer, "-o", "p.csv")
    assert [row["sample"] for row in read_csv(tmp_path / "p.csv")] == ["a good film, very", "bad"]

    make_audio_classifier().save("m.tflite")
    cli("m.tflite", "--data", write_audio_dataset(tmp_path / "d"), *TRAIN_FLAGS)
    assert cli("predict", "new.tflite", "d/low").out.count("high") == 6


def test_predict_takes_an_unlabelled_table(cli):
    x, _ = blobs()
    np.savetxt("x.csv", x, delimiter=",", header="a,b,c,d,e,f", comments="")
    mlp().save("m.tflite")
    cli("predict", "m.tflite", "x.csv", "-o", "p.npy")
    np.testing.assert_allclose(np.load("p.npy"), mlp().predict(x)[0], atol=1e-6)
