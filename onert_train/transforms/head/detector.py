"""Gives a detector new class heads, or appends classes to its own. Its boxes stay as they are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...analysis.class_axis import ClassAxisTracker
from ...analysis.detectors import NUM_BOX_COORDINATES, Detector, find_last_layers
from ...analysis.heads import find_class_heads, list_operations_between
from ...graph.box_selection import find_output_factors, rebuild_box_selection
from ...graph.ir import Graph, Operation
from ...graph.ops import get_op_def
from ...graph.ops.activations import Softmax
from ...state import ModelState
from ..export import reload_with_operators
from ..graph_editor import GraphEditor
from .channels import ChannelMap, map_channels, remap_heads
from .replace import check_shapes, replace_layers
from .resize import resize_class_axis

# Nearly all anchors see no object, so each class starts at a probability of 1%, as in Lin et al.
# 2017, "Focal Loss for Dense Object Detection".
_PRIOR_LOGIT = -4.6


def resize_detector_heads(
    state: ModelState, detector: Detector, num_classes: int, keeps_classes: bool, seed: int
) -> tuple[ModelState, list[int]]:
    """Return the detector with this many classes, and the outputs of the heads that changed."""
    if detector.objectness:
        graph, heads = _resize_with_objectness(state, detector, num_classes, keeps_classes)
    else:
        graph, heads = _resize_class_heads(state, detector, num_classes, keeps_classes, seed)
    outputs = [head.outputs[0] for head in heads]
    if detector.is_end_to_end:
        factors = find_output_factors(state.graph, state.report.shapes, detector.boxes)
        num_anchors = len(detector.anchors)
        count = min(detector.nms.max_detections, num_anchors)
        graph = rebuild_box_selection(graph, detector.boxes, num_anchors, count, factors)
        return reload_with_operators(state, graph), outputs
    return state.with_graph(graph), outputs


def _resize_class_heads(
    state: ModelState, detector: Detector, num_classes: int, keeps_classes: bool, seed: int
) -> tuple[Graph, Sequence[Operation]]:
    graph = state.graph
    heads, tail = find_class_heads(graph, detector)
    old_count = detector.num_background + detector.num_classes
    bias = np.full(detector.num_background + num_classes, _PRIOR_LOGIT, np.float32)
    has_softmax = any(get_op_def(operation).build is Softmax for operation in tail)
    if has_softmax:
        bias[: detector.num_background] = 0  # A class is unlikely only relative to the background.
    if keeps_classes:
        editor = GraphEditor(graph, edited_together=heads)
        tracker = ClassAxisTracker(graph, state.report.shapes, old_count, heads, tail)
        weights = np.eye(len(bias), old_count)
        bias[:old_count] = 0
        if has_softmax and detector.num_background:
            weights[old_count:, 0] = 1
        for head in heads:
            repeats = tracker.layouts[head.outputs[0]].repeats
            channels = ChannelMap(np.kron(np.eye(repeats), weights), np.tile(bias, repeats))
            map_channels(editor, head, channels)
        resize_class_axis(editor, tracker, len(bias))
    else:
        editor, tracker = replace_layers(graph, heads, tail, old_count, bias, seed)
    if post_process := detector.post_process:
        options = {**post_process.options, "num_classes": num_classes}
        editor.operations[post_process.index] = replace(post_process, options=options)
    edited = editor.build()
    if not detector.is_end_to_end:  # Its selection does not fit yet.
        check_shapes(edited, tracker, len(bias))
    return edited, heads


def _resize_with_objectness(
    state: ModelState, detector: Detector, num_classes: int, keeps_classes: bool
) -> tuple[Graph, Sequence[Operation]]:
    graph = state.graph
    first_class = NUM_BOX_COORDINATES + 1
    weights = np.eye(first_class + num_classes, first_class + detector.num_classes)
    bias = np.zeros(len(weights))
    if keeps_classes:
        bias[first_class + detector.num_classes :] = _PRIOR_LOGIT
    else:
        weights[NUM_BOX_COORDINATES:] = 0
        bias[NUM_BOX_COORDINATES] = _PRIOR_LOGIT
    maps = {}
    heads = find_last_layers(graph, detector)
    for head in heads:
        repeats = state.report.shapes[head.outputs[0]][-1] // weights.shape[1]
        maps[head] = ChannelMap(np.kron(np.eye(repeats), weights), np.tile(bias, repeats))
    tail = list_operations_between(graph, heads, graph.outputs)
    return remap_heads(graph, state.report.shapes, maps, tail), heads
