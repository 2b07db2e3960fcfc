"""Training a model with several signatures updates the weights of all, as LiteRT confirms."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, SettingsError, load
from onert_train.circle import schema
from onert_train.circle.writer import write_new_model
from tests.graph.subgraph_models import (
    SubgraphBuilder,
    litert_interpreter,
    two_signatures,
    with_a_training_step,
)
from tests.number_types import convert_model, graph_of
from tests.support import Recorder, assert_close, dense, normal

X, Y = normal(32, 3), 3 + normal(32, 3) @ normal(3, 2)
SETTINGS = Settings(epochs=60, learning_rate=0.05)


def run_signature(model, signature, batch=1):
    run = litert_interpreter(model).get_signature_runner(signature)
    return np.concatenate([run(x=x)["y"] for x in X.reshape(-1, batch, 3)])


@pytest.mark.parametrize("signature", [None, "one", "FOUR"])
def test_training_one_signature_updates_both(signature):
    model = two_signatures()
    recorder = Recorder()
    assert model.signatures == ["one", "four"] and len(model.weights()) == 4
    history = model.fit(Data(X, Y), replace(SETTINGS, signature=signature), recorder)
    assert recorder.said(f"This is the signature {(signature or 'one').lower()}")
    assert history.info.trained_parameters == 50 and model.inputs[0].shape == (1, 3)
    for results in run_signature(model, "one"), run_signature(model, "four", 4):
        assert_close(model.predict(X)[0], results)
        assert np.mean((results - Y) ** 2) < history.before.loss / 20


def quantized_two_signatures(kind):
    """Return a quantized model whose two signatures are calibrated apart, so their biases
    differ.
    """

    def subgraph(batch, x):
        b = GraphBuilder()
        y = dense(b, dense(b, b.input((batch, 3), name="x"), 8, activation="RELU"), 2, 1, name="y")
        graph = graph_of(convert_model(b.build(y), kind, x, float_io=True))
        return replace(graph, aliases={graph.inputs[0]: "x", graph.outputs[0]: "y"})

    graphs = subgraph(1, X), schema.TFLITE, subgraph(4, 1.3 * X)
    return load(b"".join(write_new_model(*graphs, signatures={"one": 0, "four": 1})))


@pytest.mark.parametrize("kind", ["float16", "hybrid", "int8"])
@pytest.mark.parametrize("dequantizes", [False, True])
def test_training_updates_both_signatures_of_a_quantized_model(kind, dequantizes):
    model = quantized_two_signatures(kind)
    if dequantizes:
        model.dequantize()
    history = model.fit(Data(X, Y), SETTINGS)
    for results in run_signature(model, "one"), run_signature(model, "four", 4):
        assert np.mean((results - Y) ** 2) < history.before.loss / 20


def test_added_biases_appear_in_both_signatures():
    def subgraph(batch):
        b = GraphBuilder()
        y = b.op("FULLY_CONNECTED", b.input((batch, 3), name="x"), normal(2, 3), None, name="y")
        return graph_of(b.build(y))

    model = load(
        b"".join(
            write_new_model(
                subgraph(1), schema.TFLITE, subgraph(4), signatures={"one": 0, "four": 1}
            )
        )
    )
    model.fit(Data(X, Y), replace(SETTINGS, add_bias=True))
    assert_close(run_signature(model, "four", 4), run_signature(model, "one"))
    assert run_signature(model, "one").mean() > 2


def test_weights_in_variables_train_through_the_signature_that_only_reads_them():
    model = with_a_training_step()
    recorder = Recorder()
    assert_close(model.predict(X)[0], run_signature(model, "infer"))
    history = model.fit(Data(X, Y), SETTINGS, recorder)
    assert recorder.said("signature infer") and history.info.trained_parameters == 14
    assert_close(model.predict(X)[0], run_signature(model, "infer"))
    assert_close(run_signature(model, "train")[0], run_signature(model, "infer")[0])
    assert history.after.loss < history.before.loss / 4


def test_a_new_head_changes_only_one_signature_with_a_message(cli):
    two_signatures().save("m.tflite")
    np.savez("d.npz", x=X, y=np.arange(32) % 5)
    options = ["--signature", "four", "--data", "d.npz", "--num-classes", 5]
    out = cli("m.tflite", *options, "-o", "out.tflite").out
    assert "only this signature gets the new head" in out
    model = load("out.tflite")
    assert run_signature(model, "four", 4).shape == (32, 5)
    assert np.array_equal(run_signature(model, "one"), run_signature(two_signatures(), "one"))


def test_an_unknown_signature_is_refused_with_the_known_ones():
    with pytest.raises(SettingsError, match="no signature 'two'; its signatures are 'one', 'four'"):
        two_signatures().predict(X, Settings(signature="two"))


@pytest.mark.parametrize("train", [(), ("0-",)])
def test_another_signature_with_its_own_weights_is_left_intact_by_default(train):
    def network(b, factor):
        hidden = dense(b, b.input((1, 3), name="x"), 8, activation="RELU")
        return b.op("FULLY_CONNECTED", hidden, factor * normal(2, 8), None, name="y")

    b = SubgraphBuilder()
    other = SubgraphBuilder(b.others)
    b.others.append(other.graph(network(other, 0.5)))
    model = b.model(network(b, 1), one=0, half=1)
    before = run_signature(model, "half")
    history = model.fit(Data(X, Y), replace(SETTINGS, train=train), recorder := Recorder())
    assert history.after.loss < history.before.loss / 2
    assert np.array_equal(run_signature(model, "half"), before) == (not train)
    assert recorder.said("may no longer fit") == bool(train)


def test_a_constant_output_is_not_trained_with_an_equal_bias():
    b = SubgraphBuilder()
    other = SubgraphBuilder(b.others)
    other.input((1, 3), name="x")
    b.others.append(other.graph(other.constant(np.zeros(2), name="zeros")))
    y = b.op("FULLY_CONNECTED", b.input((1, 3), name="x"), normal(2, 3), np.zeros(2), name="y")
    model = b.model(y, one=0, reset=1)
    model.fit(Data(normal(8, 3), normal(8, 2)), Settings(learning_rate=0.1))
    run = litert_interpreter(model).get_signature_runner("reset")
    assert not run(x=normal(1, 3))["zeros"].any()
