"""Recognizes detectors with anchors: in a post-processing operator, or in MediaPipe's metadata."""

import numpy as np

from ..circle.anchors import AnchorConfig
from ..graph.ops import get_op_def, op_label
from ..graph.ops.base import Decision, find_stored_tensor
from ..graph.ops.detection import NMSConfig
from ..graph.ops.site import Site
from ..graph.storage import real_values
from ..graph.traversal import downstream_of
from ..state import ModelState
from .detectors import NUM_BOX_COORDINATES, Detector

# MediaPipe's default settings for non-maximum suppression, which these models leave to the app.
_MEDIAPIPE_NMS = NMSConfig(max_detections=100, score_threshold=0.005, iou_threshold=0.3)


def match_ssd(state: ModelState) -> Detector | None:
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


def match_metadata_anchors(state: ModelState) -> Detector | None:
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
    if not has_row_per_anchor or shapes[boxes][2] < NUM_BOX_COORDINATES:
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
