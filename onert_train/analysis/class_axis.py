"""Tracks where the class scores lie in each tensor between a head and the model's outputs.

The operators after a head may transpose, reshape, concatenate or slice its output. To change the
number of classes, one must know which part of which axis holds them in each of those tensors.

A head is a last layer, which computes class scores, and the tail is the operators after it.
Tensors are given by index.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..errors import SettingsError
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def, op_label
from ..graph.ops.base import Decision, ValueEffect
from ..graph.ops.joining import Concatenation
from ..graph.ops.slicing import Slice, SplitV, StridedSlice, Transpose
from ..kernels.arrays import Array, Shape

CLASS_INDEX_DECISIONS = (Decision.ARGMAX, Decision.ARGMIN, Decision.DETECTIONS)
"""The kinds of operator that turn class scores into class indices. DETECTIONS is an NMS."""


class ClassLayout(NamedTuple):
    """The location of the class scores in a tensor."""

    axis: int
    repeats: int = 1  # The number of consecutive sets of all classes: one set per anchor.
    start: int = 0  # The index of the first score on `axis`.


class ClassAxisTracker:
    """Propagates the layout of the class scores from `heads` through the operators in `tail`.

    `layouts` maps each tensor that holds class scores to their layout. The constructor raises
    `SettingsError` if an operator rearranges the scores in a way that cannot be tracked.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[int, Shape],
        num_classes: int,
        heads: Sequence[Operation],
        tail: Sequence[Operation],
    ) -> None:
        self._graph = graph
        self.shapes = shapes
        self.num_classes = num_classes
        self.tail = tail
        self.layouts: dict[int, ClassLayout] = {}
        for head in heads:
            shape = shapes[head.outputs[0]]
            self.layouts[head.outputs[0]] = ClassLayout(len(shape) - 1, shape[-1] // num_classes)
        for operation in tail:
            source = self.class_input(operation)
            if source is not None:
                self.layouts |= self._output_layouts(operation, source)

    def class_input(self, operation: Operation) -> int | None:
        """Return the first input from which the operator reads class scores, if there is one."""
        if not get_op_def(operation).reads_values:
            return None
        return next((index for index in operation.inputs if index in self.layouts), None)

    def resized_shape(self, index: int, num_classes: int) -> Shape:
        """Return the shape that a tracked tensor would have with `num_classes` classes."""
        layout = self.layouts[index]
        shape = list(self.shapes[index])
        shape[layout.axis] += layout.repeats * (num_classes - self.num_classes)
        return tuple(shape)

    def constant_input(self, operation: Operation, slot: int) -> Array:
        """Return the flattened values of an input that must be constant, such as a permutation."""
        data = self._graph.tensors[operation.inputs[slot]].data
        if data is None:
            raise untrackable_error(operation)
        return data.reshape(-1)

    def slice_spans(self, operation: Operation, source: int) -> list[tuple[int, int]]:
        """Return the (start, stop) that each output takes from the class axis of input `source`.

        The list is empty unless the operator is a slice or split that may cut that axis.
        """
        op_def = get_op_def(operation)
        shape = self.shapes[source]
        axis = self.layouts[source].axis
        output_shapes = [self.shapes[index] for index in operation.outputs]
        # Input 2 of a SplitV is its axis, and input 1 of a slice is where it begins.
        if op_def.is_a(SplitV) and self.constant_input(operation, 2)[0] % len(shape) == axis:
            sizes = (output_shape[axis] for output_shape in output_shapes)
            return list(pairwise(accumulate(sizes, initial=0)))
        if not (op_def.is_a(Slice) or op_def.is_a(StridedSlice)):
            return []
        if len(output_shapes[0]) != len(shape) or operation.options.get("ellipsis_mask"):
            return []
        begin = self.constant_input(operation, 1)
        ignores_begin = axis >= len(begin) or (operation.options.get("begin_mask", 0) >> axis) & 1
        start = 0 if ignores_begin else int(begin[axis]) % shape[axis]
        return [(start, start + output_shapes[0][axis])]

    def _output_layouts(self, operation: Operation, source: int) -> dict[int, ClassLayout]:
        """Return the layout of each output that holds the class scores of input `source`."""
        op_def = get_op_def(operation)
        layout = self.layouts[source]
        output = operation.outputs[0]
        rank = len(self.shapes[output])
        if op_def.decision in CLASS_INDEX_DECISIONS:
            return {}
        if op_def.is_a(Transpose):
            permutation = self.constant_input(operation, 1) % rank
            return {output: layout._replace(axis=int(np.argmax(permutation == layout.axis)))}
        if op_def.is_a(Concatenation) and operation.options.get("axis", 0) % rank == layout.axis:
            preceding = operation.inputs[: operation.inputs.index(source)]
            start = layout.start + sum(self.shapes[index][layout.axis] for index in preceding)
            repeats = sum(self.layouts[i].repeats for i in operation.inputs if i in self.layouts)
            return {output: ClassLayout(layout.axis, repeats, start)}
        if spans := self.slice_spans(operation, source):
            return self._layouts_after_slicing(operation, layout, spans)
        return {output: self._infer_layout_from_shapes(operation, source)}

    def _layouts_after_slicing(
        self, operation: Operation, layout: ClassLayout, spans: Sequence[tuple[int, int]]
    ) -> dict[int, ClassLayout]:
        """Return the layout of the output that receives the scores, which must stay together."""
        scores_stop = layout.start + layout.repeats * self.num_classes
        layouts = {}
        for output, (start, stop) in zip(operation.outputs, spans, strict=True):
            if layout.start < start < scores_stop or layout.start < stop < scores_stop:
                raise untrackable_error(operation)
            if start <= layout.start < stop:
                layouts[output] = layout._replace(start=layout.start - start)
        return layouts

    def _infer_layout_from_shapes(self, operation: Operation, source: int) -> ClassLayout:
        """Return the output's layout, by looking for an axis with the size of the class axis.

        After a reshape, that axis must also have as many elements after it as before. With A
        anchors and C classes, its size may then be C too: [N,H,W,A*C] -> [N,H*W*A,C].
        """
        layout = self.layouts[source]
        input_shape = self.shapes[source]
        output_shape = self.shapes[operation.outputs[0]]
        axis_size = input_shape[layout.axis]
        if get_op_def(operation).effect is ValueEffect.RESHAPE:
            elements_after = math.prod(input_shape[layout.axis + 1 :])
            # The sizes that the class axis may now have, each with its number of sets of classes.
            repeats_by_size = {axis_size: layout.repeats}
            if axis_size == layout.repeats * self.num_classes:
                repeats_by_size[self.num_classes] = 1  # The anchors may move to another axis.
            for axis, size in reversed(list(enumerate(output_shape))):
                if (
                    size in repeats_by_size
                    and math.prod(output_shape[axis + 1 :]) == elements_after
                ):
                    if axis == 0 and layout.axis > 0 and len(output_shape) > 1:
                        # A single class was squeezed away, and only the batch axis matches.
                        raise untrackable_error(operation)
                    return ClassLayout(axis, repeats_by_size[size], layout.start)
        candidates = [axis for axis, size in enumerate(output_shape) if size == axis_size]
        if not candidates:
            raise untrackable_error(operation)
        if len(input_shape) == len(output_shape) and layout.axis in candidates:
            return layout
        return layout._replace(axis=candidates[-1])


def untrackable_error(operation: Operation) -> SettingsError:
    """Return the error for an operator through which the class scores cannot be tracked."""
    return SettingsError(f"--num-classes cannot follow the classes through {op_label(operation)}")
