"""The gaps in LiteRT's 8-bit kernels, among operators that have a rule for their quantization."""

import numpy as np

from ..ir import Operation

_WITHOUT_INT8 = frozenset(["ADD_N", "CUMSUM"])
_WITHOUT_UINT8 = _WITHOUT_INT8 | frozenset(
    ["ABS", "ELU", "EXP", "LOG", "NEG", "REDUCE_PROD", "RSQRT", "SQRT", "SQUARED_DIFFERENCE"]
)


def lacks_integer_kernel(operation: Operation, dtype: np.dtype) -> bool:
    return operation.kind in (_WITHOUT_UINT8 if dtype == np.uint8 else _WITHOUT_INT8)
