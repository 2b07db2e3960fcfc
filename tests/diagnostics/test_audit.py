"""`audit`: duplicates, leaks and wrong labels, in each kind of data."""

import csv
import shutil

import numpy as np
import pytest

from onert_train import Data, ModelError, load
from onert_train.diagnostics.audit import labels as label_check
from onert_train.diagnostics.audit import neighbours
from tests.builders import task_models
from tests.builders.language_models import write_bundle
from tests.builders.task_datasets import write_audio_dataset, write_text_dataset
from tests.builders.trained_classifiers import with_normalization
from tests.support import blobs, cnn, mlp, normal, require, run_example


def list_pairs(audit, problem):
    return {(f.sample, f.other) for f in audit.findings if f.problem == problem}


def test_images_are_audited_across_all_three_splits(cli, tmp_path):
    image = require("PIL.Image")
    rng = np.random.default_rng(0)
    for number in range(90):
        folder = tmp_path / "d" / ["train", "val", "test"][number // 30] / "rgb"[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(120, size=(6, 6, 3)) + 130 * np.eye(3)[number % 3]
        drawn = image.fromarray(pixels.astype(np.uint8)).resize((48, 48), image.Resampling.BICUBIC)
        drawn.save(folder / f"{number}.png")
    shutil.copy("d/train/r/0.png", "d/train/r/again.png")
    image.open("d/train/g/1.png").resize((40, 40)).save("d/test/g/edited.jpg", quality=90)
    shutil.move("d/train/b/2.png", "d/train/r/2.png")
    with_normalization(cnn(size=24, classes=7), [127.5], [127.5]).save("m.tflite")
    require("matplotlib")
    out = cli("audit", "m.tflite", "--data", "d", "-o", "f.csv", "--plot", "f.png").out
    assert ["r", "12", "10", "10"] in [line.split() for line in out.splitlines()]
    with (tmp_path / "f.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["sample", "problem", "other", "score"]
    assert {tuple(cell.replace("\\", "/") for cell in row[:3]) for row in rows} == {
        ("d/train/r/again.png", "duplicate", "d/train/r/0.png"),
        ("d/test/g/edited.jpg", "leak", "d/train/g/1.png"),
        ("d/train/r/2.png", "label", "b"),
    }
    scores = [float(row[3]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert image.open("f.png").height > 500


def test_rows_with_wrong_labels_and_copies_are_found():
    x, y = blobs(300)
    y[[5, 17]] = (y[[5, 17]] + 1) % 3
    held_out_x, held_out_y = blobs(30, seed=1)
    held_out_x[3] = x[3] + 1e-3
    audit = mlp().audit(Data(x, y, validation=Data(held_out_x, held_out_y)))
    wrong = [f.sample.split()[-1] for f in audit.findings if f.problem == "label"]
    assert set(wrong[:2]) == {"5", "17"}
    assert list_pairs(audit, "leak") == {("the input array 0, row 3",) * 2}
    assert audit.samples == {"train": 300, "validation": 30}


def test_many_equal_samples_each_name_the_first():
    x, y = blobs(60)
    x[30::3] = x[0]
    pairs = list_pairs(mlp().audit(Data(x, y)), "duplicate")
    assert pairs == {
        (f"the input array 0, row {i}", "the input array 0, row 0") for i in range(30, 60, 3)
    }


def test_a_missing_label_is_found_in_multi_label_data():
    x = np.sign(normal(300, 6)) + normal(300, 6, seed=1) / 5
    labels = x[:, :3] > 0
    labels[7, 1] = not labels[7, 1]
    findings = [f for f in mlp().audit(Data(x, labels)).findings if f.problem == "label"]
    assert findings[0].sample.endswith("row 7")


def test_quantities_are_not_taken_for_classes():
    audit = mlp((6, 8, 1), None).audit(Data(normal(50, 6), np.arange(50)))
    assert not audit.class_counts["all"]
    assert not list_pairs(audit, "label")


def test_a_text_that_differs_in_case_and_punctuation_is_a_copy(tmp_path):
    write_text_dataset(tmp_path)
    texts = ["good film", "bad film", "Good film!"]
    data = Data(texts, ["a", "b", "a"], tokenizer=tmp_path / "tokenizer.json")
    (finding,) = task_models.make_text_classifier().audit(data).findings
    assert (finding.problem, finding.text) == ("duplicate", "Good film!")


def test_a_copied_clip_is_found_and_drawn(cli, tmp_path):
    write_audio_dataset(tmp_path / "sounds")
    first = min((tmp_path / "sounds").rglob("*.wav"))
    shutil.copy(first, first.with_name("zz.wav"))
    task_models.make_audio_classifier().save("m.tflite")
    flags = "--sample-rate", 8000, "-o", "f.tsv", "--plot", "f.svg"
    cli("audit", "m.tflite", "--data", "sounds", *flags)
    assert "zz.wav\tduplicate" in (tmp_path / "f.tsv").read_text()


def test_boxes_are_counted_by_class(tmp_path):
    run_example("shapes/make_data.py", tmp_path)
    audit = task_models.make_ssd().audit(tmp_path / "boxes", input_range="0..1")
    assert sum(audit.class_counts["train"].values()) >= audit.samples["train"]


def test_a_language_model_is_refused(tmp_path):
    write_bundle(tmp_path / "m.litertlm")
    with pytest.raises(ModelError, match="encoder"):
        load(tmp_path / "m.litertlm").audit(Data(["a text"]))


def test_the_trees_find_nearly_all_close_pairs(monkeypatch):
    monkeypatch.setattr(neighbours, "_LEAF_SIZE", 50)
    points = normal(1000, 32)
    points = np.r_[points, points + normal(1000, 32, seed=1) / 4]
    found = neighbours.find_neighbours(points, 3, np.random.default_rng(0))
    assert (found.indices[:1000, 0] == np.arange(1000, 2000)).mean() > 0.98
    expected = np.linalg.norm(points[:, None] - points[found.indices], axis=2)
    assert found.distances == pytest.approx(expected, rel=1e-3)


def test_left_out_predictions_equal_those_of_refitting(monkeypatch):
    monkeypatch.setattr(label_check, "_PENALTIES", (0.3,))
    x, y = blobs(20)
    labels = np.eye(3, dtype=bool)[y]
    is_trusted = np.arange(20) > 2
    predictions = label_check._predict_left_out(x, labels, is_trusted)
    for row in range(20):
        rest = is_trusted & (np.arange(20) != row)
        weights = np.linalg.solve(x[rest].T @ x[rest] + 0.3 * np.eye(6), x[rest].T @ labels[rest])
        assert predictions[row] == pytest.approx(x[row] @ weights, abs=1e-4)


def test_a_regressors_whole_numbers_are_no_classes():
    x = normal(300, 6)
    audit = mlp((6, 8, 1), None).audit(Data(x, np.rint(3 * x[:, 0])))
    assert audit.class_counts == {"all": {}}
    assert not list_pairs(audit, "label")
