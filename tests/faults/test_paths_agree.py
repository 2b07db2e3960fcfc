"""What one command or call refuses or leaves out, the others do too."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, SettingsError, load
from onert_train.data import spill
from onert_train.runtime.cache import FrontCache
from tests.language.models import write_bundle
from tests.support import Recorder, assert_close, blobs, constants, mlp, normal, require

X, Y = blobs()


def test_a_stepper_and_a_check_leave_anomalies_out():
    settings, models = Settings(task="reconstruct"), [mlp((6, 3, 6), None) for _ in range(2)]
    assert models[0].check(Data(X, Y == 2), settings) < 1e-4
    models[0].stepper(settings).step(X, Y == 2)
    models[1].stepper(settings).step(X[Y < 2], ())
    assert_close(*map(constants, models))


def test_a_stepper_announces_only_what_it_uses(tmp_path):
    model, notes = load(write_bundle(tmp_path / "m.litertlm")), Recorder()
    model.stepper(observer=notes).step(np.full((2, 4), 5), ())
    assert notes.said("--lora-rank") and not notes.said("--schedule")


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_report_does_not_replace_the_teacher(cli, project, command):
    mlp((6, 4, 3)).save("t.tflite")
    arguments = "m.tflite", "--data", "d.npz", "--teacher", "t.tflite", "--report", "t.tflite"
    assert "would be lost" in cli(command, *arguments, status=1).err


def test_the_command_line_gives_an_autoencoder_no_new_head(cli, project):
    mlp((6, 3, 6), None).save("a.tflite")
    arguments = "a.tflite", "--input", "x.npy", "--task", "reconstruct", "--num-classes", 6
    assert "no classes" in cli(*arguments, status=1).err


def test_a_comparison_with_the_teacher_takes_no_edits(cli, project):
    arguments = "m.tflite", "--teacher", "m.tflite", "--num-classes", 2
    assert "without --num-classes" in cli("check", *arguments, status=2).err


def test_predict_refuses_labels_that_do_not_fit():
    with pytest.raises(DataError, match="5 names"):
        mlp().predict(Data(X, labels=list("abcde")), Settings(task="classify"))


def test_a_size_is_a_whole_number():
    assert mlp().fit(Data(X, Y), Settings(batch_size=30.0, epochs=1)).info.steps_per_epoch == 2
    with pytest.raises(SettingsError, match="--batch-size must be a whole number"):
        Settings(batch_size=2.5)


@pytest.mark.parametrize(("ending", "loss"), [(None, "mse"), ("LOGISTIC", "bce")])
def test_a_regressions_mistakes_are_outputs_and_leave_ignored_targets_out(
    cli, tmp_path, ending, loss
):
    (model := mlp((6, 3), ending)).save("r.tflite")
    (y,) = model.predict(X[:8])
    targets = np.c_[y[:, :2], np.full(8, -999)].astype(np.float32)
    targets[5, 1] = 0.987
    np.savez("r.npz", x=X[:8], y=targets)
    options = "--task", "regress", "--loss", loss, "--ignore-label", -999, "--mistakes", "m.csv"
    cli("eval", "r.tflite", "--data", "r.npz", *options)
    table = (tmp_path / "m.csv").read_text(encoding="utf-8")
    assert f"0.987,{y[5, 1]:.5g}" in table.replace("'", "") and "999," not in table


def test_added_classes_are_quantized_without_training_on_them_alone():
    require("litert_quantizer")
    data = Data(normal(12, 6) + 3, np.full(12, 3))
    history = mlp().fit(data, Settings(add_classes=True, quantize="int8"))
    assert not history.epochs


def test_the_front_caches_stores_share_their_memory():
    size = spill.MOST_IN_MEMORY // 4 // 100
    cache = FrontCache([(size, np.dtype(np.float32))] * 5, 100, 1, list)
    assert not sum(feed.column.resident_bytes for feed in cache.feeds)


def test_a_blank_first_batch_does_not_decide_the_scaling():
    (model := mlp()).fit(Data(50 * X + 128, Y, input_range="0..1"), Settings(epochs=1))
    expected, stepper = model.evaluate(Data(50 * X + 128, Y)).loss, model.stepper()
    stepper.step(0 * X[:1], Y[:1], learning_rate=0)
    assert stepper.step(50 * X + 128, Y) == pytest.approx(expected, 1e-5)
