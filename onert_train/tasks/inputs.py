"""Which column of the data feeds which input of the model, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..compiler.lowering import Bindings
from ..compiler.program import Program
from ..data import inputs, synthetic
from ..data.columns import Column
from ..data.given import Data, contents_of, request_of
from ..data.images import ImageColumn
from ..data.inputs import Notify, Numbers
from ..data.ports import Port, Ports, assign, file_batch, make_port
from ..data.source import Feed, Field, Source
from ..errors import DataError
from ..graph.ir import show
from ..graph.ops.logic import Cast
from ..graph.ops.lookup import Lookup
from ..graph.ops.views import View
from ..graph.structure import upstream_of
from ..runtime.executable import lower_between
from ..state import ModelState


@dataclass(frozen=True, eq=False)
class Feeding:
    """Decided on the first data, and then the same for all further data."""

    offered: Mapping[int, Port]  # All of the model's inputs.
    shape_inputs: Sequence[int]
    mean: Numbers
    std: Numbers
    normalizations: Mapping[int, tuple[Numbers, Numbers]]  # As the model's metadata states them.
    ports: Sequence[Port] = ()  # The inputs that take samples.
    table_sizes: Mapping[int, int] = field(default_factory=dict)  # For inputs that index a table.
    standing: Mapping[int, Feed] = field(default_factory=dict)  # Given once, for all samples.

    def feeds(self, data: Data, notify: Notify = lambda text: None) -> dict[Field, Feed]:
        return self.feeds_of(self.columns(data), data, notify)

    def columns(self, data: Data) -> dict[int, Column]:
        entries = contents_of(data).inputs
        names, known = [name for name, _ in entries], {i: p.names for i, p in self.offered.items()}
        if len(entries) < len(known) and not any(names):
            known = {index: known[index] for index in known if index not in self.standing}
        return {i: e.column for i, e in zip(assign(known, names, "input"), entries, strict=True)}

    def _standing(self, port: Port, why: str = "") -> Feed:
        if port.index not in self.standing:
            raise DataError(
                f"there is no data for the input '{port.name}' {show(port.shape)}{why}; "
                f"give it with --input {port.name}=FILE"
            )
        return self.standing[port.index]

    def shape_feeds(self, columns: Mapping[int, Column]) -> dict[Field, Feed]:
        return {
            Field("shape", index): inputs.array_feed(
                columns[index], self.offered[index], None, True, None
            )
            if index in columns
            else self._standing(self.offered[index], ", which decides shapes")
            for index in self.shape_inputs
        }

    def feeds_of(
        self, columns: Mapping[int, Column], data: Data, notify: Notify
    ) -> dict[Field, Feed]:
        own = request_of(data)
        mean = self.mean if own.mean is None else own.mean
        std = self.std if own.std is None else own.std
        feeds: dict[Field, Feed] = {}
        for port in self.ports:
            column, stated = columns.get(port.index), self.normalizations.get(port.index)
            is_scaled = port.tensor.is_real and (mean is not None or std is not None)
            scaling = inputs.scaling_for(port, mean, std) if is_scaled else None
            if column is None:
                feed = self._standing(port)
            elif isinstance(column, ImageColumn):
                described = inputs.scaling_for(port, *stated) if stated else None
                feed = inputs.image_feed(column, port, scaling, described, notify)
            elif isinstance(column, synthetic.RandomColumn):
                feed = inputs.ArrayFeed(column, port.sample_shape, port.dtype)
            else:
                # One input must count the samples, even if there is only one sample.
                must_count = port is self.ports[-1] and port.is_batched
                may_hold = not must_count or any(not feed.holds_for_all for feed in feeds.values())
                feed = inputs.array_feed(
                    column, port, scaling, may_hold, self.table_sizes.get(port.index)
                )
            feeds[Field("input", port.index)] = feed
        return feeds | self.shape_feeds(columns)


def infer_inputs(
    state: ModelState,
    outputs: Sequence[int],
    data: Data,
    notify: Notify,
    synthetic_samples: int = 0,
    seed: int = 0,
) -> tuple[Feeding, Ports, Program, dict[Field, Feed]]:
    """With `synthetic_samples`, what the data lacks is drawn at random."""
    state.require_runnable(outputs)
    # The file's own tensors, whose quantization still explains integer data after --dequantize.
    graph, filed, request = state.graph, state.file.graph, request_of(data)
    needed = upstream_of(graph, outputs)
    feeding = Feeding(
        {i: make_port(filed, i, filed.tensors[i].shape, -1) for i in graph.inputs},
        [index for index in state.survey.shape_inputs if index in needed],
        request.mean,
        request.std,
        {},
    )
    columns = feeding.columns(data)
    fed = [i for i in graph.inputs if i in needed and i not in feeding.shape_inputs]
    shapes = {i: inputs.open_shape(feeding.offered[i], columns.get(i)) for i in fed}
    fixed = Source(feeding.shape_feeds(columns), np.arange(1)).first_group().fixed_inputs
    program = lower_between(state.name, graph, outputs, Bindings({}, fixed, shapes))
    batch = file_batch(list(shapes.values()), [value.shape for value in program.outputs])
    ports = Ports(
        state.name,
        batch,
        [make_port(filed, index, shapes[index], batch) for index in fed],
        [
            make_port(graph, i, v.shape, batch)
            for i, v in zip(outputs, program.outputs, strict=True)
        ],
    )
    feeding = replace(feeding, ports=ports.inputs, table_sizes=_table_sizes(program))
    if any(isinstance(column, ImageColumn) for column in columns.values()):
        feeding = replace(feeding, normalizations=state.description.normalizations)
    for port in ports.inputs if synthetic_samples else ():
        limit = feeding.table_sizes.get(port.index)
        columns.setdefault(port.index, synthetic.random_input(port, synthetic_samples, seed, limit))
    feeds = feeding.feeds_of(columns, data, notify)
    for port in () if synthetic_samples else ports.inputs:
        inputs.warn_of_clipping(feeds[Field("input", port.index)], port, notify)
    standing = {field.tensor: feed for field, feed in feeds.items() if feed.holds_for_all}
    return replace(feeding, standing=standing), ports, program, feeds


def _table_sizes(program: Program) -> dict[int, int]:
    """For each input that indexes a table as it is, that table's length."""
    origin = {value: value.tensor for value in program.inputs}
    sizes: dict[int, int] = {}
    for node in program.nodes:
        if isinstance(node.op, View | Cast):
            origin[node.outputs[0]] = origin.get(node.operand())
        elif isinstance(node.op, Lookup) and len(node.op.limits) == 1:
            index = origin.get(node.operand(node.op.index_slot))
            if index is not None:
                sizes[index] = min(sizes.get(index, node.op.limits[0]), node.op.limits[0])
    return sizes
