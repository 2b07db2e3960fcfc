import pytest

from onert_train import Data
from tests.support import mlp
from tests.tasks.distillation.helpers import X, Y, save, train


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The path of a trained classifier with the classes a, b and c."""
    model = train(mlp((6, 16, 3)), Data(X, Y, labels=["a", "b", "c"]))
    return save(model, tmp_path_factory.mktemp("teacher") / "teacher.tflite")
