import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, ModelError, WriteError, load
from tests.support import assert_close, blobs, mlp, needs_posix, require


def contents(**manifest):
    manifest = {
        "models": ["sub/net.circle"],
        "model-types": ["circle"],
        "configs": ["c.cfg"],
        **manifest,
    }
    return {
        "metadata/MANIFEST": json.dumps(manifest).encode(),
        "metadata/c.cfg": b"BACKENDS=cpu\n",
        "sub/net.circle": mlp(format="circle").to_bytes(),
    }


def write(path, files, top=""):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(top + name, data)
        return path
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


@pytest.mark.parametrize(("source", "top"), [("pkg", ""), ("pkg.zip", ""), ("pkg.zip", "pkg/")])
def test_packages_in_and_out(cli, project, source, top):
    write(project / source, contents(), top)
    for output in "out", "out", "out.zip", "bare.circle":
        cli(source, "--data", "d.npz", "--learning-rate", 0.1, "-o", output)
    trained = Path("bare.circle").read_bytes()
    assert trained != contents()["sub/net.circle"]
    for name, data in (contents() | {"sub/net.circle": trained}).items():
        assert Path("out", name).read_bytes() == zipfile.ZipFile("out.zip").read(name) == data


def test_onert_loads_a_package_made_from_a_bare_file(tmp_path):
    model, (x, y) = mlp(format="circle"), blobs(3)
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
def test_a_manifest_may_not_leave_the_package(tmp_path, name, key, path):
    with pytest.raises(ModelError, match="leaves the package"):
        load(write(tmp_path / name, contents(**{key: [path]})))


def test_neither_may_a_zip_entry(tmp_path):
    with pytest.raises(ModelError, match="leaves the package"):
        load(write(tmp_path / "pkg.zip", contents() | {"../outside": b""}))


@needs_posix
def test_nor_may_a_link(tmp_path):
    (write(tmp_path / "pkg", contents()) / "link").symlink_to(tmp_path / "pkg.zip")
    with pytest.raises(ModelError, match="leaves the package"):
        load(tmp_path / "pkg")


def test_another_folder_is_not_written_into(tmp_path):
    (tmp_path / "thesis.txt").write_text("keep")
    with pytest.raises(WriteError, match="is no nnpackage"):
        mlp().save(f"{tmp_path}/")
