"""`--io-type` and `--per-tensor`."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings, SettingsError, load
from tests.builders.reference_runtimes import predict_with_micro, predict_with_onert
from tests.builders.trained_classifiers import write_flower_folders
from tests.number_types import convert_model, graph_of
from tests.support import (
    Recorder,
    assert_close,
    cnn,
    dense,
    needs_shared,
    normal,
    run_litert,
    shared_model,
)

X = normal(32, 12, 12, 3)


def list_types(model):
    return {tensor.type_name for tensor in graph_of(model).tensors}


@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_a_converted_model_has_no_float_tensor_and_runs_in_tflite_micro(io_type, tmp_path):
    model = cnn()
    expected = model.predict(X)[0]
    model.fit(Data(X), Settings(quantize="int8", io_type=io_type, epochs=1))
    assert "float32" not in list_types(model)
    assert [(t.name, t.dtype) for t in model.inputs + model.outputs] == [
        ("image", io_type),
        ("y", io_type),
    ]
    model.save(tmp_path / "m.tflite")
    assert_close(predict_with_micro(tmp_path / "m.tflite", X), expected, 0.03)


@pytest.mark.parametrize("old", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("new", ["float32", "int8", "uint8"])
def test_a_quantized_model_gives_the_same_values_in_any_type(old, new):
    kind = "int8" if old == "float32" else old
    model = convert_model(cnn(), kind, X, float_io=old == "float32")
    expected = run_litert(model.to_bytes(), [X])
    model.fit(Data(X), Settings(io_type=new, epochs=0))
    assert {tensor.dtype for tensor in model.inputs + model.outputs} == {np.dtype(new)}
    assert_close(run_litert(model.to_bytes(), [X]), expected, 1e-6)


def test_a_float_input_takes_images_as_the_quantized_one_did(tmp_path):
    photos = write_flower_folders(tmp_path, ["rose"], per_class=3) / "rose"
    model = convert_model(cnn(), "uint8", X)
    expected = model.predict(photos)[0]
    model.fit(photos, Settings(io_type="float32", epochs=0))
    assert_close(load(model.to_bytes()).predict(photos)[0], expected)


def test_a_circle_file_gets_integer_inputs_that_onert_takes(tmp_path):
    model = convert_model(cnn(), "uint8", X, format="circle", float_io=True)
    expected = model.predict(X)[0]
    model.fit(Data(X), Settings(io_type="uint8", epochs=0))
    model.save(tmp_path / "m.circle")
    assert "float32" not in list_types(model)
    assert_close(predict_with_onert(tmp_path / "m.circle", X), expected, 0.03)


def test_a_float_operator_is_refused_before_training():
    b = GraphBuilder()
    model = b.build(dense(b, b.op("SIN", dense(b, b.input((1, 4)), 8)), 3), format="tflite")
    recorder = Recorder()
    settings = Settings(num_classes=2, quantize="int8", io_type="int8")
    with pytest.raises(ModelError, match=r"cannot run in 8 bits: .*Sin"):
        model.fit(Data(normal(16, 4), np.arange(16) % 2), settings, recorder)
    assert recorder.steps == 0


def test_a_float_model_needs_quantize():
    with pytest.raises(SettingsError, match="give --quantize int8"):
        cnn().fit(Data(X), Settings(io_type="int8"))


@pytest.mark.parametrize("per_tensor", [False, True])
def test_per_tensor_gives_each_tensor_one_scale(per_tensor):
    model = cnn()
    model.fit(Data(X), Settings(quantize="int8", per_tensor=per_tensor, epochs=1))
    scales = [t.quantization.scale.size for t in graph_of(model).tensors if t.quantization]
    assert (max(scales) == 1) == per_tensor
    assert_close(run_litert(model.to_bytes(), [X])[0][:, 0], cnn().predict(X)[0], 0.03)


@needs_shared
@pytest.mark.parametrize("name", ["keras_conv1d", "keras_squeeze_excite", "keras_cnn_flatten"])
def test_a_keras_model_runs_on_integers_alone(name):
    model = load(shared_model(name))
    x = normal(32, *model.inputs[0].shape[1:])
    history = model.fit(Data(x), Settings(quantize="int8", io_type="int8", epochs=0))
    assert "float32" not in list_types(model)
    report = model.check_target("tflite-micro")
    assert not report.unsupported
    assert history.costs_after.arena == pytest.approx(report.arena, rel=0.1)
