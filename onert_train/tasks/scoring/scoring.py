"""`Scoring`: appends a task's losses and metrics to a program, and reduces their results.

A program is the compiled model: a list of nodes, which read and write symbolic `Value`s. A
`ProgramTail` appends nodes to it. An objective is one term of the total loss; its results for one
sample, the loss and the metrics' numbers, are a *row*.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...compiler.program import Node, Program, make_outputs
from ...data.feed import BatchIndex, Feed
from ...data.ports import Ports
from ...data.sampler import Field, Sampler
from ...graph.ops.logic import Cast
from ...graph.ops.site import Site
from ...graph.value import Value
from ...kernels.arrays import Array, sparse_zeros
from ...runtime.tail import GradientSeeds
from ..metrics.results import Evaluation, Mistake
from ..objective import Objective
from ..outputs.activations import find_output_head
from ..outputs.discrete import DiscreteOutput, find_discrete_output
from .objective_scorer import LOSS_COLUMN, WEIGHT_COLUMN, ObjectiveScorer, make_consecutive_slices
from .ops import FusedCrossEntropyOp, GivenGradientOp, LossOp


class ObjectiveInputs(NamedTuple):
    """The values of a program that one objective reads."""

    values: list[Value]  # For each of its outputs: the output itself, or its logits or scores.
    discrete: DiscreteOutput | None  # Set if an output is discrete, such as an ArgMax.


class LossArguments(NamedTuple):
    """What one objective's loss reads for some samples."""

    outputs: Sequence[Array]
    targets: Sequence[Array]


class Scoring:
    """A `ProgramTail` that computes the losses, metrics and gradients of a task's objectives.

    The extended program returns an array for each objective, with a row for each sample. To reduce
    those, call `make_sums`, then `accumulate` for each batch, and then `make_evaluation`.

    By default it measures only the metrics of a training step. The options add to that:

    - `for_evaluation` adds the objectives' `evaluation_metrics`.
    - `top_k` makes it a full evaluation, which adds those and the report metrics.
    - `analyze_errors` adds the error analyzers, which `list_mistakes` needs.
    - `keep_extra_outputs` makes the program also return, after the rows, any outputs that it has
      beyond those of `ports`.
    """

    def __init__(
        self,
        ports: Ports,
        objectives: Sequence[Objective],
        top_k: int | None = None,
        keep_extra_outputs: bool = False,
        for_evaluation: bool = False,
        analyze_errors: bool = False,
    ) -> None:
        self._ports = ports
        self._keeps_extra_outputs = keep_extra_outputs
        self._is_full_evaluation = bool(top_k)
        self.scorers: list[ObjectiveScorer] = []
        for objective in objectives:
            metrics = list(objective.metrics)
            if for_evaluation or top_k:
                metrics += objective.evaluation_metrics
            if top_k:
                metrics += objective.make_report_metrics(top_k)
            if analyze_errors:
                metrics += objective.make_error_analyzers()
            self.scorers.append(ObjectiveScorer(objective, metrics))

        # Each objective's part of the running sums, and its columns in the sample table.
        sum_counts = [scorer.sum_count for scorer in self.scorers]
        table_widths = [len(scorer.table_columns) for scorer in self.scorers]
        self._sum_slices = make_consecutive_slices(0, sum_counts)
        self._table_slices = make_consecutive_slices(0, table_widths)
        self._sum_count = sum(sum_counts)
        self._table_width = sum(table_widths)

        self.fields = [field for objective in objectives for field in objective.fields]
        self.ignores_targets = any(objective.loss.ignores_targets for objective in objectives)
        self.spans_batch = any(objective.loss.spans_batch for objective in objectives)
        self.loss_weights = [objective.weight for objective in objectives]

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        """Return the program with a loss node for each objective, and the gradient seeds.

        The seeds map each gradient that a loss outputs to the value that it is the gradient of.
        The new inputs are the targets, and then each objective's gradient weights by sample. A
        loss that spans the batch has been computed before, and gets its gradient in their place.
        """
        nodes, inputs_by_objective = self.find_loss_inputs(program)
        float_type = _find_float_type(program)
        batch_size = self._ports.batch_size
        targets: dict[Field, Value] = {}
        for field, feed in zip(self.fields, feeds, strict=True):
            dtype = float_type if feed.dtype.kind == "f" else feed.dtype
            targets[field] = Value((batch_size, *feed.shape), dtype)

        gradient_weights: list[Value] = []
        outputs: list[Value] = []
        seeds: dict[Value, Value] = {}
        for scorer, loss_inputs in zip(self.scorers, inputs_by_objective, strict=True):
            if scorer.loss.spans_batch:
                size = sum(value.size for value in loss_inputs.values) // batch_size
                weights = Value((batch_size, size), float_type)
                node = _make_given_gradient_node(scorer, loss_inputs.values, weights)
            else:
                weights = Value((batch_size,), float_type)
                objective_targets = [targets[field] for field in scorer.objective.fields]
                node = _make_loss_node(scorer, batch_size, loss_inputs, objective_targets, weights)
            rows, *gradients = node.outputs
            nodes.append(node)
            gradient_weights.append(weights)
            outputs.append(rows)
            seeds.update(zip(gradients, loss_inputs.values, strict=True))
        if self._keeps_extra_outputs:
            outputs += program.outputs[len(self._ports.outputs) :]
        inputs = [*program.inputs, *targets.values(), *gradient_weights]
        return Program(nodes, inputs, outputs).prune(), seeds

    def find_loss_inputs(self, program: Program) -> tuple[list[Node], list[ObjectiveInputs]]:
        """Return the program's nodes, and the values that each objective reads.

        The nodes include new ones, where an output's scores or logits have to be computed.
        """
        producers = program.producers()
        nodes = list(program.nodes)
        output_by_tensor = {
            port.index: value
            for port, value in zip(self._ports.outputs, program.outputs, strict=False)
        }
        inputs_by_objective = []
        for scorer in self.scorers:
            objective = scorer.objective
            values = []
            discrete = None
            for position, port in enumerate(objective.ports):
                value = output_by_tensor[port.index]
                if port.index in objective.score_tensors:
                    discrete = find_discrete_output(producers, value)
                    assert discrete is not None
                    value, new_nodes = self._select_scores(discrete, _find_float_type(program))
                    for node in new_nodes:
                        producers.update(dict.fromkeys(node.outputs, node))
                    nodes += new_nodes
                if activation := objective.loss.get_activation(position):
                    head = find_output_head(producers, value)
                    value, new_nodes = head.get_logits(activation, value)
                    nodes += new_nodes
                values.append(value)
            inputs_by_objective.append(ObjectiveInputs(values, discrete))
        return nodes, inputs_by_objective

    def _select_scores(
        self, discrete: DiscreteOutput, float_type: np.dtype[Any]
    ) -> tuple[Value, Sequence[Node]]:
        """Return what the loss reads of a discrete output, and the nodes that compute it.

        That is normally the differentiable value before the discrete step. A full evaluation needs
        no gradient, so it measures a rounded number as the model returns it.
        """
        if discrete.kind != "number" or not self._is_full_evaluation:
            return discrete.scores, discrete.nodes
        cast = Cast(Site("", [discrete.result], {}, [float_type]))
        node = Node(cast, [discrete.result], make_outputs(cast, [discrete.result]), "answer")
        return node.outputs[0], [*discrete.nodes, node]

    def make_arguments(
        self,
        results: Sequence[Array],
        sampler: Sampler,
        batch: BatchIndex,
        window_counts: Array | None = None,
    ) -> list[LossArguments]:
        """Return each objective's outputs and targets, from the results of `LossInputsTail`.

        Long samples ran as `window_counts` windows each, which are averaged here.
        """
        remaining = iter(results)
        arguments = []
        for scorer in self.scorers:
            objective = scorer.objective
            outputs = [next(remaining).reshape(-1, *port.sample_shape) for port in objective.ports]
            if window_counts is not None:
                outputs = [objective.average_windows(windows, window_counts) for windows in outputs]
            arguments.append(LossArguments(outputs, _read_targets(objective, sampler, batch)))
        return arguments

    def score(self, arguments: Sequence[LossArguments]) -> list[Array]:
        """Return each objective's rows, computed outside the program."""
        pairs = zip(self.scorers, arguments, strict=True)
        return [scorer.score(outputs, targets)[0] for scorer, (outputs, targets) in pairs]

    def compute_sample_weights(self, sampler: Sampler, batch: BatchIndex) -> list[Array]:
        """Return each sample's weight in each objective's loss, without running the model.

        It is the dataset's sample weight, times the fraction of targets that is not ignored.
        """
        dataset_weights = sampler.get_weights(batch.rows)
        weights = []
        for scorer in self.scorers:
            if scorer.loss.ignores_targets and len(dataset_weights):
                targets = _read_targets(scorer.objective, sampler, batch)
                weights.append(dataset_weights * scorer.loss.compute_sample_weights(targets))
            else:
                weights.append(dataset_weights)
        return weights

    def make_sums(self, samples: int = 0) -> Array:
        """Return zeroed running sums, followed by a sample table for that many samples.

        The table keeps each sample's row for metrics that rank samples, such as the AUC. Both are
        in one flat array, so that a single all-reduce combines them across MPI ranks.
        """
        return sparse_zeros(self._sum_count + samples * self._table_width, np.float64)

    def _get_tables(self, sums: Array) -> list[Array]:
        """Return a view of each objective's columns in the sample table."""
        table = sums[self._sum_count :].reshape(-1, self._table_width or 1)
        return [table[:, columns] for columns in self._table_slices]

    def accumulate(
        self, sums: Array, results: Sequence[Array], weights: Array, positions: Array | None = None
    ) -> None:
        """Add a batch's results to `sums`. `positions` are its rows in the sample table."""
        for index, (scorer, rows) in enumerate(zip(self.scorers, results, strict=False)):
            scorer.accumulate(sums[self._sum_slices[index]], rows, weights)
            if scorer.has_table:
                self._get_tables(sums)[index][positions] = rows[:, scorer.table_columns]

    def get_weighted_losses(self, sums: Array) -> list[float]:
        """Return each objective's mean loss times its loss weight, or 0 if no target counted.

        The division happens only here, after all threads and ranks have added their sums.
        """
        losses = []
        for loss_weight, sum_slice in zip(self.loss_weights, self._sum_slices, strict=True):
            loss_sum = sums.item(sum_slice.start + LOSS_COLUMN)
            weight_sum = sums.item(sum_slice.start + WEIGHT_COLUMN)
            losses.append(loss_weight * loss_sum / (weight_sum or math.inf))
        return losses

    def get_total_loss(self, sums: Array) -> float:
        return sum(self.get_weighted_losses(sums))

    def make_evaluation(self, sums: Array, samples: int) -> Evaluation:
        """Return the losses and metrics from the sums over that many samples."""
        tables = self._get_tables(sums)
        outputs = [
            scorer.compute_results(sums[sum_slice], table)
            for scorer, sum_slice, table in zip(self.scorers, self._sum_slices, tables, strict=True)
        ]
        accuracies = [output.accuracy for output in outputs if output.accuracy is not None]
        accuracy = float(np.mean(accuracies)) if accuracies else None
        return Evaluation(
            samples=samples, loss=self.get_total_loss(sums), accuracy=accuracy, outputs=outputs
        )

    def list_mistakes(self, sums: Array, sampler: Sampler) -> list[Mistake]:
        """Return the mistakes on all outputs, the worst first: by severity, and then by loss."""
        mistakes: list[Mistake] = []
        for scorer, table in zip(self.scorers, self._get_tables(sums), strict=True):
            mistakes.extend(scorer.iterate_mistakes(table, sampler))
        return sorted(mistakes, key=lambda mistake: (mistake.severity, mistake.loss), reverse=True)


class LossInputsTail(NamedTuple):
    """A `ProgramTail` that returns what a scoring's losses would read, such as the logits."""

    scoring: Scoring
    fields: Sequence[Field] = ()

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        nodes, inputs_by_objective = self.scoring.find_loss_inputs(program)
        outputs = [value for inputs in inputs_by_objective for value in inputs.values]
        return Program(nodes, program.inputs, outputs).prune(), {}


def _make_loss_node(
    scorer: ObjectiveScorer,
    batch_size: int,
    loss_inputs: ObjectiveInputs,
    targets: Sequence[Value],
    gradient_weights: Value,
) -> Node:
    """Return the node that computes one objective's rows and gradients."""
    values, discrete = loss_inputs
    sample_shapes = [port.sample_shape for port in scorer.objective.ports]
    sample_shapes += [target.shape[1:] for target in targets]
    op: LossOp
    if targets and not discrete and FusedCrossEntropyOp.supports(scorer, values[0], targets[0]):
        op = FusedCrossEntropyOp(scorer, batch_size, values, sample_shapes)
    else:
        op = LossOp(scorer, batch_size, values, sample_shapes, discrete)
    inputs = [*values, *targets]
    if discrete:
        inputs.append(discrete.result)
    inputs.append(gradient_weights)
    return Node(op, inputs, make_outputs(op, inputs), scorer.loss.title, has_gradient=False)


def _make_given_gradient_node(
    scorer: ObjectiveScorer, values: Sequence[Value], gradient: Value
) -> Node:
    op = GivenGradientOp(gradient.shape[0], values)
    inputs = [*values, gradient]
    return Node(op, inputs, make_outputs(op, inputs), scorer.loss.title, has_gradient=False)


def _find_float_type(program: Program) -> np.dtype[Any]:
    """Return the type of the program's first float output, or else of its first float value."""
    node_outputs = (value for node in program.nodes for value in node.outputs)
    values = chain(program.outputs, node_outputs)
    return next(value.dtype for value in values if value.dtype.kind == "f")


def _read_targets(objective: Objective, sampler: Sampler, batch: BatchIndex) -> list[Array]:
    return [sampler.feeds[field].read(batch) for field in objective.fields]
