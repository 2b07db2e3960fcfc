"""Finds likely wrong labels, from predictions that were made without each sample's own label.

The idea is that of Northcutt et al. 2021, "Confident Learning". The classifier here is kernel ridge
regression on landmarks (Williams and Seeger 2001), because its leave-one-out predictions have a
closed form. So every sample is a fold of its own, and small classes lose no data to a split.
"""

from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array, blocks
from ...tasks.outputs.activations import to_probabilities

_MAX_LANDMARKS = 1500
_BLOCK_ROWS = 2048
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)
_MIN_EIGENVALUE = 1e-5
_INVERSE_TEMPERATURES = 2 ** np.arange(0, 6, 0.5)
_MAX_CALIBRATION_SAMPLES = 5000
_MIN_SCORE = 0.5
_MAX_TRUSTED_SCORE = 0.9  # Samples above this do not teach in the second pass.


class Suspect(NamedTuple):
    """A sample whose label is likely wrong."""

    sample: int
    classes: Array  # Those that it seems to have.
    score: float


def find_wrong_labels(
    features: Array, labels: Array, is_multi_label: bool, rng: np.random.Generator
) -> list[Suspect]:
    """Return the suspects. `labels` is True for each sample's classes, as [samples, classes]."""
    embedded = _embed_in_kernel_space(features, rng)
    is_trusted = np.ones(len(labels), bool)
    for _ in range(2):
        predictions = _predict_left_out(embedded, labels, is_trusted)
        if is_multi_label:
            scores = abs(predictions.clip(0, 1) - labels).max(axis=1)
            is_predicted = predictions > 0.5
        else:
            scores = _score_single_labels(predictions, labels, rng)
            is_predicted = predictions == predictions.max(axis=1, keepdims=True)
        is_trusted = scores < _MAX_TRUSTED_SCORE
        if not is_trusted.any():
            break
    # The only sample of a class has nothing that could confirm it.
    is_alone = labels[:, labels.sum(axis=0) == 1].any(axis=1)
    return [
        Suspect(index, np.flatnonzero(is_predicted[index]), float(scores[index]))
        for index in np.flatnonzero((scores > _MIN_SCORE) & ~is_alone).tolist()
    ]


def _embed_in_kernel_space(features: Array, rng: np.random.Generator) -> Array:
    """Return vectors whose dot products approximate a Gaussian kernel of the features."""
    landmarks = features[np.sort(rng.permutation(len(features))[:_MAX_LANDMARKS])]
    centre = landmarks.mean(axis=0)
    landmarks = landmarks - centre
    width = 2 * float(np.square(landmarks).sum(axis=1).mean()) or 1.0  # The mean squared distance.

    def compute_kernel(points: Array) -> Array:
        norms = np.square(points).sum(axis=1, keepdims=True) + np.square(landmarks).sum(axis=1)
        return np.asarray(np.exp((2 * points @ landmarks.T - norms) / width))

    eigenvalues, eigenvectors = np.linalg.eigh(compute_kernel(landmarks).astype(np.float64))
    is_kept = eigenvalues > _MIN_EIGENVALUE
    whitening = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).astype(np.float32)
    embedded = np.empty((len(features), whitening.shape[1]), np.float32)
    for block in blocks(len(features), _BLOCK_ROWS):
        embedded[block] = compute_kernel(features[block] - centre) @ whitening
    return embedded


def _predict_left_out(inputs: Array, labels: Array, is_trusted: Array) -> Array:
    """Return ridge regression's predictions from the trusted samples other than the sample itself.

    The penalty is the one that predicts the trusted samples best.
    """
    parts = list(blocks(len(inputs), _BLOCK_ROWS))
    gram = np.zeros((inputs.shape[1], inputs.shape[1]))
    moments = np.zeros((inputs.shape[1], labels.shape[1]))
    for part in parts:
        trusted = inputs[part][is_trusted[part]]
        gram += trusted.T @ trusted
        moments += trusted.T @ labels[part][is_trusted[part]].astype(np.float32)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    basis = eigenvectors.astype(np.float32)
    moments = (eigenvectors.T @ moments).astype(np.float32)

    def predict(rotated: Array, part: slice, penalty: float) -> Array:
        scaled = rotated / (eigenvalues.clip(0) + penalty).astype(np.float32)
        leverage = ((scaled * rotated).sum(axis=1) * is_trusted[part])[:, None].clip(0, 0.999)
        return np.asarray((scaled @ moments - leverage * labels[part]) / (1 - leverage))

    errors = np.zeros(len(_PENALTIES))
    for part in parts[:: len(parts) // 4 + 1]:
        rotated = inputs[part] @ basis
        for index, penalty in enumerate(_PENALTIES):
            residuals = predict(rotated, part, penalty) - labels[part]
            errors[index] += np.square(residuals[is_trusted[part]]).sum()
    penalty = _PENALTIES[errors.argmin()]
    return np.concatenate([predict(inputs[part] @ basis, part, penalty) for part in parts])


def _score_single_labels(predictions: Array, labels: Array, rng: np.random.Generator) -> Array:
    """Return the probability that the label is wrong, or 0 if no other class is likelier."""
    sample = rng.permutation(len(labels))[:_MAX_CALIBRATION_SAMPLES]

    def compute_brier_score(factor: float) -> float:
        return float(np.square(_softmax(factor * predictions[sample]) - labels[sample]).sum())

    probabilities = _softmax(
        min(_INVERSE_TEMPERATURES.tolist(), key=compute_brier_score) * predictions
    )
    given = probabilities[labels]
    return np.where(given < probabilities.max(axis=1), 1 - given, 0)


def _softmax(logits: Array) -> Array:
    return to_probabilities(logits, "softmax")
