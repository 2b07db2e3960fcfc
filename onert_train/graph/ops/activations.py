"""Element-wise functions of one tensor, such as activations, and the two softmaxes.

`reads` lists the inputs that `backward` needs. `scale=` says how integer kernels constrain an
operator's quantization, and `algebra=` is a symbolic form, by which the compiler recognizes
formulas such as GELU.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np

from ...kernels.arrays import Array, blockwise
from ...kernels.epilogue import Epilogue
from ...kernels.special import log_softmax, logistic, sum_last
from .. import algebra
from ..algebra import Expression, SymbolicFunction, number
from ..intervals import Interval
from ..ir import Operation
from .base import (
    OUTPUT,
    Call,
    Decision,
    Op,
    ScaleConstraint,
    TensorSpec,
    Traits,
    ValueEffect,
    define,
    op,
)
from .channels import pass_channels
from .site import Site


class Bounds(NamedTuple):
    """The range that values are clamped to, and the step that they are rounded to."""

    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0  # A quantized tensor's scale; 0 means no rounding.


RELU_BOUNDS = {
    "RELU": Bounds(0),
    "RELU6": Bounds(0, 6),
    "RELU_N1_TO_1": Bounds(-1, 1),
    "RELU_0_TO_1": Bounds(0, 1),
}
FUSED_ACTIVATIONS = ("TANH", *RELU_BOUNDS)  # The operators that the option `activation` can name.
_PROBABILITY_TRAITS = Traits(
    scale=ScaleConstraint.FIXED_OUTPUT,
    effect=ValueEffect.TO_PROBABILITIES,
    interval=lambda _: (0, 1),
)


class Clamp(Op):
    """Clamps to `bounds` and rounds to their step: every ReLU, and fake quantization.

    There is no `backward`, because the compiler masks the gradient itself. The gradient passes
    strictly inside the bounds, and unchanged through the rounding (the straight-through estimator).
    """

    in_place = True
    passes_gradient = (0,)

    def __init__(self, site: Site, bounds: Bounds) -> None:
        x = site.value(0, kinds="fiu")
        self.bounds = bounds
        self.recordable = x.dtype.kind == "f"
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def forward(self, call: Call) -> None:
        if call.x.dtype.kind == "f":
            # This kernel adds no bias or residual here: it only rounds and clamps.
            call.backend.apply_epilogue(call.x, call.y, Epilogue(None, None, None, *self.bounds))
        else:
            call.y[...] = np.where(
                call.x > self.bounds.high, self.bounds.high, call.x.clip(self.bounds.low)
            )


def _clamp_interval(bounds: Bounds, x: Interval) -> Interval:
    low, high = np.clip(x, bounds.low, bounds.high).tolist()
    return low, high


for _kind, _bounds in RELU_BOUNDS.items():
    define(
        _kind,
        "ReLU",
        partial(Clamp, bounds=_bounds),
        # LiteRT rescales here, but tflite-micro's ReLU6 does not: equal scales must stay equal.
        scale=ScaleConstraint.SAME,
        interval=partial(_clamp_interval, _bounds),
        channels=pass_channels,
        is_activation=True,
    )


@op("FAKE_QUANT", "FakeQuant", channels=pass_channels)
class FakeQuant(Clamp):
    """TensorFlow's fake quantization. Its range is nudged so that it represents zero exactly.

    Gradient checks run in float64. Values are then not rounded, so finite differences work.
    """

    def __init__(self, site: Site) -> None:
        low, high = site.float_option("min"), site.float_option("max")
        bits = int(site.float_option("num_bits"))
        site.require(low < high and 2 <= bits <= 16, f"it has {bits} bits from {low} to {high}")
        site.require_supported(not site.bool_option("narrow_range"), "a narrow range")
        qmax = 2**bits - 1
        scale = (high - low) / qmax
        zero_point = min(max(math.floor(0.5 - low / scale), 0), qmax)
        step = scale if site.float_input(0).dtype == np.float32 else 0.0
        super().__init__(site, Bounds(-zero_point * scale, (qmax - zero_point) * scale, step))


Function = Callable[[Array], Array]


class UnaryFormula(NamedTuple):
    """An element-wise function and its derivative.

    The derivative is a function of the input or, to save memory, of the output. Without either,
    the operator has no gradient.
    """

    function: Function
    derivative: Function | None = None
    derivative_from_output: Function | None = None
    kinds: str = "f"  # The allowed letters of `dtype.kind`.
    algebra: SymbolicFunction | None = None


FormulaSource = UnaryFormula | Callable[[Site], UnaryFormula]


class Unary(Op):
    """Applies a `UnaryFormula` element-wise. It may depend on the operator's options."""

    in_place = True

    def __init__(self, site: Site, formula: FormulaSource) -> None:
        self.formula = formula if isinstance(formula, UnaryFormula) else formula(site)
        x = site.value(0, kinds=self.formula.kinds)
        self.algebra = self.formula.algebra
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def forward(self, call: Call) -> None:
        blockwise(self.formula.function, call.y, call.x)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input for `backward`, or the output if the derivative is a function of it."""
        return (0,) if self.formula.derivative else (OUTPUT,)

    def backward(self, call: Call) -> None:
        derivative = self.formula.derivative or self.formula.derivative_from_output
        assert derivative is not None
        argument = call.x if self.formula.derivative else call.y
        blockwise(lambda dy, at: dy * derivative(at), call.dx, call.dy, argument)


def _define_unary(kind: str, name: str, formula: FormulaSource, **traits: Unpack[Traits]) -> None:
    """Register a `Unary` operator."""
    if isinstance(formula, UnaryFormula) and not (
        formula.derivative or formula.derivative_from_output
    ):
        traits["gradient"] = False
    traits["channels"] = pass_channels
    define(kind, name, partial(Unary, formula=formula), **traits)


def leaky_relu_derivative(x: Array, alpha: Array | float) -> Array:
    """Return 1 where `x > 0`, else `alpha`. Arithmetic beats `np.where` on random signs."""
    positive = (x > 0).astype(x.dtype)
    result: Array = positive + alpha * (1 - positive)
    return result


def _leaky_relu_formula(site: Site) -> UnaryFormula:
    derivative = partial(leaky_relu_derivative, alpha=site.float_option("alpha"))
    return UnaryFormula(lambda x: x * derivative(x), derivative)


class _ExactGelu(Op):
    """`x * P(X <= x)` for a standard normal `X`."""

    in_place = recordable = True

    def __init__(self, site: Site) -> None:
        self.outputs = [TensorSpec(site.float_input(0).shape, site.float_input(0).dtype)]

    def forward(self, call: Call) -> None:
        call.backend.gelu(call.x, None, call.y)  # Given `dy`, the kernel computes the gradient.

    def reads(self, slot: int) -> Collection[int]:
        return (0,)

    def backward(self, call: Call) -> None:
        call.backend.gelu(call.x, call.dy, call.dx)


class Swish(_ExactGelu):
    """`x * logistic(factor * x + cubic * x^3)`: SiLU, or the tanh approximation of GELU."""

    def __init__(self, site: Site, factor: float, cubic: float) -> None:
        super().__init__(site)
        self.factor = factor
        self.cubic = cubic

    def forward(self, call: Call) -> None:
        call.backend.swish(call.x, None, call.y, self.factor, self.cubic)

    def backward(self, call: Call) -> None:
        call.backend.swish(call.x, call.dy, call.dx, self.factor, self.cubic)


def _build_gelu(site: Site) -> Op:
    factor = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the logistic of 2u.
    return (
        Swish(site, factor, 0.044715 * factor)
        if site.bool_option("approximate")
        else _ExactGelu(site)
    )


def _hard_swish(x: Array) -> Array:
    result: Array = x * (x / 6 + 0.5).clip(0, 1)
    return result


def _hard_swish_derivative(x: Array) -> Array:
    result: Array = (x / 6 + 0.5).clip(0, 1) + x / 6 * (np.abs(x) < 3)
    return result


def _elu(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.expm1(np.minimum(x, 0))
    return result


def _symbolic_tanh(x: Expression) -> Expression:
    return number(2) * algebra.call("logistic", number(2) * x) - number(1)


_define_unary(
    "LOGISTIC",
    "Logistic",
    UnaryFormula(
        logistic,
        derivative_from_output=lambda y: y * (1 - y),
        algebra=partial(algebra.call, "logistic"),
    ),
    **_PROBABILITY_TRAITS,
)
_define_unary(
    "TANH",
    "Tanh",
    UnaryFormula(np.tanh, derivative_from_output=lambda y: 1 - y * y, algebra=_symbolic_tanh),
    interval=lambda _: (-1, 1),
    is_activation=True,
    scale=ScaleConstraint.FIXED_OUTPUT,
)
_define_unary(
    "ELU",
    "ELU",
    UnaryFormula(_elu, derivative_from_output=lambda y: np.minimum(y, 0) + 1),
    is_activation=True,
    scale=ScaleConstraint.FREE,
)
define(
    "GELU",
    "GELU",
    _build_gelu,
    scale=ScaleConstraint.FREE,
    is_activation=True,
    channels=pass_channels,
)
_define_unary(
    "LEAKY_RELU", "LeakyRelu", _leaky_relu_formula, scale=ScaleConstraint.FREE, is_activation=True
)
_define_unary(
    "HARD_SWISH",
    "HardSwish",
    UnaryFormula(_hard_swish, _hard_swish_derivative),
    is_activation=True,
    scale=ScaleConstraint.FREE,
)
_define_unary("ABS", "Abs", UnaryFormula(np.abs, np.sign, kinds="fi"), scale=ScaleConstraint.FREE)
# LiteRT negates the quantized values. That needs a symmetric range, which sharing one ensures.
_define_unary(
    "NEG",
    "Neg",
    UnaryFormula(
        np.negative, lambda x: np.full_like(x, -1), kinds="fi", algebra=lambda x: number(-1) * x
    ),
    scale=ScaleConstraint.SAME,
)
_define_unary(
    "EXP",
    "Exp",
    UnaryFormula(np.exp, derivative_from_output=lambda y: y, algebra=partial(algebra.call, "exp")),
    scale=ScaleConstraint.FREE,
)
_define_unary("LOG", "Log", UnaryFormula(np.log, np.reciprocal), scale=ScaleConstraint.FREE)
_define_unary(
    "SQRT",
    "Sqrt",
    UnaryFormula(np.sqrt, derivative_from_output=lambda y: 0.5 / y, algebra=lambda x: x**0.5),
    scale=ScaleConstraint.FREE,
)
_define_unary(
    "RSQRT",
    "RSqrt",
    UnaryFormula(
        lambda x: 1 / np.sqrt(x),
        derivative_from_output=lambda y: -0.5 * y * y * y,
        algebra=lambda x: x**-0.5,
    ),
    scale=ScaleConstraint.FREE,
)
_define_unary(
    "SQUARE", "Square", UnaryFormula(np.square, lambda x: 2 * x, kinds="fi", algebra=lambda x: x**2)
)
_define_unary("SIN", "Sin", UnaryFormula(np.sin, np.cos))
_define_unary("COS", "Cos", UnaryFormula(np.cos, lambda x: -np.sin(x)))
_define_unary("FLOOR", "Floor", UnaryFormula(np.floor), decision=Decision.FLOOR)
_define_unary("CEIL", "Ceil", UnaryFormula(np.ceil), decision=Decision.CEIL)
_define_unary("ROUND", "Round", UnaryFormula(np.rint), decision=Decision.ROUND)
_define_unary("SIGN", "Sign", UnaryFormula(np.sign, kinds="fi"))
_define_unary("LOGICAL_NOT", "LogicalNot", UnaryFormula(np.logical_not, kinds="b"))


def make_softmax_operation(index: int, logits: int, output: int) -> Operation:
    """Return a new SOFTMAX for a graph edit."""
    return Operation(index, "SOFTMAX", (logits,), (output,), {"beta": 1.0})


def computes_log_magnitude(chain: list[Operation]) -> bool:
    """Return whether a chain of operators has an Abs, and after that a Log."""
    kinds = [operation.kind for operation in chain]
    return "ABS" in kinds and "LOG" in kinds[kinds.index("ABS") :]


def make_logistic_operation(index: int, logits: int, output: int) -> Operation:
    """Return a new LOGISTIC for a graph edit."""
    return Operation(index, "LOGISTIC", (logits,), (output,), {})


@op("SOFTMAX", "Softmax", **_PROBABILITY_TRAITS)
class Softmax(Op):
    """`softmax(beta * x)` along the last axis."""

    in_place = recordable = True
    default_beta = 0.0  # The runtimes read missing options as zeros.

    def __init__(self, site: Site) -> None:
        x = site.nonscalar_input(0)
        self.beta = site.float_option("beta", self.default_beta)
        self.outputs = [TensorSpec(x.shape, x.dtype)]

    def forward(self, call: Call) -> None:
        call.backend.softmax(call.x, call.y, self.beta)

    def reads(self, slot: int) -> Collection[int]:
        return (OUTPUT,)

    def backward(self, call: Call) -> None:
        call.backend.softmax_gradient(call.y, call.dy, call.dx, self.beta)


@op("LOG_SOFTMAX", "LogSoftmax", **_PROBABILITY_TRAITS | Traits(interval=lambda _: (-math.inf, 0)))
class LogSoftmax(Softmax):
    """`log(softmax(x))` along the last axis."""

    recordable = False
    default_beta = 1.0

    def forward(self, call: Call) -> None:
        call.y[...] = log_softmax(call.x)

    def backward(self, call: Call) -> None:
        np.subtract(call.dy, np.exp(call.y) * sum_last(call.dy), out=call.dx)
