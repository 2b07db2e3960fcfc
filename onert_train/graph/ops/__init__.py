"""The operators, with one module per family.

Importing this package registers every operator that a file can contain. To add one, see `Op` in
`base`. The other modules hold fused operators that only the compiler and the tasks create.
"""

from . import (  # noqa: F401 - importing a module registers its operators
    activations,
    arithmetic,
    control_flow,
    convolution,
    convolution_3d,
    creation,
    detection,
    external,
    fft,
    indexing,
    joining,
    linear,
    logic,
    lookup,
    normalization,
    pooling,
    recurrent,
    recurrent_decomposed,
    reductions,
    resizing,
    slicing,
    tensorflow_ops,
    unpooling,
    views,
)
from .base import OP_DEFS, find_op_def, get_op_def, op_display_name, op_label

__all__ = ["OP_DEFS", "find_op_def", "get_op_def", "op_display_name", "op_label"]
