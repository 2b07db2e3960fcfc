"""Fuses LayerNorm, RMSNorm, softmax, SiLU and GELU that a converter has split into primitive ops.

Every converter decomposes them differently, so they are found by algebra and not by patterns. Each
tensor with several consumers is taken as the *root* `X`, and the nodes that depend only on it are
evaluated symbolically. A node whose expression equals a known formula is replaced by one operator.
Normalization and reductions are along the last axis, whose vectors are called rows.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ...graph.algebra import ROW_MAX, VARIANCE, Atom, Expression, X, call, from_atom, number
from ...graph.ops.activations import Bounds, Clamp, Softmax, Swish
from ...graph.ops.arithmetic import Binary
from ...graph.ops.base import Op
from ...graph.ops.normalization import RowNorm
from ...graph.ops.reductions import Mean, Reduction, Sum
from ...graph.ops.views import View
from ...graph.value import Value
from ..program import Node, make_site
from .rewriting import (
    RewriteContext,
    get_scalar,
    is_channel_vector,
    make_node,
    relabel,
    replace_node,
)

_MAX_FORMULA_NODES = 24
_MAX_FORMULA_TERMS = 6
_MIN_AFFINE_WIDTH = 16  # For shorter rows, the row-by-row kernel is slower than a plain product.
_NONLINEAR_FUNCTIONS = ("exp", "logistic")
_X_CUBED = X**3


class _Match(NamedTuple):
    """The operator that computes a recognized formula, and its inputs."""

    op: Op
    inputs: Sequence[Value | None]


def fuse_formula(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Replace the last node of a known formula by the formula's operator."""
    match = context.run_analysis(_find_formulas).get(node)
    if not match:
        return None
    name = "Norm" if isinstance(match.op, RowNorm) else type(match.op).__name__
    return replace_node(node, relabel(make_node(match.op, match.inputs, node), name))


def _find_formulas(context: RewriteContext) -> dict[Node, _Match]:
    """Return the longest formula of each root, keyed by the formula's last node."""
    program = context.program
    positions = {node: position for position, node in enumerate(program.nodes)}
    matches: dict[Node, _Match] = {}
    for root in (*program.inputs, *(value for node in program.nodes for value in node.outputs)):
        is_float_activation = root.varies and root.dtype.kind == "f" and root.shape
        if not is_float_activation or len(context.consumers[root]) < 2:
            continue
        expressions = dict(_evaluate_descendants(root, context, positions))
        for node, expression in reversed(expressions.items()):
            if node.outputs[0].size != root.size:
                continue
            match = _match_formula(expression, root)
            if match and _is_self_contained(node, list(expressions), context):
                matches.setdefault(node, match)
                break
    return matches


def _evaluate_descendants(
    root: Value, context: RewriteContext, positions: Mapping[Node, int]
) -> Iterator[tuple[Node, Expression]]:
    """Yield, in execution order, each node that is a function of `root`, with its expression."""
    expressions = {root: X}
    queue: list[int] = []  # A heap of positions in the program.
    queued: set[Node] = set()
    newest = root
    while len(expressions) <= _MAX_FORMULA_NODES:
        for consumer in context.consumers[newest]:
            if consumer is not None and consumer not in queued:
                queued.add(consumer)
                heapq.heappush(queue, positions[consumer])
        if not queue:
            return
        node = context.program.nodes[heapq.heappop(queue)]
        if expression := _evaluate_node(node, expressions, root):
            newest = node.outputs[0]
            expressions[newest] = expression
            yield node, expression


def _evaluate_node(
    node: Node, expressions: Mapping[Value, Expression], root: Value
) -> Expression | None:
    """Return the node's output as an expression, or None if it cannot be part of a formula."""
    op = node.op
    output = node.outputs[0]
    width = root.shape[-1]
    has_full_rows = output.size == root.size and output.shape[-1:] == (width,)
    has_one_number_per_row = output.size * width == root.size
    if not (has_full_rows or has_one_number_per_row) or output.dtype != root.dtype:
        return None
    argument = expressions.get(node.present_inputs[0])
    if isinstance(op, View):
        return argument
    if isinstance(op, Clamp):  # Keras clamps the variance at zero.
        return argument if argument == VARIANCE and op.bounds == Bounds(0) else None
    if isinstance(op, Reduction):
        source = node.operand()
        last_axis = len(source.shape)  # `op.axes` count an extra leading axis of model runs.
        if not argument or op.axes != (last_axis,) or source.size != root.size:
            return None
        if isinstance(op, Sum):
            return argument.mean() * number(1 if isinstance(op, Mean) else width)
        return ROW_MAX if op.ufunc is np.maximum and argument == X else None
    operands = [
        _evaluate_operand(value, expressions, output, has_full_rows)
        for value in node.present_inputs
    ]
    expression = op.algebra(*operands) if op.algebra and all(operands) else None
    return expression if expression and _is_simple(expression) else None


def _is_simple(expression: Expression) -> bool:
    """Return whether the expression has few terms and no nested nonlinearity, as formulas do."""
    inner_functions = {
        atom.function
        for function in _NONLINEAR_FUNCTIONS
        for argument in expression.arguments(function)
        for atom in argument.atoms
    }
    has_few_terms = len(expression.terms) <= _MAX_FORMULA_TERMS
    return has_few_terms and inner_functions.isdisjoint(_NONLINEAR_FUNCTIONS)


def _evaluate_operand(
    value: Value, expressions: Mapping[Value, Expression], output: Value, has_full_rows: bool
) -> Expression | None:
    """Return an elementwise operator's operand as an expression.

    Return None unless it has the output's size, or is a scalar, one number per row, or one vector
    for all rows. Expressions cannot represent any other broadcasting.
    """
    if value in expressions:
        is_column = has_full_rows and value.shape[-1:] == (1,)
        return expressions[value] if value.size == output.size or is_column else None
    scalar = get_scalar(value)
    if scalar is not None:
        return number(scalar) if np.isfinite(scalar) else None
    if has_full_rows and is_channel_vector(value, output.shape):
        return from_atom(Atom("vector", value))
    return None


def _is_self_contained(last: Node, nodes: Sequence[Node], context: RewriteContext) -> bool:
    """Return whether the `nodes` that lead to `last` have no other use, so fusing removes them."""
    formula_nodes: set[Node | None] = {last}
    for node in reversed(nodes):
        consumers = set(context.consumers[node.outputs[0]])
        if node is not last and consumers & formula_nodes:
            if consumers - formula_nodes:
                return False
            formula_nodes.add(node)
    return True


def _match_formula(expression: Expression, root: Value) -> _Match | None:
    return (
        _match_swish(expression, root)
        or _match_softmax(expression, root)
        or _match_norm(expression, root)
    )


def _match_swish(expression: Expression, root: Value) -> _Match | None:
    """Match `x * sigmoid(a * x + b * x**3)`: SiLU, and the sigmoid and tanh forms of GELU."""
    if len(expression.terms) != 1 or len(expression.atoms) < 2:
        return None
    for argument in expression.arguments("logistic"):
        linear = argument.coefficient_of(X)
        cubic = argument.coefficient_of(_X_CUBED)
        if expression == X * call("logistic", number(linear) * X + number(cubic) * _X_CUBED):
            return _Match(Swish(make_site(root), linear, cubic), [root])
    return None


def _match_softmax(expression: Expression, root: Value) -> _Match | None:
    """Match `exp(beta * x) / sum(exp(beta * x))`, with or without subtracting the maximum."""
    width = root.shape[-1]
    for exponent in expression.arguments("exp"):
        beta = exponent.coefficient_of(X)
        if exponent not in (number(beta) * X, number(beta) * (X - ROW_MAX)):
            continue
        exponential = call("exp", exponent)
        if expression == exponential * (number(width) * exponential.mean()) ** -1:
            return _Match(Softmax(make_site(root, beta=beta)), [root])
    return None


def _match_norm(expression: Expression, root: Value) -> _Match | None:
    """Match LayerNorm or RMSNorm, each with an optional scale and an optional offset."""
    # A "vector" atom is a per-channel tensor, and so a candidate for the scale or the offset.
    vectors = [None, *(atom for atom in expression.atoms if atom.function == "vector")]
    # A "group" atom is the base of a power that was not expanded: here `variance + epsilon`.
    for radicand, subtracts_mean in product(expression.arguments("group"), (True, False)):
        epsilon = radicand.coefficient_of(number(1))
        second_moment = VARIANCE if subtracts_mean else (X * X).mean()
        if epsilon < 0 or radicand != second_moment + number(epsilon):
            continue
        normalized = (X - X.mean() if subtracts_mean else X) * radicand**-0.5
        for scale, offset in product(vectors, vectors):
            factor = from_atom(scale) if scale else number(1)
            addend = from_atom(offset) if offset else number(0)
            if expression == normalized * factor + addend:
                op = RowNorm(make_site(root), epsilon, subtracts_mean)
                return _Match(op, [root, _get_vector(scale), _get_vector(offset)])
    return None


def _get_vector(atom: Atom | None) -> Value | None:
    """Return the program value that a "vector" atom stands for."""
    return atom.argument if atom and isinstance(atom.argument, Value) else None


def fuse_affine(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Fuse a trainable per-channel scale and the offset after it into one `RowNorm` node.

    This covers a norm whose unscaled result has other consumers, so that `fuse_formula` could not
    include its scale and offset.
    """
    if not isinstance(node.op, Binary) or node.outputs[0].dtype.kind != "f":
        return None
    for x, vector in node.present_inputs, node.present_inputs[::-1]:
        if (
            not x.varies
            or not is_channel_vector(vector, x.shape)
            or vector.size < _MIN_AFFINE_WIDTH
        ):
            continue
        if node.op.function is np.multiply and vector.trained:
            scale_only = RowNorm(make_site(x), None)  # Without an epsilon it does not normalize.
            return replace_node(node, make_node(scale_only, [x, vector], node))
        norm = context.get_exclusive_producer(x)
        # The inputs of a `RowNorm` are (x, scale, offset).
        lacks_offset = norm and isinstance(norm.op, RowNorm) and not norm.input(2)
        if node.op.function is np.add and norm and lacks_offset:
            return replace_node(node, norm.with_input(2, vector))
    return None
