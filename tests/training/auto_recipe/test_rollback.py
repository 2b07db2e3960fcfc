"""A run that chose its own learning rate recovers from divergence."""

from dataclasses import replace

import pytest

from onert_train import Data, Settings
from onert_train.training.auto_recipe import choose
from tests.builders.trained_classifiers import blob_model
from tests.support import Recorder, blobs, mlp, normal

LONG_RUN = Settings(epochs=30, batch_size=6, head_first=0, l2_sp=0)


def force_chosen_learning_rate(monkeypatch, learning_rate):
    monkeypatch.setattr(choose, "_round_to_mantissa", lambda _: learning_rate)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_diverging_run_rolls_back_unless_the_user_set_the_learning_rate(monkeypatch, optimizer):
    force_chosen_learning_rate(monkeypatch, 10.0)
    data = Data(*blobs())
    recorder = Recorder()
    settings = replace(LONG_RUN, optimizer=optimizer, step_scale="rms")
    automatic = blob_model().fit(data, settings, recorder)
    assert recorder.said("goes back to its last good weights")
    assert automatic.after.accuracy > 0.95

    recorder = Recorder()
    manual = blob_model().fit(data, automatic.info.settings, recorder)
    assert manual.after.loss > 5 * automatic.after.loss
    assert not recorder.said("goes back")


@pytest.mark.parametrize("stop_after", [10, 16, 31, 100])
def test_a_run_with_rollbacks_resumes_to_the_same_bytes(monkeypatch, tmp_path, stop_after):
    force_chosen_learning_rate(monkeypatch, 10.0)
    data = Data(*blobs())
    uninterrupted, resumed = blob_model(), blob_model()
    uninterrupted.fit(data, LONG_RUN)
    settings = replace(LONG_RUN, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        blob_model().fit(data, settings, Recorder(stop_after))
    resumed.fit(data, settings)
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_a_chosen_learning_rate_that_overflows_is_lowered(monkeypatch):
    force_chosen_learning_rate(monkeypatch, 3.0)
    x = normal(64, 6)
    recorder = Recorder()
    settings = Settings(optimizer="sgd", epochs=40, batch_size=8, head_first=0, warmup=0, l2_sp=0)
    history = mlp(activation=None).fit(Data(x, 3 * x[:, :3]), settings, recorder)
    assert recorder.said("is not finite")
    assert history.after.loss < history.before.loss / 5
