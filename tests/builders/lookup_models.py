"""Classifiers whose logits are their inputs, so that a test can choose every prediction."""

import numpy as np

from onert_train import Data, GraphBuilder, load


def make_lookup_model(names, activation="SOFTMAX", weights=None):
    """Return a linear model with these class names. By default its weights are the identity."""
    weights = np.eye(len(names)) if weights is None else np.asarray(weights, float)
    b = GraphBuilder()
    logits = b.op("FULLY_CONNECTED", b.input((1, weights.shape[1])), weights, np.zeros(len(names)))
    model = b.build(b.op(activation, logits), format="tflite")
    x = np.zeros((len(names), weights.shape[1]), np.float32)
    model.fit(Data(x, np.arange(len(names)), labels=names), epochs=0)
    return load(model.to_bytes())


def write_table(path, x, labels):
    header = [*(f"x{column}" for column in range(x.shape[1])), "label"]
    rows = [[*map(str, row), label] for row, label in zip(x, labels, strict=True)]
    path.write_text("".join(",".join(row) + "\n" for row in [header, *rows]))
