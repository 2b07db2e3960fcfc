"""Tests that every runtime which ran a model also runs it after each change, in each type."""

from functools import cache

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.builders.reference_runtimes import (
    predict_with_litert,
    predict_with_micro,
    predict_with_onert,
    predict_with_xnnpack,
)
from tests.number_types import INTEGER_TYPES, convert_model
from tests.support import blobs, dense, normal

X, Y = blobs(24, (6, 6, 2))
LITERT = predict_with_litert, predict_with_xnnpack
# For each (number type, float input and output, file format), the runtimes that have its kernels.
RUNTIMES_BY_VARIANT = {
    ("float32", True, "tflite"): (*LITERT, predict_with_micro, predict_with_onert),
    ("float16", True, "tflite"): LITERT,
    ("hybrid", True, "tflite"): (*LITERT, predict_with_onert),
    ("int8", True, "tflite"): (*LITERT, predict_with_micro),
    ("int8", False, "circle"): (predict_with_onert,),
    ("uint8", True, "tflite"): (*LITERT, predict_with_onert),
    ("int16", True, "tflite"): (*LITERT, predict_with_micro),
    ("float32", True, "circle"): (predict_with_onert,),
}
# In probability. Where any tensor has 8 bits, this is two quantization steps of the output.
TOLERANCES = {"float32": 1e-6, "float16": 1e-6, "int16": 2e-4}
TOLERANCES |= dict.fromkeys(("hybrid", "int8", "uint8"), 2 / 256)


@cache
def source_model(kind, float_ports, format):
    """Return a CNN in which two layers share a deduplicated zero bias, and two have no bias."""
    b = GraphBuilder()
    shared_bias = b.constant(np.zeros(4))
    x = b.op(
        "CONV_2D", b.input((1, 6, 6, 2)), normal(4, 3, 3, 2) / 4, shared_bias, activation="RELU6"
    )
    y = b.op("DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 4) / 3, normal(4) / 4, activation="RELU")
    # Integer biases have different scales, so a converter does not deduplicate them.
    second_bias = np.zeros(4, np.float32) if kind in INTEGER_TYPES else shared_bias
    x = b.op("ADD", x, b.op("CONV_2D", y, normal(4, 1, 1, 4) / 2, second_bias))
    x = b.op("AVERAGE_POOL_2D", x, filter_h=3, filter_w=3, stride_h=3, stride_w=3)
    if (kind, format) == ("int8", "circle"):  # onert has no FullyConnected for int8.
        x = b.op("CONV_2D", x, normal(8, 2, 2, 4) / 4, normal(8) / 4, padding="VALID")
        x = b.op("RESHAPE", b.op("CONV_2D", x, normal(3, 1, 1, 8) / 3, normal(3) / 4), [1, 3])
    else:
        x = b.op("FULLY_CONNECTED", b.op("RESHAPE", x, [1, 16]), normal(8, 16) / 4, None)
        x = b.op("FULLY_CONNECTED", dense(b, x, 8, activation="RELU"), normal(3, 8) / 3, None)
    return convert_model(b.build(b.op("SOFTMAX", x)), kind, X, format, float_ports)


def train(model, **settings):
    model.fit(Data(X, Y), Settings(epochs=2, batch_size=8, learning_rate=0.02, **settings))


def replace_head_and_train(model):
    model.replace_head(5)
    train(model)


def dequantize_and_train(model):
    model.dequantize()
    train(model, add_bias=True)


def scale_weights(model):
    model.set_weights({name: 1.5 * w + 0.01 for name, w in model.weights().items()})


def apply_all_changes(model):
    scale_weights(model)
    replace_head_and_train(model)
    train(model, add_bias=True)
    dequantize_and_train(model)
    model.replace_head(4)
    train(model)


CHANGES = {
    "nothing": lambda model: None,
    "training": train,
    "untrained head": lambda model: model.replace_head(5),
    "new head": replace_head_and_train,
    "one class": lambda model: model.replace_head(1),
    "added biases": lambda model: train(model, add_bias=True),
    "split biases": lambda model: train(model, train_bias_only=True),
    "dequantized": dequantize_and_train,
    "LoRA": lambda model: train(model, lora_rank=2),
    "set weights": scale_weights,
    "all in turn": apply_all_changes,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("variant", RUNTIMES_BY_VARIANT, ids=str)
def test_runtimes_compute_the_same_outputs_as_the_changed_model(variant, change, tmp_path):
    kind, _, format = variant
    model = source_model(*variant).copy()
    path = tmp_path / f"m.{format}"
    x = X[:6]
    CHANGES[change](model)
    model.save(path)
    assert (path.read_bytes() == source_model(*variant).to_bytes()) == (change == "nothing")
    (expected,) = model.predict(x)
    tolerance = TOLERANCES["float32" if change in ("dequantized", "all in turn") else kind]
    for runtime in RUNTIMES_BY_VARIANT[variant]:
        actual = runtime(path, x)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance, err_msg=runtime.__name__
        )
