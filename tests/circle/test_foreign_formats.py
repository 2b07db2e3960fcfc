"""A model in another format is named as what it is, with the next step."""

import zipfile

import pytest

from onert_train import ModelError, load

ONNX = b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:" + bytes(64)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", ONNX, "ONNX"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras"),
        ("m.gguf", b"GGUF" + bytes(64), "weights without a graph"),
        ("m.tflite", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=words):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "member", "words"),
    [("m.pt", "m/data.pkl", "PyTorch"), ("m.keras", "config.json", "Keras")],
)
def test_a_foreign_archive_is_named(tmp_path, name, member, words):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr(member, "{}")
    with pytest.raises(ModelError, match=words):
        load(tmp_path / name)


def test_a_model_is_not_written_under_a_foreign_suffix(cli, project):
    assert "m.onnx" in cli("m.tflite", "--data", "d.npz", "-o", "m.onnx", status=1).err
