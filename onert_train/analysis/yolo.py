"""Recognizes the forms of YOLO, which decode their own boxes.

YOLOv8 and YOLO11 output a box and class scores for each anchor, which keypoints may follow. An
end-to-end YOLO, such as YOLO26, also selects the best of those. YOLOv5 has an objectness score.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from ..circle import ultralytics
from ..compiler.bindings import Bindings
from ..compiler.lowering import lower
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.activations import Softmax
from ..graph.ops.base import Decision, ValueEffect
from ..graph.ops.detection import NMSConfig
from ..graph.ops.joining import Concatenation
from ..graph.traversal import execution_order, upstream_of
from ..kernels.arrays import Array, Shape
from ..state import ModelState
from .detectors import (
    NUM_BOX_COORDINATES,
    Detector,
    Objectness,
    find_last_computation,
    find_layers_before,
)

VALUES_PER_KEYPOINT = 3  # x, y and a score.
MAX_RELATIVE_CENTRE = 4
"""Relative box centres average about 0.5. A mean above this shows that they are in pixels."""

# The usual settings of non-maximum suppression in YOLO apps.
_NMS = NMSConfig(
    max_detections=100, score_threshold=0.005, iou_threshold=0.5, detections_per_class=100
)
# YOLO's anchors are points. Each is treated as a square with a side of this many grid cells.
_YOLO_ANCHOR_CELLS = 4
_YOLO_LEVELS = range(2, 8)  # The possible pyramid levels. Level n has the stride 2**n.
_MAX_IMAGE_CHANNELS = 4
_SELECTED_VALUES = 6  # An end-to-end output has the corners, the score and the class of each box.
_SCORE_SCALES = (1, 100)  # SSCMA's exports give scores in percent.
_ROUNDING = 0.1  # The relative error that a quantized score may have.


def match_yolo(state: ModelState) -> Detector | None:
    """Return the structure of a YOLO for boxes or poses, or None for any other model."""
    graph = state.graph
    shapes = state.report.shapes
    if len(graph.outputs) > 1 or len(shapes[graph.outputs[0]]) != 3:
        return None
    task = find_yolo_task(state)
    is_known_task = task in (None, ultralytics.BOXES_TASK, ultralytics.POSES_TASK)
    if len(shapes[graph.inputs[0]]) != 4 or not is_known_task:
        return None
    if task == ultralytics.POSES_TASK:
        return _match_dense(state, graph.outputs[0], has_keypoints=True)
    return _match_dense(state, graph.outputs[0]) or _match_end_to_end(state) or _match_v5(state)


def _match_dense(state: ModelState, tensor: int, has_keypoints: bool = False) -> Detector | None:
    """Match a tensor that concatenates decoded boxes, class probabilities and any keypoints."""
    graph = state.graph
    shapes = state.report.shapes
    concatenation = find_last_computation(graph, tensor)
    if not (concatenation and get_op_def(concatenation).is_a(Concatenation)):
        return None
    scores = concatenation.inputs[-2 if has_keypoints and len(concatenation.inputs) > 1 else -1]
    if not _is_probability(graph, scores):
        return None
    _, rows, columns = shapes[tensor]
    for num_anchors, values_per_anchor in (rows, columns), (columns, rows):
        if num_anchors not in shapes[scores]:
            continue
        anchors = _yolo_anchors(shapes[graph.inputs[0]], num_anchors)
        num_classes = math.prod(shapes[scores]) // num_anchors
        extra_values = values_per_anchor - NUM_BOX_COORDINATES - num_classes
        num_keypoints, remainder = divmod(extra_values, VALUES_PER_KEYPOINT)
        if anchors is None or remainder or extra_values < 0 or bool(extra_values) != has_keypoints:
            continue
        return Detector(
            kind="a YOLO for poses" if has_keypoints else "a YOLO",
            boxes=tensor,
            scores=scores,
            class_output=tensor,
            num_classes=num_classes,
            anchors=anchors,
            box_encoding=None,
            nms=_NMS,
            decode_operations=_yolo_decoding_operations(graph, graph.outputs[0]),
            keypoints=concatenation.inputs[-1] if has_keypoints else None,
            num_keypoints=num_keypoints,
        )
    return None


def _match_end_to_end(state: ModelState) -> Detector | None:
    """Match a model that selects the boxes with the highest scores, and needs no NMS."""
    graph = state.graph
    (output,) = graph.outputs
    _, count, values = state.report.shapes[output]
    tail = _yolo_decoding_operations(graph, output)
    if values != _SELECTED_VALUES or not any(
        get_op_def(op).decision is Decision.ARGMAX for op in tail
    ):
        return None
    for operation in sorted(tail, key=lambda operation: operation.index):
        tensor = operation.outputs[0]
        is_joined = get_op_def(operation).is_a(Concatenation)
        is_candidate = is_joined and len(state.report.shapes[tensor]) == 3
        if is_candidate and (dense := _match_dense(state, tensor)):
            nms = NMSConfig(count, _NMS.score_threshold, iou_threshold=1)
            return dense._replace(
                kind="an end-to-end YOLO", class_output=output, nms=nms, is_end_to_end=True
            )
    return None


def _match_v5(state: ModelState) -> Detector | None:
    """Match a model with a row of box, objectness and classes for several anchors in each cell.

    Exporters spell the decoding in many ways, so the anchors are read off its result for logits of
    0, which is each anchor's own box.
    """
    graph = state.graph
    shapes = state.report.shapes
    (output,) = graph.outputs
    _, num_anchors, values = shapes[output]
    decoding = _yolo_decoding_operations(graph, output)
    heads = [op.outputs[0] for op in find_layers_before(graph, [output], decoding)]
    fits = all(len(shapes[head]) == 4 and shapes[head][3] % values == 0 for head in heads)
    total = sum(math.prod(shapes[head]) for head in heads)
    if values <= NUM_BOX_COORDINATES + 1 or not fits or total != num_anchors * values:
        return None
    rows = _decode_zeros(state, heads)
    if rows is None:
        return None
    scores = 2 * rows[:, NUM_BOX_COORDINATES:]
    scale = next((s for s in _SCORE_SCALES if np.allclose(scores, s, _ROUNDING, 0)), None)
    if scale is None or (rows[:, 2:4] <= 0).any():
        return None
    boxes = rows[:, [1, 0, 3, 2]]
    if boxes[:, :2].mean() > MAX_RELATIVE_CENTRE:
        boxes = boxes / np.tile(get_image_size(shapes[graph.inputs[0]]), 2)

    objectness = Objectness([], [], np.zeros((num_anchors, 2)), scale)
    start = 0
    while heads:
        # The first cell's centre shows which feature map comes next.
        head = min(heads, key=lambda head: abs(0.5 / shapes[head][2] - boxes[start, 1]))
        heads.remove(head)
        _, height, width, channels = shapes[head]
        positions = start + np.arange(height * width * channels // values)
        if abs(boxes[start + 1, 1] - boxes[start, 1]) > 0.5 / width:  # The cells vary fastest.
            by_cell = positions.reshape(-1, height * width).T
        else:
            by_cell = positions.reshape(height * width, -1)
        centres = _grid_anchors(height, width)[:, None, :2]
        if (abs(boxes[by_cell, :2] - centres) > 0.5 / min(height, width)).any():
            return None
        boxes[by_cell, :2] = centres
        objectness.heads.append(head)
        objectness.anchor_indices.append(by_cell.ravel())
        objectness.cell_sizes[positions] = 1 / height, 1 / width
        start += len(positions)
    return Detector(
        kind="a YOLO with objectness",
        boxes=output,
        scores=output,
        class_output=output,
        num_classes=values - NUM_BOX_COORDINATES - 1,
        anchors=boxes.astype(np.float32),
        box_encoding=None,
        nms=_NMS,
        decode_operations=decoding,
        objectness=objectness,
    )


def _decode_zeros(state: ModelState, heads: Sequence[int]) -> Array | None:
    """Return the rows of the model's output if its heads give 0, by constant folding."""
    graph = state.graph
    tail = upstream_of(graph, graph.outputs, ends=heads)
    needed = [
        op for op in execution_order(graph) if tail.difference(heads).intersection(op.outputs)
    ]
    operations = tuple(replace(op, index=index) for index, op in enumerate(needed))
    zeros = {head: np.zeros(state.report.shapes[head], np.float32) for head in heads}
    decoder = Graph(graph.tensors, operations, tuple(heads), graph.outputs)
    if not tail.isdisjoint(graph.inputs):
        return None
    (result,) = lower(decoder, graph.outputs, Bindings(fixed_inputs=zeros)).outputs
    return result.array.reshape(result.shape[1:]) if result.is_constant else None


def get_image_size(image_shape: Shape) -> Shape:
    is_channels_last = image_shape[3] <= _MAX_IMAGE_CHANNELS
    return image_shape[1:3] if is_channels_last else image_shape[2:]


def find_yolo_task(state: ModelState) -> str | None:
    """Return the task of a model from Ultralytics, such as "pose", or None if it shows none.

    Without the appended metadata, a YOLO for poses, oriented boxes or masks shows in its output:
    further values follow each anchor's box and class probabilities.
    """
    if task := state.description.ultralytics_task:
        return task
    graph = state.graph
    shapes = state.report.shapes
    if len(graph.inputs) != 1 or len(shapes.get(graph.inputs[0], ())) != 4:
        return None
    for output in graph.outputs:
        joining = find_last_computation(graph, output)
        if not (joining and get_op_def(joining).is_a(Concatenation) and len(joining.inputs) > 2):
            continue
        *boxes, scores, extra = parts = joining.inputs
        if not (all(len(shapes.get(i, ())) == 3 for i in parts) and _is_probability(graph, scores)):
            continue
        has_boxes = sum(shapes[index][1] for index in boxes) == NUM_BOX_COORDINATES
        if has_boxes and _yolo_anchors(shapes[graph.inputs[0]], shapes[extra][2]) is not None:
            if len(graph.outputs) > 1:
                return ultralytics.MASKS_TASK
            is_angle = shapes[extra][1] == 1
            return ultralytics.ORIENTED_BOXES_TASK if is_angle else ultralytics.POSES_TASK
    return None


def _is_probability(graph: Graph, tensor: int) -> bool:
    activation = find_last_computation(graph, tensor)
    return activation is not None and get_op_def(activation).effect is ValueEffect.TO_PROBABILITIES


def _yolo_anchors(image_shape: Shape, num_anchors: int) -> Array | None:
    """Return the anchors of a feature pyramid with `num_anchors` cells, or None if none has."""
    height, width = get_image_size(image_shape)
    for finest, coarsest in combinations(_YOLO_LEVELS, 2):
        strides = [2**level for level in range(finest, coarsest + 1)]
        grids = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]
        if sum(rows * columns for rows, columns in grids) == num_anchors:
            return np.concatenate([_grid_anchors(*grid) for grid in grids], dtype=np.float32)
    return None


def _grid_anchors(rows: int, columns: int) -> Array:
    """Return a normalized (y, x, height, width) for each cell of one feature map."""
    centres = np.argwhere(np.ones((rows, columns))) + 0.5
    sizes = np.full((rows * columns, 2), _YOLO_ANCHOR_CELLS)
    return np.asarray(np.hstack([centres, sizes]) / (rows, columns, rows, columns))


def _yolo_decoding_operations(graph: Graph, output: int) -> list[Operation]:
    """Return the operators between a YOLO's heads and its output.

    These include a layer that reads a Softmax: it only takes the mean of a distribution over box
    distances (YOLO's DFL layer), so its weights are not learned.
    """

    def is_decoding(operation: Operation) -> bool:
        if not get_op_def(operation).has_weights:
            return True
        sources = (find_last_computation(graph, index) for index in operation.inputs[:2])
        return any(source and get_op_def(source).build is Softmax for source in sources)

    producers = (graph.producers.get(index) for index in upstream_of(graph, [output], is_decoding))
    return [operation for operation in producers if operation and is_decoding(operation)]
