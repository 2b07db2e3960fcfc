"""`Detector`, the structure of an object detector. The modules `ssd` and `yolo` recognize it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..circle.anchors import AnchorConfig
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def
from ..graph.ops.base import ValueEffect
from ..graph.ops.detection import NMSConfig
from ..graph.traversal import execution_order, upstream_of
from ..kernels.arrays import Array

NUM_BOX_COORDINATES = 4


class Objectness(NamedTuple):
    """The heads of a YOLOv5, each of which gives boxes, objectness and classes together."""

    heads: list[int]  # Their outputs, as [batch, height, width, anchors x values].
    anchor_indices: list[Array]  # For each head, the anchors in the order of its output.
    cell_sizes: Array  # The height and width of each anchor's grid cell.
    score_scale: float  # What the model outputs for a probability of 1.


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
    objectness: Objectness | None = None
    # Whether the model selects its best boxes without NMS. They are then corners, with x first.
    is_end_to_end: bool = False
    keypoints: int | None = None  # The part of `boxes` that has each anchor's keypoints.
    num_keypoints: int = 0

    @property
    def tensors(self) -> list[int]:
        """The tensors that a loss reads: the boxes, and then those with the scores."""
        return [self.boxes, *(self.objectness.heads if self.objectness else [self.scores])]


def find_head_and_decode_operators(graph: Graph, detector: Detector) -> tuple[list[int], list[int]]:
    """Return the indices of the detector's heads, and of its non-trainable decoding operators."""
    heads = find_last_layers(graph, detector)
    return [op.index for op in heads], [op.index for op in detector.decode_operations]


def find_last_layers(graph: Graph, detector: Detector) -> list[Operation]:
    """Return the detector's heads: the last layer on each path to its boxes or scores."""
    return find_layers_before(graph, [detector.boxes, detector.scores], detector.decode_operations)


def find_layers_before(
    graph: Graph, tensors: Sequence[int], decoding: Sequence[Operation] = ()
) -> list[Operation]:
    """Return the last layer on each path to these tensors, apart from those that only decode."""

    def is_layer(operation: Operation) -> bool:
        return get_op_def(operation).has_weights and operation not in decoding

    upstream = upstream_of(graph, tensors, lambda op: not is_layer(op))
    return [
        op for op in execution_order(graph) if upstream.intersection(op.outputs) and is_layer(op)
    ]


def find_last_computation(graph: Graph, tensor: int) -> Operation | None:
    """Return the last operator before `tensor` that does more than move or convert values."""
    while operation := graph.producers.get(tensor):
        if get_op_def(operation).effect in (ValueEffect.COMPUTE, ValueEffect.TO_PROBABILITIES):
            break
        tensor = operation.inputs[0]
    return operation
