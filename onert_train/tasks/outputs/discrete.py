"""Finding differentiable scores for a discrete output: a class index, a boolean or an integer.

An ArgMax, a comparison or a rounding has no gradient, so the loss is computed on its input.

The search runs on the compiled program, in which a `Node` applies an operator to symbolic `Value`s.
`node.op` is that operator, and `node.operation` is the model file's operation that the node came
from, or None if the compiler added it. `make_site` bundles the inputs and options for a new
operator's constructor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...compiler.program import Node, make_outputs, make_site
from ...data.targets import ClassAxis
from ...graph.ops import OP_DEFS, get_op_def
from ...graph.ops.activations import UnaryFormula
from ...graph.ops.base import Decision, Op
from ...graph.ops.joining import Concatenation
from ...graph.ops.logic import Cast
from ...graph.ops.reductions import Ranking
from ...graph.ops.slicing import Slice, StridedSlice
from ...graph.ops.views import View
from ...graph.value import Value
from .activations import find_output_head, make_class_axis, make_unary_node

# What to add to a value so that rounding it to the nearest integer gives the operator's result.
_ROUNDING_OFFSETS = {Decision.ROUND: 0.0, Decision.FLOOR: -0.5, Decision.CEIL: 0.5}


class DiscreteOutput(NamedTuple):
    """An output without a gradient, and the scores on which a loss can train it."""

    kind: Literal["class", "boolean", "number"]
    scores: Value  # Class scores, the score for True, or the number before rounding.
    result: Value  # The discrete result itself.
    score_tensors: Sequence[int]  # The tensors of the model file that the scores are computed from.
    class_axis: ClassAxis | None = None  # The class axis of the scores, for the kind "class".
    nodes: Sequence[Node] = ()  # The nodes to add to the program to compute `scores` and `result`.


def find_discrete_output(producers: Mapping[Value, Node], output: Value) -> DiscreteOutput | None:
    """Return the scores of an output that comes from a ranking, a comparison or a rounding.

    Returns None for any other output. `producers` has the node that computes each value.
    """
    node = producers.get(output)
    while node and _only_reshapes(node):
        node = producers.get(node.operand())
    if node is None:
        return None
    # A concatenation that is not in the model file stacks the time steps of an unrolled model.
    if isinstance(node.op, Concatenation) and not node.operation:
        return _stack_time_steps(producers, node)
    if isinstance(node.op, Cast) and (uncast := find_discrete_output(producers, node.operand())):
        return uncast
    return _match_decision(producers, node)


def _only_reshapes(node: Node) -> bool:
    if isinstance(node.op, Slice | StridedSlice):
        # Converters write `x[0]` and `x[..., None]` as slices that keep every element.
        return node.operand().size == node.outputs[0].size
    return isinstance(node.op, View)


def _match_decision(producers: Mapping[Value, Node], node: Node) -> DiscreteOutput | None:
    """Return the discrete output of a node that ranks, compares or rounds floats, or else None."""
    if not node.operation:
        return None
    # A `Decision` says how an operator makes its result discrete, such as ARGMAX or ROUND.
    decision = get_op_def(node.operation).decision
    operands = [value for value in node.present_inputs if value.dtype.kind == "f"]
    # A value that `varies` depends on the samples.
    if not decision or not any(value.varies for value in operands):
        return None
    scores = operands[0]
    result = node.outputs[-1]  # A top-k gives its values first and its indices last.
    tensors = node.operation.inputs[: len(operands)]

    if isinstance(node.op, Ranking):
        class_axis = make_class_axis(scores.shape, node.op.axis)
        ranking = DiscreteOutput("class", scores, result, tensors, class_axis)
        return ranking if decision is Decision.ARGMAX else _transform_scores(ranking, factor=-1)

    boolean = DiscreteOutput("boolean", scores, result, tensors)
    if decision in (Decision.GREATER, Decision.LESS):
        left, right = operands
        if decision is Decision.GREATER:
            return _score_comparison(producers, boolean, larger=left, smaller=right)
        return _score_comparison(producers, boolean, larger=right, smaller=left)

    is_non_integer_cast = isinstance(node.op, Cast) and result.dtype.kind not in "iu"
    if decision not in _ROUNDING_OFFSETS or is_non_integer_cast:
        return None
    if decision is Decision.ROUND and find_output_head(producers, scores).activation:
        return boolean  # A rounded probability is 0 or 1.
    number = DiscreteOutput("number", scores, result, tensors)
    offset = _ROUNDING_OFFSETS[decision]
    return _transform_scores(number, offset=offset) if offset else number


def _transform_scores(
    output: DiscreteOutput, factor: float = 1, offset: float = 0
) -> DiscreteOutput:
    """Return the output with `factor * scores + offset` as its scores."""
    formula = UnaryFormula(lambda x: factor * x + offset, lambda x: np.full_like(x, factor))
    node = make_unary_node(formula, output.scores)
    return output._replace(scores=node.outputs[0], nodes=[*output.nodes, node])


def _score_comparison(
    producers: Mapping[Value, Node], output: DiscreteOutput, larger: Value, smaller: Value
) -> DiscreteOutput:
    """Return the output with a logit for `larger > smaller` as its scores.

    A probability that is compared with a constant is trained as a probability, whatever the
    threshold. Otherwise the logit is the difference between the two operands.
    """
    for value, threshold, sign in (larger, smaller, 1), (smaller, larger, -1):
        head = find_output_head(producers, value)  # Its final sigmoid or softmax, if any.
        if head.activation and threshold.is_constant and value.shape == output.result.shape:
            logits, nodes = head.get_logits("logistic", value)
            return _transform_scores(output._replace(scores=logits, nodes=nodes), factor=sign)
    difference = _make_node(OP_DEFS["SUB"].build(make_site(larger, smaller)), [larger, smaller])
    return output._replace(scores=difference.outputs[0], nodes=[difference])


def _stack_time_steps(
    producers: Mapping[Value, Node], concatenation: Node
) -> DiscreteOutput | None:
    """Return one discrete output for all time steps, if the output of every step is discrete."""
    steps = []
    for value in concatenation.present_inputs:
        step = find_discrete_output(producers, value)
        if step is None:
            return None
        steps.append(step)
    time_axis = concatenation.op.row_axis  # The axis along which it concatenates.
    scores, score_nodes = _stack([step.scores for step in steps], time_axis)
    results, result_nodes = _stack([step.result for step in steps], time_axis)
    step_nodes = [node for step in steps for node in step.nodes]
    nodes = [*step_nodes, *score_nodes, *result_nodes]
    first = steps[0]
    return DiscreteOutput(first.kind, scores, results, first.score_tensors, first.class_axis, nodes)


def _stack(values: Sequence[Value], axis: int | None) -> tuple[Value, list[Node]]:
    """Stack values along a new axis, and return the result and the nodes that compute it."""
    shape = (*values[0].shape[:axis], 1, *values[0].shape[axis:])
    views = [_make_node(View(make_site(value), shape), [value]) for value in values]
    expanded = [view.outputs[0] for view in views]
    concatenation = _make_node(Concatenation(make_site(*expanded, axis=axis)), expanded)
    return concatenation.outputs[0], [*views, concatenation]


def _make_node(op: Op, inputs: Sequence[Value]) -> Node:
    return Node(op, inputs, make_outputs(op, inputs), "scores")
