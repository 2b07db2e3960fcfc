"""Finds the boxes and the scores of a detector, in any of the three forms that files have."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..circle.anchors import Anchoring
from ..graph.ir import Graph, Operation
from ..graph.ops import label, rule_of
from ..graph.ops.activations import Softmax
from ..graph.ops.base import Decision, Effect
from ..graph.ops.detection import Suppression
from ..graph.ops.joining import Concatenation
from ..graph.ops.site import Site
from ..graph.storage import real_values
from ..graph.structure import downstream_of, execution_order, upstream_of
from ..kernels.arrays import Array
from ..state import ModelState
from .parameters import stored_constant

# Where the app suppresses: as MediaPipe does by default, and as YOLO's apps usually do.
_MEDIAPIPE = Suppression(most=100, least_score=0.005, overlap=0.3)
_YOLO = Suppression(most=100, least_score=0.005, overlap=0.5, per_class=100)
_YOLO_ANCHOR = 4  # YOLO has points for anchors. They stand for squares of so many cells.


class Detector(NamedTuple):
    form: str  # For messages.
    boxes: int
    scores: int
    named: int  # The output that the class names belong to.
    classes: int
    anchors: Array  # Each has y, x, height and width, from 0 to 1.
    anchoring: Anchoring | None  # Without it, the model gives each box's x, y, width and height.
    suppression: Suppression
    background: int = 0  # The scores ahead of the classes'.
    post_process: Operation | None = None
    decoding: Sequence[Operation] = ()  # Its constants are geometry, and must not train.


def find_detector(state: ModelState) -> Detector | None:
    if len(state.graph.inputs) != 1 or state.survey.blocking(state.graph, state.graph.outputs):
        return None
    return _with_operator(state) or _with_metadata(state) or _yolo(state)


def own_operators(graph: Graph, detector: Detector) -> tuple[list[int], list[int]]:
    """Those that are its heads, and those that decode their results and must not train."""
    heads = last_layers(graph, detector, [detector.boxes, detector.scores])
    return [op.index for op in heads], [op.index for op in detector.decoding]


def last_layers(graph: Graph, detector: Detector, tensors: Sequence[int]) -> list[Operation]:
    """The operators with weights that these tensors follow from through none other."""

    def passes(operation: Operation) -> bool:
        return not rule_of(operation).has_weights or operation in detector.decoding

    reached = upstream_of(graph, tensors, passes)
    return [
        op for op in execution_order(graph) if reached.intersection(op.outputs) and not passes(op)
    ]


def _with_operator(state: ModelState) -> Detector | None:
    graph = state.graph
    found = [op for op in graph.operations if rule_of(op).decision is Decision.DETECTIONS]
    if len(found := list(filter(graph.runs, found))) != 1:
        return None
    (operation,) = found
    boxes, scores, anchors = operation.inputs[:3]
    if (listed := graph.tensors[stored_constant(graph, anchors)]).data is None:
        return None
    site, indices = Site(label(operation), [], operation.options, []), operation.outputs[1:2]
    scales = np.array([site.number(f"{name}_scale") for name in "yxhw"], np.float32)
    anchoring, classes = Anchoring(real_values(listed), scales), site.positive("num_classes")
    return Detector(
        "an SSD with its post-processing operator",
        boxes,
        scores,
        min(downstream_of(graph, indices).intersection(graph.outputs), default=scores),
        classes,
        anchoring.anchors,
        anchoring,
        Suppression.of(site),
        state.survey.shapes[scores][-1] - classes,
        operation,
    )


def _with_metadata(state: ModelState) -> Detector | None:
    outputs, shapes = state.graph.outputs, state.survey.shapes
    if len(outputs) != 2 or any(len(shapes[index]) != 3 for index in outputs):
        return None
    if not (anchoring := state.description.anchoring):
        return None
    by_name = {state.description.names.get(index): index for index in outputs}
    is_named = by_name.keys() == {"location", "score"}
    boxes, scores = (by_name["location"], by_name["score"]) if is_named else outputs
    if {shapes[i][1] for i in outputs} != {len(anchoring.anchors)} or shapes[boxes][2] < 4:
        return None
    form, classes = "a detector with anchors in its metadata", shapes[scores][2]
    return Detector(form, boxes, scores, scores, classes, anchoring.anchors, anchoring, _MEDIAPIPE)


def _yolo(state: ModelState) -> Detector | None:
    graph, shapes = state.graph, state.survey.shapes
    output, picture = graph.outputs[0], shapes[graph.inputs[0]]
    if graph.outputs[1:] or len(shapes[output]) != 3 or len(picture) != 4:
        return None
    joint = _computing(graph, output)
    if not (joint and rule_of(joint).is_a(Concatenation)):
        return None
    height, width = picture[1:3] if picture[3] <= 4 else picture[2:]
    scores, squash = joint.inputs[-1], _computing(graph, joint.inputs[-1])
    for count, rows in shapes[output][1:], shapes[output][:0:-1]:
        fits = squash and rule_of(squash).effect is Effect.SQUASH and rows - 4 in shapes[scores]
        if fits and (anchors := _grid(height, width, count)) is not None:
            decoding = _decoding(graph, output)
            return Detector(
                "a YOLO", output, scores, output, rows - 4, anchors, None, _YOLO, decoding=decoding
            )
    return None


def _computing(graph: Graph, tensor: int) -> Operation | None:
    """The last operator that does more than move the numbers or change their type."""
    while operation := graph.producers.get(tensor):
        if rule_of(operation).effect in (Effect.COMPUTE, Effect.SQUASH):
            break
        tensor = operation.inputs[0]
    return operation


def _grid(height: int, width: int, count: int) -> Array | None:
    """The cells of levels that double their stride, if some have that many."""
    for finest, coarsest in combinations(range(2, 8), 2):
        sizes = [(-(-height >> level), -(-width >> level)) for level in range(finest, coarsest + 1)]
        if sum(rows * columns for rows, columns in sizes) == count:
            cells = [
                np.c_[np.argwhere(np.ones(s)) + 0.5, np.full((s[0] * s[1], 2), _YOLO_ANCHOR)]
                / (s * 2)
                for s in sizes
            ]
            return np.concatenate(cells, dtype=np.float32)
    return None


def _decoding(graph: Graph, output: int) -> list[Operation]:
    """All behind the last layers. One that reads a Softmax only takes the mean of its bins."""

    def decodes(operation: Operation) -> bool:
        if not rule_of(operation).has_weights:
            return True
        sources = (_computing(graph, index) for index in operation.inputs[:2])
        return any(source and rule_of(source).build is Softmax for source in sources)

    producers = (graph.producers.get(index) for index in upstream_of(graph, [output], decodes))
    return [operation for operation in producers if operation and decodes(operation)]
