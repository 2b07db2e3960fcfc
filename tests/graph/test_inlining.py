"""Stateful models train through time, and match LiteRT when it runs them frame by frame."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError, load
from onert_train.graph.ir import Tensor
from tests.graph.op_table import RECURRENT, ROWS
from tests.graph.subgraph_models import (
    SubgraphBuilder,
    increment,
    less_than,
    rnn_cell,
    run_litert_frame_by_frame,
    streaming_model,
)
from tests.graph.test_ops import Case, parametrize_rows
from tests.support import Recorder, assert_close, dense, normal

X = normal(200, 6, 3)
Y = np.roll(X[..., 0] > 0, 1, axis=1).astype(int)  # The sign of the previous frame.
Y[:, 0] = 0
SETTINGS = Settings(epochs=30, learning_rate=0.05)


def explicit_state_model(last_op="SOFTMAX"):
    """Return an RNN whose state is an ordinary input and output, which the caller feeds back."""
    b = GraphBuilder()
    h = rnn_cell(b, b.input((1, 3), name="x"), b.input((1, 4), name="h"))
    z = dense(b, h, 2)
    axis = [[1]] if last_op == "ARG_MAX" else []
    y = b.op(last_op, z, *axis, name="y")
    return b.build(y, b.op("RESHAPE", h, [1, 4], name="next_h"), format="tflite")


@pytest.mark.parametrize("has_explicit_state", [False, True])
@pytest.mark.parametrize("is_per_step", [False, True])
def test_model_learns_through_time(has_explicit_state, is_per_step, backend):
    model, positions = (
        (explicit_state_model(), (1, 1)) if has_explicit_state else (streaming_model(), None)
    )
    settings = replace(SETTINGS, state=["h=next_h"] if has_explicit_state else [], backend=backend)
    labelled_steps = slice(None) if is_per_step else -1
    assert model.check(Data(X, Y[:, labelled_steps]), settings) < 1e-5
    history = model.fit(Data(X, Y[:, labelled_steps]), settings)
    (actual,) = model.predict(X[:20], settings)
    assert_close(actual, run_litert_frame_by_frame(model, X[:20], positions))
    accuracy = np.mean((model.predict(X, settings)[0].argmax(-1) == Y)[:, labelled_steps])
    assert history.after.accuracy == pytest.approx(accuracy) and accuracy > 0.95
    assert len(model.inputs) == (2 if has_explicit_state else 1)


def test_model_with_argmax_in_each_step_learns():
    model = explicit_state_model("ARG_MAX")
    settings = replace(SETTINGS, state={"h": "next_h"})
    history = model.fit(Data(X, Y), settings)
    accuracy = np.mean(model.predict(X, settings)[0] == Y)
    assert history.after.accuracy == pytest.approx(accuracy) and accuracy > 0.95


@parametrize_rows(
    [*RECURRENT, *(row for row in ROWS if row.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM")]
)
def test_fused_layers_keep_their_state(row):
    case = Case(row, probed=True)
    x = normal(2, 3, *case.feeds[0].shape[1:])
    actual = case.model.predict(x)[0]
    assert_close(actual, run_litert_frame_by_frame(case.model, x))
    assert case.model.check(Data(x, normal(*actual.shape)), Settings(loss="mse")) < 1e-5


def test_frames_may_be_concatenated_along_their_own_time_axis():
    b = SubgraphBuilder()
    b.initialize(total=np.zeros((1, 2, 3)))
    b.assign("total", total := b.op("ADD", b.read("total", 1, 2, 3), b.input((1, 2, 3))))
    model = b.model(total)
    assert_close(model.predict(X)[0], X.reshape(-1, 3, 2, 3).cumsum(1))
    with pytest.raises(DataError, match=r"needs \[N,2,3\].*time"):
        model.predict(X[:, :5])


def test_a_variable_written_in_a_loop_persists_to_the_next_step():
    def body(b, i, x):
        b.assign("h", rnn_cell(b, x, b.read("h", 1, 4)))
        return b.op("ADD", i, b.constant(1)), x

    b = SubgraphBuilder()
    b.initialize(h=np.zeros((1, 4)))
    b.loop(lambda b, i, x: b.op("LESS", i, b.constant(2)), body, b.constant(0), b.input((1, 3)))
    model = b.model(dense(b, b.read("h", 1, 4), 2))
    assert_close(model.predict(X[:3])[0], run_litert_frame_by_frame(model, X[:3]))
    assert model.check(Data(X, normal(200, 6, 2))) < 1e-5


def test_single_frames_start_from_the_initial_state_with_a_warning():
    model = streaming_model()
    recorder = Recorder()
    assert_close(
        model.predict(X[:4, 0], None, recorder)[0],
        run_litert_frame_by_frame(model, X[:4, :1])[:, 0],
    )
    assert recorder.said("Warning: the model keeps a state") and recorder.said("[N,T,3]")


def test_targets_with_an_ambiguous_time_axis_are_refused():
    model = streaming_model(classes=6)
    x = X[:8]
    with pytest.raises(DataError, match=r"Save it as \[N,6,1\] or as \[N,1,6\]"):
        model.evaluate(Data(x, Y[:8]))
    p = model.predict(x)[0]
    per_step_loss = model.evaluate(Data(x, Y[:8, :, None])).loss
    assert per_step_loss == pytest.approx(
        -np.log(np.take_along_axis(p, Y[:8, :, None], 2)).mean(), 1e-5
    )
    last_step_loss = model.evaluate(Data(x, np.eye(6)[Y[:8, -1:]])).loss
    assert last_step_loss == pytest.approx(-np.log(p[np.arange(8), -1, Y[:8, -1]]).mean(), 1e-5)


def test_ignore_label_masks_padded_steps():
    padded = np.where(np.arange(6) < 4, Y, -1)
    actual = streaming_model().evaluate(Data(X, padded), Settings(ignore_label=-1))
    assert actual.loss == pytest.approx(
        streaming_model().evaluate(Data(X[:, :4], Y[:, :4])).loss, 1e-5
    )


def test_a_new_head_counts_classes_and_not_steps():
    model = streaming_model()
    model.fit(Data(X, Y + (X[..., 1] > 0)), replace(SETTINGS, epochs=1, num_classes="auto"))
    assert run_litert_frame_by_frame(model, X[:1]).shape == (1, 6, 3)


def test_a_stepper_takes_sequences():
    model = explicit_state_model()
    stepper = model.stepper(Settings(learning_rate=0.05, state="h=next_h"))
    losses = [stepper.step(X, Y) for _ in range(40)]
    assert losses[-1] < losses[0] / 2 and len(model.outputs) == 2


def test_the_command_line_suggests_and_accepts_the_state_option(cli):
    explicit_state_model().save("m.tflite")
    np.savez("d.npz", x=X, y=Y)
    assert "--state h=next_h" in " ".join(cli("m.tflite", "--data", "d.npz", status=1).err.split())
    arguments = "--data", "d.npz", "--state", "H=next_h"
    assert "A sample is 6 time steps" in cli("m.tflite", *arguments, "-o", "out.tflite").out
    cli("eval", "out.tflite", *arguments)
    cli("predict", "out.tflite", *arguments, "-o", "y.npy")
    assert_close(np.load("y.npy")[:5], run_litert_frame_by_frame(load("out.tflite"), X[:5], (1, 1)))
    assert "Passed" in cli("check", "m.tflite", *arguments[2:]).out


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("h", "must be INPUT=OUTPUT"),
        ("g=next_h", r"no single input 'g'; its inputs are 'x' \[1,3\], 'h'"),
        ("h=y", r"the input is float32 \[1,4\], but the output float32 \[1,2\]"),
        (["h=next_h"] * 2, "only once"),
    ],
)
def test_an_invalid_state_option_is_refused(state, message):
    with pytest.raises(SettingsError, match=message):
        explicit_state_model().predict(X, Settings(state=state))


def test_too_many_steps_are_refused():
    with pytest.raises(DataError, match="10,001 time steps; the limit is 10,000"):
        streaming_model().predict(np.zeros((1, 10_001, 3)))


def fused_rnn(b, x):
    state = b._add(Tensor("", (1, 3), np.dtype(np.float32), variable=True))
    return b.op("RNN", x, normal(3, 3), normal(3, 3, seed=1), normal(3), state, activation="TANH")


def in_a_loop(b, x):
    def body(b, i, total, x):
        return increment(b, i), b.op("ADD", total, fused_rnn(b, x)), x

    return b.loop(less_than(3), body, b.constant(0), x, x)[1]


def called_twice(b, x):
    block = b.subgraph(fused_rnn, x)
    return b.op("SUB", *b.composite(block, b.op("SIN", x)), *b.composite(block, x))


def in_a_branch(b, x):
    is_positive = b.op("GREATER", b.op("SUM", x, [0, 1]), b.constant(0.0))
    return b.branch(is_positive, fused_rnn, lambda b, x: fused_rnn(b, b.constant(normal(1, 3))), x)[
        0
    ]


@pytest.mark.parametrize("inner", [in_a_loop, called_twice, in_a_branch])
def test_a_state_tensor_in_a_called_subgraph_lasts_for_one_call(inner):
    b = SubgraphBuilder()
    model = b.model(fused_rnn(b, inner(b, b.input((1, 3)))))
    assert_close(model.predict(X[:4])[0], run_litert_frame_by_frame(model, X[:4]))
    assert model.check(Data(X[:4], np.tanh(X[4:8]))) < 1e-5


@pytest.mark.parametrize("loss", ["mse", None])
def test_ignore_label_masks_padded_steps_of_float_targets(loss):
    b = SubgraphBuilder()
    b.initialize(hidden=np.zeros((1, 4)))
    b.assign("hidden", h := rnn_cell(b, b.input((1, 3)), b.read("hidden", 1, 4)))
    model = b.model(b.op("LOGISTIC", h))
    x, y = normal(6, 5, 3), np.abs(normal(6, 5, 4)).clip(0, 1)
    y[:, 3:] = -1
    padded = model.evaluate(Data(x, y), Settings(loss=loss, ignore_label=-1))
    short = model.evaluate(Data(x[:, :3], y[:, :3]), Settings(loss=loss))
    assert padded.loss == pytest.approx(short.loss)
    assert padded.metrics == (short.metrics and pytest.approx(short.metrics))
