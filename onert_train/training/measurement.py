"""Runs forward passes over samples, and sums their losses and metrics.

A `Scoring` appends the losses and metrics to the compiled model, and keeps their running totals in
one flat array, the `sums`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..data.sampler import Sampler
from ..errors import DivergedError
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..tasks.metrics.results import Evaluation
from ..tasks.scoring.scoring import Scoring
from .batch_losses import read_loss_arguments, score_dataset
from .distributed import Cluster

ProgressReport = Callable[[int, int], None]
"""Is called with the number of samples done, and their total."""


def iterate_rows(
    executable: Executable, scoring: Scoring, sampler: Sampler
) -> Iterator[tuple[Array, Sequence[Array]]]:
    """Yield each batch's dataset rows, and for each objective the losses and metrics by sample."""
    if scoring.spans_batch:
        yield sampler.rows, score_dataset(executable, scoring, sampler, Cluster(), None)
        return
    for batch in executable.iterate_batches(sampler, sampler.rows):
        if sampler.part_counts is None:
            # For each loss, the factor on each sample's gradient. No gradient is needed here.
            no_gradient = [np.zeros(len(batch.rows))] * len(scoring.loss_weights)
            yield batch.rows, executable.run(sampler, batch, scoring, no_gradient)
        else:  # Long recordings run window by window, and are then scored as a whole.
            arguments = read_loss_arguments(executable, scoring, sampler, batch, in_parts=True)
            yield batch.rows, scoring.score(arguments)


def sum_scores(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    cluster: Cluster,
    report_progress: ProgressReport | None = None,
) -> Array:
    """Return the scoring's sums over all samples. Each rank runs its share of them."""
    sums = scoring.make_sums(len(sampler))
    if scoring.spans_batch:
        with executable.limit_threads():
            rows_by_objective = score_dataset(
                executable, scoring, sampler, cluster, report_progress
            )
        scoring.accumulate(sums, rows_by_objective, np.ones(len(sampler)), np.arange(len(sampler)))
        return sums
    positions = cluster.take_share(np.arange(len(sampler)))
    done = 0
    with executable.limit_threads():
        for rows, results in iterate_rows(executable, scoring, sampler.subset(positions)):
            batch_positions = positions[done : done + len(rows)]
            scoring.accumulate(sums, results, sampler.get_weights(rows), batch_positions)
            done += len(rows)
            if report_progress:
                report_progress(done, len(positions))
    cluster.all_reduce(sums)
    return sums


def measure(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    cluster: Cluster,
    report_progress: ProgressReport | None = None,
    list_mistakes: bool = False,
) -> Evaluation:
    """Return the loss and metrics of the samples. A loss that is not finite is an error."""
    sums = sum_scores(executable, scoring, sampler, cluster, report_progress)
    if not np.isfinite(sums).all():
        # Rerun the samples one by one, without a backward pass, to find the operator.
        location = executable.locate_non_finite(
            sampler, scoring, [0] * len(scoring.loss_weights), False
        )
        raise DivergedError(f"the loss is not finite, {location or 'in its sum'}")
    evaluation = scoring.make_evaluation(sums, len(sampler))
    if list_mistakes:
        return replace(evaluation, mistakes=scoring.list_mistakes(sums, sampler))
    return evaluation
