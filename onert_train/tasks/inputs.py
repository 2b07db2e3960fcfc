"""The shapes in which samples enter and leave a model, from the file and the first data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..compiler.bindings import Bindings, Timing
from ..compiler.program import Program
from ..data import inputs, synthetic
from ..data.columns import Column, Notify
from ..data.given import Data, contents_of, request_of
from ..data.ports import Port, Ports, file_batch, make_port
from ..data.source import Feed, Field, Source
from ..edits.entering import signatures_of
from ..graph.ir import Graph, show
from ..graph.structure import upstream_of
from ..kernels.arrays import Shape
from ..runtime.executable import lower_between
from ..state import ModelState
from . import scaling
from .feeding import Feeding
from .tables import table_sizes
from .text_inputs import TextInputs
from .timing import SMOKE_STEPS, has_state, is_per_step, time_steps


def _offered(state: ModelState, outputs: Sequence[int], data: Data) -> tuple[Feeding, set[int]]:
    # The file's own tensors, whose quantization still explains integer data after --dequantize.
    graph, filed, request = state.graph, state.file.graph, request_of(data)
    needed = upstream_of(graph, outputs)
    offered = {i: make_port(filed, i, filed.tensors[i].shape, -1) for i in graph.inputs}
    shape_inputs = [index for index in state.survey.shape_inputs if index in needed]
    texts = TextInputs(state, {i: offered[i] for i in offered if i in needed}, request)
    rate = partial(_sample_rate, state, request.sample_rate)
    return Feeding(offered, shape_inputs, request.mean, request.std, texts, rate), needed


def _sample_rate(state: ModelState, given: int | None, port: Port, notify: Notify) -> int | None:
    stated = state.description.sample_rates.get(port.index)
    if given and stated and given != stated:
        notify(
            f"Warning: the model states a rate of {stated} Hz, but gets {given}. --sample-rate is "
            "the model's; files may have any."
        )
    return given or stated


def steps_in_data(state: ModelState, output: int, data: Data) -> int:
    """Its time steps, or 0 if it has no time axis."""
    if not all(column.has_values for _, column in contents_of(data).inputs):
        return 0
    feeding, needed = _offered(state, [output], data)
    ports = [replace(port, is_batched=True) for port in feeding.offered.values()]
    return time_steps(state.graph, needed, ports, feeding.columns(data))[0]


def _ports_of(
    state: ModelState, outputs: Sequence[int], bindings: Bindings
) -> tuple[Ports, Program]:
    graph, shapes, timing = state.graph, bindings.input_shapes, bindings.timing
    program = lower_between(state.name, graph, outputs, bindings)
    results = [value.shape for value in program.outputs]
    batch = timing.batch if timing else file_batch(list(shapes.values()), results)
    before = [make_port(state.file.graph, index, shapes[index], batch) for index in shapes]
    after = [
        replace(make_port(graph, i, shape, batch), is_stacked=bool(timing and i in timing.stacked))
        for i, shape in zip(outputs, results, strict=True)
    ]
    return Ports(state.name, batch, before, after, timing), program


def ending_at(
    state: ModelState,
    ports: Ports,
    source: Source,
    outputs: Sequence[int],
    stacked: Collection[int],
) -> tuple[Ports, Program]:
    """With other outputs. Over time steps, the `stacked` ones have a time axis."""
    timed = replace(ports, timing=ports.timing and ports.timing._replace(stacked=stacked))
    return _ports_of(state, outputs, timed.bindings(source.first_group().fixed_inputs))


def _through_time(
    ports: Ports, samples: Mapping[int, Shape], steps: int, targets: Mapping[int, Column]
) -> Ports:
    """With these shapes of samples at the inputs that have a time axis."""
    frames = {port.index: port.shape for port in ports.inputs if port.index in samples}
    stacked = [
        p.index for p in ports.outputs if is_per_step(targets.get(p.index), p.sample_shape, steps)
    ]
    timed = [
        replace(p, shape=(*p.shape[: p.is_batched], *samples.get(p.index, p.sample_shape)))
        for p in ports.inputs
    ]
    return replace(ports, inputs=timed, timing=Timing(steps, ports.batch, frames, stacked))


def _note_entry(graph: Graph, ports: Ports, keeps_state: bool, notify: Notify) -> None:
    if graph.entry and graph.entry.names and graph.entries[1:]:
        names = ", ".join(signatures_of(graph))
        notify(f"This is the signature {graph.entry.names[0]}; --signature chooses among {names}.")
    if timing := ports.timing:
        last = [f"'{port.name}'" for port in ports.outputs if not port.is_stacked]
        counts = f" For {' and '.join(last)}, only the last one counts." * bool(last)
        notify(f"A sample is {timing.steps:,} time steps from a fresh state.{counts}")
    elif keeps_state:
        shape = show(("N", "T", *ports.inputs[0].sample_shape))
        notify(
            "Warning: the model keeps a state, but each sample is a single step from a fresh "
            f"one. Sequences have the shape {shape}."
        )


def infer_inputs(
    state: ModelState,
    outputs: Sequence[int],
    data: Data,
    notify: Notify,
    synthetic_samples: int = 0,
    seed: int = 0,
    targets: Callable[[], Mapping[int, Column]] = dict,
) -> tuple[Feeding, Ports, Program, dict[Field, Feed]]:
    """With `synthetic_samples`, what the data lacks is drawn at random."""
    state.require_runnable(outputs)
    graph, (feeding, needed) = state.graph, _offered(state, outputs, data)
    columns, keeps_state = feeding.columns(data, notify), has_state(graph, needed)
    fed = [i for i in graph.inputs if i in needed and i not in feeding.shape_inputs]
    shapes = {i: inputs.open_shape(feeding.offered[i], columns.get(i)) for i in fed}
    fixed = Source(feeding.shape_feeds(columns), np.arange(1)).first_group().fixed_inputs
    ports, program = _ports_of(state, outputs, Bindings({}, fixed, shapes))
    steps, timed = time_steps(graph, needed, ports.inputs, columns)
    samples = {index: columns[index].shape[1:] for index in timed}
    if synthetic_samples and keeps_state and not steps:
        steps, drawn = SMOKE_STEPS, (port for port in ports.inputs if port.index not in columns)
        samples = {port.index: (steps, *port.sample_shape) for port in drawn}
    if steps:
        bindings = _through_time(ports, samples, steps, targets()).bindings(fixed)
        ports, program = _ports_of(state, outputs, bindings)
    _note_entry(graph, ports, keeps_state, notify)
    scaling.warn_of_damage(state, notify)
    expected = {port.index: scaling.expected_by(state, port) for port in ports.inputs}
    feeding = replace(
        feeding, ports=ports.inputs, table_sizes=table_sizes(program), expected=expected
    )
    for port in ports.inputs if synthetic_samples else ():
        limit = feeding.table_sizes.get(port.index)
        columns.setdefault(port.index, synthetic.random_input(port, synthetic_samples, seed, limit))
    feeds = feeding.feeds_of(columns, data, notify)
    return feeding.settled_on(feeds, notify), ports, program, feeds
