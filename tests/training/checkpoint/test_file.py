"""Reading checkpoint files that cannot be used."""

import contextlib
import hashlib

import numpy as np
import pytest

from onert_train import CheckpointError
from onert_train.training.checkpoint.file import read_checkpoint
from tests.circle.test_fuzzing import corrupt_bytes
from tests.training.checkpoint.runs import train

CHECKSUM_BYTES = 32
FORMAT_OFFSET = 8


def test_corruption_with_a_valid_checksum_and_a_newer_format_raise_checkpoint_error(tmp_path):
    train(folder=tmp_path)
    path = max(tmp_path.iterdir())
    payload = path.read_bytes()[:-CHECKSUM_BYTES]

    def read_with_valid_checksum(content):
        path.write_bytes(content + hashlib.sha256(content).digest())
        return read_checkpoint(path)

    rng = np.random.default_rng(0)
    num_readable = 0
    for _ in range(500):
        with contextlib.suppress(CheckpointError):
            read_with_valid_checksum(corrupt_bytes(payload, rng))
            num_readable += 1
    assert 0 < num_readable < 500
    with pytest.raises(CheckpointError, match="has format 5"):
        read_with_valid_checksum(payload[:FORMAT_OFFSET] + b"\5" + payload[FORMAT_OFFSET + 1 :])
