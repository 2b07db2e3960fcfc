"""Writes an untrained InceptionV3 (Szegedy et al. 2016), with BatchNorm folded as converters do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from layers import Feature, Network, parse_arguments

STRIDE_2 = {"stride_h": 2, "stride_w": 2, "padding": "VALID"}


class Inception(Network):
    """The blocks of InceptionV3, named by the side of their feature maps for a 299x299 input."""

    def conv(
        self, x: Feature, channels: int, height: int = 1, width: int = 1, **geometry: object
    ) -> Feature:
        return self.layer("CONV_2D", x, (channels, height, width, x.channels), "RELU", **geometry)

    def chain(self, x: Feature, *layers: tuple[int, int, int]) -> Feature:
        """Apply convolutions in a row, each given as its channels, height and width."""
        for layer in layers:
            x = self.conv(x, *layer)
        return x

    def pool_branch(self, x: Feature, channels: int) -> Feature:
        return self.conv(self.op("AVERAGE_POOL_2D", x, filter_h=3, filter_w=3), channels)

    def max_pool(self, x: Feature) -> Feature:
        return self.op("MAX_POOL_2D", x, filter_h=3, filter_w=3, **STRIDE_2)

    def concat(self, *branches: Feature) -> Feature:
        return self.op("CONCATENATION", *branches, axis=3)

    def stem(self, x: Feature) -> Feature:
        x = self.conv(self.conv(x, 32, 3, 3, **STRIDE_2), 32, 3, 3, padding="VALID")
        x = self.max_pool(self.conv(x, 64, 3, 3))
        return self.max_pool(self.conv(self.conv(x, 80), 192, 3, 3, padding="VALID"))

    def block_35(self, x: Feature, pool_channels: int) -> Feature:
        return self.concat(
            self.conv(x, 64),
            self.chain(x, (48, 1, 1), (64, 5, 5)),
            self.chain(x, (64, 1, 1), (96, 3, 3), (96, 3, 3)),
            self.pool_branch(x, pool_channels),
        )

    def reduce_to_17(self, x: Feature) -> Feature:
        return self.concat(
            self.conv(x, 384, 3, 3, **STRIDE_2),
            self.conv(self.chain(x, (64, 1, 1), (96, 3, 3)), 96, 3, 3, **STRIDE_2),
            self.max_pool(x),
        )

    def block_17(self, x: Feature, c: int) -> Feature:
        return self.concat(
            self.conv(x, 192),
            self.chain(x, (c, 1, 1), (c, 1, 7), (192, 7, 1)),
            self.chain(x, (c, 1, 1), (c, 7, 1), (c, 1, 7), (c, 7, 1), (192, 1, 7)),
            self.pool_branch(x, 192),
        )

    def reduce_to_8(self, x: Feature) -> Feature:
        return self.concat(
            self.conv(self.conv(x, 192), 320, 3, 3, **STRIDE_2),
            self.conv(self.chain(x, (192, 1, 1), (192, 1, 7), (192, 7, 1)), 192, 3, 3, **STRIDE_2),
            self.max_pool(x),
        )

    def block_8(self, x: Feature) -> Feature:
        def split_branch(y: Feature) -> Feature:
            return self.concat(self.conv(y, 384, 1, 3), self.conv(y, 384, 3, 1))

        return self.concat(
            self.conv(x, 320),
            split_branch(self.conv(x, 384)),
            split_branch(self.chain(x, (448, 1, 1), (384, 3, 3))),
            self.pool_branch(x, 192),
        )


def main() -> None:
    arguments = parse_arguments(__doc__, size=299)
    net = Inception(arguments)
    x = net.stem(net.input)
    for pool_channels in (32, 64, 64):
        x = net.block_35(x, pool_channels)
    x = net.reduce_to_17(x)
    for channels in (128, 160, 160, 192):
        x = net.block_17(x, channels)
    net.save_classifier(net.block_8(net.block_8(net.reduce_to_8(x))), arguments)


if __name__ == "__main__":
    main()
