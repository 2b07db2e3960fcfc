"""Flags, raw files and sessions of the real onert wheel, for tests of upstream's command line."""

import re

import numpy as np

from onert_train import GraphBuilder
from tests.support import require

RAW_FILES = ["--load_input:raw", "x.bin", "--load_expected:raw", "y.bin"]
# Adam with the mean of the categorical cross-entropy.
TRAINING_FLAGS = [
    *("--batch_size", 8),
    *("--learning_rate", 0.01),
    *("--loss", 2),
    *("--loss_reduction_type", 1),
    *("--optimizer", 2),
]


def open_onert_session(*arguments, **settings):
    require("onert")
    return require("benchmarks.onert_session").OnertSession(*arguments, **settings)


def write_raw_files(x, targets):
    np.asarray(x, "<f4").tofile("x.bin")
    np.asarray(targets, "<f4").tofile("y.bin")


def parse_losses(output):
    """Return each epoch's training loss from upstream's standard output."""
    return [float(loss) for loss in re.findall(r" - loss: \[0\] (\S+)", output)]


def build_model_with_shared_biases(num_layers):
    """Return an MLP in which about half of the layers reuse the previous layer's bias."""
    b = GraphBuilder()
    rng = np.random.default_rng(num_layers)
    x = b.input((1, 2))
    bias = None
    for _ in range(num_layers):
        if bias is None or rng.random() < 0.5:
            bias = b.constant(rng.normal(size=2))
        x = b.op("FULLY_CONNECTED", x, rng.normal(size=(2, 2)) / 2, bias)
    return b.build(x)
