"""`--quantize`: converting a float model and training it back to accuracy, checked in LiteRT."""

import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError, load
from onert_train.messages import Notifier
from onert_train.training.comparison import warn_of_quantization_loss
from tests.builders.flatbuffer_edits import (
    read_metadata_entries,
    read_operator_version,
    with_metadata,
)
from tests.builders.language_models import load_tiny_bundle, write_chats
from tests.graph.subgraph_models import composite_model, two_signatures, while_loop_rnn
from tests.number_types import convert_model
from tests.support import (
    SHARED,
    assert_close,
    blobs,
    cnn,
    dense,
    mlp,
    needs_shared,
    normal,
    require,
    run_litert,
    shared_model,
)
from tests.training.qat.helpers import CLASS_NAMES, X, Y, get_layer_types, predict_in_litert


@pytest.mark.parametrize(
    ("mode", "weight_type", "output_type"),
    [
        ("int8", "int8", "int8"),
        ("int8-weights", "int8", "float32"),
        ("float16", "float16", "float32"),
    ],
)
@pytest.mark.parametrize("has_labels", [False, True])
def test_quantized_model_matches_the_float_model(
    mode, weight_type, output_type, has_labels, float_path
):
    model = load(float_path)
    data = Data(X, CLASS_NAMES[Y] if has_labels else ())
    history = model.fit(data, Settings(quantize=mode, epochs=2))
    assert history.after.loss <= history.before.loss

    written = load(model.to_bytes())
    original = load(float_path)
    assert get_layer_types(written) == {(weight_type, output_type)}
    assert (written.inputs, written.outputs) == (original.inputs, original.outputs)
    assert zipfile.ZipFile(io.BytesIO(model.to_bytes())).read("labels.txt") == b"a\nb\nc\n"
    scores = predict_in_litert(written)
    assert np.mean(scores.argmax(1) == predict_in_litert(original).argmax(1)) > 0.97
    assert_close(written.predict(X)[0], scores, 0.03)


def test_tflite_micro_runs_a_large_quantized_model():
    runtime = require("tflite_micro.python.tflite_micro.runtime")
    x, _ = blobs(20, (600,))
    model = mlp((600, 500, 3))  # The quantizer would store these weights after the flatbuffer.
    float_size = len(model.to_bytes())
    model.fit(Data(x), Settings(quantize="int8", epochs=1))
    interpreter = runtime.Interpreter.from_bytes(model.to_bytes())
    for sample, expected in zip(x, model.predict(x)[0], strict=True):
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        np.testing.assert_allclose(interpreter.get_output(0)[0], expected, atol=3 / 256)
    assert len(model.to_bytes()) < 0.3 * float_size


def test_one_command_trains_new_classes_and_quantizes(cli, tmp_path):
    cnn(classes=7).save("m.tflite")
    np.savez("d.npz", x=X, y=CLASS_NAMES[Y])
    flags = "--num-classes", "auto", "--quantize", "int8", "--checkpoint-dir", "saved"
    out = cli("m.tflite", "--data", "d.npz", *flags, "-o", "m.tflite").out
    assert "The float model has accuracy" in out
    assert (tmp_path / "m.before.tflite").exists()

    model = load("m.tflite")
    assert np.mean(predict_in_litert(model).argmax(1) == Y) > 0.9
    assert model.labels == ["a", "b", "c"]
    assert get_layer_types(model) == {("int8", "int8")}
    cli("m.before.tflite", "--data", "d.npz", *flags, "-o", "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == model.to_bytes()


@pytest.mark.parametrize("make_model", [two_signatures, composite_model, while_loop_rnn])
def test_models_with_several_subgraphs_keep_working(make_model):
    model, original = make_model(), make_model()
    x = normal(32, *model.inputs[0].shape[1:])
    model.fit(Data(x), Settings(quantize="int8", epochs=1))
    assert model.signatures == original.signatures
    assert ("int8", "int8") in get_layer_types(model)
    assert_close(run_litert(model.to_bytes(), [x]), run_litert(original.to_bytes(), [x]), 0.05)
    for name in model.signatures:
        settings = Settings(signature=name)
        assert_close(model.predict(x, settings)[0], original.predict(x, settings)[0], 0.05)


@pytest.mark.parametrize(("mode", "max_size_ratio"), [("int8-weights", 0.3), ("float16", 0.55)])
def test_weight_only_quantization_shrinks_embeddings_and_needs_no_data(mode, max_size_ratio):
    b = GraphBuilder()
    embeddings = b.op("GATHER", normal(2000, 16), b.input((1, 4), np.int32))
    model = b.build(dense(b, b.op("MEAN", embeddings, [1]), 2), format="tflite")
    ids = np.arange(40).reshape(10, 4)
    float_size = len(model.to_bytes())
    float_outputs = predict_in_litert(model, ids)
    assert not model.fit(None, Settings(quantize=mode)).epochs
    assert len(model.to_bytes()) < max_size_ratio * float_size
    assert_close(predict_in_litert(model, ids), float_outputs, 0.03)


def test_float_bundle_gets_int8_weights(tmp_path):
    model = load_tiny_bundle(tmp_path)
    float_size = len(model.to_bytes())
    model.fit(write_chats(tmp_path / "c.jsonl"), Settings(quantize="int8-weights", epochs=2))
    assert len(model.to_bytes()) < 0.5 * float_size
    assert load(model.to_bytes()).generate("a") is not None


def test_impossible_conversions_are_refused():
    with pytest.raises(SettingsError, match="one-quantize"):
        cnn(format="circle").fit(Data(X), Settings(quantize="int8"))
    with pytest.raises(SettingsError, match="quantized already"):
        convert_model(cnn(), "int8", X).fit(Data(X), Settings(quantize="int8"))
    with pytest.raises(DataError, match="measures its ranges on samples"):
        cnn().fit(None, Settings(quantize="int8"))


def test_refused_run_leaves_the_model_in_float(float_path):
    model = load(float_path)
    with pytest.raises(SettingsError, match="exclude each other"):
        model.fit(Data(X, validation=Data(X)), Settings(quantize="int8", validation_split=0.2))
    assert model.to_bytes() == float_path.read_bytes()


def test_dequantized_model_can_be_quantized_again(float_path):
    model = convert_model(load(float_path), "uint8", X)
    model.dequantize()
    model.fit(Data(X), Settings(quantize="int8", epochs=1))
    assert np.mean(predict_in_litert(model).argmax(1) == Y) > 0.9
    assert get_layer_types(model) == {("int8", "int8")}


def test_small_positive_score_survives_beside_very_negative_scores():
    b = GraphBuilder()
    weights = [[0.0] * 6, [-99] * 6]
    model = b.build(b.op("FULLY_CONNECTED", b.input((1, 6)), weights, [0.5, 0]), format="tflite")
    x = np.abs(normal(200, 6)) ** 4
    model.fit(Data(x), Settings(quantize="int8", epochs=0))
    assert predict_in_litert(model, x)[:, 0] == pytest.approx(0.5, abs=0.01)


@needs_shared
def test_spectrogram_of_an_audio_model_stays_in_float():
    model = load(shared_model("yamnet"))
    model.dequantize()
    paths = sorted(SHARED.glob("data/esc10/val/*/*"))[::4]
    x = np.array([require("soundfile").read(path, 15600)[0] for path in paths])
    (float_scores,) = model.predict(x)
    history = model.fit(Data(x), Settings(quantize="int8", epochs=0))
    agreement = np.mean(predict_in_litert(model, x).argmax(1) == float_scores.argmax(1))
    assert agreement >= 0.7
    assert history.after.metrics["agreement"] == pytest.approx(agreement, abs=0.16)


def make_evaluation(accuracy=None, metrics=None):
    return SimpleNamespace(accuracy=accuracy, metrics=metrics)


@pytest.mark.parametrize(
    ("quantized", "float_source", "message"),
    [
        (make_evaluation(0.63), make_evaluation(1.0), "accuracy 63.0%, and the float model 100.0%"),
        (make_evaluation(0.99), make_evaluation(1.0), None),
        (make_evaluation(metrics={"agreement": 0.63}), None, "for only 63.0%"),
    ],
)
def test_clear_loss_against_the_float_model_gives_a_warning(quantized, float_source, message):
    warnings = []
    task = SimpleNamespace(recovers_precision=True)
    warn_of_quantization_loss(task, quantized, float_source, Notifier(warnings.append))
    if message is None:
        assert not warnings
    else:
        (warning,) = warnings
        assert message in warning


def test_small_dataset_gets_enough_epochs_to_recover():
    history = mlp((6, 64, 64, 3)).fit(Data(*blobs(20)), Settings(quantize="int8"))
    assert len(history.epochs) == 60


def test_litert_loads_a_quantized_graph_that_has_an_unused_layer():
    require("litert_quantizer")
    b = GraphBuilder()
    hidden = dense(b, b.input((1, 6)), 8, activation="RELU")
    dense(b, hidden, 4, seed=5)
    model = b.build(dense(b, hidden, 3, seed=1), format="tflite")
    x, _ = blobs()
    (expected,) = model.predict(x)
    model.fit(Data(x), Settings(quantize="int8", epochs=0))
    assert_close(run_litert(model.to_bytes(), [x])[0][:, 0], expected, 0.05)


def test_quantizing_raises_the_operators_versions_and_the_minimum_runtime():
    require("litert_quantizer")
    model = with_metadata(cnn(), min_runtime_version=b"1.5.0".ljust(16, b"\0"))
    model.fit(Data(blobs(shape=(12, 12, 3))[0]), Settings(quantize="int8", epochs=0))
    # As TensorFlow's converter writes them for int8.
    versions = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "ADD": 2, "SOFTMAX": 2, "MAX_POOL_2D": 2}
    assert {name: read_operator_version(model, name) for name in versions} == versions
    assert read_operator_version(model, "FULLY_CONNECTED") >= 4
    minimum = read_metadata_entries(model)["min_runtime_version"].rstrip(b"\0")
    assert list(map(int, minimum.split(b"."))) >= [1, 14, 0]


def test_a_run_with_a_new_head_resumes_with_more_epochs(tmp_path):
    require("litert_quantizer")
    data = Data(*blobs(classes=4))
    options = {"num_classes": "auto", "quantize": "int8", "checkpoint_dir": str(tmp_path)}
    for epochs in 2, 3:
        history = mlp().fit(data, Settings(epochs=epochs, **options))
        assert len(history.epochs) == epochs


def test_freeze_counts_the_operators_of_the_float_model():
    plain, trained = mlp(), mlp()
    data = Data(*blobs())
    plain.fit(data, quantize="int8", epochs=0)
    trained.fit(data, quantize="int8", freeze=["0"], learning_rate=0.05, epochs=3)
    first, *_, last = [name for name, values in plain.weights().items() if values.ndim == 2]
    assert np.array_equal(plain.weights()[first], trained.weights()[first])
    assert not np.array_equal(plain.weights()[last], trained.weights()[last])
