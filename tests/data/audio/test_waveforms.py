"""Audio files, for models that take a waveform."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.data.audio.waveforms import AudioColumn
from onert_train.data.augmentation import Augmentation
from onert_train.data.feed import BatchIndex
from onert_train.tasks.selection import make_context
from onert_train.training.setup import prepare_run
from tests.builders.task_datasets import make_tone, write_audio_dataset
from tests.builders.task_models import make_audio_classifier
from tests.support import cnn, normal, require, run_litert, state_of

soundfile = require("soundfile")
# Sample rate, channels and suffix.
ENCODINGS = (
    (8000, 1, "wav"),
    (44100, 2, "flac"),
    (16000, 1, "ogg"),
    (48000, 2, "mp3"),
    (8000, 6, "WAV"),
)


def make_sampler(folder, model=None, **data):
    state = state_of(model or make_audio_classifier())
    settings = Settings(num_classes="auto")
    return prepare_run(make_context(state, Data.open(folder, **data), settings)).training


@pytest.mark.parametrize("shape", [(400,), (1, 400, 1), (1, 2, 400), (1, 400, 2)])
def test_any_format_rate_and_channels_give_the_same_waveform(tmp_path, shape):
    sampler = make_sampler(write_audio_dataset(tmp_path, ENCODINGS), make_audio_classifier(shape))
    windows = sampler.inputs[0].read(BatchIndex(np.arange(6, 12), parts=np.array([0, *[1] * 5])))
    for row, window in enumerate(windows):
        clip = np.pad(make_tone(300 + 10 * row, 0.03 + 0.06 * row, 8000), (0, 400))
        expected = clip[:400] if row == 0 else clip[400:800]
        # Resampling rings at a clip's end, which is at 320 in the second.
        first_channel = window[0] if shape[1:2] == (2,) else window.reshape(400, -1)[:, 0]
        np.testing.assert_allclose(
            first_channel[:250], expected[:250], atol=0.06 if row in (2, 3) else 1e-3
        )
    assert not windows[0].reshape(-1)[-100:].any()


def test_training_takes_windows_from_all_over_a_clip(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "ramp.wav", np.arange(90000) / 1e5, 8000, "FLOAT")
    (feed,) = make_sampler(tmp_path).inputs
    starts = []
    for epoch in range(30):
        (window,) = (
            feed.read(BatchIndex(np.arange(1), Augmentation(0, epoch, False, False, True))) * 1e5
        )
        np.testing.assert_allclose(window - window[0], np.arange(400), atol=0.02)
        starts.append(window[0])
    assert min(starts) < 15000 and max(starts) > 75000


@pytest.mark.parametrize("settings", [{}, {"train_last": 1, "augment": False}])
def test_a_model_learns_and_a_long_clip_gets_the_mean_of_its_windows(tmp_path, settings):
    model = make_audio_classifier()
    folder = write_audio_dataset(tmp_path / "all")
    history = model.fit(folder, Settings(num_classes="auto", epochs=20, **settings))
    assert history.after.accuracy == 1
    (tmp_path / "one/low").mkdir(parents=True)
    waveform = np.r_[make_tone(300, 0.1, 8000), make_tone(1900, 0.051, 8000)]
    soundfile.write(tmp_path / "one/low/mixed.wav", waveform, 8000, "FLOAT")
    model = load(model.to_bytes())
    mean = run_litert(model.to_bytes(), [waveform[:1200].reshape(3, 400)])[0].mean(axis=(0, 1))
    prediction = model.predict(tmp_path / "one/low/mixed.wav")
    assert (
        prediction[0][0] == pytest.approx(mean, abs=1e-5)
        and prediction.answers[0][0].label == "low"
    )
    assert model.evaluate(tmp_path / "one").loss == pytest.approx(-np.log(mean[1]), rel=1e-4)


def test_the_sample_rate_comes_from_a_flag_if_the_model_has_none(tmp_path):
    with pytest.raises(DataError, match=r"--sample-rate.*Data.from_samples"):
        make_sampler(
            folder := write_audio_dataset(tmp_path), make_audio_classifier(sample_rate=None)
        )
    counts = make_sampler(
        folder, make_audio_classifier(sample_rate=None), sample_rate=16000
    ).part_counts
    assert counts[:6].tolist() == [1, 4, 6, 8, 11, 13]


def test_audio_is_refused_for_a_model_that_takes_features(tmp_path):
    with pytest.raises(DataError, match=r"holds audio.*Data.from_samples"):
        make_sampler(write_audio_dataset(tmp_path), cnn())


@pytest.mark.parametrize(
    ("name", "message"), [("x.wav", "x.wav cannot be read"), ("x.m4a", "convert it")]
)
def test_an_unreadable_file_is_reported(tmp_path, name, message):
    (write_audio_dataset(tmp_path) / "low" / name).write_bytes(b"not audio")
    with pytest.raises(DataError, match=message):
        make_sampler(tmp_path)


@pytest.mark.parametrize("suffix", ["wav", "ogg", "flac", "mp3", "aiff"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path = write_audio_dataset(tmp_path) / "low" / f"x.{suffix}"
    soundfile.write(path, normal(48000) / 5, 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    with pytest.raises(DataError, match=rf"x\.{suffix} (is cut short|cannot be read)"):
        make_sampler(tmp_path)


def test_an_mp3_file_of_variable_bit_rate_is_decoded_without_dropouts(tmp_path):
    path = tmp_path / "x.mp3"
    soundfile.write(path, make_tone(440, 3, 48000), 48000)  # A variable rate is the default.
    decoded = np.concatenate(list(AudioColumn("x", [path]).decode(0, 48000, 1)))
    np.testing.assert_allclose(decoded[:, 0], soundfile.read(path)[0], atol=1e-6)
