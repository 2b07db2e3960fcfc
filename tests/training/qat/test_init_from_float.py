"""Diagnosing and repairing a badly quantized model with the help of its float source model."""

import numpy as np

from onert_train import Data, Settings, load
from tests.number_types import convert_model
from tests.support import blobs, mlp
from tests.training.qat.helpers import predict_in_litert


def write_badly_quantized_pair(folder):
    """Write float.tflite and quantized.tflite, and return their training data.

    An input that is always zero has huge weights. They set the first layer's per-tensor scale, so
    its other weights round to almost nothing.
    """
    x, y = blobs(200, (16,), 6)
    x[:, 0] = 0
    model = mlp((16, 24, 6))
    model.fit(Data(x, y), Settings(epochs=20, learning_rate=0.01))
    name, weights = next((n, w) for n, w in model.weights().items() if w.shape == (24, 16))
    weights[:, 0] = 1000
    model.set_weights({name: weights})
    model.save(folder / "float.tflite")
    convert_model(model, "uint8", x).save(folder / "quantized.tflite")
    return x, y


def test_float_source_restores_weights_lost_to_a_per_tensor_scale(tmp_path):
    x, y = write_badly_quantized_pair(tmp_path)
    model = load(tmp_path / "quantized.tflite")
    assert np.mean(predict_in_litert(model, x).argmax(1) == y) < 0.7

    history = model.fit(Data(x), Settings(teacher=tmp_path / "float.tflite", epochs=1))
    float_classes = predict_in_litert(load(tmp_path / "float.tflite"), x).argmax(1)
    assert np.mean(predict_in_litert(model, x).argmax(1) == float_classes) > 0.98
    assert history.before.loss > 100 * history.after.loss
    assert model.inputs == load(tmp_path / "quantized.tflite").inputs


def test_check_marks_the_layer_where_the_error_grows_most(cli, tmp_path):
    x, _ = write_badly_quantized_pair(tmp_path)
    np.save("x.npy", x)
    check = "check", "quantized.tflite", "--teacher"
    out = cli(*check, "float.tflite", "--data", "x.npy").out
    (marked_line,) = (line for line in out.splitlines() if "grows most" in line)
    assert marked_line.startswith("@0_FullyConnected")
    error_percent = float(marked_line.split()[2].removesuffix("%"))
    assert error_percent > 50

    assert "random" in cli(*check, "float.tflite").out
    mlp((16, 6)).save("other.tflite")
    assert "other inputs or" in cli(*check, "other.tflite", status=1).err
