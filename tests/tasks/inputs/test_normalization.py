"""An input's normalization comes from the model file or the options, and never from the data."""

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    flower_images,
    flower_model,
    with_normalization,
    write_flower_folders,
)
from tests.data.image.test_feed import identity_model
from tests.number_types import convert_model
from tests.support import (
    Recorder,
    assert_close,
    blobs,
    mlp,
    needs_shared,
    require,
    run_litert,
    shared_model,
    state_of,
)


def test_an_int8_input_is_normalized_as_the_metadata_says_and_then_quantized(tmp_path):
    b = GraphBuilder()
    identity = b.build(b.op("RESHAPE", b.input((1, 2, 2, 3)), [1, 2, 2, 3]), format="tflite")
    quantized = convert_model(identity, "int8", np.resize(np.float32([-2.118, 2.64]), (2, 2, 2, 3)))
    model = with_normalization(quantized, [123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
    (tmp_path / "a").mkdir()
    require("PIL.Image").new("RGB", (2, 2), (128,) * 3).save(tmp_path / "a" / "1.png")
    (output,) = model.predict(Data.open(tmp_path))
    assert output[0, 0, 0] == pytest.approx([0.07, 0.21, 0.43], abs=0.01)


def test_an_all_zero_first_batch_does_not_decide_a_steppers_scaling():
    x, y = blobs()
    pixels = 50 * x + 128
    model = mlp()
    model.fit(Data(pixels, y, input_range="0..1"), Settings(epochs=1))
    expected = model.evaluate(Data(pixels, y)).loss
    stepper = model.stepper()
    stepper.step(0 * x[:1], y[:1], learning_rate=0)
    assert stepper.step(pixels, y) == pytest.approx(expected, 1e-5)


def get_metadata_normalization(model):
    """Return the mean and std that an app reads from the written file, or None."""
    state = state_of(load(model.to_bytes()))
    stated = state.description.normalizations.get(state.graph.inputs[0])
    return stated and [np.ravel(values).tolist() for values in stated]


def test_dark_rows_are_scaled_alone_as_in_a_mixed_batch():
    labels = np.arange(32) % 2
    x = np.float32(np.where(labels, 200, 1)[:, None] + blobs(32)[0] / 10)
    model = mlp((6, 8, 2))
    data = Data(x, labels, input_mean=127.5, input_std=127.5)
    model.fit(data, Settings(epochs=10, learning_rate=0.05))
    model = load(model.to_bytes())
    (alone,) = model.predict(x[:16:2], observer=Recorder())
    assert_close(alone, model.predict(x)[0][:16:2])
    assert (alone.argmax(axis=1) == 0).all()


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_arrays_of_pixels_train_with_the_normalization_in_the_metadata(dtype):
    model = with_normalization(flower_model(), [127.5], [127.5])
    x, y = flower_images(FLOWER_CLASSES)
    settings = Settings(num_classes="auto", epochs=3, learning_rate=0.01)
    history = model.fit(Data(x.astype(dtype), y), settings)
    assert get_metadata_normalization(model) == [[127.5], [127.5]]
    (in_app,) = run_litert(model.to_bytes(), [x / 127.5 - 1])
    assert_close(model.predict(x)[0], in_app[:, 0], 1e-4)
    assert history.after.accuracy == pytest.approx(np.mean(in_app[:, 0].argmax(axis=1) == y))


@pytest.mark.parametrize("has_metadata", [True, False])
def test_options_for_arrays_from_0_to_1_do_not_reach_the_metadata(tmp_path, has_metadata):
    model = flower_model()
    if has_metadata:
        model = with_normalization(model, [127.5], [127.5])
    x, y = flower_images(FLOWER_CLASSES)
    data = Data(x / 255, y, input_mean=0.5, input_std=0.5)
    model.fit(data, Settings(epochs=1, learning_rate=1e-4))
    model = load(model.to_bytes())
    folder = write_flower_folders(tmp_path, FLOWER_CLASSES, per_class=2)
    if has_metadata:
        assert get_metadata_normalization(model) == [[127.5], [127.5]]
        assert model.evaluate(folder).accuracy == 1
    else:
        assert get_metadata_normalization(model) is None
        with pytest.raises(DataError, match="--input-range"):
            model.evaluate(folder)


def test_a_float_model_that_states_no_range_asks_for_it_once(tmp_path):
    model = flower_model()
    folder = write_flower_folders(tmp_path, FLOWER_CLASSES, per_class=2)
    x, y = flower_images(FLOWER_CLASSES, per_class=2)
    for run in model.predict, model.evaluate, model.fit:
        for data in Data.open(folder), Data(x, y):
            with pytest.raises(DataError, match=r"The likeliest is --input-range -1..1"):
                run(data)
    model.fit(Data.open(folder, input_range="-1..1"), Settings(epochs=0))
    assert get_metadata_normalization(model) == [[127.5], [127.5]]
    assert load(model.to_bytes()).evaluate(folder).accuracy == 1


@needs_shared
def test_the_selfie_segmenter_asks_for_its_range():
    model = load(shared_model("selfie_segmentation_landscape"))
    with pytest.raises(DataError, match=r"The likeliest is --input-range 0..1;"):
        model.predict(np.zeros((1, 144, 256, 3), np.uint8))


def test_a_mean_and_std_for_unit_values_are_refused_for_pixels():
    data = Data(np.zeros((1, 8, 8, 3), np.uint8), input_mean=0.5, input_std=0.25)
    with pytest.raises(DataError, match=r"Give mean 127\.5, std 63\.75"):
        identity_model((1, 8, 8, 3)).predict(data)
