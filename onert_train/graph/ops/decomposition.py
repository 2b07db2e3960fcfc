"""The base class of operators that are decomposed into other operators.

It computes with `Value`s, which are symbolic tensors. A `Site` holds an operation's inputs and
options, and its `emit` adds an operator to the program that is being compiled.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir import format_shape
from ..value import Value, constant
from .activations import FUSED_ACTIVATIONS
from .base import OP_DEFS, Op, TensorSpec
from .site import Site

Operand = Value | Sequence[int] | None


class DecomposedOp(Op):
    """An operator that is written in terms of others, and so needs no kernel and no gradient.

    A subclass implements only `__init__`. It calls `super().__init__(site)`, computes its results
    with `apply`, and passes them to `set_results`.
    """

    results: Sequence[Value]

    def __init__(self, site: Site) -> None:
        self.site = site
        site.checked.update(range(len(site.inputs)))  # The inner operators validate them.

    def apply_multi_output(
        self, kind: str, num_outputs: int, *operands: Operand, **options: Any
    ) -> Sequence[Value]:
        """Apply an operator with `num_outputs` outputs. A list of integers becomes a constant."""
        inputs = [
            x if x is None or isinstance(x, Value) else self._int32_constant(x) for x in operands
        ]
        # The file declares no types for inner outputs. Most operators read only their number.
        types = [np.dtype(np.int32)] * num_outputs
        inner_site = Site(self.site.label, inputs, options, types, emit=self.site.emit)
        return self.apply_at(inner_site, kind)

    def _int32_constant(self, numbers: Sequence[int]) -> Value:
        """Return an int32 constant. The numbers may come from options, which have 64 bits."""
        fits = all(-(2**31) <= number < 2**31 for number in numbers)
        self.site.require(fits, f"the numbers {format_shape(numbers)} do not fit 32 bits")
        return constant(np.array(numbers, np.int32))

    def apply_at(self, inner_site: Site, kind: str) -> Sequence[Value]:
        """Add an operator to the program or, if only shapes are needed, infer its outputs."""
        if self.site.emit:
            return self.site.emit(replace(inner_site, checked=set()), kind)
        return [Value(*spec) for spec in OP_DEFS[kind].build(inner_site).outputs]

    def apply(self, kind: str, *operands: Operand, **options: Any) -> Value:
        """Apply an operator that has one output. A list of integers becomes a constant."""
        return self.apply_multi_output(kind, 1, *operands, **options)[0]

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.apply("RESHAPE", x, shape)

    def apply_activation(self, x: Value) -> Value:
        """Apply this operation's fused activation to `x`, if it has one."""
        activation = self.site.enum_option("activation", "NONE", *FUSED_ACTIVATIONS)
        return x if activation == "NONE" else self.apply(activation, x)

    def set_results(self, *results: Value) -> None:
        """Set the outputs. Each must be the result of an inner operator, and not an input."""
        self.results = results
        self.outputs = [TensorSpec(value.shape, value.dtype) for value in results]
