"""Sample orders in which each batch has several samples of each of its identities.

An *identity* is what an embedding should tell apart: a person, an intent, or one pair of texts.
Hermans et al. 2017, "In Defense of the Triplet Loss for Person Re-Identification".
"""

from collections import Counter
from itertools import chain, count, cycle, islice

import numpy as np

from ..kernels.arrays import Array

SAMPLES_PER_IDENTITY = 4  # In a row, and so mostly in one batch.


def _shuffle_by_identity(identities: Array, rng: np.random.Generator) -> list[Array]:
    """Return each identity's positions in a random order."""
    order = rng.permutation(len(identities))
    order = order[np.argsort(identities[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(identities[order])) + 1)


def shuffle_in_runs(identities: Array, rng: np.random.Generator) -> Array:
    """Return every position once, in shuffled runs of one identity each."""
    runs = [
        run
        for positions in _shuffle_by_identity(identities, rng)
        for run in np.array_split(positions, -(-len(positions) // SAMPLES_PER_IDENTITY))
    ]
    return np.concatenate([runs[index] for index in rng.permutation(len(runs))])


def draw_balanced(identities: Array, batch_size: int, rng: np.random.Generator) -> Array:
    """Return an epoch's positions, in rounds that have one run of each identity.

    No batch has a sample twice, since that would be its own nearest neighbour.
    """
    members = _shuffle_by_identity(identities, rng)
    queues = [cycle(positions.tolist()) for positions in members]
    turns = chain.from_iterable(rng.permutation(len(members)).tolist() for _ in count())
    drawn: list[int] = []
    while len(drawn) < len(identities):
        end = min(len(drawn) + batch_size, len(identities))
        taken = Counter[int]()
        while len(drawn) < end:
            index = next(turns)
            size = min(SAMPLES_PER_IDENTITY, len(members[index]) - taken[index], end - len(drawn))
            drawn += islice(queues[index], size)
            taken[index] += size
    return np.array(drawn)
