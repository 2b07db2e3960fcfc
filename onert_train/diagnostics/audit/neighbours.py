"""Nearest neighbours by Euclidean distance, in time and memory that grow with the samples.

Small sets are searched exactly. Larger ones are searched within the leaves of random projection
trees (Dasgupta and Freund 2008), which near-duplicates nearly always share in some tree.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, blocks

_TREES = 6
_LEAF_SIZE = 2000
_BLOCK_ROWS = 512


class Neighbours(NamedTuple):
    """For each point, its nearest other points and their distances, the nearest first."""

    indices: Array
    distances: Array


def find_neighbours(points: Array, count: int, rng: np.random.Generator) -> Neighbours:
    """Return `count` neighbours of each point. There must be more points than that."""
    if len(points) <= _TREES * _LEAF_SIZE:
        return _search_exactly(points, count)
    indices = np.zeros((len(points), _TREES, count), np.intp)
    distances = np.zeros(indices.shape, np.float32)
    for tree in range(_TREES):
        for leaf in _split_into_leaves(points, np.arange(len(points)), rng):
            found = _search_exactly(points[leaf], count)
            indices[leaf, tree] = leaf[found.indices]
            distances[leaf, tree] = found.distances
    by_index = sort_rows(indices.reshape(len(points), -1), distances.reshape(len(points), -1))
    indices, distances = by_index
    distances[:, 1:][indices[:, 1:] == indices[:, :-1]] = np.inf  # Several trees have found these.
    distances, indices = sort_rows(distances, indices)
    return Neighbours(indices[:, :count], distances[:, :count])


def _split_into_leaves(points: Array, members: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Halve the members along the line between two of them, until the parts are small."""
    if len(members) <= _LEAF_SIZE:
        yield members
        return
    first, second = points[rng.choice(members, 2, replace=False)]
    parts = blocks(len(members), _LEAF_SIZE)
    positions = np.concatenate([points[members[part]] @ (first - second) for part in parts])
    for half in np.array_split(members[np.argsort(positions, kind="stable")], 2):
        yield from _split_into_leaves(points, half, rng)


def _search_exactly(points: Array, count: int) -> Neighbours:
    points = points - points.mean(axis=0)  # Smaller norms lose fewer digits below.
    squared_norms = np.square(points).sum(axis=1)
    indices = np.zeros((len(points), count), np.intp)
    distances = np.zeros(indices.shape, np.float32)
    for block in blocks(len(points), _BLOCK_ROWS):
        partial = squared_norms - 2 * points[block] @ points.T
        np.fill_diagonal(partial[:, block], np.inf)
        indices[block] = np.argpartition(partial, count - 1, axis=1)[:, :count]
        squared = np.take_along_axis(partial, indices[block], axis=1) + squared_norms[block, None]
        distances[block] = np.sqrt(squared.clip(0))
    distances, indices = sort_rows(distances, indices)
    return Neighbours(indices, distances)


def sort_rows(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort each row of `keys`, and reorder `values` alike."""
    order = np.argsort(keys, axis=1, kind="stable")
    return np.take_along_axis(keys, order, axis=1), np.take_along_axis(values, order, axis=1)
