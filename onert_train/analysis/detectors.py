"""Recognizes object detectors, and finds their box and score tensors and their anchors.

Three kinds of file are recognized: an SSD that ends in TFLite's detection post-processing operator,
a MediaPipe-style detector with anchors in its metadata, and a YOLO that decodes its own boxes.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..circle import ultralytics
from ..circle.anchors import AnchorConfig
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def, op_label
from ..graph.ops.activations import Softmax
from ..graph.ops.base import Decision, ValueEffect, find_stored_tensor
from ..graph.ops.detection import NMSConfig
from ..graph.ops.joining import Concatenation
from ..graph.ops.site import Site
from ..graph.storage import real_values
from ..graph.traversal import downstream_of, execution_order, upstream_of
from ..kernels.arrays import Array, Shape
from ..state import ModelState

# Non-maximum suppression (NMS) for models that leave it to the app: MediaPipe's defaults, and the
# usual settings of YOLO apps.
_MEDIAPIPE_NMS = NMSConfig(max_detections=100, score_threshold=0.005, iou_threshold=0.3)
_YOLO_NMS = NMSConfig(
    max_detections=100, score_threshold=0.005, iou_threshold=0.5, detections_per_class=100
)
# YOLO's anchors are points. Each is treated as a square with a side of this many grid cells.
_YOLO_ANCHOR_CELLS = 4
_YOLO_LEVELS = range(2, 8)  # The possible pyramid levels. Level n has the stride 2**n.
_NUM_BOX_COORDINATES = 4
_MAX_IMAGE_CHANNELS = 4


class Detector(NamedTuple):
    """The structure of an object detector."""

    kind: str  # The kind of detector, in words for messages.
    boxes: int  # The tensor with each anchor's box.
    scores: int  # The tensor with each anchor's class scores.
    class_output: int  # The output that the class names belong to.
    num_classes: int  # The number of classes, without the background.
    anchors: Array  # One row of (y, x, height, width) per anchor, normalized to [0, 1].
    # How boxes are encoded relative to the anchors. None if they are plain (x, y, width, height).
    box_encoding: AnchorConfig | None
    nms: NMSConfig  # The NMS settings.
    num_background: int = 0  # The number of background scores that precede the class scores.
    post_process: Operation | None = None  # The operator that decodes boxes and runs NMS.
    # The operators that decode boxes. Their constants are geometry, and never train.
    decode_operations: Sequence[Operation] = ()


def find_detector(state: ModelState) -> Detector | None:
    """Return the model's detector structure, or None if it is not a detector of a known kind."""
    if len(state.graph.inputs) != 1 or state.report.list_unsupported(
        state.graph, state.graph.outputs
    ):
        return None
    return _match_ssd(state) or _match_metadata_anchors(state) or _match_yolo(state)


def find_head_and_decode_operators(graph: Graph, detector: Detector) -> tuple[list[int], list[int]]:
    """Return the indices of the detector's heads, and of its non-trainable decoding operators."""
    heads = find_last_layers(graph, detector)
    return [op.index for op in heads], [op.index for op in detector.decode_operations]


def find_last_layers(graph: Graph, detector: Detector) -> list[Operation]:
    """Return the detector's heads: the last layer on each path to its boxes or scores."""

    def is_layer(operation: Operation) -> bool:
        return get_op_def(operation).has_weights and operation not in detector.decode_operations

    upstream = upstream_of(graph, [detector.boxes, detector.scores], lambda op: not is_layer(op))
    return [
        op for op in execution_order(graph) if upstream.intersection(op.outputs) and is_layer(op)
    ]


def _match_ssd(state: ModelState) -> Detector | None:
    """Match a model with one detection post-processing operator, whose anchors are constant."""
    graph = state.graph
    candidates = [
        operation
        for operation in graph.operations
        if get_op_def(operation).decision is Decision.DETECTIONS and graph.entry_contains(operation)
    ]
    if len(candidates) != 1:
        return None
    (post_process,) = candidates
    boxes, scores, anchors = post_process.inputs[:3]
    anchor_tensor = graph.tensors[find_stored_tensor(graph, anchors)]
    if anchor_tensor.data is None:
        return None
    # A `Site` without inputs or outputs, used only to read and validate the operator's options.
    options = Site(op_label(post_process), [], post_process.options, [])
    scales = np.array([options.float_option(f"{name}_scale") for name in "yxhw"], np.float32)
    box_encoding = AnchorConfig(real_values(anchor_tensor), scales)
    num_classes = options.positive_option("num_classes")
    class_indices = post_process.outputs[1:2]
    class_outputs = downstream_of(graph, class_indices).intersection(graph.outputs)
    return Detector(
        kind="an SSD with its post-processing operator",
        boxes=boxes,
        scores=scores,
        class_output=min(class_outputs, default=scores),
        num_classes=num_classes,
        anchors=box_encoding.anchors,
        box_encoding=box_encoding,
        nms=NMSConfig.from_site(options),
        num_background=state.report.shapes[scores][-1] - num_classes,
        post_process=post_process,
    )


def _match_metadata_anchors(state: ModelState) -> Detector | None:
    """Match a model that outputs raw boxes and scores, and has its anchors in its metadata."""
    outputs = state.graph.outputs
    shapes = state.report.shapes
    if len(outputs) != 2 or any(len(shapes[index]) != 3 for index in outputs):
        return None
    box_encoding = state.description.anchor_config
    if not box_encoding:
        return None
    outputs_by_name = {state.description.io_names.get(index): index for index in outputs}
    if outputs_by_name.keys() == {"location", "score"}:
        boxes, scores = outputs_by_name["location"], outputs_by_name["score"]
    else:
        boxes, scores = outputs
    has_row_per_anchor = all(shapes[index][1] == len(box_encoding.anchors) for index in outputs)
    if not has_row_per_anchor or shapes[boxes][2] < _NUM_BOX_COORDINATES:
        return None
    return Detector(
        kind="a detector with anchors in its metadata",
        boxes=boxes,
        scores=scores,
        class_output=scores,
        num_classes=shapes[scores][2],
        anchors=box_encoding.anchors,
        box_encoding=box_encoding,
        nms=_MEDIAPIPE_NMS,
    )


def _match_yolo(state: ModelState) -> Detector | None:
    """Match a model whose only output concatenates decoded boxes and class probabilities."""
    graph = state.graph
    shapes = state.report.shapes
    output = graph.outputs[0]
    image_shape = shapes[graph.inputs[0]]
    if find_yolo_task(state) not in (None, ultralytics.BOXES_TASK):
        return None
    if len(graph.outputs) > 1 or len(shapes[output]) != 3 or len(image_shape) != 4:
        return None
    concatenation = find_last_computation(graph, output)
    if not (concatenation and get_op_def(concatenation).is_a(Concatenation)):
        return None
    scores = concatenation.inputs[-1]
    if not _is_probability(graph, scores):
        return None
    _, rows, columns = shapes[output]
    for num_anchors, values_per_anchor in (rows, columns), (columns, rows):
        num_classes = values_per_anchor - _NUM_BOX_COORDINATES
        if num_classes not in shapes[scores]:
            continue
        anchors = _yolo_anchors(image_shape, num_anchors)
        if anchors is not None:
            return Detector(
                kind="a YOLO",
                boxes=output,
                scores=scores,
                class_output=output,
                num_classes=num_classes,
                anchors=anchors,
                box_encoding=None,
                nms=_YOLO_NMS,
                decode_operations=_yolo_decoding_operations(graph, output),
            )
    return None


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
        has_boxes = sum(shapes[index][1] for index in boxes) == _NUM_BOX_COORDINATES
        if has_boxes and _yolo_anchors(shapes[graph.inputs[0]], shapes[extra][2]) is not None:
            if len(graph.outputs) > 1:
                return ultralytics.MASKS_TASK
            is_angle = shapes[extra][1] == 1
            return ultralytics.ORIENTED_BOXES_TASK if is_angle else ultralytics.POSES_TASK
    return None


def _is_probability(graph: Graph, tensor: int) -> bool:
    activation = find_last_computation(graph, tensor)
    return activation is not None and get_op_def(activation).effect is ValueEffect.TO_PROBABILITIES


def find_last_computation(graph: Graph, tensor: int) -> Operation | None:
    """Return the last operator before `tensor` that does more than move or convert values."""
    while operation := graph.producers.get(tensor):
        if get_op_def(operation).effect in (ValueEffect.COMPUTE, ValueEffect.TO_PROBABILITIES):
            break
        tensor = operation.inputs[0]
    return operation


def _yolo_anchors(image_shape: Shape, num_anchors: int) -> Array | None:
    """Return the anchors of a feature pyramid with `num_anchors` cells, or None if none has."""
    is_channels_last = image_shape[3] <= _MAX_IMAGE_CHANNELS
    height, width = image_shape[1:3] if is_channels_last else image_shape[2:]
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
