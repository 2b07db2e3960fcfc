"""Tests of which constants are parameters, which are tied and which must be split."""

import numpy as np

from onert_train import Data, GraphBuilder, Settings
from onert_train.diagnostics.summary import summarize_model
from tests.support import (
    assert_close,
    blobs,
    constants,
    normal,
    run_litert,
    state_of,
)
from tests.transforms.helpers import train_and_list_changes


def training_decisions(model):
    """Return whether each constant trains and why, by tensor name."""
    overview = summarize_model(state_of(model), Data(()), Settings())
    return {
        overview.graph.tensors[i].name: (d.trains, d.reason) for i, d in overview.decisions.items()
    }


def test_transformer_weights_train_but_masks_and_tables_do_not():
    b = GraphBuilder()
    angles = np.outer(np.arange(5), [1, 0.1, 1, 0.1])
    x = b.op("MUL", b.input((1, 5, 4)), b.constant(normal(4), name="input scale"))
    x = b.op("FULLY_CONNECTED", x, b.constant(normal(4, 4), name="weights"), keep_num_dims=True)
    x = b.op("ADD", x, b.constant(normal(5, 4), name="positions"))
    x = b.op("MUL", x, b.constant(np.cos(angles), name="rotary"))
    x = b.op("MUL", b.op("BATCH_MATMUL", x, x, adjoint_rhs=True), b.constant(0.5, name="half"))
    x = b.op("ADD", x, b.constant(np.triu(np.full((5, 5), -1e9), 1), name="causal"))
    x = b.op("SOFTMAX", b.op("ADD", x, b.constant(np.zeros(5), name="padding")))
    x = b.op(
        "PRELU",
        b.op("MUL", x, b.constant(np.ones(5), name="gamma")),
        b.constant([0.2], name="slope"),
    )
    decisions = training_decisions(b.build(b.op("DIV", x, b.constant(normal(5), name="divisor"))))
    assert [name for name, (trains, _) in decisions.items() if trains] == [
        "weights",
        "positions",
        "gamma",
        "slope",
    ]
    assert [reason for trains, reason in decisions.values() if not trains] == [
        "input normalisation",
        "position table",
        "scalar",
        "mask",
        "attention mask",
        "operand of Div",
    ]


def test_a_deduplicated_zero_bias_is_split_for_training():
    b = GraphBuilder()
    zeros = b.constant(np.zeros(3), name="zeros")
    x = b.op("ADD", b.input((1, 3)), zeros)
    for seed in 1, 2:
        x = b.op("FULLY_CONNECTED", x, normal(3, 3, seed=seed), zeros)
    model = b.build(x, format="tflite")
    data = blobs(shape=(3,))
    assert train_and_list_changes(model, data) == [3, 5, 7, 8]
    first, second = (constants(model)[i] for i in (7, 8))
    assert first.any() and second.any() and not np.allclose(first, second)
    assert_close(model.predict(data[0])[0], run_litert(model.to_bytes(), data[:1])[0][:, 0])


def test_a_layer_used_twice_keeps_one_bias_and_gets_one_update():
    b = GraphBuilder()
    w = b.constant(normal(2, 3), name="w")
    bias = b.constant(np.zeros(2), name="b")
    model = b.build(
        b.op("ADD", *(b.op("FULLY_CONNECTED", b.input((1, 3)), w, bias) for _ in range(2)))
    )
    assert "tied between @0_FullyConnected, @1_FullyConnected" in training_decisions(model)["b"][1]
    left = normal(1, 3)
    right = normal(1, 3, seed=1)
    y = normal(1, 2)
    model.stepper(Settings(optimizer="sgd", learning_rate=0.1)).step([left, right], y)
    error = (left + right) @ normal(2, 3).T - y
    assert list(constants(model)) == [w, bias]
    assert_close(constants(model)[w], normal(2, 3) - 0.1 * error.T @ (left + right))
    assert_close(constants(model)[bias], -0.2 * error[0])


def test_an_embedding_tied_to_the_head_is_one_parameter():
    b = GraphBuilder()
    table = b.constant(normal(7, 4))
    x = b.op("GATHER", table, b.input((1, 5), np.int64))
    model = b.build(b.op("FULLY_CONNECTED", x, table, keep_num_dims=True))
    tokens = np.arange(20).reshape(4, 5) % 7
    assert train_and_list_changes(model, (tokens, (tokens + 1) % 7)) == [table]
