"""Arrays as people save them give the clean result, or a message that names the cause."""

import pickle
import tracemalloc

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings
from tests.support import Recorder, assert_close, blobs, cnn, dense, mlp, normal

X, Y = np.rint(blobs()[0] * 4 + 20), blobs()[1]
CLEAN = mlp().evaluate(Data(X, Y)).loss


@pytest.fixture
def saved(tmp_path):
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
def test_forms_of_inputs(saved, x):
    assert mlp().evaluate(saved(x=x)).loss == CLEAN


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
def test_forms_of_labels(saved, y):
    assert mlp().evaluate(saved(y=y)).loss == CLEAN


def test_bool_inputs_and_a_missing_channel_axis():
    b, x = GraphBuilder(), normal(5, 4, 3) > 0
    assert (
        b.build(b.op("NEG", b.input((1, 4, 3, 1)))).predict(x)[0].tolist()
        == (-1.0 * x[..., None]).tolist()
    )


@pytest.mark.parametrize(
    "names", [("x", "y", "val_x", "val_y"), ("X_Train", "Y_TRAIN", "x_test", "y_Test")]
)
@pytest.mark.parametrize("form", ["folder", "savez", "savez_compressed"])
def test_names_in_folders_and_archives(tmp_path, names, form):
    arrays, path = dict(zip(names, (X, Y, X[:7], Y[:7]), strict=True)), tmp_path / "d.npz"
    if form == "folder":
        path = tmp_path
        (path / ".DS_Store").write_bytes(b"\0")
        (path / "._x.npy").write_bytes(b"\0")
        for name, array in arrays.items():
            np.save(path / name, array)
    else:
        getattr(np, form)(path, **arrays)
    history = mlp().fit(Data.open(path), Settings(epochs=1, learning_rate=0))
    assert_close(history.epochs[0].loss, CLEAN)
    assert history.info.validation_samples == 7


def with_value(array, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[41] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": with_value(X, np.nan)}, r"x.npy, row 41 holds nan"),
        ({"x": with_value(X, 1e300, "f8")}, r"x.npy, row 41 holds 1e\+300"),
        ({"y": with_value(Y, 3)}, r"y.npy, row 41 holds 3, .* 0 to 2"),
        ({"y": with_value(Y, -1)}, r"y.npy, row 41 holds -1"),
        ({"y": with_value(Y, 0.5, "f4")}, r"y.npy, row 41 holds 0.5"),
        ({"y": with_value(np.array(["ant", "bee"])[Y % 2], "Bee")}, "row 41 has the class 'Bee'"),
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
def test_what_is_wrong_is_named(saved, arrays, message):
    with pytest.raises(DataError, match=message):
        mlp().fit(saved(**arrays))


def test_channels_first_data_is_not_reshaped_in_silence():
    with pytest.raises(DataError, match=r"\[2,3,12,12\].*\[1,12,12,3\].*NCHW"):
        cnn().predict(normal(2, 3, 12, 12))


def test_objects_are_never_unpickled(saved, tmp_path, monkeypatch):
    data = saved(x=np.array([{"a": 1}] * 60))
    for name in "load", "loads":
        monkeypatch.setattr(pickle, name, lambda *a, **k: pytest.fail("unpickled"))
    with pytest.raises(DataError, match="pickled Python objects"):
        mlp().fit(data)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "not a NumPy"), (40, "not a NumPy"), (500, "cut short")]
)
def test_a_file_that_is_cut_short(saved, tmp_path, size, message):
    data = saved()
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:size])
    with pytest.raises(DataError, match=message):
        mlp().fit(data)


def test_a_token_outside_the_table_names_its_row():
    b = GraphBuilder()
    model = b.build(b.op("GATHER", normal(9, 2), b.input((1, 3), np.int32)))
    with pytest.raises(DataError, match=r"row 1 holds 9.* 0 to 8"):
        model.predict(np.array([[0, 1, 2], [3, 9, 4]]))


@pytest.mark.parametrize("shape", [(1, 4, 5, 3), (1, 3, 4, 5)])
def test_mean_and_std_per_channel(shape):
    b, x, mean = GraphBuilder(), normal(2, *shape[1:]), np.array([1, 2, 3])
    (y,) = b.build(b.op("NEG", b.input(shape))).predict(Data(x, input_mean=[1, 2, 3], input_std=2))
    assert_close(y, ((mean if shape[-1] == 3 else mean[:, None, None]) - x) / 2)


def test_a_split_of_sorted_data_has_every_class_or_warns():
    order, notes = np.argsort(Y), Recorder()
    settings = {"epochs": 1, "learning_rate": 0, "validation_split": 0.2}
    history = mlp().fit(Data(X[order], Y[order]), Settings(**settings), notes)
    assert history.final.outputs[0].confusion.sum(axis=1).tolist() == [4, 4, 4]
    assert not notes.said("misses")
    mlp().fit(Data(X[order], Y[order]), Settings(**settings, shuffle=False), notes)
    assert notes.said("misses the classes 0, 1")


def test_memory_grows_neither_with_the_data_nor_with_the_steps(saved):
    def peak(samples, epochs):
        b = GraphBuilder()
        model, data = (
            b.build(dense(b, b.input((1, 2000)), 3)),
            saved(np.ones((samples, 2000), np.float32), np.arange(samples) % 3),
        )
        tracemalloc.start()
        model.fit(data, Settings(epochs=epochs, batch_size=2, learning_rate=0.001))
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(4000, 1) < peak(400, 1) + 200_000  # The data itself grows by 29 MB.


@pytest.mark.parametrize("name", ["d.npz", "d.csv"])
def test_data_follows_a_file_that_is_replaced(tmp_path, name):
    data = Data.open(tmp_path / name)
    for count in 60, 30:
        np.savez(tmp_path / "new.npz", x=X[:count], y=Y[:count])
        np.savetxt(
            tmp_path / "new.csv", np.c_[X, Y][:count], header="a b c d e f label", comments=""
        )
        (tmp_path / name).with_stem("new").replace(tmp_path / name)
        assert mlp().evaluate(data).samples == count
