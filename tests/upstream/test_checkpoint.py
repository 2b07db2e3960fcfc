"""Exchange of checkpoints with the real onert wheel, and checkpoints that cannot be loaded."""

import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support import mlp, normal
from tests.upstream.helpers import (
    RAW_FILES,
    TRAINING_FLAGS,
    build_model_with_shared_biases,
    open_onert_session,
    parse_losses,
    write_raw_files,
)


@pytest.mark.parametrize("case", ["mlp", "mlp with frozen layers", "mobilenet"])
def test_each_side_resumes_from_the_other_sides_checkpoint(cli, mobilenet, case):
    if case == "mobilenet":
        path = mobilenet
        x = normal(2, 224, 224, 3)
        targets = np.eye(1000)[:2]
        learning_rate = 1e-4
    else:
        path = "m.circle"
        mlp((6, 8, 7, 5, 3), format="circle").save(path)
        x = normal(2, 6)
        targets = np.eye(3)[:2]
        learning_rate = 0.05
    write_raw_files(x, targets)
    flags = [*RAW_FILES, *TRAINING_FLAGS, "--batch_size", 2, "--learning_rate", learning_rate]
    flags += ["--num_of_trainable_ops", 3 if "frozen" in case else -1]
    cli(path, *flags, "--epoch", 0, "--export_circleplus", "plus.circle")
    cli(path, *flags, "--epoch", 2, "--export_checkpoint", "ours")

    uninterrupted = open_onert_session("plus.circle")
    assert uninterrupted.info.batch_size == 2
    assert uninterrupted.info.learning_rate == pytest.approx(learning_rate)
    for _ in range(2):
        uninterrupted.step(x, targets)
    uninterrupted.session.train_export_checkpoint("upstream")
    expected = pytest.approx([uninterrupted.step(x, targets) for _ in range(2)], rel=1e-3)

    resumed = open_onert_session("plus.circle")
    resumed.session.train_import_checkpoint("ours")
    assert [resumed.step(x, targets) for _ in range(2)] == expected
    output = cli("plus.circle", *RAW_FILES, "--checkpoint", "upstream", "--epoch", 2).out
    assert parse_losses(output) == expected


def test_copies_of_a_shared_constant_that_differ_are_refused(cli):
    build_model_with_shared_biases(8).save("m.circle")
    session = open_onert_session(
        "m.circle", batch_size=1, learning_rate=0.1, optimizer="sgd", loss="mse"
    )
    session.step(np.ones((1, 2)), np.ones((1, 2)))
    session.session.train_export_checkpoint("upstream")
    result = cli("m.circle", "--checkpoint", "upstream", "--optimizer", 1, status=1)
    assert "which copy is whose" in result.err


def test_a_mismatched_or_damaged_checkpoint_is_refused(cli, raw_dataset):
    def error_for(model, checkpoint, *flags):
        return cli(model, *RAW_FILES, *flags, "--checkpoint", checkpoint, status=1).err

    cli("m.circle", *RAW_FILES, *TRAINING_FLAGS, "--export_checkpoint", "good")
    mlp((6, 9, 3)).save("wider.tflite")
    mlp((6, 8, 8, 3)).save("deeper.tflite")
    assert "but should be" in error_for("wider.tflite", "good")
    assert "has 4 tensors, but the model has 6" in error_for("deeper.tflite", "good")
    assert "made with adam" in error_for("m.circle", "good", "--optimizer", 1)

    good = Path("good").read_bytes()
    truncated = good[:-3]
    wrong_magic = b"\0" + good[1:]
    wrong_offset = good[:24] + struct.pack("<I", 2**31) + good[28:]
    for content in truncated, wrong_magic, wrong_offset, b"":
        Path("bad").write_bytes(content)
        assert "bad cannot be loaded" in error_for("m.circle", "bad")
