"""Computes losses and metrics that compare a batch's samples with each other.

A first forward pass keeps only the outputs, from which the loss and its gradient are computed for
the whole batch. The usual pass then takes each sample's part of that gradient back through the
model, one micro-batch at a time.

Gao et al. 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data.feed import BatchIndex
from ..data.identities import shuffle_in_runs
from ..data.sampler import Sampler
from ..kernels.arrays import Array, blocks
from ..random_streams import Stream
from ..runtime.executable import Executable
from ..tasks.scoring.scoring import LossArguments, LossInputsTail, Scoring
from .distributed import Cluster


class BatchLossResult(NamedTuple):
    """One objective's results for this rank's samples."""

    rows: Array  # The loss and the metrics of each sample.
    gradient: Array  # Of the batch's summed loss, for each sample's outputs laid end to end.


def read_loss_arguments(
    executable: Executable, scoring: Scoring, sampler: Sampler, batch: BatchIndex, in_parts: bool
) -> list[LossArguments]:
    """Run the model, and return each objective's outputs and targets.

    With `in_parts`, a long sample's outputs are averaged over all its windows.
    """
    tail = LossInputsTail(scoring)
    if in_parts and sampler.part_counts is not None:
        windows = executable.run_in_parts(sampler.with_rows(batch.rows), tail)
        return scoring.make_arguments(windows, sampler, batch, sampler.part_counts[batch.rows])
    return scoring.make_arguments(executable.run(sampler, batch, tail), sampler, batch)


def _gather_arguments(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    share: BatchIndex,
    cluster: Cluster,
    in_parts: bool,
) -> list[LossArguments]:
    """Return the outputs and targets of a whole batch, of which each rank runs its share."""
    local = []
    if len(share.rows):
        local = read_loss_arguments(executable, scoring, sampler, share, in_parts)
    by_rank = [arguments for arguments in cluster.gather_objects(local) if arguments]
    return [_join(parts, _interleave) for parts in zip(*by_rank, strict=True)]


def _interleave(shares: tuple[Array, ...]) -> Array:
    """Undo `Cluster.take_share`."""
    whole = np.empty((sum(map(len, shares)), *shares[0].shape[1:]), shares[0].dtype)
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole


def _join(
    parts: tuple[LossArguments, ...], join: Callable[[tuple[Array, ...]], Array]
) -> LossArguments:
    outputs, targets = zip(*parts, strict=True)
    return LossArguments(
        [join(arrays) for arrays in zip(*outputs, strict=True)],
        [join(arrays) for arrays in zip(*targets, strict=True)],
    )


def compute_batch_losses(
    executable: Executable, scoring: Scoring, sampler: Sampler, share: BatchIndex, cluster: Cluster
) -> dict[int, BatchLossResult]:
    """Return a training step's results for the losses that span the batch, by their position."""
    if not scoring.spans_batch:
        return {}
    arguments = _gather_arguments(executable, scoring, sampler, share, cluster, in_parts=False)
    results = {}
    for position, scorer in enumerate(scoring.scorers):
        if scorer.loss.spans_batch:
            rows, gradients = scorer.score(*arguments[position])
            flat = np.hstack([gradient.reshape(len(rows), -1) for gradient in gradients])
            results[position] = BatchLossResult(cluster.take_share(rows), cluster.take_share(flat))
    return results


def score_dataset(
    executable: Executable,
    scoring: Scoring,
    sampler: Sampler,
    cluster: Cluster,
    report_progress: Callable[[int, int], None] | None,
) -> list[Array]:
    """Return each objective's losses and metrics for all samples in order, on every rank.

    The batches are the same in every evaluation, so that their losses can be compared.
    """
    order = np.arange(len(sampler))
    if sampler.identities is not None:
        rng = np.random.default_rng([0, Stream.SHUFFLE])
        order = shuffle_in_runs(sampler.identities[sampler.rows], rng)
    batch_size = max(scorer.loss.evaluation_batch_size for scorer in scoring.scorers)
    rows_by_batch = []
    kept_arguments = []
    for block in blocks(len(order), batch_size):
        share = sampler.make_batch(cluster.take_share(sampler.rows[order[block]]))
        arguments = _gather_arguments(executable, scoring, sampler, share, cluster, in_parts=True)
        rows_by_batch.append(scoring.score(arguments))
        if any(scorer.compares_samples for scorer in scoring.scorers):
            kept_arguments.append(arguments)
        if report_progress:
            report_progress(block.stop, len(order))
    results = [np.concatenate(batches) for batches in zip(*rows_by_batch, strict=True)]
    for position, parts in enumerate(zip(*kept_arguments, strict=True)):
        scoring.scorers[position].compare_samples(*_join(parts, np.concatenate), results[position])
    return [rows[np.argsort(order)] for rows in results]
