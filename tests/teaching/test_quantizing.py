"""Converted files, ranges that follow, and what a float twin gives back. LiteRT judges."""

import io
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, SettingsError, load
from onert_train.edits.requantize import regridded
from onert_train.edits.twins import layers_of
from onert_train.graph.ranges import quantized_bounds
from onert_train.graph.storage import holding, real_values
from onert_train.training import ranging
from onert_train.training.comparison import shortfall
from tests.deployed.subgraphs import composed, recurrent, two_signatures
from tests.faults.number_types import converted, from_graph, graph_of, grid
from tests.language import models as language
from tests.support import (
    SHARED,
    Recorder,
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

require("litert_quantizer")
X, Y = blobs(96, (12, 12, 3))
NAMES = np.array(["a", "b", "c"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = cnn()
    model.fit(Data(X, NAMES[Y]), Settings(epochs=15, learning_rate=0.01))
    model.save(path := tmp_path_factory.mktemp("float") / "m.tflite")
    return path


def in_litert(model, x=X):
    return run_litert(model.to_bytes(), [x], accelerated=True)[0][:, 0]


def types_of(model):
    graph = graph_of(model)
    return {(graph.tensors[own.weights].type_name, graph.tensors[own.output].type_name)
            for own in layers_of(graph)}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "types"),
    [("int8", "int8 int8"), ("int8-weights", "int8 float32"), ("float16", "float16 float32")],
)
@pytest.mark.parametrize("has_labels", [False, True])
def test_the_small_file_does_what_the_float_one_does(kind, types, has_labels, source):
    model, data = load(source), Data(X, NAMES[Y] if has_labels else ())
    history = model.fit(data, Settings(quantize=kind, epochs=2))
    written = load(model.to_bytes())
    assert types_of(written) == {tuple(types.split())}
    assert (written.inputs, written.outputs) == (load(source).inputs, load(source).outputs)
    assert zipfile.ZipFile(io.BytesIO(model.to_bytes())).read("labels.txt") == b"a\nb\nc\n"
    assert np.mean(in_litert(written).argmax(1) == in_litert(load(source)).argmax(1)) > 0.97
    assert_close(written.predict(X)[0], in_litert(written), 0.03)
    assert history.after.loss <= history.before.loss


def test_tflite_micro_runs_a_large_result():
    runtime, (x, _) = require("tflite_micro.python.tflite_micro.runtime"), blobs(20, (600,))
    model = mlp((600, 500, 3))  # The quantizer would put its weights behind the flatbuffer.
    size = len(model.to_bytes())
    model.fit(Data(x), Settings(quantize="int8", epochs=1))
    micro = runtime.Interpreter.from_bytes(model.to_bytes())
    for sample, ours in zip(x, model.predict(x)[0], strict=True):
        micro.set_input(sample[None], 0)
        micro.invoke()
        np.testing.assert_allclose(micro.get_output(0)[0], ours, atol=3 / 256)
    assert len(model.to_bytes()) < 0.3 * size


def test_one_command_learns_new_classes_and_ships_them(cli, tmp_path):
    cnn(classes=7).save("m.tflite")
    np.savez("d.npz", x=X, y=NAMES[Y])
    flags = "--num-classes", "auto", "--quantize", "int8", "--checkpoint-dir", "saved"
    out = cli("m.tflite", "--data", "d.npz", *flags, "-o", "m.tflite").out
    assert "The float model has accuracy" in out and (tmp_path / "m.before.tflite").exists()
    model = load("m.tflite")
    assert np.mean(in_litert(model).argmax(1) == Y) > 0.9 and model.labels == ["a", "b", "c"]
    assert types_of(model) == {("int8", "int8")}
    cli("m.before.tflite", "--data", "d.npz", *flags, "-o", "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == model.to_bytes()


@pytest.mark.parametrize("make", [two_signatures, composed, recurrent])
def test_several_subgraphs_keep_working(make):
    model, x = make(), normal(32, *make().inputs[0].shape[1:])
    model.fit(Data(x), Settings(quantize="int8", epochs=1))
    assert model.signatures == make().signatures and ("int8", "int8") in types_of(model)
    assert_close(run_litert(model.to_bytes(), [x]), run_litert(make().to_bytes(), [x]), 0.05)
    for name in model.signatures:
        ours, theirs = (own.predict(x, Settings(signature=name)) for own in (model, make()))
        assert_close(ours[0], theirs[0], 0.05)


@pytest.mark.parametrize(("kind", "share"), [("int8-weights", 0.3), ("float16", 0.55)])
def test_an_embedding_shrinks_too_and_needs_no_data(kind, share):
    b, ids = GraphBuilder(), np.arange(40).reshape(10, 4)
    rows = b.op("GATHER", normal(2000, 16), b.input((1, 4), np.int32))
    model = b.build(dense(b, b.op("MEAN", rows, [1]), 2), format="tflite")
    size, before = len(model.to_bytes()), in_litert(model, ids)
    assert not model.fit(None, Settings(quantize=kind)).epochs
    assert len(model.to_bytes()) < share * size
    assert_close(in_litert(model, ids), before, 0.03)


def test_a_float_bundle_gets_int8_weights(tmp_path):
    model, data = language.bundle(tmp_path), language.write_chats(tmp_path / "c.jsonl")
    size = len(model.to_bytes())
    model.fit(data, Settings(quantize="int8-weights", epochs=2))
    assert len(model.to_bytes()) < 0.5 * size and load(model.to_bytes()).generate("a") is not None


def test_what_cannot_be_converted_is_refused(source):
    with pytest.raises(SettingsError, match="one-quantize"):
        cnn(format="circle").fit(Data(X), Settings(quantize="int8"))
    with pytest.raises(SettingsError, match="quantized already"):
        converted(cnn(), "int8", X).fit(Data(X), Settings(quantize="int8"))
    with pytest.raises(DataError, match="measures its ranges on samples"):
        cnn().fit(None, Settings(quantize="int8"))


def crushed(folder):
    """A float model, and its twin, where the huge weights of a dead input decide the one scale."""
    x, y = blobs(200, (16,), 6)
    x[:, 0] = 0
    model = mlp((16, 24, 6))
    model.fit(Data(x, y), Settings(epochs=20, learning_rate=0.01))
    name, weights = next((n, w) for n, w in model.weights().items() if w.shape == (24, 16))
    weights[:, 0] = 1000
    model.set_weights({name: weights})
    model.save(folder / "float.tflite")
    converted(model, "uint8", x).save(folder / "twin.tflite")
    return x, y


def test_a_twin_gives_back_what_one_scale_has_crushed(tmp_path):
    x, y = crushed(tmp_path)
    model, settings = load(tmp_path / "twin.tflite"), Settings(teacher=tmp_path / "float.tflite")
    assert np.mean(in_litert(model, x).argmax(1) == y) < 0.7
    history = model.fit(Data(x), replace(settings, epochs=1))
    wanted = in_litert(load(settings.teacher), x).argmax(1)
    assert np.mean(in_litert(model, x).argmax(1) == wanted) > 0.98
    assert history.before.loss > 100 * history.after.loss
    assert model.inputs == load(tmp_path / "twin.tflite").inputs


def test_check_shows_the_layer_where_a_twin_departs(cli, tmp_path):
    np.save("x.npy", crushed(tmp_path)[0])
    out = cli("check", "twin.tflite", "--teacher", "float.tflite", "--data", "x.npy").out
    (marked,) = (line for line in out.splitlines() if "grows most" in line)
    assert marked.startswith("@0_FullyConnected") and float(marked.split()[2][:-1]) > 50
    assert "random" in cli("check", "twin.tflite", "--teacher", "float.tflite").out
    mlp((16, 6)).save("other.tflite")
    assert (
        "other inputs or" in cli("check", "twin.tflite", "--teacher", "other.tflite", status=1).err
    )


def with_inner_ranges(model, factor):
    graph = graph_of(model)
    inner = {
        own.output: graph.tensors[own.output].quantization for own in list(layers_of(graph))[:-1]
    }
    grids = {i: (q.scale.item() * factor, q.zero_point.item()) for i, q in inner.items()}
    return from_graph(regridded(graph, grids)), list(inner)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
@pytest.mark.parametrize("factor", [1 / 30, 60])
def test_inner_ranges_follow_the_training(kind, factor, monkeypatch):
    x = normal(400, 6)
    y, losses = np.abs(x) @ normal(6, 2), []
    for own, moments in (1, ()), (factor, ()), (factor, ranging._MOMENTS):
        monkeypatch.setattr(ranging, "_MOMENTS", moments)
        model, (index,) = with_inner_ranges(converted(mlp((6, 32, 2), None), kind, x), own)
        before, ports = quantized_bounds(graph_of(model).tensors[index]), model.inputs
        history = model.fit(Data(x, y), Settings(epochs=20, learning_rate=0.01))
        losses.append(np.mean((in_litert(model, x) - y) ** 2))
    after = quantized_bounds(graph_of(model).tensors[index])
    assert after.low == before.low == 0 and 0.1 < after.high / before.high * factor < 10
    fitting, fixed, following = losses
    assert following - fitting < (fixed - fitting) / 3 > 0 and model.inputs == ports
    assert history.after.loss == pytest.approx(following, rel=0.03)


def test_a_relu6_that_only_a_range_holds_stays():
    b, x = GraphBuilder(), normal(200, 6) * 20
    model = b.build(dense(b, dense(b, b.input((1, 6)), 16, activation="RELU6"), 2), format="tflite")
    model = converted(model, "uint8", x)
    model.fit(Data(x, x[:, :2]), Settings(epochs=5, learning_rate=0.01))
    hidden = graph_of(model).tensors[next(layers_of(graph_of(model))).output]
    assert quantized_bounds(hidden).high == pytest.approx(6, abs=0.01)


def test_moved_ranges_resume_to_the_same_bytes(tmp_path):
    x, y = blobs(200)
    start, _ = with_inner_ranges(converted(mlp(), "int8", x), 0.1)
    settings = Settings(epochs=5, keep_best=True)
    (whole := start.copy()).fit(Data(x, y), settings)
    settings = replace(settings, checkpoint_dir=str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        start.copy().fit(Data(x, y), settings, Recorder(stop_after=10))
    (resumed := start.copy()).fit(Data(x, y), settings)
    assert resumed.to_bytes() == whole.to_bytes()


@pytest.mark.parametrize("kind", ["uint8", "int16"])
def test_the_conventions_of_one_quantize_train(kind, source):
    """uint8 has a scale and a zero point for each filter; int16 has weights of 16 bits."""
    graph, tensors = graph_of(converted(load(source), kind, X, "circle")), {}
    for layer, twin in zip(layers_of(graph), layers_of(graph_of(load(source))), strict=True):
        values, bias = (real_values(graph_of(load(source)).tensors[i]) for i in twin[2:])
        axis = 3 * (layer.operation.kind == "DEPTHWISE_CONV_2D")
        filters = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        low, high = filters.min(1, initial=0), filters.max(1, initial=0)
        scales = (high - low) / 255 if kind == "uint8" else np.maximum(-low, high) / 32767
        own = grid(scales, np.rint(-low / scales) * (kind == "uint8"), axis)
        plain = replace(graph.tensors[layer.weights], data=None, dtype=np.dtype(kind))
        tensors[layer.weights] = holding(plain, values, own)
        step = graph.tensors[layer.data].quantization.scale
        tensors[layer.bias] = holding(graph.tensors[layer.bias], bias, grid(scales * step))
    model = from_graph(graph.edited(tensors), "circle")
    assert model.evaluate(Data(X), Settings(teacher=source)).metrics["agreement"] > 0.97
    history = model.fit(Data(X, (Y + 1) % 3), Settings(epochs=30, learning_rate=0.01))
    written = load(model.to_bytes())
    assert written.evaluate(Data(X, (Y + 1) % 3)).accuracy == history.final.accuracy > 0.9
    assert types_of(written) == {(kind, kind)}
    for layer in layers_of(graph := graph_of(written)):
        data, weights, bias = (graph.tensors[i].quantization for i in layer[1:])
        np.testing.assert_allclose(bias.scale, data.scale * weights.scale, rtol=1e-6)
        assert weights.zero_point.any() == (kind == "uint8")


def test_a_range_that_a_relu_shares_with_a_linear_layer_keeps_both_sides():
    b, x = GraphBuilder(), normal(100, 6)
    given = b.input((1, 6))
    both = b.op(
        "CONCATENATION", dense(b, given, 8, 1, activation="RELU"), dense(b, given, 8), axis=1
    )
    model = b.build(dense(b, both, 2), format="tflite")
    (y,) = model.predict(x)
    model.fit(Data(x), Settings(quantize="int8", epochs=0))
    assert model.fit(Data(x, y), Settings(epochs=10, learning_rate=0)).after.loss < 0.002


def test_a_refused_run_leaves_the_model_in_float(source):
    model, data = load(source), Data(X, validation=Data(X))
    with pytest.raises(SettingsError, match="exclude each other"):
        model.fit(data, Settings(quantize="int8", validation_split=0.2))
    assert model.to_bytes() == source.read_bytes()


def test_a_dequantized_model_is_converted_anew(source):
    (model := converted(load(source), "uint8", X)).dequantize()
    model.fit(Data(X), Settings(quantize="int8", epochs=1))
    assert np.mean(in_litert(model).argmax(1) == Y) > 0.9 and types_of(model) == {("int8", "int8")}


def test_scores_that_reach_far_below_zero_keep_their_sign():
    b, x = GraphBuilder(), np.abs(normal(200, 6)) ** 4
    model = b.build(
        b.op("FULLY_CONNECTED", b.input((1, 6)), [[0, 0, 0, 0, 0, 0.0], [-99] * 6], [0.5, 0]),
        format="tflite",
    )
    model.fit(Data(x), Settings(quantize="int8", epochs=0))
    assert in_litert(model, x)[:, 0] == pytest.approx(0.5, abs=0.01)


@needs_shared
def test_a_sound_model_s_spectrum_stays_in_float():
    (model := load(shared_model("yamnet"))).dequantize()
    paths = sorted(SHARED.glob("data/esc10/val/*/*"))[::4]
    x = np.array([require("soundfile").read(path, 15600)[0] for path in paths])
    (before,) = model.predict(x)
    history = model.fit(Data(x), Settings(quantize="int8", epochs=0))
    after = run_litert(model.to_bytes(), [x], accelerated=True)[0][:, 0]
    assert (agreement := np.mean(after.argmax(1) == before.argmax(1))) >= 0.7
    assert history.after.metrics["agreement"] == pytest.approx(agreement, abs=0.16)


@pytest.mark.parametrize(
    ("ours", "twins", "words"),
    [
        ({"accuracy": 0.63}, {"accuracy": 1.0}, "accuracy 63.0%, and its float twin 100.0%"),
        ({"accuracy": 0.99}, {"accuracy": 1.0}, None),
        ({"metrics": {"agreement": 0.63}}, None, "for only 63.0%"),
    ],
)
def test_a_file_that_stays_behind_its_twin_is_announced(ours, twins, words):
    after, twin = (
        o and SimpleNamespace(**{"accuracy": None, "metrics": None} | o) for o in (ours, twins)
    )
    said = shortfall(SimpleNamespace(task=SimpleNamespace(recovers=True)), after, twin)
    assert words in said if words else said is None


def test_few_samples_get_enough_steps_to_catch_up():
    require("litert_quantizer")
    history = mlp((6, 64, 64, 3)).fit(Data(*blobs(20)), Settings(quantize="int8"))
    assert len(history.epochs) == 60
