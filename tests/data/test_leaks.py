"""Copies of training files do not count as validation data."""

import shutil

from onert_train import Data, Settings
from tests.builders.trained_classifiers import write_flower_folders
from tests.support import Recorder, cnn


def test_a_copy_of_a_training_file_is_left_out_of_validation_and_named(tmp_path):
    write_flower_folders(tmp_path / "train", ["rose", "iris"], per_class=3)
    write_flower_folders(tmp_path / "val", ["rose", "iris"], per_class=2, seed=1)

    def fit(recorder):
        data = Data.open(tmp_path, input_range="0..1")
        return cnn(classes=2).fit(data, Settings(epochs=0), recorder)

    clean = fit(Recorder())
    shutil.copy(next((tmp_path / "train/rose").iterdir()), tmp_path / "val/rose/copy.png")
    leaked = fit(recorder := Recorder())
    assert (leaked.info.samples, leaked.info.validation_samples) == (6, 4)
    assert leaked.before.loss == clean.before.loss
    assert recorder.said("1 of 5 validation files") and recorder.said("copy.png")
