"""How a student's inputs, outputs and classes are matched with the teacher's."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings, SettingsError, load
from tests.support import cnn, dense, mlp
from tests.tasks.distillation.helpers import SETTINGS, X, Y, perturb_weights, save, train


def test_classes_in_another_order_are_matched_by_name(teacher):
    settings = Settings(teacher=teacher)
    student = train(mlp(), Data(X, 2 - Y, labels=["c", "b", "a"]))
    assert student.evaluate(Data(X), settings).metrics["agreement"] > 0.9
    assert student.check(Data(X), settings) < 1e-5
    student = train(mlp(), Data(X, Y, labels=["a", "b", "z"]))
    with pytest.raises(DataError, match="does not fit the model's"):
        student.fit(Data(X), settings)


def test_new_head_is_matched_by_the_class_names_in_the_data(tmp_path):
    labels = np.array(["a", "b", "c"])[Y]
    teacher = train(mlp((6, 16, 3)), Data(X, (Y + 1) % 3, labels=["c", "a", "b"]))
    settings = replace(SETTINGS, teacher=save(teacher, tmp_path / "t"), num_classes="auto")

    student = mlp((6, 8, 5))
    student.fit(Data(X, labels), replace(settings, loss_weight={"teacher": 10}))
    assert student.evaluate(Data(X, labels)).accuracy > 0.9

    student = mlp((6, 8, 5))
    history = student.fit(Data(X, validation=Data(X[Y > 0], labels[Y > 0])), settings)
    assert history.after.accuracy > 0.9
    assert load(student.to_bytes()).labels == ["c", "a", "b"]


def make_two_branch_model(order):
    """Return a model with one branch for input u and one for v, listed in `order`."""
    b = GraphBuilder()
    inputs = {name: b.input((1, 6), name=name) for name in order}
    outputs = {name: dense(b, inputs[name], 3, ord(name), name=f"of_{name}") for name in "uv"}
    return b.build(*[outputs[name] for name in order], format="tflite")


def test_inputs_and_outputs_in_another_order_are_matched_by_name(tmp_path):
    data = Data({"u": X, "v": -X})
    settings = Settings(teacher=save(make_two_branch_model("vu"), tmp_path / "t"))
    assert make_two_branch_model("uv").evaluate(data, settings).loss == 0

    student = perturb_weights(make_two_branch_model("uv"))
    one_output = student.evaluate(data, replace(settings, loss_weight={"of_u": 0}))
    assert 0 < one_output.loss < student.evaluate(data, settings).loss
    with pytest.raises(SettingsError, match="no single output 'techer'"):
        student.evaluate(data, replace(settings, loss_weight={"techer": 2}))


def test_unusable_teacher_is_refused(teacher, tmp_path):
    with pytest.raises(DataError, match=r"gives 'y' \[3\].* --num-classes auto"):
        mlp((6, 5)).fit(Data(X), Settings(teacher=teacher))
    with pytest.raises(DataError, match=r"for the teacher, .* needs"):
        mlp().fit(Data(X), Settings(teacher=save(cnn(), tmp_path / "t.tflite")))
    with pytest.raises(ModelError, match=r"the teacher missing.tflite: cannot read"):
        mlp().fit(Data(X), Settings(teacher="missing.tflite"))
    with pytest.raises(DataError, match="a teacher needs samples"):
        mlp().fit(None, Settings(teacher=teacher))
