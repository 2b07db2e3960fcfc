import pytest

from onert_train import Data, Settings
from tests.support import cnn


@pytest.fixture(scope="session")
def float_path(tmp_path_factory):
    """The file of a float CNN that is trained on the shared data."""
    # Imported late: the module skips without the quantizer, which a conftest.py must not do.
    from tests.training.qat.helpers import CLASS_NAMES, X, Y

    model = cnn()
    model.fit(Data(X, CLASS_NAMES[Y]), Settings(epochs=15, learning_rate=0.01))
    path = tmp_path_factory.mktemp("float") / "m.tflite"
    model.save(path)
    return path
