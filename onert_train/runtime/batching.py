"""Strategies for placing the rows of a batch into lanes.

A row is a sample's index in the dataset. A lane is one inference of the model, and a micro-batch is
a number of lanes.
"""

import numpy as np

from ..data.ports import Ports
from ..data.sampler import Sampler, round_to_bucket
from ..data.text.sequences import SequenceColumn, find_sequence_column
from ..kernels.arrays import Array
from .engine import Engine
from .packing import pack_sequences
from .planning import LaneSpan
from .worker import BatchJob


class Batching:
    """The default strategy: each invocation of the model takes one lane.

    For another strategy, set `span` and override `run`, and return it from `choose_batching`.
    """

    # The typical and the maximum number of lanes per invocation, for planning memory.
    span = LaneSpan()

    def run(self, engine: Engine, job: BatchJob) -> list[Array]:
        """Run the job, and return each output as (rows, elements)."""
        return engine.run(job)


class PackedBatching(Batching):
    """Sequence packing: each position takes one lane, and a row's result is the sum over those."""

    def __init__(self, sequences: SequenceColumn) -> None:
        self._sequences = sequences
        typical = int(round_to_bucket(sequences.mean_length))
        maximum = int(round_to_bucket(sequences.max_length))
        self.span = LaneSpan(typical, maximum)

    def run(self, engine: Engine, job: BatchJob) -> list[Array]:
        rows = job.batch_index.rows
        lane_rows, owners, micro_batches = pack_sequences(
            self._sequences, rows, job.plan.lanes, job.plan.workers
        )
        # Padding belongs to one extra row after the batch, with weight 0. Its sum is discarded.
        lane_weights = [np.append(weights, 0)[owners] for weights in job.row_weights]
        job = job._replace(
            batch_index=lane_rows, row_weights=lane_weights, micro_batches=micro_batches
        )
        totals = []
        for result in engine.run(job):
            total = np.zeros((len(rows) + 1, result.shape[1]))
            np.add.at(total, owners, result)
            totals.append(total[:-1])
        return totals


_DEFAULT_BATCHING = Batching()


def choose_batching(ports: Ports, sampler: Sampler) -> Batching:
    """Pack token sequences if the model's lanes are positions, and otherwise use the default.

    A decoder that keeps a KV cache, as in generation, is fed explicit positions and is not packed.
    """
    if (
        ports.decoder
        and not ports.decoder.keeps_kv_cache
        and (sequences := find_sequence_column(sampler))
    ):
        return PackedBatching(sequences)
    return _DEFAULT_BATCHING


def has_uniform_rows(sampler: Sampler) -> bool:
    """Return whether all rows have the same shapes: no shape inputs and no token sequences."""
    return not sampler.shape_feeds and not find_sequence_column(sampler)
