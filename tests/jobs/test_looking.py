"""`predict` on loose files, `--plot` and `--mistakes`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests.faults.material import write_folders
from tests.jobs import models
from tests.jobs.material import box_folder, mask_folder, review_files, sound_folder
from tests.support import blobs, cnn, mlp, require

QUICK = "--num-classes", "auto", "--epochs", 2, "--learning-rate", 0.01, "-o", "mine.tflite"


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_detectors_boxes_are_printed_written_and_drawn(cli, tmp_path):
    require("matplotlib")
    models.ssd().save("m.tflite")
    out = cli(
        "m.tflite",
        "--data",
        box_folder(tmp_path / "d"),
        *QUICK,
        "--plot",
        "run.png",
        "--report",
        "r.json",
    ).out
    assert "Val AP50" in out and "ccuracy" not in out
    assert (
        json.loads((tmp_path / "r.json").read_text())["after"]["outputs"][0]["classes"][1]["name"]
        == "red"
    )
    predict = (
        "predict",
        "mine.tflite",
        str(Path("d/JPEGImages/v00.png")),
        "d/JPEGImages",
        "--min-score",
    )
    assert "nothing found" in cli(*predict, 1).out and "Bottom" in cli(*predict, 0).out
    for name in "p.csv", "p.json", "p.npz":
        cli(*predict, 0, "-o", name, "--plot", "p.svg")
    first, table = (
        json.loads((tmp_path / "p.json").read_text())["samples"][0],
        rows(tmp_path / "p.csv"),
    )
    assert first["sample"] == table[0]["sample"] == np.load("p.npz")["samples"][0] == predict[2]
    assert float(table[0]["right"]) == pytest.approx(first["answers"][0]["box"][2])
    assert len(table) == 33 * 10 and "<image" in (tmp_path / "p.svg").read_text()
    assert "missed" in cli("eval", "mine.tflite", "--data", "d", "--mistakes").out


def test_a_segmenters_shares_and_worst_pictures(cli, tmp_path):
    require("matplotlib")
    models.segmenter().save("m.tflite")
    assert "Mean IoU" in cli("m.tflite", "--data", mask_folder(tmp_path / "d"), *QUICK).out
    assert "class 0" in cli("predict", "mine.tflite", "d/images", "--plot", "p.png").out
    cli("eval", "mine.tflite", "--data", "d", "--mistakes", "m.csv", "--plot", "e.png")
    assert "IoU" in rows(tmp_path / "m.csv")[0]["found"]


def test_a_classifier_names_pictures_and_its_mistakes(cli, tmp_path):
    write_folders(tmp_path / "d", ["daisy", "rose"], each=4)
    (tmp_path / "d/rose").rename(tmp_path / "d/=rose")
    cnn().save("m.tflite")
    cli("m.tflite", "--data", "d", *QUICK, "--epochs", 0)
    cli("predict", "mine.tflite", "d", "-o", "p.csv")
    wrong = {
        r["sample"] for r in rows(tmp_path / "p.csv") if r["label"].lstrip("'") not in r["sample"]
    }
    cli("eval", "mine.tflite", "--data", "d", "--mistakes", "m.csv")
    mistakes = rows(tmp_path / "m.csv")
    assert {row["sample"] for row in mistakes} == wrong != set()
    assert {mistakes[0]["expected"], mistakes[0]["found"]} == {"daisy", "'=rose"}
    assert (losses := [float(row["loss"]) for row in mistakes]) == sorted(losses, reverse=True)
    assert "no such file" in cli("predict", "mine.tflite", "gone.jpg", status=1).err


def test_texts_and_sounds_need_no_labels(cli, tmp_path):
    models.reader().save("m.tflite")
    cli(
        "m.tflite",
        "--data",
        review_files(tmp_path),
        *QUICK,
        *(words := ("--tokenizer", "vocab.txt")),
    )
    assert "[bold]good" in cli("predict", "mine.tflite", "[bold]good", "bad. very", *words).out
    (tmp_path / "new.txt").write_text("a good film, very\nbad\n")
    cli("predict", "mine.tflite", "new.txt", *words, "-o", "p.csv")
    assert [row["sample"] for row in rows(tmp_path / "p.csv")] == ["a good film, very", "bad"]
    models.listener().save("m.tflite")
    cli("m.tflite", "--data", sound_folder(tmp_path / "d"), *QUICK)
    assert cli("predict", "mine.tflite", "d/low").out.count("high") == 6


def test_a_table_needs_no_labels(cli, tmp_path):
    np.savetxt("x.csv", x := blobs()[0], delimiter=",", header="a,b,c,d,e,f", comments="")
    mlp().save("m.tflite")
    cli("predict", "m.tflite", "x.csv", "-o", "p.npy")
    np.testing.assert_allclose(np.load("p.npy"), mlp().predict(x)[0], atol=1e-6)
