"""Validates a whole graph, and notes what cannot run instead of stopping there."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, Tensor, show
from ..graph.ops import RULES, label, rule_of
from ..graph.ops.logic import Cast
from ..graph.ops.site import UnknownValueError
from ..graph.ops.views import Densify
from ..graph.structure import execution_order, operations_for, upstream_of
from ..kernels.arrays import Shape
from .lowering import Bindings, Lowering

_LARGEST_SHAPE_INPUT = 64
_CONTROL_FLOW = ("WHILE", "IF", "CALL", "CALL_ONCE")


@dataclass(frozen=True)
class Survey:
    shapes: dict[int, Shape]  # Computed where possible, else as declared.
    flops: dict[Operation, int]  # Of the forward pass.
    blockers: dict[Operation, str]
    shape_inputs: tuple[int, ...]  # Inputs of the graph that decide shapes.

    def blocking(self, graph: Graph, outputs: Iterable[int]) -> list[str]:
        return [
            f"{label(operation)}: {self.blockers[operation]}"
            for operation in operations_for(graph, outputs)
            if operation in self.blockers
        ]


def survey(graph: Graph) -> Survey:
    order = execution_order(graph)
    for index in graph.inputs:
        if problem := _tensor_problem(graph, index):
            raise ModelError(problem)
        if not graph.tensors[index].size:
            raise ModelError(f"the input {graph.describe(index)} has no elements")
    shape_inputs = _shape_inputs(graph)
    lowering = Lowering(graph, Bindings())
    blockers, flops = {}, {}
    # Shapes that only the data settles; what the file declares for them are placeholders.
    unsettled = {*shape_inputs, *(i for i in graph.inputs if graph.tensors[i].open_axes)}
    for operation in order:
        problem, waits = _blocker(graph, operation), bool(unsettled.intersection(operation.inputs))
        first_node = len(lowering.nodes)
        try:
            if problem is None:
                lowering.add(operation)
        except UnknownValueError as error:
            static = [operation.input(slot) for slot in rule_of(operation).static]
            if not unsettled.intersection(static):
                problem = str(error).partition(": ")[2]
        except ModelError:
            if not unsettled.intersection(operation.inputs).difference(shape_inputs):
                raise
        if problem:
            blockers[operation] = problem
        if problem or waits:
            unsettled.update(operation.outputs)
        for index in operation.outputs:
            value = lowering.values.setdefault(index, lowering.declared(index))
            if index not in unsettled and _contradicts(graph.tensors[index], value.shape):
                raise ModelError(
                    f"{label(operation)}: it computes {show(value.shape)}, but "
                    f"{graph.describe(index)} is declared {show(graph.tensors[index].shape)}"
                )
        flops[operation] = sum(node.op.flops for node in lowering.nodes[first_node:])
    shapes = {index: tensor.shape for index, tensor in enumerate(graph.tensors)}
    shapes |= {index: value.shape for index, value in lowering.values.items()}
    return Survey(shapes, flops, blockers, shape_inputs)


def _contradicts(tensor: Tensor, shape: Shape) -> bool:
    """Converters leave placeholders where a size is open; any other difference means damage."""
    if len(tensor.shape) != len(shape) or tensor.size <= 1:
        return False
    declared = tensor.shape
    if tensor.signature and len(tensor.signature) == len(shape):
        declared = tensor.signature
    return any(
        size not in (-1, actual) for size, actual in zip(declared[1:], shape[1:], strict=True)
    )


def _tensor_problem(graph: Graph, index: int) -> str | None:
    tensor = graph.tensors[index]
    problem = tensor.unreadable
    producer = graph.producers.get(index)
    is_constant = tensor.data is not None or (producer and rule_of(producer).is_a(Densify))
    if tensor.quantization and tensor.quantization.scale.size > 1 and not is_constant:
        problem = "is quantized per channel but is no constant"
    return problem and f"{graph.describe(index)} {problem}"


def _blocker(graph: Graph, operation: Operation) -> str | None:
    if operation.kind in _CONTROL_FLOW:
        return "control flow is not supported; convert the model with its loops unrolled"
    if operation.kind == "CUSTOM":
        code = str(operation.options.get("code"))
        if code.startswith(("ethos-u", "edgetpu")):
            return "the model was compiled for an NPU; train the file from before that step"
        return "custom operators are not supported; --loss-at attaches the loss ahead of one"
    if operation.kind not in RULES:
        return f"the operator {operation.kind} is not supported"
    tensors = [index for index in (*operation.inputs, *operation.outputs) if index != OMITTED]
    if rule_of(operation).is_a(Cast) and any(graph.tensors[i].quantization for i in tensors):
        return "a cast of a quantized tensor is not supported"
    return next(filter(None, (_tensor_problem(graph, index) for index in tensors)), None)


def _shape_inputs(graph: Graph) -> tuple[int, ...]:
    static = [op.input(slot) for op in graph.operations for slot in rule_of(op).static]
    sources = upstream_of(graph, static, lambda op: op.kind in RULES and rule_of(op).reads_values)
    small = [index for index in graph.inputs if graph.tensors[index].size <= _LARGEST_SHAPE_INPUT]
    found = [index for index in small if index in sources]
    return tuple(found) if len(found) < len(graph.inputs) else ()
