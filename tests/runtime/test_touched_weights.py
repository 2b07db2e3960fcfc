"""Updates skip the embedding rows that were never looked up, with identical results."""

import numpy as np
import pytest

from onert_train import GraphBuilder
from onert_train.compiler.passes import Passes
from tests.support import assert_close, dense, make_trainer, normal


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_skipping_unused_embedding_rows_changes_no_bit(optimizer, backend):
    def train(passes):
        """Return the trained weights, and the fraction of them that updates cover."""
        b = GraphBuilder()
        x = b.op("GATHER", normal(4000, 23), b.input((1, 3), np.int32))
        model = b.build(dense(b, b.op("MEAN", x, [1]), 2))
        tokens = np.random.default_rng(0).integers(4000, size=(8, 3))
        settings = {"optimizer": optimizer, "backend": backend, "clip_norm": 0.1, "batch_size": 2}
        trainer = make_trainer(model, tokens, normal(8, 2), passes, **settings)
        for rows in trainer.setup.training.rows.reshape(4, 2):
            trainer.step(trainer.setup.training, rows, 0.1)
        return trainer.copy_weights(), trainer.executable._engine.touched_weights.flags.mean()

    weights, touched_fraction = train(Passes())
    expected_weights, dense_fraction = train(Passes(skip_unread_rows=False))
    assert_close(weights, expected_weights, 0)
    assert dense_fraction == 1
    if optimizer == "adamw":  # Weight decay changes every row.
        assert touched_fraction == 1
    else:
        assert touched_fraction < 0.05
