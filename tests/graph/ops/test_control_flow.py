"""Loops, branches and composites, against LiteRT and finite differences."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onert_train import Data, DataError, ModelError, Settings, SettingsError, load
from onert_train.graph.limits import MAX_CALL_DEPTH
from tests.circle.helpers import unpack
from tests.graph import subgraph_models
from tests.graph.subgraph_models import SubgraphBuilder, increment, less_than
from tests.number_types import graph_of
from tests.support import (
    NO_PASSES,
    assert_close,
    dense,
    gradient_of,
    make_trainer,
    normal,
    run_litert,
)

MODELS = {
    "loop": subgraph_models.while_loop_rnn,
    "loop with concatenation": partial(subgraph_models.while_loop_rnn, in_place=False),
    "data-dependent loop": subgraph_models.data_dependent_loop,
    "branch": subgraph_models.branching,
    "nested": subgraph_models.nested,
    "composite": subgraph_models.composite_model,
}
every_model = pytest.mark.parametrize("name", MODELS)
SETTINGS = Settings(epochs=30, learning_rate=0.02)


def samples_for(model, count=12):
    return normal(count, *model.inputs[0].shape[1:]), normal(count, 2, seed=3)


def predict_with_litert(model, x):
    return run_litert(model.to_bytes(), [x])[0][:, 0]


@every_model
def test_model_trains_and_predictions_match_litert(name, backend):
    model = MODELS[name]()
    x, y = samples_for(model)
    initial_weights = model.weights()
    before = predict_with_litert(model, x)
    assert_close(model.predict(x, Settings(backend=backend))[0], before)
    model.fit(Data(x, y), replace(SETTINGS, backend=backend))
    assert_close(model.predict(x)[0], after := predict_with_litert(model, x))
    assert np.mean((after - y) ** 2) < 0.8 * np.mean((before - y) ** 2)
    assert all((values != initial_weights[name]).any() for name, values in model.weights().items())
    assert pickle.loads(pickle.dumps(model)).to_bytes() == model.to_bytes()


@every_model
def test_gradients_match_finite_differences_and_per_sample_gradients(name, backend):
    model = MODELS[name]()
    x, y = samples_for(model)
    assert model.check(Data(x, y)) < 1e-5
    unoptimized = make_trainer(model, x, y, NO_PASSES, np.float64, reduction="sum")
    per_sample = [gradient_of(unoptimized, [row])[0] for row in range(len(x))]
    batched = gradient_of(make_trainer(model, x, y, reduction="sum", backend=backend))[0]
    assert_close(batched, {i: sum(gradients[i] for gradients in per_sample) for i in batched})


@every_model
@pytest.mark.parametrize(
    "flags", [["--lora-rank", 1], ["--add-bias", "--dequantize"], ["--train-last", 1]], ids=str
)
def test_train_and_dump_commands_accept_the_model(cli, name, flags):
    MODELS[name]().save("m.tflite")
    cli("m.tflite", "--epochs", 1, "--allow-worse", "-o", "out.tflite", *flags)
    for form in "text", "table", "json", "dot":
        cli("dump", "out.tflite", "--format", form, "--backward")
    x, _ = samples_for(model := load("out.tflite"))
    assert_close(model.predict(x)[0], predict_with_litert(model, x))


def test_dump_lists_each_subgraph_with_indices_that_select_layers(cli):
    subgraph_models.while_loop_rnn().save("m.tflite")
    listing = cli("dump", "m.tflite").out
    assert listing.count("{") == 3 and "@5_FullyConnected" in listing
    history = load("m.tflite").fit(None, Settings(epochs=1, train="5"))
    assert history.info.trained_parameters == 4 * 3 + 4
    inner = graph_of(load("m.tflite")).operations[5].outputs[0]
    with pytest.raises(SettingsError, match="no single value, as it is in @0_While"):
        load("m.tflite").fit(None, Settings(loss_at=str(inner)))


@pytest.mark.parametrize("in_place", [False, True])
def test_cost_of_an_unrolled_loop_is_linear_in_its_length(in_place):
    def elements_written(steps):
        trainer = make_trainer(
            model := subgraph_models.while_loop_rnn(steps, in_place), *samples_for(model)
        )
        return sum(value.size for step in trainer.plan.schedule.steps for value in step.results)

    assert elements_written(80) < 4.2 * elements_written(20)


def test_builtin_options_2_survive_rewriting_the_file():
    def options(model):
        tables = [op.builtinOptions2 for op in unpack(model.to_bytes()).subgraphs[0].operators]
        return [(o.name, o.version, list(o.compositeAttributes)) for o in tables if o]

    model = subgraph_models.composite_model()
    before, size = options(model), len(model.to_bytes())
    model.replace_head(5)
    assert options(model) == before != [] and len(model.to_bytes()) > size
    assert predict_with_litert(model, normal(2, 3)).shape == (2, 5)


def build_loop(condition, step):
    b = SubgraphBuilder()
    body = lambda b, i, h: (step(b, i), b.op("TANH", h))  # noqa: E731
    return b, b.loop(condition, body, b.constant(0), dense(b, b.input((1, 3)), 2))[1]


@pytest.mark.parametrize(
    ("step", "message"),
    [(lambda b, i: i, "never ends"), (lambda b, i: b.op("SUB", i, b.constant(1)), "has not ended")],
)
def test_an_endless_loop_is_refused(step, message):
    b, y = build_loop(less_than(5), step)
    with pytest.raises(ModelError, match=f"@1_While.*{message}"):
        b.model(y)


def test_an_endless_data_dependent_loop_stops_at_the_limit():
    b, y = build_loop(
        lambda b, i, h: b.op("LESS", b.op("SUM", h, [0, 1]), b.constant(5.0)), increment
    )
    with pytest.raises(DataError, match="limit of 10,000 rounds"):
        b.model(y).predict(np.zeros((1, 3)))


def test_nested_loops_are_refused_when_their_unrolled_size_is_too_large():
    def body(depth):
        def run(b, i, h):
            inner = b.loop(less_than(200), body(depth - 1), b.constant(0), h)[1] if depth else h
            return increment(b, i), b.op("TANH", inner)

        return run

    b = SubgraphBuilder()
    y = b.loop(less_than(200), body(3), b.constant(0), b.input((1, 3)))[1]
    with pytest.raises(ModelError, match="limit of 200,000 operators"):
        b.model(y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body_subgraph_index": 9}, "refers to subgraph 9, but there are 3"),
        ({"body_subgraph_index": -1}, "refers to subgraph -1"),
        ({"body_subgraph_index": 1}, "needs a subgraph with 2 inputs and 2 outputs"),
    ],
)
def test_a_damaged_reference_is_refused(change, message):
    b, y = build_loop(less_than(5), increment)
    b._operations[-1] = replace(b._operations[-1], options={**b._operations[-1].options, **change})
    with pytest.raises(ModelError, match=message):
        b.model(y)


def test_recursion_is_refused():
    b = SubgraphBuilder()
    x = b.input((1, 3))
    b.raw("STABLEHLO_COMPOSITE", (x,), [b._tensors[x]], decomposition_subgraph_index=0)
    with pytest.raises(ModelError, match=r"call each other without end \(0 -> 0\)"):
        b.model(x + 1)


@pytest.mark.parametrize(
    ("depth", "calls", "message"), [(MAX_CALL_DEPTH + 1, 1, "deep"), (30, 2, "add up")]
)
def test_calls_beyond_the_limits_are_refused(depth, calls, message):
    def call_subgraph(number, b, x):
        for _ in range(calls):
            (x,) = b.composite(number, x)
        return x

    b = SubgraphBuilder()
    number = b.subgraph(lambda b, x: b.op("TANH", x), x := b.input((1, 3)))
    for _ in range(depth):
        number = b.subgraph(partial(call_subgraph, number), x)
    with pytest.raises(ModelError, match=message):
        b.model(call_subgraph(number, b, x))


@pytest.mark.parametrize("uses_gather", [False, True])
def test_loop_body_is_not_evaluated_for_a_sample_with_zero_iterations(uses_gather):
    def body(b, done, h, count):
        if uses_gather:
            factor = b.op("GATHER", normal(9, 2), b.op("CAST", count, dtype=np.int32))
        else:
            factor = b.op("SQRT", count)
        return b.op("ADD", done, b.constant(1.0)), b.op("MUL", h, factor), count

    b = SubgraphBuilder()
    h = dense(b, b.input((1, 3)), 2)
    count = b.op("SUM", b.op("MUL", b.op("TANH", h), b.constant(2.0)), [0, 1])
    condition = lambda b, done, h, count: b.op("LESS", done, count)  # noqa: E731
    model = b.model(b.loop(condition, body, b.constant(0.0), h, count)[1])
    x, y = samples_for(model)
    assert_close(model.predict(x)[0], predict_with_litert(model, x))
    assert all(np.isfinite(g).all() for g in gradient_of(make_trainer(model, x, y))[0].values())
