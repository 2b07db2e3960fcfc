"""`--input-size`: rebuilds an image model for another height and width."""

from dataclasses import replace

import numpy as np

from ...analysis.model_info import find_detector
from ...circle import ultralytics
from ...circle.attachments import read_attachments
from ...circle.metadata_writer import build_resized_metadata
from ...circle.writer import write_model
from ...compiler.graph_check import check_graph
from ...errors import ModelError, SettingsError
from ...graph.ir import OMITTED, Graph, Operation, Tensor, format_shape
from ...graph.ops import get_op_def, op_label
from ...graph.ops.grids import find_levels, resize_anchors
from ...graph.ops.pooling import Pool
from ...graph.ops.resizing_rules import Extent, ResizedGraph
from ...graph.storage import quantization_for_values, real_values, with_values
from ...graph.traversal import execution_order
from ...kernels.arrays import Array, Shape
from ...state import ModelState
from ..export import reload_model
from ..graph_editor import GraphEditor
from .editing import (
    fold_shape_operators,
    get_stored_constant,
    reload_with_graph,
    set_constant,
    with_ints,
    with_shape,
)

_IMAGE_CHANNELS = (1, 3, 4)


def find_image_axes(shape: Shape) -> tuple[int, int] | None:
    """Return the axes of an input's height and width, or None if it is no image."""
    if len(shape) == 4 and shape[3] in _IMAGE_CHANNELS:
        return 1, 2
    if len(shape) == 4 and shape[1] in _IMAGE_CHANNELS:
        return 2, 3
    return None


def get_input_size(state: ModelState) -> Shape | None:
    """Return the height and width of the model's first image input, if it has one."""
    return _find_input_size(state.graph)


def _find_input_size(graph: Graph) -> Shape | None:
    for index in graph.inputs:
        shape = graph.tensors[index].shape
        if axes := find_image_axes(shape):
            return tuple(shape[axis] for axis in axes)
    return None


def with_input_size(state: ModelState, size: Shape) -> ModelState:
    """Return a new file of the model whose image inputs have this height and width."""
    old_size = get_input_size(state)
    if old_size is None:
        shapes = " and ".join(
            format_shape(state.graph.tensors[i].shape) for i in state.graph.inputs
        )
        raise SettingsError(f"--input-size needs an image input, but {state.name} takes {shapes}")
    if len(state.file.subgraphs) > 1:
        raise ModelError(f"--input-size cannot change {state.name}, which has several subgraphs")
    state.require_runnable(state.graph.outputs)
    state = fold_shape_operators(state)
    graph = state.graph
    resized = ResizedGraph(graph, state.report.shapes, list(map(Extent, old_size, size)))
    editor = GraphEditor(graph)
    for index in graph.inputs:
        _resize_input(resized, editor, index)
    is_dynamic = any(graph.tensors[index].dynamic_axes for index in graph.inputs)
    try:
        if is_dynamic:
            result = fold_shape_operators(reload_with_graph(state, _infer_shapes(editor.build())))
        else:
            for operation in execution_order(graph):
                _resize_operation(resized, editor, operation)
            result = reload_with_graph(state, editor.build())
    except ModelError as error:
        raise ModelError(
            f"{state.name} cannot take an input of {size[0]}x{size[1]}. {error}"
        ) from None
    anchors = None if is_dynamic else _resize_stored_anchors(state, resized)
    return _resize_metadata(result, size, anchors)


def resize_graph(graph: Graph, size: Shape) -> Graph:
    """Return a graph for another image size, in which all tensors keep their indices.

    Unlike `with_input_size`, it leaves the metadata alone, and the result is not for saving.
    """
    shapes = check_graph(graph).shapes
    resized = ResizedGraph(graph, shapes, list(map(Extent, _find_input_size(graph) or (), size)))
    editor = GraphEditor(graph)
    for index in graph.inputs:
        _resize_input(resized, editor, index)
    for operation in execution_order(graph):
        _resize_operation(resized, editor, operation)
    return editor.build()


def _resize_input(resized: ResizedGraph, editor: GraphEditor, index: int) -> None:
    """Give an input the new size, if it is an image of the old size."""
    shape = list(resized.old_shapes[index])
    axes = find_image_axes(tuple(shape))
    if axes and [shape[axis] for axis in axes] == [extent.old for extent in resized.size]:
        for axis, extent in zip(axes, resized.size, strict=True):
            shape[axis] = extent.new
        resized.new_shapes[index] = tuple(shape)
        editor.tensors[index] = with_shape(resized.graph.tensors[index], tuple(shape))


def _infer_shapes(graph: Graph) -> Graph:
    """Return a graph with the activation shapes that its inputs and constants imply."""
    cleared = {i: replace(graph.tensors[i], shape=(), signature=None) for i in graph.producers}
    shapes = check_graph(graph.with_edits(cleared)).shapes
    return graph.with_edits({i: with_shape(graph.tensors[i], shapes[i]) for i in graph.producers})


def _resize_operation(resized: ResizedGraph, editor: GraphEditor, operation: Operation) -> None:
    """Apply an operator's resize rule, and infer the new shapes of its outputs."""
    graph = resized.graph
    op_def = get_op_def(operation)
    inputs = [index for index in operation.inputs if index != OMITTED]
    if not resized.coordinates.isdisjoint(inputs):
        resized.coordinates.update(operation.outputs)
    has_changed_input = any(map(resized.list_changed_axes, inputs))
    # A resize must follow even if its input is the same, as after a global pooling.
    if op_def.resize and (has_changed_input or op_def.static):
        op_def.resize(resized, operation)
    operands = {}
    for slot, index in enumerate(operation.inputs):
        if (operation.index, slot) in resized.constants:
            old = get_stored_constant(graph, operation, slot)
            operands[slot] = _with_new_values(old, resized.constants[operation.index, slot])
            if not np.array_equal(real_values(operands[slot]), real_values(old)):
                set_constant(editor, operation, slot, operands[slot])
        elif index != OMITTED:
            operands[slot] = with_shape(graph.tensors[index], resized.new_shapes[index])
    if operation.index in resized.options:
        editor.operations[operation.index] = resized.with_new_options(
            editor.latest_version(operation)
        )

    shapes = _infer_outputs(graph, editor.latest_version(operation), operands)
    for index, shape in zip(operation.outputs, shapes, strict=True):
        if 0 in shape:
            raise ModelError(f"{op_label(operation)}: its input is too small")
        resized.new_shapes[index] = shape
        if graph.tensors[index].shape:
            editor.tensors[index] = with_shape(graph.tensors[index], shape)
    if len(shapes[0]) == 4 and (op_def.layer_slots or op_def.is_a(Pool)):
        resized.record_feature_size(operation.outputs[0])


def _with_new_values(tensor: Tensor, values: Array) -> Tensor:
    if not tensor.is_real:
        return with_ints(tensor, values)
    tensor = replace(tensor, shape=values.shape, signature=None)
    quantization = quantization_for_values(tensor, values) if tensor.quantization else None
    return with_values(tensor, values, quantization)


def _infer_outputs(graph: Graph, operation: Operation, operands: dict[int, Tensor]) -> list[Shape]:
    """Return an operator's output shapes for these inputs, by checking it in a graph of its own."""
    outputs = [replace(graph.tensors[i], shape=(), signature=None) for i in operation.outputs]
    positions = {slot: position for position, slot in enumerate(operands)}
    alone = replace(
        operation,
        inputs=tuple(positions.get(slot, OMITTED) for slot in range(len(operation.inputs))),
        outputs=tuple(range(len(operands), len(operands) + len(outputs))),
    )
    tensors = list(operands.values())
    inputs = tuple(i for i, tensor in enumerate(tensors) if tensor.data is None)
    report = check_graph(Graph((*tensors, *outputs), (alone,), inputs, alone.outputs))
    if problem := report.unsupported.get(alone):
        raise ModelError(f"{op_label(operation)}: {problem}")
    return [report.shapes[index] for index in alone.outputs]


def _resize_stored_anchors(state: ModelState, resized: ResizedGraph) -> Array | None:
    """Return the new anchors of a detector that has them in its metadata."""
    detector = find_detector(state)
    if not (detector and state.description.anchor_config):
        return None
    levels = find_levels(resized, resized.get_extents(detector.boxes)[1])
    if levels is None:
        raise ModelError(f"the anchors of {state.name} are not a grid for each feature map")
    return resize_anchors(detector.anchors, levels, resized.size)


def _resize_metadata(state: ModelState, size: Shape, anchors: Array | None) -> ModelState:
    """Return the model with the new size and anchors in its metadata."""
    entries = build_resized_metadata(state.file, size, anchors)
    files = ultralytics.replace_image_size(read_attachments(state.file.data), size)
    if not (entries or files):
        return state
    return reload_model(state, write_model(state.file, state.file.subgraphs, entries, files))
