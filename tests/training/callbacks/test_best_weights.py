"""`--keep-best`."""

import pytest

from tests.builders.trained_classifiers import blob_model


@pytest.mark.parametrize("split", [[], ["--validation-split", 0.3]])
def test_the_starting_weights_are_kept_if_no_epoch_is_better(cli, project, split):
    path = project / "trained.tflite"
    blob_model().save(path)
    before = path.read_bytes()
    diverging = ["--learning-rate", 3, "--epochs", 2]
    out = cli(path, "--data", "d.npz", *diverging, "--keep-best", "-o", path, *split).out
    assert path.read_bytes() == before
    assert "Warning: no epoch is better than the starting weights" in out
