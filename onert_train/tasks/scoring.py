"""Objectives as the tail of a program, and the sums that they leave."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..compiler.program import Node, Program, outputs_of
from ..data.ports import Ports
from ..data.source import Feed, Field, Pick, Source
from ..graph.ops.logic import Cast
from ..graph.ops.site import Site
from ..graph.value import Value
from ..kernels.arrays import Array, sparse_zeros
from ..runtime.executable import Seeds
from .decisions import Decided, find_decision
from .endings import find_ending
from .figures import Evaluation, Mistake
from .objective import Objective
from .terms import EntropyScore, Score, Term, consecutive

_Read = tuple[list[Value], Decided | None]


class Scoring:
    """One that `evaluates` measures more than a step does, and with `top_k` all that a full
    evaluation reports.

    With `passes_on`, what a program gives beyond the ports' outputs follows the figures.
    """

    def __init__(
        self,
        ports: Ports,
        objectives: Sequence[Objective],
        top_k: int | None = None,
        passes_on: bool = False,
        evaluates: bool = False,
        reviews: bool = False,
    ) -> None:
        self._ports, self._passes_on, self._is_full = ports, passes_on, bool(top_k)
        self._terms = []
        for o in objectives:
            metrics = [*o.metrics, *(o.evaluation_metrics if evaluates or top_k else ())]
            metrics += [*(o.report(top_k) if top_k else ()), *(o.reviews() if reviews else ())]
            self._terms.append(Term(o, metrics))
        self._kept = consecutive(0, [len(term.kept) for term in self._terms])
        self._places = consecutive(0, [term.size for term in self._terms])
        self.fields = [field for objective in objectives for field in objective.fields]
        self.is_selective = any(objective.loss.is_selective for objective in objectives)
        self.loss_weights = [objective.weight for objective in objectives]

    def read_by_losses(self, program: Program) -> tuple[list[Node], list[_Read], np.dtype[Any]]:
        """The program's nodes and those that find logits; for each objective, what it reads."""
        ports, producers, nodes = self._ports, program.producers(), list(program.nodes)
        values = {port.index: v for port, v in zip(ports.outputs, program.outputs, strict=False)}
        made = (value for node in nodes for value in node.outputs)
        floats = (v.dtype for v in chain(program.outputs, made) if v.dtype.kind == "f")
        float_type, found = next(floats), list[_Read]()
        for objective in (term.objective for term in self._terms):
            read, decided = [], None
            for position, port in enumerate(objective.ports):
                output = values[port.index]
                if port.index in objective.decisions:
                    decided = find_decision(producers, output)
                    assert decided is not None
                    output, extra = self._scores(decided, float_type)
                    producers.update((value, node) for node in extra for value in node.outputs)
                    nodes += extra
                if squash := objective.loss.squash_at(position):
                    output, extra = find_ending(producers, output).logits_for(squash, output)
                    nodes += extra
                read.append(output)
            found.append((read, decided))
        return nodes, found, float_type

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        (nodes, reads, float_type), batch = self.read_by_losses(program), self._ports.batch
        targets = {
            field: Value((batch, *feed.shape), float_type if feed.dtype.kind == "f" else feed.dtype)
            for field, feed in zip(self.fields, feeds, strict=True)
        }
        factors, figures, seeds = [], [], dict[Value, Value]()
        for term, (read, decided) in zip(self._terms, reads, strict=True):
            objective = term.objective
            own = [targets[field] for field in objective.fields]
            shapes = [*(port.sample_shape for port in objective.ports), *(t.shape[1:] for t in own)]
            factors.append(Value((batch,), float_type))
            is_common = own and not decided and EntropyScore.suits(term, read[0], own[0])
            op = (EntropyScore if is_common else Score)(term, batch, read, shapes)
            op.decided = decided
            inputs = [*read, *own, *([decided.answer] if decided else []), factors[-1]]
            row, *gradients = results = outputs_of(op, inputs)
            nodes.append(Node(op, inputs, results, term.loss.title, has_gradient=False))
            figures.append(row)
            seeds.update(zip(gradients, read, strict=True))
        figures += program.outputs[len(self._ports.outputs) :] if self._passes_on else []
        inputs = [*program.inputs, *targets.values(), *factors]
        return Program(nodes, inputs, figures).pruned(), seeds

    def of_means(
        self, parts: Sequence[Array], counts: Array, source: Source, pick: Pick
    ) -> list[Array]:
        """The rows of samples that ran in so many parts each, from their `Reading`."""
        given, results = iter(parts), []
        for term in self._terms:
            objective = term.objective
            outputs = [
                objective.mean_of(next(given).reshape(-1, *port.sample_shape), counts)
                for port in objective.ports
            ]
            targets = [source.feeds[field].read(pick) for field in objective.fields]
            results.append(np.empty((len(counts), term.width), np.float32))
            term.measure(outputs, targets, list(map(np.empty_like, outputs)), results[-1])
        return results

    def _scores(self, decided: Decided, dtype: np.dtype[Any]) -> tuple[Value, Sequence[Node]]:
        """A full evaluation needs no gradient, so it can judge a rounded number itself."""
        if decided.kind != "number" or not self._is_full:
            return decided.scores, decided.nodes
        op = Cast(Site("", [decided.answer], {}, [dtype]))
        node = Node(op, [decided.answer], outputs_of(op, [decided.answer]), "answer")
        return node.outputs[0], [*decided.nodes, node]

    def shares(self, source: Source, pick: Pick) -> list[Array]:
        """For each objective, the weight of each row, which is known before the model runs."""
        own = source.weights(pick.rows)
        return [
            own * term.loss.weights([source.feeds[f].read(pick) for f in term.objective.fields])
            if term.loss.is_selective and len(own)
            else own
            for term in self._terms
        ]

    def zeros(self, samples: int = 0) -> Array:
        """Behind the sums lie the rows that are kept of so many samples. Ranks add those too."""
        return sparse_zeros(self._places[-1].stop + samples * self._kept[-1].stop, np.float64)

    def _tables(self, sums: Array) -> list[Array]:
        table = sums[self._places[-1].stop :].reshape(-1, self._kept[-1].stop or 1)
        return [table[:, columns] for columns in self._kept]

    def add(
        self, sums: Array, results: Sequence[Array], weights: Array, positions: Array | None = None
    ) -> None:
        for i, (term, rows) in enumerate(zip(self._terms, results, strict=False)):
            own = sums[self._places[i]]
            if term.is_plain_sum:
                own += weights.dot(rows)
                continue
            own[:2] += weights @ rows[:, :2]
            for metric, columns, part in term.metrics:
                if not metric.keeps_rows:
                    metric.add(own[part], rows[:, columns], weights)
            if term.keeps_rows:
                self._tables(sums)[i][positions] = rows[:, term.kept]

    def weighted_losses(self, sums: Array) -> list[float]:
        """Sums are divided only after threads and ranks have added theirs."""
        return [
            weight * sums.item(place.start) / (sums.item(place.start + 1) or math.inf)
            for weight, place in zip(self.loss_weights, self._places, strict=True)
        ]

    def loss(self, sums: Array) -> float:
        return sum(self.weighted_losses(sums))

    def evaluation(self, sums: Array, samples: int) -> Evaluation:
        parts = zip(self._terms, self._places, self._tables(sums), strict=True)
        outputs = [term.figures(sums[place], table) for term, place, table in parts]
        accuracies = [output.accuracy for output in outputs if output.accuracy is not None]
        accuracy = float(np.mean(accuracies)) if accuracies else None
        return Evaluation(samples=samples, loss=self.loss(sums), accuracy=accuracy, outputs=outputs)

    def mistakes(self, sums: Array, source: Source) -> list[Mistake]:
        """The worst first."""
        tables = zip(self._terms, self._tables(sums), strict=True)
        found = [pair for term, table in tables for pair in term.mistakes(table, source)]
        found.sort(key=lambda pair: (pair[0], pair[1].loss), reverse=True)
        return [mistake for _, mistake in found]


class Reading(NamedTuple):
    """A tail that gives what the losses would read."""

    scoring: Scoring
    fields: Sequence[Field] = ()

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        nodes, reads, _ = self.scoring.read_by_losses(program)
        return Program(nodes, program.inputs, [v for read, _ in reads for v in read]).pruned(), {}
