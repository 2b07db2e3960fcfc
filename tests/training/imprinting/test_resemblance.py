"""How sure a model is of the samples of an added class."""

import numpy as np
import pytest

from onert_train.training.imprinting.resemblance import Resemblance


@pytest.mark.parametrize("smoothing", [1e-6, 0.1])
def test_a_class_that_is_an_old_one_is_recognised_with_or_without_label_smoothing(smoothing):
    probabilities = np.full((10, 5), smoothing / 5)
    probabilities[:, 2] += 1 - smoothing
    assert Resemblance.from_logits(np.log(probabilities), 1.0).endangers_old_classes()
