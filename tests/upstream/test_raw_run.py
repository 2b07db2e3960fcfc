"""Runs on raw files with upstream's command line, compared with the real onert wheel."""

from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder, Settings, load
from tests.support import assert_close, dense, normal, run_litert, run_onert
from tests.upstream.helpers import (
    RAW_FILES,
    TRAINING_FLAGS,
    open_onert_session,
    parse_losses,
    write_raw_files,
)


def test_file_order_and_whole_batches_give_the_losses_of_onert(cli, raw_dataset):
    x, targets = raw_dataset
    session = open_onert_session("m.circle", batch_size=8, learning_rate=0.01)
    expected = [
        np.mean([session.step(x[i : i + 8], targets[i : i + 8]) for i in range(0, 96, 8)])
        for _ in range(2)
    ]
    output = cli("m.circle", *RAW_FILES, *TRAINING_FLAGS, "--epoch", 2).out
    assert parse_losses(output) == pytest.approx(expected, abs=1e-4)


def test_a_raw_file_with_several_inputs_is_grouped_by_tensor(cli):
    b = GraphBuilder()
    model = b.build(b.op("ADD", dense(b, b.input((1, 2)), 3), b.input((1, 3))))
    model.save("m.circle")
    inputs = [normal(4, 2), normal(4, 3)]
    targets = normal(4, 3, seed=1)
    write_raw_files(np.concatenate(inputs, axis=None), targets)
    output = cli("m.circle", *RAW_FILES, "--batch_size", 4, "--epoch", 1, "--loss", 1).out
    (loss,) = parse_losses(output)
    assert loss == pytest.approx(np.mean((model.predict(inputs)[0] - targets) ** 2), abs=1e-4)


def test_invalid_flags_and_files_are_reported(cli, raw_dataset):
    def error_for(*flags):
        return cli("m.circle", *RAW_FILES, *flags, status=1).err

    assert "fewer than one batch" in error_for("--batch_size", 101)
    assert "from -1 to 3" in error_for("--num_of_trainable_ops", 4)
    assert "nothing would train" in error_for("--num_of_trainable_ops", 1)
    for invalid in ["--loss", 3], ["--output_sizes", "[1]"], ["--validation_split", 2]:
        cli("m.circle", *RAW_FILES, *invalid, status=2)
    cli("m.circle", "--load_input:raw", "x.bin", status=2)
    Path("x.bin").write_bytes(bytes(50))
    assert "50 bytes, which is no whole number of samples" in error_for()


def test_zero_trainable_operators_leave_the_file_unchanged(cli, raw_dataset):
    flags = ["--num_of_trainable_ops", 0, "--export_circle", "o.circle"]
    assert "no operator trains" in cli("m.circle", *RAW_FILES, *TRAINING_FLAGS, *flags).err
    assert Path("o.circle").read_bytes() == Path("m.circle").read_bytes()


def test_mobilenet_trains_as_in_onert_and_both_runtimes_run_the_result(cli, mobilenet):
    x = normal(32, 224, 224, 3)
    targets = np.eye(1000)[np.arange(32) % 5]
    session = open_onert_session(mobilenet, batch_size=8, learning_rate=1e-4)
    model = load(mobilenet)
    stepper = model.stepper(Settings(learning_rate=1e-4))
    for start in range(0, 32, 8):
        batch = x[start : start + 8], targets[start : start + 8]
        assert stepper.step(*batch) == pytest.approx(session.step(*batch), rel=0.005)
    model.save("out.circle")
    content = model.to_bytes()
    as_tflite = content[:4] + b"TFL3" + content[8:]
    (predictions,) = model.predict(x[:2])
    assert_close(predictions, run_onert("out.circle", [x[:2]])[0][:, 0], 1e-4)
    assert_close(predictions, run_litert(as_tflite, [x[:2]])[0][:, 0], 1e-4)
