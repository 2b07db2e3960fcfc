"""Distilling a language model from the teacher's most likely tokens."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, Settings, load
from onert_train.analysis.model_info import ModelInfo
from onert_train.tasks.causal_lm.runner import LogitsRunner
from onert_train.tasks.causal_lm.signature import find_language_signature
from tests.builders.language_models import VOCAB_SIZE, make_full_sequence_model, make_kv_cache_model
from tests.support import Recorder, state_of

TOP_K = 16


def predict_probabilities(model, ids, settings):
    logits = model.predict(ids, settings)[0].astype(np.float64)
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def pool_other_tokens(probabilities, tokens):
    """Return the probabilities of `tokens`, followed by the total of all other tokens."""
    selected = np.take_along_axis(probabilities, tokens, -1)
    return np.concatenate([selected, 1 - selected.sum(-1, keepdims=True)], -1)


@pytest.mark.parametrize("make_model", [make_kv_cache_model, make_full_sequence_model])
def test_student_minimizes_the_kl_divergence_over_the_top_k_tokens(make_model, tmp_path):
    ids = np.random.default_rng(0).integers(0, VOCAB_SIZE, (8, 13))
    teacher_path = tmp_path / "t.tflite"
    teacher_path.write_bytes(make_model("qwen3"))
    student = load(make_model(bits=8))
    settings = Settings(task="language", teacher=teacher_path)

    teacher_probabilities = predict_probabilities(load(teacher_path), ids[:, :-1], settings)
    top_tokens = np.argsort(-teacher_probabilities)[..., :TOP_K]
    p = pool_other_tokens(teacher_probabilities, top_tokens)
    q = pool_other_tokens(predict_probabilities(student, ids[:, :-1], settings), top_tokens)
    kl_divergence = (p * np.log(p / q)).sum(-1).mean()
    assert student.evaluate(Data(ids), settings).loss == pytest.approx(kl_divergence, rel=1e-3)

    for data in Data(ids), Data(ids[:, :-1], ids[:, 1:]):
        assert student.check(data, settings) < 1e-5
    history = student.fit(Data(ids), replace(settings, learning_rate=0.005))
    assert history.after.loss < history.before.loss / 3


def test_a_resumed_run_writes_the_bytes_of_an_uninterrupted_one(folder):
    (folder / "t.tflite").write_bytes(make_kv_cache_model("qwen3"))
    settings = Settings(teacher=folder / "t.tflite", epochs=3, batch_size=2, learning_rate=0.01)

    def train(settings, stop_after=None):
        model = load(folder / "m.litertlm")
        model.fit(folder / "c.jsonl", settings, Recorder(stop_after))
        return model.to_bytes()

    expected = train(settings)
    settings = replace(settings, checkpoint_dir=folder / "run")
    with pytest.raises(KeyboardInterrupt):
        train(settings, stop_after=3)
    assert train(settings) == expected


def test_a_sequences_logits_do_not_depend_on_the_sequence_before_it():
    model = ModelInfo(state_of(load(make_kv_cache_model(bits=8))))
    runner = LogitsRunner(model.state, find_language_signature(model), Settings())
    ids = np.arange(20)

    def compute(ids):
        chunks = runner.iterate_logits(ids, np.arange(20) >= 10, is_reproducible=True)
        return np.concatenate([logits for _, logits in chunks])

    expected = compute(ids)
    compute(np.where(ids < 7, ids, 0))
    np.testing.assert_array_equal(compute(ids), expected)
