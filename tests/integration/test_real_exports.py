"""Real exports of LabelMe and CVAT."""

import pytest

from onert_train import Data
from tests.support import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize("tool", ["labelme", "cvat1.1"])
def test_real_exports_are_read(tool):
    data = Data.open(SHARED / "data/label_formats" / tool)
    boxes = data.load("boxes").first_target
    assert len(boxes) == 4
    assert {"bird", "crack", "strawberry"} <= set(boxes.classes)
    assert len(data.load("masks").first_target.statistics.class_indices) == len(boxes.classes) + 1
