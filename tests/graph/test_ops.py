"""Checks each row of op_table.py against a reference, finite differences, and unbatched runs."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import GraphBuilder, Settings
from onert_train.analysis.parameters import ConstantUse, Parameter
from onert_train.compiler.passes import Passes
from onert_train.diagnostics.gradient_check import check_gradients
from onert_train.graph.ops import OP_DEFS
from onert_train.graph.ops.base import ParameterRole
from onert_train.graph.ops.control_flow import COPY, INLINED_KINDS, STATE
from onert_train.training.config import resolve_config
from onert_train.training.trainer import Trainer
from onert_train.transforms.trainable import TrainableGraph
from tests.graph.op_table import ROWS, Spectrum, State, W, X
from tests.support import (
    NO_PASSES,
    assert_close,
    gradient_of,
    normal,
    require,
    run_litert,
    run_onert,
    setup_of,
    state_of,
)

SAMPLES = 3


def parametrize_rows(selected):
    return pytest.mark.parametrize(
        "row", selected, ids=[f"{row.kind}-{ROWS.index(row)}" for row in selected]
    )


def _as_real(b, y):
    """Return `y`, with a last axis for the real and imaginary parts if it is complex."""
    if b._tensors[y].dtype.kind != "c":
        return y
    return b.op("PACK", b.op("REAL", y), b.op("IMAG", y), values_count=2, axis=len(b.shape(y)))


class Case:
    """A model with one row's operator, and random feeds and targets for it.

    With `probed`, a trainable constant is added to each float input. Its gradient is the input's.
    """

    def __init__(self, row, probed=False):
        rng = np.random.default_rng(1)
        b = GraphBuilder()
        self.feeds = []
        self.arguments = []  # For a reference function: each input's value in each sample.
        self.variables = []  # The constants to differentiate by.
        inputs = []
        for slot, spec in enumerate(row.inputs):
            if not isinstance(spec, X):
                inputs.append(spec)
                self.arguments.append([spec] * SAMPLES)
                continue
            values = rng.uniform(spec.low, spec.high, (SAMPLES, *spec.shape))
            values = (values if spec.dtype is np.float32 else np.floor(values)).astype(spec.dtype)
            self.arguments.append([values[0]] * SAMPLES if isinstance(spec, W) else values)
            if isinstance(spec, State):
                inputs.append(b.constant(0 * values[0]))
                b._tensors[-1] = replace(b._tensors[-1], data=None, variable=True)
            elif isinstance(spec, W):
                inputs.append(b.constant(values[0]))
                self.variables.append(inputs[-1])
            else:
                inputs.append(b.input(spec.shape, spec.dtype))
                self.feeds.append(values)
                if probed and spec.dtype is np.float32 and slot not in OP_DEFS[row.kind].static:
                    self.variables.append(b.constant(np.full(spec.shape, 0.01)))
                    inputs[-1] = b.op("ADD", inputs[-1], self.variables[-1])
                if isinstance(spec, Spectrum):
                    inputs[-1] = b.op("RFFT2D", inputs[-1], list(spec.shape[-2:]))
                    self.arguments[-1] = np.fft.rfft2(values)
        if not self.feeds:
            b.input((1,))
            self.feeds.append(normal(1, 1))
        outputs = b.multi_op(row.kind, row.outputs, *inputs, dtype=row.dtype, **row.options)
        self.shapes = [b.shape(output) for output in outputs]
        self.outputs = outputs
        outputs = [_as_real(b, y) for y in outputs]
        if probed:
            outputs = [y for y in outputs if b._tensors[y].is_real] or outputs
        if probed or row.reference != "onert":
            # A leading axis of 1 makes a whole run of the operator one sample.
            outputs = [b.op("RESHAPE", y, [1, -1]) for y in outputs]
        self.model = b.build(*outputs, format="circle" if row.reference == "onert" else "tflite")
        self.targets = [normal(SAMPLES, int(np.prod(b.shape(y)))) for y in outputs]

    def problem(self):
        """Return a problem that trains exactly `self.variables`, even those that normally stay
        frozen.
        """
        graph = state_of(self.model).graph
        parameters = [
            Parameter(i, ParameterRole.OFFSET, (ConstantUse(*graph.consumers[i][0]),))
            for i in self.variables
        ]
        problem = setup_of(self.model, self.feeds, self.targets, loss="mse")
        return replace(problem, trainable=TrainableGraph(graph, parameters, {}))

    def trainer(self, float_type=np.float32, passes=None, **settings):
        settings = Settings(reduction="sum", **settings)
        return Trainer(
            self.problem(),
            resolve_config(settings),
            passes=passes or Passes(),
            float_type=float_type,
        )


def has_gradient(row):
    floats = any(isinstance(spec, X) and spec.dtype is np.float32 for spec in row.inputs)
    return floats and OP_DEFS[row.kind].gradient and row.dtype in (None, np.float32)


def test_the_table_has_every_operator():
    # These have their own tests, with quantized models and with several subgraphs.
    quantization_ops = {"QUANTIZE", "DEQUANTIZE", "DENSIFY", "FAKE_QUANT"}
    subgraph_ops = {*INLINED_KINDS, COPY, STATE, "EXTERNAL", "STABLEHLO_SCATTER"}
    assert set(OP_DEFS) - {row.kind for row in ROWS} == quantization_ops | subgraph_ops


@parametrize_rows(ROWS)
def test_forward_matches_the_reference(row, backend, tmp_path):
    case = Case(row)
    if row.reference == "litert":
        expected = [y[:, 0] for y in run_litert(case.model.to_bytes(), case.feeds)]
        litert = require("ai_edge_litert.interpreter").Interpreter(
            model_content=case.model.to_bytes()
        )
        litert.allocate_tensors()
        outputs = case.outputs
        assert [tuple(litert._get_tensor_details(i, 0)["shape"]) for i in outputs] == case.shapes
    elif row.reference == "onert":
        case.model.save(tmp_path / "m.circle")
        runs = run_onert(tmp_path / "m.circle", [feed[:, 0] for feed in case.feeds])
        expected = [y[:, 0] for y in runs]
    else:
        runs = np.stack([row.reference(*sample) for sample in zip(*case.arguments, strict=True)])
        runs = runs.swapaxes(0, 1) if row.outputs > 1 else [runs]
        assert [y.shape[1:] for y in runs] == case.shapes
        runs = [np.stack([y.real, y.imag], -1) if y.dtype.kind == "c" else y for y in runs]
        expected = [y.reshape(SAMPLES, -1)[: len(case.feeds[0])] for y in runs]
    for actual, wanted in zip(
        case.model.predict(case.feeds, Settings(backend=backend)), expected, strict=True
    ):
        assert_close(actual, wanted)
        assert row.reference != "litert" or actual.dtype == wanted.dtype


@parametrize_rows([row for row in ROWS if has_gradient(row)])
def test_gradient_matches_finite_differences(row):
    case = Case(row, probed=True)
    comparisons = check_gradients(case.problem(), Settings(loss="mse"))
    assert len(comparisons) == len(case.variables)
    assert max(comparison.error for comparison in comparisons) < 1e-5
    assert any(comparison.analytic for comparison in comparisons)


@parametrize_rows([row for row in ROWS if has_gradient(row)])
def test_batch_gradient_is_the_sum_of_unoptimized_float64_sample_gradients(row, backend):
    case = Case(row, probed=True)
    unoptimized = case.trainer(np.float64, NO_PASSES)
    per_sample = [gradient_of(unoptimized, [sample])[0] for sample in range(SAMPLES)]
    expected = {
        index: sum(gradients[index] for gradients in per_sample) for index in case.variables
    }
    assert_close(gradient_of(case.trainer(backend=backend))[0], expected)


def test_gru_matches_the_test_vector_of_upstreams_interpreter():
    first = [0.80732799, -0.52187401, 0.116675, 0.33110499, 0.277033, 0.23767801]
    first += [0.12939601, 0.17175201, -0.15584999, 0.81378102, -0.26672, -0.230285]
    second = [-0.19281299, -0.45822701, -0.178845, -0.27543601, 0.70478702, 0.18743099]
    second += [-0.280711, -0.40605801, -0.415622, 0.67527801, 0.427286, -0.24114101]
    b = GraphBuilder()
    weights = np.reshape(first, (6, 2)), None, np.reshape(second, (6, 2)), None
    model = b.build(b.op("GRU", b.input((2, 1, 2)), *weights, np.zeros((1, 2))))
    x = np.reshape([0.98045033, 0.39546537, 0.5209594, 0.72873044], (1, 2, 1, 2))
    assert_close(model.predict(x)[0], np.array([[[0.22777566, -0.1976251]]]), 1e-6)


def test_the_checker_catches_a_wrong_gradient(monkeypatch):
    case = Case(next(row for row in ROWS if row.kind == "SOFTMAX"), probed=True)
    softmax = OP_DEFS["SOFTMAX"].build
    backward = softmax.backward

    def slightly_wrong(self, call):
        backward(self, call)
        call.backend.multiply(call.dx, np.full_like(call.dx, 1.001), call.dx)

    monkeypatch.setattr(softmax, "backward", slightly_wrong)
    (comparison,) = check_gradients(case.problem(), Settings(loss="mse"))
    assert comparison.error > 5e-4
