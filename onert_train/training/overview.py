"""All that `dump` and `check` say about a model, worked out without data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..compiler.passes import Passes
from ..compiler.schedule import build_schedule
from ..compiler.survey import Survey, survey
from ..data.source import Data
from ..edits.parameters import take_census
from ..errors import DataError, ModelError
from ..graph.ir import Graph, Operation
from ..graph.ops import label
from ..settings import Settings
from .fit import make_task
from .layout import Plan
from .losses import LOSSES
from .network import Network
from .preparation import Prepared, prepare
from .results import Observer
from .runner import Mode
from .task import Task
from .trainer import Trainer

_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass(frozen=True)
class Decision:
    trains: bool
    reason: str


@dataclass
class Overview:
    name: str
    prepared: Prepared
    survey: Survey
    decisions: dict[int, Decision]  # For each constant of real numbers.
    blockers: list[str]
    settings: Settings
    problem: str | None = None  # Why there is no plan. The fields below need one.
    task: Task | None = None
    plan: Plan | None = None
    trained_count: int = 0
    losses: list[tuple[str, int, int]] = field(default_factory=list)  # Name, output, what it reads.
    backward: list[tuple[Operation, Sequence[int]]] = field(
        default_factory=list
    )  # With the inputs that get a gradient.
    shared: dict[int, int | None] = field(default_factory=dict)  # Whose memory each view uses.
    shared_bytes: int = 0  # Per run of the file.

    @property
    def graph(self) -> Graph:
        return self.prepared.graph


def make_overview(network: Network, data: Data | None, settings: Settings) -> Overview:
    outputs = network.outputs(settings.loss_at)
    prepared = prepare(network.graph(), outputs, settings, network.new_head)
    surveyed = network.survey if prepared.graph is network.graph() else survey(prepared.graph)
    blockers = surveyed.blocking(prepared.graph, outputs)
    overview = Overview(
        network.name, prepared, surveyed, _decide(prepared, network.graph()), blockers, settings
    )
    try:
        task = make_task(network, data, replace(settings, batch_size=2), Observer())
        prepared = overview.prepared = prepare(task.graph, task.outputs, settings, network.new_head)
        _add_plan(overview, Trainer(task, prepared, task.dataset, settings, repeats=True))
    except (ModelError, DataError) as error:
        overview.problem = str(error)
    return overview


def _decide(prepared: Prepared, original: Graph) -> dict[int, Decision]:
    census = take_census(prepared.graph)
    decisions = {index: Decision(False, why) for index, why in census.fixed.items()}
    decisions |= {p.tensor: Decision(False, f"{p.role.value}, frozen") for p in census.parameters}
    for parameter in prepared.parameters:
        remarks, (operation, slot) = [parameter.role.value], parameter.uses[0]
        if parameter.is_tied:
            labels = list(dict.fromkeys(label(use.operation) for use in parameter.uses))
            remarks.append(f"tied between {', '.join(labels[:4])}{', ...' * (len(labels) > 4)}")
        if parameter.tensor >= len(original.tensors):
            before = original.operations[operation.index].input(slot)
            remarks.append(f"split from %{before}" if before >= 0 else "added")
        if parameter.tensor in prepared.ranks:
            remarks.append(f"rank {prepared.ranks[parameter.tensor]} adapter")
        decisions[parameter.tensor] = Decision(True, ", ".join(remarks))
    return dict(sorted(decisions.items()))


def _add_plan(overview: Overview, trainer: Trainer) -> None:
    task, graph = trainer.task, overview.graph
    overview.task, overview.plan, overview.trained_count = task, trainer.plan, trainer.weights.count
    # Without the passes, so that the steps speak of the file's own operators.
    program, seeds = trainer.runner.with_losses(trainer.runner.first_group, Mode.TRAIN)
    schedule = build_schedule(program, Passes(), seeds)
    for objective, value in zip(task.objectives, seeds.values(), strict=True):
        index = objective.port.index
        overview.losses.append(
            (LOSSES[objective.loss][0], index, index if value.tensor is None else value.tensor)
        )
    flows = {node.operation: slots for node, slots in schedule.gradient_flow if node.operation}
    overview.backward = [(op, [op.inputs[slot] for slot in slots]) for op, slots in flows.items()]
    plain = task.lower(graph, task.outputs, replace(task.bindings, weights=trainer.weights.live))
    for value in build_schedule(plain, Passes()).shared:
        if value.tensor is not None and graph.producers[value.tensor].kind in _VIEWS:
            overview.shared[value.tensor] = value.owner.tensor
            overview.shared_bytes += value.nbytes(1)
