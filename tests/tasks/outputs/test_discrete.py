"""Training models that have non-differentiable operators, at their outputs or between layers."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, ModelError, Settings
from tests.graph.op_table import postprocess_row
from tests.number_types import convert_model, graph_of
from tests.support import Recorder, blobs, changed, constants, dense, normal, run_litert

X, Y = blobs(120)
ONE_EPOCH = Settings(epochs=1, batch_size=2, learning_rate=0.01)
SETTINGS = Settings(epochs=25, learning_rate=0.05)

# In these networks, the layers that a gradient can reach have names that begin with "learns".


def gather_at_argmax(b, scores, values):
    return b.op("GATHER", values, b.op("ARG_MAX", scores, [1], output_type=2), axis=1)


def pose_network(b, x):
    """Like MoveNet: heads that only select positions alternate with heads that give values."""
    features = dense(b, x, 4, name="learns/backbone")
    keypoints = []
    for i in range(3):
        scores = dense(b, dense(b, features, 4, 10 + i), 4, 20 + i)
        values = dense(b, features, 4, 30 + i, name=f"learns/{i}")
        keypoints.append(gather_at_argmax(b, scores, values))
    return b.op("CONCATENATION", *keypoints, axis=1)


def tied_bias_network(b, x):
    """A layer that only feeds an argmax shares its bias with a layer that has a gradient."""
    bias = b.constant(normal(4))
    scores = b.op("FULLY_CONNECTED", x, normal(4, 4), bias)
    values = b.op("FULLY_CONNECTED", x, normal(4, 4, seed=1), bias)
    values = dense(b, values, 4, name="learns/a")
    return dense(b, gather_at_argmax(b, scores, values), 2, name="learns/b")


def masking_network(b, x):
    """A comparison and a floor block the gradient to all layers but the last."""
    mask = b.op("CAST", b.op("GREATER", x, dense(b, x, 4)), dtype=np.float32)
    rounded = b.op("FLOOR", dense(b, dense(b, mask, 4, 1), 4, 2))
    return dense(b, b.op("ADD", rounded, x), 2, 3, name="learns/last")


def build_model(network, dtype="float32"):
    b = GraphBuilder()
    return convert_model(b.build(network(b, b.input((1, 4)))), dtype, None)


@pytest.mark.parametrize(
    "settings", [{}, {"train_bias_only": True}, {"lora_rank": 1}, {"add_bias": True}], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("network", [pose_network, masking_network])
def test_layers_with_a_gradient_train_and_the_rest_are_frozen_with_a_note(network, dtype, settings):
    model = build_model(network, dtype)
    before = constants(model)
    graph = graph_of(model)
    recorder = Recorder()
    model.fit(None, replace(ONE_EPOCH, weight_decay=0.5, **settings), recorder)
    assert recorder.said("No gradient passes")
    assert recorder.said("stay frozen")

    trained_ops = [op for i in changed(before, model) for op, _ in graph.consumers[i]]
    if dtype == "float16":  # The weights reach their layers through Dequantize operators.
        trained_ops = [graph.consumers[op.outputs[0]][0][0] for op in trained_ops]
    expected = {tensor.name for tensor in graph.tensors if tensor.name.startswith("learns")}
    assert {graph.tensors[op.outputs[0]].name for op in trained_ops} == expected


def test_bias_shared_with_a_layer_without_a_gradient_still_trains():
    history = build_model(tied_bias_network).fit(None, ONE_EPOCH)
    assert history.info.trained_parameters == 16 + 4 + 20 + 4


def test_error_without_any_gradient_suggests_a_working_loss_at():
    model = build_model(lambda b, x: gather_at_argmax(b, dense(b, x, 4), x))
    with pytest.raises(ModelError, match="no gradient passes @1_ArgMinMax") as error:
        model.fit(Data(normal(4, 4), normal(4)), ONE_EPOCH)
    suggested_tensor = re.search(r"--loss-at (\d+)", str(error.value))[1]
    before = constants(model)
    model.fit(None, replace(ONE_EPOCH, loss_at=suggested_tensor))
    assert changed(before, model)


CLASS_INDEX_OUTPUTS = {
    "argmax": lambda b, logits: b.op("ARG_MAX", logits, [1], output_type=2),
    "argmin": lambda b, logits: b.op("ARG_MIN", logits, [1], output_type=2),
    "cast softmax": lambda b, logits: b.op(
        "CAST", b.op("ARG_MAX", b.op("SOFTMAX", logits), [-1], output_type=2), dtype=np.float32
    ),
    "top two": lambda b, logits: b.multi_op("TOPK_V2", 2, logits, np.array(2, np.int32))[1],
}
BINARY_OUTPUTS = {
    "above": lambda b, logit: b.op("GREATER", logit, np.float32([3])),
    "below": lambda b, logit: b.op("LESS_EQUAL", logit, np.float32([-1])),
    "swapped": lambda b, logit: b.op("GREATER", np.float32([1]), logit),
    "probability": lambda b, logit: b.op("GREATER", b.op("LOGISTIC", logit), np.float32([0.9])),
    "rounded": lambda b, logit: b.op("ROUND", b.op("LOGISTIC", logit)),
}


def make_discrete_model(add_output, units):
    """Return one dense layer followed by the operators that `add_output` adds."""
    b = GraphBuilder()
    return b.build(add_output(b, dense(b, b.input((1, 6)), units)), format="tflite")


def predict_in_litert(model):
    return run_litert(model.to_bytes(), [X])[0].reshape(len(X), -1)[:, 0]


@pytest.mark.parametrize("name", [*CLASS_INDEX_OUTPUTS, *BINARY_OUTPUTS])
def test_discrete_output_learns_and_accuracy_matches_litert(name):
    if name in CLASS_INDEX_OUTPUTS:
        model = make_discrete_model(CLASS_INDEX_OUTPUTS[name], 3)
        y = Y
    else:
        model = make_discrete_model(BINARY_OUTPUTS[name], 1)
        y = Y == 1
    assert model.check() < 1e-4
    assert model.check(Data(X, y)) < 1e-4
    for settings in replace(SETTINGS, epochs=1), SETTINGS:
        accuracy_before = np.mean(predict_in_litert(model) == y)
        history = model.fit(Data(X, y), settings)
        assert history.before.accuracy == pytest.approx(accuracy_before)
        assert history.after.accuracy == pytest.approx(np.mean(predict_in_litert(model) == y))
    assert history.after.accuracy > 0.9


def test_ties_in_quantized_probabilities_are_broken_as_at_inference():
    b = GraphBuilder()
    logits = b.op("FULLY_CONNECTED", b.input((1, 6)), normal(3, 6) / 300, np.zeros(3, np.float32))
    probabilities = b.op("SOFTMAX", logits)
    quantized = graph_of(convert_model(b.build(probabilities, format="tflite"), "int8", X))
    b._tensors = list(quantized.tensors)
    model = b.build(b.op("ARG_MAX", probabilities, [1], output_type=2), format="tflite")
    y = model.predict(X)[0]
    float_classes = (X @ normal(3, 6).T).argmax(1)
    assert np.mean(y != float_classes) > 0.1
    assert model.evaluate(Data(X, y)).accuracy == 1


@pytest.mark.parametrize("kind", ["ROUND", "FLOOR", "CEIL", "CAST"])
def test_integer_output_learns_and_loss_matches_litert(kind):
    options = {"dtype": np.int32} if kind == "CAST" else {}
    model = make_discrete_model(lambda b, x: b.op(kind, x, **options), 1)
    y = np.rint(X @ normal(6) + 12)
    history = model.fit(Data(X, y), Settings(epochs=150, schedule="cosine", learning_rate=0.3))
    assert history.after.loss == pytest.approx(np.mean((predict_in_litert(model) - y) ** 2))
    assert history.after.loss < 0.2


def test_per_pixel_argmax_learns_with_a_new_head():
    b = GraphBuilder()
    logits = b.op("CONV_2D", b.input((1, 4, 5, 6)), normal(2, 1, 1, 6), normal(2))
    model = b.build(b.op("ARG_MAX", logits, [3], output_type=2), format="tflite")
    x, y = X.reshape(6, 4, 5, 6), Y.reshape(6, 4, 5)
    history = model.fit(Data(x, y), replace(SETTINGS, num_classes="auto", epochs=60))
    accuracy = np.mean(run_litert(model.to_bytes(), [x])[0][:, 0] == y)
    assert history.after.accuracy == pytest.approx(accuracy)
    assert accuracy > 0.9


def test_frozen_outputs_keep_their_metrics_when_backbone_features_are_cached():
    b = GraphBuilder()
    features = dense(b, dense(b, b.input((1, 6)), 300), 8)
    probabilities = b.op("SOFTMAX", dense(b, features, 3, 1))
    index = b.op("ARG_MAX", dense(b, features, 3, 2), [1])
    model = b.build(probabilities, index, dense(b, features, 3, 3))
    data = Data(X, [Y, Y, Y])
    history = model.fit(data, replace(SETTINGS, epochs=2, train_last=1))
    assert history.info.caches_front
    for cached, uncached in zip(history.after.outputs, model.evaluate(data).outputs, strict=True):
        expected = uncached.loss, uncached.accuracy
        assert (cached.loss, cached.accuracy) == pytest.approx(expected, rel=1e-5)


def make_postprocess_detector():
    """Return two dense layers that feed TFLite_Detection_PostProcess with 30 anchors."""
    postprocess = postprocess_row(3, max_classes_per_detection=1)
    anchors = postprocess.inputs[2]
    b = GraphBuilder()
    x = b.input((1, 6))
    boxes = b.op("RESHAPE", dense(b, x, 120, 0), [1, 30, 4])
    scores = b.op("LOGISTIC", b.op("RESHAPE", dense(b, x, 120, 1), [1, 30, 4]))
    outputs = b.multi_op(postprocess.kind, 4, boxes, scores, anchors, **postprocess.options)
    return b.build(*outputs, format="tflite")


def test_detector_trains_on_targets_before_its_postprocessing():
    model = make_postprocess_detector()
    assert model.check() < 1e-4
    x = X[:1]
    boxes, scores = np.zeros((2, 1, 30, 4))
    scores[0, 7, 2] = 1  # Class 1, because column 0 is the background.
    recorder = Recorder()
    model.fit(Data(x, [boxes, scores]), replace(SETTINGS, epochs=100), recorder)
    assert recorder.said("The loss is taken before @5_Custom<TFLite_Detection_PostProcess>")
    _, classes, top_scores, count = (y[0, 0] for y in run_litert(model.to_bytes(), [x]))
    assert (classes[0], count) == (1, 1)
    assert top_scores[0] > 0.9


def test_detector_trains_on_targets_for_its_final_outputs():
    model = make_postprocess_detector()
    x = X[:4]
    boxes = run_litert(model.to_bytes(), [x])[0][:, 0] + 0.02
    history = model.fit(Data(x, boxes), replace(SETTINGS, epochs=5, learning_rate=1e-3))
    error = np.mean((run_litert(model.to_bytes(), [x])[0][:, 0] - boxes) ** 2)
    assert history.after.loss == pytest.approx(error, rel=1e-3)
    assert error < history.before.loss


def test_argmax_followed_by_a_slice_that_only_adds_an_axis_learns():
    b = GraphBuilder()
    index = b.op("ARG_MAX", dense(b, b.input((1, 6)), 3), b.constant(1))
    model = b.build(
        b.op("STRIDED_SLICE", index, [0, 0], [0, 0], [1, 1], ellipsis_mask=1, new_axis_mask=2)
    )
    assert model.fit(Data(*blobs()), Settings(epochs=20, learning_rate=0.1)).after.accuracy > 0.9
