"""Splits are recognised by their names, or drawn with a share of each class."""

import json

import numpy as np
import pytest

from onert_train import Data, Settings
from onert_train.data.base import FormatHints
from onert_train.data.registry import open_path
from onert_train.data.splits import find_split
from tests.builders.task_datasets import write_file
from tests.data.arrays.test_numpy_files import X, Y
from tests.support import Recorder, mlp


def test_a_split_of_sorted_data_is_stratified_or_warns():
    order = np.argsort(Y)
    recorder = Recorder()
    settings = {"epochs": 1, "learning_rate": 0, "validation_split": 0.2}
    history = mlp().fit(Data(X[order], Y[order]), Settings(**settings), recorder)
    assert history.final.outputs[0].confusion.sum(axis=1).tolist() == [4, 4, 4]
    assert not recorder.said("misses")
    mlp().fit(Data(X[order], Y[order]), Settings(**settings, shuffle=False), recorder)
    assert recorder.said("misses the classes 0, 1")


def write_arrays(folder, name, count):
    for side, values in zip("xy", (X, Y), strict=True):
        np.save(folder / f"{side}_{name}.npy", values[:count])


def write_table(folder, name, count):
    write_file(folder / f"{name}.csv", "a,b,label\n" + "1.5,2,0\n" * count)


def write_texts(folder, name, count):
    write_file(folder / f"{name}.json", json.dumps([{"text": "a", "label": "b"}] * count))


def write_chats(folder, name, count):
    write_file(folder / f"{name}.jsonl", '{"prompt": "a", "completion": "b"}\n' * count)


def write_images(folder, name, count):
    for number in range(count):
        write_file(folder / name / "cat" / f"{number}.png", np.zeros((2, 2), np.uint8))


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (write_arrays, None),
        (write_table, None),
        (write_texts, "text"),
        (write_chats, "corpus"),
        (write_images, None),
    ],
)
@pytest.mark.parametrize(
    "names", ["val", "valid", "validation", "dev", "eval", "test", "holdout", "dev test"]
)
def test_a_split_name_means_the_same_in_every_format(tmp_path, write, kind, names):
    for name, count in zip(["train", *names.split()], [5, 3, 2], strict=False):
        write(tmp_path, name, count)
    splits = open_path(tmp_path, FormatHints(expected=kind))
    assert (len(splits.train[0]), len(splits.validation[0])) == (5, 3)
    assert any("test" in entry.message for entry in splits.left_out) == (" " in names)


@pytest.mark.parametrize("name", ["device", "evaluator", "contest", "trains", "interval"])
def test_a_word_that_only_contains_a_split_name_is_none(name):
    assert find_split(name) is None
