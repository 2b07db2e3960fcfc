"""`--low-res-epochs` trains the model's own weights on smaller images."""

from dataclasses import replace

import pytest

from onert_train import Data, Settings, SettingsError
from tests.builders.task_datasets import write_detection_dataset
from tests.builders.task_models import make_ssd
from tests.builders.trained_classifiers import pretrained_cnn, write_flower_folders
from tests.support import Recorder, assert_close, blobs, cnn, constants, state_of

SETTINGS = Settings(num_classes="auto", learning_rate=0.01, epochs=2, batch_size=8)


@pytest.fixture
def photos(tmp_path):
    names = {"rose": "rose", "tulip": "tulip"}
    return Data.open(write_flower_folders(tmp_path / "photos", names), input_range="-1..1")


@pytest.mark.parametrize("train_last", [None, 3])
def test_the_weights_are_those_of_training_a_smaller_model(photos, train_last):
    model, smaller = pretrained_cnn(96), pretrained_cnn(64)
    settings = replace(SETTINGS, train_last=train_last)
    model.fit(photos, replace(settings, low_res_epochs=2))
    smaller.fit(photos, settings)
    graph = state_of(model).graph
    assert graph.tensors[graph.inputs[0]].shape == (1, 96, 96, 3)
    for index, values in constants(smaller).items():
        assert_close(constants(model)[index], values, 1e-4)


@pytest.mark.parametrize("stop_after", [1, 4])
def test_a_run_resumes_at_either_size(photos, tmp_path, stop_after):
    settings = replace(SETTINGS, low_res_epochs=1, augment=True)
    uninterrupted, resumed = pretrained_cnn(), pretrained_cnn()
    uninterrupted.fit(photos, settings)
    settings = replace(settings, checkpoint_dir=tmp_path / "saved")
    with pytest.raises(KeyboardInterrupt):
        pretrained_cnn().fit(photos, settings, Recorder(stop_after))
    resumed.fit(photos, settings)
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_a_detector_learns_at_the_smaller_size(tmp_path, monkeypatch):
    monkeypatch.setattr("onert_train.training.low_resolution._SIDE_STEP", 16)  # Its input has 48.
    data = Data.open(write_detection_dataset(tmp_path), input_range="0..255")
    history = make_ssd().fit(data, Settings(num_classes="auto", epochs=10, low_res_epochs=10))
    assert history.epochs[-1].loss < 0.7 * history.epochs[0].loss


def test_a_run_that_cannot_have_smaller_images_is_refused(photos):
    with pytest.raises(SettingsError, match="needs a folder of images"):
        cnn().fit(Data(*blobs(8, (12, 12, 3))), Settings(low_res_epochs=1))
    with pytest.raises(SettingsError, match="too small to reduce"):
        cnn().fit(photos, replace(SETTINGS, low_res_epochs=1))
