"""The library accepts common ways to pass data, and tells the user how to fix a wrong call."""

import io

import pytest

from onert_train import Data, Error, Model, Observer, Settings, load
from tests.support import blobs, mlp

X, Y = blobs()


def test_paths_and_lists_of_labels_are_accepted_as_data(project):
    expected = mlp().evaluate(Data(X, Y)).loss
    for data in (
        project / "d.npz",
        str(project / "d.npz"),
        Data(X, Y.tolist()),
        Data(X, ["abc"[i] for i in Y]),
    ):
        assert mlp().evaluate(data).loss == pytest.approx(mlp().fit(data).before.loss) == expected


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda model: model.fit(X, Y), r"fit\(Data\(x, y\)\)"),
        (lambda model: model.evaluate((X, Y)), r"evaluate\(Data\(x, y\)\)"),
        (lambda model: model.fit(list(zip(X, Y, strict=True))), "from_samples"),
        (lambda model: model.fit(Data(X, Y), {"epochs": 1}), r"Settings\(epochs"),
        (lambda model: model.fit(Data(X, Y), None, Observer), r"Observer\(\)"),
        (lambda model: model.check(Settings()), "settings="),
        (lambda model: model.fit(Data(X.tolist(), Y)), "go into one array"),
        (lambda model: model.set_weights([X]), "dictionary by name"),
        (lambda model: model.save(io.BytesIO()), "to_bytes"),
        (lambda model: model.stepper().step(X, Y, learning_rate=-1), "0 or more"),
        (lambda model: model.stepper().step(X, Y, learning_rate="0.1"), "a number"),
        (lambda _: Model("m.tflite"), r"load\(path\)"),
        (lambda _: load(io.StringIO("")), "'rb'"),
        (lambda _: load(io.BytesIO()), "at its end"),
        (lambda _: Settings(loss={0: "mse"}), "names of outputs"),
        (lambda _: Settings(class_weights={1: 2.0}), "for each class from 0"),
        (lambda _: Data.from_samples(zip(X, Y, strict=True)), r"list\(zip\)"),
        (lambda _: Data(X, Y, input_range="0-1"), r"one of 0\.\.1"),
    ],
)
def test_the_error_for_a_wrong_call_says_how_to_fix_it(call, advice):
    with pytest.raises(Error, match=advice):
        call(mlp())
