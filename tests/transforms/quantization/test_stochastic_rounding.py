"""Updates that are smaller than a float16 step survive when the weights are written."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, load
from tests.support import needs_shared, normal, run_litert, shared_model


def dequantized_copy(model):
    float32_model = model.copy()
    float32_model.dequantize()
    return float32_model


def test_small_updates_to_float16_weights_are_kept_on_average():
    b = GraphBuilder()
    weights = b.op("DEQUANTIZE", (1 + normal(1, 4096) / 10).astype(np.float16))
    float16_model = b.build(b.op("FULLY_CONNECTED", b.input((1, 4096)), weights), format="tflite")
    x = np.abs(normal(8, 4096))
    (before,) = float16_model.predict(x)
    for model in float16_model, dequantized_copy(float16_model):
        # Each weight moves by a tenth of a float16 step.
        model.fit(Data(x, before + 1), Settings(epochs=1, batch_size=8, learning_rate=1e-4))
        increase = run_litert(model.to_bytes(), [x])[0].mean() - before.mean()
        assert increase == pytest.approx(1e-4 * x.sum(axis=1).mean(), rel=0.05)


@needs_shared
def test_a_published_float16_model_learns_as_much_as_its_float32_copy():
    model = load(shared_model("face_detection_short_range"))
    x = np.abs(normal(4, 128, 128, 3)) / 3
    data = Data(x, {model.outputs[0].name: model.predict(x)[0] + 3})
    float32_model = dequantized_copy(model)

    def measure_loss_decrease(model):
        history = model.fit(data, Settings(epochs=6, batch_size=4, learning_rate=3e-6))
        return history.before.loss - history.after.loss

    expected = measure_loss_decrease(float32_model)
    assert measure_loss_decrease(model) == pytest.approx(expected, rel=0.15)
    assert expected > 0.5
