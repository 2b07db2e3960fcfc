"""Anomaly detection with autoencoders, which score a sample by its reconstruction error."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError
from tests.builders.task_datasets import generate_scenes, write_file
from tests.builders.task_models import make_segmenter
from tests.support import Recorder, mlp, normal, run_litert

SETTINGS = Settings(task="reconstruct", epochs=60, learning_rate=0.02)
IS_ANOMALY = np.arange(80) % 5 == 0
# Normal samples lie in a plane. Anomalies have noise that takes them out of it.
X = normal(80, 2) @ normal(2, 6) + normal(80, 6) * IS_ANOMALY[:, None]


def test_autoencoder_trains_on_normal_samples_and_ranks_anomalies_first():
    model = mlp((6, 4, 6), None)
    recorder = Recorder()
    validation = Data(X, IS_ANOMALY)
    history = model.fit(Data(X, IS_ANOMALY, validation=validation), SETTINGS, recorder)
    assert history.info.samples == 64
    assert recorder.said("16 training samples")

    errors = np.mean((run_litert(model.to_bytes(), [X])[0][:, 0] - X) ** 2, axis=1)
    auc = np.mean(errors[IS_ANOMALY, None] > errors[~IS_ANOMALY])
    assert auc > 0.9
    assert history.after.metrics["auc"] == pytest.approx(auc)
    assert history.after.accuracy is None
    assert history.after.loss == pytest.approx(errors[~IS_ANOMALY].mean(), abs=1e-5)

    scores = [prediction.score for (prediction,) in model.predict(X, SETTINGS).answers]
    assert scores == pytest.approx(errors, abs=1e-5)
    mistakes = model.evaluate(validation, SETTINGS, mistakes=True).mistakes
    assert [mistake.row for mistake in mistakes[:5]] == np.argsort(-errors)[:5].tolist()


def test_images_need_no_labels_and_a_folder_named_good_is_normal(tmp_path):
    folders = "train", "test/good", "test/cracked"
    for row, (image, _) in enumerate(generate_scenes(6)):
        write_file(tmp_path / folders[row % 3] / f"{row}.png", image)
    autoencoder = make_segmenter(3, "LOGISTIC")
    settings = Settings(task="reconstruct", epochs=2, flip=True)
    with pytest.raises(DataError, match="gives 0 to 1"):
        autoencoder.fit(tmp_path, settings)
    history = autoencoder.fit(Data.open(tmp_path, input_range="0..1"), settings)
    assert "auc" in history.after.metrics


def test_task_is_suggested_for_data_without_targets_and_needs_an_autoencoder():
    with pytest.raises(DataError, match="--task reconstruct"):
        mlp((6, 4, 6), None).fit(Data(X))
    with pytest.raises(SettingsError, match="an output like the input"):
        mlp().fit(Data(X), SETTINGS)
