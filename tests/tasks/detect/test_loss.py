"""The gradients of the detection losses."""

import pytest

from onert_train import Settings
from tests.tasks.detect.helpers import DETECTORS


@pytest.mark.parametrize("name", ["shared heads", "softmax", "mediapipe", "yolo", "yolo in pixels"])
def test_gradients_match_finite_differences(dataset, name):
    assert DETECTORS[name]().check(dataset, Settings(num_classes="auto")) < 1e-4
