"""The training settings that a circle+ file stores."""

import json
from pathlib import Path

import numpy as np

from onert_train import load
from onert_train.circle.training_info import TrainingInfo, write_training_info
from onert_train.transforms.export import serialize_model
from tests.support import constants, state_of
from tests.upstream.helpers import RAW_FILES, TRAINING_FLAGS, parse_losses


def test_stored_settings_apply_to_every_run_and_flags_override_them(cli, raw_dataset):
    flags = ["--loss", 1, "--num_of_trainable_ops", 2, "--epoch", 0]
    cli("m.circle", *RAW_FILES, *TRAINING_FLAGS, *flags, "--export_circleplus", "plus.circle")
    assert "trainable_ops = (1, 2)" in cli("dump", "plus.circle").out

    cli("plus.circle", "--batch-size", 4, "--report", "r.json", "--allow-worse", "-o", "o.circle")
    settings = json.loads(Path("r.json").read_text())["settings"]
    expected = {"learning_rate": 0.01, "loss": "mse", "batch_size": 4, "epsilon": 1e-7}
    assert {name: settings[name] for name in expected} == expected
    before = constants(load("m.circle"))
    after = constants(load("o.circle"))
    assert np.array_equal(before[1], after[1])  # The first layer's weights are frozen.
    assert not np.array_equal(before[4], after[4])


def test_an_optimizer_that_circle_plus_lacks_is_refused(cli, raw_dataset):
    flags = ["--optimizer", "adamw", "--epochs", 0]
    result = cli("m.circle", *flags, "--export_circleplus", "p.circle", status=1)
    assert "holds sgd or adam" in result.err


def test_a_stored_beta_of_zero_means_unset(cli, raw_dataset):
    info = TrainingInfo("adam", 0.01, 0, 0, 0, "cce", "mean", 8, 0, ())
    chunks = serialize_model(
        state_of(load("m.circle")), {"CIRCLE_TRAINING": write_training_info(info)}
    )
    Path("plus.circle").write_bytes(b"".join(chunks))
    with_stored_settings = cli("plus.circle", *RAW_FILES).out
    with_flags = cli("m.circle", *RAW_FILES, *TRAINING_FLAGS).out
    assert parse_losses(with_stored_settings) == parse_losses(with_flags)
