"""All that `dump` and `check` say about a model, worked out without data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..compiler.passes import Passes
from ..compiler.schedule import build_schedule
from ..compiler.survey import Survey, survey
from ..data.columns import silent
from ..data.given import Data
from ..edits.parameters import Parameter, take_census
from ..edits.trainable import Trainable, make_trainable
from ..errors import DataError, ModelError
from ..graph.ir import Graph, Operation
from ..graph.ops import label, rule_of
from ..graph.ops.base import Effect
from ..graph.structure import downstream_of
from ..runtime.executable import lower_between
from ..settings import Settings
from ..state import ModelState
from .learner import Learner
from .problem import Problem, choice_of, pose
from .results import RunInfo


@dataclass(frozen=True)
class Decision:
    trains: bool
    reason: str


@dataclass
class Overview:
    name: str
    graph: Graph
    parameters: Sequence[Parameter]
    survey: Survey
    decisions: dict[int, Decision]  # For each constant of real numbers.
    blockers: list[str]
    obstacle: str | None = None  # Why there is no plan. The fields below need one.
    problem: Problem | None = None
    info: RunInfo | None = None
    arena_bytes: int = 0
    # Each one's title and output, and what it reads.
    losses: list[tuple[str, int, int]] = field(default_factory=list)
    # Each operator of the backward pass, with the inputs that get a gradient.
    backward: list[tuple[Operation, Sequence[int]]] = field(default_factory=list)
    shared: dict[int, int | None] = field(default_factory=dict)  # Whose memory each view uses.
    shared_bytes: int = 0  # Per run of the file.


def make_overview(state: ModelState, data: Data, settings: Settings) -> Overview:
    outputs, problem, obstacle = state.outputs(settings.loss_at), None, None
    try:
        problem = pose(state, data, replace(settings, batch_size=2), silent)
    except (ModelError, DataError) as error:
        obstacle = str(error)
    trainable = (
        problem.trainable if problem else make_trainable(state, outputs, choice_of(settings))
    )
    graph, decisions = trainable.graph, _decide(trainable, state.graph)
    surveyed = state.survey if graph is state.graph else survey(graph)
    blockers = surveyed.blocking(graph, outputs)
    overview = Overview(
        state.name, graph, trainable.parameters, surveyed, decisions, blockers, obstacle
    )
    try:
        if problem:
            learner = Learner(problem, settings, "again")
            overview.problem, overview.info, plan = problem, learner.info(), learner.plan
            overview.arena_bytes = plan.arena.size
            _add_steps(overview, problem)
    except (ModelError, DataError) as error:
        overview.obstacle = str(error)
    return overview


def _decide(trainable: Trainable, original: Graph) -> dict[int, Decision]:
    census = take_census(trainable.graph)
    decisions = {index: Decision(False, why) for index, why in census.fixed.items()}
    decisions |= {p.tensor: Decision(False, f"{p.role.value}, frozen") for p in census.parameters}
    for parameter in trainable.unreached:
        decisions[parameter.tensor] = Decision(False, f"{parameter.role.value}, gets no gradient")
    for parameter in trainable.parameters:
        remarks, (operation, slot) = [parameter.role.value], parameter.uses[0]
        if parameter.is_tied:
            labels = list(dict.fromkeys(label(use.operation) for use in parameter.uses))
            remarks.append(f"tied between {', '.join(labels[:4])}{', ...' * (len(labels) > 4)}")
        if parameter.tensor >= len(original.tensors):
            before = original.operations[operation.index].input(slot)
            remarks.append(f"split from %{before}" if before >= 0 else "added")
        if parameter.tensor in trainable.ranks:
            remarks.append(f"rank {trainable.ranks[parameter.tensor]} adapter")
        decisions[parameter.tensor] = Decision(True, ", ".join(remarks))
    return dict(sorted(decisions.items()))


def _add_steps(overview: Overview, problem: Problem) -> None:
    """Without the passes, so that the steps speak of the file's own operators."""
    task, source, graph = problem.task, problem.training, overview.graph
    ports, scoring = task.ports, task.scoring()
    shapes = {p.tensor: graph.tensors[p.tensor].shape for p in overview.parameters}
    weights = {index: np.broadcast_to(np.float32(0), shape) for index, shape in shapes.items()}
    bindings = replace(ports.bindings(source.first_group().fixed_inputs), weights=weights)
    plain = lower_between(overview.name, graph, task.outputs, bindings)
    program, seeds = scoring.attach(plain, [source.feeds[field] for field in scoring.fields])
    titles = [(o.loss.title, port.index) for o in task.objectives for port in o.ports]
    for (title, index), value in zip(titles, seeds.values(), strict=False):
        overview.losses.append((title, index, index if value.tensor is None else value.tensor))
    steps = build_schedule(program, Passes(), seeds).gradient_flow
    learning = downstream_of(graph, weights, with_gradient=True)
    flows = dict.fromkeys(node.operation for node, _ in steps if node.operation)
    overview.backward = [(op, [i for i in op.inputs if i in learning]) for op in flows]
    for value in build_schedule(plain, Passes()).shared:
        producer = None if value.tensor is None else graph.producers.get(value.tensor)
        if value.tensor is not None and producer and rule_of(producer).effect is Effect.RESHAPE:
            overview.shared[value.tensor] = value.owner.tensor
            overview.shared_bytes += value.nbytes(1)
