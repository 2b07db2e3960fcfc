"""Layers for the example networks, initialized so that they train without BatchNorm.

Each layer is run on a few samples as it is added, and its weights are scaled so that its output has
a chosen variance. Otherwise the signal would vanish or explode over fifty layers. This follows LSUV
(Mishkin and Matas, 2016, "All you need is a good init").
"""

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np

from onert_train import GraphBuilder

_SAMPLE_PIXELS = 64 * 32 * 32  # Decides how many samples the initialization runs on.


@dataclass(frozen=True)
class Feature:
    """A tensor of the network, and its values on the samples."""

    tensor: int
    samples: np.ndarray

    @property
    def channels(self) -> int:
        return int(self.samples.shape[-1])


def run_operator(
    kind: str, features: list[Feature], constants: list[Any], **options: Any
) -> np.ndarray:
    """Return one operator's output on the samples of `features`."""
    builder = GraphBuilder()
    inputs = [builder.input((1, *feature.samples.shape[1:])) for feature in features]
    model = builder.build(builder.op(kind, *inputs, *constants, **options))
    return model.predict([feature.samples for feature in features])[0]


class Network:
    """Builds an image classifier layer by layer, starting from `input`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.builder = GraphBuilder()
        self.rng = np.random.default_rng(arguments.seed)
        self._constants: dict[str, int] = {}
        shape = (arguments.size, arguments.size, 3)
        count = max(2, _SAMPLE_PIXELS // arguments.size**2)
        if arguments.samples:
            samples = np.load(arguments.samples, mmap_mode="r")[:count].astype(np.float32)
        else:
            samples = self.rng.standard_normal((count, *shape), np.float32)
        self.input = Feature(self.builder.input((1, *shape), name="image"), samples)

    def op(
        self, kind: str, *features: Feature, constant: list[Any] | None = None, **options: Any
    ) -> Feature:
        """Add an operator without weights. Equal constants share a tensor, as after a converter."""
        inputs = [feature.tensor for feature in features]
        if constant is not None:
            if str(constant) not in self._constants:
                self._constants[str(constant)] = self.builder.constant(constant)
            inputs.append(self._constants[str(constant)])
        samples = run_operator(kind, list(features), [constant] if constant else [], **options)
        return Feature(self.builder.op(kind, *inputs, **options), samples)

    def layer(
        self,
        kind: str,
        x: Feature,
        shape: tuple[int, ...],
        activation: str = "NONE",
        variance: float = 1.0,
        **options: Any,
    ) -> Feature:
        """Add a layer with weights of this shape, and this variance before its activation."""
        weights = self.rng.standard_normal(shape, np.float32)
        bias = np.zeros(shape[-1] if kind == "DEPTHWISE_CONV_2D" else shape[0], np.float32)
        samples = run_operator(kind, [x], [weights, bias], **options)
        factor = np.float32(variance**0.5 / samples.std())
        low, high = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6)}[activation]
        tensor = self.builder.op(
            kind, x.tensor, weights * factor, bias, activation=activation, **options
        )
        return Feature(tensor, (samples * factor).clip(low, high))

    def save_classifier(self, x: Feature, arguments: argparse.Namespace) -> None:
        """Add global average pooling and a softmax head, and write the model."""
        x = self.op("MEAN", x, constant=[1, 2])
        x = self.layer("FULLY_CONNECTED", x, (arguments.classes, x.channels), variance=0.1)
        output = self.builder.op("SOFTMAX", x.tensor, name="probabilities")
        file_format = "tflite" if arguments.output.endswith(".tflite") else "circle"
        self.builder.build(output, format=file_format).save(arguments.output)


def parse_arguments(description: str | None, size: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", help="a .circle or .tflite file")
    parser.add_argument("--size", type=int, default=size, help="height and width of the input")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument(
        "--samples", help="an .npy file of inputs for the initialization (random noise)"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()
