"""Finds norms, softmax, SiLU and GELU, however a converter has spelled them out.

From each tensor that is read several times, the operators that follow from it alone are worked out
as expressions. One that equals a known formula is replaced by that formula's operator.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from ...graph.algebra import LARGEST, VARIANCE, Atom, Expression, X, call, number, of
from ...graph.ops.activations import Bounds, Clamp, Softmax, Swish
from ...graph.ops.arithmetic import Binary
from ...graph.ops.base import Op
from ...graph.ops.normalization import RowNorm
from ...graph.ops.reductions import Mean, Reduction, Sum
from ...graph.ops.views import View
from ...graph.value import Value
from ..program import Node, site_of
from .rewriting import Context, is_row, named, new_node, scalar, standing_for

_MOST_NODES, _MOST_TERMS = 24, 6
_NARROWEST = 16  # Row by row, a shorter scale would be slower than a plain product.

_NONLINEAR, _CUBE = ("exp", "logistic"), X**3

Fused = tuple[Op, Sequence[Value | None]]


def fuse_formula(node: Node, context: Context) -> Sequence[Node] | None:
    fused = context.found_by(_formulas).get(node)
    if not fused:
        return None
    name = "Norm" if isinstance(fused[0], RowNorm) else type(fused[0]).__name__
    return standing_for(node, named(name, new_node(*fused, node)))


def _formulas(context: Context) -> dict[Node, Fused]:
    """By the node that each ends in."""
    program, found = context.program, dict[Node, Fused]()
    places = {node: place for place, node in enumerate(program.nodes)}
    for root in (*program.inputs, *(value for node in program.nodes for value in node.outputs)):
        if root.varies and root.dtype.kind == "f" and root.shape and context.readers[root][1:]:
            region = dict(_region(root, context, places))
            for node, expression in reversed(region.items()):
                fused = _recognised(expression, root) if node.outputs[0].size == root.size else None
                if fused and _is_closed(node, region, context):
                    found.setdefault(node, fused)
                    break
    return found


def _region(
    root: Value, context: Context, places: Mapping[Node, int]
) -> Iterator[tuple[Node, Expression]]:
    known, waiting, seen = {root: X}, list[int](), set[Node | None]([None])
    newest = root
    while len(known) <= _MOST_NODES:
        for reader in set(context.readers[newest]) - seen:
            assert reader is not None
            seen.add(reader)
            heapq.heappush(waiting, places[reader])
        if not waiting:
            return
        node = context.program.nodes[heapq.heappop(waiting)]
        if expression := _worked_out(node, known, root):
            known[newest := node.outputs[0]] = expression
            yield node, expression


def _worked_out(node: Node, known: Mapping[Value, Expression], root: Value) -> Expression | None:
    op, result, width = node.op, node.outputs[0], root.shape[-1]
    is_whole = result.size == root.size and result.shape[-1:] == (width,)
    if not (is_whole or result.size * width == root.size) or result.dtype != root.dtype:
        return None
    first = known.get(node.present_inputs[0])
    if isinstance(op, View):
        return first
    if isinstance(op, Clamp):  # Keras guards its variance.
        return first if first == VARIANCE and op.bounds == Bounds(0) else None
    if isinstance(op, Reduction):
        source = node.operand()
        if not first or op.axes != (len(source.shape),) or source.size != root.size:
            return None
        if isinstance(op, Sum):
            return first.mean() * number(1 if isinstance(op, Mean) else width)
        return LARGEST if op.ufunc is np.maximum and first == X else None
    operands = [_operand(value, known, result, is_whole) for value in node.present_inputs]
    expression = op.algebra(*operands) if op.algebra and all(operands) else None
    return expression if expression and _is_simple(expression) else None


def _is_simple(e: Expression) -> bool:
    """The known formulas have few terms, and no function of a function."""
    inner = (
        atom for name in _NONLINEAR for argument in e.arguments(name) for atom in argument.atoms
    )
    return len(e.terms) <= _MOST_TERMS and not any(atom.function in _NONLINEAR for atom in inner)


def _operand(
    value: Value, known: Mapping[Value, Expression], result: Value, is_whole: bool
) -> Expression | None:
    """If it broadcasts as expressions assume: along the rows, or along the last axis."""
    if value in known:
        is_column = is_whole and value.shape[-1:] == (1,)
        return known[value] if value.size == result.size or is_column else None
    if (constant := scalar(value)) is not None:
        return number(constant) if np.isfinite(constant) else None
    return of(Atom("vector", value)) if is_whole and is_row(value, result.shape) else None


def _is_closed(end: Node, region: Mapping[Node, Expression], context: Context) -> bool:
    """Whether the nodes that lead to `end` serve nothing else, so that they all go away."""
    leading: set[Node | None] = {end}
    for node in reversed(list(region)):
        readers = set(context.readers[node.outputs[0]])
        if node is not end and readers & leading:
            if readers - leading:
                return False
            leading.add(node)
    return True


def _recognised(e: Expression, root: Value) -> Fused | None:
    site, width = site_of(root), root.shape[-1]
    for gate in e.arguments("logistic") if len(e.terms) == 1 < len(e.atoms) else ():
        factor, cubic = gate.factor_of(X), gate.factor_of(_CUBE)
        if e == X * call("logistic", number(factor) * X + number(cubic) * _CUBE):
            return Swish(site, factor, cubic), [root]
    for exponent in e.arguments("exp"):
        beta, powers = exponent.factor_of(X), call("exp", exponent)
        is_shift = exponent in (number(beta) * X, number(beta) * (X - LARGEST))
        if is_shift and e == powers * (number(width) * powers.mean()) ** -1:
            return Softmax(site_of(root, beta=beta)), [root]
    vectors = [None, *(atom for atom in e.atoms if atom.function == "vector")]
    for spread, centres in product(e.arguments("group"), (True, False)):
        epsilon = spread.factor_of(number(1))
        if epsilon < 0 or spread != (VARIANCE if centres else (X * X).mean()) + number(epsilon):
            continue
        normal = (X - X.mean() if centres else X) * spread**-0.5
        for scale, offset in product(vectors, vectors):
            if e == normal * (of(scale) if scale else number(1)) + (
                of(offset) if offset else number(0)
            ):
                return RowNorm(site, epsilon, centres), [root, *map(_vector, (scale, offset))]
    return None


def _vector(atom: Atom | None) -> Value | None:
    return atom.argument if atom and isinstance(atom.argument, Value) else None


def fuse_affine(node: Node, context: Context) -> Sequence[Node] | None:
    """A trained scale, with the offset that follows it, where the norm's result has other uses."""
    if not isinstance(node.op, Binary) or node.outputs[0].dtype.kind != "f":
        return None
    for x, row in node.present_inputs, node.present_inputs[::-1]:
        if not x.varies or not is_row(row, x.shape) or row.size < _NARROWEST:
            continue
        before = context.sole_producer(x)
        if node.op.function is np.multiply and row.trained:
            return standing_for(node, new_node(RowNorm(site_of(x), None), [x, row], node))
        if (
            node.op.function is np.add
            and before
            and isinstance(before.op, RowNorm)
            and not before.input(2)
        ):
            return standing_for(node, before.with_input(2, row))
    return None
