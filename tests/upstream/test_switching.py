"""Upstream's command line, and both ways with the real onert wheel."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder, Settings, load
from onert_train.circle.training_info import TrainingInfo, write_training_info
from onert_train.edits.export import serialized
from onert_train.model import state_of
from onert_train.upstream.checkpoint import split_sections
from onert_train.upstream.tensor_order import checkpoint_order
from tests.support import (
    assert_close,
    blobs,
    constants,
    dense,
    mlp,
    normal,
    require,
    run_litert,
    run_onert,
)

RAW = ["--load_input:raw", "x.bin", "--load_expected:raw", "y.bin"]
FLAGS = [
    "--batch_size",
    8,
    "--learning_rate",
    0.01,
    "--loss",
    2,
    "--loss_reduction_type",
    1,
    "--optimizer",
    2,
]


def onert_session(*arguments, **settings):
    require("onert")
    return require("benchmarks.onert_session").OnertSession(*arguments, **settings)


def write_raw(x, targets):
    np.asarray(x, "<f4").tofile("x.bin")
    np.asarray(targets, "<f4").tofile("y.bin")


def losses(output):
    return [float(loss) for loss in re.findall(r" - loss: \[0\] (\S+)", output)]


@pytest.fixture
def raw(cli):
    mlp(format="circle").save("m.circle")
    x, y = blobs(100)
    write_raw(x, np.eye(3)[y])
    return x, np.eye(3)[y]


def test_standard_output_is_upstreams(cli, raw):
    more = [
        "--epoch",
        2,
        "--metric",
        0,
        "--validation_split",
        0.2,
        "-m",
        "-v",
        1,
        "--output_sizes",
        "[0, 12]",
    ]
    out = cli("--modelfile", "m.circle", *RAW, *FLAGS, *more, "--num_of_trainable_ops", 2).out
    figure, rule = r": \[0\] \d\.\d{4}", "=" * 35
    epoch = (
        rf"Epoch \d/2 - time: \d+\.\d{{3}}ms/step - loss{figure} - categorical_accuracy{figure} - "
        rf"val_loss{figure} - val_categorical_accuracy{figure}\n"
    )
    opening = (
        "Model Filename m.circle\n== training parameter ==\n- learning_rate        = 0.01\n- "
        "batch_size           = 8\n"
        "- loss_info            = "
        "{loss = categorical crossentropy, reduction = sum over batch size}\n"
        "- optimizer            = adam\n- num_of_trainable_ops = 2\n========================\n"
    )
    phases = ("MODEL_LOAD  ", "PREPARE     ", "EXECUTE     ")
    times = "".join(
        rf"{name} takes \d+\.\d{{4}} ms\n" for name in (*phases, "- Epoch 1     ", "- Epoch 2     ")
    )
    memory = "".join(
        f"{title}\n" + "".join(rf"- {name} takes \d+ kb\n" for name in phases) + rule + "\n"
        for title in ("RSS", "HWM", "PSS")
    )
    assert re.fullmatch(f"{re.escape(opening)}{epoch * 2}{rule}\n{times}{rule}\n{memory}", out)


def test_file_order_and_whole_batches_give_onerts_losses(cli, raw):
    session = onert_session("m.circle", batch_size=8, learning_rate=0.01)
    expected = [
        np.mean([session.step(raw[0][i : i + 8], raw[1][i : i + 8]) for i in range(0, 96, 8)])
        for _ in range(2)
    ]
    assert losses(cli("m.circle", *RAW, *FLAGS, "--epoch", 2).out) == pytest.approx(
        expected, abs=1e-4
    )


def test_several_inputs_are_grouped_by_tensor(cli):
    b, left, right, y = GraphBuilder(), normal(4, 2), normal(4, 3), normal(4, 3, seed=1)
    model = b.build(b.op("ADD", dense(b, b.input((1, 2)), 3), b.input((1, 3))))
    model.save("m.circle")
    write_raw(np.r_[left.ravel(), right.ravel()], y)
    (loss,) = losses(cli("m.circle", *RAW, "--batch_size", 4, "--epoch", 1, "--loss", 1).out)
    assert loss == pytest.approx(np.mean((model.predict([left, right])[0] - y) ** 2), abs=1e-4)


def test_what_cannot_run_is_reported(cli, raw):
    assert "fewer than one batch" in cli("m.circle", *RAW, "--batch_size", 101, status=1).err
    assert "from -1 to 3" in cli("m.circle", *RAW, "--num_of_trainable_ops", 4, status=1).err
    assert "nothing would train" in cli("m.circle", *RAW, "--num_of_trainable_ops", 1, status=1).err
    for wrong in ["--loss", 3], ["--output_sizes", "[1]"], ["--validation_split", 2]:
        cli("m.circle", *RAW, *wrong, status=2)
    cli("m.circle", *RAW[:2], status=2)
    Path("x.bin").write_bytes(bytes(50))
    assert "50 bytes, which is no whole number of samples" in cli("m.circle", *RAW, status=1).err


def test_no_trainable_operator_leaves_the_weights(cli, raw):
    assert (
        "no operator trains"
        in cli(
            "m.circle", *RAW, *FLAGS, "--num_of_trainable_ops", 0, "--export_circle", "o.circle"
        ).err
    )
    assert Path("o.circle").read_bytes() == Path("m.circle").read_bytes()


def test_circle_plus_settings_hold_in_every_run_and_flags_override_them(cli, raw):
    cli(
        "m.circle",
        *RAW,
        *FLAGS,
        "--loss",
        1,
        "--num_of_trainable_ops",
        2,
        "--epoch",
        0,
        "--export_circleplus",
        "plus.circle",
    )
    assert "trainable_ops = (1, 2)" in cli("dump", "plus.circle").out
    cli("plus.circle", "--batch-size", 4, "--report", "r.json", "-o", "o.circle")
    settings = json.loads(Path("r.json").read_text())["settings"]
    assert [settings[name] for name in ("learning_rate", "loss", "batch_size", "epsilon")] == [
        0.01,
        "mse",
        4,
        1e-7,
    ]
    before, after = constants(load("m.circle")), constants(load("o.circle"))
    assert [np.array_equal(before[i], after[i]) for i in (1, 4)] == [True, False]
    assert (
        "holds sgd or adam"
        in cli("m.circle", "--optimizer", "adamw", "--export_circleplus", "p.circle", status=1).err
    )


def test_a_beta_of_zero_means_unset(cli, raw):
    model = load("m.circle")
    info = TrainingInfo("adam", 0.01, 0, 0, 0, "cce", "mean", 8, 0, ())
    Path("plus.circle").write_bytes(
        b"".join(serialized(state_of(model), {"CIRCLE_TRAINING": write_training_info(info)}))
    )
    assert losses(cli("plus.circle", *RAW).out) == losses(cli("m.circle", *RAW, *FLAGS).out)


@pytest.mark.parametrize("which", ["mlp", "mlp, frozen front", "mobilenet"])
def test_both_ways_with_onert(cli, mobilenet, which):
    path, shape, classes, rate = (
        (mobilenet, (224, 224, 3), 1000, 1e-4)
        if which == "mobilenet"
        else ("m.circle", (6,), 3, 0.05)
    )
    mlp((6, 8, 7, 5, 3), format="circle").save("m.circle")
    x, targets = normal(2, *shape), np.eye(classes)[:2]
    write_raw(x, targets)
    flags = [
        *RAW,
        *FLAGS,
        "--batch_size",
        2,
        "--learning_rate",
        rate,
        "--num_of_trainable_ops",
        3 if "frozen" in which else -1,
    ]
    cli(path, *flags, "--epoch", 0, "--export_circleplus", "plus.circle")
    cli(path, *flags, "--epoch", 2, "--export_checkpoint", "ours")

    first = onert_session("plus.circle")
    assert (first.info.batch_size, first.info.learning_rate) == (2, pytest.approx(rate))
    expected = [first.step(x, targets) for _ in range(2)]
    first.session.train_export_checkpoint("theirs")
    expected += [first.step(x, targets) for _ in range(2)]
    second = onert_session("plus.circle")
    second.session.train_import_checkpoint("ours")
    assert [second.step(x, targets) for _ in range(2)] == pytest.approx(expected[2:], rel=1e-3)
    assert losses(
        cli("plus.circle", *RAW, "--checkpoint", "theirs", "--epoch", 2).out
    ) == pytest.approx(expected[2:], rel=1e-3)


def test_mobilenet_follows_onert_and_both_runtimes_run_the_result(cli, mobilenet):
    x, targets = normal(32, 224, 224, 3), np.eye(1000)[np.arange(32) % 5]
    session, model = onert_session(mobilenet, batch_size=8, learning_rate=1e-4), load(mobilenet)
    stepper = model.stepper(Settings(learning_rate=1e-4))
    for i in range(0, 32, 8):
        assert stepper.step(x[i : i + 8], targets[i : i + 8]) == pytest.approx(
            session.step(x[i : i + 8], targets[i : i + 8]), rel=0.005
        )
    model.save("out.circle")
    content, (ours,) = model.to_bytes(), model.predict(x[:2])
    assert_close(ours, run_onert("out.circle", [x[:2]])[0][:, 0], 1e-4)
    assert_close(ours, run_litert(content[:4] + b"TFL3" + content[8:], [x[:2]])[0][:, 0], 1e-4)


def sharing_biases(layers):
    b, rng = GraphBuilder(), np.random.default_rng(layers)
    x, bias = b.input((1, 2)), None
    for _ in range(layers):
        bias = b.constant(rng.normal(size=2)) if bias is None or rng.random() < 0.5 else bias
        x = b.op("FULLY_CONNECTED", x, rng.normal(size=(2, 2)) / 2, bias)
    return b.build(x)


@pytest.mark.parametrize("layers", [3, 8, 20, 45, 150])
def test_the_order_with_shared_constants_is_onerts(cli, layers):
    model = sharing_biases(layers)
    model.save("m.circle")
    session = onert_session(
        "m.circle", batch_size=1, learning_rate=1e-30, optimizer="sgd", loss="mse"
    )
    session.step(np.zeros((1, 2)), np.zeros((1, 2)))
    session.session.train_export_checkpoint("theirs")
    graph = state_of(model).graph
    assert [bytes(blob) for blob in split_sections(Path("theirs").read_bytes())[0][0]] == [
        graph.tensors[i].data.tobytes() for i in checkpoint_order(graph)
    ]


def test_copies_that_trained_apart_are_refused(cli):
    sharing_biases(8).save("m.circle")
    session = onert_session(
        "m.circle", batch_size=1, learning_rate=0.1, optimizer="sgd", loss="mse"
    )
    session.step(np.ones((1, 2)), np.ones((1, 2)))
    session.session.train_export_checkpoint("theirs")
    assert (
        "which copy is whose"
        in cli("m.circle", "--checkpoint", "theirs", "--optimizer", 1, status=1).err
    )


def test_a_checkpoint_that_does_not_fit_is_refused(cli, raw):
    cli("m.circle", *RAW, *FLAGS, "--export_checkpoint", "good")
    good = Path("good").read_bytes()
    mlp((6, 9, 3)).save("wider.tflite")
    mlp((6, 8, 8, 3)).save("deeper.tflite")
    assert "but should be" in cli("wider.tflite", *RAW, "--checkpoint", "good", status=1).err
    assert (
        "has 4 tensors, but the model has 6"
        in cli("deeper.tflite", *RAW, "--checkpoint", "good", status=1).err
    )
    assert (
        "made with adam"
        in cli("m.circle", *RAW, "--optimizer", 1, "--checkpoint", "good", status=1).err
    )
    for content in (
        good[:-3],
        b"\0" + good[1:],
        good[:24] + struct.pack("<I", 2**31) + good[28:],
        b"",
    ):
        Path("bad").write_bytes(content)
        assert "bad cannot be loaded" in cli("m.circle", *RAW, "--checkpoint", "bad", status=1).err
