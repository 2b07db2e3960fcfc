"""Writes an untrained MobileNetV2 (Sandler et al. 2018), with BatchNorm folded as converters do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from layers import Feature, Network, parse_arguments

# Expansion, output channels, blocks, and the first block's stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def pointwise(
    net: Network, x: Feature, channels: int, activation: str, variance: float = 1
) -> Feature:
    return net.layer("CONV_2D", x, (channels, 1, 1, x.channels), activation, variance)


def inverted_residual(
    net: Network, x: Feature, expansion: int, channels: int, stride: int
) -> Feature:
    y = pointwise(net, x, expansion * x.channels, "RELU6") if expansion > 1 else x
    if stride == 2:
        y = net.op("PAD", y, constant=[[0, 0], [0, 1], [0, 1], [0, 0]])
    geometry = {
        "stride_h": stride,
        "stride_w": stride,
        "padding": "VALID" if stride == 2 else "SAME",
    }
    y = net.layer("DEPTHWISE_CONV_2D", y, (1, 3, 3, y.channels), "RELU6", **geometry)
    if stride == 2 or channels != x.channels:
        return pointwise(net, y, channels, "NONE")
    return net.op("ADD", x, pointwise(net, y, channels, "NONE", variance=0.1))


def main() -> None:
    arguments = parse_arguments(__doc__, size=224)
    net = Network(arguments)
    x = net.layer("CONV_2D", net.input, (32, 3, 3, 3), "RELU6", stride_h=2, stride_w=2)
    for expansion, channels, count, stride in STAGES:
        for i in range(count):
            x = inverted_residual(net, x, expansion, channels, stride if i == 0 else 1)
    net.save_classifier(pointwise(net, x, 1280, "RELU6"), arguments)


if __name__ == "__main__":
    main()
