"""What a run chooses to compute when it puts a new head on a pretrained backbone."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from onert_train import Data, Settings
from onert_train.training.auto_recipe import constants
from tests.builders.task_datasets import write_segmentation_dataset
from tests.builders.task_models import make_segmenter
from tests.builders.trained_classifiers import FLOWER_CLASSES, pretrained_cnn, write_flower_folders
from tests.support import Recorder, changed
from tests.support import constants as constants_of

NEW_HEAD = Settings(num_classes="auto")


@pytest.fixture(autouse=True)
def count_small_models_as_costly(monkeypatch):
    monkeypatch.setattr(constants, "MIN_COSTLY_FLOPS", 0)


@pytest.fixture
def photos(tmp_path):
    names = {name: name for name in FLOWER_CLASSES}
    return Data.open(write_flower_folders(tmp_path / "photos", names, 24), input_range="-1..1")


def test_the_first_layers_are_frozen_up_to_the_end_of_a_block(photos):
    model = pretrained_cnn()
    before = constants_of(model)
    history = model.fit(photos, NEW_HEAD)
    settings = history.info.settings
    assert (settings.train_last, settings.batch_size, settings.label_smoothing) == (7, 8, 0.1)
    assert len(changed(before, model)) == 2 * 7
    assert history.info.caches_front
    assert not history.head
    assert history.after.accuracy > 0.95


def test_a_model_with_random_weights_trains_all_its_layers(photos):
    settings = pretrained_cnn(has_spread=False).fit(photos, NEW_HEAD).info.settings
    assert (settings.train_last, settings.layer_decay) == (None, 1)


@pytest.mark.parametrize(
    "options", [{"train": "0-"}, {"freeze": "0"}, {"learning_rate": 0.001}], ids=str
)
def test_nothing_more_is_frozen_if_the_user_has_chosen(photos, options):
    history = pretrained_cnn().fit(photos, replace(NEW_HEAD, epochs=1, **options))
    assert history.info.settings.train_last is None


def test_a_given_learning_rate_keeps_the_plain_defaults(photos):
    settings = pretrained_cnn().fit(photos, replace(NEW_HEAD, learning_rate=0.001)).info.settings
    assert (settings.precision, settings.batch_size, settings.label_smoothing) == ("float32", 32, 0)


def test_cached_views_give_the_same_model_as_computing_them_each_time(photos, monkeypatch):
    settings = replace(NEW_HEAD, augment=True, epochs=6, precision="float32")
    cached, computed = pretrained_cnn(), pretrained_cnn()
    info = cached.fit(photos, settings).info
    assert info.settings.views == constants.CACHED_VIEWS
    assert info.caches_front
    monkeypatch.setattr("onert_train.runtime.executable.is_worth_caching", lambda *_: False)
    assert not computed.fit(photos, info.settings).info.caches_front
    assert computed.predict(photos)[0] == pytest.approx(cached.predict(photos)[0], abs=0.01)


def test_the_printed_flags_reproduce_the_run(cli, photos):
    pretrained_cnn().save("m.tflite")
    arguments = ["m.tflite", "--data", "photos", "--num-classes", "auto", "--input-range=-1..1"]
    flags = re.search(r"Chosen recipe: (.*)", cli(*arguments, "-o", "a.tflite").out)[1].split()
    assert "--train-last" in flags
    cli(*arguments, *flags, "-o", "b.tflite")
    assert Path("a.tflite").read_bytes() == Path("b.tflite").read_bytes()


def test_a_resumed_run_keeps_its_settings_where_it_would_now_choose_another(
    photos, tmp_path, monkeypatch
):
    uninterrupted, resumed = pretrained_cnn(), pretrained_cnn()
    uninterrupted.fit(photos, NEW_HEAD)
    settings = replace(NEW_HEAD, checkpoint_dir=tmp_path / "saved")
    with pytest.raises(KeyboardInterrupt):
        pretrained_cnn().fit(photos, settings, Recorder(20))
    monkeypatch.setattr(constants, "MIN_COSTLY_FLOPS", 1e20)
    resumed.fit(photos, settings)
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_a_segmenter_starts_on_smaller_images(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "MIN_PRETRAINED_SPREAD", 0)
    monkeypatch.setattr("onert_train.training.low_resolution._SIDE_STEP", 16)  # Its input has 48.
    data = Data.open(write_segmentation_dataset(tmp_path, count=16), input_range="0..255")
    history = make_segmenter().fit(data, replace(NEW_HEAD, epochs=50))
    assert history.info.settings.low_res_epochs == 30
    assert history.after.metrics["mean_iou"] > 0.6
