"""After each kind of edit, in each number type, the runtimes of the source run the result."""

from functools import cache

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings
from tests.faults.number_types import KINDS, converted
from tests.faults.runtimes import in_litert, in_micro, in_onert, in_xnnpack
from tests.support import blobs, dense, normal

X, Y = blobs(24, (6, 6, 2))
LITERT = in_litert, in_xnnpack
SOURCES = {  # The number type, whether the ports are float, the format; and who has the kernels.
    ("float32", True, "tflite"): (*LITERT, in_micro, in_onert),
    ("float16", True, "tflite"): LITERT,
    ("hybrid", True, "tflite"): (*LITERT, in_onert),
    ("int8", True, "tflite"): (*LITERT, in_micro),
    ("int8", False, "circle"): (in_onert,),
    ("uint8", True, "tflite"): (*LITERT, in_onert),
    ("int16", True, "tflite"): (*LITERT, in_micro),
    ("float32", True, "circle"): (in_onert,),
}
# In probability: two codes of the output where any tensor has 8 bits.
TOLERANCES = {"float32": 1e-6, "float16": 1e-6, "int16": 2e-4}
TOLERANCES |= dict.fromkeys(("hybrid", "int8", "uint8"), 2 / 256)


@cache
def source(kind, float_ports, format):
    """Two layers share a bias of zeros, as converters leave them, and two have none."""
    b = GraphBuilder()
    shared = b.constant(np.zeros(4))
    x = b.op("CONV_2D", b.input((1, 6, 6, 2)), normal(4, 3, 3, 2) / 4, shared, activation="RELU6")
    y = b.op("DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 4) / 3, normal(4) / 4, activation="RELU")
    other = shared if kind in KINDS[:3] else np.zeros(4, np.float32)  # Scales tell them apart.
    x = b.op("ADD", x, b.op("CONV_2D", y, normal(4, 1, 1, 4) / 2, other))
    x = b.op("AVERAGE_POOL_2D", x, filter_h=3, filter_w=3, stride_h=3, stride_w=3)
    if (kind, format) == ("int8", "circle"):  # onert has no FullyConnected for int8.
        x = b.op("CONV_2D", x, normal(8, 2, 2, 4) / 4, normal(8) / 4, padding="VALID")
        x = b.op("RESHAPE", b.op("CONV_2D", x, normal(3, 1, 1, 8) / 3, normal(3) / 4), [1, 3])
    else:
        x = b.op("FULLY_CONNECTED", b.op("RESHAPE", x, [1, 16]), normal(8, 16) / 4, None)
        x = b.op("FULLY_CONNECTED", dense(b, x, 8, activation="RELU"), normal(3, 8) / 3, None)
    return converted(b.build(b.op("SOFTMAX", x)), kind, X, format, float_ports)


def train(model, **settings):
    model.fit(Data(X, Y), Settings(epochs=2, batch_size=8, learning_rate=0.02, **settings))


def new_head(model):
    model.replace_head(5)
    train(model)


def dequantize(model):
    model.dequantize()
    train(model, add_bias=True)


def set_weights(model):
    model.set_weights({name: 1.5 * w + 0.01 for name, w in model.weights().items()})


def all_in_turn(model):
    set_weights(model)
    new_head(model)
    train(model, add_bias=True)
    dequantize(model)
    model.replace_head(4)
    train(model)


EDITS = {
    "nothing": lambda model: None,
    "training": train,
    "untrained head": lambda model: model.replace_head(5),
    "new head": new_head,
    "one class": lambda model: model.replace_head(1),
    "added biases": lambda model: train(model, add_bias=True),
    "split biases": lambda model: train(model, train_bias_only=True),
    "dequantized": dequantize,
    "LoRA": lambda model: train(model, lora_rank=2),
    "set weights": set_weights,
    "all in turn": all_in_turn,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("form", SOURCES, ids=str)
def test_the_runtimes_of_the_source_give_the_edited_models_numbers(form, edit, tmp_path):
    model, path, x = source(*form).copy(), tmp_path / f"m.{form[2]}", X[:6]
    EDITS[edit](model)
    model.save(path)
    assert (path.read_bytes() == source(*form).to_bytes()) == (edit == "nothing")
    (ours,) = model.predict(x)
    tolerance = TOLERANCES["float32" if edit in ("dequantized", "all in turn") else form[0]]
    for runtime in SOURCES[form]:
        theirs = runtime(path, x)
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=tolerance, err_msg=runtime.__name__)
