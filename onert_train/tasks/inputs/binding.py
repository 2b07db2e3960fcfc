"""Binding a model's inputs to a dataset: choosing concrete shapes and building the input pipeline.

The shapes come from the model file, and from the first dataset where the file leaves them open.

A `Port` is an input or output with its shape. A feed converts a column (one input or target of all
samples) to batches. To lower a model is to compile it to a `Program` for given shapes.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...analysis.model_info import ModelInfo
from ...analysis.signatures import list_signatures
from ...compiler.bindings import Bindings, TimeUnrolling
from ...compiler.program import Program
from ...data.audio.feed import AudioLayout
from ...data.audio.waveforms import AudioColumn
from ...data.columns import Column
from ...data.dataset import DataOptions, Dataset
from ...data.feed import Feed
from ...data.inputs import resolve_dynamic_shape
from ...data.ports import Ports, infer_file_batch_size, make_port
from ...data.sampler import Field, Sampler
from ...data.synthetic import make_random_input
from ...errors import DataError
from ...graph.ir import Graph, format_shape
from ...graph.traversal import upstream_of
from ...kernels.arrays import Shape
from ...messages import Notifier
from ...runtime.programs import lower_model
from ...state import ModelState
from ..objective import target_field
from ..outputs.activations import find_output_head
from .audio import choose_audio_layout, count_stream_steps
from .lookup_tables import find_table_sizes
from .normalization import warn_of_damaged_metadata
from .pipeline import InputPipeline
from .text import TextEncoder
from .time_axis import find_time_axis, has_target_per_step, is_stateful

SYNTHETIC_TIME_STEPS = 4  # The length of the random sequences in a smoke run of a stateful model.
_UNKNOWN_BATCH_SIZE = -1  # No axis has this size, so a port that is made with it is not batched.


class BoundInputs(NamedTuple):
    """The result of `bind_inputs`."""

    pipeline: InputPipeline  # Prepares further datasets like the first.
    ports: Ports  # The model's inputs and the requested outputs, with concrete shapes.
    program: Program  # The model, lowered for those shapes.
    feeds: dict[Field, Feed]  # The input feeds of the first dataset.


def bind_inputs(
    model: ModelInfo,
    outputs: Sequence[int],
    dataset: Dataset,
    notifier: Notifier,
    synthetic_samples: int = 0,
    seed: int = 0,
    targets: Callable[[], Mapping[Field, Column]] = dict,
    is_strict: bool = True,
) -> BoundInputs:
    """Decide how a dataset feeds the inputs that the tensors in `outputs` depend on.

    If `synthetic_samples` is above 0, each input without data gets that many random samples.
    `targets` returns the target columns. It is called only for sequences, to decide whether an
    output is read at every time step or at the last. Data that does not fit its preprocessing is
    refused if `is_strict`. Prediction only warns, since a few unusual samples can look like that.
    """
    state = model.state
    graph = state.graph
    state.require_runnable(outputs)
    used_tensors = upstream_of(graph, outputs)
    pipeline = replace(_make_unbound_pipeline(model, used_tensors, dataset), is_strict=is_strict)
    columns = pipeline.match_columns(dataset, notifier)

    # The model is first lowered for a single time step.
    input_shapes = {
        index: resolve_dynamic_shape(pipeline.model_inputs[index], columns.get(index))
        for index in graph.inputs
        if index in used_tensors and index not in pipeline.shape_inputs
    }
    first_sample = Sampler(pipeline.make_shape_feeds(columns), np.arange(1))
    fixed_inputs = first_sample.get_planning_group().fixed_inputs
    bindings = Bindings(fixed_inputs=fixed_inputs, input_shapes=input_shapes)
    ports, program = _lower_with_ports(state, outputs, bindings)

    # If the samples are sequences, it is lowered again, unrolled over their time steps.
    stateful = is_stateful(graph, used_tensors)
    steps, sequence_shapes = find_time_axis(graph, used_tensors, ports.inputs, columns)
    if synthetic_samples and stateful and not steps:
        steps = SYNTHETIC_TIME_STEPS
        sequence_shapes = {
            port.index: (steps, *port.sample_shape)
            for port in ports.inputs
            if port.index not in columns
        }
    layouts = _choose_audio_layouts(state, ports, columns, dataset.options)
    if steps:
        unrolled = _add_time_axis(ports, sequence_shapes, steps, targets())
        ports, program = _lower_with_ports(state, outputs, unrolled.make_bindings(fixed_inputs))
    elif stateful and layouts:
        unrolled = _unroll_for_audio(ports, program, layouts)
        ports, program = _lower_with_ports(state, outputs, unrolled.make_bindings(fixed_inputs))
    if ports.timing and not steps:
        calls, warm_up = ports.timing.steps, ports.timing.warm_up
        layouts = {
            i: layout._replace(calls=calls, warm_up=warm_up) for i, layout in layouts.items()
        }
    pipeline = replace(pipeline, audio=layouts)

    _report_signature(graph, notifier)
    if ports.timing or (stateful and not layouts):
        _report_time_steps(ports, notifier)
    warn_of_damaged_metadata(state, notifier)

    pipeline = pipeline.with_ports(ports.inputs, find_table_sizes(program), columns)
    if synthetic_samples:
        for port in ports.inputs:
            table_size = pipeline.table_sizes.get(port.index)
            random_column = make_random_input(port, synthetic_samples, seed, table_size)
            columns.setdefault(port.index, random_column)
    feeds = pipeline.make_feeds_from_columns(columns, DataOptions())
    return BoundInputs(pipeline.adapt_to(feeds, notifier), ports, program, feeds)


def rebind_outputs(
    state: ModelState,
    ports: Ports,
    sampler: Sampler,
    outputs: Sequence[int],
    stacked: Collection[int],
) -> tuple[Ports, Program]:
    """Return the ports and the program for the same inputs, but other output tensors.

    If samples are sequences, the outputs in `stacked` get a time axis, and the others give their
    last step, or their maximum if the model's own outputs do.
    """
    if ports.timing:
        pooled = [index for index in outputs if ports.timing.pooled and index not in stacked]
        ports = replace(ports, timing=ports.timing._replace(stacked=stacked, pooled=pooled))
    fixed_inputs = sampler.get_planning_group().fixed_inputs
    return _lower_with_ports(state, outputs, ports.make_bindings(fixed_inputs))


def count_time_steps(state: ModelState, output: int, dataset: Dataset) -> int:
    """Return the number of time steps in each of the dataset's samples, or 0 if it has none."""
    if not all(entry.column.has_values for entry in dataset.inputs):
        return 0
    used_tensors = upstream_of(state.graph, [output])
    pipeline = _make_unbound_pipeline(ModelInfo(state), used_tensors, dataset)
    ports = [replace(port, is_batched=True) for port in pipeline.model_inputs.values()]
    return find_time_axis(state.graph, used_tensors, ports, pipeline.match_columns(dataset)).steps


def _make_unbound_pipeline(
    model: ModelInfo, used_tensors: Collection[int], dataset: Dataset
) -> InputPipeline:
    """Return a pipeline that can match columns to inputs, but has no concrete shapes yet."""
    state = model.state
    # Ports take the file's tensors, whose quantization explains integer data after --dequantize.
    file_graph = state.file.graph
    model_inputs = {
        index: make_port(file_graph, index, state.graph.tensors[index].shape, _UNKNOWN_BATCH_SIZE)
        for index in state.graph.inputs
    }
    used_inputs = {index: port for index, port in model_inputs.items() if index in used_tensors}
    options = dataset.options
    return InputPipeline(
        model=model,
        model_inputs=model_inputs,
        shape_inputs=[index for index in state.report.shape_inputs if index in used_tensors],
        options=options,
        feature_names={index: state.input_preprocessing(index).columns for index in used_inputs},
        text_encoder=TextEncoder(state, used_inputs, options),
    )


def _lower_with_ports(
    state: ModelState, outputs: Sequence[int], bindings: Bindings
) -> tuple[Ports, Program]:
    """Lower the model, and return its ports with the resulting shapes, and the program."""
    program = lower_model(state.name, state.graph, outputs, bindings)
    output_shapes = [value.shape for value in program.outputs]
    timing = bindings.timing
    if timing:
        batch_size = timing.batch
    else:
        batch_size = infer_file_batch_size(list(bindings.input_shapes.values()), output_shapes)

    input_ports = [
        make_port(state.file.graph, index, shape, batch_size)
        for index, shape in bindings.input_shapes.items()
    ]
    output_ports = []
    for index, shape in zip(outputs, output_shapes, strict=True):
        port = make_port(state.graph, index, shape, batch_size)
        if timing and index in timing.stacked:
            port = replace(port, has_time_axis=True)
        output_ports.append(port)
    return Ports(state.name, batch_size, input_ports, output_ports, timing), program


def _add_time_axis(
    ports: Ports,
    sequence_shapes: Mapping[int, Shape],
    steps: int,
    targets: Mapping[Field, Column],
) -> Ports:
    """Turn the ports for one time step into ports for sequences of `steps` steps.

    `sequence_shapes` has the shape of a whole sample for each input that changes over time.
    """
    frame_shapes = {}
    inputs = []
    for port in ports.inputs:
        if port.index in sequence_shapes:
            frame_shapes[port.index] = port.shape
            batch_axis = port.shape[:1] if port.is_batched else ()
            port = replace(port, shape=(*batch_axis, *sequence_shapes[port.index]))
        inputs.append(port)
    stacked = [
        port.index
        for port in ports.outputs
        if has_target_per_step(targets.get(target_field(port)), port.sample_shape, steps)
    ]
    timing = TimeUnrolling(steps, ports.batch_size, frame_shapes, stacked)
    return replace(ports, inputs=inputs, timing=timing)


def _choose_audio_layouts(
    state: ModelState, ports: Ports, columns: Mapping[int, Column], options: DataOptions
) -> dict[int, AudioLayout]:
    """Return the layout of each input that gets audio files."""
    layouts = {
        port.index: choose_audio_layout(state, port, column, options)
        for port in ports.inputs
        if isinstance(column := columns.get(port.index), AudioColumn)
    }
    if not layouts and (options.frontend or options.noise):
        flag = "--frontend" if options.frontend else "--noise"
        raise DataError(f"{flag} needs audio files as the data")
    return layouts


def _unroll_for_audio(ports: Ports, program: Program, layouts: Mapping[int, AudioLayout]) -> Ports:
    """Return a streaming model's ports for whole clips, each with one answer.

    A sigmoid's answer is its highest value, which is what triggers on a device: Sun et al. 2016,
    "Max-Pooling Loss Training of Long Short-Term Memory Networks for Small-Footprint Keyword
    Spotting".
    """
    producers = program.producers()
    pooled = [
        port.index
        for port, value in zip(ports.outputs, program.outputs, strict=True)
        if find_output_head(producers, value).activation == "logistic"
    ]
    steps, warm_up = count_stream_steps(next(iter(layouts.values())), bool(pooled))
    if not steps:
        return ports
    shapes = {p.index: (steps, *p.sample_shape) for p in ports.inputs if p.index in layouts}
    unrolled = _add_time_axis(ports, shapes, steps, {})
    assert unrolled.timing is not None
    timing = unrolled.timing._replace(stacked=(), pooled=pooled, warm_up=warm_up)
    return replace(unrolled, timing=timing)


def _report_signature(graph: Graph, notifier: Notifier) -> None:
    """Say which signature is used, if the model has several."""
    if graph.entry and graph.entry.names and len(graph.entries) > 1:
        choices = ", ".join(list_signatures(graph))
        notifier.info(
            f"This is the signature {graph.entry.names[0]}; --signature chooses among {choices}."
        )


def _report_time_steps(ports: Ports, notifier: Notifier) -> None:
    """Say how a stateful model is run, and warn if its samples are not sequences."""
    if not ports.timing:
        shape = format_shape(("N", "T", *ports.inputs[0].sample_shape))
        notifier.warn(
            "the model keeps a state, but each sample is a single step from a fresh "
            f"one. Sequences have the shape {shape}."
        )
        return
    message = f"A sample is {ports.timing.steps:,} time steps from a fresh state."
    last_step_outputs = [f"'{port.name}'" for port in ports.outputs if not port.has_time_axis]
    if ports.timing.pooled:
        message += f" Its score is the highest after the first {ports.timing.warm_up}."
    elif last_step_outputs:
        message += f" For {' and '.join(last_step_outputs)}, only the last one counts."
    notifier.info(message)
