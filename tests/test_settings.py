"""`Settings` normalizes and validates its fields."""

import pytest

from onert_train import Data, Settings, SettingsError
from tests.support import blobs, mlp


def test_a_dictionary_of_class_weights_is_ordered_by_class_index():
    assert Settings(class_weights={1: 4, 0: 1}).class_weights == (1, 4)


def test_the_batch_size_may_be_a_float_only_if_it_is_a_whole_number():
    history = mlp().fit(Data(*blobs()), Settings(batch_size=30.0, epochs=1))
    assert history.info.steps_per_epoch == 2
    with pytest.raises(SettingsError, match="--batch-size must be a whole number"):
        Settings(batch_size=2.5)
