"""Samples through a file with one input and output, in each runtime. Real values in and out."""

import numpy as np

from onert_train import load
from tests.support import require, run_litert


def _encoded(port, values):
    if port.quantization:
        (scale, zero_point), limits = port.quantization, np.iinfo(port.dtype)
        values = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
    return np.ascontiguousarray(np.reshape(values, port.shape), port.dtype)


def _decoded(port, values):
    scale, zero_point = port.quantization or (1, 0)
    return (np.reshape(values, port.shape[1:]).astype(np.float32) - zero_point) * scale


def in_litert(path, samples):
    return run_litert(path.read_bytes(), [samples])[0][:, 0]


def in_xnnpack(path, samples):
    return run_litert(path.read_bytes(), [samples], accelerated=True)[0][:, 0]


def _each(path, samples, run):
    model = load(path)
    (x,), (y,) = model.inputs, model.outputs
    return np.stack([_decoded(y, run(_encoded(x, sample))) for sample in samples])


def in_micro(path, samples):
    runtime = require("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=1 << 20)

    def run(x):
        interpreter.reset()
        interpreter.set_input(x, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return _each(path, samples, run)


def onert_session(path):
    return require("onert").native.libnnfw_api_pybind.infer.nnfw_session(str(path), "cpu")


def in_onert(path, samples):
    """Through the bindings themselves, since their wrapper takes no integer inputs."""
    session = onert_session(path)
    config = require("onert").native.libnnfw_api_pybind.prepare_config
    session.set_prepare_config(config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()

    def run(x):
        session.set_input(0, x)
        session.run()
        return session.get_output(0)

    return _each(path, samples, run)
