"""The JSON Lines log of a run."""

import json

import numpy as np
import pytest

from onert_train import Data, Settings, WriteError
from tests.support import Recorder, assert_close, blobs, mlp


def test_each_step_reaches_the_observer_and_the_log_once_across_a_resume(tmp_path):
    observed = []

    class StepRecorder(Recorder):
        def on_step(self, step, loss):
            observed.append({"format": 1, "event": "step", "step": step, "loss": loss})

    log = tmp_path / "log.jsonl"
    settings = Settings(
        epochs=2, batch_size=8, learning_rate=0.01, log=log, checkpoint_dir=str(tmp_path / "saved")
    )
    with pytest.raises(KeyboardInterrupt):
        mlp().fit(Data(*blobs(24)), settings, StepRecorder(stop_after=3))
    history = mlp().fit(Data(*blobs(24)), settings, StepRecorder())
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert [event for event in events if event["event"] == "step"] == observed
    assert [event["step"] for event in observed] == [1, 2, 3, 4, 5, 6]
    assert [events[3]["loss"], events[7]["loss"]] == [epoch.loss for epoch in history.epochs]
    assert_close(np.mean([event["loss"] for event in observed[:3]]), history.epochs[0].loss)


def test_the_log_may_not_overwrite_the_data(project):
    with pytest.raises(WriteError, match="reads that file"):
        mlp().fit(project / "d.npz", Settings(log=project / "d.npz"))
