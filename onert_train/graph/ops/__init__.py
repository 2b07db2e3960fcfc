"""The operators, one module per family. `base` says what an operator provides."""

from . import (  # noqa: F401 - importing a family registers its operators
    activations,
    arithmetic,
    convolution,
    generators,
    joining,
    linear,
    logic,
    lookup,
    normalization,
    pooling,
    recurrent,
    reductions,
    resizing,
    slicing,
    views,
)
from .base import RULES, label, printed_name, rule_of

__all__ = ["RULES", "label", "printed_name", "rule_of"]
