"""The stage in which a new head trains alone."""

import json

import numpy as np
import pytest

from onert_train import Data, Settings
from tests.support import Recorder, blobs, changed, constants, mlp


class HeadStageRecorder(Recorder):
    """Counts the steps of the head stage instead of the main stage, and can stop there."""

    def on_progress(self, stage, done, total):
        if stage == "Training the head":
            self.steps += 1


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 5},
        {"train_last": 1, "optimizer": "sgd"},
        {"learning_rate": 0.01, "head_first": 9},
    ],
)
@pytest.mark.parametrize("stop_after", [0, 7])
def test_a_run_stopped_before_the_main_stage_resumes_to_the_same_bytes(
    tmp_path, stop_after, options
):
    data = Data(*blobs())
    uninterrupted, stopped, resumed = mlp(), mlp(), mlp()
    expected = uninterrupted.fit(data, Settings(num_classes=3, **options))
    settings = Settings(num_classes=3, checkpoint_dir=tmp_path, **options)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(data, settings, HeadStageRecorder(stop_after))
    assert changed(constants(mlp()), stopped)

    recorder = HeadStageRecorder()
    history = resumed.fit(data, settings, recorder)
    assert recorder.said("of the head stage")
    assert recorder.steps == 2 * history.head.epoch - stop_after - 1
    assert resumed.to_bytes() == uninterrupted.to_bytes()
    assert history.head.loss == expected.head.loss


def test_the_table_and_the_report_show_the_start_and_the_head_stage(cli, project):
    short_run = "--num-classes", 3, "--epochs", 5  # Too few steps to train the head with the rest.
    out = cli("m.tflite", "--data", "d.npz", *short_run, "--report", "r.json").out
    report = json.loads((project / "r.json").read_text())
    rows = out.split("ms/step")[1].splitlines()
    assert [row.split()[0] for row in rows[2:5]] == ["start", "head", "1"]
    assert report["before"]["loss"] == pytest.approx(np.log(3), abs=0.01)
    losses = f"{report['before']['loss']:.4f}  {report['after']['loss']:.4f}"
    assert losses in out.replace("   ", "  ")
    assert len(report["epochs"]) == 5
    assert report["head"]["accuracy"] > 0.8
    assert "Warning" not in out
