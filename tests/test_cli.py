"""The command line as a whole: help, aliases, errors, exit statuses and output streams."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onert_train
from onert_train import GraphBuilder, load
from tests.support import COMMAND, changed, constants, mlp, normal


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
def test_bad_input_prints_one_error_line_and_writes_no_file(cli, project, arguments, message):
    Path("cut.tflite").write_bytes(Path("m.tflite").read_bytes()[:600])
    files_before = set(project.iterdir())
    result = cli(*arguments, "-o", "out.tflite", status=1)
    assert message in result.err
    assert result.err.count("\n") == 1
    assert "Epoch" not in result.out
    assert set(project.iterdir()) == files_before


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
def test_a_usage_error_names_the_option_and_exits_with_2(cli, project, options):
    assert options[0] in cli("m.tflite", *options, status=2).err


def test_two_losses_for_one_output_are_a_usage_error(cli, project):
    arguments = ["m.tflite", "--data", "d.npz", "--loss", "huber", "--loss", "bce"]
    assert "both huber and bce" in cli(*arguments, status=2).err


def test_markup_and_escape_codes_in_names_are_printed_as_text(cli):
    name = '[/red]\x1b[2J"\\\n:smile:'
    path = "[bold]m.circle"
    b = GraphBuilder()
    x = b.input((1, 2), name=name)
    weights = b.constant(normal(2, 2), name=name)
    b.build(b.op("FULLY_CONNECTED", x, weights, name=name)).save(path)
    for command in ["check"], ["dump", "--format", "table"], ["dump", "--format", "dot"]:
        out = cli(*command, path).out
        assert "\x1b" not in out
        assert "[/red]" in out
        assert ":smile:" in out
    assert r"[2J\"\\\\n" in out  # Escaped once more for dot.
    assert json.loads(cli("dump", path, "--format", "json").out)["tensors"][0]["name"] == name
    np.save("x.npy", normal(3, 5))
    assert "\x1b" not in cli("predict", path, "--input", "x.npy", status=1).err


def test_the_main_help_is_short_and_imports_neither_numpy_nor_rich():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "numpy" not in process.stderr
    assert "rich" not in process.stderr
    assert "--data" in process.stdout
    assert "--momentum" not in process.stdout
    assert len(process.stdout.splitlines()) < 45
    assert "onert-train train --help" in process.stdout


def test_the_help_of_train_lists_upstreams_options_before_the_examples(cli):
    out = cli("train", "--help").out
    assert (
        out.index("Upstream's onert_train:")
        < out.index("--load_input:raw")
        < out.index("Examples:")
    )


def test_shell_completion():
    environment = os.environ | {
        "_ONERT_TRAIN_COMPLETE": "bash_complete",
        "COMP_WORDS": "onert-train m.circle --lear",
        "COMP_CWORD": "2",
    }
    process = subprocess.run(COMMAND, env=environment, capture_output=True, text=True, check=True)
    assert "--learning-rate" in process.stdout


def test_version_and_public_names(cli):
    expected = f"onert-train {onert_train.__version__}\n"
    assert cli("--version").out == cli("m.circle", "--version").out == expected
    assert all(getattr(onert_train, name).__name__ == name for name in onert_train.__all__)


def test_aliases_work_and_a_typo_gets_a_suggestion(cli, project):
    assert "learning rate 0.02" in cli("m.tflite", "--data", "d.npz", "--lr", 0.02).out
    assert "accuracy" in cli("evaluate", "m.tflite", "--data", "d.npz").out
    assert "Did you mean 'predict'?" in cli("predcit", "m.tflite", status=2).err


def test_the_model_is_written_even_if_stdout_is_a_closed_pipe(project):
    command = [*COMMAND, "m.tflite", "--data", "d.npz", "-o", "out.tflite"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert (project / "out.tflite").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_the_model_is_written_even_if_stdout_is_on_a_full_disk(project):
    command = [
        *COMMAND,
        "m.tflite",
        "--data",
        "d.npz",
        "--learning-rate",
        "0.01",
        "-o",
        "out.tflite",
    ]
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            command, cwd=project, stdout=full_device, stderr=subprocess.PIPE, check=True
        )
    assert process.stderr.count(b"No space left") == 1
    assert changed(constants(mlp()), load(project / "out.tflite"))


def test_a_terminal_of_80_columns_shows_layer_names_and_a_braille_curve(cli, project, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    assert "dense_1" in cli("dump", "m.tflite", "--format", "table").out
    out = cli("m.tflite", "--data", "d.npz").out
    assert sum("\u2800" < character <= "\u28ff" for character in out) >= 60
    assert "***" not in out
