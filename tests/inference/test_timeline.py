"""Wake words: training from clips, events in a stream, and false accepts."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, SettingsError, load
from onert_train.data.audio.frontends.micro import MicroFrontend10ms
from onert_train.inference.events import ScoreTrack, find_events
from tests.builders.task_datasets import write_stream, write_words
from tests.builders.wake_word_models import make_keyword_spotter, make_streaming_spotter
from tests.support import mlp, normal, require

soundfile = require("soundfile")
require("pymicro_features")
SPOKEN = (2000, 300, 2000, 700, 300, 2000)  # The wake word is at 2, 6 and 12 seconds.


@pytest.fixture(scope="module", params=["window", "streaming"])
def model(request, tmp_path_factory):
    words = write_words(tmp_path_factory.mktemp("words"))
    is_streaming = request.param == "streaming"
    model = make_streaming_spotter() if is_streaming else make_keyword_spotter((1, 98, 40), 40)
    model.fit(words, frontend="micro", num_classes="auto", epochs=80, batch_size=8)
    return load(model.to_bytes())


def test_the_timeline_has_each_wake_word_once(model, cli):
    model.save("m.tflite")
    write_stream(Path("long.wav"), SPOKEN)
    assert cli("predict", "m.tflite", "long.wav", "--timeline").out.count("alexa") == 3
    cli("predict", "m.tflite", "long.wav", "--timeline", "-o", "e.csv")
    cli("predict", "m.tflite", "long.wav", "--timeline", "-o", "e.json")
    rows = list(csv.DictReader(Path("e.csv").read_text().splitlines()))
    (sample,) = json.loads(Path("e.json").read_text())["samples"]
    for row, event, start in zip(rows, sample["answers"], (2, 6, 12), strict=True):
        assert (float(row["start"]), row["label"]) == (event["start"], "alexa")
        assert (event["start"] + event["end"]) / 2 == pytest.approx(start + 1 / 6, abs=0.3)


def test_eval_counts_false_accepts_per_hour(model, cli):
    model.save("m.tflite")
    write_stream(Path("room/other/long.wav"), SPOKEN)
    assert (
        "False accepts" in cli("eval", "m.tflite", "--data", "room/other", "--report", "r.json").out
    )
    rates = json.loads(Path("r.json").read_text())["final"]["false_accepts"]
    (rate,) = (rate for rate in rates if rate["min_score"] == 0.5)
    assert (rate["count"], rate["per_hour"]) == (3, pytest.approx(3 * 3600 / 14))
    labelled = model.evaluate(write_words(Path("room"), 2))
    assert labelled.samples == 5
    assert [rate.count for rate in labelled.false_accepts] == [rate["count"] for rate in rates]


def test_a_streaming_model_keeps_one_score_which_is_the_highest_of_its_calls(tmp_path):
    model = make_streaming_spotter()
    data = Data.open(write_words(tmp_path, 2), frontend="micro")
    assert model.check(data) < 1e-4
    model.fit(data, num_classes="auto", epochs=2, allow_worse=True)
    assert (model.outputs[0].shape, model.labels) == ((1, 1), ["other", "alexa"])

    interpreter = require("ai_edge_litert.interpreter").Interpreter(model_content=model.to_bytes())
    interpreter.allocate_tensors()
    clip, _ = soundfile.read(tmp_path / "alexa/0.wav")
    scores = []
    for call in (
        MicroFrontend10ms()
        .compute(np.pad(clip, (24_000, 32_480 - len(clip))))
        .reshape(-1, 1, 3, 40)
    ):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.float32(call))
        interpreter.invoke()
        scores.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).item())
    assert model.predict(tmp_path / "alexa/0.wav")[0].item() == pytest.approx(
        max(scores[50:]), abs=1e-5
    )


def test_a_short_pause_does_not_end_an_event_and_another_class_does():
    scores = np.array([0.9, 0.1, 0.7, 0.1, 0.1, 0.6, 0.8])
    events = find_events(ScoreTrack(np.array([1, 1, 1, 1, 1, 1, 2]), scores), 0.5, max_pause=1)
    assert events == [(1, 0.9, 0, 3), (1, 0.6, 5, 6), (2, 0.8, 6, 7)]


def test_a_timeline_needs_recordings():
    with pytest.raises(SettingsError, match="needs audio files or sensor recordings"):
        mlp().predict(normal(3, 6), timeline=True)


def test_a_rare_wake_word_is_only_partly_balanced_and_the_run_resumes(tmp_path):
    words = write_words(tmp_path / "words", 9)
    for path in sorted(words.glob("alexa/*"))[1:]:
        path.unlink()
    settings = {"frontend": "mfcc", "num_classes": "auto", "checkpoint_dir": tmp_path / "run"}
    for _ in range(2):
        history = make_keyword_spotter().fit(words, epochs=6, **settings)
        assert list(history.info.settings.class_weights) == [1.71, 0.82]
