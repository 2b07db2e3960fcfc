"""`--num-classes auto`, which counts the classes in the data."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.builders.trained_classifiers import save_flower_model, write_flower_folders
from tests.support import mlp, normal


@pytest.mark.parametrize(
    "targets",
    [
        np.arange(60) % 4,
        np.eye(4)[np.arange(60) % 4],
        np.array(list("abcd") * 15),
        np.arange(60.0)[:, None] % 4,
    ],
    ids=["indices", "one-hot", "names", "float column"],
)
def test_auto_counts_the_classes(targets):
    model = mlp()
    model.fit(Data(normal(60, 6), targets), Settings(num_classes="auto", epochs=1))
    assert model.outputs[0].shape == (1, 4)


def test_auto_refuses_a_single_class(cli, tmp_path):
    save_flower_model(tmp_path)
    write_flower_folders(tmp_path / "photos", ["tulip"])
    error = cli("m.tflite", "--data", "photos", "--num-classes", "auto", status=1).err
    assert "--add-classes" in error


@pytest.mark.parametrize("label", [10**9, 0.5, -1])
def test_auto_refuses_a_number_that_is_not_a_class_index(label):
    with pytest.raises(DataError, match=r"row 2 .* whole numbers from 0"):
        mlp().fit(Data(normal(3, 6), [0, 1, label]), Settings(num_classes="auto"))


def test_an_autoencoder_cannot_get_a_new_head(cli, project):
    mlp((6, 3, 6), None).save("a.tflite")
    arguments = ["a.tflite", "--input", "x.npy", "--task", "reconstruct", "--num-classes", 6]
    assert "no classes" in cli(*arguments, status=1).err
