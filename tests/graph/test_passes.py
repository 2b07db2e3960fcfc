"""Each faster way is taken where it should be, and agrees with the plain one."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.compiler.passes import Passes
from onert_train.kernels.backend import NUMPY, load_backend
from tests.support import (
    NO_PASSES,
    assert_close,
    dense,
    gradient_of,
    make_learner,
    normal,
)

WIDTH = 20
native = load_backend("auto")
needs_native = pytest.mark.skipif(native is NUMPY, reason="the C extension was not built")


def kinds(learner, phase="forward"):
    steps = learner.plan.schedule.steps
    return [type(step.node.op).__name__ for step in steps if step.phase == phase]


def agreeing(model, x, y, backend, tolerance=2e-5, **settings):
    """The learner with all passes, whose gradient is that of none in float64."""
    fast = make_learner(model, x, y, backend=backend, **settings)
    plain = make_learner(model, x, y, NO_PASSES, np.float64, **settings)
    (ours, loss), (expected, expected_loss) = gradient_of(fast), gradient_of(plain)
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert_close(
        *(np.concatenate([g[i].ravel() for i in ours]) for g in (ours, expected)), tolerance
    )
    return fast


class Spelled:
    """A tensor of a builder, with Python's operators."""

    def __init__(self, b, index):
        self.b, self.index = b, index

    def op(self, kind, *others, first=None, **options):
        inputs = [*([] if first is None else [first]), self, *others]
        inputs = [i.index if isinstance(i, Spelled) else i for i in inputs]
        inputs = [np.float32([i]) if isinstance(i, float) else i for i in inputs]
        return Spelled(self.b, self.b.op(kind, *inputs, **options))

    def __add__(self, other):
        return self.op("ADD", other)

    def __sub__(self, other):
        return self.op("SUB", other)

    def __mul__(self, other):
        return self.op("MUL", other)

    def __truediv__(self, other):
        return self.op("DIV", other)

    def __pow__(self, other):
        return self.op("POW", other)

    def over(self, kind, axis=-1):
        return self.op(kind, [axis], keep_dims=True)

    def dense(self, units, seed):
        return Spelled(self.b, dense(self.b, self.index, units, seed, keep_num_dims=True))


def around(formula, rows=3):
    b = GraphBuilder()
    x = Spelled(b, b.input((1, rows, 5))).dense(WIDTH, 1)
    return b.build(formula(x).dense(2, 2).index), normal(4, rows, 5), normal(4, rows, 2)


GAIN, SHIFT = normal(WIDTH, seed=3), normal(WIDTH, seed=4)


def as_tico(x):
    centred = x - x.over("MEAN")
    return centred * ((centred * centred).over("MEAN") + 1e-5).op("RSQRT") * GAIN + SHIFT


def as_keras_2(x):
    mean = x.over("MEAN")
    factor = (x.op("SQUARED_DIFFERENCE", mean).over("MEAN") + 1e-3).op("RSQRT") * GAIN
    return x * factor + (mean * factor).op("SUB", first=SHIFT)


def as_keras_3(x):
    mean = x.over("MEAN")
    centred, squares = x - mean, x.op("SQUARED_DIFFERENCE", mean).over("MEAN")
    variance = squares.op("SUB", centred.over("MEAN").op("SQUARE"), activation="RELU")
    return centred * ((variance + 1e-3).op("RSQRT") * GAIN) + SHIFT


def as_onnx(x):
    centred = x - x.op("MEAN", [2]).op("RESHAPE", [1, -1, 1])
    return centred / ((centred**2.0).over("SUM") * (1 / WIDTH) + 1e-5).op("SQRT")


def softmax(x):
    powers = (x - x.over("REDUCE_MAX")).op("EXP")
    return powers / powers.over("SUM")


FORMULAS = {
    "layer norm by TICO": (as_tico, "RowNorm"),
    "layer norm by Keras 2": (as_keras_2, "RowNorm"),
    "layer norm by Keras 3": (as_keras_3, "RowNorm"),
    "layer norm by ONNX": (as_onnx, "RowNorm"),
    "RMS norm": (lambda x: x * (x.op("SQUARE").over("MEAN") + 1e-6) ** -0.5 * GAIN, "RowNorm"),
    "softmax": (softmax, "Softmax"),
    "SiLU": (lambda x: x * x.op("LOGISTIC"), "Swish"),
    "SiLU by exp": (lambda x: x / (x.op("NEG").op("EXP") + 1.0), "Swish"),
    "quick GELU": (lambda x: (x * 1.702).op("LOGISTIC") * x, "Swish"),
    "GELU by tanh": (
        lambda x: x * 0.5 * (((x + x**3.0 * 0.044715) * 0.7979).op("TANH") + 1.0),
        "Swish",
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_found_however_it_is_spelled(name, backend):
    formula, kind = FORMULAS[name]
    learner = agreeing(*around(formula), backend)
    assert kinds(learner) == ["FullyConnected", kind, "FullyConnected", "Score"]


NEAR_MISSES = {
    "another axis": lambda x: x * ((x * x).over("MEAN", 1) + 1e-3).op("RSQRT"),
    "epsilon outside the root": lambda x: x / ((x * x).over("MEAN").op("SQRT") + 0.1),
    "a sum for a mean": lambda x: x * ((x * x).over("SUM") + 1e-3).op("RSQRT"),
    "centred only above": lambda x: (
        (x - x.over("MEAN")) * ((x * x).over("MEAN") + 1e-3).op("RSQRT")
    ),
    "the mean spread along rows": lambda x: x * ((x * x).op("MEAN", [2]) + 1e-3).op("RSQRT"),
    "a shifted gate": lambda x: x * (x + 0.01).op("LOGISTIC"),
    "a mean for a sum": lambda x: x.op("EXP") / x.op("EXP").over("MEAN"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_formula_is_left_alone(name):
    learner = agreeing(*around(NEAR_MISSES[name], rows=WIDTH), "auto")
    assert not {"RowNorm", "Swish", "Softmax"} & set(kinds(learner))


def test_a_norm_with_two_uses_is_followed_by_one_step_for_scale_and_offset(backend):
    def both(x):
        normed = as_onnx(x)
        return normed.dense(WIDTH, 5) + (normed * GAIN + SHIFT)

    assert kinds(agreeing(*around(both), backend))[1:4] == ["RowNorm", "RowNorm", "FullyConnected"]


@pytest.fixture(autouse=True)
def _every_sequence_is_long(monkeypatch):
    monkeypatch.setattr("onert_train.compiler.passes._LONG_SEQUENCE", 0)


def attention(between, tokens=7, batch=1, flattens=False, heads=2):
    b, shape = GraphBuilder(), [batch, heads, tokens, tokens]
    x = Spelled(b, b.input((batch, tokens, 5)))

    def split(seed, order):
        y = x.dense(heads * 4, seed).op("RESHAPE", [batch, tokens, heads, 4]).op("TRANSPOSE", order)
        y = y * 0.7 if seed < 3 else y
        return y.op("RESHAPE", [-1, *b.shape(y.index)[2:]]) if flattens else y

    scores = split(1, [0, 2, 1, 3]).op("BATCH_MATMUL", split(2, [0, 2, 3, 1]))
    weights = between(scores.op("RESHAPE", shape), x).op("SOFTMAX", beta=0.9)
    y = weights.op("RESHAPE", list(b.shape(scores.index))).op(
        "BATCH_MATMUL", split(3, [0, 2, 1, 3])
    )
    y = y.op("RESHAPE", [batch, heads, tokens, 4]).op("TRANSPOSE", [0, 2, 1, 3])
    model = b.build(y.op("RESHAPE", [batch, tokens, -1]).dense(2, 4).index)
    return model, normal(4, tokens, 5), normal(4, tokens, 2)


CAUSAL, LEFT_PADDING = np.tri(7, dtype=bool), np.float32([-2e38] * 2 + [0] * 5)


def of_keys(x):
    """From the data, as a padding mask is."""
    return x.over("MEAN").op("RESHAPE", [-1, 1, 1, 7])


MASKS = {
    "none": lambda s, x: s,
    "scaled": lambda s, x: s / 3.0,
    "causal": lambda s, x: s + np.float32(np.where(CAUSAL, 0, -1e9)),
    "from the data, then scaled": lambda s, x: (of_keys(x) + s) * 0.5,
    "chosen": lambda s, x: s.op("SELECT_V2", -3e38, first=CAUSAL),
    "chosen, then added": lambda s, x: s.op("SELECT_V2", -np.inf, first=CAUSAL) + of_keys(x),
}


@pytest.mark.parametrize(("batch", "flattens"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_one_step_with_its_transposes(mask, batch, flattens, backend):
    model, x, y = attention(MASKS[mask], batch=batch, flattens=flattens)
    found = kinds(agreeing(model, x, y, backend, train="FullyConnected"))
    assert found.count("Attention") == 1
    assert not {"Softmax", "BatchMatMul", "Transpose"} & set(found)


UNFUSED = {
    "a trained bias": lambda s, x: s + x.dense(7, 9).op("RESHAPE", [1, 1, 7, 7]),
    "a row without keys": lambda s, x: s.op("SELECT_V2", -3e38, first=np.tri(7, k=-1, dtype=bool)),
    "a row that two masks hide": lambda s, x: (s + LEFT_PADDING).op(
        "SELECT_V2", -1e38, first=CAUSAL
    ),
    "a cap": lambda s, x: s.op("TANH"),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_other_attention_keeps_its_plain_operators(name, backend):
    assert "Attention" not in kinds(
        agreeing(*attention(UNFUSED[name]), backend, train="FullyConnected")
    )


def test_the_memory_of_attention_grows_with_the_sequence(backend):
    short, long = (
        make_learner(*attention(MASKS["scaled"], tokens), backend=backend, batch_size=1, threads=1)
        for tokens in (1280, 5120)
    )
    assert long.plan.arena.size < 4.1 * short.plan.arena.size
    assert long.plan.total_bytes - short.plan.total_bytes < 8 << 20


def residual_network(channels=32, size=12):
    b = GraphBuilder()

    def conv(x, seed, **options):
        filters = normal(channels, 3, 3, b.shape(x)[3], seed=seed) / (3 * b.shape(x)[3] ** 0.5)
        return b.op("CONV_2D", x, filters, normal(channels, seed=seed), **options)

    x = conv(b.input((1, size, size, 3)), 1, activation="RELU")
    x = b.op("ADD", x, conv(conv(x, 2, activation="RELU6"), 3), activation="RELU")
    y = b.op("DEPTHWISE_CONV_2D", x, normal(1, 3, 3, channels) / 3, None, activation="RELU")
    x = b.op("ADD", conv(y, 4), x, activation="RELU")
    x = b.op("MAX_POOL_2D", x, filter_h=2, filter_w=2, stride_h=2, stride_w=2)
    x = dense(b, b.op("RESHAPE", conv(x, 5, stride_h=2, stride_w=2), [1, -1]), 3)
    return b.build(b.op("SOFTMAX", x)), normal(4, size, size, 3), np.array([0, 1, 2, 1])


def test_sums_and_clamps_take_no_step_of_their_own(backend):
    learner = agreeing(*residual_network(), backend)
    assert len(kinds(learner)) == len(kinds(learner, "backward")) + 1 == 9


@pytest.mark.parametrize("name", vars(Passes()))
def test_each_pass_can_be_switched_off_or_on_alone(name):
    model, x, y = residual_network()
    expected, _ = gradient_of(make_learner(model, x, y, NO_PASSES, np.float64))
    for passes in Passes(**{name: False}), replace(NO_PASSES, **{name: True}):
        assert_close(
            gradient_of(make_learner(model, x, y, passes, batch_size=1))[0], expected, 2e-5
        )


def calls_of(loop, monkeypatch):
    calls, real = [], getattr(native, loop)
    monkeypatch.setattr(native, loop, lambda *a: (calls.append(a), real(*a)))
    return calls


@needs_native
def test_a_step_with_its_loss_is_one_call_and_takes_tiles_where_they_pay(monkeypatch):
    tiled = calls_of("winograd", monkeypatch)
    learner = make_learner(*residual_network(), threads=1, batch_size=4)
    gradient_of(learner)
    binding = learner._executable._engine._workers[0].bound(learner.plan, 4)
    assert len(binding.runs) == 1
    assert [call[0].shape for call in tiled if len(call[0]) == 4] == [(4, 12, 12, 32)] * 3


@needs_native
def test_weights_are_packed_once_for_each_update(monkeypatch):
    monkeypatch.setattr("onert_train.runtime.layout._CACHE_BYTES", 2000)
    packed, (model, x, y) = calls_of("pack_filters", monkeypatch), around(lambda x: x, rows=30)
    learners = [
        make_learner(model, x, y, Passes(prepare_weights=on), batch_size=4) for on in (True, False)
    ]
    for learner in learners:
        for _ in range(3):
            learner.step(learner._source, learner._source.rows, 0.1)
    assert (learners[0].plan.lanes, len(packed)) == (1, 2 * 3)
    assert_close(learners[0].tensors(), learners[1].tensors(), 0)


def adaptable(kind):
    b = GraphBuilder()
    x = b.op("CONV_2D", b.input((1, 5, 5, 4)), normal(6, 3, 3, 4) / 6, normal(6), activation="RELU")
    x = b.op("ADD", x, b.op("BATCH_MATMUL", x, normal(6, 6) / 3))
    x = b.op("BATCH_MATMUL", x, normal(4, 6) / 3, adjoint_rhs=True)
    weights = b.op("TRANSPOSE", normal(4, 7), [1, 0]) if kind == "moved" else normal(7, 4)
    y = b.op("FULLY_CONNECTED", x, weights, normal(7), keep_num_dims=True)
    return b.build(y), normal(3, 5, 5, 4), normal(3, 5, 5, 7)


@pytest.mark.parametrize(("kind", "whole"), [("layers", 0), ("moved", 1)])
def test_adapters_stand_beside_their_weights(kind, whole, backend):
    model, x, y = adaptable(kind)
    split, merged = (
        make_learner(model, x, y, Passes(split_adapters=on), backend=backend, lora_rank=2)
        for on in (True, False)
    )
    for learner in split, merged:
        for _ in range(3):  # Until both factors have a gradient.
            learner.step(learner._source, learner._source.rows, 0.05)
    assert kinds(split).count("Adapted") == whole < kinds(merged).count("Adapted")
    assert len(split._executable._engine._workers[0].gradient) == len(split.arrays()["weights"])
    assert_close(gradient_of(split)[0], gradient_of(merged)[0], 1e-4)


def test_an_adapter_on_constant_data_with_a_computed_bias(backend):
    b = GraphBuilder()
    x = b.input((1, 4))
    y = b.op("ADD", b.op("FULLY_CONNECTED", normal(1, 5), normal(4, 5), b.op("RESHAPE", x, [4])), x)
    agreeing(b.build(y), normal(3, 4), normal(3, 4, seed=1), backend, lora_rank=2)


def test_the_final_figures_of_lora_are_those_of_the_written_file():
    (model, x, y), settings = adaptable("layers"), Settings(lora_rank=2, learning_rate=0.05)
    history = model.fit(Data(x, y, validation=Data(x, y)), settings)
    assert history.epochs[-1].val_loss == pytest.approx(model.evaluate(Data(x, y)).loss, rel=1e-6)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_unread_rows_of_a_table_are_passed_by_and_change_no_bit(optimizer, backend):
    def trained(passes):
        b = GraphBuilder()
        x = b.op("GATHER", normal(4000, 23), b.input((1, 3), np.int32))
        model = b.build(dense(b, b.op("MEAN", x, [1]), 2))
        tokens = np.random.default_rng(0).integers(4000, size=(8, 3))
        settings = {"optimizer": optimizer, "backend": backend, "clip_norm": 0.1, "batch_size": 2}
        learner = make_learner(model, tokens, normal(8, 2), passes, **settings)
        for rows in learner._source.rows.reshape(4, 2):
            learner.step(learner._source, rows, 0.1)
        return learner.tensors(), learner._executable._engine.marks.bytes.mean()

    (ours, marked), (expected, all_marked) = (
        trained(Passes()),
        trained(Passes(skip_unread_rows=False)),
    )
    assert_close(ours, expected, 0)
    assert all_marked == 1
    assert marked == 1 if optimizer == "adamw" else marked < 0.05
