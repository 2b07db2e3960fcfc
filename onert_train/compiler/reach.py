"""Whether the gradient reaches every weight that is to train, and what to do if not."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from ..errors import ModelError
from ..graph.ir import Graph
from ..graph.ops import rule_of
from ..graph.ops.base import Effect
from ..graph.value import Value
from .program import Node, Program, trained_dependents
from .steps import Schedule

_MOST_NAMED = 4


def require_gradients(program: Program, schedule: Schedule, graph: Graph) -> None:
    """Refuses weights that act on the loss only through operators without a gradient."""
    reached = {
        v.tensor for step in schedule.steps for v in step.dxs if v and v.is_parameter_gradient
    }
    users = _users(program, graph)
    blocked = [weights for weights in users if weights.tensor not in reached]
    if not blocked:
        return
    stopped = dict(_blockers(program, blocked))
    blockers = list(stopped)
    named = ", ".join(node.label for node in blockers[:_MOST_NAMED])
    if len(blockers) > _MOST_NAMED:
        named += f" and {len(blockers) - _MOST_NAMED} more"
    ahead = next((value.tensor for values in stopped.values() for value in values), None)
    earlier = f"the loss earlier (--loss-at {'TENSOR' if ahead is None else ahead})"
    spans = _spans_to_freeze(users, blocked, len(graph.operations))
    advice = (
        f"Add --freeze {spans} to train the rest, or attach {earlier}"
        if spans
        else f"No other chosen layer can either; attach {earlier}"
    )
    first = graph.describe(min(weights.tensor or 0 for weights in blocked))
    raise ModelError(f"no gradient passes {named}, so {first} cannot train. {advice}")


def _users(program: Program, graph: Graph) -> dict[Value, set[int]]:
    """For each trained value, the operators whose freezing would freeze it."""
    users: defaultdict[Value, set[int]] = defaultdict(set)
    origin: dict[Value, Value] = {}
    for node in program.nodes:
        is_fixed = not any(value.varies for value in node.outputs)
        computes = node.operation and rule_of(node.operation).effect is Effect.COMPUTE
        for value in node.present_inputs:
            weights = value if value.trained else origin.get(value)
            if weights and is_fixed:
                origin.update(dict.fromkeys(node.outputs, weights))
            if weights and node.operation and (computes or not is_fixed):
                users[weights].add(node.operation.index)
    for weights, indices in users.items():  # Also those that no loss depends on.
        readers = (operation for operation, _ in graph.consumers[weights.tensor or 0])
        indices.update(op.index for op in readers if rule_of(op).roles)
    return users


def _blockers(program: Program, blocked: Collection[Value]) -> Iterator[tuple[Node, list[Value]]]:
    """Each with its inputs that a loss could attach to, to train those weights."""
    flowing, tainted = trained_dependents(program), set(blocked)
    for node in program.nodes:
        if tainted.intersection(node.inputs):
            tainted.update(flowing.intersection(node.outputs))
            if node.operation and not flowing.intersection(node.outputs):
                yield node, [v for v in node.present_inputs if v.varies and v in tainted]


def _spans_to_freeze(
    users: Mapping[Value, set[int]], blocked: Collection[Value], count: int
) -> str:
    """As a value of `--freeze`. Empty if nothing would be left to train."""
    learning = [users[weights] for weights in users.keys() - set(blocked)]
    spared = set[int]().union(*learning)
    # One frozen user is enough, so a user of other weights goes only if there is no choice.
    frozen = set[int]().union(*(users[w] - spared or {min(users[w])} for w in blocked))
    if all(indices & frozen for indices in learning):
        return ""
    spared -= frozen
    runs = [list(run) for _, run in groupby(range(count), spared.__contains__)]
    return ",".join(
        f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])
        for run in runs
        if frozen.intersection(run)
    )
