"""Tests of saving and loading LoRA adapters without their base model."""

import json
import pickle
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

from onert_train import ModelError, Settings, WriteError, load
from onert_train.graph.storage import real_values
from onert_train.transforms import export
from tests.builders.language_models import load_tiny_bundle, make_kv_cache_model, write_chats
from tests.support import assert_close, require
from tests.transforms.lora.test_merging import SETTINGS, random_adapter


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_applying_a_saved_adapter_reproduces_the_trained_model(bits, tmp_path):
    model = load_tiny_bundle(tmp_path, bits=bits)
    path = tmp_path / "a.safetensors"
    for _ in range(2):
        model.fit(write_chats(tmp_path / "c.jsonl"), replace(SETTINGS, epochs=5))
    model.save_adapter(path)
    (adapted := load_tiny_bundle(tmp_path, bits=bits)).apply_adapter(path)
    assert adapted.to_bytes() == model.to_bytes() == pickle.loads(pickle.dumps(model)).to_bytes()
    (bare := load(make_kv_cache_model(bits=bits))).apply_adapter(path)
    assert bare.to_bytes() in model.to_bytes()
    for other in adapted, load_tiny_bundle(tmp_path, "qwen3", bits), load(model.to_bytes()):
        with pytest.raises(ModelError, match="was trained on another model, llama"):
            other.apply_adapter(path)


def test_format_1_is_read_as_documented_and_bad_files_are_rejected(tmp_path):
    state, index, (up, down, _) = random_adapter(32, 1)
    valid_metadata = {
        "format": "1",
        "base": "m",
        "base_sha256": sha256(make_kv_cache_model()).hexdigest(),
    }
    arrays = {f"{index}.up": up, f"{index}.down": down}
    path = tmp_path / "a.safetensors"
    write = require("safetensors.numpy").save_file
    write(arrays, path, {"onert_train_adapter": json.dumps(valid_metadata)})
    (model := load(make_kv_cache_model())).apply_adapter(path)
    assert_close(model.weights()["down0"], real_values(state.graph.tensors[index]) + up @ down)

    for bad_arrays, metadata, message in [
        (arrays, {"format": "2"}, "has format 2; upgrade"),
        (arrays | {f"{index}.up": up[1:]}, {}, "do not fit"),
        (arrays | {f"{index}.up": up * np.nan}, {}, "do not fit"),
        (arrays | {f"{index}.down": down[1:]}, {}, "do not fit"),
        (arrays | {f"{index}.sketch": up}, {}, "do not fit"),
        ({f"{index}.up": up}, {}, "is damaged"),
    ]:
        write(bad_arrays, path, {"onert_train_adapter": json.dumps(valid_metadata | metadata)})
        with pytest.raises(ModelError, match=message):
            load(make_kv_cache_model()).apply_adapter(path)
    write(arrays, path)
    with pytest.raises(ModelError, match="not an adapter that onert-train has written"):
        load(make_kv_cache_model()).apply_adapter(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="is damaged"):
        load(make_kv_cache_model()).apply_adapter(path)


def test_only_lora_training_can_be_saved_as_an_adapter(tmp_path):
    model = load_tiny_bundle(tmp_path)
    with pytest.raises(WriteError, match="no adapter has been trained"):
        model.save_adapter(tmp_path / "a.safetensors")
    for rank in 0, 8:
        settings = Settings(lora_rank=rank, epochs=1, train="q0*")
        model.fit(write_chats(tmp_path / "c.jsonl"), settings)
        with pytest.raises(WriteError, match="more than adapters has changed"):
            model.save_adapter(tmp_path / "a.safetensors")


@pytest.fixture
def adapter_run(tmp_path):
    """The arguments of a short run on a bundle that saves its adapter."""
    load_tiny_bundle(tmp_path).save(tmp_path / "m.litertlm")
    write_chats(tmp_path / "c.jsonl")
    return ["m.litertlm", "--data", "c.jsonl", "--epochs", 2, "--save-adapter", "a.safetensors"]


def test_the_adapter_is_saved_even_if_the_model_cannot_be(cli, adapter_run, monkeypatch):
    def fail(state, path):
        raise WriteError(f"cannot write {path}: No space left on device")

    monkeypatch.setattr(export, "save", fail)
    cli(*adapter_run, "-o", "out.litertlm", status=1)
    load("m.litertlm").apply_adapter("a.safetensors")


@pytest.mark.parametrize(
    "options", [["--add-bias"], ["--dequantize"], ["--quantize", "int8"], ["-o", "m.litertlm"]]
)
def test_an_adapter_that_would_fit_no_file_is_refused_before_training(cli, adapter_run, options):
    result = cli(*adapter_run, *options, status=1)
    assert "--save-adapter" in result.err
    assert "Epoch" not in result.out


def test_the_adapter_changes_nothing_if_the_starting_weights_win(cli, adapter_run):
    out = cli(*adapter_run, "--keep-best", "--learning-rate", 50).out
    assert "starting weights" in out
    model = load("m.litertlm")
    model.apply_adapter("a.safetensors")
    np.testing.assert_equal(model.weights(), load("m.litertlm").weights())
