"""Small changes to the graph before training. New tensors go at the end."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..graph.ir import OMITTED, Graph, Operation, Quantization, Tensor
from ..graph.ops import rule_of
from ..graph.ops.base import Role
from ..graph.storage import real_values
from .parameters import Census, Parameter, Use, stored_constant


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors: dict[int, Tensor] = {}
        self.operations: dict[int, Operation] = {}
        self._count = len(graph.tensors)

    def append(self, tensor: Tensor) -> int:
        self.tensors[self._count] = tensor
        self._count += 1
        return self._count - 1

    def current(self, operation: Operation) -> Operation:
        return self.operations.get(operation.index, operation)

    def connect(self, operation: Operation, slot: int, tensor: int) -> None:
        self.operations[operation.index] = self.current(operation).with_input(slot, tensor)

    def result(self) -> Graph:
        if not self.tensors and not self.operations:
            return self.graph
        return self.graph.edited(self.tensors, list(self.operations.values()))


def float_constant(name: str, values: np.typing.ArrayLike) -> Tensor:
    data = np.array(values, np.float32)
    return Tensor(name, data.shape, data.dtype, data)


def split_merged(
    graph: Graph, census: Census, chosen: Sequence[Parameter]
) -> tuple[Graph, list[Parameter]]:
    """Gives each chosen parameter a tensor of its own. Returns them as the new graph has them."""
    editor = Editor(graph)
    others = Counter(p.tensor for p in set(census.parameters).difference(chosen))
    claimed = {use for parameter in census.parameters for use in parameter.uses}
    others.update(p.tensor for p in chosen if not claimed.issuperset(graph.consumers[p.tensor]))
    indices = []
    for parameter in chosen:
        index, (operation, slot) = parameter.tensor, parameter.uses[0]
        is_direct = operation.inputs[slot] == index
        if parameter.merged and (others[index] or not is_direct):
            tensor = graph.tensors[index]
            name = f"{tensor.name}/split_{operation.index}_{slot}"
            # A copy behind a Dequantize would need a new operator, and shift the others' indices.
            copy = tensor if is_direct else float_constant(name, real_values(tensor))
            index = editor.append(replace(copy, name=name))
            for use in parameter.uses:
                editor.connect(*use, index)
        others[index] += 1
        indices.append(index)
    edited = editor.result()
    moved = []
    for parameter, index in zip(chosen, indices, strict=True):
        uses = tuple(Use(edited.operations[op.index], slot) for op, slot in parameter.uses)
        moved.append(replace(parameter, tensor=index, uses=uses))
    return edited, moved


def bias_quantization(data: Tensor, weights: Quantization) -> Quantization:
    """Integer kernels add the bias to sums of input codes times weight codes."""
    assert data.quantization is not None
    scale = (data.quantization.scale.astype(np.float64) * weights.scale).astype(np.float32)
    return Quantization(scale, np.zeros(scale.size, np.int64))


def zero_bias(name: str, size: int, data: Tensor, weights: Tensor) -> Tensor:
    if not (data.quantization and weights.quantization):
        return float_constant(name, np.zeros(size))
    codes = np.zeros(size, np.int64 if data.dtype == np.int16 else np.int32)
    return Tensor(name, (size,), codes.dtype, codes, bias_quantization(data, weights.quantization))


def add_biases(graph: Graph, operations: Collection[Operation]) -> Graph:
    """Gives these layers a zero bias where they have none. A layer used twice gets one."""
    editor = Editor(graph)
    added: dict[Hashable, int] = {}
    for operation in graph.operations:
        rule = rule_of(operation)
        if operation not in operations or not (slots := rule.layer_slots):
            continue
        data, weights, bias = map(operation.input, slots)
        stored = stored_constant(graph, weights)
        if bias != OMITTED or graph.tensors[stored].data is None:
            continue
        key = operation if graph.tensors[data].quantization else stored
        if key not in added:
            kernel = graph.tensors[weights]
            size = kernel.shape[-1 if rule.roles[slots[1]] is Role.DEPTHWISE_FILTER else 0]
            name = f"{kernel.name}/bias_{operation.index}"
            added[key] = editor.append(zero_bias(name, size, graph.tensors[data], kernel))
        editor.connect(operation, slots[2], added[key])
    return editor.result()
