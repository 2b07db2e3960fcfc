"""Audio augmentation: place, level and noise."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError
from onert_train.tasks.selection import make_context
from onert_train.training.config import resolve_config
from onert_train.training.loop import arrange_for_epoch
from onert_train.training.setup import prepare_run
from tests.builders.task_datasets import make_tone, write_words
from tests.builders.task_models import make_audio_classifier
from tests.support import mlp, require, state_of

soundfile = require("soundfile")
HUM = 5000  # In Hz, which is also its bin in a window of one second.


def make_model():
    return make_audio_classifier((1, 16_000), 16_000, classes=2)


def draw_windows(data, row, model=None, **options):
    settings = Settings(augment=True, **options)
    setup = prepare_run(make_context(state_of(model or make_model()), data, settings))
    windows = []
    for epoch in range(60):
        sampler = arrange_for_epoch(setup.training, setup.task, resolve_config(settings), epoch)
        windows.append(sampler.inputs[0].read(sampler.make_batch(np.array([row])))[0])
    return np.array(windows), setup


def write_hum(folder):
    folder.mkdir(parents=True)
    soundfile.write(folder / "hum.wav", make_tone(HUM, 0.4, 16_000), 16_000)
    return folder


@pytest.mark.parametrize("source", ["option", "folder", "folder beside the splits"])
def test_a_word_is_anywhere_in_the_window_with_the_given_noise(tmp_path, source):
    root = tmp_path / "words"
    write_words(root / "train" if "splits" in source else root, 2)
    noise = write_hum(tmp_path / "noise" if source == "option" else root / "_background_noise_")
    windows, setup = draw_windows(Data.open(root, noise=noise if source == "option" else None), 0)
    assert setup.task.objectives[0].class_names == ("alexa", "other")
    spectra = np.fft.rfft(windows)
    hum_rms = abs(spectra[:, HUM]) / 8000 / np.sqrt(2)
    spectra[:, HUM] = 0
    words = np.fft.irfft(spectra)
    places = abs(words).argmax(axis=1)
    assert places.min() < 4000 and places.max() > 12_000
    word_rms = np.sqrt(3 * np.mean(words**2, axis=1))
    assert word_rms.max() > 5 * word_rms.min()
    ratios = 20 * np.log10(word_rms / hum_rms.clip(1e-9))
    assert 0 < np.mean(ratios > 35) < 0.4  # Some windows are clean.
    assert -1 < ratios.min() < 8


def test_synthetic_noise_is_repeatable_and_may_replace_only_background_clips(tmp_path):
    data = Data.open(write_words(tmp_path, 1))
    words, _ = draw_windows(data, 0)
    np.testing.assert_array_equal(words, draw_windows(data, 0)[0])
    assert np.mean(np.mean(words != 0, axis=1) > 0.9) > 0.6
    assert (abs(np.fft.rfft(words)[:, 1700:2300]).max(axis=1) > 10).all()
    others, _ = draw_windows(data, 1)
    assert (abs(np.fft.rfft(others)[:, 250:350]).max(axis=1) < 10).any()


def test_an_autoencoder_gets_its_clips_as_they_are(tmp_path):
    data = Data.open(write_words(tmp_path, 1) / "alexa", sample_rate=800)
    windows, _ = draw_windows(data, 0, mlp((400, 4, 400), None), task="reconstruct")
    assert (windows == windows[0]).all()


def test_noise_that_cannot_be_used_is_refused(tmp_path):
    words = write_words(tmp_path / "words", 1)
    with pytest.raises(DataError, match="has none"):
        make_model().fit(words, noise=tmp_path / "missing")
    with pytest.raises(SettingsError, match="--no-augment"):
        make_model().fit(words, noise=write_hum(tmp_path / "noise"), augment=False)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["yes", "other"], [0, 1]), (["yes", "_unknown_", "_silence_"], [0, 0, 1])],
)
def test_noise_alone_gets_one_class(tmp_path, names, expected):
    (clip,) = write_words(tmp_path / "words", 1).glob("alexa/*")
    table = "".join(f"words/alexa/{clip.name},{name}\n" for name in names)
    (tmp_path / "list.csv").write_text(f"file,label\n{table}")
    clips = Data.open(tmp_path / "list.csv").load("audio").inputs[0].column
    assert clips.may_be_lone_noise.tolist() == expected
