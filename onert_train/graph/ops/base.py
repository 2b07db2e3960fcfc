"""What an operator provides, and the table of all operators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np

from ...kernels.arrays import Array, Shape
from ...kernels.backend import Backend
from ...kernels.finish import PLAIN
from ..algebra import Algebra
from ..ir import Operation, Tensor
from .site import Site

OUTPUT = -1
"""Among what a gradient reads: the operator's own outputs."""

Row = TypeVar("Row")


class Spec(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


class Call:
    """The arrays of one step, each with its lane axis. What a gradient does not read is absent."""

    finish = PLAIN
    """For the gradient of the input that the operator `finishes`."""
    prepared: Array | None = None
    """What the operator's `prepare` has filled, if the plan has room for it."""

    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[Array | None],
        outputs: Sequence[Array | None],
        dys: Sequence[Array | None] = (None,),
        dxs: Sequence[Array | None] = (None,),
    ) -> None:
        self.backend = backend
        self.inputs = cast(Sequence[Array], inputs)
        self.outputs = cast(Sequence[Array], outputs)
        self.dys = dys  # Per output; None where the loss does not depend on it.
        self.dxs = dxs  # Per input; None where no gradient is wanted.
        self.slot = next((slot for slot, dx in enumerate(dxs) if dx is not None), 0)
        self.x, self.y = self.inputs[0], self.outputs[0]
        self.dy, self.dx = cast(Array, dys[0]), cast(Array, dxs[self.slot])

    def optional(self, slot: int) -> Array | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def gradient(self, slot: int) -> Array | None:
        return self.dxs[slot] if slot < len(self.dxs) else None


class Op:
    """One operator at one place in a graph. The constructor checks it and sets `outputs`."""

    outputs: Sequence[Spec]
    """More than the file lists, if the forward pass keeps something for the backward pass."""
    flops = 0
    """Of one lane's forward pass. Only products count."""
    scratch_elements = scratch_per_lane = 0
    """The temporary memory that one lane needs, where that is large."""
    numpy_elements = numpy_per_lane = 0
    """The same, where only NumPy's loops need it."""
    thread_elements = 0
    """The same for each thread in the C loops."""
    shared: Collection[int] = ()
    """Inputs taken to have one lane. If one varies after all, the lanes run one by one."""
    accumulates: Collection[int] = ()
    """Inputs whose gradient `backward` adds to `dx`. The others overwrite it."""
    passes_gradient: Collection[int] = ()
    """Inputs whose gradient is `dy` itself."""
    in_place = False
    """`y` may be an input's memory, and `dx` may be `dy`'s."""
    joint = False
    """`backward` fills all of `dxs` in one call, instead of `dx` for one input at a time."""
    binds = False
    """It only hands views of its arrays to the backend's loops, so it is called once for a plan."""
    finishes: int | None = None
    """The input whose gradient `backward` passes through `c.finish`, which has a clamp's gate."""
    takes_addend = False
    """Whether that finish may also have an addend."""
    picks_runs = False
    """`backward` adds only to some runs of `dx`."""
    algebra: Algebra | None = None
    """If it works element by element: its result as an expression, so that formulas are found."""
    updates: Mapping[int, int] = MappingProxyType({})
    """For inputs that may be variables, the outputs that hold their next values."""
    stored: Sequence[Array] = ()
    """The file's own arrays that it reads, beside its inputs."""
    row_axis: int | None = None
    """If it only picks or places whole rows of its inputs: the axis that counts those."""

    def __init__(self, site: Site) -> None:
        raise NotImplementedError

    def forward(self, c: Call) -> None:
        raise NotImplementedError

    def backward(self, c: Call) -> None:
        raise NotImplementedError

    def reads(self, slot: int) -> Collection[int]:
        """The inputs, or OUTPUT, that must stay in memory for the gradient of input `slot`."""
        return ()

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        """The shape of `dx` for an input of `shape`. The schedule sums what was broadcast."""
        return shape

    def backward_flops(self, slots: Collection[int]) -> int:
        return self.flops * (2 if self.joint else 1)

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        """The room in which `prepare` saves time, if any. A reused one serves several runs."""
        return 0

    def prepare(self, c: Call) -> None:
        """Does what `forward` would do with the weights alone."""
        raise NotImplementedError

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """The output's rows, from those of the input at each slot."""
        raise NotImplementedError

    def picked_runs(self, c: Call) -> tuple[Array, int]:
        """The starts of the runs that `backward` adds to, and their length."""
        raise NotImplementedError


class Role(Enum):
    """What a constant is when it stands at an input."""

    FILTER = "weights"  # Output channels first.
    DEPTHWISE_FILTER = "depthwise weights"  # Output channels last.
    MATRIX = "matrix"
    BIAS = "bias"
    EMBEDDING = "embedding"
    SLOPE = "slope"
    SCALE = "scale"
    OFFSET = "offset"


class Effect(Enum):
    """What becomes of the numbers at the first input."""

    COMPUTE = auto()
    SQUASH = auto()  # Logits become probabilities, or their logarithms.
    COPY = auto()  # Picked, repeated, reordered or cast; a parameter stays one behind it.
    RESHAPE = auto()  # The same numbers in the same order, in another shape.
    ENCODE = auto()  # The same tensor in fewer bits.
    DECODE = auto()  # The same tensor, out of its quantized, float16 or sparse form.


class Scale(Enum):
    """What the runtimes' integer kernels allow of the quantizations around an operator."""

    BOUND = auto()  # Nothing is known, so all of them must stay as they are.
    KEPT = auto()  # One for its data inputs and outputs.
    FREE = auto()  # Any, at each input and output.
    CLAMPING = auto()  # As FREE, and in old files the output's range stands for a fused ReLU.
    DROPPED = auto()  # Any at the input; the output is float.
    PRESCRIBED = auto()  # Any at an input that is an activation; the output's is not to choose.


class Fusing(Enum):
    """What the runtimes do with an operator's option `activation`."""

    AFTER = auto()  # They apply it to the output; LiteRT only if it is a clamp.
    ALWAYS = auto()  # As AFTER, but LiteRT applies a tanh with hybrid weights, and else refuses it.
    WITHIN = auto()  # It is part of the operator's own formula.
    NEVER = auto()  # They ignore or refuse it.


class Decision(Enum):
    """How an operator that may end a model turns scores into an answer."""

    LARGEST = auto()  # Its last output begins with the index of that score.
    SMALLEST = auto()
    ABOVE = auto()  # Whether the first operand is above the second.
    BELOW = auto()
    NEAREST = auto()  # A whole number.
    DOWN = auto()
    UP = auto()
    DETECTIONS = auto()  # Some of many boxes.


class Version(NamedTuple):
    """Of an operator's kernel, with the release of LiteRT that brought it."""

    number: int = 1
    release: str = ""


Versioning = Callable[[Operation, Sequence[Tensor]], Version]
"""What an operator needs at least, among these tensors. It knows all that an edit can bring."""


class LayerSlots(NamedTuple):
    """Inputs whose scales are bound to each other: the bias's is that of data times weights."""

    data: int
    weights: int
    bias: int


class Traits(TypedDict, total=False):
    static: Collection[int]
    roles: Mapping[int, Role]
    gradient: bool
    effect: Effect
    scale: Scale
    reads_values: bool
    fusing: Fusing
    version: Versioning
    gates: Sequence[LayerSlots]
    free_weights: Collection[int]
    onert_takes_bias: bool
    decision: Decision
    reads_codes: bool
    is_custom: bool
    struct: Sequence[str]


@dataclass(frozen=True)
class Rule:
    name: str  # As upstream's GraphDumper prints it.
    build: Callable[[Site], Op]
    static: Collection[int] = ()  # Inputs that decide shapes, so must be known when planning.
    roles: Mapping[int, Role] = field(default_factory=dict)
    gradient: bool = True
    effect: Effect = Effect.COMPUTE
    scale: Scale = Scale.BOUND
    reads_values: bool = True  # False if it looks at its input's shape alone.
    fusing: Fusing = Fusing.AFTER
    version: Versioning | None = None
    gates: Sequence[LayerSlots] = ()  # If it has several biases.
    free_weights: Collection[int] = ()  # Constants that may have any scale, whatever `scale` says.
    onert_takes_bias: bool = True
    decision: Decision | None = None
    reads_codes: bool = False  # It takes a quantized tensor's codes as they are.
    is_custom: bool = False  # Files have it as CUSTOM, with its kind as the custom code.
    struct: Sequence[str] = ()  # Custom options that are a row of int32, and no flexbuffer.

    def is_a(self, family: type[Op]) -> bool:
        """Whether it is defined as this class or a subclass, directly or through `partial`."""
        built = getattr(self.build, "func", self.build)
        return isinstance(built, type) and issubclass(built, family)

    @property
    def is_arithmetic(self) -> bool:
        """A plain sum or product, where either operand may be an offset or a scale."""
        return self.roles.get(0) in (Role.OFFSET, Role.SCALE)

    @property
    def has_weights(self) -> bool:
        """Whether it can multiply its data by a filter or matrix."""
        return not {Role.FILTER, Role.DEPTHWISE_FILTER, Role.MATRIX}.isdisjoint(self.roles.values())

    @property
    def products(self) -> Sequence[LayerSlots]:
        return [LayerSlots(*self.layer_slots)] if self.layer_slots else self.gates

    @property
    def layer_slots(self) -> tuple[int, ...]:
        """The inputs of the data, the weights and the bias, if it has one filter and one bias."""
        filters = (Role.FILTER, Role.DEPTHWISE_FILTER)
        weights = [slot for slot, role in self.roles.items() if role in filters]
        biases = [slot for slot, role in self.roles.items() if role is Role.BIAS]
        if not len(weights) == len(biases) == 1:
            return ()
        data = next(slot for slot in count() if slot not in (*self.static, *weights, *biases))
        return data, *weights, *biases


RULES: dict[str, Rule] = {}
_OpClass = TypeVar("_OpClass", bound=type[Op])


def define(kind: str, name: str, build: Callable[[Site], Op], **traits: Unpack[Traits]) -> None:
    RULES[kind] = Rule(name, build, **traits)


def op(kind: str, name: str, **traits: Unpack[Traits]) -> Callable[[_OpClass], _OpClass]:
    def register(cls: _OpClass) -> _OpClass:
        define(kind, name, cls, **traits)
        return cls

    return register


def custom(code: str, build: Callable[[Site], Op], **traits: Unpack[Traits]) -> None:
    traits["is_custom"] = True
    define(code, f"Custom<{code}>", build, **traits)


def known_rule(operation: Operation) -> Rule | None:
    is_custom = operation.kind == "CUSTOM"
    rule = RULES.get(operation.options.get("code", "") if is_custom else operation.kind)
    return rule if rule and rule.is_custom == is_custom else None


def rule_of(operation: Operation) -> Rule:
    """An unknown operator gets a rule that claims nothing and cannot be built."""
    if rule := known_rule(operation):
        return rule
    if operation.kind == "CUSTOM":  # Such as a postprocessing, which dequantizes.
        return Rule(f"Custom<{operation.options.get('code', '')}>", Op, scale=Scale.PRESCRIBED)
    return Rule(operation.kind.title().replace("_", ""), Op)


def printed_name(operation: Operation) -> str:
    return rule_of(operation).name


def label(operation: Operation) -> str:
    return f"@{operation.index}_{printed_name(operation)}"


def with_rank(array: Array, ndim: int) -> Array:
    """Inserts axes behind the lanes, so that the tensor's own axes broadcast as they should."""
    if array.ndim == ndim:
        return array
    return array.reshape(len(array), *[1] * (ndim - array.ndim), *array.shape[1:])


def clear(c: Call, array: Array) -> None:
    c.backend.copy(np.zeros([1] * array.ndim, array.dtype), array)


def flat(array: Array | None) -> Array | None:
    return None if array is None else array.reshape(-1)


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    """An index into an array with lanes, at the tensor's `axis`."""
    return (*[slice(None)] * (axis + 1), index)
