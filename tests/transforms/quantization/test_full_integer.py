"""Every operator that is moved onto integers must still run in LiteRT, with the same results."""

import numpy as np
import pytest

from onert_train.graph.ops import OP_DEFS
from onert_train.graph.ops.base import ScaleConstraint
from onert_train.transforms.quantization.full_integer import quantize_float_operators
from tests.graph.op_table import ROWS
from tests.graph.test_ops import Case, parametrize_rows
from tests.number_types import model_from_graph
from tests.support import run_litert, state_of

LIMIT = 8
MAX_ERROR = 0.5  # Eight levels: a product or a root multiplies the rounding of its inputs.


def is_convertible(row):
    op_def = OP_DEFS[row.kind]
    has_rule = op_def.scale is not ScaleConstraint.UNKNOWN
    return has_rule and row.reference == "litert" and not (op_def.has_weights or op_def.is_custom)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@parametrize_rows(list(filter(is_convertible, ROWS)))
def test_a_converted_operator_runs(row, dtype):
    case = Case(row)
    graph = state_of(case.model).file.subgraphs[0]
    ranges = dict.fromkeys(range(len(graph.tensors)), (-LIMIT, LIMIT))
    converted = model_from_graph(quantize_float_operators(graph, ranges, dtype=np.dtype(dtype)))
    expected = run_litert(case.model.to_bytes(), case.feeds)
    for new, old in zip(run_litert(converted.to_bytes(), case.feeds), expected, strict=True):
        if old.dtype == np.float32:
            np.testing.assert_allclose(new, old.clip(-LIMIT, LIMIT), atol=MAX_ERROR)
