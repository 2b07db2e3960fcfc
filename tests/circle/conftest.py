import pytest

from onert_train import load


@pytest.fixture
def load_bytes(tmp_path):
    """A function that writes a model's bytes to in.tflite and loads that file."""

    def write_and_load(content):
        (tmp_path / "in.tflite").write_bytes(content)
        return load(tmp_path / "in.tflite")

    return write_and_load
