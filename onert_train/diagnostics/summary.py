"""Collects what `dump` and `check` report about a model, without running it.

A *program* is the compiler's form of the graph. The *arena* is the block of memory that holds one
worker's activations and gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..analysis.parameters import Parameter, classify_constants
from ..compiler.graph_check import GraphReport, check_graph
from ..compiler.passes import Passes
from ..compiler.program import Program
from ..compiler.schedule import build_schedule
from ..data.user_data import Data
from ..errors import DataError, ModelError
from ..graph.ir import Graph, Operation
from ..graph.ops import get_op_def, op_label
from ..graph.ops.base import ValueEffect
from ..graph.traversal import downstream_of
from ..runtime.programs import lower_model
from ..settings import Settings
from ..state import ModelState
from ..tasks.selection import make_context
from ..training.config import resolve_config
from ..training.results import RunInfo
from ..training.run_info import describe_run
from ..training.setup import TrainingSetup, make_layer_selection, prepare_run
from ..training.trainer import Trainer
from ..transforms.trainable import TrainableGraph, make_trainable

_MAX_TIED_LAYERS_SHOWN = 4


@dataclass(frozen=True)
class TrainingDecision:
    """Whether a constant tensor trains, and a short explanation for the user."""

    trains: bool
    reason: str


class LossSummary(NamedTuple):
    """A loss, and where it is attached to the model."""

    title: str
    output: int  # The output that it belongs to.
    source: int  # The tensor that it reads, such as the logits before a softmax output.


@dataclass
class ModelSummary:
    """A model's graph, what would train in it, and the plan of a training step."""

    name: str
    graph: Graph  # With the edits that training makes, such as a new head.
    parameters: Sequence[Parameter]  # Those that train.
    report: GraphReport
    decisions: dict[int, TrainingDecision]  # For each float or quantized constant.
    unsupported: list[str]  # A description of each unsupported operator that the outputs need.
    plan_error: str | None = None  # Why training cannot be planned. The fields below need a plan.

    setup: TrainingSetup | None = None
    info: RunInfo | None = None
    arena_bytes: int = 0
    losses: list[LossSummary] = field(default_factory=list)
    # Each operator of the backward pass, with those of its inputs that get a gradient.
    backward: list[tuple[Operation, Sequence[int]]] = field(default_factory=list)
    # For each reshaped tensor that needs no copy, the tensor whose memory it shares.
    view_owners: dict[int, int | None] = field(default_factory=dict)
    shared_bytes: int = 0  # The memory that this saves in one run of the model.


def summarize_model(state: ModelState, data: Data, settings: Settings) -> ModelSummary:
    """Return a summary. For a model that cannot train, it has the reason and no plan."""
    outputs = state.find_loss_tensors(settings.loss_at)
    setup = None
    plan_error = None
    try:
        setup = prepare_run(make_context(state, data, replace(settings, batch_size=2)))
    except (ModelError, DataError) as error:
        plan_error = str(error)
    if setup:
        trainable = setup.trainable
    else:
        trainable = make_trainable(state, outputs, make_layer_selection(settings))
    graph = trainable.graph
    decisions = _explain_constants(trainable, state.graph)
    report = state.report if graph is state.graph else check_graph(graph)
    unsupported = report.list_unsupported(graph, outputs)
    summary = ModelSummary(
        state.name, graph, trainable.parameters, report, decisions, unsupported, plan_error
    )
    if setup:
        try:
            _add_plan(summary, setup, settings)
        except (ModelError, DataError) as error:
            summary.plan_error = str(error)
    return summary


def _explain_constants(trainable: TrainableGraph, original: Graph) -> dict[int, TrainingDecision]:
    """Return the decision for each constant, by tensor index."""
    constants = classify_constants(trainable.graph)
    decisions = {}
    # Each loop overrides the earlier ones.
    for index, reason in constants.non_trainable.items():
        decisions[index] = TrainingDecision(False, reason)
    for parameter in constants.parameters:
        decisions[parameter.tensor] = TrainingDecision(False, f"{parameter.role.value}, frozen")
    for parameter in trainable.without_gradient:
        reason = f"{parameter.role.value}, gets no gradient"
        decisions[parameter.tensor] = TrainingDecision(False, reason)
    for parameter in trainable.parameters:
        reason = _describe_parameter(parameter, trainable.lora_ranks, original)
        decisions[parameter.tensor] = TrainingDecision(True, reason)
    return dict(sorted(decisions.items()))


def _describe_parameter(
    parameter: Parameter, lora_ranks: Mapping[int, int], original: Graph
) -> str:
    """Return a trainable tensor's role, and whether it is tied, new or trained by an adapter."""
    remarks = [parameter.role.value]
    if parameter.is_tied:
        labels = list(dict.fromkeys(op_label(use.operation) for use in parameter.uses))
        if len(labels) > _MAX_TIED_LAYERS_SHOWN:
            labels = [*labels[:_MAX_TIED_LAYERS_SHOWN], "..."]
        remarks.append(f"tied between {', '.join(labels)}")
    if parameter.tensor >= len(original.tensors):
        operation, slot = parameter.uses[0]
        replaced = original.operations[operation.index].input(slot)  # Negative if it was omitted.
        remarks.append(f"split from %{replaced}" if replaced >= 0 else "added")
    if parameter.tensor in lora_ranks:
        remarks.append(f"rank {lora_ranks[parameter.tensor]} adapter")
    return ", ".join(remarks)


def _add_plan(summary: ModelSummary, setup: TrainingSetup, settings: Settings) -> None:
    """Plan a training step, and fill in the fields that describe it."""
    # "repeated" plans memory as for several epochs, which read each sample again.
    trainer = Trainer(setup, resolve_config(settings), "repeated")
    summary.info = describe_run(trainer)
    summary.setup = setup
    summary.arena_bytes = trainer.plan.arena.size

    # The model is lowered again, so that the listing shows the file's operators and not fused ones.
    graph = summary.graph
    placeholder_weights = {
        parameter.tensor: np.broadcast_to(np.float32(0), graph.tensors[parameter.tensor].shape)
        for parameter in summary.parameters
    }
    bindings = setup.task.ports.make_bindings(setup.training.get_planning_group().fixed_inputs)
    bindings = replace(bindings, weights=placeholder_weights)
    program = lower_model(summary.name, graph, setup.task.outputs, bindings)
    _add_backward_pass(summary, setup, program)
    _add_shared_memory(summary, program)


def _add_backward_pass(summary: ModelSummary, setup: TrainingSetup, program: Program) -> None:
    """Fill in the losses, and the operators that their gradients flow through."""
    scoring = setup.task.make_scoring()
    target_feeds = [setup.training.feeds[field] for field in scoring.fields]
    # `seeds` maps each gradient that a loss outputs to the value that it is the gradient of.
    program_with_loss, seeds = scoring.attach(program, target_feeds)
    loss_outputs = [
        (objective.loss.title, port.index)
        for objective in setup.task.objectives
        for port in objective.ports
    ]
    for (title, output), value in zip(loss_outputs, seeds.values(), strict=False):
        source = output if value.tensor is None else value.tensor
        summary.losses.append(LossSummary(title, output, source))

    gradient_flow = build_schedule(program_with_loss, Passes(), seeds).gradient_flow
    trained = [parameter.tensor for parameter in summary.parameters]
    needs_gradient = downstream_of(summary.graph, trained, with_gradient=True)
    for operation in dict.fromkeys(node.operation for node, _ in gradient_flow if node.operation):
        inputs = [index for index in operation.inputs if index in needs_gradient]
        summary.backward.append((operation, inputs))


def _add_shared_memory(summary: ModelSummary, program: Program) -> None:
    """Fill in the outputs of reshaping operators that are views of another tensor."""
    for view in build_schedule(program, Passes()).views:
        if view.tensor is None:
            continue
        producer = summary.graph.producers.get(view.tensor)
        if producer and get_op_def(producer).effect is ValueEffect.RESHAPE:
            summary.view_owners[view.tensor] = view.owner.tensor
            summary.shared_bytes += view.nbytes(1)  # For one run of the model.
