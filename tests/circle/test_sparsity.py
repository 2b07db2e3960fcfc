"""Sparse weights are decoded, trained and written back with the same sparsity pattern."""

import numpy as np
import pytest

from tests.circle.helpers import X, pack, tflite, train_to_bytes, unpack
from tests.support import assert_close, constants, mlp, run_litert, state_of

DENSIFY = 124  # The operator's builtin code.
DENSE_WEIGHTS = 1  # The index of the first layer's weights.
SPARSE_WEIGHTS = 8  # The index of the tensor that the test adds.


@pytest.mark.parametrize("block_size", [1, 2])
def test_sparse_weights_keep_their_pattern(load_bytes, block_size):
    source = unpack(mlp().to_bytes())
    graph = source.subgraphs[0]
    weights = constants(mlp())[DENSE_WEIGHTS]
    block_mask = np.random.default_rng(0).random((8, 6 // block_size)) < 0.6
    mask = block_mask.repeat(block_size, 1)

    sparse = tflite.TensorT(shape=[8, 6], buffer=graph.tensors[DENSE_WEIGHTS].buffer, name="sparse")
    source.buffers[sparse.buffer].data = weights[mask].view(np.uint8)
    segments = tflite.Int32VectorT(np.r_[0, block_mask.sum(1).cumsum()].tolist())
    indices = tflite.Int32VectorT(block_mask.nonzero()[1].tolist())
    levels = [
        tflite.DimensionMetadataT(0, 8),
        tflite.DimensionMetadataT(1, 0, 1, segments, 1, indices),
        tflite.DimensionMetadataT(0, block_size),
    ]
    sparse.sparsity = tflite.SparsityParametersT([0, 1, 2], [1], levels)
    graph.tensors.append(sparse)
    graph.tensors[DENSE_WEIGHTS].buffer = 0
    source.operatorCodes.append(tflite.OperatorCodeT(DENSIFY, builtinCode=DENSIFY))
    densify = tflite.OperatorT(len(source.operatorCodes) - 1, [SPARSE_WEIGHTS], [DENSE_WEIGHTS])
    graph.operators.insert(0, densify)

    model = load_bytes(pack(source))
    np.testing.assert_array_equal(constants(model)[SPARSE_WEIGHTS], weights * mask)
    written = train_to_bytes(model)
    assert len(written) == len(pack(source))
    trained = state_of(model).master_weights[SPARSE_WEIGHTS]
    assert ((trained != weights) & (constants(model)[SPARSE_WEIGHTS] != 0)).any()
    np.testing.assert_array_equal(trained != 0, mask)
    assert_close(model.predict(X)[0], run_litert(written, [X])[0][:, 0])
