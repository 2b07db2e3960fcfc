"""Score thresholds, `--min-score`, and samples of unknown things."""

import numpy as np
import pytest

from onert_train import Data, DataError, SettingsError
from tests.builders.lookup_models import make_lookup_model, write_table
from tests.support import mlp, normal

PROBABILITIES = [
    [0.92, 0.04, 0.04],  # a
    [0.55, 0.40, 0.05],  # a
    [0.10, 0.85, 0.05],  # b
    [0.45, 0.30, 0.25],  # c, mistaken for a
    [0.36, 0.32, 0.32],  # unknown
    [0.05, 0.20, 0.75],  # unknown, mistaken for c
]
X = np.log(PROBABILITIES).astype(np.float32)
LABELS = ["a", "a", "b", "c", "Unknown", "Unknown"]


def test_thresholds_count_right_answers_and_unknown_things():
    evaluation = make_lookup_model(list("abc")).evaluate(Data(X, LABELS))
    assert evaluation.accuracy == 3 / 4
    assert evaluation.loss == pytest.approx(-np.log([0.92, 0.55, 0.85, 0.25]).mean())
    (output,) = evaluation.outputs
    by_score = {row.min_score: row for row in output.thresholds}
    assert (by_score[0].kept, by_score[0].precision, by_score[0].unknown_rejected) == (6, 0.5, 0)
    half = by_score[0.5]
    assert (half.kept, half.precision, half.recall, half.unknown_rejected) == (4, 0.75, 0.75, 0.5)
    assert output.recommended_min_score == 0.5


def test_below_the_min_score_a_classifier_answers_unknown():
    model = make_lookup_model(list("abc"))
    evaluation = model.evaluate(Data(X, LABELS), min_score=0.6, mistakes=True)
    assert evaluation.accuracy == 3 / 6
    assert evaluation.outputs[0].class_metrics["recall"] == [0.5, 1, 0, 0.5]
    found = {mistake.row: mistake.found for mistake in evaluation.mistakes}
    assert found == {1: "Unknown", 3: "Unknown", 5: "c"}
    answers = [ranked[0].label for ranked in model.predict(X, min_score=0.6).answers]
    assert answers == ["a", "unknown", "b", "unknown", "unknown", "c"]


def test_a_model_with_its_own_unknown_class_answers_that():
    model = make_lookup_model(["a", "b", "_unknown_"])
    evaluation = model.evaluate(Data(X[3:], ["_unknown_"] * 3), min_score=0.5)
    assert evaluation.accuracy == 1


def test_only_evaluation_takes_unknown_things_and_no_other_class():
    model = make_lookup_model(list("abc"))
    with pytest.raises(DataError, match="Unknown"):
        model.fit(Data(X, LABELS))
    with pytest.raises(DataError, match="'d'"):
        model.evaluate(Data(X, ["a", "a", "b", "c", "d", "d"]))


def test_the_command_recommends_a_threshold_for_each_split(cli, tmp_path):
    make_lookup_model(list("abc")).save("m.tflite")
    (tmp_path / "data").mkdir()
    write_table(tmp_path / "data/train.csv", X[:4], LABELS[:4])
    write_table(tmp_path / "data/val.csv", X, LABELS)
    training, validation = cli("eval", "m.tflite", "--data", "data").out.split("Validation set")
    assert "Unknown rejected" not in training
    assert "Unknown rejected" in validation
    assert "--min-score 0.5" in validation


def test_min_score_is_refused_where_it_has_no_effect():
    model = mlp((6, 1), None)
    with pytest.raises(SettingsError, match="classifiers and detectors"):
        model.evaluate(Data(normal(4, 6), normal(4, 1)), min_score=0.5)
    with pytest.raises(SettingsError, match="from 0 to 1"):
        mlp().predict(normal(4, 6), min_score=50)
