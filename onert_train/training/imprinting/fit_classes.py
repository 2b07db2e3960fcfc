"""Fits the last layer's rows for added classes, and leaves the old classes' logits unchanged.

Ordinary training on the new classes alone would make them win on every input. So only their rows
are fitted, against synthetic features that stand in for the old classes.

In this module's `labels`, 0 stands for all old classes, and the new classes count from 1.
"""

from functools import partial

import numpy as np

from ...analysis.classifier import find_classifier
from ...data.sampler import Sampler
from ...errors import DataError, SettingsError
from ...graph.ir import Tensor
from ...graph.storage import real_values, round_to_quantization
from ...kernels.arrays import Array
from ...random_streams import Stream
from ...tasks.outputs.class_names import format_list
from ..run import Run
from ..setup import TrainingSetup
from ..trainer import Trainer
from .resemblance import Resemblance
from .synthetic_negatives import (
    make_hard_negatives,
    make_synthetic_negatives,
    push_into_old_classes,
)

# Ordinary training needs this many samples of each old class, and at least this share of the
# largest new class's count.
_MIN_OLD_CLASS_SAMPLES = 10
_MIN_OLD_CLASS_SHARE = 0.25
_MAX_SAMPLES_PER_NEW_CLASS = 200
_MAX_OLD_SAMPLES = 1000  # For all old classes together.

_FIT_STEPS = 150
_LEARNING_RATE = 0.05
_L2_PENALTY = 0.2
_FIRST_MOMENT_WEIGHT = 0.1  # Adam's 1 - beta1.
_SECOND_MOMENT_STEPS = 100  # The second moment is a mean over about this many steps.
_EPSILON = 1e-8

_LOGIT_MARGIN = 0.1  # Rounding must not undo a win.


def lacks_old_classes(setup: TrainingSetup) -> bool:
    """Return whether classes were added, and an old class has too few samples for training."""
    if not setup.kept_classes:
        return False
    classes = setup.task.read_sample_classes(setup.training)
    if classes is None:
        raise SettingsError("--add-classes needs one class per sample")
    return len(_find_scarce_classes(classes, setup.kept_classes)) > 0


def _find_scarce_classes(classes: Array, num_old: int) -> Array:
    """Return the old classes that have too few samples. `classes` has each sample's class."""
    counts = np.bincount(classes, minlength=num_old + 1)
    required = max(_MIN_OLD_CLASS_SAMPLES, _MIN_OLD_CLASS_SHARE * counts[num_old:].max())
    return np.flatnonzero(counts[:num_old] < required)


def imprint(run: Run) -> None:
    """Fit the weights and biases of the added classes, and make them the run's result."""
    setup, trainer = run.setup, run.trainer
    graph = setup.trainable.graph
    num_old = setup.kept_classes
    seed = run.config.seed
    parameters = trainer.copy_weights()
    head = find_classifier(graph, setup.task.outputs[0])
    if graph.tensors[head.weights].shape[1:-1] not in ((), (1, 1)):
        raise SettingsError("--add-classes needs a FullyConnected or 1x1 convolution as the head")
    classes = setup.task.read_sample_classes(setup.training)
    if classes is None or head.weights not in parameters or head.bias not in parameters:
        raise SettingsError("--add-classes needs the last layer to train in full")
    bias = parameters[head.bias]
    weights = parameters[head.weights].reshape(len(bias), -1)  # A view, with one row per class.
    offsets = np.zeros_like(bias)  # Further biases, which operators add after the layer.
    for index in head.offsets:
        offsets = offsets + real_values(graph.tensors[index]).ravel()
    old_weights = weights[:num_old]
    old_bias = (bias + offsets)[:num_old]

    positions = _choose_samples(classes, num_old, seed)
    samples = setup.training.subset(positions)
    labels = np.maximum(classes[positions] - num_old + 1, 0)
    extract_features = partial(_extract_features, trainer, head.features, weights.shape[1])
    features = extract_features(samples)
    is_new = labels > 0
    negatives, separability = make_synthetic_negatives(
        samples.subset(is_new), features[is_new], extract_features, seed
    )
    is_unmeasured = not _validates_old_classes(setup)

    with trainer.executable.limit_threads():
        hard = make_hard_negatives(features[is_new], negatives, old_weights, old_bias, seed)
        negatives = np.r_[push_into_old_classes(negatives, old_weights, old_bias, seed), hard]
        features = np.concatenate([features, negatives])
        # The negatives get label 0.
        labels = np.pad(labels, (0, len(negatives)))
        old_logits = features @ old_weights.T + old_bias
        best_old_logits = old_logits.max(axis=1)
        if not head.ends_in_softmax:
            # An app may put each logit through a sigmoid, and then gives only classes above 0.
            best_old_logits = np.maximum(best_old_logits, 0)
        new_labels = np.unique(labels[labels > 0])  # A class without samples still never wins.
        new_rows = num_old + new_labels - 1
        consecutive_labels = np.searchsorted(np.r_[0, new_labels], labels)
        weights[new_rows] = _fit_softmax_regression(features, consecutive_labels, best_old_logits)
        _round_to_shared_scale(weights, graph.tensors[head.weights])
        for label, row in zip(new_labels, new_rows, strict=True):
            in_class = labels == label
            resemblance = Resemblance.from_logits(old_logits[in_class], separability)
            if is_unmeasured and resemblance.endangers_old_classes() and not run.config.allow_worse:
                raise _make_resemblance_error(setup, row, resemblance.nearest_class)
            recall = resemblance.choose_recall()
            margins = features[in_class] @ weights[row] + offsets[row] - best_old_logits[in_class]
            bias[row] = -np.quantile(margins, 1 - recall, method="lower") + _LOGIT_MARGIN
    trainer.assign_weights({index: parameters[index] for index in (head.weights, head.bias)})
    run.use_trained_weights()
    _report_imprinting(run, _find_scarce_classes(classes, num_old), is_unmeasured)


def _validates_old_classes(setup: TrainingSetup) -> bool:
    """Return whether the validation data shows what the old classes lose."""
    classes = setup.task.read_sample_classes(setup.validation) if setup.validation else None
    return classes is not None and bool((classes < setup.kept_classes).any())


def _make_resemblance_error(setup: TrainingSetup, new_class: int, old_class: int) -> DataError:
    names = setup.task.objectives[0].class_names
    return DataError(
        f"to this model, '{names[new_class]}' looks like old classes such as '{names[old_class]}', "
        f"and would take over their samples. Add {_MIN_OLD_CLASS_SAMPLES} or more samples of each "
        "old class to the data, or give --allow-worse"
    )


def _choose_samples(classes: Array, num_old: int, seed: int) -> Array:
    """Return the positions of a limited number of old samples, and of each new class's samples."""
    rng = np.random.default_rng([seed, Stream.IMPRINTING_SAMPLES])
    is_old = classes < num_old
    chosen = [rng.permutation(np.flatnonzero(is_old))[:_MAX_OLD_SAMPLES]]
    for new_class in np.unique(classes[~is_old]):
        positions = rng.permutation(np.flatnonzero(classes == new_class))
        chosen.append(positions[:_MAX_SAMPLES_PER_NEW_CLASS])
    return np.sort(np.concatenate(chosen))


def _extract_features(trainer: Trainer, tensor: int, width: int, sampler: Sampler) -> Array:
    """Return the backbone's output `tensor` as one vector per sample, averaged over positions."""
    backbone = trainer.executable.make_forward_executable(trainer.setup.state.graph, tensor)
    batches = backbone.iterate_batches(sampler, sampler.rows)
    values = np.concatenate([backbone.run(sampler, batch)[0] for batch in batches])
    return np.asarray(values.reshape(len(sampler), -1, width).mean(axis=1))


def _fit_softmax_regression(features: Array, labels: Array, best_old_logits: Array) -> Array:
    """Return a row of weights for each label from 1 up. Label 0 has the fixed `best_old_logits`.

    This minimizes a class-balanced cross-entropy with full-batch Adam, on standardized features.
    """
    mean = features.mean(axis=0)
    std = float(features.std(axis=0).mean()) or 1.0
    x = np.c_[(features - mean) / std, np.ones(len(features), np.float32)]
    class_sizes = np.bincount(labels)[labels]
    sample_weights = (1 / class_sizes / len(np.unique(labels))).astype(np.float32)[:, None]
    parameters = np.zeros((labels.max(), x.shape[1]), np.float32)
    weights = parameters[:, :-1]  # The last column is the bias.
    parameters[:, -1] = best_old_logits.mean()
    first_moment = np.zeros_like(parameters)
    second_moment = np.zeros_like(parameters)
    for step in range(1, _FIT_STEPS + 1):
        logits = np.c_[best_old_logits, x @ parameters.T]
        logit_gradient = np.exp(logits - logits.max(axis=1, keepdims=True))
        logit_gradient /= logit_gradient.sum(axis=1, keepdims=True)
        logit_gradient[np.arange(len(labels)), labels] -= 1
        gradient = (logit_gradient[:, 1:] * sample_weights).T @ x
        gradient[:, :-1] += _L2_PENALTY * weights
        first_moment += _FIRST_MOMENT_WEIGHT * (gradient - first_moment)
        second_moment += (gradient * gradient - second_moment) / min(step, _SECOND_MOMENT_STEPS)
        learning_rate = _LEARNING_RATE * (1 - step / _FIT_STEPS)
        parameters -= learning_rate * first_moment / (np.sqrt(second_moment) + _EPSILON)
    return np.asarray(weights / std)


def _round_to_shared_scale(weights: Array, tensor: Tensor) -> None:
    """Round and clip the weights in place, if all rows of the tensor share one scale.

    That scale must not grow to fit the new rows, or the old rows would be rounded again.
    """
    if tensor.quantization and tensor.quantization.scale.size == 1:
        weights[...] = round_to_quantization(tensor, weights, tensor.quantization)


def _report_imprinting(run: Run, scarce_classes: Array, is_unmeasured: bool) -> None:
    class_names = run.setup.task.objectives[0].class_names
    scarce = format_list(class_names[index] for index in scarce_classes.tolist())
    run.notifier.info(
        f"The data has too few samples of the old classes {scarce}, so only the new classes' "
        f"weights were fitted. Some old samples would do better: with {_MIN_OLD_CLASS_SAMPLES} of "
        "each class, and a quarter as many as of a new one, the whole model trains."
    )
    if is_unmeasured:
        run.notifier.warn(
            "nothing here measures what the old classes lose to a new class that resembles them. "
            "Give --validation-data with samples of the old classes to check it."
        )
