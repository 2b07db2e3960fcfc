"""TensorFlow and StableHLO operators that map onto builtin ones, and TensorFlow's TensorList.

A TensorList is represented as one tensor, with its items along the first axis.

`self.apply("MUL", a, b)` adds an inner operator and returns its symbolic result.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...kernels.special import normal_cdf
from ..value import constant
from . import arithmetic, linear, views  # noqa: F401 - they register the operators named here
from .activations import Unary, UnaryFormula
from .base import OP_DEFS, Call, Op, ScaleConstraint, TensorSpec, custom
from .decomposition import DecomposedOp
from .site import Site

for _kind, _builtin in {
    "STABLEHLO_ADD": "ADD",
    "STABLEHLO_MULTIPLY": "MUL",
    "STABLEHLO_MAXIMUM": "MAXIMUM",
    "STABLEHLO_MINIMUM": "MINIMUM",
}.items():
    _name = _kind.title().replace("_", "")
    OP_DEFS[_kind] = replace(
        OP_DEFS[_builtin], name=_name, scale=ScaleConstraint.UNKNOWN, version=None
    )

_ERF = UnaryFormula(
    lambda x: 2 * normal_cdf(math.sqrt(2) * x) - 1,
    lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
)
for _prefix in "", "Flex":  # Samsung ONE uses the plain names, and LiteRT the prefix "Flex".
    custom(f"{_prefix}AddV2", OP_DEFS["ADD"].build, roles=OP_DEFS["ADD"].roles)
    custom(f"{_prefix}BroadcastTo", OP_DEFS["BROADCAST_TO"].build, static=[1])
    custom(f"{_prefix}Erf", lambda site: Unary(site, _ERF))


def _build_tf_matmul(site: Site) -> Op:
    """Build TensorFlow's MatMul or BatchMatMulV2 as a BATCH_MATMUL, with its options renamed."""
    names = {"adjoint_lhs": ("adj_x", "transpose_a"), "adjoint_rhs": ("adj_y", "transpose_b")}
    options = {
        option: any(map(site.bool_option, tf_options)) for option, tf_options in names.items()
    }
    return OP_DEFS["BATCH_MATMUL"].build(replace(site, options=options))


for _code in "BatchMatMulV2", "MatMul":
    custom(_code, _build_tf_matmul, roles=OP_DEFS["BATCH_MATMUL"].roles)


class _TensorListReserve(Op):
    """Creates a list of zeros. A dynamic item size is 1 until the first item is set."""

    def __init__(self, site: Site) -> None:
        item = site.static_ints(0, "shape", minimum=-1)
        count = site.static_ints(1, "length", 1, minimum=0)
        self.outputs = [TensorSpec((*count, *map(abs, item)), site.output_types[0])]

    def forward(self, call: Call) -> None:
        call.y.fill(0)


class _TensorListSetItem(DecomposedOp):
    """Replaces one item. The first item that is set decides the shape of the items."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        items, item = site.nonscalar_input(0, "list"), site.value(2, "item")
        site.require_supported(item.dtype == items.dtype, f"a list of {item.dtype}")
        if items.shape[1:] != item.shape:
            site.require_supported(
                items.is_constant and not items.array.any(), "a list of unlike items"
            )
            zero = constant(np.zeros((), item.dtype))
            items = self.apply("BROADCAST_TO", zero, [items.shape[0], *item.shape])
        # The item starts at [index, 0, ..., 0].
        start = self.apply("PAD", self.reshape(site.value(1, "index"), 1), [0, len(item.shape)])
        self.set_results(
            self.apply("DYNAMIC_UPDATE_SLICE", items, self.reshape(item, 1, *item.shape), start)
        )


class _TensorListGetItem(DecomposedOp):
    """Outputs one item of a list."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.set_results(self.apply("GATHER", site.value(0, "list"), site.value(1, "index")))


class _TensorListConvert(DecomposedOp):
    """Converts between a list and a tensor, which are represented alike."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        site.require_supported(
            site.value(0).dtype == site.output_types[0], "a list of other than floats"
        )
        self.set_results(self.reshape(site.value(0), *site.value(0).shape))


for _prefix in "", "Flex":
    custom(f"{_prefix}TensorListReserve", _TensorListReserve, static=[0, 1], gradient=False)
    custom(f"{_prefix}TensorListSetItem", _TensorListSetItem)
    custom(f"{_prefix}TensorListGetItem", _TensorListGetItem)
    custom(f"{_prefix}TensorListStack", _TensorListConvert)
    custom(f"{_prefix}TensorListFromTensor", _TensorListConvert)
