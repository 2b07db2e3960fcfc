"""Finds samples that are equal, or much closer to each other than to any others.

The second is Lowe's ratio test (2004, "Distinctive Image Features from Scale-Invariant Keypoints").
"""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array
from .alignment import compute_outlines, measure_aligned_distances
from .features import Descriptors
from .fingerprints import THUMBNAIL_SIDE
from .neighbours import Neighbours, find_neighbours, sort_rows

MAX_INEXACT_SCORE = 0.999  # Only equal samples get the score 1.

_NEIGHBOURS = 6  # The last of them measures how close samples usually are in that region.
_MIN_SAMPLES = 2 * _NEIGHBOURS  # Fewer cannot show that, so only equal ones are found.
# In a crowd of near-duplicates that distance is tiny, so it is at least this share of its median.
_MIN_RELATIVE_SCALE = 0.5


# The ratios of distances below which two samples are copies.
_MAX_FEATURE_RATIO = 0.4
_MAX_FINGERPRINT_RATIO = 0.5
_MAX_THUMBNAIL_RATIO = 0.33
_MAX_RATIO_OF_NUMBERS = 0.25
_MAX_CHANCE = 1e-3  # How often unrelated samples may come that close, where dimensions are few.


class Duplicate(NamedTuple):
    """A sample and an earlier one that it repeats, by index."""

    sample: int
    original: int
    score: float  # 1 if they are equal, and 0.5 at the ratio at which they just count as copies.


def find_duplicates(
    descriptors: Descriptors, splits: Array, rng: np.random.Generator
) -> list[Duplicate]:
    """Return each sample's likeliest original in its own split, and in any earlier split.

    `splits` has each sample's split, in ascending order.
    """
    duplicates = []
    first_in_split: dict[tuple[bytes, int], int] = {}
    copies: dict[bytes, list[int]] = {}  # Each distinct sample's first index in each split.
    for index, split in enumerate(splits.tolist()):
        key = hashlib.sha256(descriptors.fingerprints[index].tobytes()).digest()
        if (original := first_in_split.setdefault((key, split), index)) == index:
            copies.setdefault(key, []).append(index)
        else:
            duplicates.append(Duplicate(index, original, 1.0))
        if splits[copies[key][0]] != split:
            duplicates.append(Duplicate(index, copies[key][0], 1.0))

    distinct = np.array([indices[0] for indices in copies.values()])
    if len(distinct) >= _MIN_SAMPLES:
        if len(distinct) < len(splits):
            descriptors = descriptors._replace(
                features=descriptors.features[distinct],
                fingerprints=descriptors.fingerprints[distinct],
            )
        for neighbours, max_ratio in _search(descriptors, rng):
            for later, earlier, score in _find_close_pairs(neighbours, max_ratio):
                duplicates.append(Duplicate(int(distinct[later]), int(distinct[earlier]), score))

    best: dict[tuple[int, bool], Duplicate] = {}
    for duplicate in sorted(duplicates, key=lambda duplicate: -duplicate.score):
        is_leak = splits[duplicate.sample] != splits[duplicate.original]
        best.setdefault((duplicate.sample, bool(is_leak)), duplicate)
    return list(best.values())


def _search(
    descriptors: Descriptors, rng: np.random.Generator
) -> Iterator[tuple[Neighbours, float]]:
    """Yield the samples' neighbours by each measure, with the ratio below which they are copies."""
    by_fingerprint = partial(find_neighbours, descriptors.fingerprints, _NEIGHBOURS, rng)
    if descriptors.kind == "numbers":
        yield _limit_by_chance(by_fingerprint(), _MAX_RATIO_OF_NUMBERS)
        return
    by_features = find_neighbours(descriptors.features, _NEIGHBOURS, rng)
    yield _limit_by_chance(by_features, _MAX_FEATURE_RATIO)
    if descriptors.kind == "image":
        yield _align_neighbours(descriptors.fingerprints, by_features, rng), _MAX_THUMBNAIL_RATIO
    else:
        yield _limit_by_chance(by_fingerprint(), _MAX_FINGERPRINT_RATIO)


def _limit_by_chance(neighbours: Neighbours, max_ratio: float) -> tuple[Neighbours, float]:
    """Lower the ratio for samples that span few dimensions, where close pairs occur by chance.

    In d dimensions, the ratio r has a chance of about r**d. The estimate of d is Levina and
    Bickel's (2004), without the nearest neighbour, which may be a copy.
    """
    distances = np.maximum(neighbours.distances, 1e-30)
    inverse_dimension = np.median(np.log(distances[:, -1:] / distances[:, 1:-1]).mean(axis=1))
    return neighbours, min(max_ratio, _MAX_CHANCE ** float(inverse_dimension))


def _align_neighbours(
    fingerprints: Array, by_features: Neighbours, rng: np.random.Generator
) -> Neighbours:
    """Return the nearest images by features and by outline, with their distances once aligned."""
    thumbnails = fingerprints.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    half = _NEIGHBOURS // 2
    by_outline = find_neighbours(compute_outlines(thumbnails), half, rng)
    indices = np.hstack([by_features.indices[:, :half], by_outline.indices])
    pairs = np.column_stack([np.arange(len(indices)).repeat(_NEIGHBOURS), indices.ravel()])
    distances = measure_aligned_distances(thumbnails, pairs).reshape(indices.shape)
    distances, indices = sort_rows(distances, indices)
    return Neighbours(indices, distances)


def _find_close_pairs(neighbours: Neighbours, max_ratio: float) -> list[Duplicate]:
    indices, distances = neighbours
    scales = np.maximum(distances[:, -1], _MIN_RELATIVE_SCALE * np.median(distances[:, -1]))
    ratios = distances / np.maximum(np.sqrt(scales[:, None] * scales[indices]), 1e-30)
    pairs = []
    for sample, rank in np.argwhere((ratios < max_ratio) & (scales > 0)[:, None]).tolist():
        earlier, later = sorted((sample, int(indices[sample, rank])))
        score = min(MAX_INEXACT_SCORE, 1 - float(ratios[sample, rank]) / max_ratio / 2)
        pairs.append(Duplicate(later, earlier, score))
    return pairs
