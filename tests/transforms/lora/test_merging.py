"""Tests that merging a LoRA adapter into few-bit weights preserves what it has learned."""

import numpy as np
import pytest

from onert_train import Settings, load
from onert_train.graph.ops.lora import LoRAFactors
from onert_train.graph.storage import real_values, with_values
from onert_train.transforms.lora import merging
from onert_train.transforms.lora.merging import merge_adapters
from tests.builders.language_models import (
    decode_in_litert,
    load_tiny_bundle,
    make_chats,
    make_kv_cache_model,
    mean_cross_entropy,
    to_token_ids,
    write_chats,
)
from tests.support import Recorder, normal, state_of

SETTINGS = Settings(learning_rate=0.02)


def litert_answer_loss(model, path):
    """Return the loss on the chats' answers, with LiteRT running the saved model."""
    model.save(bare := path / "bare.tflite")
    logits = []
    targets = []
    for chat in make_chats():
        prompt = to_token_ids(f"<s> <user> {chat['prompt']} <end> <model>")
        answer = to_token_ids(f"{chat['completion']} <end>")
        logits += list(decode_in_litert(bare.read_bytes(), prompt + answer[:-1])[len(prompt) - 1 :])
        targets += answer
    return mean_cross_entropy(logits, targets)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_the_saved_file_has_the_reported_loss_and_the_original_size(bits, tmp_path):
    model = load_tiny_bundle(tmp_path, bits=bits)
    size = len(model.to_bytes())
    before = litert_answer_loss(model, tmp_path)
    history = model.fit(write_chats(tmp_path / "c.jsonl"), SETTINGS, recorder := Recorder())
    # LiteRT also rounds the inputs of integer weights to 8 bits.
    tolerance = 0.02 if bits <= 8 else 1e-4
    assert history.before.loss == pytest.approx(before, abs=tolerance)
    assert history.after.loss == pytest.approx(litert_answer_loss(model, tmp_path), abs=tolerance)
    assert history.after.loss < 0.2 and len(model.to_bytes()) == size
    assert recorder.said("once it is merged") == (bits < 32) and not recorder.said("Warning")


def random_adapter(bits, size):
    """Return a language model, one of its weight tensors and a rank-2 adapter of this magnitude."""
    state = state_of(load(make_kv_cache_model(bits=bits)))
    index = next(i for i, tensor in enumerate(state.graph.tensors) if tensor.name == "down0")
    return state, index, LoRAFactors(normal(64, 2) * size, normal(2, 128) / 128**0.5)


def merged_update(state, index, factors):
    """Return how much the stored weights change when the adapter is merged."""
    merged = merge_adapters(state, {index: factors})[index].tensor
    return real_values(merged) - real_values(state.graph.tensors[index])


@pytest.mark.parametrize(("bits", "size"), [(16, 5e-5), (8, 2e-3), (4, 3e-2)])
def test_an_update_below_half_a_step_is_preserved_on_average(bits, size):
    state, index, factors = random_adapter(bits, size)
    expected = factors.up @ factors.down
    preserved_fraction = np.vdot(merged_update(state, index, factors), expected) / np.vdot(
        expected, expected
    )
    assert preserved_fraction == pytest.approx(1, abs=0.15)


def test_error_compensation_reduces_the_output_error():
    state, index, factors = random_adapter(4, 3e-2)
    directions = np.vstack([factors.down, normal(2, 128, seed=1) / 128**0.5]) * 40
    x = normal(500, 4) @ directions + normal(500, 128)
    sketched = factors._replace(input_statistics=np.vstack([np.ones(128), directions]))
    expected = x @ (factors.up @ factors.down).T
    error_without_sketch, error_with_sketch = (
        np.linalg.norm(x @ merged_update(state, index, adapter).T - expected)
        / np.linalg.norm(expected)
        for adapter in (factors, sketched)
    )
    assert error_with_sketch < 0.6 * error_without_sketch


@pytest.mark.parametrize("bits", [8, 4])
def test_scales_grow_with_a_large_update(bits):
    state, index, factors = random_adapter(bits, 5)
    expected = factors.up @ factors.down
    error = np.linalg.norm(merged_update(state, index, factors) - expected) / np.linalg.norm(
        expected
    )
    assert error < 2.5 * 2.0 ** -(bits - 1)


def test_fit_warns_when_rounding_loses_much_of_the_update(tmp_path, monkeypatch):
    def round_to_nearest(tensor, factors, rng):
        return with_values(tensor, real_values(tensor) + factors.up @ factors.down)

    monkeypatch.setattr(merging, "_merge_tensor", round_to_nearest)
    settings = Settings(learning_rate=5e-4)
    load_tiny_bundle(tmp_path, bits=4).fit(
        write_chats(tmp_path / "c.jsonl"), settings, recorder := Recorder()
    )
    assert recorder.said("Warning: rounding to the file's bits takes back")
