"""Tests of training through LoRA adapters, in float and in quantized models."""

import numpy as np
import pytest

from onert_train import Data, Settings
from onert_train.compiler.passes import Passes
from onert_train.graph.ops.lora import LoRAWeights
from tests.support import (
    assert_close,
    blobs,
    by_tensor,
    cnn,
    constants,
    gradient_of,
    make_trainer,
    mlp,
    normal,
)
from tests.transforms.helpers import train_and_list_changes
from tests.transforms.quantized_models import (
    KINDS,
    X,
    Y,
    build_classifier,
    litert_loss_and_accuracy,
)


def test_lora_changes_weights_by_its_rank_and_adds_no_tensor():
    model = cnn()
    data = blobs(shape=(12, 12, 3))
    before = constants(model)
    size = len(model.to_bytes())
    loss = model.evaluate(Data(*data)).loss
    changed_tensors = train_and_list_changes(model, data, lora_rank=2, epochs=5)
    differences = [constants(model)[i] - before[i] for i in changed_tensors]
    assert [np.linalg.matrix_rank(d.reshape(len(d), -1), 1e-5) for d in differences] == [2, 2, 2]
    assert len(model.to_bytes()) == size
    assert model.evaluate(Data(*data)).loss < loss / 2


def test_lora_gradients_match_finite_differences():
    trainer = make_trainer(mlp(), *blobs(6), float_type=np.float64, lora_rank=2, reduction="sum")
    flat = trainer.weights.flat
    flat += normal(flat.size) / 10
    trainer.mark_weights_changed()
    gradients, _ = gradient_of(trainer)
    assert {(1, "up"), (1, "down")} <= gradients.keys()
    for key, values in by_tensor(trainer, flat).items():
        direction = normal(*values.shape, seed=1).astype(np.float64)
        start = values.copy()
        losses = {}
        for step in 1e-6, -1e-6, 0:
            values[...] = start + step * direction
            trainer.mark_weights_changed()
            losses[step] = gradient_of(trainer)[1]
        slope = (losses[1e-6] - losses[-1e-6]) / 2e-6
        assert_close(np.vdot(gradients[key], direction), slope, 1e-6, f"the slope along {key}")


@pytest.mark.parametrize("kind", KINDS)
def test_lora_trains_quantized_models_without_a_full_weight_gradient(kind, backend):
    split, merged = (
        make_trainer(
            build_classifier(kind), X, Y, Passes(split_adapters=on), backend=backend, lora_rank=2
        )
        for on in (True, False)
    )
    for trainer in split, merged:
        trainer.step(trainer.setup.training, trainer.setup.training.rows, 0.01)
    assert not any(type(step.node.op) is LoRAWeights for step in split.plan.schedule.steps)
    assert_close(gradient_of(split)[0], gradient_of(merged)[0], 1e-4)

    model = build_classifier(kind)
    loss_before, _ = litert_loss_and_accuracy(model)
    history = model.fit(Data(X, Y), Settings(epochs=10, learning_rate=0.02, lora_rank=2))
    loss, accuracy = litert_loss_and_accuracy(model)
    assert loss < loss_before / 4
    assert abs(accuracy - history.final.accuracy) <= 0.01
