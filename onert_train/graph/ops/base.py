"""The base class of operators, the facts that are declared about them, and their registry.

`Op` computes one operation of a graph. `OpDef` describes an operator type without building it, for
graph analysis and quantization. The `op` decorator registers both.

A *lane* is one inference of the model, a *slot* is a position in an operator's inputs, and an
*epilogue* is element-wise work (bias, residual, clamp) fused to the end of a kernel. The *schedule*
is the compiler's list of forward and backward steps.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np

from ...kernels.arrays import Array, Shape
from ...kernels.backend import Backend
from ...kernels.epilogue import NO_EPILOGUE
from ..algebra import SymbolicFunction
from ..intervals import IntervalRule, keep_interval
from ..ir import Graph, Operation, Tensor
from .site import Site

if TYPE_CHECKING:
    from .channels import ChannelTracer
    from .resizing_rules import ResizedGraph

OUTPUT = -1
"""A marker in the result of `Op.reads`: the gradient needs the operator's own outputs."""

Row = TypeVar("Row")


class TensorSpec(NamedTuple):
    """The shape, without the lane axis, and the type of an output."""

    shape: Shape
    dtype: np.dtype[Any]


class Call:
    """The arrays for one forward or backward call of an operator, each with its lane axis.

    `x` and `y` are the first input and output, and `dy` is the gradient of `y`. `backward` writes
    to `dx`, the gradient of input `slot`. In a backward call, the inputs and outputs that
    `Op.reads` did not ask for are None.
    """

    epilogue = NO_EPILOGUE
    """The epilogue to apply to the gradient of the input that `Op.epilogue_slot` names."""
    prepared: Array | None = None
    """The buffer of prepacked weights that `Op.prepare` fills, if the plan reserved one."""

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
        self.dys = dys  # The gradient of each output; None if the loss does not depend on it.
        self.dxs = dxs  # The gradient of each input; None if it is not needed.
        self.slot = next((slot for slot, dx in enumerate(dxs) if dx is not None), 0)
        self.x = self.inputs[0]
        self.y = self.outputs[0]
        self.dy = cast(Array, dys[0])
        self.dx = cast(Array, dxs[self.slot])

    def optional(self, slot: int) -> Array | None:
        """Return the input at `slot`, or None if it is omitted."""
        return self.inputs[slot] if slot < len(self.inputs) else None

    def gradient(self, slot: int) -> Array | None:
        """Return the array for the gradient of input `slot`, or None if it is not needed."""
        return self.dxs[slot] if slot < len(self.dxs) else None


class Op:
    """The base class of operators. An instance computes one operation of a graph, at fixed shapes.

    A subclass implements:

    - `__init__(site)`: validate the inputs and options through the `Site`, and set `outputs`.
    - `forward(call)`: write the result into `call.y`.
    - `backward(call)`: write the gradient of input `call.slot` into `call.dx`, given `call.dy`.
    - `reads(slot)`: list the arrays that `backward` needs, like PyTorch's `save_for_backward`.

    Register it with the `op` decorator. With `gradient=False` there, it needs only the first two:

        @op("SQUARE", "Square")
        class Square(Op):
            def __init__(self, site):
                x = site.float_input(0)
                self.outputs = [TensorSpec(x.shape, x.dtype)]

            def forward(self, call):
                np.square(call.x, out=call.y)

            def reads(self, slot):
                return (0,)

            def backward(self, call):
                np.multiply(call.dy, 2 * call.x, out=call.dx)

    The shapes in `__init__` are the file's. The arrays of a `Call` have an extra first axis of
    lanes (see `Value`), whose length is 1 for an input that does not depend on the data. Threads
    share an instance, so a call must not store its results on `self`.

    All other attributes and methods are optional. They tell the compiler how to save time or
    memory.
    """

    outputs: Sequence[TensorSpec]
    """The outputs: those that the file lists, and then any that only the backward pass needs."""

    # How to call the operator.
    shared: Collection[int] = ()
    """Inputs assumed to have one lane, like weights. If one has more, lanes run one at a time."""
    accumulates: Collection[int] = ()
    """Inputs whose gradient `backward` adds to `dx`. For the others, it overwrites `dx`."""
    passes_gradient: Collection[int] = ()
    """Inputs whose gradient is `dy` itself, so that `backward` is not called for them."""
    in_place = False
    """Whether `y` may share memory with an input, and `dx` with `dy`."""
    joint_backward = False
    """Whether one call of `backward` fills all of `dxs`, instead of one `dx` per call."""
    recordable = False
    """Whether it only passes views of its arrays to backend kernels.

    Its kernel calls are then recorded once and replayed. A subclass that computes with NumPy must
    set this back to False.
    """
    updates: Mapping[int, int] = MappingProxyType({})
    """For each input that may be a variable tensor, the output that holds its next value."""

    # What the compiler may fuse or skip.
    epilogue_slot: int | None = None
    """The input to whose gradient `backward` applies `call.epilogue`, a fused ReLU gradient."""
    takes_addend = False
    """Whether `call.epilogue` may also add another gradient of that input."""
    has_sparse_gradient = False
    """Whether `backward` adds to only a few spans of `dx`. If so, implement `gradient_spans`."""
    row_axis: int | None = None
    """The axis along which it only selects or joins slices. If set, implement `pick_rows`."""
    algebra: SymbolicFunction | None = None
    """The symbolic form of an element-wise operator, by which formulas are recognized."""

    # Costs, for the memory planner and the profile. Memory is counted in array elements.
    flops = 0
    """The floating-point operations of one lane's forward pass. Only matrix products count."""
    scratch_elements = scratch_per_lane = 0
    """Temporary memory, if it is large: a fixed part and a part per lane."""
    numpy_elements = numpy_per_lane = 0
    """Temporary memory that only the NumPy backend needs: a fixed part and a part per lane."""
    thread_elements = 0
    """Temporary memory for each thread of the C backend."""
    stored: Sequence[Array] = ()
    """Arrays of the model file that it reads directly, in addition to its inputs."""

    def __init__(self, site: Site) -> None:
        """Validate the inputs and options, and set `outputs`."""
        raise NotImplementedError

    def forward(self, call: Call) -> None:
        """Compute the outputs into `call.outputs`."""
        raise NotImplementedError

    def backward(self, call: Call) -> None:
        """Write input `call.slot`'s gradient to `call.dx`, or all of them if `joint_backward`."""
        raise NotImplementedError

    def reads(self, slot: int) -> Collection[int]:
        """Return the inputs, or OUTPUT, that the gradient of input `slot` needs in memory."""
        return ()

    def gradient_shape(self, slot: int, shape: Shape) -> Shape:
        """Return the shape of `dx` for an input of `shape`. The schedule sums broadcast axes."""
        return shape

    def backward_flops(self, slots: Collection[int]) -> int:
        """Return the floating-point operations of one lane's backward call for these inputs."""
        return self.flops * (2 if self.joint_backward else 1)

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        """Return the buffer size that `prepare` needs, or 0 if prepacking would save no time.

        `is_reused` says whether several micro-batches would read the buffer.
        """
        return 0

    def prepare(self, call: Call) -> None:
        """Prepack the weights into `call.prepared`, so that `forward` need not do it each time."""
        raise NotImplementedError

    def pick_rows(self, rows_of: Callable[[int], list[Row]]) -> list[Row]:
        """Apply the operator to lists: return the output's slices along `row_axis`.

        `rows_of(slot)` returns an input's slices. The compiler uses this to avoid copying a whole
        sequence in each iteration of an unrolled loop.
        """
        raise NotImplementedError

    def gradient_spans(self, call: Call) -> tuple[Array, int]:
        """Return the offsets of the spans of `dx` that `backward` adds to, and their length."""
        raise NotImplementedError


class ParameterRole(Enum):
    """The kind of parameter that a constant is when an operator reads it at a given input."""

    FILTER = "weights"  # Output channels first.
    DEPTHWISE_FILTER = "depthwise weights"  # Output channels last.
    MATRIX = "matrix"  # Other weights of a product, such as an operand of BATCH_MATMUL.
    BIAS = "bias"  # The bias input of a layer with weights.
    EMBEDDING = "embedding"
    SLOPE = "slope"  # PReLU's alpha, or an LSTM's peephole weights.
    SCALE = "scale"  # An operand of MUL, or a normalization's gamma.
    OFFSET = "offset"  # An operand of ADD, or a normalization's beta.


class ValueEffect(Enum):
    """What an operator does to the values of its first input."""

    COMPUTE = auto()  # Computes new values.
    TO_PROBABILITIES = auto()  # Turns logits into probabilities or log-probabilities.
    COPY = auto()  # Selects, repeats, reorders or casts. A parameter is still one afterwards.
    RESHAPE = auto()  # Keeps the values and their order, and changes the shape.
    ENCODE = auto()  # Stores the same values in fewer bits.
    DECODE = auto()  # Expands the same values from a quantized, float16 or sparse form.


class ScaleConstraint(Enum):
    """The constraints that integer kernels put on an operator's input and output quantization."""

    UNKNOWN = auto()  # Unknown, so none of the quantizations may change.
    SAME = auto()  # Its data inputs and its outputs must have the same quantization.
    FREE = auto()  # Each input and output may have any quantization.
    CLAMPING = auto()  # Like FREE. In old files, the output's range may imply a fused ReLU.
    FLOAT_OUTPUT = auto()  # The input may have any quantization, and the output is float.
    FIXED_OUTPUT = auto()  # Input activations may have any quantization. The output's is fixed.


class ActivationFusion(Enum):
    """How the runtimes treat an operator's fused `activation` option."""

    AFTER = auto()  # Applied to the output, but by LiteRT only if it is a ReLU.
    ALWAYS = auto()  # Like AFTER, but LiteRT never ignores a tanh: it applies or refuses it.
    WITHIN = auto()  # Applied inside the operator's own formula, as in an LSTM.
    NEVER = auto()  # Ignored or refused.


class Decision(Enum):
    """How a non-differentiable operator at the end of a model turns scores into a prediction."""

    ARGMAX = auto()  # Argmax or top-k: its last output starts with the best score's index.
    ARGMIN = auto()  # Argmin.
    GREATER = auto()  # Whether the first operand is greater than the second.
    LESS = auto()  # Whether the first operand is less than the second.
    ROUND = auto()  # Rounds to the nearest integer.
    FLOOR = auto()  # Rounds down.
    CEIL = auto()  # Rounds up.
    DETECTIONS = auto()  # Selects boxes by non-maximum suppression.


class OpVersion(NamedTuple):
    """An operator's version number, and the LiteRT release that introduced it."""

    number: int = 1
    release: str = ""


Versioning = Callable[[Operation, Sequence[Tensor]], OpVersion]
"""Returns the lowest version that an operation needs with the graph's tensors.

It must cover every change that this package's edits can make, such as adding a bias.
"""


ChannelRule = Callable[["ChannelTracer", Operation], None]
"""Tells pruning which channels of the operator's tensors go together. See `channels`."""

ResizeRule = Callable[["ResizedGraph", Operation], None]
"""Rewrites the operator's constants and options for a new input size. See `resizing_rules`."""


class LayerSlots(NamedTuple):
    """The input slots of one matrix product. Quantized, bias scale = data scale * weight scale."""

    data: int
    weights: int
    bias: int


class Traits(TypedDict, total=False):
    """The optional fields of an `OpDef`, as keyword arguments of `op`, `define` and `custom`."""

    static: Collection[int]
    roles: Mapping[int, ParameterRole]
    gradient: bool
    effect: ValueEffect
    interval: IntervalRule
    is_activation: bool
    channels: ChannelRule
    resize: ResizeRule
    scale: ScaleConstraint
    reads_values: bool
    fusing: ActivationFusion
    version: Versioning
    gates: Sequence[LayerSlots]
    free_weights: Collection[int]
    onert_takes_bias: bool
    decision: Decision
    reads_quantized: bool
    is_custom: bool
    struct: Sequence[str]


@dataclass(frozen=True)
class OpDef:
    """The definition of an operator type: how to build it, and the facts that analysis needs."""

    name: str  # The display name, as Samsung ONE's `onert_train` prints it.
    build: Callable[[Site], Op]
    static: Collection[int] = ()  # Inputs that decide shapes, and so must be known at compile time.
    # The inputs at which a constant is a trainable parameter.
    roles: Mapping[int, ParameterRole] = field(default_factory=dict)
    gradient: bool = True  # Whether it is differentiable.
    effect: ValueEffect = ValueEffect.COMPUTE
    interval: IntervalRule | None = None  # Bounds its output, before any fused activation.
    is_activation: bool = False  # Whether it is a hidden layer's activation or L2 normalization.
    channels: ChannelRule | None = None  # Without a rule, pruning keeps the operator's channels.
    resize: ResizeRule | None = None  # Without a rule, its output shape is just inferred again.
    scale: ScaleConstraint = ScaleConstraint.UNKNOWN
    reads_values: bool = True  # False if it needs only its input's shape.
    fusing: ActivationFusion = ActivationFusion.AFTER
    version: Versioning | None = None
    gates: Sequence[LayerSlots] = ()  # The matrix products of a recurrent layer.
    free_weights: Collection[int] = ()  # Constants that may have any scale, despite `scale`.
    onert_takes_bias: bool = True  # Whether the onert runtime accepts its bias input.
    decision: Decision | None = None
    reads_quantized: bool = False  # Whether it reads a quantized tensor's integers without scaling.
    is_custom: bool = False  # Whether files store it as CUSTOM, with its kind as the custom code.
    struct: Sequence[str] = ()  # Custom options stored as a C struct of int32, not a flexbuffer.

    def is_a(self, family: type[Op]) -> bool:
        """Return whether `build` is this class or a subclass, directly or through `partial`."""
        built = getattr(self.build, "func", self.build)
        return isinstance(built, type) and issubclass(built, family)

    @property
    def interval_rule(self) -> IntervalRule | None:
        """The rule that bounds its output: the declared one, or the one that `effect` implies."""
        if self.effect in (ValueEffect.RESHAPE, ValueEffect.ENCODE, ValueEffect.DECODE):
            return keep_interval
        return self.interval

    @property
    def is_arithmetic(self) -> bool:
        """Whether it is an element-wise sum or product, with an offset or scale at either input."""
        return self.roles.get(0) in (ParameterRole.OFFSET, ParameterRole.SCALE)

    @property
    def has_weights(self) -> bool:
        """Whether it can multiply its data by a filter or a matrix."""
        return not {
            ParameterRole.FILTER,
            ParameterRole.DEPTHWISE_FILTER,
            ParameterRole.MATRIX,
        }.isdisjoint(self.roles.values())

    @property
    def products(self) -> Sequence[LayerSlots]:
        """The slots of each product with a bias: one for a layer, one per gate for an LSTM."""
        return [LayerSlots(*self.layer_slots)] if self.layer_slots else self.gates

    @property
    def layer_slots(self) -> tuple[int, ...]:
        """The slots of the data, weights and bias, or () unless it has one filter and one bias."""
        filters = (ParameterRole.FILTER, ParameterRole.DEPTHWISE_FILTER)
        weights = [slot for slot, role in self.roles.items() if role in filters]
        biases = [slot for slot, role in self.roles.items() if role is ParameterRole.BIAS]
        if not len(weights) == len(biases) == 1:
            return ()
        # The data is the first input that is no parameter and no shape argument.
        data = next(slot for slot in count() if slot not in (*self.static, *weights, *biases))
        return data, *weights, *biases


OP_DEFS: dict[str, OpDef] = {}
"""The registry of operators, by schema name or custom code."""
_OpClass = TypeVar("_OpClass", bound=type[Op])


def define(kind: str, name: str, build: Callable[[Site], Op], **traits: Unpack[Traits]) -> None:
    """Register the operator with schema name `kind` and display name `name`."""
    OP_DEFS[kind] = OpDef(name, build, **traits)


def op(kind: str, name: str, **traits: Unpack[Traits]) -> Callable[[_OpClass], _OpClass]:
    """Return a class decorator that registers an `Op` subclass with `define`."""

    def register(cls: _OpClass) -> _OpClass:
        define(kind, name, cls, **traits)
        return cls

    return register


def custom(code: str, build: Callable[[Site], Op], **traits: Unpack[Traits]) -> None:
    """Register a custom operator by its custom code."""
    traits["is_custom"] = True
    define(code, f"Custom<{code}>", build, **traits)


def find_op_def(operation: Operation) -> OpDef | None:
    """Return the definition of the operation's type, or None if it is not registered."""
    is_custom = operation.kind == "CUSTOM"
    op_def = OP_DEFS.get(operation.options.get("code", "") if is_custom else operation.kind)
    return op_def if op_def and op_def.is_custom == is_custom else None


def get_op_def(operation: Operation) -> OpDef:
    """Return the definition of the operation's type.

    An unknown type gets a placeholder that promises nothing and cannot be built.
    """
    if op_def := find_op_def(operation):
        return op_def
    if operation.kind == "CUSTOM":  # Typically postprocessing, which dequantizes its inputs.
        return OpDef(
            f"Custom<{operation.options.get('code', '')}>", Op, scale=ScaleConstraint.FIXED_OUTPUT
        )
    return OpDef(operation.kind.title().replace("_", ""), Op)


def find_stored_tensor(graph: Graph, index: int) -> int:
    """Return the tensor that stores the values of `index`, skipping any Dequantize or Densify.

    A tensor that no such operator produces is returned as it is, whether constant or not.
    """
    while (producer := graph.producers.get(index)) and get_op_def(
        producer
    ).effect is ValueEffect.DECODE:
        index = producer.inputs[0]
    return index


def is_stored_constant(graph: Graph, index: int) -> bool:
    """Return whether a tensor is a constant, or is decoded from one."""
    return graph.tensors[find_stored_tensor(graph, index)].data is not None


def op_display_name(operation: Operation) -> str:
    """Return the display name of the operation's type, such as `Conv2D`."""
    return get_op_def(operation).name


def op_label(operation: Operation) -> str:
    """Return the operation's index and type for messages and listings, as in `@3_Conv2D`."""
    return f"@{operation.index}_{op_display_name(operation)}"


def with_rank(array: Array, ndim: int) -> Array:
    """Return a view of rank `ndim`, with new axes after the lane axis so that it broadcasts."""
    if array.ndim == ndim:
        return array
    return array.reshape(len(array), *[1] * (ndim - array.ndim), *array.shape[1:])


def fill_zeros(call: Call, array: Array) -> None:
    """Fill `array` with zeros through the backend, so that the call can be recorded."""
    call.backend.copy(np.zeros([1] * array.ndim, array.dtype), array)


def flatten(array: Array | None) -> Array | None:
    """Return the array as a vector, or None for None."""
    return None if array is None else array.reshape(-1)


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with the size at `axis` replaced by any number of `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def index_along(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    """Return the index tuple that applies `index` at a tensor's `axis`, after the lane axis."""
    return (*[slice(None)] * (axis + 1), index)
