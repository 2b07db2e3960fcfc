"""The automatic recipe is safe, and the run reports it in a form that reproduces the result."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, Observer, Settings
from tests.builders.trained_classifiers import (
    FLOWER_CLASSES,
    blob_model,
    flower_images,
    flower_model,
)
from tests.support import SHARED, Recorder, blobs, cnn, mlp, needs_shared, normal


@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_do_not_harm_a_trained_model_on_15_noisy_samples(seed):
    model = blob_model()
    test_data = Data(*blobs(600, seed=7))
    x, y = blobs(15, seed=seed + 20)
    y[:2] = (y[:2] + 1) % 3  # Two wrong labels.
    before = model.evaluate(test_data).accuracy
    model.fit(Data(x, y), Settings(seed=seed))
    assert model.evaluate(test_data).accuracy >= before - 0.01


@pytest.mark.parametrize("seed", range(3))
def test_eight_samples_are_learned_and_the_old_skill_is_kept(seed):
    model = flower_model()
    old_data = Data(*flower_images(FLOWER_CLASSES, seed=1), input_range="-1..1")
    x, y = flower_images(FLOWER_CLASSES, 2, seed=seed + 2)
    darker = Data(x[:9] // 2 + x[:9] // 4, y[:9], input_range="-1..1")
    history = model.fit(darker, Settings(epochs=20, seed=seed))
    assert history.info.settings.l2_sp > 0
    assert history.after.loss < 0.87 * history.before.loss
    assert model.evaluate(old_data).accuracy > 0.97


def test_the_penalty_for_few_samples_does_not_make_sgd_diverge():
    x, y = blobs(4, seed=5)
    x += 1.5 * normal(4, 6)
    recorder = Recorder()
    settings = Settings(optimizer="sgd", epochs=20)
    chosen = blob_model().fit(Data(x, y), settings, recorder).info.settings
    assert 0 < chosen.learning_rate * chosen.l2_sp < 1
    assert not recorder.said("goes back")


def test_a_memory_budget_with_room_does_not_change_the_recipe():
    data = Data(*blobs())
    settings = mlp().fit(data, Settings(memory_budget=1 << 30)).info.settings
    assert settings.step_scale == "centered"


@needs_shared
def test_the_defaults_stay_stable_over_a_long_run_with_embeddings(tmp_path):
    from benchmarks.workloads import WorkloadBuilder

    workload = WorkloadBuilder(SHARED, tmp_path).embeddings()
    workload.model.fit(workload.training, Settings(epochs=40, num_classes=10, seed=2))
    assert workload.model.evaluate(workload.test).accuracy >= 0.86


@pytest.mark.parametrize("seed", range(3))
def test_permuted_classes_are_learned_with_a_head_stage(seed):
    x, y = flower_images(FLOWER_CLASSES, 24)
    data = Data(x, np.array([0, 1, 3, 4, 2])[y], input_range="-1..1")
    history = flower_model().fit(data, Settings(seed=seed))
    assert history.head
    assert history.after.accuracy > 0.95


@pytest.mark.parametrize(
    "options", [[], ["--num-classes", 4], ["--optimizer", "sgd"], ["--train-last", 1]]
)
def test_the_printed_flags_reproduce_the_run(cli, options):
    cnn().save("m.tflite")
    x, y = blobs(200, (12, 12, 3))
    np.savez("d.npz", x=x, y=y)
    arguments = ["m.tflite", "--data", "d.npz", "--batch-size", 8, "--report", "r.json", *options]
    flags = re.search(r"Chosen recipe: (.*)", cli(*arguments, "-o", "a.tflite").out)[1].split()
    assert "Chosen recipe" not in cli(*arguments, *flags, "-o", "b.tflite").out
    assert Path("a.tflite").read_bytes() == Path("b.tflite").read_bytes()
    assert json.loads(Path("r.json").read_text())["epochs"][-1]["accuracy"] > 0.95


# The settings for which None means "off" rather than "choose for me".
OPTIONAL_SETTINGS = {
    "checkpoint_dir",
    "class_weights",
    "clip_norm",
    "early_stop",
    "ignore_label",
    "input_size",
    "io_type",
    "log",
    "lora_rank",
    "loss_weight",
    "max_arena",
    "max_size",
    "memory_budget",
    "num_classes",
    "num_keypoints",
    "prune",
    "quantize",
    "signature",
    "teacher",
    "time_budget",
    "train_last",
}


def test_the_settings_in_the_history_are_complete_and_reproduce_the_run():
    data = Data(*blobs(40, (12, 12, 3)))
    automatic, repeated = cnn(), cnn()
    settings = automatic.fit(data, Settings(batch_size=8), Observer()).info.settings
    assert {name for name, value in vars(settings).items() if value is None} <= OPTIONAL_SETTINGS
    assert settings.backend != "auto"
    recorder = Recorder()
    repeated.fit(data, settings, recorder)
    assert repeated.to_bytes() == automatic.to_bytes()
    assert not recorder.said("Chosen")


def test_an_explicit_learning_rate_gives_plain_optimizer_steps():
    fitted, stepped = mlp(), mlp()
    x, y = blobs(8)
    recorder = Recorder()
    fitted.fit(
        Data(x, y), Settings(epochs=3, batch_size=8, shuffle=False, learning_rate=0.01), recorder
    )
    stepper = stepped.stepper(Settings(learning_rate=0.01))
    for _ in range(3):
        stepper.step(x, y)
    assert fitted.to_bytes() == stepped.to_bytes()
    assert not recorder.notes
