import gc
import os
from typing import NamedTuple

import numpy as np
import pytest

from onert_train import cli as command_line
from onert_train.kernels.backend import load_backend
from tests.support import SHARED, blobs, mlp, run_example


def pytest_collection_finish():
    """Each `fit` collects garbage, and need not search the tests and their imports for it."""
    gc.freeze()


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    # CI has a compiler, so there a missing extension is a failure.
    if request.param != load_backend("auto").name == "numpy" and not os.environ.get("CI"):
        pytest.skip("the C extension was not built")
    return request.param


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        result = Result(command_line.run(list(map(str, arguments))), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def project(tmp_path):
    """A folder with m.tflite, and d.npz, x.npy and y.npy to train it on."""
    x, y = blobs()
    mlp().save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", x=x, y=y)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    return tmp_path


@pytest.fixture(scope="session")
def mobilenet(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "mobilenetv2.circle"
    run_example("mobilenetv2/build_model.py", path)
    return path


@pytest.fixture
def shared_folder():
    """Skip a test that needs the shared models if they are absent. In CI, fail it."""
    if not SHARED.is_dir():
        reason = f"{SHARED} does not exist"
        if os.environ.get("CI"):
            pytest.fail(f"{reason}; CI must have it", pytrace=False)
        pytest.skip(reason)
    return SHARED
