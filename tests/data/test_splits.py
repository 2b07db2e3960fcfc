"""Splits are recognised by their names, or drawn with a share of each class."""

import numpy as np
import pytest

from onert_train import Data, Settings
from onert_train.data.splits import SPLIT_NAMES, STANDARD_SPLITS, find_split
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


@pytest.mark.parametrize("name", SPLIT_NAMES)
def test_every_split_name_of_arrays_also_names_a_folder(name):
    assert find_split(name, whole_name=True) in STANDARD_SPLITS
