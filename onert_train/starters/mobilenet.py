"""The MobileNetV2 and MobileNetV3-Small architectures, and timm's pretrained weights for them.

Sandler et al. 2018, "MobileNetV2: Inverted Residuals and Linear Bottlenecks".
Howard et al. 2019, "Searching for MobileNetV3".
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..builder import GraphBuilder
from ..circle.dataset_metadata import InputScaling, Preprocessing
from ..kernels.arrays import Array, Shape
from ..settings import INPUT_RANGES
from .base import WEIGHTS_FILE, Network
from .hub import read_weights

_Tensor = TypeVar("_Tensor")
_BATCH_NORM_EPSILON = 1e-5

# For each stage: the expansion, the output channels, the blocks, and the first block's stride.
_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# For each stage: the blocks, the first block's stride, and the activation.
_V3_SMALL_STAGES = (
    (1, 2, "RELU"),
    (2, 2, "RELU"),
    (3, 2, "HARD_SWISH"),
    (2, 1, "HARD_SWISH"),
    (3, 2, "HARD_SWISH"),
)


class Convolution(NamedTuple):
    """One convolution with its BatchNorm and activation. The names are timm's."""

    name: str
    norm_name: str | None
    activation: str = "NONE"
    stride: int = 1
    is_depthwise: bool = False
    # Only a network with random weights needs these.
    channels: int = 0
    kernel_size: int = 1
    precedes_shortcut: bool = False


class Layers(Protocol[_Tensor]):
    """Adds layers to a network, with pretrained or with random weights."""

    def convolve(self, x: _Tensor, layer: Convolution) -> _Tensor: ...

    def add(self, a: _Tensor, b: _Tensor) -> _Tensor: ...


def add_mobilenet_v2(layers: Layers[_Tensor], image: _Tensor) -> _Tensor:
    """Add MobileNetV2 up to its last feature map, and return that."""
    width = 32
    stem = Convolution("conv_stem", "bn1", "RELU6", stride=2, channels=width, kernel_size=3)
    x = layers.convolve(image, stem)
    for stage, (expansion, channels, blocks, first_stride) in enumerate(_V2_STAGES):
        for block in range(blocks):
            prefix = f"blocks.{stage}.{block}"
            stride = first_stride if block == 0 else 1
            has_shortcut = stride == 1 and channels == width
            expand, depthwise, project = _describe_block(prefix, expansion > 1, "RELU6", stride)
            y = x
            if expand:
                y = layers.convolve(y, expand._replace(channels=expansion * width))
            y = layers.convolve(y, depthwise._replace(channels=expansion * width, kernel_size=3))
            project = project._replace(channels=channels, precedes_shortcut=has_shortcut)
            y = layers.convolve(y, project)
            x = layers.add(x, y) if has_shortcut else y
            width = channels
    return layers.convolve(x, Convolution("conv_head", "bn2", "RELU6", channels=1280))


def _describe_block(
    prefix: str, expands: bool, activation: str, stride: int
) -> tuple[Convolution | None, Convolution, Convolution]:
    """Return the expansion, depthwise and projection layers of an inverted residual block."""
    depthwise_norm = f"{prefix}.bn2" if expands else f"{prefix}.bn1"
    depthwise = Convolution(f"{prefix}.conv_dw", depthwise_norm, activation, stride, True)
    if not expands:
        return None, depthwise, Convolution(f"{prefix}.conv_pw", f"{prefix}.bn2")
    expand = Convolution(f"{prefix}.conv_pw", f"{prefix}.bn1", activation)
    return expand, depthwise, Convolution(f"{prefix}.conv_pwl", f"{prefix}.bn3")


class _PretrainedLayers:
    """Adds layers with the weights of a timm checkpoint, and folds BatchNorm into them."""

    def __init__(self, builder: GraphBuilder, weights: Mapping[str, Array]) -> None:
        self._builder = builder
        self._weights = weights

    def convolve(self, x: int, layer: Convolution) -> int:
        op = self._builder.op
        filters, bias = self._fold_batch_norm(layer)
        margin = filters.shape[-1] // 2
        if layer.stride > 1:  # PyTorch pads both sides alike, where SAME may pad the end more.
            x = op("PAD", x, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
        is_fused = layer.activation != "HARD_SWISH"
        x = op(
            "DEPTHWISE_CONV_2D" if layer.is_depthwise else "CONV_2D",
            x,
            filters.transpose((1, 2, 3, 0) if layer.is_depthwise else (0, 2, 3, 1)).copy(),
            bias,
            name=layer.name,
            stride_h=layer.stride,
            stride_w=layer.stride,
            padding="VALID" if layer.stride > 1 else "SAME",
            activation=layer.activation if is_fused else "NONE",
        )
        # onert has no HARD_SWISH operator.
        return x if is_fused else op("MUL", x, self._add_hard_sigmoid(x))

    def add(self, a: int, b: int) -> int:
        return self._builder.op("ADD", a, b)

    def squeeze_and_excite(self, x: int, prefix: str) -> int:
        """Scale each channel by a gate, if the checkpoint has one for this block."""
        if f"{prefix}.se.conv_reduce.weight" not in self._weights:
            return x
        op = self._builder.op
        pooled = op("MEAN", x, [1, 2], keep_dims=True)
        hidden = self.convolve(pooled, Convolution(f"{prefix}.se.conv_reduce", None, "RELU"))
        logits = self.convolve(hidden, Convolution(f"{prefix}.se.conv_expand", None))
        return op("MUL", x, self._add_hard_sigmoid(logits))

    def _add_hard_sigmoid(self, x: int) -> int:
        op = self._builder.op
        return op("MUL", op("ADD", x, [3.0], activation="RELU6"), [1 / 6])

    def classify(self, features: int) -> int:
        """Add the classifier after a vector of features, and return its probabilities."""
        parameters = self._weights["classifier.weight"], self._weights["classifier.bias"]
        logits = self._builder.op("FULLY_CONNECTED", features, *parameters, name="logits")
        return self._builder.op("SOFTMAX", logits, name="probabilities")

    def _fold_batch_norm(self, layer: Convolution) -> tuple[Array, Array]:
        filters = self._weights[f"{layer.name}.weight"]
        if layer.norm_name is None:
            return filters, self._weights[f"{layer.name}.bias"]
        gamma, beta, mean, variance = (
            self._weights[f"{layer.norm_name}.{name}"].astype(np.float64)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return filters * scale[:, None, None, None], beta - mean * scale


def build_mobilenet_v2(builder: GraphBuilder, size: Shape, files: Mapping[str, Path]) -> Network:
    layers = _PretrainedLayers(builder, read_weights(files[WEIGHTS_FILE]))
    image = builder.input((1, *size, 3), name="image")
    features = builder.op("MEAN", add_mobilenet_v2(layers, image), [1, 2], name="features")
    return Network(image, layers.classify(features), _describe_imagenet_scaling())


def build_mobilenet_v3_small(
    builder: GraphBuilder, size: Shape, files: Mapping[str, Path]
) -> Network:
    layers = _PretrainedLayers(builder, read_weights(files[WEIGHTS_FILE]))
    image = builder.input((1, *size, 3), name="image")
    x = layers.convolve(image, Convolution("conv_stem", "bn1", "HARD_SWISH", stride=2))
    for stage, (blocks, first_stride, activation) in enumerate(_V3_SMALL_STAGES):
        for block in range(blocks):
            prefix = f"blocks.{stage}.{block}"
            stride = first_stride if block == 0 else 1
            expand, depthwise, project = _describe_block(prefix, stage > 0, activation, stride)
            y = layers.convolve(x, expand) if expand else x
            y = layers.squeeze_and_excite(layers.convolve(y, depthwise), prefix)
            y = layers.convolve(y, project)
            x = layers.add(x, y) if builder.shape(x) == builder.shape(y) and stride == 1 else y
    x = layers.convolve(x, Convolution("blocks.5.0.conv", "blocks.5.0.bn1", "HARD_SWISH"))
    x = builder.op("MEAN", x, [1, 2], keep_dims=True)
    x = layers.convolve(x, Convolution("conv_head", None, "HARD_SWISH"))
    features = builder.op("RESHAPE", x, [1, -1], name="features")
    return Network(image, layers.classify(features), _describe_imagenet_scaling())


def _describe_imagenet_scaling() -> Preprocessing:
    mean, std = INPUT_RANGES["imagenet"]
    return Preprocessing(InputScaling(mean, std, data_mean=0, data_std=1, is_for_pixels=True))
