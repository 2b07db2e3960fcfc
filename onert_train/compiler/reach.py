"""Whether the gradient reaches every weight that is to train."""

from ..errors import ModelError
from ..graph.ir import Graph
from .program import Program
from .schedule import trained_dependents
from .steps import Schedule


def require_gradients(program: Program, schedule: Schedule, graph: Graph) -> None:
    """Refuses weights that act on the loss only through operators without a gradient."""
    reached = {
        v.tensor for step in schedule.steps for v in step.dxs if v and v.is_parameter_gradient
    }
    used = {value for node in program.nodes for value in node.present_inputs if value.trained}
    tainted = {value for value in used if value.tensor not in reached}
    if not tainted:
        return
    first = min(value.tensor or 0 for value in tainted)
    flowing, blockers = trained_dependents(program), []
    for node in program.nodes:
        if tainted.intersection(node.inputs):
            tainted.update(flowing.intersection(node.outputs))
            if node.operation and not flowing.intersection(node.outputs):
                blockers.append(node)
    where = blockers[0].operation.index if blockers and blockers[0].operation else 0
    raise ModelError(
        f"no gradient passes {', '.join(node.label for node in blockers)}, so "
        f"{graph.describe(first)} "
        f"cannot train. Freeze the layers ahead (--freeze 0-{where}), or attach the loss earlier "
        "(--loss-at TENSOR)"
    )
