import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onert_train
from onert_train import GraphBuilder, load
from tests.support import (
    COMMAND,
    SHARED,
    assert_close,
    constants,
    dense,
    mlp,
    needs_shared,
    normal,
    require,
)

TAG = "[   GraphDumper  ] "


def test_a_smoke_run_needs_nothing_else(cli, project):
    before = set(project.iterdir())
    out = cli("m.tflite", "--epochs", 3).out
    for words in "@0_FullyConnected", "synthetic", "backend", "No model was written", "* loss":
        assert words in out
    assert len(re.findall(r"^ +\d +\d\.\d{4} +[\d.]+% +[\d.]+$", out, re.M)) == 3
    assert out.isascii() and "\x1b" not in out
    assert set(project.iterdir()) == before


def test_train_eval_and_predict_agree(cli, project):
    cli(
        "train",
        "m.tflite",
        "--input",
        "x=x.npy",
        "--target",
        "y.npy",
        "--validation-data",
        "d.npz",
        "--learning-rate",
        0.05,
        "-o",
        "m.tflite",
        "--report",
        "r.json",
    )
    report = json.loads(Path("r.json").read_text())
    assert report["format"] == 1
    assert list(report["epochs"][0]) == [
        "epoch",
        "loss",
        "accuracy",
        "val_loss",
        "val_accuracy",
        "ms_per_step",
    ]
    cli("predict", "m.tflite", "--input", "x.npy", "-o", "p.npy")
    p, y = np.load("p.npy"), np.load("y.npy")
    assert_close(report["epochs"][-1]["val_loss"], -np.log(p[range(60), y]).mean())

    np.save("y.npy", y := (y + (np.arange(60) < 7)) % 3)
    out = cli(
        "eval",
        "m.tflite",
        "--input",
        "x.npy",
        "--target",
        "y.npy",
        "--top-k",
        2,
        "--report",
        "e.json",
    ).out
    (figures,) = json.loads(Path("e.json").read_text())["final"]["outputs"]
    assert figures["confusion"] == np.histogram2d(y, p.argmax(1), [range(4)] * 2)[0].tolist()
    assert figures["top_k_accuracy"] == np.mean(p.argmin(1) != y)
    assert figures["classes"][1]["precision"] == np.mean(y[p.argmax(1) == 1] == 1)
    assert "Confusion matrix" in out and f"top-2 accuracy {figures['top_k_accuracy']:.2%}" in out


def test_a_regression_has_no_accuracy(cli):
    mlp(ending=None).save("m.tflite")
    cli("m.tflite", "--report", "r.json")
    assert list(json.loads(Path("r.json").read_text())["epochs"][0]) == [
        "epoch",
        "loss",
        "ms_per_step",
    ]


def test_predict_with_several_outputs(cli, project):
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
        assert (minus == -np.load("x.npy")).all() and (size == np.abs(minus)).all()


def test_dump(cli, project):
    forward = [
        "    %3 =   @0_FullyConnected(  %0,  %1,  %2)",
        "    %6 =   @1_FullyConnected(  %3,  %4,  %5)",
        "    %7 =   @2_Softmax(  %6)",
    ]
    assert cli("dump", "m.tflite").out.splitlines() == [TAG + line for line in ["{", *forward, "}"]]
    assert [
        line.removeprefix(TAG).strip()
        for line in cli("dump", "m.tflite", "--backward", "--freeze", 0).out.splitlines()[4:-1]
    ] == [
        "%9 =   @3_CategoricalCrossentropyLoss(  %7,  %8)",
        "d%6 =   @3_CategoricalCrossentropyLossGrad(  %6,  %8)",
        "d%4,  d%5 =   @1_FullyConnectedGrad(  d%6)",
    ]
    assert re.search(
        r"@0_FullyConnected +%3 \[1,8\] +float32 +56 +96",
        cli("dump", "m.tflite", "--format", "table").out,
    )
    document = json.loads(cli("dump", "m.tflite", "--format", "json").out)
    assert [t["index"] for t in document["tensors"] if t["trains"]] == [1, 2, 4, 5]
    assert 'op0 -> op1 [label="%3 [1,8]"]' in cli("dump", "m.tflite", "--format", "dot").out


@needs_shared
def test_the_example_is_upstreams_mobilenet(cli, mobilenet):
    assert cli("dump", mobilenet).out.startswith(
        (SHARED / "upstream/mobilenetv2.dump.txt").read_text()
    )


def test_a_long_listing_is_shortened_in_a_run(cli, mobilenet):
    assert cli(mobilenet, "--epochs", 0).out.count(TAG) == 13


def test_profile(cli, project):
    assert re.search(r"@0_FullyConnected( +[\d.]+){4} +[\d.]+%", cli("m.tflite", "--profile").out)


@pytest.mark.parametrize(("name", "start"), [("p.png", b"\x89PNG"), ("p.svg", b"<?xml")])
def test_plots(cli, project, name, start):
    require("matplotlib")
    for command in ["train", "--validation-split", 0.2, "--learning-rate", 0.1], ["eval"]:
        cli(*command, "m.tflite", "--data", "d.npz", "--plot", name)
        assert Path(name).read_bytes().startswith(start)
        Path(name).unlink()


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


def with_unsupported_tail():
    b = GraphBuilder()
    logits = dense(b, b.input((1, 6)), 3, name="logits")
    b.build(b.op("CUSTOM", b.op("LSH_PROJECTION", logits, shape=(1, 3, 3)), shape=(1, 4))).save(
        "tail.circle"
    )


def test_all_unsupported_operators_are_named_before_data_is_read(cli):
    with_unsupported_tail()
    for command in ["train", "--data", "absent.npz"], ["check"]:
        err = cli(*command, "tail.circle", status=1).err
        assert "@1_LshProjection" in err and "@2_Custom" in err and "absent" not in err
    assert "blocks" in cli("dump", "tail.circle", "--format", "table").out


def test_loss_at_trains_ahead_of_what_has_no_gradient(cli, project):
    with_unsupported_tail()
    cli(
        "tail.circle",
        "--data",
        "d.npz",
        "--loss-at",
        "logits",
        "--learning-rate",
        0.1,
        "-o",
        "out.circle",
    )
    assert cli("dump", "out.circle").out == cli("dump", "tail.circle").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.circle"], "absent.circle: cannot read it"),
        (["x.npy"], "x.npy: it is not a circle or TFLite model"),
        (["cut.tflite"], "cut.tflite: it is damaged or cut short"),
        (["."], "no nnpackage"),
        (["m.tflite", "--data", "absent"], "cannot read absent"),
        (["m.tflite", "--input", "y.npy", "--target", "y.npy"], "[60], but the input 'x' is [1,6]"),
        (["m.tflite", "--input", "z=x.npy", "--target", "y.npy"], "no single input 'z'"),
        (["m.tflite", "--input", "x.npy"], "no targets"),
        (["m.tflite", "--report", "absent/r.json"], "there is no folder absent"),
        (["m.tflite", "--report", "m.tflite"], "the run reads that file"),
    ],
)
def test_one_clear_error_and_no_file(cli, project, arguments, message):
    Path("cut.tflite").write_bytes(Path("m.tflite").read_bytes()[:600])
    before = set(project.iterdir())
    result = cli(*arguments, "-o", "out.tflite", status=1)
    assert message in result.err and result.err.count("\n") == 1
    assert "Epoch" not in result.out
    assert set(project.iterdir()) == before


@pytest.mark.parametrize(
    "options",
    [
        ["--epochs", -1],
        ["--batch-size", 0],
        ["--learning-rate", "nan"],
        ["--memory-budget", "lots"],
        ["--nonsense"],
    ],
)
def test_wrong_usage(cli, project, options):
    assert options[0] in cli("m.tflite", *options, status=2).err


def test_a_full_disk_leaves_the_old_file_whole(cli, project, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, files = Path("m.tflite").read_bytes(), set(project.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    error = cli("m.tflite", "--data", "d.npz", "-o", "m.tflite", status=1).err
    assert "cannot write m.tflite: No space left" in error
    assert Path("m.tflite").read_bytes() == before
    assert set(project.iterdir()) == files


def test_a_diverged_run_keeps_its_last_good_weights_under_another_name(cli, project):
    err = cli(
        "m.tflite",
        "--data",
        "d.npz",
        "--optimizer",
        "sgd",
        "--learning-rate",
        1e15,
        "-o",
        "out.tflite",
        status=1,
    ).err
    assert re.search(r"in step \d+ .* not finite, first in the .* of @\d_FullyConnected", err)
    assert not Path("out.tflite").exists()
    assert all(
        np.isfinite(values).all() for values in constants(load("out.last-good.tflite")).values()
    )


def test_names_stay_text(cli):
    name, b = '[/red]\x1b[2J"\\\n:smile:', GraphBuilder()
    b.build(
        b.op(
            "FULLY_CONNECTED",
            b.input((1, 2), name=name),
            b.constant(normal(2, 2), name=name),
            name=name,
        )
    ).save("[bold]m.circle")
    for command in ["check"], ["dump", "--format", "table"], ["dump", "--format", "dot"]:
        out = cli(*command, "[bold]m.circle").out
        assert "\x1b" not in out and "[/red]" in out and ":smile:" in out
    assert r"[2J\"\\\\n" in out
    assert (
        json.loads(cli("dump", "[bold]m.circle", "--format", "json").out)["tensors"][0]["name"]
        == name
    )
    np.save("x.npy", normal(3, 5))
    assert "\x1b" not in cli("predict", "[bold]m.circle", "--input", "x.npy", status=1).err


def test_help_is_grouped_and_does_not_import_numpy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "numpy" not in done.stderr and "rich" not in done.stderr
    assert "--data" in done.stdout and "--momentum" not in done.stdout
    assert len(done.stdout.splitlines()) < 45 and "onert-train train --help" in done.stdout


def test_shell_completion():
    words = {
        "_ONERT_TRAIN_COMPLETE": "bash_complete",
        "COMP_WORDS": "onert-train m.circle --lear",
        "COMP_CWORD": "2",
    }
    assert (
        "--learning-rate"
        in subprocess.run(
            COMMAND, env=os.environ | words, capture_output=True, text=True, check=True
        ).stdout
    )


def test_version_and_public_names(cli):
    assert (
        cli("--version").out
        == cli("m.circle", "--version").out
        == f"onert-train {onert_train.__version__}\n"
    )
    assert all(getattr(onert_train, name).__name__ == name for name in onert_train.__all__)


def test_a_closed_pipe_does_not_cost_the_model(project):
    command = [*COMMAND, "m.tflite", "-o", "out.tflite"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert (project / "out.tflite").exists()


def test_all_options_are_one_step_away(cli):
    out = cli("train", "--help").out
    assert (
        out.index("Upstream's onert_train:")
        < out.index("--load_input:raw")
        < out.index("Examples:")
    )


def test_usual_other_spellings_work_or_are_answered(cli, project):
    assert "learning rate 0.02" in cli("m.tflite", "--data", "d.npz", "--lr", 0.02).out
    assert "accuracy" in cli("evaluate", "m.tflite", "--data", "d.npz").out
    assert "Did you mean 'predict'?" in cli("predcit", "m.tflite", status=2).err


def test_a_data_error_stands_alone(cli, project):
    np.savez("bad.npz", x=np.zeros((4, 5)), y=np.zeros(4, int))
    result = cli("m.tflite", "--data", "bad.npz", status=1)
    assert "GraphDumper" not in result.out and "has the shape [4,5]" in result.err


def test_a_terminal_of_80_columns_has_names_and_a_fine_curve(cli, project, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    assert "dense_1" in cli("dump", "m.tflite", "--format", "table").out
    out = cli("m.tflite", "--data", "d.npz").out
    assert sum("\u2800" < letter <= "\u28ff" for letter in out) >= 60 and "***" not in out


def test_a_run_without_the_c_loops_says_why_once(project):
    script = (
        "import sys; sys.modules['onert_train.kernels._native'] = None; import onert_train.__main__"
    )
    for options, count in ([], 1), (["--backend", "numpy"], 0):
        command = [sys.executable, "-c", script, "m.tflite", "--data", "d.npz", *options]
        assert subprocess.check_output(command, cwd=project).count(b"was not built") == count
