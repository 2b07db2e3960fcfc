"""Calls as newcomers write them are accepted, or answered with what to write."""

import io
import pickle
import runpy
import sys
import sysconfig
import tomllib
from types import ModuleType

import numpy as np
import pytest

from onert_train import Data, Error, Model, Observer, Settings, SettingsError, load
from onert_train.training.cluster import MpiCluster
from tests.support import ROOT, Recorder, blobs, mlp, normal, require

X, Y = blobs()


def test_paths_and_lists_of_labels_are_accepted(project):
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
        (lambda m: m.fit(X, Y), r"fit\(Data\(x, y\)\)"),
        (lambda m: m.evaluate((X, Y)), r"evaluate\(Data\(x, y\)\)"),
        (lambda m: m.fit(list(zip(X, Y, strict=True))), "from_samples"),
        (lambda m: m.fit(Data(X, Y), {"epochs": 1}), r"Settings\(epochs"),
        (lambda m: m.fit(Data(X, Y), None, Observer), r"Observer\(\)"),
        (lambda m: m.check(Settings()), "settings="),
        (lambda m: m.fit(Data(X.tolist(), Y)), "go into one array"),
        (lambda m: m.set_weights([X]), "dictionary by name"),
        (lambda m: m.save(io.BytesIO()), "to_bytes"),
        (lambda m: m.stepper().step(X, Y, learning_rate=-1), "0 or more"),
        (lambda m: m.stepper().step(X, Y, learning_rate="0.1"), "a number"),
        (lambda m: Model("m.tflite"), r"load\(path\)"),
        (lambda m: load(io.StringIO("")), "'rb'"),
        (lambda m: load(io.BytesIO()), "at its end"),
        (lambda m: Settings(loss={0: "mse"}), "names of outputs"),
        (lambda m: Settings(class_weights={1: 2.0}), "for each class from 0"),
        (lambda m: Data.from_samples(zip(X, Y, strict=True)), r"list\(zip\)"),
        (lambda m: Data(X, Y, input_range="0-1"), r"one of 0\.\.1"),
    ],
)
def test_the_error_says_what_to_write(call, advice):
    with pytest.raises(Error, match=advice):
        call(mlp())


def test_class_weights_by_index_are_their_values():
    assert Settings(class_weights={1: 4, 0: 1}).class_weights == (1, 4)


def test_targets_that_a_probability_can_never_reach_get_a_warning():
    mlp(ending="LOGISTIC").fit(Data(X, 255 * np.eye(3)[Y]), Settings(epochs=0), notes := Recorder())
    assert notes.said("values outside 0 to 1")


def test_a_loss_that_mixes_samples_is_refused():
    def broadcasting(outputs, targets):
        errors = outputs[0] - targets[0]
        return (errors**2).mean(axis=1), [2 * errors.mean(axis=1, keepdims=True)]

    with pytest.raises(SettingsError, match="must not mix samples"):
        mlp((6, 1), None).fit(Data(X, normal(60)), Settings(loss=broadcasting))


def test_mpi4py_without_a_library_advises_a_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", ModuleType("mpi4py"))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(SettingsError, match=r"needs an MPI library.*pip install mpich"):
        MpiCluster()


def test_threadpoolctl_is_new_enough_to_see_numpy_2():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "threadpoolctl>=3.5" in project["dependencies"]


@pytest.mark.parametrize("is_free_threaded", [0, 1])
def test_the_stable_abi_is_asked_for_only_where_there_is_one(monkeypatch, is_free_threaded):
    given, variable = {}, sysconfig.get_config_var
    monkeypatch.setattr(require("setuptools"), "setup", given.update)
    monkeypatch.setattr(
        sysconfig,
        "get_config_var",
        lambda n: is_free_threaded if n == "Py_GIL_DISABLED" else variable(n),
    )
    runpy.run_path(str(ROOT / "setup.py"))
    (extension,) = given["ext_modules"]
    asked = extension.py_limited_api, extension.define_macros, given["options"]
    assert list(map(bool, asked)) == [not is_free_threaded] * 3


def test_data_that_has_been_used_still_pickles(project):
    data = Data(project / "x.npy", project / "y.npy")
    expected = mlp().evaluate(data).loss
    assert mlp().evaluate(pickle.loads(pickle.dumps(data))).loss == expected
