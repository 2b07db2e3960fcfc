"""The declared dependencies, the extension's build options, and missing optional parts."""

import runpy
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from types import ModuleType

import pytest

from onert_train import SettingsError
from onert_train.training.distributed import MpiCluster
from tests.support import ROOT, require


def test_the_required_threadpoolctl_is_new_enough_for_numpy_2():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "threadpoolctl>=3.5" in project["dependencies"]


@pytest.mark.parametrize("is_free_threaded", [0, 1])
def test_the_extension_uses_the_stable_abi_except_on_free_threaded_python(
    monkeypatch, is_free_threaded
):
    get_config_var = sysconfig.get_config_var

    def fake_config_var(name):
        return is_free_threaded if name == "Py_GIL_DISABLED" else get_config_var(name)

    setup_arguments = {}
    monkeypatch.setattr(require("setuptools"), "setup", setup_arguments.update)
    monkeypatch.setattr(sysconfig, "get_config_var", fake_config_var)
    runpy.run_path(str(ROOT / "setup.py"))
    (extension,) = setup_arguments["ext_modules"]
    for abi_option in extension.py_limited_api, extension.define_macros, setup_arguments["options"]:
        assert bool(abi_option) == (not is_free_threaded)


def test_mpi4py_without_an_mpi_library_says_how_to_install_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", ModuleType("mpi4py"))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(SettingsError, match=r"needs an MPI library.*pip install mpich"):
        MpiCluster()


@pytest.mark.parametrize(
    ("module", "extra", "options"),
    [
        ("matplotlib.figure", "plot", ["--plot", "p.png"]),
        ("PIL.Image", "images", ["--data", "photos"]),
    ],
)
def test_a_missing_extra_says_how_to_install_it(cli, project, monkeypatch, module, extra, options):
    Path("photos/a").mkdir(parents=True)
    Path("photos/a/1.png").touch()
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "onert-train[{extra}]"' in cli("m.tflite", *options, status=1).err


def test_a_missing_c_extension_is_reported_once_unless_numpy_was_requested(project):
    script = (
        "import sys; sys.modules['onert_train.kernels._native'] = None; import onert_train.__main__"
    )
    for options, count in ([], 1), (["--backend", "numpy"], 0):
        command = [sys.executable, "-c", script, "m.tflite", "--data", "d.npz", *options]
        assert subprocess.check_output(command, cwd=project).count(b"was not built") == count
