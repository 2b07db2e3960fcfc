"""Norms and activations are fused in every converter's decomposition, and near misses are not."""

import pytest

from tests.compiler.support import (
    HIDDEN_SIZE,
    build_between_dense_layers,
    compile_and_check,
    list_op_names,
)
from tests.support import normal

SCALE = normal(HIDDEN_SIZE, seed=3)
OFFSET = normal(HIDDEN_SIZE, seed=4)


def tico_layer_norm(x):
    centred = x - x.reduce("MEAN")
    return centred * ((centred * centred).reduce("MEAN") + 1e-5).op("RSQRT") * SCALE + OFFSET


def keras_2_layer_norm(x):
    mean = x.reduce("MEAN")
    factor = (x.op("SQUARED_DIFFERENCE", mean).reduce("MEAN") + 1e-3).op("RSQRT") * SCALE
    return x * factor + (mean * factor).op("SUB", first=OFFSET)


def keras_3_layer_norm(x):
    mean = x.reduce("MEAN")
    centred = x - mean
    mean_square = x.op("SQUARED_DIFFERENCE", mean).reduce("MEAN")
    variance = mean_square.op("SUB", centred.reduce("MEAN").op("SQUARE"), activation="RELU")
    return centred * ((variance + 1e-3).op("RSQRT") * SCALE) + OFFSET


def onnx_layer_norm(x):
    centred = x - x.op("MEAN", [2]).op("RESHAPE", [1, -1, 1])
    return centred / ((centred**2.0).reduce("SUM") * (1 / HIDDEN_SIZE) + 1e-5).op("SQRT")


def softmax(x):
    exponentials = (x - x.reduce("REDUCE_MAX")).op("EXP")
    return exponentials / exponentials.reduce("SUM")


# Each decomposition, with the operator that should replace it.
FORMULAS = {
    "layer norm by TICO": (tico_layer_norm, "RowNorm"),
    "layer norm by Keras 2": (keras_2_layer_norm, "RowNorm"),
    "layer norm by Keras 3": (keras_3_layer_norm, "RowNorm"),
    "layer norm by ONNX": (onnx_layer_norm, "RowNorm"),
    "RMS norm": (lambda x: x * (x.op("SQUARE").reduce("MEAN") + 1e-6) ** -0.5 * SCALE, "RowNorm"),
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
def test_each_decomposition_is_fused_into_one_operator(name, backend):
    formula, op_name = FORMULAS[name]
    trainer = compile_and_check(*build_between_dense_layers(formula), backend)
    assert list_op_names(trainer) == ["FullyConnected", op_name, "FullyConnected", "LossOp"]


NEAR_MISSES = {
    "another axis": lambda x: x * ((x * x).reduce("MEAN", 1) + 1e-3).op("RSQRT"),
    "epsilon outside the root": lambda x: x / ((x * x).reduce("MEAN").op("SQRT") + 0.1),
    "a sum instead of a mean": lambda x: x * ((x * x).reduce("SUM") + 1e-3).op("RSQRT"),
    "only the numerator centred": lambda x: (
        (x - x.reduce("MEAN")) * ((x * x).reduce("MEAN") + 1e-3).op("RSQRT")
    ),
    "the mean broadcast along rows": lambda x: x * ((x * x).op("MEAN", [2]) + 1e-3).op("RSQRT"),
    "a shifted sigmoid": lambda x: x * (x + 0.01).op("LOGISTIC"),
    "a mean instead of a sum": lambda x: x.op("EXP") / x.op("EXP").reduce("MEAN"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_similar_but_different_formula_is_not_fused(name):
    model, x, y = build_between_dense_layers(NEAR_MISSES[name], rows=HIDDEN_SIZE)
    trainer = compile_and_check(model, x, y, "auto")
    assert not {"RowNorm", "Swish", "Softmax"} & set(list_op_names(trainer))


def test_a_norm_with_two_consumers_gets_one_more_step_for_scale_and_offset(backend):
    def use_norm_twice(x):
        normalized = onnx_layer_norm(x)
        return normalized.dense(HIDDEN_SIZE, 5) + (normalized * SCALE + OFFSET)

    trainer = compile_and_check(*build_between_dense_layers(use_norm_twice), backend)
    assert list_op_names(trainer)[1:4] == ["RowNorm", "RowNorm", "FullyConnected"]
