"""Classes keep their numbers and names, and the written file remembers them with its scaling."""

import pickle
import zipfile

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings, load
from onert_train.circle.description import read_metadata
from onert_train.data.names import read_labels
from onert_train.edits.export import serialized
from onert_train.model import state_of
from tests.faults.material import FIVE, classes_of, flower_model, pictures, write_folders
from tests.support import (
    Recorder,
    blobs,
    cnn,
    dense,
    mlp,
    needs_shared,
    normal,
    run_litert,
    run_onert,
    shared_model,
)

RANGE = ["--input-range", "-1..1"]


@pytest.fixture
def flowers(tmp_path):
    flower_model().save(tmp_path / "m.tflite")
    (tmp_path / "labels.txt").write_text("\n".join(FIVE))
    return lambda names, folder="photos", **more: write_folders(tmp_path / folder, names, **more)


def named_model(names, count=None):
    model = mlp((6, 8, count or len(names)))
    model.fit(Data(*blobs(classes=2), labels=names), Settings(epochs=0))
    return load(model.to_bytes())


def indices(model, names, **more):
    """The class that each name is taken as."""
    figures = model.evaluate(
        Data(
            normal(sum(range(len(names) + 1)), 6),
            np.repeat(names, range(1, len(names) + 1)),
            **more,
        )
    )
    support = figures.outputs[0].confusion.sum(axis=1).tolist()
    return [support.index(count) for count in range(1, len(names) + 1)]


@pytest.mark.parametrize(
    "folders", [("3", "4"), ("3 rose", "4 sunflower"), ("003_rose", "004.sunflower")]
)
def test_numbers_in_folder_names_are_the_indices(flowers, folders):
    data = Data.open(flowers(dict(zip(folders, FIVE[3:], strict=True))), input_range="-1..1")
    model, notes, (x, y) = flower_model(), Recorder(), pictures(FIVE[3:], seed=1)
    assert model.fit(data, Settings(epochs=1), notes).before.accuracy == 1
    assert (classes_of(model, x) == y + 3).all() and notes.said("no sample of 3 of the 5 classes")
    assert model.labels[3:] == ([] if folders[0] == "3" else FIVE[3:])
    assert load(model.to_bytes()).evaluate(data).accuracy == 1


def test_more_than_ten_numbered_folders_are_not_sorted_as_text(flowers):
    model = cnn(classes=3)
    folder = flowers({str(number): "rose" for number in range(12)}, each=1)
    write_folders(folder, {"10": "rose"}, each=3)
    history = model.fit(Data.open(folder), Settings(num_classes="auto", epochs=0))
    assert history.before.outputs[0].confusion.sum(axis=1).tolist() == [1] * 10 + [4, 1]
    assert history.info.settings.num_classes == 12


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["dog", "cat", "bird"], ["cat", "dog"], [1, 0]),
        (["Sea Lion", "cat", "bird"], ["sea_lion", "BIRD"], [0, 2]),
        (["0 dog", "1 cat", "2 bird"], ["cat", "bird"], [1, 2]),
        (["dog", "cat", "bird"], ["1 dog", "2 cat", "3 bird"], [0, 1, 2]),
        (["dog", "cat", "bird"], ["ant", "cat", "dog"], [2, 1, 0]),
        (["0", "1", "2"], ["9 b", "10 a", "2 c"], [1, 2, 0]),
        (["0", "1", "2"], ["2 cm", "1 cm", "0 cm"], [2, 1, 0]),
    ],
)
def test_names_find_the_models_own(labels, names, expected):
    assert indices(named_model(labels), names) == expected


def test_other_names_than_the_models_get_a_warning():
    notes = Recorder()
    named_model(["dog", "cat"]).evaluate(Data(normal(2, 6), ["cats", "dogs"]), observer=notes)
    assert notes.said("Warning") and notes.said("'dog' as 'cats'")


@pytest.mark.parametrize("names", [["tulip"], ["rose", "tulip"]])
@pytest.mark.parametrize(
    ("more", "advice"), [([], "--labels"), (["--num-classes", 5], "--add-classes")]
)
def test_fewer_names_than_outputs_are_refused(cli, flowers, names, more, advice):
    error = cli("m.tflite", "--data", flowers(names), *more, status=1).err
    assert advice in error and "--num-classes 1" not in error


def test_auto_refuses_a_single_class(cli, flowers):
    assert (
        "--add-classes"
        in cli("m.tflite", "--data", flowers(["tulip"]), "--num-classes", "auto", status=1).err
    )


def test_labels_name_the_outputs(cli, flowers):
    run = ["m.tflite", "--data", flowers(["lily", "rose"]), "--labels", "labels.txt", *RANGE]
    assert "accuracy 100.00%" in cli("eval", *run).out
    cli(*run, "--epochs", 1, "-o", "out.tflite")
    assert load("out.tflite").labels == FIVE
    flowers(["tulip"])
    assert "'tulip', but --labels has daisy" in cli(*run, status=1).err


def test_labels_that_do_not_fit_are_refused():
    with pytest.raises(DataError, match=r"2 names .* 3 classes"):
        mlp().fit(Data(*blobs(), labels=["a", "b"]))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"cat\ndog\n", ["cat", "dog"]),
        (b"\xef\xbb\xbf0 cat\r\n\r\n1 sea lion \r\n", ["cat", "sea lion"]),
        ("1:dog\n0:chât".encode("utf-16"), ["chât", "dog"]),
        (b"1,cat\n2,dog", ["cat", "dog"]),
        (b"0  cat\n2  dog", ["cat", "1", "dog"]),
        (b"5 euro\n10 euro", ["5 euro", "10 euro"]),
        (b"7\n3", ["7", "3"]),
    ],
)
def test_forms_of_a_label_file(tmp_path, content, expected):
    (tmp_path / "l.txt").write_bytes(content)
    assert read_labels(tmp_path / "l.txt") == expected


@pytest.mark.parametrize(
    "targets",
    [
        np.arange(60) % 4,
        np.eye(4)[np.arange(60) % 4],
        np.array(list("abcd") * 15),
        np.arange(60.0)[:, None] % 4,
    ],
)
def test_auto_counts_the_classes(targets):
    model = mlp()
    model.fit(Data(normal(60, 6), targets), Settings(num_classes="auto", epochs=1))
    assert model.outputs[0].shape == (1, 4)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_the_file_remembers_names_and_scaling(cli, flowers, format, tmp_path):
    cnn(format=format).save("bare")
    scaling = ["--input-mean", "120,110,100", "--input-std", 60]
    cli("bare", "--data", flowers(FIVE), "--num-classes", "auto", *scaling, "-o", f"out.{format}")
    for folder in flowers(FIVE, "all", seed=1), flowers(FIVE[3:], "two", seed=1):
        out = cli("eval", f"out.{format}", "--data", folder).out
        assert "accuracy 100.00%" in out and "sunflower" in out and "Warning" not in out

    (x, y), model = pictures(FIVE, seed=2), load(f"out.{format}")
    scaled = ((x - [120, 110, 100]) / 60).astype(np.float32)
    judged = (
        run_litert(model.to_bytes(), [scaled])
        if format == "tflite"
        else run_onert(tmp_path / "out.circle", [scaled])
    )
    assert (judged[0].argmax(axis=-1).ravel() == y).all()
    for same in model, pickle.loads(pickle.dumps(model)):
        for given in x, x.astype(np.float32), scaled, x[:1] / 1, scaled[:1]:  # Never scaled twice.
            assert same.predict(given)[0] == pytest.approx(judged[0][: len(given), 0], abs=1e-4)


def test_it_is_in_the_standard_metadata(flowers):
    model = flower_model()
    model.fit(Data.open(flowers(FIVE), input_range="-1..1"), Settings(epochs=1))
    state = state_of(load(model.to_bytes()))
    assert state.file.metadata["TFLITE_METADATA"].tobytes()[4:8] == b"M001"
    assert list(state.description.normalizations.values()) == [((127.5,), (127.5,))]
    assert list(state.description.label_files.values()) == [{"labels.txt": FIVE}]
    assert not state.memo.labels


@needs_shared
def test_the_rest_of_a_files_metadata_survives(flowers, tmp_path):
    def texts(table):
        parts = table if isinstance(table, list) else getattr(table, "children", {}).values()
        own = (
            {table.array.tobytes()}
            if hasattr(table, "position") and not callable(table.array)
            else set()
        )
        return own.union(*map(texts, parts))

    model = load(shared_model("mobilenet_v1_0.25_224_1_metadata_1"))
    before = texts(read_metadata(state_of(model).file))
    model.fit(
        Data.open(flowers(FIVE[:2], each=1), input_range="0..1"), Settings(num_classes=2, epochs=0)
    )
    model.save(tmp_path / "out.tflite")
    state = state_of(load(tmp_path / "out.tflite"))
    assert before - texts(read_metadata(state.file)) == {np.float32(127.5).tobytes()}
    assert list(state.description.normalizations.values()) == [((0,), (255,))]
    assert zipfile.ZipFile(tmp_path / "out.tflite").read("labels.txt") == b"daisy\niris\n"


def test_a_single_yes_or_no_remembers_both_names():
    model, (x, y) = mlp((6, 1), "LOGISTIC"), blobs(classes=2)
    model.fit(Data(x, np.array(["no", "yes"])[y]), Settings(learning_rate=0.1))
    assert load(model.to_bytes()).evaluate(Data(x[y == 1], ["yes"] * 30)).accuracy > 0.9


def test_a_file_with_nothing_to_remember_keeps_its_size():
    model = mlp()
    size = len(model.to_bytes())
    model.fit(Data(*blobs()), Settings(epochs=1))
    assert len(model.to_bytes()) == size


@pytest.mark.parametrize(("entry", "message"), [(b"[1", "damaged"), (b'{"format": 2}', "upgrade")])
def test_an_entry_that_cannot_be_read_is_named(entry, message):
    model = load(b"".join(serialized(state_of(mlp()), {"onert_train": entry})))
    with pytest.raises(ModelError, match=message):
        model.predict(normal(1, 6))


def test_an_added_class_alone_keeps_the_old_ones(cli, flowers):
    run = ["m.tflite", "--data", flowers(["tulip"]), "--labels", "labels.txt", *RANGE]
    assert "old samples would do better" in cli(*run, "--add-classes", "-o", "out.tflite").out
    old, new = flower_model().weights(), load("out.tflite").weights()
    assert all(np.array_equal(old[name], new[name][: len(old[name])]) for name in old)
    assert load("out.tflite").labels == [*FIVE, "tulip"]
    x, y = pictures([*FIVE, "tulip"], 20, seed=1)
    right = (
        run_litert(load("out.tflite").to_bytes(), [x / 127.5 - 1])[0].argmax(axis=-1).ravel() == y
    )
    assert right[y < 5].mean() > 0.95 and right[y == 5].mean() > 0.6


def test_added_classes_with_old_samples_train_the_whole_model(flowers):
    model, names = flower_model(), [*FIVE, "tulip"]
    folders = {"aster": "tulip"} | {name: name for name in FIVE}
    data = Data.open(flowers(folders), input_range="-1..1", labels=FIVE)
    history = model.fit(data, Settings(add_classes=True))
    x, y = pictures(names, seed=1)
    assert model.labels == [*FIVE, "aster"] and (classes_of(model, x) == y).all()
    assert history.before.accuracy == pytest.approx(5 / 6) and len(history.epochs) == 5


def test_unnamed_old_classes_among_the_new_are_refused(cli, flowers):
    assert (
        "--labels"
        in cli("m.tflite", "--data", flowers([*FIVE, "tulip"]), "--add-classes", status=1).err
    )


@pytest.mark.parametrize("ending", ["bare", "own bias", "no bias"])
def test_forms_of_head_take_several_added_classes(ending):
    b, (x, y) = GraphBuilder(), blobs(500, (24,), 5)
    hidden = dense(b, b.input((1, 24)), 48, activation="RELU")
    logits = (
        dense(b, hidden, 3)
        if ending == "bare"
        else b.op("FULLY_CONNECTED", hidden, normal(3, 48) / 9)
    )
    model = b.build(
        b.op("ADD", logits, normal(3)) if ending == "own bias" else logits, format="tflite"
    )
    model.fit(Data(x[y < 3], y[y < 3]))
    (before,) = model.predict(x)
    model.fit(Data(x[y >= 3], y[y >= 3]), Settings(add_classes=True))
    after = run_litert(model.to_bytes(), [x])[0][:, 0]
    assert after[:, :3] == pytest.approx(before, abs=1e-4)
    assert min((after.argmax(axis=1) == y)[y == c].mean() for c in range(5)) > 0.6


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model", "mobilenet_v2_1.0_224_quant"])
def test_a_quantized_head_keeps_its_codes_when_a_class_is_added(name, monkeypatch):
    monkeypatch.setattr("onert_train.training.stand_ins._DISTURBED", 12)
    model = load(shared_model(name))
    old, count = model.weights(), model.outputs[0].shape[-1]
    x = np.abs(normal(6, *model.inputs[0].shape[1:])) / 3
    model.fit(Data(x, np.full(6, count)), Settings(add_classes=True))
    new = load(model.to_bytes()).weights()
    assert all(np.array_equal(old[name], new[name][: len(old[name])]) for name in old)
    assert (run_litert(model.to_bytes(), [x], True)[0].argmax(axis=-1) == count).mean() >= 0.5


@pytest.mark.parametrize("label", [10**9, 0.5, -1])
def test_auto_refuses_numbers_that_are_no_classes(label):
    with pytest.raises(DataError, match=r"row 2 .* whole numbers from 0"):
        mlp().fit(Data(normal(3, 6), [0, 1, label]), Settings(num_classes="auto"))


def test_an_added_class_neither_takes_an_old_number_nor_hides_a_slip():
    settings, notes = Settings(add_classes=True), Recorder()
    with pytest.raises(DataError, match="class 1 of the model is 'trouser'"):
        named_model(["shirt", "trouser"]).fit(Data(normal(4, 6), ["1 bag"] * 4), settings)
    named_model(["shirt", "trouser"]).fit(Data(normal(4, 6), ["trousers"] * 4), settings, notes)
    assert notes.said("may be the old 'trouser'") and notes.said("old classes shirt, trouser")
