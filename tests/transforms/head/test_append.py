"""A model that ends in features gets a head after them, and keeps all of its own layers."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.task_models import add_conv
from tests.number_types import convert_model
from tests.support import SHARED, blobs, dense, needs_shared, run_litert, state_of

X, Y = blobs(100, (8, 8, 3), 5)


def make_backbone(is_pooled):
    b = GraphBuilder()
    x = add_conv(b, add_conv(b, b.input((1, 8, 8, 3)), 8), 16, seed=1)
    return b.build(b.op("MEAN", x, [1, 2]) if is_pooled else x, format="tflite")


def count_convolutions(model):
    return sum(op.kind == "CONV_2D" for op in state_of(model).graph.operations)


@pytest.mark.parametrize("kind", ["float32", "int8"])
@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_backbone_gets_a_head_that_litert_runs(is_pooled, kind):
    model = convert_model(make_backbone(is_pooled), kind, X, "tflite")
    model.fit(Data(X, Y), Settings(num_classes="auto"))
    (scores,) = run_litert(model.to_bytes(), [X])
    assert scores.shape == (100, 1, 5)
    assert (scores.argmax(axis=-1).ravel() == Y).mean() > 0.95
    assert count_convolutions(model) == 2


def test_a_second_new_head_replaces_the_added_one():
    model = make_backbone(is_pooled=True)
    model.replace_head(5)
    operator_count = len(state_of(model).graph.operations)
    model = load(model.to_bytes())
    model.replace_head(3)
    assert len(state_of(model).graph.operations) == operator_count
    assert model.outputs[0].shape == (1, 3)


@pytest.mark.parametrize("ending", ["L2_NORMALIZATION", None])
def test_an_embedding_is_not_trained_as_if_it_were_class_scores(ending):
    b = GraphBuilder()
    embedding = dense(b, b.input((1, 6)), 128)
    model = b.build(b.op(ending, embedding) if ending else embedding)
    x, y = blobs(40, classes=10)
    folder_names = np.array([f"{number:04}" for number in range(1, 11)])
    with pytest.raises(DataError, match="--num-classes auto"):
        model.fit(Data(x, folder_names[y]))


@needs_shared
def test_a_converted_feature_extractor_learns_five_classes():
    model = load(SHARED / "faults/extractor.tflite")
    history = model.fit(SHARED / "faults/five.npz", Settings(num_classes="auto"))
    assert history.after.accuracy == 1
