"""`--add-classes`: new classes are imprinted, or trained if the data has the old ones too."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    model_with_labels,
    predict_classes,
    save_flower_model,
    write_flower_folders,
)
from tests.support import (
    Recorder,
    blobs,
    dense,
    mlp,
    needs_shared,
    normal,
    require,
    run_litert,
    shared_model,
)


def assert_old_weights_unchanged(old_weights, new_weights):
    """Check that each tensor still begins with its old rows."""
    for name, old in old_weights.items():
        assert np.array_equal(old, new_weights[name][: len(old)])


def test_data_of_only_a_new_class_leaves_the_old_classes_intact(cli, tmp_path):
    save_flower_model(tmp_path)
    write_flower_folders(tmp_path / "photos", ["tulip"])
    arguments = ["m.tflite", "--data", "photos", "--labels", "labels.txt", "--input-range", "-1..1"]
    assert "old samples would do better" in cli(*arguments, "--add-classes", "-o", "out.tflite").out
    model = load("out.tflite")
    assert_old_weights_unchanged(flower_model().weights(), model.weights())
    assert model.labels == [*FLOWER_CLASSES, "tulip"]
    x, y = flower_images([*FLOWER_CLASSES, "tulip"], 20, seed=1)
    is_correct = run_litert(model.to_bytes(), [x / 127.5 - 1])[0].argmax(axis=-1).ravel() == y
    assert is_correct[y < 5].mean() > 0.95
    assert is_correct[y == 5].mean() > 0.6


def test_data_of_old_and_new_classes_trains_the_whole_model(tmp_path):
    model = flower_model()
    folders = {"aster": "tulip"} | {name: name for name in FLOWER_CLASSES}
    data = Data.open(
        write_flower_folders(tmp_path / "photos", folders),
        input_range="-1..1",
        labels=FLOWER_CLASSES,
    )
    history = model.fit(data, Settings(add_classes=True))
    x, y = flower_images([*FLOWER_CLASSES, "tulip"], seed=1)
    assert model.labels == [*FLOWER_CLASSES, "aster"]
    assert (predict_classes(model, x) == y).all()
    assert history.before.accuracy == pytest.approx(5 / 6)
    assert len(history.epochs) == 5


def test_a_class_that_looks_like_an_old_one_stops_and_asks_for_old_samples(tmp_path):
    photos = write_flower_folders(tmp_path / "photos", {"poppy": "rose"})
    data = Data.open(photos, input_range="-1..1", labels=FLOWER_CLASSES)
    with pytest.raises(DataError, match=r"'poppy' looks like .* 'rose'.* samples of each old"):
        flower_model().fit(data, Settings(add_classes=True))


def test_old_classes_that_lose_on_the_validation_data_make_the_model_worse(tmp_path):
    write_flower_folders(tmp_path / "train", {"poppy": "rose"})
    write_flower_folders(tmp_path / "val", FLOWER_CLASSES, seed=1)
    data = Data.open(tmp_path, input_range="-1..1", labels=FLOWER_CLASSES)
    assert flower_model().fit(data, Settings(add_classes=True), Recorder()).is_worse


def test_a_class_added_to_logits_is_given_by_an_app_that_applies_a_sigmoid():
    b = GraphBuilder()
    hidden = dense(b, b.input((1, 24)), 48, activation="RELU")
    model = b.build(b.op("FULLY_CONNECTED", hidden, normal(30, 48) / 9, np.full(30, -6.0)))
    x, y = blobs(400, (24,), 4)
    model.fit(Data(x[y == 0][:50], np.full(50, 30)), Settings(add_classes=True))
    is_given = model.predict(x)[0][:, 30] > 0
    assert is_given[y == 0][50:].mean() > 0.6
    assert is_given[y > 0].mean() < 0.05


def test_old_classes_in_the_data_are_refused_if_the_model_has_no_names(cli, tmp_path):
    save_flower_model(tmp_path)
    write_flower_folders(tmp_path / "photos", [*FLOWER_CLASSES, "tulip"])
    assert "--labels" in cli("m.tflite", "--data", "photos", "--add-classes", status=1).err


@pytest.mark.parametrize("bias", ["fused", "separate", "none"])
def test_several_classes_are_added_to_a_head_with_any_kind_of_bias(bias):
    b = GraphBuilder()
    hidden = dense(b, b.input((1, 24)), 48, activation="RELU")
    if bias == "fused":
        logits = dense(b, hidden, 3)
    else:
        logits = b.op("FULLY_CONNECTED", hidden, normal(3, 48) / 9)
    if bias == "separate":
        logits = b.op("ADD", logits, normal(3))
    model = b.build(logits, format="tflite")
    x, y = blobs(500, (24,), 5)
    model.fit(Data(x[y < 3], y[y < 3]))
    (before,) = model.predict(x)
    # So small a model may be sure that a distant class is an old one, which would stop the run.
    model.fit(Data(x[y >= 3], y[y >= 3]), Settings(add_classes=True, allow_worse=True))
    after = run_litert(model.to_bytes(), [x])[0][:, 0]
    assert after[:, :3] == pytest.approx(before, abs=1e-4)
    is_correct = after.argmax(axis=1) == y
    assert min(is_correct[y == label].mean() for label in range(5)) > 0.6


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model", "mobilenet_v2_1.0_224_quant"])
def test_a_quantized_head_keeps_its_old_values_when_a_class_is_added(name, monkeypatch):
    monkeypatch.setattr("onert_train.training.imprinting.synthetic_negatives._NUM_DISTORTED", 12)
    model = load(shared_model(name))
    old_weights = model.weights()
    new_class = model.outputs[0].shape[-1]
    x = np.abs(normal(6, *model.inputs[0].shape[1:])) * (10 if "kws" in name else 1 / 3)
    data = Data(x, np.full(6, new_class), input_mean=0, input_std=1)
    model.fit(data, Settings(add_classes=True))
    assert_old_weights_unchanged(old_weights, load(model.to_bytes()).weights())
    (scores,) = run_litert(model.to_bytes(), [x], accelerated=True)
    assert (scores.argmax(axis=-1) == new_class).mean() >= 0.5


def test_a_new_class_with_an_old_index_is_refused_and_a_likely_typo_is_reported():
    settings = Settings(add_classes=True)
    names = ["shirt", "trouser"]
    with pytest.raises(DataError, match="class 1 of the model is 'trouser'"):
        model_with_labels(names).fit(Data(normal(4, 6), ["1 bag"] * 4), settings)
    recorder = Recorder()
    model_with_labels(names).fit(Data(normal(4, 6), ["trousers"] * 4), settings, recorder)
    assert recorder.said("may be the old 'trouser'")
    assert recorder.said("old classes shirt, trouser")


def test_quantizing_after_imprinting_does_not_train_on_the_new_class_alone():
    require("litert_quantizer")
    data = Data(normal(12, 6) + 3, np.full(12, 3))
    history = mlp().fit(data, Settings(add_classes=True, quantize="int8"))
    assert not history.epochs
