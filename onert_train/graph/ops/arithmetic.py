"""Element-wise operators on several tensors, with NumPy-style broadcasting.

Axis 0 of each array in a `Call` is the lane: one inference of the model. `reads` lists the inputs
that `backward` needs. `roles=` names the inputs at which a constant is a trainable parameter, and
`scale=` says how integer kernels constrain the quantization. `kinds` lists the allowed letters of
NumPy's `dtype.kind`.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from ...kernels.arrays import Array, Shape
from ..algebra import SymbolicFunction
from ..intervals import divide_intervals, make_monotonic_rule
from ..ir import Operation, Tensor
from .activations import leaky_relu_derivative
from .base import (
    Call,
    Op,
    OpVersion,
    ParameterRole,
    ScaleConstraint,
    TensorSpec,
    Traits,
    ValueEffect,
    define,
    op,
    with_rank,
)
from .channels import tie_operands
from .grids import follow_operands
from .site import Site


class Broadcasting(Op):
    """A base class for operators whose inputs broadcast to the output's shape.

    `backward` writes a gradient of the output's shape. The compiler sums it to the input's shape.
    """

    in_place = True

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        return self.outputs[0].shape

    def aligned(self, call: Call) -> list[Any]:
        """Return the inputs, with axes inserted after the lane axis so that they broadcast."""
        ndim = len(self.outputs[0].shape) + 1
        return [None if x is None else with_rank(x, ndim) for x in call.inputs]


class Derivative(NamedTuple):
    """The partial derivative of `f(a, b)` by one operand, and the operands that it needs."""

    evaluate: Callable[[Array, Array], Array | float]
    reads: Collection[int] = (0, 1)


_ONE = Derivative(lambda a, b: 1, reads=())


class Binary(Broadcasting):
    """`y = function(a, b)`, with one partial derivative per operand if it is differentiable."""

    def __init__(
        self,
        site: Site,
        function: Callable[..., Any],
        derivatives: tuple[Derivative, ...],
        kinds: str,
        algebra: SymbolicFunction | None,
    ) -> None:
        a, b = site.same_type_inputs((0, 1), kinds)
        self.function = function
        self.derivatives = derivatives
        self.algebra = algebra
        self.passes_gradient = [
            slot for slot, derivative in enumerate(derivatives) if derivative is _ONE
        ]
        self.outputs = [TensorSpec(site.broadcast(a.shape, b.shape), a.dtype)]

    def forward(self, call: Call) -> None:
        self.function(*self.aligned(call)[:2], out=call.y)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the operands that the derivative by input `slot` uses."""
        return self.derivatives[slot].reads

    def backward(self, call: Call) -> None:
        np.multiply(
            call.dy, self.derivatives[call.slot].evaluate(*self.aligned(call)[:2]), out=call.dx
        )


class _KernelBinary(Binary):
    """Add, subtract or multiply, through the backend's kernel of the same name.

    Each partial derivative is an operand or a constant, so the gradient is one multiplication.
    """

    def __init__(self, site: Site, **arguments: Any) -> None:
        super().__init__(site, **arguments)
        # Complex gradients need a conjugate, which is a copy and cannot be recorded.
        self.recordable = self.outputs[0].dtype.kind != "c"

    def forward(self, call: Call) -> None:
        getattr(call.backend, self.function.__name__)(*self.aligned(call)[:2], call.y)

    def backward(self, call: Call) -> None:
        factor = np.asarray(
            self.derivatives[call.slot].evaluate(*self.aligned(call)[:2]), call.dy.dtype
        )
        call.backend.multiply(
            call.dy, factor if factor.ndim else factor.reshape([1] * call.dy.ndim), call.dx
        )


def _define_binary(
    kind: str,
    name: str,
    function: Callable[..., Any],
    *derivatives: Derivative,
    kinds: str = "fiu",
    algebra: SymbolicFunction | None = None,
    **traits: Unpack[Traits],
) -> Callable[[Site], Op]:
    """Register a `Binary` operator, and return the function that builds it."""
    traits["gradient"] = bool(derivatives)
    traits["channels"] = tie_operands
    traits["resize"] = follow_operands
    op_class = _KernelBinary if function in (np.add, np.subtract, np.multiply) else Binary
    build = partial(
        op_class, function=function, derivatives=derivatives, kinds=kinds, algebra=algebra
    )
    define(kind, name, build, **traits)
    return build


def _divide(a: Array, b: Array, out: Array) -> None:
    if out.dtype.kind == "f":
        np.divide(a, b, out=out)
    else:
        out[...] = (a - np.fmod(a, b)) // b  # Integers round towards zero.


def _power(a: Array, b: Array, out: Array) -> None:
    if b.size == 1 and b.item() == 3:
        out[...] = a * a * a  # GELU's cube; `np.power` is very slow on negative numbers.
    elif b.size == 1 and out.dtype.kind == "f":
        out[...] = a ** b.item()
    else:
        out[...] = a ** (b * 1.0)  # NumPy refuses negative integer exponents.


def _power_base_derivative(a: Array, b: Array) -> Array:
    if b.size == 1 and b.item() != 0:
        return float(b.item()) * a ** float(b.item() - 1)
    return np.where(b == 0, 0, b * a ** (b - 1))


def _squared_difference(a: Array, b: Array, out: Array) -> None:
    np.square(np.subtract(a, b, out=out), out=out)


def _prelu(x: Array, alpha: Array, out: Array) -> None:
    negative = np.minimum(x, 0) * alpha
    np.add(np.maximum(x, 0, out=out), negative, out=out)


def _mul_version(operation: Operation, tensors: Sequence[Tensor]) -> OpVersion:
    """Return version 3 for a quantized MUL whose rescaling factor is at least 1."""
    operands = [tensors[index] for index in (*operation.inputs, *operation.outputs)]
    scales = [float(tensor.quantization.scale[0]) for tensor in operands if tensor.quantization]
    scales_up = len(scales) == 3 and scales[0] * scales[1] >= scales[2]
    return OpVersion(3, "1.15.0") if scales_up else OpVersion()


def make_add_operation(
    index: int, terms: tuple[int, int], output: int, activation: str = "NONE"
) -> Operation:
    """Return a new ADD for a graph edit. Every runtime runs it, even with dynamic shapes."""
    return Operation(index, "ADD", terms, (output,), {"activation": activation})


build_add = _define_binary(
    "ADD",
    "Add",
    np.add,
    _ONE,
    _ONE,
    algebra=operator.add,
    interval=make_monotonic_rule(operator.add),
    roles={0: ParameterRole.OFFSET, 1: ParameterRole.OFFSET},
    scale=ScaleConstraint.CLAMPING,
)
_define_binary(
    "SUB",
    "Sub",
    np.subtract,
    _ONE,
    Derivative(lambda a, b: -1, reads=()),
    algebra=operator.sub,
    interval=make_monotonic_rule(operator.sub),
    scale=ScaleConstraint.CLAMPING,
)
build_mul = _define_binary(
    "MUL",
    "Mul",
    np.multiply,
    Derivative(lambda a, b: b.conj(), reads=(1,)),
    Derivative(lambda a, b: a.conj(), reads=(0,)),
    kinds="fiubc",
    algebra=operator.mul,
    interval=make_monotonic_rule(operator.mul),
    roles={0: ParameterRole.SCALE, 1: ParameterRole.SCALE},
    scale=ScaleConstraint.CLAMPING,
    version=_mul_version,
)
_define_binary(
    "DIV",
    "Div",
    _divide,
    Derivative(lambda a, b: 1 / b, reads=(1,)),
    Derivative(lambda a, b: -a / b / b),
    algebra=lambda a, b: a * b**-1,
    interval=divide_intervals,
    scale=ScaleConstraint.FREE,
)
_define_binary(
    "POW",
    "Pow",
    _power,
    Derivative(_power_base_derivative),
    Derivative(lambda a, b: np.where(a > 0, a**b * np.log(a), 0)),
    algebra=lambda a, b: a**b.constant if b.constant else None,
)
_define_binary(
    "MAXIMUM",
    "Max",
    np.maximum,
    Derivative(np.greater_equal),
    Derivative(np.less),
    interval=make_monotonic_rule(max),
    scale=ScaleConstraint.SAME,
)
_define_binary(
    "MINIMUM",
    "Min",
    np.minimum,
    Derivative(np.less_equal),
    Derivative(np.greater),
    interval=make_monotonic_rule(min),
    scale=ScaleConstraint.SAME,
)
_define_binary(
    "SQUARED_DIFFERENCE",
    "SquaredDifference",
    _squared_difference,
    Derivative(lambda a, b: 2 * (a - b)),
    Derivative(lambda a, b: 2 * (b - a)),
    algebra=lambda a, b: (a - b) ** 2,
    scale=ScaleConstraint.FREE,
)
_define_binary(
    "PRELU",
    "PReLU",
    _prelu,
    Derivative(leaky_relu_derivative),
    Derivative(lambda x, alpha: np.minimum(x, 0), reads=(0,)),
    kinds="f",
    roles={1: ParameterRole.SLOPE},
    is_activation=True,
    scale=ScaleConstraint.FREE,
)
_define_binary(
    "ATAN2",
    "Atan2",
    np.arctan2,
    Derivative(lambda a, b: b / (a * a + b * b)),
    Derivative(lambda a, b: -a / (a * a + b * b)),
    kinds="f",
)
_define_binary("BITWISE_XOR", "BitwiseXor", np.bitwise_xor, kinds="iu")
_define_binary("RIGHT_SHIFT", "RightShift", np.right_shift, kinds="iu")
_define_binary("STABLEHLO_AND", "StablehloAnd", np.bitwise_and, kinds="iub")
_define_binary("STABLEHLO_SHIFT_LEFT", "StablehloShiftLeft", np.left_shift, kinds="iu")
_define_binary("FLOOR_DIV", "FloorDiv", np.floor_divide)
_define_binary("FLOOR_MOD", "FloorMod", np.mod)
_define_binary("LOGICAL_AND", "LogicalAnd", np.logical_and, kinds="b")
_define_binary("LOGICAL_OR", "LogicalOr", np.logical_or, kinds="b")


@op("ADD_N", "AddN", scale=ScaleConstraint.FREE, channels=tie_operands)
class AddN(Broadcasting):
    """Sums any number of tensors. Each one's gradient is `dy`, so there is no `backward`."""

    in_place = False

    def __init__(self, site: Site) -> None:
        self.passes_gradient = range(len(site.inputs))
        terms = site.same_type_inputs(self.passes_gradient, "fiu")
        self.outputs = [TensorSpec(site.broadcast(*(term.shape for term in terms)), terms[0].dtype)]

    def forward(self, call: Call) -> None:
        first, *rest = self.aligned(call)
        call.y[...] = first
        for term in rest:
            call.y += term


@op(
    "BROADCAST_TO",
    "BroadcastTo",
    static=[1],
    scale=ScaleConstraint.SAME,
    effect=ValueEffect.COPY,
    version=lambda operation, tensors: OpVersion(2, "2.5.0"),  # Version 1 was never released.
)
class BroadcastTo(Broadcasting):
    """Broadcasts its input to a static shape."""

    passes_gradient = (0,)

    def __init__(self, site: Site) -> None:
        x, shape = site.value(0), tuple(site.static_ints(1, "shape", minimum=0))
        if site.broadcast(x.shape, shape) != shape:
            site.reject(1, "shape", f"the input of {list(x.shape)} is larger")
        self.outputs = [TensorSpec(shape, x.dtype)]

    def forward(self, call: Call) -> None:
        call.y[...] = with_rank(call.x, call.y.ndim)
