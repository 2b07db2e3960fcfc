"""The predicted order of a checkpoint's tensors is the one that the real onert wheel writes."""

from pathlib import Path

import numpy as np
import pytest

from onert_train.upstream.checkpoint import split_sections
from onert_train.upstream.tensor_order import compute_checkpoint_order
from tests.support import state_of
from tests.upstream.helpers import build_model_with_shared_biases, open_onert_session


@pytest.mark.parametrize("num_layers", [3, 8, 20, 45, 150])
def test_the_order_with_shared_constants_matches_onert(cli, num_layers):
    model = build_model_with_shared_biases(num_layers)
    model.save("m.circle")
    # The learning rate is too small to change any weight.
    session = open_onert_session(
        "m.circle", batch_size=1, learning_rate=1e-30, optimizer="sgd", loss="mse"
    )
    session.step(np.zeros((1, 2)), np.zeros((1, 2)))
    session.session.train_export_checkpoint("upstream")
    sections, _ = split_sections(Path("upstream").read_bytes())
    graph = state_of(model).graph
    expected = [graph.tensors[index].data.tobytes() for index in compute_checkpoint_order(graph)]
    assert [bytes(blob) for blob in sections[0]] == expected
