"""The backward schedule gives correct gradients with branches, views and recomputation."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onert_train import Data, GraphBuilder, Settings
from onert_train.compiler.arena import plan_arena
from onert_train.compiler.passes import Passes
from onert_train.diagnostics.gradient_check import check_gradients
from onert_train.graph.ops.views import View
from onert_train.runtime import planning
from tests.builders.task_models import make_recurrent_model
from tests.support import (
    NO_PASSES,
    assert_close,
    blobs,
    changed,
    constants,
    dense,
    gradient_of,
    make_trainer,
    mlp,
    normal,
    setup_of,
)


@pytest.mark.parametrize("segments", [2, 3, 8])
def test_gradient_checkpointing_gives_identical_gradients(segments, monkeypatch):
    def make_deep_trainer():
        return make_trainer(mlp((6, *[8] * 20, 3)), *blobs(4), threads=1)

    def generate_checkpointed_plan(make_schedule, num_invocations, constraints, passes):
        schedule = make_schedule(segments)
        arena = plan_arena(schedule, num_invocations, passes)
        yield replace(reference.plan, schedule=schedule, arena=arena)

    reference = make_deep_trainer()
    monkeypatch.setattr(planning, "_generate_candidates", generate_checkpointed_plan)
    checkpointed = make_deep_trainer()
    assert any(step.phase == "recompute" for step in checkpointed.plan.schedule.steps)
    assert_close(gradient_of(checkpointed)[0], gradient_of(reference)[0], tolerance=0)


def add_three_views(b, x):
    """Add an ExpandDims, a Squeeze and a Reshape, which together leave `x` as it is."""
    squeezed = b.op("SQUEEZE", b.op("EXPAND_DIMS", x, [1]), squeeze_dims=[1])
    return b.op("RESHAPE", squeezed, list(b.shape(x)))


def add_views_with_second_consumer(b, x):
    hidden = dense(b, x, 4)
    return b.op("MUL", b.op("EXP", add_three_views(b, hidden)), hidden)


VIEW_CASES = {
    "chain": lambda b, x: dense(b, b.op("TANH", add_three_views(b, dense(b, x, 4))), 4),
    "second consumer": add_views_with_second_consumer,
    "constant source": lambda b, x: b.op(
        "FULLY_CONNECTED", x, add_three_views(b, b.constant(normal(4, 4)))
    ),
    "at the input": lambda b, x: dense(b, b.op("RELU", add_three_views(b, x)), 4),
    "at the output": lambda b, x: add_three_views(b, dense(b, x, 4)),
}


@pytest.mark.parametrize("case", VIEW_CASES)
def test_views_share_memory_but_not_with_the_callers_arrays(case):
    b = GraphBuilder()
    model = b.build(VIEW_CASES[case](b, b.input((1, 4))))
    x, y = normal(3, 4), normal(3, 4, seed=1)
    x.flags.writeable = y.flags.writeable = False
    sharing = make_trainer(model, x, y)
    copying = make_trainer(model, x, y, Passes(share_views=False))
    assert_close(gradient_of(sharing)[0], gradient_of(copying)[0], tolerance=0)
    schedule = sharing.plan.schedule
    assert len(schedule.views) == 3
    assert len(copying.plan.schedule.steps) >= len(schedule.steps) + 3
    assert not any(isinstance(getattr(step.run, "__self__", None), View) for step in schedule.steps)
    source = sharing.setup.training
    (output,) = sharing.executable.run(source, source.make_batch(source.rows))
    assert not np.shares_memory(output, sharing.executable._engine._workers[0].arena)


def test_dump_shows_which_tensors_share_memory(cli):
    b = GraphBuilder()
    b.build(VIEW_CASES["chain"](b, b.input((1, 4)))).save("m.circle")
    table = cli("dump", "m.circle", "--format", "table").out
    assert table.count("shared with %3") == 3
    assert "3 views, 48 bytes saved" in table
    assert json.loads(cli("dump", "m.circle", "--format", "json").out)["shared_bytes"] == 48


def test_the_backward_pass_stops_at_the_first_trained_layer():
    model = mlp((6, 8, 8, 3))
    x, y = blobs()
    steps = make_trainer(model, x, y, train="1").plan.schedule.steps
    backward_labels = {step.node.label for step in steps if step.phase == "backward"}
    assert backward_labels == {"@1_FullyConnected", "@2_FullyConnected"}
    before = constants(model)
    model.fit(Data(x, y), Settings(learning_rate=0.1, train="1"))
    assert changed(before, model) == [4, 5]


FIRST_WEIGHTS = 1  # The tensor index of the first layer's weights in the random graphs.
# Each block takes the builder, two earlier tensors and its own position, which serves as a seed.
BLOCKS = {
    "dense": lambda b, x, y, n: dense(
        b, x, 4, n, keep_num_dims=True, activation=("NONE", "RELU")[n % 2]
    ),
    "shared dense": lambda b, x, y, n: b.op(
        "FULLY_CONNECTED", x, FIRST_WEIGHTS, None, keep_num_dims=True
    ),
    "add": lambda b, x, y, n: b.op("ADD", x, y),
    "sub": lambda b, x, y, n: b.op("SUB", x, b.op("MEAN", y, [1 + n % 2], keep_dims=True)),
    "mul": lambda b, x, y, n: b.op("MUL", b.op("TANH", x), y),
    "square": lambda b, x, y, n: b.op("LOGISTIC", b.op("MUL", x, x)),
    "scale": lambda b, x, y, n: b.op("MUL", x, normal(4, seed=n)),
    "relu": lambda b, x, y, n: b.op("RELU", b.op("ADD", x, normal(4, seed=n))),
    "softmax": lambda b, x, y, n: b.op("SOFTMAX", x),
    "transpose": lambda b, x, y, n: b.op("TRANSPOSE", x, [0, 2, 1]),
    "views": lambda b, x, y, n: add_three_views(b, x),
    "product": lambda b, x, y, n: b.op("BATCH_MATMUL", b.op("TANH", x), y),
    "splice": lambda b, x, y, n: b.op(
        "CONCATENATION",
        b.multi_op("SPLIT", 2, [1], x)[1],
        b.multi_op("SPLIT", 2, [1], y)[0],
        axis=1,
    ),
}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(BLOCKS)), st.integers(1, 3), st.integers(1, 6)),
        min_size=1,
        max_size=10,
    )
)
def test_random_graphs_match_finite_differences(block_specs):
    b = GraphBuilder()
    tensors = [
        b.op("FULLY_CONNECTED", b.input((1, 4, 4)), normal(4, 4) / 2, None, keep_num_dims=True)
    ]
    for position, (name, first_distance, second_distance) in enumerate(block_specs):
        first = tensors[max(0, len(tensors) - first_distance)]
        second = tensors[max(0, len(tensors) - second_distance)]
        tensors.append(BLOCKS[name](b, first, second, position))
    model = b.build(b.op("ADD", tensors[-1], tensors[len(tensors) // 2]))
    x, y = normal(3, 4, 4), normal(3, 4, 4, seed=1)
    comparisons = check_gradients(setup_of(model, x, y), Settings())
    assert max(comparison.error for comparison in comparisons) < 1e-4
    gradients, _ = gradient_of(make_trainer(model, x, y))
    expected, _ = gradient_of(make_trainer(model, x, y, NO_PASSES, np.float64))
    assert_close(gradients, expected, 1e-4)


def test_ten_thousand_operators_do_not_hit_the_recursion_limit():
    b = GraphBuilder()
    x = dense(b, b.input((1, 6)), 3)
    for _ in range(2500):
        x = b.op("RESHAPE", b.op("ADD", x, b.op("NEG", b.op("TANH", x))), [1, 3])
    history = b.build(x).fit(Data(*blobs(4)), Settings(epochs=1, learning_rate=0.1))
    assert np.isfinite(history.epochs[0].loss)


def test_the_schedule_of_a_sequence_is_linear_in_its_length():
    def count_values(steps):
        model = make_recurrent_model()
        model._live.update(model._live.enter(Settings(state="h=next")))
        trainer = make_trainer(model, normal(2, steps, 4), normal(2, steps, 2))
        return sum(len(step.inputs) + len(step.dxs) for step in trainer.plan.schedule.steps)

    assert count_values(200) < 4.1 * count_values(50)
