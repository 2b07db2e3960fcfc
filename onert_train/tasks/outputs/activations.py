"""Finding an output's final softmax or sigmoid, and the logits before it.

Cross-entropy is computed from logits, because the log of a probability is numerically unstable.
If the model reshapes, transposes or concatenates its probabilities, the same operators are applied
to the logits, so that these have the output's layout.

The search runs on the compiled program, in which a `Node` applies an operator to symbolic `Value`s.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...compiler.program import Node, make_outputs, make_site
from ...data.targets import ClassAxis
from ...graph.ops.activations import Clamp, Softmax, Unary, UnaryFormula
from ...graph.ops.joining import Concatenation
from ...graph.ops.pooling import AveragePool2D
from ...graph.ops.reductions import Mean, ReduceExtreme
from ...graph.ops.resizing import Resize
from ...graph.ops.slicing import Selection, Transpose
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.arrays import Array, Shape
from ...kernels.special import logistic

MAX_CONCATENATION_DEPTH = 4  # How many nested concatenations the search follows.

# The inverses of softmax and of the sigmoid, with their derivatives. They recover logits from
# probabilities that have none in the graph, and clip the probabilities to stay finite.
_LOG_EPSILON = 1e-30
_LOGIT_EPSILON = 1e-7
_LOG = UnaryFormula(
    lambda p: np.log(np.maximum(p, _LOG_EPSILON)),
    lambda p: 1 / np.maximum(p, _LOG_EPSILON),
)
_LOGIT = UnaryFormula(
    lambda p: np.log(np.maximum(p, _LOGIT_EPSILON) / np.maximum(1 - p, _LOGIT_EPSILON)),
    lambda p: (
        (p > _LOGIT_EPSILON) / np.maximum(p, _LOGIT_EPSILON)
        + (1 - p > _LOGIT_EPSILON) / np.maximum(1 - p, _LOGIT_EPSILON)
    ),
)

OutputActivation = Literal["softmax", "logistic"]
"""A function that turns logits into probabilities. "logistic" is TFLite's name for the sigmoid."""


class OutputHead(NamedTuple):
    """An output's final activation, and the logits that go into it."""

    activation: OutputActivation | None  # None if the output is not a probability.
    class_axis: ClassAxis | None  # The axis that a softmax normalizes.
    # The logits in the output's shape, or the output itself if it has no activation. None if no
    # value in the graph corresponds to the output, as for an average of probabilities.
    logits: Value | None
    nodes: Sequence[Node] = ()  # The nodes to add to the program to compute `logits`.

    def get_logits(
        self, loss_activation: OutputActivation, output: Value
    ) -> tuple[Value, Sequence[Node]]:
        """Return the logits for a loss that applies this activation, and the nodes to compute them.

        If the graph has no suitable logits, the inverse activation is applied to `output`.
        """
        is_sigmoid_loss_on_softmax = loss_activation == "logistic" and self.activation == "softmax"
        if self.logits and not is_sigmoid_loss_on_softmax:
            return self.logits, self.nodes
        inverse = make_unary_node(_LOG if loss_activation == "softmax" else _LOGIT, output)
        return inverse.outputs[0], [inverse]


def to_probabilities(logits: Array, activation: OutputActivation, axis: int = -1) -> Array:
    """Apply the sigmoid, or softmax along `axis`."""
    if activation == "logistic":
        return logistic(logits)
    exponentials: Array = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=axis, keepdims=True))


def to_class_probabilities(outputs: Array, activation: OutputActivation | None) -> Array:
    """Return a classifier's outputs as probabilities along the last axis. One score gives two."""
    is_binary = outputs.shape[-1] == 1
    if not activation:
        outputs = to_probabilities(outputs, "logistic" if is_binary else "softmax")
    elif outputs.min() < 0:  # The model ends in a LogSoftmax.
        outputs = np.exp(outputs)
    return np.concatenate([1 - outputs, outputs], axis=-1) if is_binary else outputs


def make_unary_node(formula: UnaryFormula, value: Value) -> Node:
    """Return a new node that applies an elementwise function to a value."""
    op = Unary(make_site(value), formula)
    return Node(op, [value], make_outputs(op, [value]), "logits")


def find_output_head(producers: Mapping[Value, Node], output: Value, depth: int = 0) -> OutputHead:
    """Walk back from an output to its activation, and return that with the logits.

    `producers` has the node that computes each value. `depth` counts the concatenations passed.
    """
    trailing_nodes = []  # The nodes after the activation, last first.
    node = producers.get(output)
    while node and (
        _preserves_values(node) or _averages_or_selects(node) or _pools_probabilities(node)
    ):
        trailing_nodes.append(node)
        data_slot = node.op.data_slot if isinstance(node.op, Selection) else 0
        node = producers.get(node.operand(data_slot))
    head = _match_activation(producers, node, depth) if node else None
    is_pooled = any(map(_pools_probabilities, trailing_nodes))
    if head is None or (is_pooled and head.activation != "logistic"):
        return OutputHead(None, None, output)
    for node in reversed(trailing_nodes):
        head = _propagate_head(head, node)
    return head


def _preserves_values(node: Node) -> bool:
    """Return whether a node only reshapes or transposes probabilities, or rounds quantized ones."""
    if isinstance(node.op, Clamp):
        bounds = node.op.bounds
        # The largest probability that an 8-bit tensor holds is 255/256.
        return bounds.low <= 0 and (bounds.high > 0.99 or bool(bounds.step))
    return isinstance(node.op, View | Transpose)


def _pools_probabilities(node: Node) -> bool:
    """Return whether a node takes a maximum, which a sigmoid before it does not change."""
    return isinstance(node.op, ReduceExtreme) and node.op.ufunc is np.maximum


def _averages_or_selects(node: Node) -> bool:
    """Return whether a node turns probabilities into others that have no logits in the graph."""
    return isinstance(node.op, Mean | AveragePool2D | Resize | Selection)


def _match_activation(producers: Mapping[Value, Node], node: Node, depth: int) -> OutputHead | None:
    """Return the head if a node is a softmax, a sigmoid or a concatenation of either."""
    op = node.op
    if isinstance(op, Softmax):
        return _make_softmax_head(node.operand(), op.beta)
    if isinstance(op, Unary) and op.formula.function is logistic:
        return OutputHead("logistic", None, node.operand())
    if isinstance(op, Concatenation) and depth < MAX_CONCATENATION_DEPTH:
        heads = [find_output_head(producers, value, depth + 1) for value in node.present_inputs]
        return _concatenate_heads(heads, node)
    return None


def _make_softmax_head(softmax_input: Value, beta: float) -> OutputHead:
    """Return the head of TFLite's softmax, which first multiplies its input by `beta`."""
    class_axis = ClassAxis(softmax_input.shape[-1])
    if beta == 1:
        return OutputHead("softmax", class_axis, softmax_input)
    times_beta = UnaryFormula(lambda x: beta * x, lambda x: np.full_like(x, beta))
    node = make_unary_node(times_beta, softmax_input)
    return OutputHead("softmax", class_axis, node.outputs[0], [node])


def _concatenate_heads(heads: Sequence[OutputHead], concatenation: Node) -> OutputHead | None:
    """Return the head of a concatenation whose parts share an activation and a class axis."""
    activation = heads[0].activation
    class_axis = heads[0].class_axis
    are_alike = all(
        head.activation == activation and head.class_axis == class_axis for head in heads
    )
    if not (activation and are_alike):
        return None
    if not all(head.logits for head in heads):
        return OutputHead(activation, class_axis, None)
    on_logits = concatenation.with_inputs([head.logits for head in heads])
    earlier_nodes = [node for head in heads for node in head.nodes]
    return OutputHead(activation, class_axis, on_logits.outputs[0], [*earlier_nodes, on_logits])


def _propagate_head(head: OutputHead, node: Node) -> OutputHead:
    """Return the head of a node's output, given the head of its input."""
    if isinstance(node.op, Clamp):
        return head
    class_axis = head.class_axis
    if not (_preserves_values(node) or _pools_probabilities(node)):
        last_axis = ClassAxis(math.prod(node.outputs[0].shape[-1:]))
        if class_axis and class_axis != last_axis:
            # Some classes are gone, so the remaining probabilities no longer add up to 1.
            return OutputHead("logistic", None, None)
        return OutputHead(head.activation, class_axis, None)

    if class_axis and isinstance(node.op, Transpose):
        class_axis = _transpose_class_axis(class_axis, node.operand().shape, node.op.order)
    if not head.logits:
        return OutputHead(head.activation, class_axis, None)
    on_logits = node.with_inputs([head.logits, *node.inputs[1:]])
    return OutputHead(head.activation, class_axis, on_logits.outputs[0], [*head.nodes, on_logits])


def _transpose_class_axis(class_axis: ClassAxis, shape: Shape, order: Sequence[int]) -> ClassAxis:
    """Return the class axis after a transposition, or the last axis if `shape` has no such axis."""
    transposed_shape = tuple(shape[axis] for axis in order)
    for axis in range(len(shape)):
        if make_class_axis(shape, axis) == class_axis:
            return make_class_axis(transposed_shape, order.index(axis))
    return ClassAxis(transposed_shape[-1])


def make_class_axis(shape: Shape, axis: int) -> ClassAxis:
    """Describe the axis of `shape` at this position as a class axis."""
    return ClassAxis(shape[axis], math.prod(shape[axis + 1 :]))
