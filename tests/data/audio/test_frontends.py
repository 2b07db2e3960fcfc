"""The front ends, against the libraries that devices and their training scripts use."""

import numpy as np
import pytest

from onert_train import Data, DataError, load
from onert_train.data.audio.frontends.mfcc import MfccFrontend
from onert_train.data.audio.frontends.micro import (
    MicroFrontend10ms,
    MicroFrontend20ms,
)
from onert_train.data.audio.frontends.micro_integers import compute_micro_features
from tests.builders.task_datasets import make_tone, write_words
from tests.builders.task_models import make_audio_classifier
from tests.builders.wake_word_models import make_keyword_spotter, make_streaming_spotter
from tests.support import Recorder, blobs, mlp, require, run_litert

soundfile = require("soundfile")
require("pymicro_features")
# A rising tone over a steady one, with every band well above float32's rounding.
SIGNAL = 0.3 * np.sin(np.arange(1120) ** 2 / 1400) + make_tone(440, 0.07, 16_000)


def test_mfcc_equals_tensorflow():
    # From tf.signal 2.22, with the arguments of MLPerf Tiny's get_dataset.py.
    expected = [
        [-4.137, 19.29, -16.475, -0.907, 0.028, -3.192, -0.822, 0.899, -0.033, 0.717],
        [-1.887, -4.584, -6.337, 7.864, -13.861, -3.332, -2.879, 4.275, 2.444, 1.514],
        [-13.684, -6.207, 15.184, -12.83, -7.854, -1.375, -3.484, 3.426, 2.959, 1.859],
    ]
    np.testing.assert_allclose(MfccFrontend(10).compute(SIGNAL), expected, atol=2e-3)
    np.testing.assert_allclose(MfccFrontend(10).compute(SIGNAL / 7), expected, atol=2e-3)
    assert np.isfinite(MfccFrontend(10).compute(np.zeros(480))).all()


# Some bands of the last frame, which all frames affect, from TensorFlow 2.22's audio_microfrontend.
@pytest.mark.parametrize(
    ("frontend", "level", "expected"),
    [
        (MicroFrontend10ms, 1, "0 0 374 0 349 0 133 0 280 258 203 0 177 0 0 0 322 589 584"),
        (
            MicroFrontend20ms,
            1,
            "248 0 449 133 425 203 339 177 378 328 344 0 336 203 0 0 414 624 600",
        ),
        (MicroFrontend20ms, 0.02, "0 0 133 0 133 0 0 0 133 133 0 0 0 0 0 0 203 608 581"),
        (MicroFrontend20ms, 3, "287 0 467 203 437 0 357 222 402 342 379 0 349 133 0 0 418 630 604"),
    ],
)
def test_the_micro_front_end_equals_tensorflow(frontend, level, expected):
    times = np.arange(8160)
    chirp = 0.3 * np.sin(times**2 / 6000) * (times / 8160) ** 4
    features = frontend().compute(level * (chirp + np.random.default_rng(0).normal(0, 0.003, 8160)))
    actual = np.rint(features[-1, [*range(17), 38, 39]] * 25.6)
    np.testing.assert_allclose(actual, np.float64(expected.split()), atol=1)


@pytest.mark.parametrize(
    ("option", "shape", "features", "stored"),
    [
        ("mfcc", (1, 49, 10, 1), 10, "mfcc"),
        ("mfcc", (1, 490), 10, "mfcc"),
        ("mfcc", (1, 13, 49), 13, "mfcc"),
        ("micro", (1, 1960), 40, "micro-20ms"),
        ("micro", (1, 98, 40), 40, "micro-10ms"),
        ("micro-20ms", (1, 60, 40), 40, "micro-20ms"),
    ],
)
def test_the_file_remembers_its_front_end(tmp_path, option, shape, features, stored):
    model = make_keyword_spotter(shape, features)
    model.fit(write_words(tmp_path, 2), frontend=option, num_classes="auto", epochs=1)
    notes = Recorder()
    (scores,) = load(model.to_bytes()).predict(tmp_path / "alexa/0.wav", observer=notes)
    assert notes.said(f"the front end {stored}.")

    clip, _ = soundfile.read(tmp_path / "alexa/0.wav")
    if option == "mfcc":
        values = MfccFrontend(features).compute(np.pad(clip, (0, 16_000 - len(clip))))
        values = values.T if shape[1] == 13 else values
    else:
        samples = np.pad(np.rint(clip * 32768), (0, 20_000)).astype(np.int16)
        values = compute_micro_features(samples, 16 * int(stored[-4:-2])) / 25.6
    inputs = values.ravel()[None, : np.prod(shape)]
    np.testing.assert_allclose(scores, run_litert(model.to_bytes(), [inputs])[0][0], atol=1e-3)


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (make_keyword_spotter, {}, "give --frontend mfcc or micro"),
        (make_keyword_spotter, {"frontend": "micro"}, "frames of 40 features"),
        (make_keyword_spotter, {"frontend": "mel"}, "must be one of"),
        (make_keyword_spotter, {"frontend": "mfcc", "sample_rate": 8000}, "takes 16000 Hz"),
        (make_streaming_spotter, {"frontend": "mfcc"}, "needs a whole clip"),
        (make_audio_classifier, {"frontend": "mfcc"}, "takes a waveform"),
    ],
)
def test_a_front_end_that_does_not_fit_is_refused(tmp_path, make_model, options, message):
    with pytest.raises(DataError, match=message):
        make_model().fit(write_words(tmp_path, 1), num_classes="auto", **options)


def test_a_front_end_needs_audio(tmp_path):
    np.savez(tmp_path / "d.npz", **dict(zip("xy", blobs(), strict=True)))
    with pytest.raises(DataError, match="--frontend needs audio"):
        mlp().fit(Data.open(tmp_path / "d.npz", frontend="mfcc"))
