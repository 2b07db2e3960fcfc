"""Teaches appended classes without samples of the old ones, whose outputs stay as they are.

Training on the new classes alone would make them win everywhere. So only their rows of the head
are fitted, against stand-ins for the old classes.
"""

import numpy as np

from ..data.source import Source
from ..edits.more_classes import find_classifier
from ..errors import SettingsError
from ..graph.ir import Tensor
from ..graph.storage import real_values, rounded
from ..kernels.arrays import Array
from ..tasks.naming import listing
from .problem import Problem
from .run import Run
from .stand_ins import as_old_classes, stand_ins

_ENOUGH_SAMPLES, _ENOUGH_SHARE = 10, 0.25  # Of each old class; the share of the largest new one's.
_MOST_PER_CLASS, _MOST_OLD = 200, 1000
_STEPS, _RATE, _DECAY = 150, 0.05, 0.2
# The share of the new samples that must win. Where the model hardly tells them from their
# disturbed copies, it hardly tells them from the old classes, and each one costs some of those.
_DISTINCT, _RECALL = (0.9, 0.97), (0.7, 0.92)
_MARGIN = 0.1  # Rounding must not undo a win.


def lacks_old_classes(problem: Problem) -> bool:
    if not (kept := problem.kept_classes):
        return False
    if (labels := problem.task.strata(problem.training)) is None:
        raise SettingsError("--add-classes needs one class per sample")
    return bool(len(_scarce(labels, kept)))


def _scarce(labels: Array, kept: int) -> Array:
    counts = np.bincount(labels, minlength=kept + 1)
    return np.flatnonzero(counts[:kept] < max(_ENOUGH_SAMPLES, _ENOUGH_SHARE * counts[kept:].max()))


def imprint(run: Run) -> None:
    problem, learner, kept, seed = (
        run.problem,
        run.learner,
        run.problem.kept_classes,
        run.settings.seed,
    )
    task, graph, current = problem.task, problem.trainable.graph, learner.tensors()
    head, labels = find_classifier(graph, task.outputs[0]), task.strata(problem.training)
    if labels is None or not {head.weights, head.bias} <= current.keys():
        raise SettingsError("--add-classes needs the last layer to train in full")
    weights, bias = current[head.weights].reshape(len(current[head.bias]), -1), current[head.bias]
    offsets = sum(
        (real_values(graph.tensors[i]).ravel() for i in head.offsets), np.zeros_like(bias)
    )
    old_weights, old_bias = weights[:kept], (bias + offsets)[:kept]

    def features_of(source: Source) -> Array:
        values = learner.values_at(head.features, source)
        return np.asarray(values.reshape(len(source), -1, weights.shape[1]).mean(axis=1))

    positions = _some_of_each(labels, kept, np.random.default_rng([seed, 7]))
    source, y = problem.training.subset(positions), np.maximum(labels[positions] - kept + 1, 0)
    x = features_of(source)
    others, distinct = stand_ins(source.subset(y > 0), features_of, x[y > 0], seed)
    recall = np.interp(distinct, _DISTINCT, _RECALL)
    with learner.limited():
        x = np.concatenate([x, as_old_classes(others, old_weights, old_bias, seed)])
        y, rivals = np.pad(y, (0, len(others))), (x @ old_weights.T + old_bias).max(axis=1)
        present = np.unique(y[y > 0])  # A class without samples stays one that never wins.
        weights[kept + present - 1] = _fit(x, np.searchsorted(np.r_[0, present], y), rivals)
        _fit_into_the_scale(weights, graph.tensors[head.weights])
        for row, own in ((kept + new - 1, y == new) for new in present):
            leads = x[own] @ weights[row] + offsets[row] - rivals[own]
            bias[row] = -np.quantile(leads, 1 - recall, method="lower") + _MARGIN
    learner.assign({index: current[index] for index in (head.weights, head.bias)})
    run.publish(learner)
    names = task.objectives[0].class_names
    scarce = listing(names[index] for index in _scarce(labels, kept).tolist())
    run.notify(
        f"The data has too few samples of the old classes {scarce}, so only the new classes' "
        f"weights were fitted. Some old samples would do better: with {_ENOUGH_SAMPLES} of each "
        "class, and a quarter as many as of a new one, the whole model trains."
    )
    if distinct < _DISTINCT[1]:
        run.notify(
            "Warning: the new samples do not stand out clearly for this model, so they may take "
            "over old classes that look alike. Check those with --validation-data or `eval`."
        )


def _some_of_each(labels: Array, kept: int, rng: np.random.Generator) -> Array:
    groups = np.where(labels < kept, -1, labels)
    drawn = [
        rng.permutation(np.flatnonzero(groups == group))[
            : _MOST_OLD if group < 0 else _MOST_PER_CLASS
        ]
        for group in np.unique(groups)
    ]
    return np.sort(np.concatenate(drawn))


def _fit(x: Array, y: Array, rivals: Array) -> Array:
    """The rows of a softmax whose class 0 is the best old class, by Adam."""
    centre, size = x.mean(axis=0), float(x.std(axis=0).mean()) or 1.0
    x = np.c_[(x - centre) / size, np.ones(len(x), np.float32)]
    shares = (1 / np.bincount(y)[y] / len(np.unique(y))).astype(np.float32)[:, None]
    w, first, second = np.zeros((3, y.max(), x.shape[1]), np.float32)
    w[:, -1] = rivals.mean()
    for step in range(1, _STEPS + 1):
        logits = np.c_[rivals, x @ w.T]
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(y)), y] -= 1
        gradient = (errors[:, 1:] * shares).T @ x
        gradient[:, :-1] += _DECAY * w[:, :-1]
        first += 0.1 * (gradient - first)
        second += (gradient * gradient - second) / min(step, 100)
        w -= _RATE * (1 - step / _STEPS) * first / (np.sqrt(second) + 1e-8)
    return np.asarray(w[:, :-1] / size)


def _fit_into_the_scale(weights: Array, tensor: Tensor) -> None:
    """A scale that all rows share must not grow, or the old ones would be rounded anew."""
    if tensor.quantization and tensor.quantization.scale.size == 1:
        weights[...] = rounded(tensor, weights, tensor.quantization)
