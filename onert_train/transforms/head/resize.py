"""Adapts the tensors and operators after a head to a new number of classes.

This changes tensor shapes, the target shapes of Reshapes, and the bounds of slices and splits.
Dynamic sizes (-1) stay dynamic. A tensor's `signature` is its shape with -1 on those axes.

The head is the last layer, and the tail is the operators after it. The tracker's `layouts` say, by
tensor index, where the class scores lie: on `axis`, from `start` on, `repeats` times in a row.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...analysis.class_axis import ClassAxisTracker
from ...errors import SettingsError
from ...graph.ir import OMITTED, Operation, Tensor
from ...graph.ops import get_op_def, op_label
from ...graph.ops.base import ValueEffect, replace_axis
from ...graph.ops.joining import Concatenation, Pack
from ...graph.ops.logic import Cast
from ...graph.ops.slicing import Slice, SplitV
from ...graph.ops.views import Reshape
from ...kernels.arrays import Shape
from ..graph_editor import GraphEditor, has_single_consumer

_DYNAMIC_SIZE = -1
_RESHAPE_SHAPE_SLOT = 1
_SPLIT_SIZES_SLOT = 1
_SLICE_BEGIN_SLOT = 1
_SLICE_END_SLOT = 2  # Some slices have a size here instead of an end.


def resize_class_axis(editor: GraphEditor, tracker: ClassAxisTracker, num_classes: int) -> None:
    """Resize every tensor that holds class scores, and update the constants that set its shape."""
    for index, layout in tracker.layouts.items():
        tensor = editor.graph.tensors[index]
        shape = tracker.resized_shape(index, num_classes)
        dynamic_shape = list(tensor.signature or ())
        if len(dynamic_shape) == len(shape):
            dynamic_shape[layout.axis] = shape[layout.axis]
        editor.tensors[index] = replace(tensor, shape=shape, signature=tuple(dynamic_shape) or None)
    for operation in tracker.tail:
        output = operation.outputs[0]
        if get_op_def(operation).is_a(Reshape) and output in tracker.layouts:
            axis = tracker.layouts[output].axis
            size = tracker.resized_shape(output, num_classes)[axis]
            resize_reshape(editor, operation, tracker.shapes, axis, size)
        elif (source := tracker.class_input(operation)) is not None:
            _shift_slice_bounds(editor, tracker, operation, source, num_classes)


def set_shape_input(
    editor: GraphEditor,
    operation: Operation,
    shape_slot: int,
    shapes: Mapping[int, Shape],
    axis: int,
    size: int,
) -> None:
    """Set element `axis` of the output shape that the operator reads at `shape_slot` to `size`.

    Converters often assemble that shape at run time, from constants and other tensors' shapes, so
    the element is traced back to its constant. `shapes` are the shapes before the edit.
    """
    graph = editor.graph
    # The element is at `position` in the tensor that `reader` reads at `slot`.
    reader = operation
    slot = shape_slot
    position = axis
    is_shared = False
    while producer := graph.producers.get(reader.inputs[slot]):
        if not has_single_consumer(graph, reader.inputs[slot]):
            is_shared = True
        reader = producer
        slot = 0
        op_def = get_op_def(producer)
        if op_def.is_a(Concatenation) or op_def.is_a(Pack):
            while position >= (length := math.prod(shapes[producer.inputs[slot]])):
                position -= length
                slot += 1
        elif not (op_def.effect is ValueEffect.RESHAPE or op_def.is_a(Cast)):
            return  # The size derives from a shape, so it may adapt by itself. The caller checks.
    constant = graph.tensors[reader.inputs[slot]]
    if constant.data is None or position >= constant.size:
        return
    if constant.data.flat[position] == _DYNAMIC_SIZE:
        return
    if is_shared:  # Other operators need the old sizes, so this one gets a constant instead.
        shape = _make_shape_constant(editor, operation, shapes, axis, size)
        editor.set_constant_input(operation, shape_slot, shape)
    else:
        sizes = constant.data.copy()
        sizes.flat[position] = size
        editor.set_constant_input(reader, slot, replace(constant, data=sizes))


def resize_reshape(
    editor: GraphEditor, reshape: Operation, shapes: Mapping[int, Shape], axis: int, size: int
) -> None:
    """Set one size of a Reshape's target shape, which may be an input, an option or both."""
    if reshape.input(_RESHAPE_SHAPE_SLOT) != OMITTED:
        set_shape_input(editor, reshape, _RESHAPE_SHAPE_SLOT, shapes, axis, size)
    sizes = tuple(reshape.options.get("new_shape") or ())
    if axis < len(sizes) and sizes[axis] != _DYNAMIC_SIZE:
        options = {**reshape.options, "new_shape": replace_axis(sizes, axis, size)}
        editor.operations[reshape.index] = replace(editor.latest_version(reshape), options=options)


def _make_shape_constant(
    editor: GraphEditor, operation: Operation, shapes: Mapping[int, Shape], axis: int, size: int
) -> Tensor:
    """Return a constant with the operator's new output shape. Only one size can be dynamic."""
    output = editor.graph.tensors[operation.outputs[0]]
    shape = shapes[operation.outputs[0]]
    if output.signature and len(output.signature) == len(shape):
        shape = output.signature
    sizes = np.array(replace_axis(shape, axis, size), np.int32)
    if np.count_nonzero(sizes == _DYNAMIC_SIZE) > 1:
        raise SettingsError(
            f"--num-classes cannot follow the classes through {op_label(operation)}: it has "
            "several "
            "dynamic sizes, and shares their computation with other operators"
        )
    return Tensor(f"{output.name}/shape", sizes.shape, sizes.dtype, sizes)


def _shift_slice_bounds(
    editor: GraphEditor,
    tracker: ClassAxisTracker,
    operation: Operation,
    source: int,
    num_classes: int,
) -> None:
    """If the operator slices or splits the class axis, move the bounds that follow the scores."""
    layout = tracker.layouts[source]
    growth = layout.repeats * (num_classes - tracker.num_classes)

    def shift(bound: int) -> int:
        return bound + growth if bound > layout.start else bound

    def update_constant(slot: int, position: int | slice, values: object) -> None:
        tensor = editor.graph.tensors[operation.inputs[slot]]
        old_data = tracker.constant_input(operation, slot)
        data = old_data.copy()
        data[position] = values
        if not np.array_equal(data, old_data):
            updated = replace(tensor, data=data.reshape(tensor.shape))
            editor.set_constant_input(operation, slot, updated)

    spans = [(shift(start), shift(stop)) for start, stop in tracker.slice_spans(operation, source)]
    if not spans:
        return
    op_def = get_op_def(operation)
    if op_def.is_a(SplitV):
        update_constant(_SPLIT_SIZES_SLOT, slice(None), [stop - start for start, stop in spans])
    elif layout.axis < len(tracker.constant_input(operation, _SLICE_BEGIN_SLOT)):
        start, stop = spans[0]
        takes_size = op_def.is_a(Slice) or operation.options.get("offset")
        update_constant(_SLICE_BEGIN_SLOT, layout.axis, start)
        update_constant(_SLICE_END_SLOT, layout.axis, stop - start if takes_size else stop)
