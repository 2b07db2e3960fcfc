"""Every row and file is counted or named, and neither their order nor their names matter."""

import csv
import json
import random

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.data.base import FormatHints
from onert_train.data.registry import open_path
from tests.builders.task_datasets import write_file
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    blob_model,
    flower_model,
    write_flower_folders,
)
from tests.support import blobs, cnn

PIXELS = np.zeros((2, 2), np.uint8)
WORDS = ["text", "label", "good", "a,b", 'say "no"', "two\nlines", "é", "12", "x;y", "NA", "|"]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("seed", range(40))
def test_every_row_of_a_table_of_texts_is_read_as_it_was_written(tmp_path, seed):
    rng = random.Random(seed)
    classes = rng.sample(["target", "label", "up", "down", "NA", "text", "1a"], 2)
    rows = [
        [" ".join(rng.choices(WORDS, k=rng.randint(4, 8))), classes[number % 2]]
        for number in range(rng.randint(4, 40))
    ]
    header = rng.choice([[], [["text", "label"]], [["Satz", "Klasse"]]])
    dialect = {
        "delimiter": rng.choice(",;\t"),
        "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        "lineterminator": rng.choice(["\n", "\r\n"]),
    }
    path = write_csv(tmp_path / "a.csv", header + rows, **dialect)
    texts, labels = open_path(path, FormatHints(1, 0, "text")).train
    assert list(map(list, zip(texts.texts, labels.read_all().tolist(), strict=True))) == rows


@pytest.mark.parametrize("seed", range(20))
def test_every_row_of_a_table_of_numbers_is_read_or_its_line_is_named(tmp_path, seed):
    rng = random.Random(seed)
    x, y = blobs(rng.randint(9, 40), seed=seed)
    classes = rng.sample(["target", "label", "class", "cat", "dog"], 3)
    rows = [[*row, classes[label]] for row, label in zip(x.tolist(), y, strict=True)]
    header = rng.choice([[], [[*"abcdef", "kind"]]])
    features, _ = open_path(write_csv(tmp_path / "a.csv", header + rows), FormatHints(-1)).train
    np.testing.assert_array_equal(features.read_all(), x)

    damaged = rng.randrange(len(rows))
    rows[damaged][rng.randrange(6)] = rng.choice(["", "?", "1 2"])
    with pytest.raises(DataError, match=f"line {len(header) + damaged + 1} "):
        open_path(write_csv(tmp_path / "a.csv", header + rows), FormatHints(-1))


def assert_all_files_accounted_for(folder, hints):
    """Assert that each file is a sample or is named, once the refused ones are excluded."""
    files = {path for path in folder.rglob("*") if path.is_file()}
    try:
        splits = open_path(folder, hints)
    except DataError as error:
        pattern = str(error).partition("--exclude '")[2].rstrip("'")
        assert pattern and pattern not in hints.excluded, error
        assert_all_files_accounted_for(folder, hints._replace(excluded=[*hints.excluded, pattern]))
        return
    used = {path for column in (*splits.train, *splits.validation) for path in column.paths}
    named = {path for entry in splits.left_out for path in entry.files}
    assert used | named == files
    assert not used & named


@pytest.mark.parametrize("seed", range(20))
def test_every_file_in_a_folder_of_images_is_used_or_named(tmp_path, seed):
    rng = random.Random(seed)
    splits = rng.choice([[""], ["train", "dev"], ["train", "val", "test"], ["", "eval"]])
    for split in splits:
        for name in "cat/1.png", "dog/1.png", "dog/more/2.jpg":
            write_file(tmp_path / split / name, PIXELS)
    for name in rng.sample(["stray.png", "README.md", "cat/notes.txt", "dog/Thumbs.db"], 2):
        path = tmp_path / rng.choice(splits) / name
        write_file(path, PIXELS if name.endswith(".png") else "text")
    assert_all_files_accounted_for(tmp_path, FormatHints())


@pytest.mark.parametrize("seed", range(20))
def test_every_file_in_a_folder_of_chats_is_used_or_named(tmp_path, seed):
    rng = random.Random(seed)
    chat = json.dumps({"prompt": "a", "completion": "b"})
    for name in ["a", *rng.sample(["train", "dev", "test", "more/b", "license-faq"], 3)]:
        write_file(tmp_path / f"{name}.jsonl", chat)
    for name in rng.sample(["README.md", "notes.txt", "info.json", "run.py", "LICENSE"], 3):
        write_file(tmp_path / name, '{"version": 1}')
    assert_all_files_accounted_for(tmp_path, FormatHints(expected="corpus"))


@pytest.mark.parametrize("pattern", ["old", "old/", "o*", "photos/old", "OLD"])
def test_an_excluded_folder_is_named_and_is_no_class(cli, tmp_path, pattern):
    cnn(classes=2).save("m.tflite")
    write_flower_folders(tmp_path / "photos", {"a": "rose", "b": "iris", "old": "rose"}, 1)
    options = ["--data", "photos", "--input-range", "0..1", "--exclude", pattern]
    output = " ".join(cli("eval", "m.tflite", *options).out.split())
    assert "1 file is left out" in output and "excluded by --exclude" in output


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_a_tables_columns_changes_no_metric(tmp_path, seed):
    x, y = blobs()
    table = np.array([[*"abcdef", "label", "note"], *np.c_[x, y, y].tolist()])
    data = Data.open(write_csv(tmp_path / "a.csv", table), ignore_column="note")
    model = blob_model()
    model.fit(data, Settings(epochs=1, learning_rate=1e-4))
    model = load(model.to_bytes())
    shuffled = write_csv(tmp_path / "b.csv", np.random.default_rng(seed).permutation(table, axis=1))
    assert (
        model.evaluate(Data.open(shuffled, ignore_column="note")).loss == model.evaluate(data).loss
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_names_of_a_folders_files_change_no_metric(tmp_path, seed):
    write_flower_folders(tmp_path, FLOWER_CLASSES, per_class=3)
    model = flower_model()
    expected = model.evaluate(Data.open(tmp_path, input_range="-1..1"))
    paths = sorted(tmp_path.rglob("*.png"))
    random.Random(seed).shuffle(paths)
    for number, path in enumerate(paths):
        path.rename(path.with_stem(f"{['train', 'val', 'Z', 'é'][number % 4]}_{number}"))
    actual = model.evaluate(Data.open(tmp_path, input_range="-1..1"))
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
    np.testing.assert_array_equal(actual.outputs[0].confusion, expected.outputs[0].confusion)


def write_images(root, *paths):
    for path in paths:
        write_file(root / path, PIXELS)
    return root


@pytest.mark.parametrize(
    "splits",
    [
        ("TrainingData", "Validation Set"),
        ("TrainImages", "TestImages"),
        ("train1", "test1"),
        ("unzipped/train", "unzipped/val"),
        (".", "Validation_photos"),
    ],
)
def test_split_folders_never_become_classes(tmp_path, splits):
    write_images(tmp_path, *(f"{split}/{name}/1.png" for split in splits for name in "ab"))
    data = open_path(tmp_path, FormatHints())
    assert data.train[1].read_all().tolist() == data.validation[1].read_all().tolist() == ["a", "b"]


def test_a_new_head_needs_labels_if_either_level_of_folders_may_be_the_classes(tmp_path):
    write_images(tmp_path, "day/cat/1.png", "day/dog/1.png", "night/cat/1.png", "night/dog/1.png")
    settings = Settings(num_classes="auto", epochs=0)
    model = cnn()
    with pytest.raises(DataError, match="both have the subfolders cat and dog"):
        model.fit(Data.open(tmp_path, input_range="0..1"), settings)
    model.fit(Data.open(tmp_path, input_range="0..1", labels=["day", "night"]), settings)
    assert model.labels == ["day", "night"]


@pytest.mark.parametrize(
    ("name", "message"), [("a/photo", "has no suffix"), ("a/2.png.part", "unfinished download")]
)
def test_a_sample_without_its_suffix_stops_the_run(tmp_path, name, message):
    write_images(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "a/LICENSE").write_text("Public domain")
    assert len(open_path(tmp_path, FormatHints()).train[0]) == 2
    (tmp_path / name).write_bytes((tmp_path / "a/1.png").read_bytes())
    with pytest.raises(DataError, match=message):
        open_path(tmp_path, FormatHints())


def test_the_suggested_exclusion_covers_a_whole_stray_folder(tmp_path):
    write_images(tmp_path, *(f"{s}/{name}/1.png" for s in ("train", "val", "old") for name in "ab"))
    with pytest.raises(DataError, match="--exclude 'old'"):
        open_path(tmp_path, FormatHints())


@pytest.mark.parametrize(("column", "expected"), [("text", "text"), ("file", None)])
def test_a_column_of_splits_stops_the_run(tmp_path, column, expected):
    write_images(tmp_path, "1.png")
    cell = "good film" if column == "text" else "1.png"
    rows = [[column, "label", "part"], [cell, "a", "train"], [cell, "b", "Val"]]
    path = write_csv(tmp_path / "t.csv", rows)
    with pytest.raises(DataError, match="marks splits in the column 'part'"):
        open_path(path, FormatHints(expected=expected))
    hints = FormatHints(expected=expected, ignored_columns=["part"])
    assert len(open_path(path, hints).train[0]) == 2


def test_a_repeated_header_is_named(tmp_path):
    path = write_csv(tmp_path / "t.csv", 2 * [["text", "label"], ["good", "a"], ["bad", "b"]])
    with pytest.raises(DataError, match="line 4 repeats the header"):
        open_path(path, FormatHints(expected="text"))
