"""Writes an untrained MobileNetV2 (Sandler et al. 2018), with BatchNorm folded as converters do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from layers import Feature, Network, parse_arguments

from onert_train.starters.mobilenet import Convolution, add_mobilenet_v2


class RandomLayers:
    """Adds MobileNetV2's layers with random weights, and pads them as Keras does."""

    def __init__(self, net: Network) -> None:
        self._net = net

    def convolve(self, x: Feature, layer: Convolution) -> Feature:
        size = layer.kernel_size
        geometry = {"stride_h": layer.stride, "stride_w": layer.stride}
        if not layer.is_depthwise:
            shape = (layer.channels, size, size, x.channels)
            variance = 0.1 if layer.precedes_shortcut else 1
            return self._net.layer("CONV_2D", x, shape, layer.activation, variance, **geometry)
        if layer.stride == 2:
            x = self._net.op("PAD", x, constant=[[0, 0], [0, 1], [0, 1], [0, 0]])
            geometry["padding"] = "VALID"
        shape = (1, size, size, layer.channels)
        return self._net.layer("DEPTHWISE_CONV_2D", x, shape, layer.activation, **geometry)

    def add(self, a: Feature, b: Feature) -> Feature:
        return self._net.op("ADD", a, b)


def main() -> None:
    arguments = parse_arguments(__doc__, size=224)
    net = Network(arguments)
    net.save_classifier(add_mobilenet_v2(RandomLayers(net), net.input), arguments)


if __name__ == "__main__":
    main()
