"""Matching the class names in the data with the model's outputs."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.task_datasets import write_file
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    model_with_labels,
    predict_classes,
    save_flower_model,
    write_flower_folders,
)
from tests.support import Recorder, blobs, cnn, mlp, normal


def find_class_indices(model, names):
    """Return the output index that `evaluate` assigns to each name.

    The nth name gets n samples, so its row in the confusion matrix can be recognized by its sum.
    """
    counts = range(1, len(names) + 1)
    evaluation = model.evaluate(Data(normal(sum(counts), 6), np.repeat(names, counts)))
    row_sums = evaluation.outputs[0].confusion.sum(axis=1).tolist()
    return [row_sums.index(count) for count in counts]


@pytest.mark.parametrize(
    "folders", [("3", "4"), ("3 rose", "4 sunflower"), ("003_rose", "004.sunflower")]
)
def test_numbers_in_folder_names_are_class_indices(tmp_path, folders):
    photos = write_flower_folders(
        tmp_path / "photos", dict(zip(folders, FLOWER_CLASSES[3:], strict=True))
    )
    data = Data.open(photos, input_range="-1..1")
    model = flower_model()
    recorder = Recorder()
    assert model.fit(data, Settings(epochs=1), recorder).before.accuracy == 1
    x, y = flower_images(FLOWER_CLASSES[3:], seed=1)
    assert (predict_classes(model, x) == y + 3).all()
    assert recorder.said("no sample of 3 of the model's classes")
    assert model.labels[3:] == ([] if folders[0] == "3" else FLOWER_CLASSES[3:])
    assert load(model.to_bytes()).evaluate(data).accuracy == 1


def test_numbered_folders_are_sorted_as_numbers(tmp_path):
    photos = write_flower_folders(
        tmp_path / "photos", {str(number): "rose" for number in range(12)}, 1
    )
    write_flower_folders(photos, {"10": "rose"}, 3)
    data = Data.open(photos, input_range="0..1")
    history = cnn(classes=3).fit(data, Settings(num_classes="auto", epochs=0))
    assert history.before.outputs[0].confusion.sum(axis=1).tolist() == [1] * 10 + [4, 1]
    assert history.info.settings.num_classes == 12


@pytest.mark.parametrize(
    ("model_names", "data_names", "expected"),
    [
        (["dog", "cat", "bird"], ["cat", "dog"], [1, 0]),
        (["Sea Lion", "cat", "bird"], ["sea_lion", "BIRD"], [0, 2]),
        (["0 dog", "1 cat", "2 bird"], ["cat", "bird"], [1, 2]),
        (["dog", "cat", "bird"], ["1 dog", "2 cat", "3 bird"], [0, 1, 2]),
        (["0", "1", "2"], ["9 b", "10 a", "2 c"], [1, 2, 0]),
        (["0", "1", "2"], ["2 cm", "1 cm", "0 cm"], [2, 1, 0]),
    ],
)
def test_names_in_the_data_are_matched_with_names_in_the_model(model_names, data_names, expected):
    assert find_class_indices(model_with_labels(model_names), data_names) == expected


@pytest.mark.parametrize("data_names", [["cats", "dogs", "birds"], ["ant", "cat", "dog"]])
def test_unknown_names_do_not_take_over_named_classes(data_names):
    with pytest.raises(DataError, match=f"classes that the model lacks .*{data_names[0]}"):
        find_class_indices(model_with_labels(["dog", "cat", "bird"]), data_names)


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_the_classes_changes_no_metric(seed):
    x, y = blobs()
    names = np.array(["ant", "bee", "cat"])
    order = np.random.default_rng(seed).permutation(3)
    weights = normal(3, 6)

    def evaluate(order):
        b = GraphBuilder()
        logits = b.op("FULLY_CONNECTED", b.input((1, 6)), weights[order], None)
        return b.build(b.op("SOFTMAX", logits)).evaluate(Data(x, names[y], labels=names[order]))

    original, permuted = evaluate(np.arange(3)), evaluate(order)
    assert permuted.accuracy == original.accuracy
    assert permuted.loss == pytest.approx(original.loss)


@pytest.mark.parametrize("names", [["tulip"], ["rose", "tulip"]])
@pytest.mark.parametrize(
    ("options", "advice"), [([], "--labels"), (["--num-classes", 5], "--add-classes")]
)
def test_fewer_names_than_outputs_are_refused(cli, tmp_path, names, options, advice):
    save_flower_model(tmp_path)
    write_flower_folders(tmp_path / "photos", names)
    error = cli("m.tflite", "--data", "photos", "--input-range", "-1..1", *options, status=1).err
    assert advice in error
    assert "--num-classes 1" not in error


def test_a_label_file_names_the_outputs(cli, tmp_path):
    save_flower_model(tmp_path)
    write_flower_folders(tmp_path / "photos", ["lily", "rose"])
    arguments = ["m.tflite", "--data", "photos", "--labels", "labels.txt", "--input-range", "-1..1"]
    assert "accuracy 100.00%" in cli("eval", *arguments).out
    cli(*arguments, "--epochs", 1, "-o", "out.tflite")
    assert load("out.tflite").labels == FLOWER_CLASSES
    write_flower_folders(tmp_path / "photos", ["tulip"])
    assert "'tulip', but --labels has daisy" in cli(*arguments, status=1).err


def test_fit_refuses_a_wrong_number_of_labels():
    with pytest.raises(DataError, match=r"2 names .* 3 classes"):
        mlp().fit(Data(*blobs(), labels=["a", "b"]))


def test_predict_refuses_a_wrong_number_of_labels():
    x, _ = blobs()
    with pytest.raises(DataError, match="5 names"):
        mlp().predict(Data(x, labels=list("abcde")), Settings(task="classify"))


@pytest.mark.parametrize(("folders", "is_refused"), [("01", True), ("12", True), ("25", False)])
def test_folders_that_number_their_own_classes_do_not_take_named_ones(
    tmp_path, folders, is_refused
):
    b = GraphBuilder()
    features = b.op("RESHAPE", b.input((1, 8, 8, 1)), [1, 64])
    model = b.build(b.op("SOFTMAX", b.op("FULLY_CONNECTED", features, np.ones((6, 64)), None)))
    model.fit(Data(np.zeros((6, 8, 8, 1)), list("abcdef")), Settings(epochs=0))
    for name in folders:
        write_file(tmp_path / name / "1.png", np.zeros((8, 8), np.uint8))
    data = Data.open(tmp_path, input_range="0..1")
    if is_refused:
        with pytest.raises(DataError, match="but the model's are a, b, c"):
            model.evaluate(data)
    else:
        assert model.evaluate(data).samples == 2


def test_integer_labels_do_not_make_features_into_classes():
    b = GraphBuilder()
    features = b.op("FULLY_CONNECTED", b.input((1, 6)), np.ones((16, 6)), None, activation="RELU")
    with pytest.raises(DataError, match="nothing shows that the 16 numbers"):
        b.build(features).fit(Data(np.ones((12, 6)), np.arange(12) % 3))
