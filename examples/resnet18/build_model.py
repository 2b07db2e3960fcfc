"""Writes an untrained ResNet-18 (He et al. 2016), with BatchNorm folded as converters do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from layers import Feature, Network, parse_arguments


def residual_block(net: Network, x: Feature, channels: int) -> Feature:
    stride = 1 if channels == x.channels else 2
    geometry = {"stride_h": stride, "stride_w": stride}
    y = net.layer("CONV_2D", x, (channels, 3, 3, x.channels), "RELU", **geometry)
    y = net.layer("CONV_2D", y, (channels, 3, 3, channels), variance=0.1)
    if stride == 2:
        x = net.layer("CONV_2D", x, (channels, 1, 1, x.channels), **geometry)
    return net.op("ADD", x, y, activation="RELU")


def main() -> None:
    arguments = parse_arguments(__doc__, size=224)
    net = Network(arguments)
    stride_2 = {"stride_h": 2, "stride_w": 2}
    x = net.layer("CONV_2D", net.input, (64, 7, 7, 3), "RELU", **stride_2)
    x = net.op("MAX_POOL_2D", x, filter_h=3, filter_w=3, padding="SAME", **stride_2)
    for channels in 64, 64, 128, 128, 256, 256, 512, 512:
        x = residual_block(net, x, channels)
    net.save_classifier(x, arguments)


if __name__ == "__main__":
    main()
