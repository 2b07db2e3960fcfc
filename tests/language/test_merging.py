"""What an adapter has learned stays in the file's few bits, and in the adapter's own file."""

import json
import pickle
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

from onert_train import ModelError, Settings, WriteError, load
from onert_train.edits import merging
from onert_train.edits.merging import merge
from onert_train.graph.ops.adapters import Factors
from onert_train.graph.storage import holding, real_values
from onert_train.model import state_of
from tests.language.models import (
    bundle,
    chats,
    ids_of,
    loss_of,
    stepwise,
    token_by_token,
    write_chats,
)
from tests.support import Recorder, assert_close, normal, require

RUN = Settings(learning_rate=0.02)


def in_litert(model, path):
    """The loss of the answers."""
    model.save(bare := path / "bare.tflite")
    logits, targets = [], []
    for chat in chats():
        asked = ids_of(f"<s> <user> {chat['prompt']} <end> <model>")
        answer = ids_of(f"{chat['completion']} <end>")
        logits += list(token_by_token(bare.read_bytes(), asked + answer[:-1])[len(asked) - 1 :])
        targets += answer
    return loss_of(logits, targets)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_the_written_file_has_the_reported_loss_and_its_size(bits, tmp_path):
    model = bundle(tmp_path, bits=bits)
    size, before = len(model.to_bytes()), in_litert(model, tmp_path)
    history = model.fit(write_chats(tmp_path / "c.jsonl"), RUN, notes := Recorder())
    # LiteRT also rounds the inputs of integer weights to 8 bits.
    tolerance = 0.02 if bits <= 8 else 1e-4
    assert history.before.loss == pytest.approx(before, abs=tolerance)
    assert history.after.loss == pytest.approx(in_litert(model, tmp_path), abs=tolerance)
    assert history.after.loss < 0.2 and len(model.to_bytes()) == size
    assert notes.said("once it is merged") == (bits < 32) and not notes.said("Warning")


def small_change(bits, size):
    state = state_of(load(stepwise(bits=bits)))
    index = next(i for i, tensor in enumerate(state.graph.tensors) if tensor.name == "down0")
    return state, index, Factors(normal(64, 2) * size, normal(2, 128) / 128**0.5)


def change_by(state, index, factors):
    merged = merge(state, {index: factors})[index].tensor
    return real_values(merged) - real_values(state.graph.tensors[index])


@pytest.mark.parametrize(("bits", "size"), [(16, 5e-5), (8, 2e-3), (4, 3e-2)])
def test_a_change_below_half_a_step_is_kept_on_average(bits, size):
    state, index, factors = small_change(bits, size)
    wanted = factors.up @ factors.down
    kept = np.vdot(change_by(state, index, factors), wanted) / np.vdot(wanted, wanted)
    assert kept == pytest.approx(1, abs=0.15)


def test_a_sketch_of_the_inputs_keeps_the_results_with_less_noise():
    state, index, factors = small_change(4, 3e-2)
    directions = np.vstack([factors.down, normal(2, 128, seed=1) / 128**0.5]) * 40
    x = normal(500, 4) @ directions + normal(500, 128)
    sketched = factors._replace(sketch=np.vstack([np.ones(128), directions]))
    wanted = x @ (factors.up @ factors.down).T
    blind, guided = (
        np.linalg.norm(x @ change_by(state, index, own).T - wanted) / np.linalg.norm(wanted)
        for own in (factors, sketched)
    )
    assert guided < 0.6 * blind


@pytest.mark.parametrize("bits", [8, 4])
def test_scales_grow_with_a_large_change(bits):
    state, index, factors = small_change(bits, 5)
    wanted = factors.up @ factors.down
    error = np.linalg.norm(change_by(state, index, factors) - wanted) / np.linalg.norm(wanted)
    assert error < 2.5 * 2.0 ** -(bits - 1)


def test_it_warns_when_rounding_takes_much_back(tmp_path, monkeypatch):
    def to_the_nearest(tensor, factors, rng):
        return holding(tensor, real_values(tensor) + factors.up @ factors.down)

    monkeypatch.setattr(merging, "_merged", to_the_nearest)
    settings = Settings(learning_rate=5e-4)
    bundle(tmp_path, bits=4).fit(write_chats(tmp_path / "c.jsonl"), settings, notes := Recorder())
    assert notes.said("Warning: rounding to the file's bits takes back")


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_a_saved_adapter_gives_the_same_file(bits, tmp_path):
    model, path = bundle(tmp_path, bits=bits), tmp_path / "a.safetensors"
    for _ in range(2):
        model.fit(write_chats(tmp_path / "c.jsonl"), replace(RUN, epochs=5))
    model.save_adapter(path)
    (later := bundle(tmp_path, bits=bits)).apply_adapter(path)
    assert later.to_bytes() == model.to_bytes() == pickle.loads(pickle.dumps(model)).to_bytes()
    (bare := load(stepwise(bits=bits))).apply_adapter(path)
    assert bare.to_bytes() in model.to_bytes()
    for other in later, bundle(tmp_path, "qwen3", bits), load(model.to_bytes()):
        with pytest.raises(ModelError, match="was trained on another model, llama"):
            other.apply_adapter(path)


def test_an_adapter_of_format_1_is_read_as_the_manual_describes_it(tmp_path):
    state, index, (up, down, _) = small_change(32, 1)
    stated = {"format": "1", "base": "m", "base_sha256": sha256(stepwise()).hexdigest()}
    arrays, path = {f"{index}.up": up, f"{index}.down": down}, tmp_path / "a.safetensors"
    write = require("safetensors.numpy").save_file
    write(arrays, path, {"onert_train_adapter": json.dumps(stated)})
    (model := load(stepwise())).apply_adapter(path)
    assert_close(model.weights()["down0"], real_values(state.graph.tensors[index]) + up @ down)

    for changed, metadata, words in [
        (arrays, {"format": "2"}, "has format 2; upgrade"),
        (arrays | {f"{index}.up": up[1:]}, {}, "do not fit"),
        (arrays | {f"{index}.up": up * np.nan}, {}, "do not fit"),
        (arrays | {f"{index}.down": down[1:]}, {}, "do not fit"),
        (arrays | {f"{index}.sketch": up}, {}, "do not fit"),
        ({f"{index}.up": up}, {}, "is damaged"),
    ]:
        write(changed, path, {"onert_train_adapter": json.dumps(stated | metadata)})
        with pytest.raises(ModelError, match=words):
            load(stepwise()).apply_adapter(path)
    write(arrays, path)
    with pytest.raises(ModelError, match="no adapter that onert-train has written"):
        load(stepwise()).apply_adapter(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="is damaged"):
        load(stepwise()).apply_adapter(path)


def test_only_lora_gives_an_adapter(tmp_path):
    model = bundle(tmp_path)
    with pytest.raises(WriteError, match="no adapter has been trained"):
        model.save_adapter(tmp_path / "a.safetensors")
    for rank in 0, 8:
        settings = Settings(lora_rank=rank, epochs=1, train="q0*")
        model.fit(write_chats(tmp_path / "c.jsonl"), settings)
        with pytest.raises(WriteError, match="more than adapters has changed"):
            model.save_adapter(tmp_path / "a.safetensors")
