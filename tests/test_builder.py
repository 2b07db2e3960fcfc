"""Errors of `GraphBuilder`."""

import pytest

from onert_train import GraphBuilder, ModelError


def test_an_unknown_option_is_reported_before_the_shape_error_that_it_causes():
    b = GraphBuilder()
    x = b.input((1, 3, 2))
    with pytest.raises(ModelError, match=r"no option adj_y.*adjoint_rhs"):
        b.op("BATCH_MATMUL", x, x, adj_y=True)
