"""A small image classifier in each reduced-precision type, and data to train it on."""

from dataclasses import replace

import numpy as np

from onert_train import GraphBuilder, load
from onert_train.graph.ir import Quantization
from onert_train.graph.storage import with_values
from tests.support import normal, run_litert, state_of

X = np.random.default_rng(0).uniform(-1, 1, (240, 6, 6, 2)).astype(np.float32)
Y = np.arange(240) % 4
X += normal(4, 1, 1, 2)[Y] / 2
X = X.clip(-2, 2)
KINDS = ("float16", "int8 weights", "int8", "uint8")


def range_quantization(low, high, dtype):
    """Return the 8-bit quantization that covers [low, high]."""
    scale = np.float32([(high - low) / 255])
    return Quantization(scale, np.rint(np.iinfo(dtype).min - low / scale).astype(np.int64))


def build_classifier(kind):
    """Return a convolution and a dense layer. In uint8, only the range implies the ReLU6."""
    b = GraphBuilder()
    dtype = np.dtype(kind) if kind in ("int8", "uint8") else None

    def set_range(index, low, high):
        if dtype:
            quantization = range_quantization(low, high, dtype)
            b._tensors[index] = replace(b._tensors[index], dtype=dtype, quantization=quantization)
        return index

    def constant(values, stored_type, quantization=None):
        index = b.constant(values)
        template = replace(b._tensors[index], dtype=np.dtype(stored_type), data=None)
        b._tensors[index] = with_values(template, values, quantization)
        return index

    def layer(op, x, weights, bias, **options):
        if kind == "float16":
            constants = [b.op("DEQUANTIZE", constant(v, np.float16)) for v in (weights, bias)]
            return b.op(op, x, *constants, **options)
        if kind == "int8":
            largest = np.abs(weights).reshape(len(weights), -1).max(axis=1)
        else:
            largest = np.abs(weights).max()[None]
        zero_points = np.full(largest.size, 128 if kind == "uint8" else 0)
        quantization = Quantization(largest / 127, zero_points)
        if dtype:
            bias_scale = quantization.scale * b._tensors[x].quantization.scale
            bias = constant(bias, np.int32, Quantization(bias_scale, np.zeros_like(zero_points)))
        return b.op(op, x, constant(weights, dtype or np.int8, quantization), bias, **options)

    activation = "NONE" if kind == "uint8" else "RELU6"
    window = {"filter_h": 3, "filter_w": 3, "stride_h": 3, "stride_w": 3}
    x = set_range(b.input((1, 6, 6, 2)), -2, 2)
    x = layer("CONV_2D", x, normal(8, 3, 3, 2) / 3, normal(8) / 3, activation=activation)
    x = set_range(b.op("AVERAGE_POOL_2D", set_range(x, 0, 6), **window), 0, 6)
    x = set_range(b.op("RESHAPE", x, [1, 32]), 0, 6)
    x = set_range(layer("FULLY_CONNECTED", x, normal(4, 32) / 20, normal(4) / 9), -1, 1)
    x = set_range(b.op("RESHAPE", x, [1, 4]), -1, 1)
    return b.build(set_range(b.op("SOFTMAX", x), 0, 255 / 256), format="tflite")


def litert_loss_and_accuracy(model, accelerated=False):
    p = run_litert(model.to_bytes(), [X], accelerated)[0][:, 0]
    return -np.log(np.maximum(p[np.arange(len(Y)), Y], 1e-3)).mean(), np.mean(p.argmax(1) == Y)


def save_and_load(model, tmp_path):
    model.save(tmp_path / "out.tflite")
    return load(tmp_path / "out.tflite")


def tensors_of(model):
    return state_of(model).graph.tensors
