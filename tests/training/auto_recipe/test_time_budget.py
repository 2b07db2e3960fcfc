"""`--time-budget`, on a clock that advances only with the samples that are trained."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from onert_train import Data, Settings, SettingsError
from onert_train.training.auto_recipe import time_budget
from onert_train.training.trainer import Trainer
from tests.builders.trained_classifiers import pretrained_cnn
from tests.support import Recorder, blobs, mlp

DATA = Data(*blobs(200))


@pytest.fixture
def clock(monkeypatch):
    """Make each trained sample take `seconds_per_layer` for each layer that trains."""
    clock = SimpleNamespace(now=0.0, seconds_per_layer=0.005)
    step = Trainer.step

    def timed_step(self, sampler, rows, learning_rate):
        clock.now += len(rows) * len(self.setup.trainable.parameters) / 2 * clock.seconds_per_layer
        return step(self, sampler, rows, learning_rate)

    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr(time_budget, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize("seconds", [10, 60])
@pytest.mark.parametrize("learning_rate", [None, 0.01])
def test_the_run_uses_most_of_its_time_and_no_more(clock, seconds, learning_rate):
    history = mlp().fit(DATA, Settings(time_budget=seconds, learning_rate=learning_rate))
    assert 0.7 * seconds < clock.now <= seconds
    assert len(history.epochs) == history.info.settings.epochs


def test_the_resolved_settings_repeat_the_run_on_a_slower_machine(clock):
    budgeted, repeated = mlp(), mlp()
    settings = budgeted.fit(DATA, Settings(time_budget=20)).info.settings
    clock.seconds_per_layer *= 10
    repeated.fit(DATA, settings)
    assert repeated.to_bytes() == budgeted.to_bytes()


def test_a_short_budget_freezes_more_layers(clock):
    data = Data(*blobs(600, (16, 16, 3)))
    history = pretrained_cnn(16).fit(data, Settings(num_classes=3, time_budget=45))
    assert history.info.settings.train_last < 5
    assert len(history.epochs) >= 3
    assert clock.now <= 45


def test_a_budget_below_one_epoch_warns_and_trains_one(clock):
    recorder = Recorder()
    assert len(mlp().fit(DATA, Settings(time_budget=1), recorder).epochs) == 1
    assert recorder.said("too short even for the shortest run")


def test_a_machine_that_slows_down_ends_the_run_early(clock):
    class Slowing(Recorder):
        def on_epoch(self, epoch):
            clock.seconds_per_layer = 0.015

    recorder = Slowing()
    mlp().fit(DATA, Settings(time_budget=60), recorder)
    assert clock.now <= 60
    assert recorder.said("--time-budget has run out")


def test_a_resumed_run_keeps_its_epochs(clock, tmp_path):
    uninterrupted, resumed = mlp(), mlp()
    uninterrupted.fit(DATA, Settings(time_budget=20))
    settings = Settings(time_budget=20, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        mlp().fit(DATA, settings, Recorder(10))
    resumed.fit(DATA, replace(settings, time_budget=500))
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_the_report_has_the_epochs_in_place_of_the_budget(cli, project, clock):
    out = cli("m.tflite", "--data", "d.npz", "--time-budget", "0.1m", "--report", "r.json").out
    settings = json.loads((project / "r.json").read_text())["settings"]
    assert f"--epochs {settings['epochs']}" in out
    assert settings.get("time_budget") is None


def test_epochs_and_a_budget_exclude_each_other():
    with pytest.raises(SettingsError, match="does not go with --epochs"):
        Settings(epochs=3, time_budget=10)
