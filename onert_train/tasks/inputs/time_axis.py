"""Detecting a time axis in the data of a stateful (streaming) model, by comparing shapes.

Such a model takes one time step per call. If a sample holds several, the model is unrolled over
them, starting from a fresh state.

A `Port` is an input of the model, and a `Column` holds its data, with the samples on axis 0.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...data.columns import Column
from ...data.ports import Port, squeeze_shape
from ...data.targets import find_class_axis
from ...errors import DataError
from ...graph.ir import Graph, format_shape
from ...graph.limits import MAX_ITERATIONS
from ...kernels.arrays import Shape


class TimeAxis(NamedTuple):
    """The time axis of a dataset's samples."""

    steps: int  # 0 if the samples have no time axis.
    sample_shapes: Mapping[int, Shape]  # A whole sample's shape, for each input with a time axis.


def is_stateful(graph: Graph, used_tensors: Collection[int]) -> bool:
    """Return whether any of these tensors is a state that the model carries between calls."""
    return any(state.before in used_tensors for state in graph.states)


def find_time_axis(
    graph: Graph,
    used_tensors: Collection[int],
    ports: Sequence[Port],
    columns: Mapping[int, Column],
) -> TimeAxis:
    """Return the time axis of the input columns. `ports` have the shapes of a single time step."""
    stateful = is_stateful(graph, used_tensors)
    step_counts = {}
    for port in ports:
        column = columns.get(port.index)
        if column is None or not column.has_values or column.texts:
            continue
        if count := _count_steps(column.shape[1:], port.sample_shape, stateful):
            step_counts[port.index] = count
        elif stateful:
            _require_single_step(column, port)
    if not step_counts:
        return TimeAxis(0, {})
    if not stateful and not any(graph.tensors[index].variable for index in used_tensors):
        _refuse_undeclared_state(graph, [port for port in ports if port.index not in columns])
        return TimeAxis(0, {})

    first_input, steps = next(iter(step_counts.items()))
    origin = columns[first_input].origin
    for index, count in step_counts.items():
        if count != steps:
            raise DataError(f"{origin} has {steps} time steps, but {columns[index].origin} {count}")
    if steps > MAX_ITERATIONS:
        raise DataError(f"{origin} has {steps:,} time steps; the limit is {MAX_ITERATIONS:,}")
    return TimeAxis(steps, {index: columns[index].shape[1:] for index in step_counts})


def _count_steps(sample_shape: Shape, step_shape: Shape, stateful: bool) -> int:
    """Return how many time steps a sample holds, or 0 if it has no time axis.

    The steps may be stacked along a new first axis. For a stateful model they may also be
    concatenated along the first axis of a step, as the chunks of an audio signal are.
    """
    sample, step = squeeze_shape(sample_shape), squeeze_shape(step_shape)
    if sample == step:
        has_time_axis_of_one = stateful and sample_shape == (1, *step_shape)
        return 1 if has_time_axis_of_one else 0
    if not sample:
        return 0
    if sample[1:] == step:
        return sample[0]
    is_concatenated = stateful and len(sample) == len(step) and sample[1:] == step[1:]
    if is_concatenated and sample[0] % step[0] == 0:
        return sample[0] // step[0]
    return 0


def _require_single_step(column: Column, port: Port) -> None:
    """Refuse a column unless each of its samples, or the whole of it, is one time step."""
    step_shape = port.sample_shape
    long_axes = squeeze_shape(step_shape)
    if long_axes in (squeeze_shape(column.shape[1:]), squeeze_shape(column.shape)):
        return
    message = (
        f"{column.origin} has the shape {format_shape(column.shape)}, but the input '{port.name}' "
        f"needs {format_shape(('N', *step_shape))}, or {format_shape(('N', 'T', *step_shape))} "
        "for T time steps"
    )
    if len(long_axes) > 1:
        message += f", or a multiple of {long_axes[0]} along axis 1"
    raise DataError(message)


def _refuse_undeclared_state(graph: Graph, ports_without_data: Sequence[Port]) -> None:
    """Raise an error that suggests `--state` if an input without data has an output's shape."""
    unpaired_outputs = list(graph.outputs)
    flags = []
    for port in ports_without_data:
        matches = [index for index in unpaired_outputs if graph.tensors[index].shape == port.shape]
        if matches:
            unpaired_outputs.remove(matches[0])
            flags.append(f"--state {port.name}={graph.names(matches[0])[0]}")
    if flags:
        raise DataError(
            "the data has a time axis, but the model keeps no state. If it passes one through "
            f"its inputs and outputs, name each pair, perhaps with {' '.join(flags)}"
        )


def has_target_per_step(targets: Column | None, step_shape: Shape, steps: int) -> bool:
    """Return whether an output has a target for every time step, rather than only for the last.

    `step_shape` is the output's shape at one step. Without targets, every step counts.
    """
    if targets is None:
        return True

    def fits_one_step(shape: Shape) -> bool:
        """Return whether a target of this shape holds values or class indices for one step."""
        if squeeze_shape(shape) == squeeze_shape(step_shape):
            return True
        return find_class_axis(step_shape, shape, None) is not None

    target_shape = targets.shape[1:]
    if not target_shape:
        return False
    length = target_shape[0]
    if length > steps and not fits_one_step(target_shape) and fits_one_step(target_shape[1:]):
        raise DataError(f"{targets.origin} has targets for {length} time steps, not for {steps}")
    if length != steps:
        return False
    if not fits_one_step(target_shape):
        return True
    # The first axis could be time, but the whole target would also fit the last step.
    if steps > 1 and len(target_shape) == 1 and fits_one_step(()):
        raise DataError(
            f"{targets.origin} is {format_shape(targets.shape)}: a class for each of {steps} time "
            f"steps, or {steps} values for the last? Save it as [N,{steps},1] or as [N,1,{steps}]"
        )
    return fits_one_step(target_shape[1:])
