"""Ties data to a model: which column feeds which tensor, and which loss each output has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.lowering import Bindings, lower
from ..compiler.program import Program
from ..data import inputs, synthetic
from ..data.columns import Column
from ..data.dataset import Dataset, Feed, count_samples
from ..data.images import ImageColumn
from ..data.inputs import Notify
from ..data.ports import Port, assign, file_batch, make_port, tensor_names
from ..data.source import Data
from ..data.targets import as_numbers, last_axis, require_probabilities, target_feed
from ..errors import DataError, ModelError
from ..graph.ir import Graph, show
from ..graph.ops.lookup import Lookup
from ..graph.ops.views import View
from ..graph.structure import upstream_of
from ..kernels.arrays import Array
from ..settings import Settings
from .logits import find_ending
from .losses import Objective
from .network import Network
from .objectives import choose_objective, known_classes, loss_without_data


class Task:
    """Decided on the first data; `bind` then fits further data the same way.

    With `synthetic_samples`, what the data lacks is drawn at random.
    """

    def __init__(
        self,
        network: Network,
        data: Data,
        settings: Settings,
        notify: Notify,
        *,
        has_targets: bool = True,
        synthetic_samples: int = 0,
    ) -> None:
        self.network, self.notify = network, notify
        self.graph = graph = network.graph()
        self._candidates = network.outputs(settings.loss_at)
        self.data, self._seed, self._synthetic = data, settings.seed, synthetic_samples
        self.outputs = self._choose_outputs(data, has_targets)
        network.require_runnable(self.outputs)
        needed = upstream_of(graph, self.outputs)
        self._shape_inputs = [i for i in network.survey.shape_inputs if i in needed]
        indices = [i for i in graph.inputs if i in needed and i not in self._shape_inputs]
        self._for_all: dict[int, Feed] = {}

        columns = self._input_columns(data)
        shapes = {i: inputs.open_shape(self._port(i), columns.get(i)) for i in indices}
        deciding = self._shape_feeds(columns)
        first = next(Dataset((), (), deciding, np.arange(1)).groups(np.arange(1)))
        self.bindings = Bindings(input_shapes=shapes, fixed_inputs=first.fixed_inputs)
        program = self.lower(graph, self.outputs, self.bindings)
        self.batch = file_batch(list(shapes.values()), [value.shape for value in program.outputs])
        self.inputs = [self._port(i, shapes[i], self.batch) for i in indices]
        self.output_ports = [
            make_port(graph, i, value.shape, self.batch)
            for i, value in zip(self.outputs, program.outputs, strict=True)
        ]
        self._limits = _table_limits(program)
        feeds = self._input_feeds(columns, data, notify)
        self.objectives: list[Objective] = []
        targets = self._choose_objectives(program, data, settings) if has_targets else []
        self.dataset = _dataset(feeds, targets, deciding)
        named = zip([*indices, *deciding], self.dataset.feeds, strict=False)
        self._for_all = {index: feed for index, feed in named if feed.holds_for_all}

    @property
    def is_synthetic(self) -> bool:
        return bool(self._synthetic)

    @property
    def scaling(self) -> dict[str, object]:
        given = {"input_mean": self.data._mean, "input_std": self.data._std}
        return {name: np.ravel(v).tolist() for name, v in given.items() if v is not None}

    def lower(self, graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
        """With the inputs that these outputs need, in the order of the feeds."""
        try:
            program = lower(graph, outputs, bindings)
        except ModelError as error:
            if bindings.fixed_inputs:
                raise DataError(f"the inputs that decide shapes do not fit: {error}") from None
            raise ModelError(f"{self.network.name}: {error}") from None
        return replace(
            program, inputs=[v for v in program.inputs if v.tensor in bindings.input_shapes]
        )

    def bind(self, data: Data) -> Dataset:
        columns = self._input_columns(data)
        feeds = self._input_feeds(columns, data, lambda text: None)
        given = self._target_columns(data) if self.objectives else {}
        targets = []
        for objective in self.objectives:
            if objective.port.index not in given:
                raise DataError(f"there is no target for the output '{objective.port.name}'")
            column = as_numbers(given[objective.port.index], objective.names)
            targets.append(target_feed(column, objective.port, objective.classes))
            if objective.loss in ("cce", "bce"):
                require_probabilities(targets[-1], objective.loss)
        return _dataset(feeds, targets, self._shape_feeds(columns))

    def _choose_outputs(self, data: Data, has_targets: bool) -> list[int]:
        graph, candidates = self.graph, self._candidates
        if not has_targets:
            return candidates
        real = [index for index in candidates if graph.tensors[index].is_real]
        given = assign(graph, candidates, data._target_names, "output")
        if self._synthetic:
            given = real or candidates
        if not given:
            raise DataError("there are no targets; give --target or --data")
        self.network.require_runnable(given)
        for index in candidates:
            name = tensor_names(graph, index)[0]
            if index not in given:
                self.notify(f"The output '{name}' has no target and is left out.")
            elif index not in real:
                raise ModelError(
                    f"the output '{name}' is {graph.tensors[index].dtype} and has no gradient; "
                    "attach the loss ahead of it with --loss-at TENSOR"
                )
        return [index for index in candidates if index in given]

    def _port(self, index: int, shape: tuple[int, ...] | None = None, batch: int = -1) -> Port:
        """With the file's own tensor, whose quantization still explains integer data."""
        graph = self.network.source.graph
        return make_port(graph, index, shape or graph.tensors[index].shape, batch)

    def _input_columns(self, data: Data) -> dict[int, Column]:
        entries = data._contents.inputs
        names = [name for name, _ in entries]
        offered = self.graph.inputs
        if len(entries) < len(offered) and not any(names):
            offered = tuple(index for index in offered if index not in self._for_all)
        indices = assign(self.graph, offered, names, "input")
        return {index: entry.column for index, entry in zip(indices, entries, strict=True)}

    def _target_columns(self, data: Data) -> dict[int, Column]:
        offered = self.outputs if self.objectives else self._candidates
        indices = assign(self.graph, offered, data._target_names, "output")
        return {i: entry.column for i, entry in zip(indices, data._contents.targets, strict=True)}

    def _inherited(self, port: Port, why: str = "") -> Feed:
        if port.index not in self._for_all:
            raise DataError(
                f"there is no data for the input '{port.name}' {show(port.shape)}{why}; "
                f"give it with --input {port.name}=FILE"
            )
        return self._for_all[port.index]

    def _shape_feeds(self, columns: Mapping[int, Column]) -> dict[int, tuple[Feed, Array]]:
        feeds = {}
        for port in map(self._port, self._shape_inputs):
            if port.index in columns:
                feed = inputs.array_feed(columns[port.index], port, None, True, None)
            else:
                feed = self._inherited(port, ", which decides shapes")
            feeds[port.index] = feed, np.empty(port.shape, port.tensor.dtype)
        return feeds

    def _input_feeds(self, columns: Mapping[int, Column], data: Data, notify: Notify) -> list[Feed]:
        mean = self.data._mean if data._mean is None else data._mean
        std = self.data._std if data._std is None else data._std
        feeds: list[Feed] = []
        for position, port in enumerate(self.inputs):
            column, limit = columns.get(port.index), self._limits.get(port.index)
            is_scaled = port.tensor.is_real and (mean is not None or std is not None)
            scaling = inputs.scaling_for(port, mean, std) if is_scaled else None
            if isinstance(column, ImageColumn):
                stated = self.network.description.normalizations.get(port.index)
                described = inputs.scaling_for(port, *stated) if stated else None
                feed = inputs.image_feed(column, port, scaling, described, notify)
            elif column is not None:
                # One input must count the samples, even if there is only one sample.
                must_count = position == len(self.inputs) - 1 and port.is_batched
                may_hold = not must_count or any(not feed.holds_for_all for feed in feeds)
                feed = inputs.array_feed(column, port, scaling, may_hold, limit)
            elif self._synthetic:
                feed = inputs.ArrayFeed(
                    synthetic.random_input(port, self._synthetic, self._seed, limit)
                )
            else:
                feed = self._inherited(port)
            if data is self.data:
                inputs.warn_of_clipping(feed, port, notify)
            feeds.append(feed)
        return feeds

    def _choose_objectives(self, program: Program, data: Data, settings: Settings) -> list[Feed]:
        columns, producers, feeds = self._target_columns(data), program.producers(), []
        for port, value in zip(self.output_ports, program.outputs, strict=True):
            if not value.varies:
                raise ModelError(f"the output '{port.name}' does not depend on the samples")
            ending, loss = find_ending(producers, value), settings.loss
            column = columns.get(port.index)
            if column is None:
                kind = loss or loss_without_data(ending)
                classes = known_classes(port, ending) or last_axis(port.sample_shape)
                ending = ending._replace(classes=classes)
                column = synthetic.random_target(port, self._synthetic, self._seed, kind, classes)
            labels = self.network.labels(port.index)
            objective, feed = choose_objective(port, ending, column, loss, labels, self.notify)
            self.objectives.append(objective)
            feeds.append(feed)
        return feeds


def _dataset(
    feeds: Sequence[Feed], targets: Sequence[Feed], deciding: Mapping[int, tuple[Feed, Array]]
) -> Dataset:
    dataset = Dataset(tuple(feeds), tuple(targets), deciding, np.arange(0))
    return replace(dataset, rows=np.arange(count_samples(dataset.feeds)))


def _table_limits(program: Program) -> dict[int, int]:
    """For each input that indexes a table as it is, that table's length."""
    origin = {value: value.tensor for value in program.inputs}
    limits: dict[int, int] = {}
    for node in program.nodes:
        is_cast = node.operation is not None and node.operation.kind == "CAST"
        if isinstance(node.op, View) or is_cast:
            origin[node.outputs[0]] = origin.get(node.operand())
        elif isinstance(node.op, Lookup) and len(node.op.limits) == 1:
            index = origin.get(node.operand(node.op.index_slot))
            if index is not None:
                limits[index] = min(limits.get(index, node.op.limits[0]), node.op.limits[0])
    return limits
