"""Formats are tried in order, and a format can be added from outside the package."""

import numpy as np
import pytest

from onert_train import Data, DataError
from onert_train.data import registry
from onert_train.data.base import DataFormat, FormatHints, Splits
from onert_train.data.columns import ArrayColumn
from onert_train.data.registry import open_path, register_format
from tests.builders.trained_classifiers import FLOWER_CLASSES, write_flower_folders
from tests.support import blobs, mlp


class RawFloatsFormat(DataFormat):
    """Rows of six features and a label, as raw float32."""

    def __init__(self, suffix):
        self.suffix = suffix

    def matches(self, data):
        return data.suffix == self.suffix

    def read(self, data):
        rows = np.fromfile(data.path, np.float32).reshape(-1, 7)
        origin = str(data.path)
        return Splits([ArrayColumn(rows[:, :6], origin), ArrayColumn(rows[:, 6], origin)])


@pytest.mark.parametrize("suffix", [".floats", ".csv"])
def test_a_registered_format_is_tried_first(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(registry, "FORMATS", list(registry.FORMATS))
    register_format(RawFloatsFormat(suffix))
    x, y = blobs()
    path = tmp_path / f"data{suffix}"
    np.c_[x, y].astype(np.float32).tofile(path)
    assert mlp().evaluate(Data.open(path)).loss == mlp().evaluate(Data(x, y)).loss


def test_an_unknown_data_kind_is_treated_like_none(tmp_path):
    write_flower_folders(tmp_path, FLOWER_CLASSES, per_class=1)
    _, labels = open_path(tmp_path, FormatHints(expected="keypoints")).train
    assert labels.read_all().tolist() == FLOWER_CLASSES


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        (FormatHints(), "has neither x.npy and y.npy nor a subfolder"),
        (FormatHints(label_column="y"), "--label-column goes with a CSV file"),
        (FormatHints(expected="text"), "texts must be in a CSV or JSONL file"),
    ],
)
def test_a_folder_in_no_format_is_explained(tmp_path, hints, message):
    with pytest.raises(DataError, match=message):
        open_path(tmp_path, hints)


@pytest.mark.parametrize(
    ("name", "content", "description"),
    [
        ("drawing.svg", b"<svg/>", "a single image"),
        ("x.pdf", b"%PDF", "a .pdf file"),
    ],
)
def test_a_file_in_no_format_is_described(cli, project, name, content, description):
    (project / name).write_bytes(content)
    error = cli("m.tflite", "--data", name, status=1).err
    assert description in error and "--data takes" in error and "damaged" not in error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xlsx", b"PK\5\6" + bytes(18), "is a spreadsheet.* Save it as CSV"),
        ("t.parquet", b"PAR1", "is an Apache Arrow table.* Save it as CSV"),
        ("t.h5", b"\x89HDF", "is an HDF5 file.* numpy.savez"),
        ("t.pkl", b"\x80\4", "is a pickle.* numpy.savez"),
        ("t.csv.gz", b"\x1f\x8b", "is an archive.* Unpack it"),
    ],
)
@pytest.mark.parametrize(
    "hints",
    [FormatHints(), FormatHints("y"), FormatHints(expected="text"), FormatHints(expected="corpus")],
    ids=["any", "column", "text", "corpus"],
)
def test_an_unsupported_format_is_named_with_the_next_step(tmp_path, name, content, message, hints):
    (tmp_path / name).write_bytes(content)
    for path in tmp_path / name, tmp_path:
        with pytest.raises(DataError, match=f"{name} {message}"):
            open_path(path, hints)
