"""Small models and assertions that the tests of the compiler and the runtime share."""

import numpy as np
import pytest

from onert_train import GraphBuilder
from onert_train.kernels.backend import NUMPY, load_backend
from tests.support import NO_PASSES, assert_close, dense, gradient_of, make_trainer, normal

HIDDEN_SIZE = 20
NATIVE = load_backend("auto")
needs_native = pytest.mark.skipif(NATIVE is NUMPY, reason="the C extension was not built")


def list_op_names(trainer, phase="forward"):
    """Return the class name of each scheduled step's operator, in execution order."""
    steps = trainer.plan.schedule.steps
    return [type(step.node.op).__name__ for step in steps if step.phase == phase]


def compile_and_check(model, x, y, backend, tolerance=2e-5, **settings):
    """Return a trainer with all passes, after checking it against float64 without passes."""
    optimized = make_trainer(model, x, y, backend=backend, **settings)
    reference = make_trainer(model, x, y, NO_PASSES, np.float64, **settings)
    gradients, loss = gradient_of(optimized)
    expected_gradients, expected_loss = gradient_of(reference)
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    actual = np.concatenate([gradients[key].ravel() for key in gradients])
    expected = np.concatenate([expected_gradients[key].ravel() for key in gradients])
    assert_close(actual, expected, tolerance)
    return optimized


def record_kernel_calls(name, monkeypatch):
    """Return a list that receives the arguments of each later call of this C kernel."""
    calls = []
    kernel = getattr(NATIVE, name)

    def record(*arguments):
        calls.append(arguments)
        kernel(*arguments)

    monkeypatch.setattr(NATIVE, name, record)
    return calls


class SymbolicTensor:
    """A tensor of a `GraphBuilder` that supports Python's arithmetic operators."""

    def __init__(self, builder, index):
        self.builder = builder
        self.index = index

    def op(self, kind, *others, first=None, **options):
        """Apply an operator to `first` if it is given, then this tensor, then `others`."""
        operands = [self, *others] if first is None else [first, self, *others]
        inputs = [_to_builder_input(operand) for operand in operands]
        return SymbolicTensor(self.builder, self.builder.op(kind, *inputs, **options))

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

    def reduce(self, kind, axis=-1):
        return self.op(kind, [axis], keep_dims=True)

    def dense(self, units, seed):
        output = dense(self.builder, self.index, units, seed, keep_num_dims=True)
        return SymbolicTensor(self.builder, output)


def _to_builder_input(operand):
    if isinstance(operand, SymbolicTensor):
        return operand.index
    return np.float32([operand]) if isinstance(operand, float) else operand


def build_between_dense_layers(formula, rows=3):
    """Return the model dense -> `formula` -> dense, with inputs and targets."""
    builder = GraphBuilder()
    x = SymbolicTensor(builder, builder.input((1, rows, 5))).dense(HIDDEN_SIZE, 1)
    return builder.build(formula(x).dense(2, 2).index), normal(4, rows, 5), normal(4, rows, 2)


def build_residual_network(channels=32, size=12):
    """Return a small CNN with skip connections, with images and labels."""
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
