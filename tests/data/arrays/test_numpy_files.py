"""Arrays as people save them give the expected result, or an error that names the cause."""

import pickle
import tracemalloc

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings
from tests.support import blobs, dense, mlp

X = np.rint(blobs()[0] * 4 + 20)
Y = blobs()[1]
EXPECTED_LOSS = mlp().evaluate(Data(X, Y)).loss


@pytest.fixture
def save_arrays(tmp_path):
    """Return a function that saves x.npy and y.npy, and opens their folder."""

    def save(x=X, y=Y):
        np.save(tmp_path / "x.npy", x, allow_pickle=True)
        np.save(tmp_path / "y.npy", y)
        return Data.open(tmp_path)

    return save


@pytest.mark.parametrize(
    "x",
    [
        *(X.astype(t) for t in ("f8", "f2", "u1", "i8", ">f4", ">i2")),
        np.asfortranarray(X),
        X[:, None],
        X[..., None],
    ],
)
def test_inputs_may_have_any_dtype_order_or_unit_axes(save_arrays, x):
    assert mlp().evaluate(save_arrays(x=x)).loss == EXPECTED_LOSS


@pytest.mark.parametrize(
    "y",
    [
        *(Y.astype(t) for t in ("u1", ">i4", "f4", "U2", "S2")),
        Y[:, None],
        np.array(["ant", "bee", "cat"])[Y],
        *(np.eye(3, dtype=t)[Y] for t in ("f8", "u1", "?")),
        np.eye(3)[Y][:, None],
    ],
)
def test_labels_may_be_indices_names_or_one_hot(save_arrays, y):
    assert mlp().evaluate(save_arrays(y=y)).loss == EXPECTED_LOSS


def replace_row_41(array, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[41] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": replace_row_41(X, np.nan)}, r"x.npy, row 41 holds nan"),
        ({"x": replace_row_41(X, 1e300, "f8")}, r"x.npy, row 41 holds 1e\+300"),
        ({"y": replace_row_41(Y, 3)}, r"y.npy, row 41 holds 3, .* 0 to 2"),
        ({"y": replace_row_41(Y, -1)}, r"y.npy, row 41 holds -1"),
        ({"y": replace_row_41(Y, 0.5, "f4")}, r"y.npy, row 41 holds 0.5"),
        (
            {"y": replace_row_41(np.array(["ant", "bee"])[Y % 2], "Bee")},
            "row 41 has the class 'Bee'",
        ),
        ({"y": Y[:50]}, r"x.npy has 60 samples, but .*y.npy has 50"),
        ({"x": X[:1]}, r"x.npy has 1 samples, but"),
        ({"x": X[:, :5]}, r"\[60,5\], but the input 'x' is \[1,6\]"),
        ({"y": np.eye(4)[Y]}, r"\[60,4\], but the output 'y' is \[1,3\]"),
        ({"y": np.array(list("abcd"))[np.arange(60) % 4]}, "--num-classes"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": X.astype("U4")}, "holds text"),
        ({"x": X.astype(complex)}, "complex128"),
    ],
)
def test_invalid_arrays_are_reported_with_their_row(save_arrays, arrays, message):
    with pytest.raises(DataError, match=message):
        mlp().fit(save_arrays(**arrays))


def test_objects_are_never_unpickled(save_arrays, tmp_path, monkeypatch):
    data = save_arrays(x=np.array([{"a": 1}] * 60))
    for name in "load", "loads":
        monkeypatch.setattr(pickle, name, lambda *a, **k: pytest.fail("unpickled"))
    with pytest.raises(DataError, match="pickled Python objects"):
        mlp().fit(data)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "not a NumPy"), (40, "not a NumPy"), (500, "cut short")]
)
def test_a_truncated_file_is_refused(save_arrays, tmp_path, size, message):
    data = save_arrays()
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:size])
    with pytest.raises(DataError, match=message):
        mlp().fit(data)


def test_memory_does_not_grow_with_the_dataset_or_the_steps(save_arrays):
    def measure_peak(samples, epochs):
        b = GraphBuilder()
        model = b.build(dense(b, b.input((1, 2000)), 3))
        data = save_arrays(np.ones((samples, 2000), np.float32), np.arange(samples) % 3)
        tracemalloc.start()
        model.fit(data, Settings(epochs=epochs, batch_size=2, learning_rate=0.001))
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert measure_peak(4000, 1) < measure_peak(400, 1) + 200_000  # The data itself grows by 29 MB.


@pytest.mark.parametrize("name", ["d.npz", "d.csv"])
def test_data_rereads_a_replaced_file(tmp_path, name):
    data = Data.open(tmp_path / name)
    for count in 60, 30:
        np.savez(tmp_path / "new.npz", x=X[:count], y=Y[:count])
        np.savetxt(
            tmp_path / "new.csv", np.c_[X, Y][:count], header="a b c d e f label", comments=""
        )
        (tmp_path / name).with_stem("new").replace(tmp_path / name)
        assert mlp().evaluate(data).samples == count
