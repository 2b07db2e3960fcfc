"""Small models that take the features of an audio front end."""

import numpy as np

from onert_train import GraphBuilder
from tests.graph.subgraph_models import SubgraphBuilder
from tests.support import dense


def make_keyword_spotter(shape=(1, 49, 10, 1), features=10):
    """Return a classifier of the features' mean over time, after one layer."""
    b = GraphBuilder()
    frames = b.op("MUL", b.op("RESHAPE", b.input(shape), [1, -1, features]), [0.1])
    hidden = dense(b, frames, 16, activation="RELU", keep_num_dims=True)
    return b.build(b.op("SOFTMAX", dense(b, b.op("MEAN", hidden, [1]), 3)), format="tflite")


def make_streaming_spotter():
    """Return a model like microWakeWord: three frames a call, a state, and one sigmoid."""
    b = SubgraphBuilder()
    b.initialize(past=np.zeros((1, 16)))
    frames = b.op("MUL", b.op("RESHAPE", b.input((1, 3, 40)), [1, 120]), [0.1])
    recent = b.op(
        "CONCATENATION", b.read("past", 1, 16), dense(b, frames, 8, activation="RELU"), axis=1
    )
    b.assign("past", b.op("SLICE", recent, [0, 8], [1, 16]))
    return b.model(b.op("LOGISTIC", dense(b, recent, 1, seed=1)))
