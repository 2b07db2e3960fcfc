"""The `predict` command."""

import csv
import json
from pathlib import Path

import numpy as np

from onert_train import GraphBuilder


def test_predict_writes_several_outputs_to_npz_numbered_or_named_files(cli, project):
    b = GraphBuilder()
    x = b.input((1, 6))
    b.build(b.op("NEG", x, name="a/../minus"), b.op("ABS", x, name="size")).save("two.circle")
    for outputs in ["all.npz"], ["row.npy"], ["size=s.npy", "-o", "first.npy"]:
        cli("predict", "two.circle", "--input", "x.npy", "-o", *outputs)
    assert list(np.load("all.npz")) == ["a___minus", "size"]
    for minus, size in (
        np.load("all.npz").values(),
        map(np.load, ["row.npy", "row.1.npy"]),
        map(np.load, ["first.npy", "s.npy"]),
    ):
        assert (minus == -np.load("x.npy")).all()
        assert (size == np.abs(minus)).all()


def test_predict_writes_the_format_of_the_suffix(cli, project):
    Path("names.txt").write_text("=SUM(A1)\nb, c\nd")
    arguments = ["predict", "m.tflite", "--input", "x.npy", "--labels", "names.txt", "-o"]
    for suffix in "npy", "CSV", "tsv", "json":
        cli(*arguments, f"p.{suffix}")
    expected = np.load("p.npy")
    for name, delimiter in ("p.CSV", ","), ("p.tsv", "\t"):
        header, *rows = csv.reader(Path(name).read_text().splitlines(), delimiter=delimiter)
        assert header == ["'=SUM(A1)", "b, c", "d"]  # The quote disarms a spreadsheet formula.
        assert (np.float32(rows) == expected).all()
    assert (np.float32(json.loads(Path("p.json").read_text())["y"]) == expected).all()
    assert "but not p.xlsx" in cli(*arguments, "p.xlsx", status=1).err
