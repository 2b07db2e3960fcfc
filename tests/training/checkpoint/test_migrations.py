"""Checkpoints of format 1, as release 0.1 stored them, still resume."""

import shutil
from dataclasses import replace

import pytest

from onert_train import Data, Settings, load
from tests.support import ROOT, Recorder, assert_close

STORED = ROOT / "tests/stored/format1"


@pytest.mark.parametrize(
    ("checkpoint", "model_name", "data_name", "options", "steps_left"),
    [
        ("checkpoint-000001", "model", "data", {"keep_best": True, "shuffle": False}, 4),
        # These were saved in the middle of an epoch.
        ("lora", "model", "data", {"lora_rank": 2}, 3),
        ("int8", "int8", "pictures", {}, 3),
        ("int8-lora", "int8", "pictures", {"lora_rank": 2}, 3),
    ],
)
def test_format_1_still_resumes(tmp_path, checkpoint, model_name, data_name, options, steps_left):
    shutil.copy(STORED / f"{checkpoint}.otc", tmp_path / "checkpoint-000001.otc")
    data = Data.open(STORED / f"{data_name}.npz")
    resumed = load(STORED / f"{model_name}.tflite")
    uninterrupted = load(STORED / f"{model_name}.tflite")
    settings = Settings(epochs=3, batch_size=8, learning_rate=0.05, **options)
    recorder = Recorder()
    history = resumed.fit(data, replace(settings, checkpoint_dir=str(tmp_path)), recorder)
    expected_history = uninterrupted.fit(data, settings)
    for actual, expected in zip(history.epochs, expected_history.epochs, strict=True):
        assert_close([actual.loss, actual.accuracy], [expected.loss, expected.accuracy])
    assert recorder.steps == steps_left
    assert_close(resumed.weights(), uninterrupted.weights())
