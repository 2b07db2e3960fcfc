"""`--time-budget`, on a clock that advances only with the samples that are trained."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from onert_train import Data, Settings, SettingsError
from onert_train.training import deadline
from onert_train.training.auto_recipe import time_budget
from onert_train.training.trainer import Trainer
from tests.builders import task_datasets, task_models
from tests.builders.trained_classifiers import pretrained_cnn
from tests.support import Recorder, blobs, mlp, require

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
    for module in time_budget, deadline:
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize("seconds", [10, 60])
@pytest.mark.parametrize("learning_rate", [None, 0.01])
def test_the_run_uses_most_of_its_time_and_no_more(clock, seconds, learning_rate):
    history = mlp().fit(DATA, Settings(time_budget=seconds, learning_rate=learning_rate))
    assert 0.7 * seconds - 1 < clock.now <= seconds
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
    assert recorder.said("too short for one pass")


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
        mlp().fit(DATA, Settings(epochs=3, time_budget=10))


def test_the_head_stage_counts_toward_the_budget(clock):
    recorder = Recorder()
    history = mlp().fit(DATA, Settings(num_classes=3, optimizer="sgd", time_budget=60), recorder)
    assert history.head
    assert clock.now <= 60
    assert not recorder.said("--time-budget")


def test_the_budget_replaces_the_epochs_that_a_task_would_choose(clock, tmp_path):
    data = Data.open(task_datasets.write_detection_dataset(tmp_path), input_range="0..255")
    history = task_models.make_ssd().fit(data, Settings(num_classes="auto", time_budget=10))
    assert 1 < len(history.epochs) < 20
    assert clock.now <= 10


def test_the_stages_of_a_command_share_the_budget(clock):
    require("litert_quantizer")
    mlp().fit(DATA, Settings(num_classes=3, quantize="int8", time_budget=60))
    assert 40 < clock.now <= 60
