"""Lowers a model to a program for each set of input shapes that the data has.

To lower is to compile the file's graph to a program: a list of operators with fixed shapes. `Ports`
are the model's inputs and outputs, and `Bindings` override the file's weights and shapes. A
`ShapeGroup` is those samples of a batch that give the model the same shapes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ..compiler.backbone import split_frozen_backbone
from ..compiler.bindings import Bindings
from ..compiler.lowering import lower
from ..compiler.observers import MIN_MAX_OBSERVER, add_observers
from ..compiler.program import Program
from ..data.ports import Ports
from ..data.sampler import ShapeGroup
from ..errors import DataError, ModelError
from ..graph.ir import Graph, format_shape

_MAX_CACHE_ENTRIES = 32
_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


def add_with_eviction(entries: dict[_Key, _Entry], key: _Key, entry: _Entry) -> None:
    """Add a program or a plan to a cache. If the cache is full, evict its oldest entry."""
    if len(entries) >= _MAX_CACHE_ENTRIES:
        entries.pop(next(iter(entries)))
    entries[key] = entry


def lower_model(model: str, graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
    """Lower the graph from the inputs in `bindings.input_shapes` to the tensors `outputs`.

    The program's inputs are in the order of a data source's feeds. `model` is the model's name, for
    error messages.
    """
    try:
        program = lower(graph, outputs, bindings)
    except ModelError as error:
        if bindings.fixed_inputs:
            raise DataError(f"the inputs that decide shapes do not fit: {error}") from None
        raise ModelError(f"{model}: {error}") from None
    inputs = [value for value in program.inputs if value.tensor in bindings.input_shapes]
    return replace(program, inputs=inputs)


class ProgramCache:
    """The model's programs, lowered on first use: one for each group of rows with equal shapes.

    A program outputs the model's outputs, then the minimum and maximum of each tensor in
    `bindings.open_ranges`: the quantized tensors whose ranges are being recalibrated.
    """

    def __init__(self, graph: Graph, ports: Ports, bindings: Bindings) -> None:
        self._graph = graph
        self._ports = ports
        shapes = {port.index: port.shape for port in ports.inputs}
        self._bindings = replace(
            bindings, input_shapes=shapes, timing=ports.timing, decoder=ports.decoder
        )
        self._programs: dict[bytes, Program] = {}
        self._omits_backbone = False

    def get(self, group: ShapeGroup) -> Program:
        if group.key not in self._programs:
            add_with_eviction(self._programs, group.key, self._lower(group))
        return self._programs[group.key]

    def set_graph(self, graph: Graph) -> None:
        """Discard the programs, and lower this graph from now on."""
        self._graph = graph
        self._programs.clear()

    def omit_backbone(self, group: ShapeGroup, remainder: Program) -> None:
        """Start all programs at the frozen backbone's features. `remainder` is that of `group`."""
        self._omits_backbone = True
        self._programs = {group.key: remainder}

    def _lower(self, group: ShapeGroup) -> Program:
        ports = self._ports
        bindings = replace(self._bindings, fixed_inputs=group.fixed_inputs)
        if group.length:  # The inputs' last axis has the length of these samples.
            shapes = {port.index: (*port.shape[:-1], group.length) for port in ports.inputs}
            bindings = replace(bindings, input_shapes=shapes)
        outputs = [port.index for port in ports.outputs]
        program = lower_model(ports.model_name, self._graph, outputs, bindings)
        if not group.length:
            self._check_output_shapes(program)
        observers = [(value, MIN_MAX_OBSERVER) for value in program.outputs[len(outputs) :]]
        program = add_observers(program, len(outputs), observers, ports.batch_size)
        if self._omits_backbone:
            _, program = split_frozen_backbone(program)
        return program

    def _check_output_shapes(self, program: Program) -> None:
        for port, value in zip(self._ports.outputs, program.outputs, strict=False):
            if value.shape != port.shape:
                raise DataError(
                    f"the inputs that decide shapes make the output '{port.name}' "
                    f"{format_shape(value.shape)} for some samples and {format_shape(port.shape)} "
                    "for others"
                )
