import pytest

from tests.builders.task_datasets import write_detection_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A folder in YOLO's layout with 32 training images and 8 validation images."""
    return write_detection_dataset(tmp_path_factory.mktemp("boxes"), "yolo", (32, 8))
