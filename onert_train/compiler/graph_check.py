"""Checks a whole graph: infers its shapes, counts its FLOPs and lists the unsupported operations.

A damaged graph raises `ModelError`. An unsupported operation is only recorded, because the outputs
that do not depend on it can still be trained.

To lower an operation is to compile it to nodes with known shapes. A `rule` is an operator type's
`OpDef`, and `rule.static` lists the positions of the inputs whose values decide shapes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, Tensor, format_shape
from ..graph.ops import find_op_def, get_op_def, op_label
from ..graph.ops.control_flow import ControlFlowOp
from ..graph.ops.site import NonStaticInputError, UnsupportedError
from ..graph.ops.views import Densify
from ..graph.traversal import execution_order, operations_for, upstream_of
from ..kernels.arrays import Array, Shape
from .bindings import Bindings
from .lowering import Lowering

_MAX_SHAPE_INPUT_ELEMENTS = 64  # A larger input is taken to be data, not a shape or an axis.
_DYNAMIC_SIZE = -1  # The file format's mark, in a shape signature, for a dynamic dimension.


@dataclass(frozen=True)
class GraphReport:
    """The result of checking a graph."""

    shapes: dict[int, Shape]  # By tensor index: inferred where possible, otherwise as declared.
    flops: dict[Operation, int]  # Forward pass only.
    unsupported: dict[Operation, str]  # The operations that cannot run, each with the reason.
    shape_inputs: tuple[int, ...]  # The graph inputs whose values decide shapes.
    # The small integer tensors that the graph computes from constants and shapes alone.
    static_values: dict[int, Array]

    def list_unsupported(self, graph: Graph, outputs: Iterable[int]) -> list[str]:
        """Return a message for each unsupported operation that these outputs depend on."""
        return [
            f"{op_label(operation)}: {self.unsupported[operation]}"
            for operation in operations_for(graph, outputs)
            if operation in self.unsupported
        ]


def check_graph(graph: Graph) -> GraphReport:
    """Check the operations of the graph's entry point, by lowering them for shapes only."""
    order = [operation for operation in execution_order(graph) if graph.entry_contains(operation)]
    for index in graph.inputs:
        if problem := _find_tensor_problem(graph, index):
            raise ModelError(problem)
        if not graph.tensors[index].size:
            raise ModelError(f"the input {graph.describe(index)} has no elements")
    checker = _GraphChecker(graph, order)
    for operation in order:
        checker.check(operation)
    flops = dict.fromkeys(order, 0)
    for node in checker.lowering.nodes:
        if node.operation:
            flops[node.operation] += node.op.flops
    shapes = {index: tensor.shape for index, tensor in enumerate(graph.tensors)}
    shapes |= {index: value.shape for index, value in checker.lowering.values.items()}
    static_values = {
        index: value.array[0]
        for index, value in checker.lowering.values.items()
        if index in graph.producers
        and value.is_constant
        and not graph.tensors[index].is_real
        and value.size <= _MAX_SHAPE_INPUT_ELEMENTS
    }
    return GraphReport(shapes, flops, checker.unsupported, checker.shape_inputs, static_values)


class _GraphChecker:
    """Lowers operations one at a time, and continues past those that are unsupported."""

    def __init__(self, graph: Graph, order: Sequence[Operation]) -> None:
        self._graph = graph
        self.shape_inputs = _find_shape_inputs(graph)
        self.lowering = Lowering(graph, Bindings(shapes_only=True), order)
        self.unsupported: dict[Operation, str] = {}
        # Tensors whose shape is not known without data. Their declared shapes are placeholders.
        self._unknown_shapes = set(self.shape_inputs)
        self._unknown_shapes.update(i for i in graph.inputs if graph.tensors[i].dynamic_axes)
        self._needed = upstream_of(graph, graph.outputs)
        # The indices of the loops and branches that contain a needed, unsupported operation.
        self._blocked_controls: set[int | None] = set()

    def check(self, operation: Operation) -> None:
        """Check the next operation. Those inside a loop or branch are lowered together with it."""
        problem = _find_operation_problem(self._graph, operation)
        has_blocked_body = operation.index in self._blocked_controls
        is_needed = not self._needed.isdisjoint(operation.outputs)
        is_unused_control = get_op_def(operation).is_a(ControlFlowOp) and not is_needed
        is_top_level = operation.within is None
        if (problem or has_blocked_body) and is_needed:
            self._blocked_controls.add(operation.within)
        if is_top_level and not (problem or has_blocked_body or is_unused_control):
            problem = self._try_lowering(operation)
        if problem:
            self.unsupported[operation] = problem
        if problem or has_blocked_body or self._unknown_shapes.intersection(operation.inputs):
            self._unknown_shapes.update(operation.outputs)
        if is_top_level:
            for index in operation.outputs:
                self._check_output_shape(operation, index)

    def _check_output_shape(self, operation: Operation, index: int) -> None:
        """Compare an output's inferred shape with the file's, or use the file's if it has none."""
        values = self.lowering.values
        if index not in values:
            self._unknown_shapes.add(index)
            values[index] = self.lowering.make_placeholder(index)
        tensor = self._graph.tensors[index]
        shape = values[index].shape
        if index not in self._unknown_shapes and _contradicts_declared_shape(tensor, shape):
            raise ModelError(
                f"{op_label(operation)}: it computes {format_shape(shape)}, but "
                f"{self._graph.describe(index)} is declared {format_shape(tensor.shape)}"
            )

    def _try_lowering(self, operation: Operation) -> str | None:
        """Lower the operation, and return the reason if it is unsupported.

        Errors that may only come from a placeholder shape, or from a value that the data will
        provide, are ignored. Other errors mean that the file is damaged, and are raised.
        """
        rule = get_op_def(operation)
        unknown_inputs = self._unknown_shapes.intersection(operation.inputs)
        try:
            self.lowering.lower_operations([operation], self._needed)
        except UnsupportedError as error:
            static = (
                operation.inputs if rule.is_a(ControlFlowOp) else map(operation.input, rule.static)
            )
            awaits_data = isinstance(error, NonStaticInputError) and unknown_inputs.intersection(
                static
            )
            if not awaits_data:
                return str(error).removeprefix(f"{op_label(operation)}: ")
        except ModelError:
            if not unknown_inputs.difference(self.shape_inputs):
                raise
        return None


def _contradicts_declared_shape(tensor: Tensor, shape: Shape) -> bool:
    """Return whether an inferred shape shows that the file is damaged.

    Converters leave placeholders for dynamic sizes, so the batch axis, dynamic axes, a different
    rank and a declared shape of one element prove nothing.
    """
    if len(tensor.shape) != len(shape) or tensor.size <= 1:
        return False
    declared = tensor.shape
    # The signature is the declared shape with -1 for each dynamic dimension.
    if tensor.signature and len(tensor.signature) == len(shape):
        declared = tensor.signature
    sizes = zip(declared[1:], shape[1:], strict=True)
    return any(size not in (_DYNAMIC_SIZE, inferred) for size, inferred in sizes)


def _find_tensor_problem(graph: Graph, index: int) -> str | None:
    """Return why the tensor cannot be computed with, or None if it can."""
    tensor = graph.tensors[index]
    problem = tensor.unreadable
    producer = graph.producers.get(index)
    is_constant = tensor.data is not None or (producer and get_op_def(producer).is_a(Densify))
    if tensor.quantization and tensor.quantization.scale.size > 1 and not is_constant:
        problem = "is quantized per channel but is not a constant"
    return f"{graph.describe(index)} {problem}" if problem else None


def _find_operation_problem(graph: Graph, operation: Operation) -> str | None:
    """Return why the operator or one of its tensors is unsupported, or None."""
    rule = find_op_def(operation)
    if not rule:
        if operation.kind != "CUSTOM":
            return f"the operator {operation.kind} is not supported"
        if str(operation.options.get("code")).startswith(("ethos-u", "edgetpu")):
            return "the model was compiled for an NPU; train the file from before that step"
        return "this custom operator is not supported; --loss-at attaches the loss before it"
    if rule.is_a(ControlFlowOp):
        return None
    for index in (*operation.inputs, *operation.outputs):
        if index != OMITTED and (problem := _find_tensor_problem(graph, index)):
            return problem
    return None


def _find_shape_inputs(graph: Graph) -> tuple[int, ...]:
    """Return the small graph inputs whose values decide a shape, unless all inputs are such."""

    def reads_input_values(operation: Operation) -> bool:
        rule = find_op_def(operation)
        return rule is not None and rule.reads_values

    shape_operands = [op.input(slot) for op in graph.operations for slot in get_op_def(op).static]
    sources = upstream_of(graph, shape_operands, reads_input_values)
    shape_inputs = tuple(
        index
        for index in graph.inputs
        if index in sources and graph.tensors[index].size <= _MAX_SHAPE_INPUT_ELEMENTS
    )
    return shape_inputs if len(shape_inputs) < len(graph.inputs) else ()
