"""Control flow and resource variables: calls, loops, branches, reads and assignments.

Inlining of subgraphs (see `inline_subgraphs`) rewrites the inputs of these operators as described
here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Operation
from .activations import Unary, UnaryFormula
from .base import Call, Op, TensorSpec, ValueEffect, define, op
from .site import Site
from .views import View

# Inlining adds these two operators. No file contains them.
COPY = "COPY"
STATE = "STATE"  # Supplies a variable's value in the first time step.

define(COPY, "Copy", View, effect=ValueEffect.COPY)
define(STATE, "State", View)


@op("CALL", "Call", effect=ValueEffect.COPY)
@op("STABLEHLO_COMPOSITE", "Composite", effect=ValueEffect.COPY)
class Subroutine(View):
    """An inlined call, which only passes on the first output of the subgraph that it called."""


@op("CALL_ONCE", "CallOnce", gradient=False, reads_values=False)
@op("VAR_HANDLE", "VarHandle", gradient=False, reads_values=False)
class Declaration(Op):
    """A variable handle or an initializer call. After inlining, it has nothing left to do."""

    def __init__(self, site: Site) -> None:
        self.outputs = [TensorSpec((), dtype) for dtype in site.output_types]

    def forward(self, call: Call) -> None:
        call.y.fill(0)  # A placeholder for the handle.


def _build_variable_access(site: Site) -> Op:
    """Build a read or an assignment of a variable.

    A variable stores quantized values unchanged. If the input and the output declare different
    scales or zero points, the real values therefore change by an affine map.
    """
    source, target = site.quantizations
    if source and target:
        factor = float(target.scale[0] / source.scale[0])
        offset = float((source.zero_point[0] - target.zero_point[0]) * target.scale[0])
        if (factor, offset) != (1, 0):
            formula = UnaryFormula(lambda x: factor * x + offset, lambda x: np.full_like(x, factor))
            return Unary(site, formula)
    return View(site)


# After inlining, both take a value instead of a handle, and output that value.
READ = "READ_VARIABLE"
ASSIGN = "ASSIGN_VARIABLE"
define(READ, "ReadVariable", _build_variable_access, effect=ValueEffect.COPY, reads_quantized=True)
define(
    ASSIGN, "AssignVariable", _build_variable_access, effect=ValueEffect.COPY, reads_quantized=True
)


class ControlFlowOp(Op):
    """A loop or branch. It has no kernel: the compiler builds it from its bodies.

    The bodies are the operations whose `within` is this one's index. Its inputs are a condition,
    the operands, and the results of each body. The option `inside` lists the tensors through which
    the bodies read the operands.
    """


@op("WHILE", "While")
@op("STABLEHLO_WHILE", "While")
class Loop(ControlFlowOp):
    """A while loop. The results of its one body are the operands of the next iteration."""


@op("IF", "If")
@op("STABLEHLO_CASE", "Case")
class Branches(ControlFlowOp):
    """An if or a switch. True selects the first body. An index out of range selects the last."""


class ControlFlowTensors(NamedTuple):
    """The tensors of a loop or branch operation, by purpose."""

    condition: int
    operands: Sequence[int]
    inside: Sequence[int]  # The tensors through which the bodies read the operands.
    bodies: Sequence[Sequence[int]]  # The results of each body.


def control_flow_tensors(control: Operation) -> ControlFlowTensors:
    """Split the inputs of an inlined loop or branch into its condition, operands and results."""
    arguments = control.options["inside"]
    condition, *rest = control.inputs
    operands, results = rest[: len(arguments)], rest[len(arguments) :]
    count = len(control.outputs)
    bodies = [results[start : start + count] for start in range(0, len(results), count or 1)]
    return ControlFlowTensors(condition, operands, arguments, bodies)


_CALLEE_OPTIONS = {
    "CALL": ["subgraph"],
    "STABLEHLO_COMPOSITE": ["decomposition_subgraph_index"],
    "CALL_ONCE": ["init_subgraph_index"],
    "WHILE": ["cond_subgraph_index", "body_subgraph_index"],
    "STABLEHLO_WHILE": ["cond_subgraph_index", "body_subgraph_index"],
    "IF": ["then_subgraph_index", "else_subgraph_index"],
}
INLINED_KINDS = {*_CALLEE_OPTIONS, "STABLEHLO_CASE", "VAR_HANDLE", READ, ASSIGN}
"""The operators that call a subgraph or use a resource variable, and so need inlining."""


def callees(operation: Operation) -> Sequence[int]:
    """Return the indices of the subgraphs that the operation calls."""
    if operation.kind == "STABLEHLO_CASE":
        return operation.options.get("branch_subgraph_indices") or ()
    return [operation.options.get(name, 0) for name in _CALLEE_OPTIONS.get(operation.kind, ())]
