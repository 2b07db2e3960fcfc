"""`Stepper`, which makes one update per call."""

import multiprocessing

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError, load
from tests.builders.language_models import write_bundle
from tests.support import (
    Recorder,
    assert_close,
    blobs,
    cnn,
    constants,
    mlp,
    needs_posix,
    needs_shared,
    shared_model,
)

X, Y = blobs()


@pytest.mark.parametrize(
    ("name", "value"), [("keep_best", True), ("validation_split", 0.1), ("log", "l")]
)
def test_a_setting_that_a_stepper_would_ignore_is_refused(name, value):
    with pytest.raises(SettingsError, match=name):
        mlp().stepper(Settings(**{name: value}))


def test_notes_reach_the_observer():
    recorder = Recorder()
    mlp().stepper(observer=recorder).step(blobs(3)[0], np.array(["a", "b", "c"]))
    assert recorder.said("Classes: 0 a, 1 b, 2 c")


def test_only_the_task_defaults_that_a_stepper_uses_are_reported(tmp_path):
    model = load(write_bundle(tmp_path / "m.litertlm"))
    recorder = Recorder()
    model.stepper(observer=recorder).step(np.full((2, 4), 5), ())
    assert recorder.said("--lora-rank")
    assert not recorder.said("--schedule")


def test_a_step_is_refused_after_something_else_changed_the_model():
    model = mlp()
    stepper = model.stepper()
    stepper.step(X, Y)
    model.fit(Data(X, Y), Settings(learning_rate=0.1))
    with pytest.raises(SettingsError, match="make a new one"):
        stepper.step(X, Y)


def test_targets_beside_a_data_object_are_refused():
    with pytest.raises(DataError, match="its own targets"):
        mlp().stepper().step(Data(X, Y), Y)


def test_a_stepper_and_the_gradient_check_skip_anomalous_samples():
    settings = Settings(task="reconstruct")
    is_anomaly = Y == 2
    on_all_samples, on_normal_samples = mlp((6, 3, 6), None), mlp((6, 3, 6), None)
    assert on_all_samples.check(Data(X, is_anomaly), settings) < 1e-4
    on_all_samples.stepper(settings).step(X, is_anomaly)
    on_normal_samples.stepper(settings).step(X[~is_anomaly], ())
    assert_close(constants(on_all_samples), constants(on_normal_samples))


@pytest.mark.parametrize(
    ("options", "shapes"),
    [({"lora_rank": 2}, [(8, 2), (2, 6), (3, 2), (2, 8)]), ({"train_last": 1}, [(3, 8), (3,)])],
)
def test_weights_and_set_weights_cover_only_the_trainable_weights(options, shapes):
    source_model, target_model = mlp(), mlp()
    source = source_model.stepper(Settings(learning_rate=0.1, **options))
    target = target_model.stepper(Settings(learning_rate=0.1, **options))
    with pytest.raises(SettingsError, match="the first step decides"):
        source.weights()
    source.step(X, Y)
    target.step(X, Y, learning_rate=0)
    assert target_model.to_bytes() == mlp().to_bytes() != source_model.to_bytes()
    assert [array.shape for array in source.weights().values()] == shapes
    target.set_weights(source.weights())
    assert target_model.to_bytes() == source_model.to_bytes()

    name, array = next(iter(source.weights().items()))
    for invalid in {name: array[1:]}, {name: array * np.nan}, {name: 0 * array, "other": array}:
        with pytest.raises(DataError):
            target.set_weights(invalid)
    assert target_model.to_bytes() == source_model.to_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("batch_size", [1, 16])
@needs_posix
def test_a_stepper_with_running_threads_works_in_a_forked_child(batch_size):
    x, y = blobs(batch_size, (96, 96, 3))
    stepper = cnn(96).stepper(Settings(threads=2))
    stepper.step(x, y)
    context = multiprocessing.get_context("fork")
    child_loss = context.Value("d")

    def step_in_child():
        child_loss.value = stepper.step(x, y)

    child = context.Process(target=step_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child_loss.value == stepper.step(x, y)


@needs_shared
class TestQuantizedModel:
    @pytest.fixture
    def trained(self):
        """Return an int8 model whose new head has had 80 steps, its stepper, and the batch."""
        x, y = blobs(64, (49, 10, 1), 4)
        x = 20 * x
        model = load(shared_model("kws_ref_model"))
        model.replace_head(4)
        stepper = model.stepper(Settings(train_last=1, learning_rate=0.05))
        for _ in range(80):
            stepper.step(x, y)
        return model, stepper, x, y

    def test_activation_ranges_cover_earlier_batches_too(self, trained):
        model, stepper, x, y = trained
        before = model.evaluate(Data(x, y))
        stepper.step(x[:1], y[:1], learning_rate=1e-12)
        assert model.evaluate(Data(x, y)).accuracy == before.accuracy > 0.9

    def test_changing_a_batch_after_its_step_does_not_change_the_model(self, trained):
        model, stepper, x, y = trained
        stepper.step(x, y, learning_rate=0)
        expected = model.to_bytes()
        stepper.step(x, y, learning_rate=0)
        x[...] = 0
        assert model.to_bytes() == expected
