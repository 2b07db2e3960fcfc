"""`compare`: its metrics, intervals, gate and files."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError, load
from tests.builders import task_models
from tests.builders.language_models import write_bundle, write_chats
from tests.builders.lookup_models import make_lookup_model, write_table
from tests.support import mlp, normal, run_example

NAMES = ["cat", "dog", "<b>|fox"]
LABELS = np.repeat([0, 1, 2], [100, 96, 4])
X = np.eye(3, dtype=np.float32)[LABELS] + normal(200, 3) / 100


@pytest.fixture
def files(cli, tmp_path):
    write_table(tmp_path / "test.csv", X, np.array(NAMES)[LABELS])
    make_lookup_model(NAMES).save("v1.tflite")
    make_lookup_model(NAMES[::-1], weights=np.eye(3)[::-1]).save("reordered.tflite")
    make_lookup_model(NAMES, weights=np.diag([1, 1, -1])).save("blind.tflite")
    make_lookup_model(NAMES[:2], weights=np.eye(3)[:2]).save("without.tflite")


@pytest.mark.parametrize("other", ["v1.tflite", "reordered.tflite"])
def test_the_same_model_passes(cli, files, other):
    out = cli("compare", "v1.tflite", other, "--data", "test.csv", "--max-drop", 0).out
    assert "Passed" in out
    assert "Samples that got" not in out


@pytest.mark.parametrize("other", ["blind.tflite", "without.tflite"])
def test_a_lost_class_fails_and_is_named_although_the_accuracy_holds(cli, files, tmp_path, other):
    outputs = "-o", "pr.md", "--report", "r.json"
    result = cli("compare", "v1.tflite", other, "--data", "test.csv", *outputs, status=3)
    assert "recall of '<b>|fox' from 100.00% to 0.00%" in result.err
    assert "accuracy" not in result.err  # It falls by exactly the default of 2 points.
    markdown = (tmp_path / "pr.md").read_text(encoding="utf-8")
    assert r"| \<b\>\|fox | 4 | 100.00% | 0.00% |" in markdown
    assert "<b>" not in markdown
    report = json.loads((tmp_path / "r.json").read_text())
    assert not report["passed"]
    assert [sample["is_worse"] for sample in report["changed"]] == [True] * 4
    assert "Passed" in cli("compare", other, "v1.tflite", "--data", "test.csv").out


def test_the_interval_is_that_of_the_paired_differences():
    labels = np.arange(2000) % 3
    x = (np.eye(3)[labels] + normal(2000, 3) / 2).astype(np.float32)
    weights = np.diag([1, 1, 0.6])
    old, new = make_lookup_model(NAMES), make_lookup_model(NAMES, weights=weights)
    comparison = old.compare(new, Data(x, labels))
    differences = 100 * (1.0 * ((x @ weights).argmax(1) == labels) - (x.argmax(1) == labels))
    margin = 1.96 * differences.std() / len(x) ** 0.5
    accuracy = comparison.metrics[0]
    assert accuracy.change == pytest.approx(differences.mean())
    assert accuracy.interval == pytest.approx(differences.mean() + np.r_[-margin, margin], abs=0.15)
    assert sum(sample.old is None for sample in comparison.changed) == (differences < 0).sum()


def test_an_error_is_gated_in_percent():
    x = normal(40, 6)
    old = mlp((6, 1), None)
    data = Data(x, old.predict(x)[0] + 1)
    new = old.copy()
    new.set_weights({name: w - 0.05 for name, w in old.weights().items() if w.ndim == 1})
    comparison = old.compare(new, data, max_drop=4)
    (failure,) = comparison.failures
    assert (failure.metric, failure.change) == ("mae", pytest.approx(5, abs=0.01))
    assert old.compare(new, data, max_drop=6).passed
    assert new.compare(old, data, max_drop=0).passed


def test_only_the_held_out_split_is_compared(files, tmp_path):
    (tmp_path / "data").mkdir()
    for split, step in ("train", 1), ("val", 2), ("test", 4):
        write_table(tmp_path / f"data/{split}.csv", X[::step], np.array(NAMES)[LABELS[::step]])
    model = make_lookup_model(NAMES)
    assert model.compare(model, tmp_path / "data").samples == 50


def test_data_for_another_model_is_refused():
    model = make_lookup_model(NAMES)
    with pytest.raises(DataError, match="lacks"):
        model.compare(model, Data(X[:3], ["x", "y", "z"]))


@pytest.mark.parametrize(
    ("make_model", "folder", "metric"),
    [(task_models.make_ssd, "boxes", "ap50"), (task_models.make_segmenter, "masks", "mean_iou")],
)
def test_a_detector_or_segmenter_is_compared_by_its_own_metric(
    make_model, folder, metric, tmp_path
):
    run_example("shapes/make_data.py", tmp_path)
    old = make_model()
    old.fit(tmp_path / folder, num_classes="auto", epochs=0, input_range="0..1")
    new = old.copy()
    history = new.fit(tmp_path / folder, epochs=4)
    comparison = old.compare(new, tmp_path / folder)
    assert comparison.metrics[0].metric == metric
    assert comparison.metrics[0].new == pytest.approx(history.after.metrics[metric])
    assert comparison.classes
    assert comparison.changed


def test_language_models_are_compared_by_their_answers(cli, tmp_path):
    write_bundle(tmp_path / "m.litertlm")
    write_chats(tmp_path / "chats.jsonl")
    out = cli("compare", "m.litertlm", "m.litertlm", "--data", "chats.jsonl").out
    assert out.index("Exact match") < out.index("Perplexity")


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_class_indices_mean_the_old_models_classes_to_both(files, is_one_hot):
    data = Data(X, np.eye(3, dtype=np.float32)[LABELS] if is_one_hot else LABELS)
    old = load("v1.tflite")
    assert old.compare(load("reordered.tflite"), data, max_drop=0).passed
    if not is_one_hot:
        (failure,) = old.compare(load("without.tflite"), data).failures
        assert (failure.class_name, failure.new) == (NAMES[2], 0)


def test_a_model_without_names_that_lost_its_last_class_fails():
    data = Data(X, LABELS)
    old, new = mlp((3, 8, 3)), mlp((3, 8, 2))
    old.fit(data, learning_rate=0.05, class_weights="balanced", epochs=10)
    assert "2" in [failure.class_name for failure in old.compare(new, data).failures]


def test_a_multi_label_model_that_lost_a_class_fails():
    labels = (normal(50, 3) > 0).astype(np.float32)
    old = make_lookup_model(NAMES, "LOGISTIC")
    new = make_lookup_model(NAMES[:2], "LOGISTIC", np.eye(3)[:2])
    (failure,) = old.compare(new, Data(2 * labels - 1, labels)).failures
    assert (failure.class_name, failure.old, failure.new) == (NAMES[2], 1, 0)


def test_a_class_named_right_is_a_mistake_like_any_other():
    names = ["left", "right"]
    new = make_lookup_model(names, weights=[[0, 0], [1, 1]])
    comparison = make_lookup_model(names).compare(new, Data(np.eye(2, dtype=np.float32), [0, 1]))
    assert [(sample.old, sample.new) for sample in comparison.changed] == [(None, "right")]


def test_the_test_split_is_not_overwritten(cli, files, tmp_path):
    (tmp_path / "d").mkdir()
    for split in "train", "val", "test":
        write_table(tmp_path / "d" / f"{split}.csv", X, np.array(NAMES)[LABELS])
    cli("compare", "v1.tflite", "v1.tflite", "--data", "d", "--report", "d/test.csv", status=1)
    assert (tmp_path / "d/test.csv").read_text() == (tmp_path / "test.csv").read_text()
