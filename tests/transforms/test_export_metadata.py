"""A written model stores its class names and input normalization."""

import pickle
import zipfile

import numpy as np
import pytest

from onert_train import Data, ModelError, Settings, load
from onert_train.circle.metadata_reader import parse_metadata_table
from onert_train.transforms.export import serialize_model
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    write_flower_folders,
)
from tests.support import (
    blobs,
    cnn,
    mlp,
    needs_shared,
    normal,
    run_litert,
    run_onert,
    shared_model,
    state_of,
)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_the_file_stores_class_names_and_normalization(cli, format, tmp_path):
    cnn(format=format).save("untrained")
    write_flower_folders(tmp_path / "photos", FLOWER_CLASSES)
    path = tmp_path / f"out.{format}"
    scaling = ["--input-mean", "120,110,100", "--input-std", 60]
    cli("untrained", "--data", "photos", "--num-classes", "auto", *scaling, "-o", path)
    for folder, names in ("all", FLOWER_CLASSES), ("two", FLOWER_CLASSES[3:]):
        write_flower_folders(tmp_path / folder, names, seed=1)
        out = cli("eval", path, "--data", folder).out
        assert "accuracy 100.00%" in out
        assert "sunflower" in out
        assert "Warning" not in out

    x, y = flower_images(FLOWER_CLASSES, seed=2)
    model = load(path)
    scaled = ((x - [120, 110, 100]) / 60).astype(np.float32)
    if format == "tflite":
        (expected,) = run_litert(model.to_bytes(), [scaled])
    else:
        (expected,) = run_onert(path, [scaled])
    assert (expected.argmax(axis=-1).ravel() == y).all()
    for candidate in model, pickle.loads(pickle.dumps(model)):
        for inputs in x, x.astype(np.float32), x[:1].astype(np.float64):
            (output,) = candidate.predict(inputs)
            assert output == pytest.approx(expected[: len(inputs), 0], abs=1e-4)
        (output,) = candidate.predict(Data(scaled, input_mean=0, input_std=1))
        assert output == pytest.approx(expected[:, 0], abs=1e-4)


def test_a_tflite_file_stores_them_in_standard_tflite_metadata(tmp_path):
    model = flower_model()
    photos = write_flower_folders(tmp_path / "photos", FLOWER_CLASSES)
    model.fit(Data.open(photos, input_range="-1..1"), Settings(epochs=1))
    state = state_of(load(model.to_bytes()))
    assert state.file.metadata["TFLITE_METADATA"].tobytes()[4:8] == b"M001"
    assert list(state.description.normalizations.values()) == [((127.5,), (127.5,))]
    assert list(state.description.label_files.values()) == [{"labels.txt": FLOWER_CLASSES}]
    assert not state.stored_metadata.labels


def collect_vectors(node):
    """Return the bytes of every string and vector in a parsed metadata table."""
    vectors = set()
    if hasattr(node, "position") and not callable(node.array):
        vectors.add(node.array.tobytes())
    children = node if isinstance(node, list) else getattr(node, "children", {}).values()
    return vectors.union(*map(collect_vectors, children))


@needs_shared
def test_the_rest_of_existing_metadata_is_preserved(tmp_path):
    model = load(shared_model("mobilenet_v1_0.25_224_1_metadata_1"))
    before = collect_vectors(parse_metadata_table(state_of(model).file))
    photos = write_flower_folders(tmp_path / "photos", FLOWER_CLASSES[:2], 1)
    model.fit(Data.open(photos, input_range="0..1"), Settings(num_classes=2, epochs=0))
    model.save(tmp_path / "out.tflite")
    state = state_of(load(tmp_path / "out.tflite"))
    after = collect_vectors(parse_metadata_table(state.file))
    assert before - after == {np.float32(127.5).tobytes()}  # The old mean and std.
    assert list(state.description.normalizations.values()) == [((0,), (255,))]
    assert zipfile.ZipFile(tmp_path / "out.tflite").read("labels.txt") == b"daisy\niris\n"


def test_a_single_sigmoid_output_stores_both_class_names():
    model = mlp((6, 1), "LOGISTIC")
    x, y = blobs(classes=2)
    model.fit(Data(x, np.array(["no", "yes"])[y]), Settings(learning_rate=0.1))
    assert load(model.to_bytes()).evaluate(Data(x[y == 1], ["yes"] * 30)).accuracy > 0.9


def test_a_file_without_names_or_normalization_keeps_its_size():
    model = mlp()
    size = len(model.to_bytes())
    model.fit(Data(*blobs()), Settings(epochs=1))
    assert len(model.to_bytes()) == size


@pytest.mark.parametrize(("entry", "message"), [(b"[1", "damaged"), (b'{"format": 3}', "upgrade")])
def test_a_damaged_or_newer_metadata_entry_is_an_error(entry, message):
    model = load(b"".join(serialize_model(state_of(mlp()), {"onert_train": entry})))
    with pytest.raises(ModelError, match=message):
        model.predict(normal(1, 6))
