"""The starter models: they run in the runtimes, match their sources, and learn."""

import numpy as np
import pytest

from onert_train import Data, ModelError, SettingsError, load, new
from onert_train.starters.registry import STARTERS
from tests.support import SHARED, assert_close, needs_shared, normal, require, run_litert

# From timm 1.0.32 on `normal(1, 64, 64, 3)`: the likeliest classes and their probabilities.
TIMM_ANSWERS = {
    "mobilenetv2": {399: 0.02503, 776: 0.01824, 983: 0.01095},
    "mobilenetv3-small": {858: 0.34427, 489: 0.11979, 539: 0.02556},
}
# From transformers 5.27: the start of the normalized mean embedding of `SENTENCE`.
SENTENCE = "How do I freeze my card?"
EMBEDDING_START = [0.01406, 0.03722, -0.07484, 0.04719, -0.01432, 0.0033]


def make_inputs(model):
    if model.inputs[0].dtype.kind == "f":
        return [normal(2, *model.inputs[0].shape[1:])]
    length = model.inputs[0].shape[1]
    mask = np.arange(length) < np.array([[5], [length]])
    return [(mask * np.arange(2000, 2000 + length)).astype(np.int32), mask.astype(np.int32)]


@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_runs_in_litert_and_onert_and_has_the_listed_size(name, cli, tmp_path):
    require("huggingface_hub")
    for suffix in "tflite", "circle":
        cli("new", name, "-o", f"m.{suffix}")
    model = load(tmp_path / "m.tflite")
    inputs = make_inputs(model)
    as_is = {"input_mean": 0, "input_std": 1} if inputs[0].ndim == 4 else {}
    (expected,) = model.predict(Data(inputs, **as_is))
    assert_close(run_litert(model.to_bytes(), inputs)[0][:, 0], expected, 1e-4)
    session = require("onert").infer.session(str(tmp_path / "m.circle"))
    assert_close(session.infer([x[:1] for x in inputs])[0], expected[:1], 1e-4)
    megabytes = (tmp_path / "m.tflite").stat().st_size / 2**20
    assert megabytes == pytest.approx(STARTERS[name].megabytes, rel=0.01, abs=0.02)


@pytest.mark.parametrize("name", TIMM_ANSWERS)
def test_a_mobilenet_gives_timms_probabilities(name):
    require("huggingface_hub")
    data = Data(normal(1, 64, 64, 3), input_mean=0, input_std=1)
    ((probabilities,),) = new(name, input_size=64).predict(data)
    expected = TIMM_ANSWERS[name]
    assert probabilities[list(expected)] == pytest.approx(list(expected.values()), abs=1e-4)


def test_minilm_gives_the_embedding_of_transformers_with_its_own_tokenizer():
    require("huggingface_hub")
    ((embedding,),) = load(new("minilm", input_size=16).to_bytes()).predict([SENTENCE])
    assert embedding[:6] == pytest.approx(EMBEDDING_START, abs=1e-4)


def test_the_keyword_spotter_learns_from_audio_files_without_a_sample_rate(cli, tmp_path):
    soundfile = require("soundfile")
    rng = np.random.default_rng(0)
    for number in range(40):
        sweep = np.linspace(*[(300, 900), (900, 300)][number % 2], 4000) * rng.uniform(0.8, 1.2)
        path = tmp_path / "words" / ("val" if number < 10 else "train") / "ud"[number % 2]
        path.mkdir(parents=True, exist_ok=True)
        soundfile.write(path / f"{number}.wav", np.sin(2 * np.pi * sweep.cumsum() / 8000) / 4, 8000)
    model = new("keywords", input_size=8000)
    assert model.fit(tmp_path / "words", num_classes="auto", epochs=15).after.accuracy == 1


@needs_shared
def test_the_keyword_spotter_learns_spoken_digits_with_default_settings():
    require("soundfile")
    history = new("keywords").fit(SHARED / "data/spoken_digits", num_classes="auto")
    assert history.after.accuracy > 0.75


def test_the_sensor_model_learns_frequencies():
    labels = np.arange(120) % 3
    x = np.sin(np.arange(40)[:, None] * (0.2 + labels[:, None, None] / 2) + normal(120, 1, 2))
    model = new("sensor", input_size=(40, 2))
    assert model.fit(Data(x, labels), num_classes="auto", validation_split=0.25).after.accuracy == 1


def test_without_a_name_the_starters_are_listed(cli):
    listing = cli("new").out
    for name, starter in STARTERS.items():
        assert name in listing
        assert (starter.repository or "untrained") in listing


def test_offline_the_error_says_what_to_download(monkeypatch, tmp_path):
    def fail(*arguments):
        raise ConnectionError

    monkeypatch.setattr(require("huggingface_hub"), "hf_hub_download", fail)
    with pytest.raises(ModelError, match=r"L6-v2/resolve/main/tokenizer\.json.*--weights DIR"):
        new("minilm")
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        new("mobilenetv2", weights=tmp_path)
    require("safetensors.numpy").save_file({"a": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="is not from timm/mobilenetv2"):
        new("mobilenetv2", weights=tmp_path)


@pytest.mark.parametrize(
    ("name", "size"), [("resnet", None), ("sensor", 5), ("minilm", 1000), ("mobilenetv2", 8)]
)
def test_an_unknown_name_or_size_is_refused(name, size):
    with pytest.raises(SettingsError, match=r"no starter model|--input-size"):
        new(name, input_size=size)
