"""The losses, as one operator that computes their value, the accuracy and the gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..data.ports import Port
from ..data.targets import Classes
from ..graph.ops.base import Call, Op, Spec
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.special import logistic

# Each takes (samples, positions, classes, inner) twice, and gives the loss and its gradient per
# element. Cross-entropy sums over the classes, which keeps that axis at length 1.
Formula = Callable[[Array, Array], tuple[Array, Array]]


def categorical_cross_entropy(z: Array, t: Array) -> tuple[Array, Array]:
    """-sum(t * log softmax(z)). The gradient has sum(t) in it, since a row need not sum to 1."""
    shifted = z - np.maximum.reduce(z, 2, keepdims=True)
    p = np.exp(shifted)
    total, mass = np.add.reduce(p, 2, keepdims=True), np.add.reduce(t, 2, keepdims=True)
    shifted *= t
    p *= mass / total
    p -= t
    return mass * np.log(total) - np.add.reduce(shifted, 2, keepdims=True), p


def binary_cross_entropy(z: Array, t: Array) -> tuple[Array, Array]:
    return np.maximum(z, 0) - z * t + np.log1p(np.exp(-np.abs(z))), logistic(z) - t


def squared_error(y: Array, t: Array) -> tuple[Array, Array]:
    error = y - t
    return error * error, 2 * error


def absolute_error(y: Array, t: Array) -> tuple[Array, Array]:
    return np.abs(y - t), np.sign(y - t)


def huber(y: Array, t: Array) -> tuple[Array, Array]:
    slope = (y - t).clip(-1, 1)
    return slope * (y - t - 0.5 * slope), slope


LOSSES: dict[str, tuple[str, Formula]] = {
    "cce": ("CategoricalCrossentropyLoss", categorical_cross_entropy),
    "bce": ("BinaryCrossentropyLoss", binary_cross_entropy),
    "mse": ("MeanSquaredErrorLoss", squared_error),
    "mae": ("MeanAbsoluteErrorLoss", absolute_error),
    "huber": ("HuberLoss", huber),
}


@dataclass(frozen=True)
class Objective:
    """The loss at one output."""

    port: Port
    loss: str
    classes: Classes
    metric: Literal["argmax", "threshold"] | None
    names: tuple[str, ...] = ()  # Of the classes, if they are known.
    smoothing: float = 0.0
    class_weights: tuple[float, ...] = ()

    @property
    def threshold(self) -> float:
        """Above this, a prediction means yes."""
        return 0 if self.loss == "bce" else 0.5


class Loss(Op):
    """Inputs: prediction, target, sample weights. Outputs: loss and share correct, and gradient."""

    def __init__(self, objective: Objective, prediction: Value, batch: int) -> None:
        self.objective, self.formula = objective, LOSSES[objective.loss][1]
        self.weights = np.array(objective.class_weights, prediction.dtype).reshape(-1, 1)
        self.outputs = [
            Spec((batch, 2), prediction.dtype),
            Spec(prediction.shape, prediction.dtype),
        ]
        self.scratch_elements = 3 * prediction.size

    def forward(self, c: Call) -> None:
        objective, figures = self.objective, c.y.reshape(-1, 2)
        shape = (len(figures), -1, *objective.classes)
        z, t = c.x.reshape(shape), c.inputs[1].reshape(shape)
        if objective.metric == "argmax":
            figures[:, 1] = _mean_per_sample(z.argmax(axis=2) == t.argmax(axis=2))
        else:
            figures[:, 1] = _mean_per_sample((z > objective.threshold) == (t > 0.5))

        smoothed = t
        if objective.smoothing:
            choices = 2 if objective.loss == "bce" else objective.classes.size
            smoothed = t * (1 - objective.smoothing) + objective.smoothing / choices
        losses, gradient = self.formula(z, smoothed)
        if self.weights.size:
            one_hot = t if t.shape[2] > 1 else np.concatenate([1 - t, t], axis=2)
            by_class = (one_hot * self.weights).sum(axis=2, keepdims=True)
            losses, gradient = losses * by_class, gradient * by_class
        figures[:, 0] = _mean_per_sample(losses)
        scale = c.inputs[2].reshape(-1, 1, 1, 1) * (len(losses) / losses.size)
        np.multiply(gradient, scale, out=c.outputs[1].reshape(shape))


def _mean_per_sample(values: Array) -> Array:
    flat = values.reshape(len(values), -1)
    return flat[:, 0] if flat.shape[1] == 1 else flat.mean(axis=1)
