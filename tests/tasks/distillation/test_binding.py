"""Whole distillation runs: with and without labels, from the model itself, and for each task."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onert_train import Data, Settings, SettingsError, load
from tests.builders.task_datasets import (
    write_audio_dataset,
    write_detection_dataset,
    write_segmentation_dataset,
    write_text_dataset,
)
from tests.builders.task_models import (
    make_audio_classifier,
    make_segmenter,
    make_ssd,
    make_text_classifier,
    make_yolo,
)
from tests.graph.subgraph_models import streaming_model
from tests.support import Recorder, blobs, mlp, normal, run_litert
from tests.tasks.distillation.helpers import SETTINGS, X, Y, perturb_weights, save


@pytest.mark.parametrize("activation", ["SOFTMAX", None])
def test_smaller_student_learns_the_classes_and_their_names_without_labels(teacher, activation):
    student = mlp((6, 4, 5), activation)
    student.fit(Data(X), replace(SETTINGS, teacher=teacher, num_classes="auto"))
    x, y = blobs(60, seed=5)
    assert np.mean(run_litert(student.to_bytes(), [x])[0][:, 0].argmax(1) == y) > 0.9
    assert load(student.to_bytes()).labels == ["a", "b", "c"]


def test_unlabelled_run_is_evaluated_on_labelled_validation_data(teacher, cli):
    mlp().save("m.tflite")
    np.save("x.npy", X)
    np.savez("val.npz", x=X, y=Y)
    unlabelled = "--data", "x.npy", "--teacher", teacher
    flags = *unlabelled, "--validation-data", "val.npz"
    out = cli("m.tflite", *flags, "--epochs", 20, "-o", "o.tflite", "--report", "r.json").out
    assert "The teacher has accuracy" in out
    assert "Agreement" in out
    assert "Val accuracy" in out
    assert load("o.tflite").evaluate(Data(X, Y)).accuracy > 0.9
    assert "agreement" in cli("eval", "o.tflite", *unlabelled).out
    # The output must not overwrite the teacher.
    assert str(teacher) in cli("m.tflite", *flags, "-o", teacher, status=1).err


def test_self_distillation_prevents_forgetting(teacher):
    mislabelled = Data(X[Y == 0], np.ones(30, int))

    def measure_accuracy(teacher_weight):
        model = load(teacher)
        loss_weight = {"teacher": teacher_weight}
        model.fit(mislabelled, replace(SETTINGS, teacher="self", loss_weight=loss_weight))
        return model.evaluate(Data(X, Y)).accuracy

    assert measure_accuracy(teacher_weight=0) < 0.7
    assert measure_accuracy(teacher_weight=5) > 0.9
    for same_model in "self", teacher:
        with pytest.raises(SettingsError, match="nothing to learn without labels"):
            load(teacher).fit(Data(X), Settings(teacher=same_model))


def test_self_distillation_with_new_classes_matches_old_classes_or_features(teacher):
    settings = replace(SETTINGS, teacher="self")
    x, y = blobs(120, classes=4)
    labels = np.array(["a", "b", "c", "d"])[y]
    model = load(teacher)
    model.fit(Data(x, labels), replace(settings, add_classes=True))
    assert model.evaluate(Data(x, labels)).accuracy > 0.9

    model = load(teacher)
    recorder = Recorder()
    model.fit(Data(X, np.where(Y, "no", "yes")), replace(settings, num_classes="auto"), recorder)
    assert recorder.said("holds the features")
    assert model.evaluate(Data(X, Y == 0)).accuracy > 0.9


BUILDERS = {
    "ssd": (make_ssd, write_detection_dataset),
    "yolo": (make_yolo, write_detection_dataset),
    "masks": (make_segmenter, write_segmentation_dataset),
    "argmax": (partial(make_segmenter, output_op="ARG_MAX"), write_segmentation_dataset),
    "audio": (make_audio_classifier, write_audio_dataset),
    "text": (make_text_classifier, write_text_dataset),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_task_learns_from_a_teacher(name, tmp_path):
    make_model, write_dataset = BUILDERS[name]
    options = {"tokenizer": tmp_path / "d/tokenizer.json"} if name == "text" else {}
    data = Data.open(write_dataset(tmp_path / "d"), **options)
    teacher = make_model()
    teacher.fit(data, Settings(num_classes="auto", epochs=1, learning_rate=0.01))
    teacher_path = save(teacher, tmp_path / "teacher.tflite")

    teacher_only = Settings(teacher=teacher_path, loss_weight={"labels": 0}, epochs=8, batch_size=8)
    student = perturb_weights(teacher, 1 if name == "audio" else 0.3)
    initial_loss = student.evaluate(data, teacher_only).loss
    student.fit(data, replace(teacher_only, learning_rate=0.003))
    assert teacher.evaluate(data, teacher_only).loss < initial_loss / 100
    assert student.evaluate(data, teacher_only).loss < 0.6 * initial_loss

    with_labels = perturb_weights(teacher).fit(data, Settings(teacher=teacher_path, epochs=1))
    without_teacher = teacher.fit(data, Settings(epochs=0))
    assert with_labels.info.settings.task == without_teacher.info.settings.task
    assert any(loss_name.startswith("teacher") for loss_name in with_labels.info.losses)


def test_streaming_student_matches_every_time_step(tmp_path):
    student = perturb_weights(streaming_model())
    settings = replace(SETTINGS, teacher=save(streaming_model(), tmp_path / "t.tflite"))
    recorder = Recorder()
    history = student.fit(Data(normal(16, 5, 3)), settings, recorder)
    assert history.after.loss < history.before.loss / 5
    assert not recorder.said("only the last one")


def test_stepper_takes_a_teacher(teacher):
    stepper = mlp().stepper(Settings(teacher=teacher, learning_rate=0.03))
    losses = [stepper.step(X[step % 3 :: 3], ()) for step in range(60)]
    assert sum(losses[-3:]) < sum(losses[:3]) / 5
