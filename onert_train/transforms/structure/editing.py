"""Graph edits that change shapes, and writing such a graph as a new, compact file."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...circle.compaction import compact
from ...circle.writer import write_model
from ...compiler.graph_check import check_graph
from ...graph.ir import OMITTED, Graph, Operation, Tensor
from ...graph.ops import get_op_def
from ...graph.ops.base import ValueEffect, find_stored_tensor
from ...graph.ops.views import Reshape
from ...graph.storage import real_values
from ...graph.traversal import upstream_of
from ...kernels.arrays import Array, Shape
from ...state import ModelState
from ..export import reload_as_saved, reload_model, serialize_model
from ..graph_editor import GraphEditor, decoding_chain, float_constant, has_single_consumer

_DYNAMIC = -1


def with_shape(tensor: Tensor, shape: Shape) -> Tensor:
    """Return a tensor with another shape. A dynamic batch axis stays dynamic."""
    if tensor.shape == shape and not tensor.dynamic_axes:
        return tensor
    has_dynamic_batch = bool(shape) and (tensor.signature or ())[:1] == (_DYNAMIC,)
    return replace(
        tensor, shape=shape, signature=(_DYNAMIC, *shape[1:]) if has_dynamic_batch else None
    )


def with_ints(tensor: Tensor, values: Array) -> Tensor:
    """Return an integer constant with other values."""
    data = np.asarray(values, tensor.dtype)
    return replace(tensor, shape=data.shape, data=data, signature=None)


def set_constant(editor: GraphEditor, operation: Operation, slot: int, tensor: Tensor) -> None:
    """Replace the stored constant behind an input. Its other readers keep the old one."""
    graph = editor.graph
    chain = decoding_chain(graph, operation.inputs[slot])
    if has_single_consumer(graph, chain[0]):
        editor.tensors[chain[-1]] = tensor
        for index in chain[:-1]:
            editor.tensors[index] = with_shape(graph.tensors[index], tensor.shape)
    else:
        name = f"{tensor.name}/{operation.index}_{slot}"
        copy = (
            float_constant(name, real_values(tensor)) if chain[1:] else replace(tensor, name=name)
        )
        editor.set_input(operation, slot, editor.add_tensor(copy))
    latest = editor.latest_version(operation)
    if get_op_def(operation).is_a(Reshape) and slot == 1 and latest.options.get("new_shape"):
        options = {**latest.options, "new_shape": tuple(real_values(tensor).tolist())}
        editor.operations[operation.index] = replace(latest, options=options)


def get_stored_constant(graph: Graph, operation: Operation, slot: int) -> Tensor:
    return graph.tensors[find_stored_tensor(graph, operation.inputs[slot])]


def reload_compacted(state: ModelState) -> ModelState:
    """Write the model, without what it no longer uses, and read it back."""
    return reload_model(state, [compact(b"".join(serialize_model(state)))])


def reload_with_graph(state: ModelState, graph: Graph) -> ModelState:
    """Return a new, compact file of the model, for a graph that has the same operators."""
    return reload_compacted(replace(state, graph=graph, report=check_graph(graph)))


def reload_with_main_subgraph(state: ModelState, graph: Graph) -> ModelState:
    """Return a new, compact file of an unedited model, with any graph as its first subgraph."""
    chunks = write_model(state.file, [graph, *state.file.subgraphs[1:]])
    return reload_model(state, [compact(b"".join(chunks))])


def remove_dead_operations(graph: Graph) -> Graph:
    """Return a subgraph without the operators whose results nothing needs."""
    # An operator without results, such as an assignment to a variable, runs for its effect.
    effects = [index for op in graph.operations if not op.outputs for index in op.inputs]
    needed = upstream_of(graph, [*graph.outputs, *effects])
    live = (op for op in graph.operations if not op.outputs or needed.intersection(op.outputs))
    return replace(graph, operations=tuple(live))


def fold_shape_operators(state: ModelState, keeps_dynamic_batch: bool = True) -> ModelState:
    """Return a new file of the model in which all shapes are constants, and declared as they are.

    Keras computes the target of a Reshape with a few operators, which no NPU runs.
    """
    state = reload_as_saved(state)
    graph, report = state.file.subgraphs[0], state.report
    if len(state.file.subgraphs) > 1 or any(graph.tensors[i].dynamic_axes for i in graph.inputs):
        return state
    editor = GraphEditor(graph)
    for operation in graph.operations:
        for slot, values in _find_static_inputs(state, operation).items():
            is_reshape = get_op_def(operation).is_a(Reshape)
            signature = graph.tensors[operation.outputs[0]].signature or ()
            if is_reshape and keeps_dynamic_batch and signature[:1] == (_DYNAMIC,):
                values = np.array([_DYNAMIC, *values[1:]], values.dtype)
            elif not is_reshape:
                keeps_dynamic_batch = False  # The constant may hold the batch size.
            constant = Tensor(f"shape/{operation.index}_{slot}", values.shape, values.dtype, values)
            editor.set_input(operation, slot, editor.add_tensor(constant))
    for index in *graph.inputs, *graph.producers:
        tensor = graph.tensors[index]
        if not keeps_dynamic_batch and tensor.signature:
            tensor = replace(tensor, signature=None)
        if tensor.shape:  # Some runtimes need an undeclared shape to stay so.
            editor.tensors[index] = with_shape(tensor, report.shapes[index])
    return reload_with_main_subgraph(state, remove_dead_operations(editor.build()))


def _find_static_inputs(state: ModelState, operation: Operation) -> Mapping[int, Array]:
    """Return, by slot, the values of the inputs that should be constants but are not."""
    graph, report = state.graph, state.report
    if any(index in report.static_values for index in operation.outputs):
        return {}
    op_def = get_op_def(operation)
    if op_def.effect is ValueEffect.RESHAPE and op_def.is_a(Reshape):
        index = operation.input(1)
        has_constant = index != OMITTED and graph.tensors[index].data is not None
        is_known = index in report.static_values or index == OMITTED or has_constant
        if is_known and not (has_constant and len(graph.tensors[index].shape) == 1):
            return {1: np.array(report.shapes[operation.outputs[0]], np.int32)}
    return {
        slot: report.static_values[index].astype(graph.tensors[index].dtype)
        for slot, index in enumerate(operation.inputs)
        if index in report.static_values
    }
