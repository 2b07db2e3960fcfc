"""Tests of the options that select which layers train."""

import pytest

from onert_train import SettingsError
from tests.support import (
    blobs,
    mlp,
)
from tests.transforms.helpers import train_and_list_changes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train_last": 1}, [7, 8]),
        ({"train_last": 2}, [4, 5, 7, 8]),
        ({"train_last": 9}, [1, 2, 4, 5, 7, 8]),
        ({"train": "0,2"}, [1, 2, 7, 8]),
        ({"train": "1-"}, [4, 5, 7, 8]),
        ({"train": "dense_[12]", "freeze": "0"}, [4, 5]),
        ({"freeze": "dense_2"}, [1, 2, 7, 8]),
        ({"train": "FullyConnected", "train_bias_only": True}, [2, 5, 8]),
    ],
)
def test_only_the_selected_parameters_change(settings, expected):
    assert train_and_list_changes(mlp((6, 8, 8, 3)), blobs(), **settings) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "2"}, "nothing would train"),
        ({"freeze": "0-2"}, "nothing would train"),
        ({"train_last": 0}, "nothing would train"),
        ({"train": "9"}, "not within the model's operators 0-2"),
        ({"freeze": "typo*"}, "matches no operator"),
        ({"freeze": "2"}, "only operators without weights, such as @2_Softmax"),
    ],
)
def test_training_nothing_is_an_error(settings, message):
    with pytest.raises(SettingsError, match=message):
        train_and_list_changes(mlp(), blobs(), **settings)
