import numpy as np
import pytest

from tests.support import blobs, mlp
from tests.upstream.helpers import write_raw_files


@pytest.fixture
def raw_dataset(cli):
    """Inputs and one-hot targets, written as raw files to the test's folder along with m.circle."""
    mlp(format="circle").save("m.circle")
    x, labels = blobs(100)
    targets = np.eye(3)[labels]
    write_raw_files(x, targets)
    return x, targets
