"""Writes an untrained convolutional network for 8x8 digits with pixels from 0 to 16."""

import sys

import numpy as np

from onert_train import GraphBuilder


def main(path: str) -> None:
    rng = np.random.default_rng(0)
    builder = GraphBuilder()

    def he_normal(*shape: int) -> np.ndarray:
        return rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)

    x = builder.input((1, 8, 8, 1), name="pixels")
    x = builder.op("MUL", x, [1 / 16])
    x = builder.op("CONV_2D", x, he_normal(16, 3, 3, 1), np.zeros(16), activation="RELU")
    x = builder.op("CONV_2D", x, he_normal(32, 3, 3, 16), np.zeros(32), activation="RELU")
    x = builder.op("MAX_POOL_2D", x, filter_h=2, filter_w=2, stride_h=2, stride_w=2)
    x = builder.op("RESHAPE", x, [-1, 512])
    x = builder.op("FULLY_CONNECTED", x, he_normal(10, 512), np.zeros(10))
    x = builder.op("SOFTMAX", x, name="digit")
    builder.build(x, format="tflite" if path.endswith(".tflite") else "circle").save(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} OUT.circle")
    main(sys.argv[1])
