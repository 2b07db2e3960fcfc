"""Attention is fused into one operator wherever that gives the same result."""

import numpy as np
import pytest

from onert_train import GraphBuilder
from onert_train.compiler import passes
from tests.compiler.support import SymbolicTensor, compile_and_check, list_op_names
from tests.support import make_trainer, normal


@pytest.fixture(autouse=True)
def _fuse_short_sequences_with_numpy_too(monkeypatch):
    monkeypatch.setattr(passes, "_MIN_KEYS_FOR_NUMPY_ATTENTION", 0)


def build_attention(transform_scores, tokens=7, batch=1, merges_heads=False, heads=2):
    """Return a self-attention model, with inputs and targets.

    `transform_scores(scores, x)` comes before the softmax. With `merges_heads`, the products have
    one axis for batch and heads.
    """
    b = GraphBuilder()
    x = SymbolicTensor(b, b.input((batch, tokens, 5)))

    def project(seed, order, factor=None):
        y = x.dense(heads * 4, seed).op("RESHAPE", [batch, tokens, heads, 4]).op("TRANSPOSE", order)
        if factor:
            y = y * factor
        return y.op("RESHAPE", [-1, *b.shape(y.index)[2:]]) if merges_heads else y

    queries = project(1, [0, 2, 1, 3], factor=0.7)
    keys = project(2, [0, 2, 3, 1], factor=0.7)
    scores = queries.op("BATCH_MATMUL", keys)
    transformed = transform_scores(scores.op("RESHAPE", [batch, heads, tokens, tokens]), x)
    weights = transformed.op("SOFTMAX", beta=0.9).op("RESHAPE", list(b.shape(scores.index)))
    y = weights.op("BATCH_MATMUL", project(3, [0, 2, 1, 3]))
    y = y.op("RESHAPE", [batch, heads, tokens, 4]).op("TRANSPOSE", [0, 2, 1, 3])
    model = b.build(y.op("RESHAPE", [batch, tokens, -1]).dense(2, 4).index)
    return model, normal(4, tokens, 5), normal(4, tokens, 2)


CAUSAL = np.tri(7, dtype=bool)
LEFT_PADDING = np.float32([-2e38] * 2 + [0] * 5)


def make_key_mask(x):
    """Return one number per key that depends on the data, as a padding mask does."""
    return x.reduce("MEAN").op("RESHAPE", [-1, 1, 1, 7])


FUSABLE = {
    "none": lambda s, x: s,
    "scaled": lambda s, x: s / 3.0,
    "causal": lambda s, x: s + np.float32(np.where(CAUSAL, 0, -1e9)),
    "from the data, then scaled": lambda s, x: (make_key_mask(x) + s) * 0.5,
    "selected": lambda s, x: s.op("SELECT_V2", -3e38, first=CAUSAL),
    "selected, then added": lambda s, x: (
        s.op("SELECT_V2", -np.inf, first=CAUSAL) + make_key_mask(x)
    ),
}


@pytest.mark.parametrize(("batch", "merges_heads"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize("mask", FUSABLE)
def test_attention_and_its_transposes_become_one_step(mask, batch, merges_heads, backend):
    model, x, y = build_attention(FUSABLE[mask], batch=batch, merges_heads=merges_heads)
    op_names = list_op_names(compile_and_check(model, x, y, backend, train="FullyConnected"))
    assert op_names.count("Attention") == 1
    assert not {"Softmax", "BatchMatMul", "Transpose"} & set(op_names)


NOT_FUSABLE = {
    "a trained bias": lambda s, x: s + x.dense(7, 9).op("RESHAPE", [1, 1, 7, 7]),
    "a row without keys": lambda s, x: s.op("SELECT_V2", -3e38, first=np.tri(7, k=-1, dtype=bool)),
    "a row that two masks hide": lambda s, x: (s + LEFT_PADDING).op(
        "SELECT_V2", -1e38, first=CAUSAL
    ),
    "a soft cap": lambda s, x: s.op("TANH"),
}


@pytest.mark.parametrize("name", NOT_FUSABLE)
def test_other_attention_is_not_fused(name, backend):
    model, x, y = build_attention(NOT_FUSABLE[name])
    trainer = compile_and_check(model, x, y, backend, train="FullyConnected")
    assert "Attention" not in list_op_names(trainer)


def test_attention_memory_is_linear_in_the_sequence_length(backend):
    def plan_for(tokens):
        model, x, y = build_attention(FUSABLE["scaled"], tokens)
        return make_trainer(model, x, y, backend=backend, batch_size=1, threads=1).plan

    short = plan_for(1280)
    long = plan_for(5120)
    assert long.arena.size < 4.1 * short.arena.size
    assert long.total_bytes - short.total_bytes < 8 << 20
