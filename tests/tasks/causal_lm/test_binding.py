"""Logits, losses and gradients of language models, compared with LiteRT and finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from onert_train.compiler import emitter
from onert_train.compiler.passes import Passes
from onert_train.graph.ops import lm_head
from onert_train.graph.ops.quantized_weights import PackedDense
from onert_train.runtime import memory, planning
from onert_train.runtime.packing import pack_sequences
from onert_train.tasks.selection import make_context
from onert_train.training import memory_plan
from onert_train.training.config import resolve_config
from onert_train.training.setup import prepare_run
from onert_train.training.trainer import Trainer
from tests.builders.language_models import (
    ARCHITECTURES,
    VOCAB_SIZE,
    decode_in_litert,
    make_full_sequence_model,
    make_kv_cache_model,
    mean_cross_entropy,
)
from tests.support import NO_PASSES, assert_close, normal, run_litert, state_of

SETTINGS = Settings(task="language", batch_size=6, learning_rate=0.01)
IGNORE_LABEL = -100
TARGET_SPANS = [(7, 15), (5, 9), (2, 12), (6, 7), (0, 3), (9, 14)]


def make_sequences():
    """Return token ids, and next-token targets that are ignored outside `TARGET_SPANS`."""
    ids = np.random.default_rng(0).integers(0, VOCAB_SIZE, (6, 16))
    ids[:4, :5] = ids[0, :5]  # A shared prefix, like a system prompt.
    targets = np.roll(ids, -1, 1)
    for row, (start, stop) in enumerate(TARGET_SPANS):
        targets[row, :start] = targets[row, stop:] = IGNORE_LABEL
    return ids, targets


IDS, TARGETS = make_sequences()


def make_lora_trainer(content, passes=None, float_type=np.float32, **settings):
    """Return a trainer with noise on its adapters, so that both LoRA factors have gradients."""
    settings = replace(SETTINGS, **settings)
    setup = prepare_run(make_context(state_of(load(content)), Data(IDS, TARGETS), settings))
    trainer = Trainer(
        setup, resolve_config(settings), float_type=float_type, passes=passes or Passes()
    )
    trainer.assign_weights(
        {i: w + normal(*w.shape, seed=i) / 20 for i, w in trainer.copy_weights().items()}
    )
    return trainer


def compute_gradients(trainer, rows=None):
    """Return the gradient of each tensor for `rows`, or for all rows."""
    sampler = trainer.setup.training
    flat, _ = trainer.compute_gradient(sampler, sampler.rows if rows is None else np.array(rows))
    gradients = trainer.weights.split_by_tensor(flat.copy())
    flat.fill(0)
    return gradients


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_parallel_decoding_equals_token_by_token_decoding(architecture, backend):
    content = make_kv_cache_model(architecture)
    litert_logits = np.array([decode_in_litert(content, row) for row in IDS])
    model = load(content)
    settings = replace(SETTINGS, backend=backend)
    assert_close(model.predict(IDS, settings)[0], litert_logits)
    evaluation = model.evaluate(Data(IDS, TARGETS), settings)
    assert evaluation.loss == pytest.approx(mean_cross_entropy(litert_logits, TARGETS), rel=1e-5)
    assert evaluation.metrics["perplexity"] == pytest.approx(np.exp(evaluation.loss))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_of_a_full_sequence_model_excludes_padding(architecture):
    content = make_full_sequence_model(architecture)
    (litert_logits,) = run_litert(content, [IDS])
    evaluation = load(content).evaluate(Data(IDS, TARGETS), SETTINGS)
    assert evaluation.loss == pytest.approx(
        mean_cross_entropy(litert_logits[:, 0], TARGETS), rel=1e-5
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("make_model", [make_kv_cache_model, make_full_sequence_model])
@pytest.mark.parametrize("lora_rank", [4, 0])
def test_gradients_match_finite_differences(architecture, make_model, lora_rank):
    model = load(make_model(architecture))
    assert model.check(Data(IDS, TARGETS), replace(SETTINGS, lora_rank=lora_rank)) < 1e-5


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_packed_weights_and_chunked_logits_give_the_reference_gradient(
    bits, architecture, backend, monkeypatch
):
    content = make_kv_cache_model(architecture, bits)
    expected = compute_gradients(make_lora_trainer(content, NO_PASSES, np.float64))
    monkeypatch.setattr(emitter, "MAX_DECODED_WEIGHTS", 0)
    monkeypatch.setattr(emitter, "_MAX_SMALL_CONSTANT_SIZE", 100)
    monkeypatch.setattr(lm_head, "_MAX_CHUNK_ROWS", 4)
    trainer = make_lora_trainer(content, backend=backend)
    assert any(isinstance(step.node.op, PackedDense) for step in trainer.plan.schedule.steps)
    # The C kernels round one operand to 2,048 levels, and the gradient passes 30 matrix products.
    tolerance = 30**0.5 / 2048 if backend == "native" else 2e-5
    assert_close(compute_gradients(trainer), expected, tolerance)


def test_packed_sequences_do_not_attend_to_each_other():
    trainer = make_lora_trainer(make_kv_cache_model(), threads=1)
    per_sequence = [compute_gradients(trainer, [row]) for row in range(len(IDS))]
    target_counts = (TARGETS >= 0).sum(1)
    expected = {
        i: np.average([gradients[i] for gradients in per_sequence], axis=0, weights=target_counts)
        for i in per_sequence[0]
    }
    assert_close(compute_gradients(trainer), expected, 2e-5)


def test_padding_and_a_shared_prefix_take_no_lanes():
    sequences = make_lora_trainer(make_kv_cache_model()).setup.training.inputs[0].column
    assert sequences.lengths.tolist() == [15, 9, 12, 7, 3, 14]
    _, owners, _ = pack_sequences(sequences, np.arange(6), max_lanes=64, num_workers=1)
    assert np.bincount(owners)[:6].tolist() == [15, 9 - 5, 12 - 2, 7 - 5, 3, 14]


def test_recomputation_under_a_memory_budget_gives_the_same_gradient(monkeypatch):
    monkeypatch.setattr(planning, "_BUDGET_MARGIN", 1)
    monkeypatch.setattr(memory_plan, "estimate_merge_bytes", lambda *args, **kwargs: 0)
    for module in memory, planning:
        monkeypatch.setattr(module, "STEP_BYTES", 0)  # In a tiny model, steps outweigh the arena.
    unlimited = make_lora_trainer(make_kv_cache_model(), threads=1)
    limited = make_lora_trainer(
        make_kv_cache_model(), threads=1, memory_budget=unlimited.plan.total_bytes
    )
    while limited.plan.segments == 1:
        budget = limited.plan.total_bytes - 1
        limited = make_lora_trainer(make_kv_cache_model(), threads=1, memory_budget=budget)
    assert_close(compute_gradients(limited), compute_gradients(unlimited), 2e-5)
