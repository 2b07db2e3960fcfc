"""Checkpoints, memory budgets and distributed training work with boxes, masks, audio and text."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from onert_train import Data, Settings
from onert_train.data.text.tokenizer import LIBRARY_BYTES
from onert_train.runtime import feature_cache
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
from tests.support import COMMAND, Recorder, require

BUILDERS = {
    "boxes": (make_ssd, write_detection_dataset),
    "masks": (make_segmenter, write_segmentation_dataset),
    "audio": (make_audio_classifier, write_audio_dataset),
    "text": (make_text_classifier, write_text_dataset),
}
SETTINGS = Settings(
    num_classes="auto", epochs=2, batch_size=4, learning_rate=0.01, validation_split=0.25
)


class Case(NamedTuple):
    """A model and a dataset to train it on."""

    make_model: Callable
    data_path: Path
    data_options: dict

    def open_data(self):
        return Data.open(self.data_path, **self.data_options)


@pytest.fixture(params=BUILDERS)
def case(request, tmp_path):
    make_model, write_dataset = BUILDERS[request.param]
    options = {"tokenizer": tmp_path / "d/tokenizer.json"} if request.param == "text" else {}
    return Case(make_model, write_dataset(tmp_path / "d"), options)


def collect_metrics(evaluation):
    metrics = evaluation.metrics or {}
    return {"loss": evaluation.loss, "accuracy": evaluation.accuracy or 0, **metrics}


def test_resumed_run_writes_the_same_bytes(case, tmp_path):
    data = case.open_data()
    settings = replace(SETTINGS, head_first=1)
    uninterrupted = case.make_model()
    uninterrupted.fit(data, settings)

    settings = replace(settings, checkpoint_dir=str(tmp_path / "saved"))
    with pytest.raises(KeyboardInterrupt):
        case.make_model().fit(data, settings, Recorder(stop_after=3))
    resumed = case.make_model()
    recorder = Recorder()
    resumed.fit(data, settings, recorder)
    assert recorder.said("Resuming")
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_memory_budget_does_not_change_the_metrics_with_a_frozen_backbone(case):
    data = case.open_data()
    budget = (80 << 20) + (LIBRARY_BYTES if "tokenizer" in case.data_options else 0)
    settings = replace(SETTINGS, train_last=1, augment=False)
    unlimited = case.make_model().fit(data, settings)
    limited = case.make_model().fit(data, replace(settings, memory_budget=budget))
    expected = collect_metrics(unlimited.after)
    assert collect_metrics(limited.after) == pytest.approx(expected, abs=1e-4)
    assert limited.info.planned_bytes < budget
    if case.make_model is make_ssd:
        assert unlimited.info.caches_front


def test_caching_the_frozen_backbone_does_not_change_the_metrics(case, monkeypatch):
    settings = replace(SETTINGS, train_last=1, augment=False)
    monkeypatch.setattr(feature_cache, "_FLOPS_PER_BYTE", 0)
    cached = case.make_model().fit(case.open_data(), settings)
    monkeypatch.setattr(feature_cache, "_FLOPS_PER_BYTE", 10**9)
    uncached = case.make_model().fit(case.open_data(), settings)
    if (
        case.make_model is not make_text_classifier
    ):  # The text model's features are not cached at any cost.
        assert cached.info.caches_front
    assert not uncached.info.caches_front
    expected = collect_metrics(uncached.after)
    assert collect_metrics(cached.after) == pytest.approx(expected, abs=1e-4)


def test_two_ranks_give_the_metrics_of_one_process(case, tmp_path):
    case.make_model().save(tmp_path / "m.tflite")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in case.data_options.items()]
    flags += ["--num-classes=auto", "--epochs=2", "--batch-size=4", "--learning-rate=0.01"]
    flags += ["--validation-split=0.25", f"--data={case.data_path}", "--report=r.json"]
    flags.append("--allow-worse")  # A few validation samples may favour the untrained head.
    command = [require("mpiexec", program=True), "-n", "2", *COMMAND, "m.tflite", "--distributed"]
    subprocess.run([*command, *flags], cwd=tmp_path, check=True, capture_output=True)

    report = json.loads((tmp_path / "r.json").read_text())["after"]
    distributed = {"loss": report["loss"], "accuracy": report.get("accuracy", 0)}
    distributed |= report.get("metrics", {})
    history = case.make_model().fit(case.open_data(), SETTINGS)
    assert distributed == pytest.approx(collect_metrics(history.after), abs=1e-3)
