"""Trains random small graphs in each number type, and checks the reported metrics with LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, load
from tests.number_types import NUMBER_TYPES, convert_model, graph_of
from tests.support import blobs, dense, normal, run_litert

NUM_SEEDS = 16
NUM_SAMPLES = 64
NUM_CLASSES = 3
# Relative tolerances of the loss. LiteRT rounds twice where training rounds once, which changes
# single quantized values, and it quantizes the inputs of hybrid layers to 8 bits.
TOLERANCES = {
    "float32": 1e-4,
    "float16": 1e-4,
    "int16": 2e-3,
    "hybrid": 3e-2,
    "int8": 3e-2,
    "uint8": 3e-2,
}


class RandomModelGenerator:
    """Draws a small CNN and its training settings. Each `add_` method appends a block to `x`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.b = GraphBuilder()

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_weights(self, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 9
        return normal(*shape, seed=self.rng.integers(1 << 30)) / np.float32(fan_in**0.5)

    def choose_relu(self):
        return self.choose("NONE", "RELU", "RELU6")

    def add_convolution(self, x, channels=None, name=""):
        size = self.choose(1, 3)
        channels = channels or self.choose(4, 6)
        weights = self.draw_weights(channels, size, size, self.b.shape(x)[3])
        bias = self.draw_weights(channels)
        return self.b.op("CONV_2D", x, weights, bias, name=name, activation=self.choose_relu())

    def add_depthwise(self, x):
        channels = self.b.shape(x)[3]
        weights = self.draw_weights(1, 3, 3, channels) * 2
        bias = self.draw_weights(channels)
        return self.b.op("DEPTHWISE_CONV_2D", x, weights, bias, activation=self.choose_relu())

    def add_residual(self, x):
        kind = self.choose("ADD", "SUB", "MUL")
        return self.b.op(kind, x, self.add_convolution(x, self.b.shape(x)[3]))

    def add_concatenation(self, x):
        return self.b.op("CONCATENATION", self.add_convolution(x), self.add_convolution(x), axis=3)

    def add_pooling(self, x):
        kind = self.choose("AVERAGE_POOL_2D", "MAX_POOL_2D")
        return self.b.op(kind, x, filter_h=2, filter_w=2, stride_h=2, stride_w=2)

    def add_affine(self, x):
        channels = self.b.shape(x)[-1]
        scaled = self.b.op("MUL", x, 1 + self.draw_weights(channels))
        return self.b.op("ADD", scaled, self.draw_weights(channels))

    def add_activation(self, x):
        kind = self.choose("TANH", "LOGISTIC", "RELU", "LEAKY_RELU")
        options = {"alpha": 0.2} if kind == "LEAKY_RELU" else {}
        return self.b.op(kind, x, **options)

    def build_model(self):
        x = self.add_convolution(self.b.input((1, 5, 5, 2)), name="first")
        for _ in range(self.choose(1, 2, 3)):
            add_block = self.choose(
                self.add_convolution,
                self.add_depthwise,
                self.add_residual,
                self.add_concatenation,
                self.add_pooling,
                self.add_affine,
                self.add_activation,
            )
            x = add_block(x)
        x = self.b.op(*self.choose(("MEAN", x, [1, 2]), ("RESHAPE", x, [1, -1])))
        if self.choose(False, True):
            x = dense(self.b, x, 8, activation=self.choose_relu())
        bias = self.choose(None, self.draw_weights(NUM_CLASSES))
        weights = self.draw_weights(NUM_CLASSES, self.b.shape(x)[1])
        x = self.b.op("FULLY_CONNECTED", x, weights, bias)
        if add_block := self.choose(None, self.add_affine, self.add_activation):
            x = add_block(x)
        return self.b.build(x)

    def choose_settings(self, ends_in_sigmoid):
        options = self.choose(
            {},
            {},
            {"train_bias_only": True},
            {"lora_rank": 2},
            {"train_last": 1},
            {"add_bias": True},
            {"train": "first"},
        )
        learning_rate = self.choose(0.003, 0.03)
        loss = self.choose("mse", "cce")
        if ends_in_sigmoid:  # Cross-entropy would read the logits, which LiteRT does not output.
            loss = "mse"
        return Settings(epochs=4, batch_size=8, learning_rate=learning_rate, loss=loss, **options)


def compute_loss_and_accuracy(outputs, targets):
    """Return the cross-entropy and accuracy for labels, or the mean squared error and None."""
    if targets.ndim > 1:
        return np.mean((outputs - targets) ** 2), None
    logits = outputs.astype(np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]
    return losses.mean(), np.mean(outputs.argmax(axis=1) == targets)


def train_random_model(number_type, seed):
    """Return the trained file, its data, and the metrics that `fit` and `evaluate` report."""
    generator = RandomModelGenerator([NUMBER_TYPES.index(number_type), seed])
    x, labels = blobs(NUM_SAMPLES, (5, 5, 2), NUM_CLASSES, seed)
    model = generator.build_model()
    settings = generator.choose_settings(graph_of(model).operations[-1].kind == "LOGISTIC")
    model = convert_model(model, number_type, x, float_io=generator.choose(False, True))
    if generator.choose(False, False, True) and not settings.train:
        model.replace_head(NUM_CLASSES, seed=seed)
        # A model that ended in an activation has got a softmax, which hides the logits too.
        if any(operation.kind == "SOFTMAX" for operation in graph_of(model).operations[-2:]):
            settings = replace(settings, loss="mse")
    targets = labels if settings.loss == "cce" else 4 * np.eye(NUM_CLASSES)[labels] - 1
    data = Data(x, targets)
    final = model.fit(data, settings).final
    evaluated = load(model.to_bytes()).evaluate(data, Settings(loss=settings.loss))
    return model.to_bytes(), x, targets, [metrics for metrics in (final, evaluated) if metrics]


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("number_type", NUMBER_TYPES)
def test_litert_confirms_the_final_metrics(number_type, seed):
    content, x, targets, reports = train_random_model(number_type, seed)
    tolerance = TOLERANCES[number_type]

    def evaluate_in_litert(accelerated):
        return compute_loss_and_accuracy(run_litert(content, [x], accelerated)[0][:, 0], targets)

    default_loss, default_accuracy = evaluate_in_litert(True)
    builtin_loss, builtin_accuracy = evaluate_in_litert(False)
    # Near a loss of 0, one quantization step can set LiteRT's two sets of kernels further apart
    # than the tolerance. Only the default set then counts.
    kernels_agree = builtin_loss == pytest.approx(default_loss, rel=tolerance)
    accuracy_tolerance = 1 / NUM_SAMPLES if tolerance > 1e-4 else 0
    for reported in reports:
        assert reported.loss == pytest.approx(default_loss, rel=tolerance)
        if kernels_agree:
            assert reported.loss == pytest.approx(builtin_loss, rel=tolerance)
        if default_accuracy is not None:
            assert abs(reported.accuracy - default_accuracy) <= accuracy_tolerance
            assert abs(reported.accuracy - builtin_accuracy) <= accuracy_tolerance
