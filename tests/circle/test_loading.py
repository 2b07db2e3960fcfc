"""A loaded model no longer depends on its file."""

from onert_train import load
from tests.circle.helpers import train_to_bytes
from tests.support import mlp


def test_a_large_file_may_be_overwritten_after_loading(tmp_path):
    path = tmp_path / "m.tflite"
    mlp((6, 1000, 1000, 3)).save(path)
    expected = train_to_bytes(load(path))
    model = load(path)
    path.write_bytes(b"gone")
    assert train_to_bytes(model) == expected
