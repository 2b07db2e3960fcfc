"""StableHLO's scatter, whose subgraph says how updates combine with the old values."""

import numpy as np
import pytest

from onert_train import Data, ModelError, Settings
from tests.graph.subgraph_models import SubgraphBuilder
from tests.support import assert_close, dense, normal, run_litert

# The shapes of the input, indices and updates; the window, inserted and indexed axes; and the index
# vector's axis.
LAYOUTS = {
    "rows": ((5, 3), (4, 1), (4, 3), (1,), (0,), (0,), 1),
    "single values": ((6,), (7,), (7,), (), (0,), (0,), 1),
    "windows": ((4, 5, 3), (2, 6), (2, 6, 3), (0, 2), (2,), (2, 0), 0),
}


def scatter_model(combiner="ADD", layout="rows", **changes):
    shape, indices, updates, windows, inserted, indexed, vector_axis = LAYOUTS[layout]
    b = SubgraphBuilder()
    x, index_input = b.input((1, 3)), b.input((1, int(np.prod(indices))), np.int32)
    old, new = (
        b.op("RESHAPE", dense(b, x, int(np.prod(size)), seed), list(size))
        for seed, size in enumerate((shape, updates))
    )

    def combine(b, old, new):
        return b.op(f"STABLEHLO_{combiner}", old, new) if combiner else new

    options = {
        "update_window_dims": windows,
        "inserted_window_dims": inserted,
        "scatter_dims_to_operand_dims": indexed,
        "index_vector_dim": vector_axis,
        "update_computation_subgraph_index": b.subgraph(combine, *[b.constant(0.0)] * 2),
    }
    index_input = b.op("RESHAPE", index_input, list(indices))
    y = b.op("STABLEHLO_SCATTER", old, index_input, new, shape=shape, **options | changes)
    return b.model(b.op("RESHAPE", y, [1, -1]))


def samples_for(model):
    """Return inputs and targets. Some indices repeat, and some are out of range."""
    index_input = np.random.default_rng(0).integers(0, 7, (6, model.inputs[1].shape[1]), np.int32)
    return [normal(6, 3), index_input], normal(6, model.outputs[0].shape[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("combiner", [None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_scatter_trains_and_predictions_match_litert(combiner, layout):
    model = scatter_model(combiner, layout)
    x, y = samples_for(model)
    assert model.check(Data(x, y), Settings(loss="mse")) < 1e-5
    model.fit(Data(x, y), Settings(epochs=2, learning_rate=0.1, loss="mse"))
    assert_close(model.predict(x)[0], run_litert(model.to_bytes(), x)[0][:, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"update_computation_subgraph_index": 7}, "what its subgraph computes"),
        ({"update_computation_subgraph_index": 0}, "what its subgraph computes"),
        ({"update_window_dims": (5,)}, "do not fit"),
        ({"scatter_dims_to_operand_dims": (0, 1)}, "do not fit"),
    ],
)
def test_damaged_options_are_refused(change, message):
    with pytest.raises(ModelError, match=message):
        scatter_model(**change).fit(None, Settings(epochs=1))
