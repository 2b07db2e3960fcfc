"""The `Step` and `Schedule` types, and the functions of the steps that only combine gradients.

A lane is one inference of the model, and axis 0 of each array counts lanes. A `Call` holds one
step's arrays: `x` is its first input, `dy` the incoming gradient, and `dx` the gradient to write.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..graph.ops.activations import Bounds
from ..graph.ops.base import Call, fill_zeros, with_rank
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.backend import NUMPY, Backend
from ..kernels.epilogue import Epilogue
from ..kernels.reduce import sum_to
from .program import Node

Phase = Literal["forward", "recompute", "backward"]


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One call of `run`, on the arrays that hold `inputs`, `outputs`, `dys` and `dxs`."""

    run: Callable[[Call], None]
    node: Node
    phase: Phase
    inputs: Sequence[Value | None] = (None,)
    outputs: Sequence[Value | None] = (None,)
    dys: Sequence[Value | None] = (None,)  # The gradients of the outputs.
    dxs: Sequence[Value | None] = (None,)  # The gradients of the inputs.
    overwritable: Sequence[Value | None] = ()  # The first result may take the memory of one.
    flops: int = 0  # Per lane.
    lane_by_lane: bool = False  # `run` is called separately for each lane.
    binds: bool = False  # `run` only calls kernels, so its calls can be recorded and replayed.
    # The epilogue that is fused into a gradient's kernel: it adds `addend`, then zeroes the sum
    # wherever `clamp_output` has reached one of the `bounds`.
    addend: Value | None = None
    clamp_output: Value | None = None
    bounds: Bounds = Bounds()  # noqa: RUF009 - a tuple

    @property
    def results(self) -> list[Value]:
        """The values that the step writes."""
        written = self.dxs if self.phase == "backward" else self.outputs
        return [value for value in written if value is not None]

    @property
    def touched(self) -> list[Value]:
        """The values that the step reads or writes."""
        values = (*self.inputs, *self.outputs, *self.dys, *self.dxs, self.addend, self.clamp_output)
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class Schedule:
    """The steps of a forward pass and, for training, of its backward pass, in execution order."""

    steps: Sequence[Step]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    views: Sequence[Value]  # The outputs of `View` operators that share their input's memory.
    # Each node of the backward pass, with the slots of the inputs that get a gradient.
    gradient_flow: Sequence[tuple[Node, Sequence[int]]]


def make_calls(
    step: Step, get_array: Callable[[Value], Array], backend: Backend, lanes: int
) -> Iterator[Call]:
    """Yield the argument of `step.run`: one `Call` for all lanes, or one for each lane."""
    groups = step.inputs, step.outputs, step.dys, step.dxs, [step.addend, step.clamp_output]
    arrays = [[get_array(value) if value else None for value in group] for group in groups]
    # The C kernels take only floats, and no empty arrays.
    if step.results[0].dtype.kind != "f" or not all(value.size for value in step.touched):
        backend = NUMPY
    selected_lanes = range(lanes) if step.lane_by_lane else [None]
    for lane in selected_lanes:
        inputs, outputs, dys, dxs, (addend, clamp_output) = (
            [_select_lane(array, lane) for array in group] for group in arrays
        )
        call = Call(backend, inputs, outputs, dys, dxs)
        if step.addend or step.clamp_output:
            call.epilogue = Epilogue(None, addend, clamp_output, step.bounds.low, step.bounds.high)
        yield call


def _select_lane(array: Array | None, lane: int | None) -> Array | None:
    """Return one lane of the array, or all of it if `lane` is None or the array broadcasts."""
    if array is None or lane is None or len(array) == 1:
        return array
    return array[lane : lane + 1]


def zero_gradient(c: Call) -> None:
    """Compute `dx = 0`."""
    fill_zeros(c, c.dx)


def apply_epilogue(c: Call) -> None:
    """Copy `dy` to `dx` through the step's epilogue, which applies a clamp's gradient."""
    c.backend.apply_epilogue(c.dy, c.dx, c.epilogue)


def add_gradients(c: Call) -> None:
    """Compute `dx = x + dy`, where `x` is the gradient so far."""
    c.backend.add(c.x, c.dy, c.dx)


def add_in_place(c: Call) -> None:
    """Compute `dx += dy`."""
    c.backend.add(c.dx, c.dy, c.dx)


def sum_broadcast_axes(c: Call) -> None:
    """Sum `dy` into `dx` over the axes along which the forward pass broadcast the input."""
    sum_to(c.dy, with_rank(c.dx, c.dy.ndim))
