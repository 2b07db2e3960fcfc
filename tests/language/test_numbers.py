"""Logits, losses and gradients of language models, against LiteRT and finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from onert_train.compiler import emitting
from onert_train.compiler.passes import Passes
from onert_train.graph.ops import next_tokens
from onert_train.graph.ops.decoding import PackedDense
from onert_train.model import state_of
from onert_train.runtime import layout, memory
from onert_train.runtime.packing import pack
from onert_train.training import learner as learner_module
from onert_train.training.learner import Learner
from onert_train.training.problem import pose
from tests.language import models
from tests.language.models import STYLES, loss_of, stepwise, token_by_token, whole_sequence
from tests.support import NO_PASSES, SHARED, assert_close, needs_shared, normal, require, run_litert

IDS = np.random.default_rng(0).integers(0, models.VOCABULARY, (6, 16))
IDS[:4, :5] = IDS[0, :5]  # As a system prompt is.
TARGETS = np.roll(IDS, -1, 1)
for row, (first, stop) in enumerate([(7, 15), (5, 9), (2, 12), (6, 7), (0, 3), (9, 14)]):
    TARGETS[row, :first] = TARGETS[row, stop:] = -100
LANGUAGE = Settings(task="language", batch_size=6, learning_rate=0.01)


def learner_of(content, passes=None, float_type=np.float32, **settings):
    """Its adapters are away from zero."""
    settings = replace(LANGUAGE, **settings)
    problem = pose(state_of(load(content)), Data(IDS, TARGETS), settings, lambda text: None)
    learner = Learner(problem, settings, float_type=float_type, passes=passes or Passes())
    learner.assign({i: x + normal(*x.shape, seed=i) / 20 for i, x in learner.tensors().items()})
    return learner


@pytest.mark.parametrize("style", STYLES)
def test_side_by_side_equals_token_by_token(style, backend):
    theirs = np.array([token_by_token(stepwise(style), row) for row in IDS])
    model, settings = load(stepwise(style)), replace(LANGUAGE, backend=backend)
    assert_close(model.predict(IDS, settings)[0], theirs)
    figures = model.evaluate(Data(IDS, TARGETS), settings)
    assert figures.loss == pytest.approx(loss_of(theirs, TARGETS), rel=1e-5)
    assert figures.metrics["perplexity"] == pytest.approx(np.exp(figures.loss))


@pytest.mark.parametrize("style", STYLES)
def test_a_whole_sequence_file_counts_no_padding(style):
    (theirs,) = run_litert(whole_sequence(style), [IDS])
    figures = load(whole_sequence(style)).evaluate(Data(IDS, TARGETS), LANGUAGE)
    assert figures.loss == pytest.approx(loss_of(theirs[:, 0], TARGETS), rel=1e-5)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("form", [stepwise, whole_sequence])
@pytest.mark.parametrize("rank", [4, 0])
def test_gradients_match_finite_differences(style, form, rank):
    assert load(form(style)).check(Data(IDS, TARGETS), replace(LANGUAGE, lora_rank=rank)) < 1e-5


def gradient_of(learner, rows=None):
    source = learner._source
    gradient, _ = learner.gradient(source, source.rows if rows is None else np.array(rows))
    result = learner.tensors(gradient)
    gradient.fill(0)
    return result


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("style", ["llama", "gemma"])
def test_packed_weights_and_chunks_give_the_plain_gradient(bits, style, backend, monkeypatch):
    plain = gradient_of(learner_of(stepwise(style, bits), NO_PASSES, np.float64))
    monkeypatch.setattr(emitting, "MOST_DECODED", 0)
    monkeypatch.setattr(emitting, "_LARGE", 100)
    monkeypatch.setattr(next_tokens, "_MOST_ROWS", 4)
    learner = learner_of(stepwise(style, bits), backend=backend)
    assert any(isinstance(step.node.op, PackedDense) for step in learner.plan.schedule.steps)
    # The C loops have a factor in 2,048 steps, and the gradient goes through 30 products.
    assert_close(gradient_of(learner), plain, 30**0.5 / 2048 if backend == "native" else 2e-5)


def test_sequences_in_one_pack_do_not_see_each_other():
    learner, counts = learner_of(stepwise(), threads=1), (TARGETS >= 0).sum(1)
    alone = [gradient_of(learner, [row]) for row in range(len(IDS))]
    mean = {i: np.average([own[i] for own in alone], 0, counts) for i in alone[0]}
    assert_close(gradient_of(learner), mean, 2e-5)


def test_padding_and_a_shared_beginning_take_no_lanes():
    sequences = learner_of(stepwise())._source.inputs[0].column
    assert sequences.lengths.tolist() == [15, 9, 12, 7, 3, 14]
    _, owners, _ = pack(sequences, np.arange(6), 64, 1)
    assert np.bincount(owners)[:6].tolist() == [15, 9 - 5, 12 - 2, 7 - 5, 3, 14]


def test_a_budget_recomputes_layers_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(layout, "_BUDGET_MARGIN", 1)
    monkeypatch.setattr(learner_module, "merging_bytes", lambda graph, late: 0)
    monkeypatch.setattr(memory, "_STEP_BYTES", 0)  # Here they would outweigh the arena.
    free = learner_of(stepwise(), threads=1)
    budget = free.plan.total_bytes
    while (tight := learner_of(stepwise(), threads=1, memory_budget=budget)).plan.segments == 1:
        budget = tight.plan.total_bytes - 1
    assert_close(gradient_of(tight), gradient_of(free), 2e-5)


@needs_shared
def test_an_exported_bundle_trains_and_litert_lm_says_what_we_do(tmp_path):
    litert_lm, source = require("litert_lm"), SHARED / "models/language/tiny_llama_int8.litertlm"
    model, facts = load(source), {"coal": "black as night"}
    history = model.fit(
        models.write_chats(tmp_path / "c.jsonl", models.chats(facts)), Settings(epochs=150)
    )
    model.save(path := tmp_path / "mine.litertlm")
    assert history.after.loss < history.before.loss - 3
    assert path.stat().st_size == source.stat().st_size
    engine = litert_lm.Engine(str(path), cache_dir=":nocache")
    for chat in models.chats(facts):
        text = (
            "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>"
            f"\n<|im_start|>user\n{chat['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        )
        with engine.create_session(apply_prompt_template=False, max_output_tokens=5) as session:
            session.run_prefill([text])
            (theirs,) = session.run_decode().texts
        # This model cannot learn to stop: the stop token's row of its output layer is zero.
        assert model.generate(chat["prompt"], max_tokens=3) == chat["completion"]
        assert theirs.startswith(chat["completion"])
