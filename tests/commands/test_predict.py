"""The `predict` command."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder
from tests.builders.task_datasets import write_text_dataset
from tests.builders.task_models import make_text_classifier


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


@pytest.mark.parametrize("suffix", ["npy", "npz", "csv", "json"])
@pytest.mark.parametrize("task", [[], ["--task", "classify"]])
def test_a_file_does_not_depend_on_the_batches_that_it_is_written_in(cli, project, suffix, task):
    b = GraphBuilder()
    b.build(b.op("NEG", b.input((1, 6)), name="y")).save("exact.tflite")
    for batch_size in 7, 64:
        options = ["--batch-size", batch_size, "-o", f"{batch_size}.{suffix}", *task]
        cli("predict", "exact.tflite", "x.npy", *options)
    if suffix == "npz":
        np.testing.assert_equal(dict(np.load("7.npz")), dict(np.load("64.npz")))
    else:
        assert Path(f"7.{suffix}").read_bytes() == Path(f"64.{suffix}").read_bytes()


def test_the_screen_shows_the_first_and_last_raw_outputs(cli, project):
    b = GraphBuilder()
    b.build(b.op("ABS", b.input((1, 1)), name="y")).save("abs.tflite")
    np.save("many.npy", np.arange(1000.0)[:, None])
    out = cli("predict", "abs.tflite", "many.npy").out
    assert "[1000,1]" in out
    assert np.array2string(np.arange(1000.0)[:, None], threshold=0) in out


def test_a_folder_is_refused_as_the_output(cli, project):
    assert "give a file" in cli("predict", "m.tflite", "x.npy", "-o", "results/", status=1).err
    assert not Path("results").exists()


def test_a_folder_is_not_taken_for_a_text(cli, tmp_path):
    make_text_classifier().save(tmp_path / "m.tflite")
    write_text_dataset(tmp_path / "d")
    result = cli("predict", "m.tflite", "d", "--tokenizer", "d/tokenizer.json", status=2)
    assert "d is a folder" in result.err
