"""Features that stand in for classes of which there are no samples.

Most come from the new samples, turned, shifted or enlarged until the model sees something else in
them: they are of the same domain, but not of the class. The rest have their channels shuffled.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..data.source import Feed, Pick, Source
from ..kernels.arrays import Array

_COUNT = 1200
_DISTURBED, _DISTURBED_SHARE = 240, 0.85
_SHORTEST_AXIS = 5  # Shorter ones are channels.
_LIKENESS = (0.25, 0.5)  # What a shuffled one keeps of a new sample.
_LEAD, _PUSHES = 2.0, 8  # Of its class's logit over the next.


def stand_ins(
    source: Source, features_of: Callable[[Source], Array], new: Array, seed: int
) -> tuple[Array, float]:
    """`new` are the features of `source`. The number is the share that came out unlike them."""
    rng, rounds = np.random.default_rng([seed, 8]), math.ceil(_DISTURBED / len(source))
    few = source.drawn(_DISTURBED, seed)
    found = np.concatenate([features_of(_disturbed(few, (seed, 9, i))) for i in range(rounds)])
    distances, own = (np.linalg.norm(x - new.mean(axis=0), axis=1) for x in (found, new))
    # A turned flower is still that flower.
    unlike = found[(distances > np.median(own)) & np.isfinite(distances)]
    count = int(_COUNT * _DISTURBED_SHARE * len(unlike) / len(found))
    share = rng.uniform(*_LIKENESS, (_COUNT - count, 1)).astype(np.float32)
    kept, shuffled = (rng.choice(new, _COUNT - count) for _ in range(2))
    mixed = share * kept + (1 - share) * rng.permuted(shuffled, axis=1)
    disturbed = rng.choice(unlike, count) if count else unlike[:0]
    return np.concatenate([disturbed, mixed]), len(unlike) / len(found)


def as_old_classes(x: Array, weights: Array, bias: Array, seed: int) -> Array:
    """Moves each the shortest way to where the old head takes it for a class drawn at random."""
    wanted = np.random.default_rng([seed, 10]).integers(len(weights), size=len(x))
    for _ in range(_PUSHES):
        logits = x @ weights.T + bias
        own = logits[np.arange(len(x)), wanted]
        logits[np.arange(len(x)), wanted] = -np.inf
        way = weights[wanted] - weights[logits.argmax(axis=1)]
        lack = np.maximum(logits.max(axis=1) + _LEAD - own, 0)
        x = x + way * (lack / np.maximum((way * way).sum(axis=1), 1e-12))[:, None]
    return x


def _disturbed(source: Source, seed: tuple[int, ...]) -> Source:
    feeds = {
        field: _Disturbed(feed, seed) if field.role == "input" and not feed.holds_for_all else feed
        for field, feed in source.feeds.items()
    }
    return replace(source, feeds=feeds)


class _Disturbed(Feed):
    def __init__(self, feed: Feed, seed: tuple[int, ...]) -> None:
        self.column, self.shape, self.dtype = feed.column, feed.shape, feed.dtype
        self._feed, self._seed = feed, seed

    def fill(self, pick: Pick, out: Array) -> None:
        self._feed.fill(pick, out)
        for row, sample in zip(pick.rows.tolist(), out.reshape(-1, 1, *self.shape), strict=True):
            sample[...] = _disturb(sample, np.random.default_rng([*self._seed, row])).copy()


def _disturb(sample: Array, rng: np.random.Generator) -> Array:
    axes = [axis for axis, size in enumerate(sample.shape) if size >= _SHORTEST_AXIS]
    is_square = len(axes) > 1 and sample.shape[axes[0]] == sample.shape[axes[1]]
    way = rng.choice(["turn", "flip", "shift", "enlarge"], p=[1 / 3, 1 / 6, 1 / 4, 1 / 4])
    if way == "turn" and is_square:
        return np.rot90(sample, rng.choice([1, 3]), (axes[0], axes[1]))
    if way in ("turn", "flip"):
        return np.flip(sample, tuple(axes))
    for axis in axes:
        size = sample.shape[axis]
        if way == "shift":
            sample = np.roll(sample, int(size * rng.uniform(0.2, 0.8)), axis)
        else:
            part = int(size * rng.uniform(0.35, 0.7))
            sample = sample.take(
                rng.integers(size - part + 1) + np.arange(size) * part // size, axis
            )
    return sample
