"""Reading and writing of nnpackages, as folders and as zips."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, ModelError, WriteError, load
from tests.support import assert_close, blobs, mlp, needs_posix, require


def make_files(**overrides):
    """Return the files of a package by path. `overrides` replace entries of its manifest."""
    manifest = {
        "models": ["sub/net.circle"],
        "model-types": ["circle"],
        "configs": ["c.cfg"],
        **overrides,
    }
    return {
        "metadata/MANIFEST": json.dumps(manifest).encode(),
        "metadata/c.cfg": b"BACKENDS=cpu\n",
        "sub/net.circle": mlp(format="circle").to_bytes(),
    }


def write_files(path, files, zip_root=""):
    """Write `files` as a zip or a folder, depending on the suffix of `path`, and return `path`."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(zip_root + name, data)
        return path
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("source", "zip_root"), [("pkg", ""), ("pkg.zip", ""), ("pkg.zip", "pkg/")]
)
def test_a_trained_package_keeps_its_other_files(cli, project, source, zip_root):
    write_files(project / source, make_files(), zip_root)
    # "out" comes twice, so that an existing folder is written too.
    for output in "out", "out", "out.zip", "bare.circle":
        cli(source, "--data", "d.npz", "--learning-rate", 0.1, "-o", output)
    trained = Path("bare.circle").read_bytes()
    assert trained != make_files()["sub/net.circle"]
    for name, data in (make_files() | {"sub/net.circle": trained}).items():
        assert Path("out", name).read_bytes() == zipfile.ZipFile("out.zip").read(name) == data


def test_onert_loads_a_package_made_from_a_bare_file(tmp_path):
    model = mlp(format="circle")
    x, y = blobs(3)
    model.save(f"{tmp_path}/pkg/")
    require("onert")
    sessions = require("benchmarks.onert_session")
    session = sessions.OnertSession(tmp_path / "pkg", batch_size=3, learning_rate=0.1)
    assert_close(model.evaluate(Data(x, y)).loss, session.step(x, np.eye(3)[y]))


@pytest.mark.parametrize("name", ["pkg", "pkg.zip"])
@pytest.mark.parametrize("key", ["models", "configs"])
@pytest.mark.parametrize(
    "path",
    ["../net.circle", "/net.circle", "sub/../../net.circle", "..\\net.circle", "C:net.circle"],
)
def test_a_manifest_path_outside_the_package_is_refused(tmp_path, name, key, path):
    with pytest.raises(ModelError, match="leaves the package"):
        load(write_files(tmp_path / name, make_files(**{key: [path]})))


def test_a_zip_entry_outside_the_package_is_refused(tmp_path):
    with pytest.raises(ModelError, match="leaves the package"):
        load(write_files(tmp_path / "pkg.zip", make_files() | {"../outside": b""}))


@needs_posix
def test_a_link_out_of_the_package_is_refused(tmp_path):
    (write_files(tmp_path / "pkg", make_files()) / "link").symlink_to(tmp_path / "pkg.zip")
    with pytest.raises(ModelError, match="leaves the package"):
        load(tmp_path / "pkg")


def test_a_folder_that_is_not_a_package_is_not_written_into(tmp_path):
    (tmp_path / "thesis.txt").write_text("keep")
    with pytest.raises(WriteError, match="is no nnpackage"):
        mlp().save(f"{tmp_path}/")
