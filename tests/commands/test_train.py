"""The `train` command, which is also the default one."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder
from tests.support import dense, mlp, require


def test_a_smoke_run_needs_only_a_model_and_writes_nothing(cli, project):
    files_before = set(project.iterdir())
    out = cli("m.tflite", "--epochs", 3).out
    for text in "@0_FullyConnected", "synthetic", "backend", "No model was written", "* loss":
        assert text in out
    epoch_rows = re.findall(r"^ +\d +\d\.\d{4} +[\d.]+% +[\d.]+$", out, re.M)
    assert len(epoch_rows) == 3
    assert out.isascii()
    assert "\x1b" not in out
    assert set(project.iterdir()) == files_before


def test_the_report_of_a_regression_has_no_accuracy(cli):
    mlp(activation=None).save("m.tflite")
    cli("m.tflite", "--report", "r.json")
    first_epoch = json.loads(Path("r.json").read_text())["epochs"][0]
    assert list(first_epoch) == ["epoch", "loss", "ms_per_step"]


def test_the_operator_listing_of_a_large_model_is_shortened(cli, mobilenet):
    assert cli(mobilenet, "--epochs", 0).out.count("[   GraphDumper  ] ") == 13


def test_a_data_error_comes_before_the_operator_listing(cli, project):
    np.savez("bad.npz", x=np.zeros((4, 5)), y=np.zeros(4, int))
    result = cli("m.tflite", "--data", "bad.npz", status=1)
    assert "GraphDumper" not in result.out
    assert "has the shape [4,5]" in result.err


def test_profile_prints_the_times_of_each_operator(cli, project):
    assert re.search(r"@0_FullyConnected( +[\d.]+){4} +[\d.]+%", cli("m.tflite", "--profile").out)


@pytest.mark.parametrize(("name", "magic"), [("p.png", b"\x89PNG"), ("p.svg", b"<?xml")])
def test_train_and_eval_write_plots_in_the_format_of_the_suffix(cli, project, name, magic):
    require("matplotlib")
    for command in ["train", "--validation-split", 0.2, "--learning-rate", 0.1], ["eval"]:
        cli(*command, "m.tflite", "--data", "d.npz", "--plot", name)
        assert Path(name).read_bytes().startswith(magic)
        Path(name).unlink()


def save_model_with_unsupported_ops(path):
    """Write a dense layer named "logits" that two unsupported operators follow."""
    b = GraphBuilder()
    logits = dense(b, b.input((1, 6)), 3, name="logits")
    projection = b.op("LSH_PROJECTION", logits, shape=(1, 3, 3))
    b.build(b.op("CUSTOM", projection, shape=(1, 4))).save(path)


def test_all_unsupported_operators_are_named_before_data_is_read(cli):
    save_model_with_unsupported_ops("m.circle")
    for command in ["train", "--data", "absent.npz"], ["check"]:
        error = cli(*command, "m.circle", status=1).err
        assert "@1_LshProjection" in error
        assert "@2_Custom" in error
        assert "absent" not in error
    assert "blocks" in cli("dump", "m.circle", "--format", "table").out


def test_loss_at_trains_the_layers_before_unsupported_operators(cli, project):
    save_model_with_unsupported_ops("m.circle")
    options = ["--loss-at", "logits", "--learning-rate", 0.1]
    cli("m.circle", "--data", "d.npz", *options, "-o", "out.circle")
    assert cli("dump", "out.circle").out == cli("dump", "m.circle").out
