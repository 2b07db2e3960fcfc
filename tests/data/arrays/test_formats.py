"""Training and validation arrays are recognised by their names."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.builders.trained_classifiers import blob_model
from tests.data.arrays.test_numpy_files import EXPECTED_LOSS, X, Y
from tests.support import assert_close, blobs, mlp


@pytest.mark.parametrize(
    "names", [("x", "y", "val_x", "val_y"), ("X_Train", "Y_TRAIN", "x_test", "y_Test")]
)
@pytest.mark.parametrize("container", ["folder", "savez", "savez_compressed"])
def test_usual_array_names_are_found_in_folders_and_archives(tmp_path, names, container):
    arrays = dict(zip(names, (X, Y, X[:7], Y[:7]), strict=True))
    path = tmp_path / "d.npz"
    if container == "folder":
        path = tmp_path
        (path / ".DS_Store").write_bytes(b"\0")
        (path / "._x.npy").write_bytes(b"\0")
        for name, array in arrays.items():
            np.save(path / name, array)
    else:
        getattr(np, container)(path, **arrays)
    history = mlp().fit(Data.open(path), Settings(epochs=1, learning_rate=0))
    assert_close(history.epochs[0].loss, EXPECTED_LOSS)
    assert history.info.validation_samples == 7


@pytest.mark.parametrize(
    "pattern", ["{split}/{name}", "set/{split}/{name}", "{split}/{name}_{split}"]
)
@pytest.mark.parametrize("is_archive", [True, False])
def test_split_subfolders_are_splits(tmp_path, pattern, is_archive):
    arrays = {}
    for split, (x, y) in {"train": blobs(60), "test": blobs(9)}.items():
        arrays[pattern.format(split=split, name="x")] = x
        arrays[pattern.format(split=split, name="y")] = y
    if is_archive:
        path = tmp_path / "d.npz"
        np.savez(path, **arrays)
    else:
        for name, array in arrays.items():
            file = tmp_path / f"{name}.npy"
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, array)
        path = file.parents[1]
    info = blob_model().fit(Data.open(path), Settings(epochs=0)).info
    assert (info.samples, info.validation_samples) == (60, 9)


def test_a_test_split_does_not_replace_an_unrecognised_training_split(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "d.npz", images=x, classes=y, x_test=x, y_test=y)
    with pytest.raises(DataError, match="needs x and y"):
        blob_model().fit(Data.open(tmp_path / "d.npz"))
