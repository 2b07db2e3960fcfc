"""When the teacher runs, and which inputs it receives."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import CheckpointError, Data, GraphBuilder, Settings, load
from onert_train.tasks.distillation.output_cache import TeacherOutputCache
from tests.builders.task_datasets import write_segmentation_dataset
from tests.support import Recorder, mlp
from tests.tasks.distillation.helpers import X, Y, perturb_weights, save, train


def test_teacher_runs_once_per_sample(teacher, monkeypatch):
    rows = []
    run_teacher = TeacherOutputCache._run_teacher

    def record_rows(self, batch):
        rows.extend(batch.rows)
        return run_teacher(self, batch)

    monkeypatch.setattr(TeacherOutputCache, run_teacher.__name__, record_rows)
    mlp().fit(Data(X), Settings(teacher=teacher, epochs=3))
    assert sorted(rows) == list(range(len(X)))


def make_left_brightness_model(size):
    """Return a model that outputs the brightness of an image's left half, at any resolution."""
    is_left = np.arange(size) < size // 2
    weights = np.broadcast_to(is_left[:, None], (1, size, size, 3)).reshape(1, -1) / size**2 / 255
    b = GraphBuilder()
    x = b.op("RESHAPE", b.input((1, size, size, 3)), [1, -1])
    return b.build(b.op("FULLY_CONNECTED", x, weights, None), format="tflite")


def test_teacher_sees_the_same_flips_and_crops_at_its_own_size(tmp_path):
    data = Data.open(
        write_segmentation_dataset(tmp_path / "d") / "images",
        input_range="0..255",
        interpolation="antialias",
    )
    teacher = save(make_left_brightness_model(16), tmp_path / "t.tflite")
    settings = Settings(teacher=teacher, epochs=2, learning_rate=0, flip=True, crop=True)
    history = make_left_brightness_model(32).fit(data, settings)
    (outputs,) = make_left_brightness_model(32).predict(data)
    assert max(epoch.loss for epoch in history.epochs) < 0.05 * outputs.var()


def test_teacher_and_student_each_use_their_own_input_normalization(tmp_path):
    x = X * 50 + 100
    model = train(mlp(), Data(x, Y, input_mean=100, input_std=50))
    settings = Settings(teacher=save(model, tmp_path / "t.tflite"))
    # This run changes only the normalization that the model stores.
    model.fit(Data(x, Y, input_mean=0, input_std=200), Settings(epochs=1, learning_rate=0))
    agreement = model.evaluate(Data(x), settings).metrics["agreement"]
    assert agreement == pytest.approx(model.evaluate(Data(x, Y)).accuracy, abs=0.05)
    assert agreement < 0.9


def test_run_resumes_only_with_the_same_teacher(teacher, tmp_path):
    settings = Settings(teacher=teacher, epochs=3)
    uninterrupted = mlp()
    uninterrupted.fit(Data(X), settings)

    settings = replace(settings, checkpoint_dir=str(tmp_path / "saved"))
    with pytest.raises(KeyboardInterrupt):
        mlp().fit(Data(X), settings, Recorder(stop_after=4))
    other_teacher = save(perturb_weights(load(teacher)), tmp_path / "other.tflite")
    with pytest.raises(CheckpointError, match="the data differs"):
        mlp().fit(Data(X), replace(settings, teacher=other_teacher))
    resumed = mlp()
    resumed.fit(Data(X), settings)
    assert resumed.to_bytes() == uninterrupted.to_bytes()
