"""`History`, keyword options, and lists of observers."""

import json

import pytest

from onert_train import Data, History, Observer, Settings, SettingsError
from tests.support import Recorder, blobs, mlp, require


class FinishAfterTwo(Observer):
    epochs = 0

    def on_epoch(self, epoch):
        self.epochs = epoch.epoch

    def should_stop_early(self):
        return self.epochs == 2


def test_an_observer_in_a_list_ends_the_run_and_gets_its_history():
    model = mlp()
    recorder = Recorder()
    data = Data(*blobs())
    history = model.fit(data, observer=[FinishAfterTwo(), recorder], epochs=9, batch_size=20)
    assert isinstance(history, History)
    assert len(history.epochs) == 2
    assert recorder.steps == 6
    assert recorder.said("Chosen recipe")
    assert history.after.loss == pytest.approx(model.evaluate(data).loss)


def test_keywords_override_settings_and_may_describe_a_path(project):
    history = mlp().fit(project / "d.npz", Settings(epochs=4, seed=3), epochs=1, input_std=2)
    assert (history.info.settings.epochs, history.info.settings.seed) == (1, 3)
    with pytest.raises(SettingsError, match="did you mean 'epochs'"):
        mlp().fit(project / "d.npz", epoch=1)
    with pytest.raises(SettingsError, match=r"Data\(\.\.\., input_std"):
        mlp().fit(Data(*blobs()), input_std=2)


def test_a_history_is_saved_as_a_report_and_plotted(tmp_path):
    history = mlp().fit(Data(*blobs()), epochs=2, validation_split=0.2)
    text = history.to_json(tmp_path / "run.json")
    assert json.loads(text) == json.loads((tmp_path / "run.json").read_text())
    assert history.to_dict()["epochs"][1]["val_loss"] == history.epochs[1].val_loss
    require("matplotlib")
    history.plot(tmp_path / "run.svg")
    assert "Confusion matrix" in (tmp_path / "run.svg").read_text(encoding="utf-8")
