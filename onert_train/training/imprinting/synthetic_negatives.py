"""Makes feature vectors that stand in for the old classes, of which there are no samples.

Most come from the new samples, which are rotated, flipped, shifted or zoomed until the model sees
something else in them. Those are from the same domain, but not of the same class. The rest are the
new samples' features, mixed with features whose channels are shuffled. The hardest negatives lie
near the new samples, and are moved just so far that the model is sure of an old class.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.feed import BatchIndex, Feed
from ...data.sampler import Sampler
from ...kernels.arrays import Array
from ...random_streams import Stream

_NUM_NEGATIVES = 1200
_NUM_DISTORTED = 240  # About this many distorted samples run through the backbone.
_MAX_DISTORTED_SHARE = 0.85  # Of the negatives.
_UNSHUFFLED_SHARE_RANGE = (0.25, 0.5)  # The weight of a real feature vector in a mixed one.

_DISTORTION_PROBABILITIES = {"rotate": 1 / 3, "flip": 1 / 6, "shift": 1 / 4, "zoom": 1 / 4}
_MIN_SPATIAL_SIZE = 5  # Shorter axes are taken for channels, and are not distorted.
# These are shares of an axis's length.
_SHIFT_RANGE = (0.2, 0.8)
_CROP_RANGE = (0.35, 0.7)

_LOGIT_MARGIN = 2.0  # A negative's class should lead the next best class by this much.
_PUSH_STEPS = 8

_NUM_HARD_NEGATIVES = 1200
_HARD_NEGATIVE_MARGIN = 3.5  # The lead of the right logit, as training leaves it for a real sample.
_HARD_NEGATIVE_BLEND = 0.4  # The weight of an ordinary negative, beside a new sample.
_COVARIANCE_SHRINKAGE = 0.1


class SyntheticNegatives(NamedTuple):
    """The negatives, and how well the model tells the new samples from distorted copies."""

    features: Array
    separability: float  # The share of the copies whose features are unlike the new samples'.


def make_synthetic_negatives(
    new_samples: Sampler,
    new_features: Array,
    extract_features: Callable[[Sampler], Array],
    seed: int,
) -> SyntheticNegatives:
    """Return negatives for these samples, whose features are `new_features`."""
    subset = new_samples.random_subset(_NUM_DISTORTED, seed)
    copies = [
        _with_distortion(subset, (seed, Stream.NEGATIVE_DISTORTION, repeat))
        for repeat in range(math.ceil(_NUM_DISTORTED / len(new_samples)))
    ]
    distorted = np.concatenate([extract_features(sampler) for sampler in copies])

    # A rotated flower is still that flower, so only copies far from the new samples are negatives.
    centroid = new_features.mean(axis=0)
    typical_distance = np.median(np.linalg.norm(new_features - centroid, axis=1))
    distances = np.linalg.norm(distorted - centroid, axis=1)
    distant = distorted[(distances > typical_distance) & np.isfinite(distances)]
    num_distant = int(_NUM_NEGATIVES * _MAX_DISTORTED_SHARE * len(distant) / len(distorted))

    rng = np.random.default_rng([seed, Stream.NEGATIVE_MIXING])
    negatives = _mix_with_shuffled(new_features, _NUM_NEGATIVES - num_distant, rng)
    if num_distant:
        negatives = np.concatenate([rng.choice(distant, num_distant), negatives])
    return SyntheticNegatives(negatives, len(distant) / len(distorted))


def _mix_with_shuffled(features: Array, count: int, rng: np.random.Generator) -> Array:
    """Return blends of a random feature vector and another one with its channels shuffled."""
    share = rng.uniform(*_UNSHUFFLED_SHARE_RANGE, (count, 1)).astype(np.float32)
    unshuffled = rng.choice(features, count)
    shuffled = rng.permuted(rng.choice(features, count), axis=1)
    return np.asarray(share * unshuffled + (1 - share) * shuffled)


def push_into_old_classes(features: Array, weights: Array, bias: Array, seed: int) -> Array:
    """Move each feature vector until the old head assigns it to a randomly drawn class.

    Each step takes the shortest way to a margin over the class that is the best rival so far.
    """
    rng = np.random.default_rng([seed, Stream.NEGATIVE_CLASSES])
    targets = rng.integers(len(weights), size=len(features))
    return _push(features, targets, weights, bias, weights, _LOGIT_MARGIN)


def make_hard_negatives(
    new_features: Array, negatives: Array, weights: Array, bias: Array, seed: int
) -> Array:
    """Return features near the new samples that the old head surely assigns to an old class.

    They are moved along the features' covariance, as the class means of linear discriminant
    analysis differ. The shortest way would leave the region in which real features lie.
    """
    rng = np.random.default_rng([seed, Stream.HARD_NEGATIVES])
    near = rng.choice(new_features, _NUM_HARD_NEGATIVES)
    features = near + _HARD_NEGATIVE_BLEND * (rng.choice(negatives, len(near)) - near)
    targets = rng.integers(len(weights), size=len(features))

    spread = np.concatenate([negatives, near[: len(negatives) // 3]])
    spread = spread - spread.mean(axis=0)
    contrasts = weights - weights.mean(axis=0)
    directions = (contrasts @ spread.T) @ spread / len(spread)
    directions += _COVARIANCE_SHRINKAGE * spread.var(axis=0).mean() * contrasts
    return _push(features, targets, weights, bias, directions, _HARD_NEGATIVE_MARGIN)


def _push(
    features: Array, targets: Array, weights: Array, bias: Array, directions: Array, margin: float
) -> Array:
    """Move features along the classes' `directions` until their target leads by `margin`."""
    rows = np.arange(len(features))
    for _ in range(_PUSH_STEPS):
        logits = features @ weights.T + bias
        target_logits = logits[rows, targets]
        logits[rows, targets] = -np.inf
        rivals = logits.argmax(axis=1)
        shortfall = np.maximum(logits[rows, rivals] + margin - target_logits, 0)
        direction = directions[targets] - directions[rivals]
        gain = (direction * (weights[targets] - weights[rivals])).sum(axis=1)
        features = features + direction * (shortfall / np.maximum(gain, 1e-12))[:, None]
    return features


def _with_distortion(sampler: Sampler, seed: tuple[int, ...]) -> Sampler:
    """Return the same samples with their inputs distorted at random."""
    feeds = dict(sampler.feeds)
    for field, feed in sampler.feeds.items():
        if field.role == "input" and not feed.is_constant:
            feeds[field] = _DistortedFeed(feed, seed)
    return replace(sampler, feeds=feeds)


class _DistortedFeed(Feed):
    """Wraps an input's reader, and distorts each sample depending only on the seed and its row."""

    def __init__(self, feed: Feed, seed: tuple[int, ...]) -> None:
        self.column = feed.column
        self.shape = feed.shape
        self.dtype = feed.dtype
        self._feed = feed
        self._seed = seed

    def fill(self, batch: BatchIndex, out: Array) -> None:
        self._feed.fill(batch, out)
        for row, sample in zip(batch.rows.tolist(), out.reshape(-1, 1, *self.shape), strict=True):
            sample[...] = _distort(sample, np.random.default_rng([*self._seed, row])).copy()


def _distort(sample: Array, rng: np.random.Generator) -> Array:
    """Return the sample rotated, flipped, shifted with wrap-around, or zoomed in."""
    axes = [axis for axis, size in enumerate(sample.shape) if size >= _MIN_SPATIAL_SIZE]
    is_square = len(axes) > 1 and sample.shape[axes[0]] == sample.shape[axes[1]]
    kind = rng.choice(list(_DISTORTION_PROBABILITIES), p=list(_DISTORTION_PROBABILITIES.values()))
    if kind == "rotate" and is_square:
        return np.rot90(sample, rng.choice([1, 3]), (axes[0], axes[1]))
    if kind in ("rotate", "flip"):
        return np.flip(sample, tuple(axes))
    for axis in axes:
        size = sample.shape[axis]
        if kind == "shift":
            sample = np.roll(sample, int(size * rng.uniform(*_SHIFT_RANGE)), axis)
        else:  # Stretch a random crop to the full size, by nearest neighbour.
            crop_size = int(size * rng.uniform(*_CROP_RANGE))
            crop_start = rng.integers(size - crop_size + 1)
            sample = sample.take(crop_start + np.arange(size) * crop_size // size, axis)
    return sample
