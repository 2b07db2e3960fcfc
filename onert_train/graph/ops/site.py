"""The inputs and options that an operator is built from, with the methods that validate them.

Inputs are `Value`s: a shape and a type, with data only for constants and parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...errors import ModelError
from ...kernels.arrays import Array, Shape
from ..ir import Quantization, format_shape
from ..value import Value


class UnsupportedError(ModelError):
    """A valid operator uses an unsupported feature. The rest of the graph may still run."""


class NonStaticInputError(UnsupportedError):
    """An input that decides shapes has no value yet."""


class QuantizedRange(NamedTuple):
    """The range and step of the real values that a quantized activation can take."""

    low: float
    high: float
    step: float  # 0 if the values are not rounded.
    origin: float  # The real value of the stored integer 0.


@dataclass(frozen=True)
class Site:
    """One use of an operator in a graph: the argument of an `Op`'s constructor.

    The methods return an input or an option after validating it, and otherwise raise a ModelError
    that names the operation. `slot` is an input's position, and `name` is what messages call it.
    """

    label: str
    inputs: Sequence[Value | None]
    options: Mapping[str, Any]
    output_types: Sequence[np.dtype[Any]]  # As the file declares them.
    # The range of each quantized input, by slot.
    ranges: Mapping[int, QuantizedRange] = field(default_factory=dict)
    checked: set[int] = field(default_factory=set)  # The slots that have been validated.
    # The quantization of the first input and of the first output.
    quantizations: tuple[Quantization | None, Quantization | None] = (None, None)
    # For an operator that is written in terms of others: compiles one of those, given its site and
    # kind, and returns its outputs. None if only shapes are needed.
    emit: Callable[["Site", str], Sequence[Value]] | None = None

    def fail(self, problem: str) -> NoReturn:
        """Raise a ModelError about this operation."""
        raise ModelError(f"{self.label}: {problem}")

    def require(self, condition: object, problem: str) -> None:
        """Raise a ModelError unless `condition` is true."""
        if not condition:
            self.fail(problem)

    def require_supported(self, condition: object, feature: str) -> None:
        """Raise an UnsupportedError that names `feature`, unless `condition` is true."""
        if not condition:
            raise UnsupportedError(f"{self.label}: {feature} is not supported")

    def has(self, slot: int) -> bool:
        """Return whether the optional input at `slot` is present."""
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def value(
        self, slot: int, name: str = "input", *, kinds: str = "fiubc", rank: int | None = None
    ) -> Value:
        """Return a required input. `kinds` lists the allowed letters of NumPy's `dtype.kind`."""
        value = self.inputs[slot] if slot < len(self.inputs) else None
        if value is None:
            self.fail(f"its {name} (input {slot}) is missing")
        self.checked.add(slot)
        if value.dtype.kind not in kinds:
            self.fail(f"its {name} (input {slot}) cannot have type {value.dtype}")
        if rank is not None and len(value.shape) != rank:
            self.fail(
                f"its {name} (input {slot}) must have rank {rank}, not {format_shape(value.shape)}"
            )
        return value

    def float_input(self, slot: int, name: str = "input", rank: int | None = None) -> Value:
        """Return a float input."""
        return self.value(slot, name, kinds="f", rank=rank)

    def nonscalar_input(self, slot: int, name: str = "input") -> Value:
        """Return a float input with at least one axis."""
        value = self.float_input(slot, name)
        self.require(value.shape, f"its {name} (input {slot}) cannot be a scalar")
        return value

    def sized_input(self, slot: int, name: str, *sizes: int) -> Value:
        """Return a float input whose number of elements is one of `sizes`."""
        value = self.float_input(slot, name)
        if value.size not in sizes:
            self.fail(
                f"its {name} (input {slot}) is {format_shape(value.shape)}, not {sizes[0]} values"
            )
        return value

    def same_type_inputs(self, slots: Sequence[int], kinds: str = "fiubc") -> list[Value]:
        """Return inputs that must all have the same dtype."""
        values = [self.value(slot, kinds=kinds) for slot in slots or [0]]
        types = sorted({str(value.dtype) for value in values})
        self.require(len(types) == 1, f"its inputs mix the types {' and '.join(types)}")
        return values

    def broadcast(self, *shapes: Shape) -> Shape:
        """Return the shape that these shapes broadcast to."""
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.fail(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast")

    def static_array(self, slot: int, name: str, kinds: str = "iu") -> Array:
        """Return the contents of a static input: one that decides shapes.

        It may be a constant of the file, or come from the data of the run.
        """
        value = self.value(slot, name, kinds=kinds)
        if value.data is None or value.trained:
            raise NonStaticInputError(
                f"{self.label}: its {name} (input {slot}) decides a shape but is computed from "
                "samples or trained weights"
            )
        return value.data.reshape(value.shape)

    def static_ints(
        self, slot: int, name: str, count: int | None = None, minimum: int | None = None
    ) -> list[int]:
        """Return a static integer scalar or vector, with `count` values of at least `minimum`."""
        array = self.static_array(slot, name)
        if sum(size > 1 for size in array.shape) > 1:
            self.reject(slot, name, "it must be a scalar or a vector")
        if count is not None and array.size != count:
            noun = "value" if count == 1 else "values"
            self.reject(slot, name, f"it must hold {count} {noun}")
        if minimum is not None and array.size and array.min() < minimum:
            self.reject(slot, name, f"no value may be below {minimum}")
        return [int(item) for item in array.reshape(-1)]

    def static_pairs(self, slot: int, name: str, count: int) -> list[tuple[int, int]]:
        """Return a static input as a (before, after) pair, such as padding, for `count` axes."""
        array = self.static_array(slot, name)
        if array.size != 2 * count or (array < 0).any():
            self.reject(slot, name, f"it must hold {count} pairs that are not negative")
        return [(int(before), int(after)) for before, after in array.reshape(-1, 2)]

    def static_axes(self, slot: int, name: str, rank: int, count: int | None = None) -> list[int]:
        """Return a static input as non-negative axes of a tensor of this rank."""
        axes = self.static_ints(slot, name, count)
        if any(not -rank <= axis < rank for axis in axes):
            self.reject(slot, name, f"an axis must lie in {-rank}..{rank - 1}")
        return [axis % rank for axis in axes]

    def reject(self, slot: int, name: str, reason: str) -> NoReturn:
        """Raise a ModelError that shows the contents of a static input and why they are wrong."""
        array = self.static_array(slot, name, "fiub")
        shown = array.tolist() if array.size <= 32 else f"an array of {format_shape(array.shape)}"
        self.fail(f"its {name} (input {slot}) is {shown}, but {reason}")

    def bool_option(self, name: str) -> bool:
        """Return a boolean option, which is False if it is missing."""
        return bool(self.options.get(name))

    def float_option(self, name: str, default: float = 0.0) -> float:
        """Return a finite numeric option."""
        number = float(self.options.get(name, default))
        self.require(np.isfinite(number), f"the option {name} is {number}")
        return number

    def positive_option(self, name: str, default: int = 1) -> int:
        """Return a positive integer option."""
        number = int(self.options.get(name, default))
        self.require(number > 0, f"the option {name} is {number}, but must be positive")
        return number

    def enum_option(self, name: str, *allowed: str) -> str:
        """Return an option that must be one of `allowed`. The first is the default."""
        chosen = self.options.get(name, allowed[0])
        self.require(chosen in allowed, f"the option {name} is {chosen}, which is not supported")
        return str(chosen)

    def axis_option(self, rank: int, default: int = 0) -> int:
        """Return the `axis` option as a non-negative axis of a tensor of this rank."""
        axis = int(self.options.get("axis", default))
        self.require(-rank <= axis < rank, f"the option axis is {axis}, but the rank is {rank}")
        return axis % rank
