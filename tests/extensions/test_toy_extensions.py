"""A task and a data format that are defined outside the package work like the built-in ones."""

import itertools

import numpy as np
import pytest

from onert_train import Data, Settings, SettingsError
from onert_train.console.prediction_files import (
    OutputName,
    open_prediction_file,
)
from onert_train.console.run_view import RunView
from onert_train.console.screen import Screen
from onert_train.data import registry as data_registry
from onert_train.tasks import registry as task_registry
from onert_train.tasks.prediction import PredictionBatch
from tests.extensions.count_task import CountTask
from tests.extensions.tally_format import TallyFormat
from tests.support import mlp

FEATURES = np.array(list(itertools.product((0, 1), repeat=2)) * 10, np.float32)
COUNTS = (2 ** FEATURES[:, 0] * 3 ** FEATURES[:, 1]).astype(int).tolist()
COUNTING = Settings(task="count")


@pytest.fixture
def tally_file(tmp_path, monkeypatch):
    monkeypatch.setattr(task_registry, "_registered", {})
    monkeypatch.setattr(data_registry, "FORMATS", list(data_registry.FORMATS))
    task_registry.register_task(CountTask())
    data_registry.register_format(TallyFormat())
    lines = [f"{a} {b}: {'|' * count}" for (a, b), count in zip(FEATURES, COUNTS, strict=True)]
    path = tmp_path / "events.tally"
    path.write_text("\n".join(lines))
    return path


def test_a_toy_task_trains_evaluates_and_predicts_on_a_toy_format(tally_file, capsys):
    model = mlp((2, 1), activation=None)
    assert model.evaluate(tally_file, COUNTING).metrics["exact_count"] < 0.6

    settings = Settings(task="count", epochs=60, learning_rate=0.05)
    history = model.fit(tally_file, settings, RunView(Screen()))
    assert history.info.settings.task == "count"
    assert history.info.settings.batch_size == 10
    assert "Exact counts" in capsys.readouterr().out
    assert model.evaluate(tally_file, COUNTING).metrics == {"exact_count": 1.0}

    predictions = model.predict(Data.open(tally_file), COUNTING)
    assert [int(answers[0].label) for answers in predictions.answers] == COUNTS
    table = tally_file.with_suffix(".csv")
    with open_prediction_file(table, [OutputName(0, "y", [])]) as writer:
        writer.add(PredictionBatch(predictions, 0, len(COUNTS)))
    assert table.read_text().splitlines()[:3] == ["sample,events", "0,1", "1,3"]


def test_a_toy_task_gets_the_automatic_recipe(tally_file):
    history = mlp((2, 1), activation=None).fit(tally_file, Settings(task="count", epochs=30))
    assert history.after.loss < history.before.loss


def test_a_toy_task_refuses_the_options_that_it_lists(tally_file):
    with pytest.raises(SettingsError, match="--loss does not go with this task"):
        mlp((2, 1), activation=None).fit(tally_file, Settings(task="count", loss="mse"))


def test_a_toy_task_does_not_answer_for_other_tasks(tally_file):
    predictions = mlp((2, 3)).predict(FEATURES, Settings(task="classify"))
    assert predictions.format.task_name == "classify"


def test_an_unregistered_task_is_refused():
    with pytest.raises(SettingsError, match=r"--task must be one of .*classify.*, not count"):
        mlp((2, 1), activation=None).fit(Data(FEATURES, COUNTS), COUNTING)
