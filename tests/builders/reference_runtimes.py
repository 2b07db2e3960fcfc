"""Run a model file with one input and one output in LiteRT, XNNPACK, tflite-micro or onert.

Samples and outputs are real values: the functions quantize and dequantize them where needed.
"""

import numpy as np

from onert_train import load
from tests.support import require, run_litert


def _quantize_input(tensor, values):
    if tensor.quantization:
        scale, zero_point = tensor.quantization
        limits = np.iinfo(tensor.dtype)
        values = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
    return np.ascontiguousarray(np.reshape(values, tensor.shape), tensor.dtype)


def _dequantize_output(tensor, values):
    scale, zero_point = tensor.quantization or (1, 0)
    return (np.reshape(values, tensor.shape[1:]).astype(np.float32) - zero_point) * scale


def _run_samples(path, samples, invoke):
    """Call `invoke` on each sample in the file's own types, and stack the outputs."""
    model = load(path)
    (input_tensor,) = model.inputs
    (output_tensor,) = model.outputs
    outputs = []
    for sample in samples:
        output = invoke(_quantize_input(input_tensor, sample))
        outputs.append(_dequantize_output(output_tensor, output))
    return np.stack(outputs)


def predict_with_litert(path, samples):
    """Return the outputs of LiteRT's builtin kernels."""
    return run_litert(path.read_bytes(), [samples])[0][:, 0]


def predict_with_xnnpack(path, samples):
    """Return the outputs of LiteRT with its default delegate, XNNPACK."""
    return run_litert(path.read_bytes(), [samples], accelerated=True)[0][:, 0]


def predict_with_micro(path, samples):
    """Return the outputs of tflite-micro, which is reset before each sample."""
    runtime = require("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=1 << 20)

    def invoke(x):
        interpreter.reset()
        interpreter.set_input(x, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return _run_samples(path, samples, invoke)


def open_onert_session(path):
    """Open the file with onert's low-level bindings, whose wrapper takes no integer inputs."""
    return require("onert").native.libnnfw_api_pybind.infer.nnfw_session(str(path), "cpu")


def predict_with_onert(path, samples):
    """Return the outputs of onert's CPU backend."""
    session = open_onert_session(path)
    config = require("onert").native.libnnfw_api_pybind.prepare_config
    session.set_prepare_config(config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()

    def invoke(x):
        session.set_input(0, x)
        session.run()
        return session.get_output(0)

    return _run_samples(path, samples, invoke)
