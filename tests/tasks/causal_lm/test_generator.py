"""Text generation: greedy decoding compared with LiteRT, and sampling."""

from collections import Counter

import numpy as np
import pytest

from onert_train import DataError
from onert_train.tasks.generation import Sampling
from tests.builders.language_models import (
    ARCHITECTURES,
    CONTEXT_LENGTH,
    TOKENS,
    decode_in_litert,
    load_tiny_bundle,
    make_kv_cache_model,
    to_token_ids,
)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_decoding_matches_litert_until_the_context_is_full(architecture, tmp_path):
    model = load_tiny_bundle(tmp_path, architecture)
    long_prompt = "a b c d e f " * 3
    answers = []
    for prompt in long_prompt, "a b c f", long_prompt:  # The shared prefix reuses the KV cache.
        pieces = list(model.generate(prompt, raw=True, stream=True))
        prompt_ids = to_token_ids(f"<s> {prompt}")
        answer_ids = to_token_ids("".join(pieces))
        ids = prompt_ids + answer_ids
        next_ids = decode_in_litert(make_kv_cache_model(architecture), ids[:CONTEXT_LENGTH]).argmax(
            1
        )
        assert next_ids[len(prompt_ids) - 1 : len(ids) - 1].tolist() == answer_ids
        assert len(ids) == CONTEXT_LENGTH + 1 or TOKENS[next_ids[-1]] == "<end>"
        assert len(pieces) == len(answer_ids)
        answers.append(pieces)
    assert answers[0] == answers[2]
    with pytest.raises(DataError, match="has 45 tokens, but the model takes 1 to 40"):
        model.generate("a " * 41)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_sampled_with_the_expected_frequencies(options, expected):
    logits = np.log([0.1, 0.4, 0.2, 0.3])
    rng = np.random.default_rng(0)
    counts = Counter(Sampling(**options).choose_token(logits, rng) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)


def test_same_seed_gives_the_same_answer(tmp_path):
    model = load_tiny_bundle(tmp_path)
    first, again, other = (model.generate("a", temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
