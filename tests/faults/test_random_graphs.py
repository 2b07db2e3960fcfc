"""Random small graphs in each number type: LiteRT confirms the figures of the written file."""

from itertools import product

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, load
from tests.faults.number_types import KINDS, converted, graph_of
from tests.support import blobs, dense, normal, run_litert

SEEDS, SAMPLES, CLASSES = 16, 64, 3
# Of the loss. LiteRT rounds twice where training rounds once, which moves single codes, and it
# gives hybrid layers their inputs in 8 bits.
TOLERANCES = {"float32": 1e-4, "float16": 1e-4, "int16": 2e-3}
TOLERANCES |= dict.fromkeys(("hybrid", "int8", "uint8"), 3e-2)


class Draw:
    def __init__(self, seed):
        self.rng, self.b = np.random.default_rng(seed), GraphBuilder()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def values(self, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 9
        return normal(*shape, seed=self.rng.integers(1 << 30)) / np.float32(fan_in**0.5)

    def activation(self):
        return self.pick("NONE", "RELU", "RELU6")

    def convolution(self, x, channels=None, name=""):
        size, channels = self.pick(1, 3), channels or self.pick(4, 6)
        weights = self.values(channels, size, size, self.b.shape(x)[3])
        bias = self.values(channels)
        return self.b.op("CONV_2D", x, weights, bias, name=name, activation=self.activation())

    def depthwise(self, x):
        channels = self.b.shape(x)[3]
        weights, bias = self.values(1, 3, 3, channels) * 2, self.values(channels)
        return self.b.op("DEPTHWISE_CONV_2D", x, weights, bias, activation=self.activation())

    def residual(self, x):
        kind = self.pick("ADD", "SUB", "MUL")
        return self.b.op(kind, x, self.convolution(x, self.b.shape(x)[3]))

    def joined(self, x):
        return self.b.op("CONCATENATION", self.convolution(x), self.convolution(x), axis=3)

    def pooled(self, x):
        kind = self.pick("AVERAGE_POOL_2D", "MAX_POOL_2D")
        return self.b.op(kind, x, filter_h=2, filter_w=2, stride_h=2, stride_w=2)

    def affine(self, x):
        channels = self.b.shape(x)[-1]
        scaled = self.b.op("MUL", x, 1 + self.values(channels))
        return self.b.op("ADD", scaled, self.values(channels))

    def curved(self, x):
        kind = self.pick("TANH", "LOGISTIC", "RELU", "LEAKY_RELU")
        return self.b.op(kind, x, **({"alpha": 0.2} if kind == "LEAKY_RELU" else {}))

    def model(self):
        x = self.convolution(self.b.input((1, 5, 5, 2)), name="first")
        blocks = self.convolution, self.depthwise, self.residual, self.joined, self.pooled
        for _ in range(self.pick(1, 2, 3)):
            x = self.pick(*blocks, self.affine, self.curved)(x)
        x = self.b.op(*self.pick(("MEAN", x, [1, 2]), ("RESHAPE", x, [1, -1])))
        if self.pick(False, True):
            x = dense(self.b, x, 8, activation=self.activation())
        bias = self.pick(None, self.values(CLASSES))
        x = self.b.op("FULLY_CONNECTED", x, self.values(CLASSES, self.b.shape(x)[1]), bias)
        x = self.pick(lambda x: x, self.affine, self.curved)(x)
        return self.b.build(x)

    def settings(self, is_squashed):
        choices = {"lora_rank": 2}, {"train_last": 1}, {"add_bias": True}, {"train": "first"}
        chosen = self.pick({}, {}, {"train_bias_only": True}, *choices)
        rate, loss = self.pick(0.003, 0.03), self.pick("mse", "cce")
        # Behind a Logistic, cross-entropy reads logits that LiteRT's output no longer tells.
        loss = "mse" if is_squashed else loss
        return Settings(epochs=4, batch_size=8, learning_rate=rate, loss=loss, **chosen)


def figures(outputs, targets):
    if targets.ndim > 1:
        return np.mean((outputs - targets) ** 2), None
    logits = outputs.astype(np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]
    return losses.mean(), np.mean(outputs.argmax(axis=1) == targets)


def trained(kind, seed):
    draw, (x, labels) = Draw([KINDS.index(kind), seed]), blobs(SAMPLES, (5, 5, 2), CLASSES, seed)
    model = draw.model()
    settings = draw.settings(graph_of(model).operations[-1].kind == "LOGISTIC")
    model = converted(model, kind, x, float_ports=draw.pick(False, True))
    if draw.pick(False, False, True) and not settings.train:
        model.replace_head(CLASSES, seed=seed)
    targets = labels if settings.loss == "cce" else 4 * np.eye(CLASSES)[labels] - 1
    data = Data(x, targets)
    final = model.fit(data, settings).final
    evaluated = load(model.to_bytes()).evaluate(data, Settings(loss=settings.loss))
    return model.to_bytes(), x, targets, list(filter(None, (final, evaluated)))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", KINDS)
def test_litert_confirms_the_final_figures(kind, seed):
    content, x, targets, printed = trained(kind, seed)
    default, builtin = (
        figures(run_litert(content, [x], a)[0][:, 0], targets) for a in (True, False)
    )
    # Near a loss of 0, one code can set LiteRT's two sets of kernels further apart than that.
    is_settled = builtin[0] == pytest.approx(default[0], rel=TOLERANCES[kind])
    for ours, (loss, accuracy) in product(printed, (default, builtin)):
        assert ours.loss == pytest.approx(loss if is_settled else default[0], rel=TOLERANCES[kind])
        if accuracy is not None:
            assert abs(ours.accuracy - accuracy) <= (1 / SAMPLES if TOLERANCES[kind] > 1e-4 else 0)
